//! Copies between the GPUs of one process. The driver takes a plain copy between its own allocations through the host
//! if the GPUs have no peer access, but does that for the VMM API's memory only when it is told both contexts.

use super::pointers::find;
use crate::abi::cuda::{Code, code_of};
use crate::shim::direct::Direct;
use crate::shim::direct::driver::Handle;

/// What the null stream means in each kind of call.
pub const LEGACY: Handle = 0;
pub const PER_THREAD: Handle = 2;

pub fn between_contexts(
    to: u64,
    from: u64,
    length: usize,
    stream: Handle,
    null_stream: Handle,
) -> Option<Code> {
    let (direct, receiver, sender) = (Direct::get()?, find(to)?.owner.handle, find(from)?.owner.handle);
    if receiver == sender || direct.heap.lock().are_joined(receiver, sender) {
        return None;
    }
    let stream = if stream == 0 { null_stream } else { stream };
    Some(code_of(direct.driver.cuMemcpyPeerAsync(to, receiver, from, sender, length, stream)))
}
