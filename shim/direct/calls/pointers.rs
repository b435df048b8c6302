//! `cuMemAlloc`, its frees, and questions about its pointers.

use std::ffi::{c_int, c_uint};

use super::outcomes::{after, put};
use crate::abi::cuda::{Code, CudaError, code_of};
use crate::shim::direct::Direct;
use crate::shim::direct::index::{Facts, HOST_POINTER, SYNC_MEMOPS};
use crate::shim::intercept::gate::routes;
use crate::shim::sys::log::log;

/// An address in no allocation, for which the driver answers as for any unknown address.
const NOWHERE: u64 = 1 << 12;

pub fn find(address: u64) -> Option<Facts> {
    Direct::get()?.tables.index.find(address)
}

pub fn allocate(out: *mut u64, size: usize) -> Option<Code> {
    let direct = Direct::get().filter(|_| size > 0 && !out.is_null() && routes::are_all_closed())?;
    let allocated = direct.making_room(None, size, || direct.heap.lock().allocate(size));
    put(
        out,
        allocated
            .inspect_err(|error| log!(Debug, "the driver is asked for {size} bytes after {error}"))
            .ok()?,
    );
    Some(0)
}

pub fn free(address: u64) -> Option<Code> {
    let direct = find(address).and(Direct::get())?;
    let freed = direct.heap.lock().remove(address);
    Some(code_of(freed.ok_or(CudaError::INVALID_VALUE).and_then(|freed| direct.release(Some(freed)))))
}

/// Asks the driver about an address, and corrects the answer if the address is ours.
fn about(address: u64, ask: impl FnOnce(u64) -> Code, correct: impl FnOnce(Facts)) -> Code {
    match find(address) {
        Some(facts) if facts.holds(address) => after(ask(address), || correct(facts)),
        Some(_) => ask(NOWHERE),
        None => ask(address),
    }
}

pub fn range(start: *mut u64, size: *mut usize, address: u64, ask: impl FnOnce(u64) -> Code) -> Code {
    about(address, ask, |facts| {
        put(start, facts.start);
        put(size, facts.size);
    })
}

pub fn attributes(
    count: c_uint,
    names: *const c_int,
    values: *const *mut u8,
    address: u64,
    ask: impl FnOnce(u64) -> Code,
) -> Code {
    // SAFETY: this runs only once the driver has read that many of both.
    let asked = || (0..count as usize).map(|index| unsafe { (*names.add(index), *values.add(index)) });
    let ask = |stand_in| {
        after(ask(stand_in), || {
            // The driver takes an unknown address for a host pointer, and gives it back.
            let host_pointers = asked().filter(|(name, _)| stand_in != address && *name == HOST_POINTER);
            host_pointers.for_each(|(_, value)| put(value.cast(), address));
        })
    };
    // SAFETY: the driver has just written each one.
    about(address, ask, |facts| asked().for_each(|(name, value)| unsafe { facts.correct(name, value) }))
}

/// `SYNC_MEMOPS` is on for all memory from the VMM API, but the driver refuses to set it there.
pub fn set_attribute(code: Code, name: c_int, address: u64) -> Code {
    let is_on_already =
        code == CudaError::NOT_SUPPORTED.code() && name == SYNC_MEMOPS && find(address).is_some();
    if is_on_already { 0 } else { code }
}

pub fn gave_to_rdma(code: Code, address: u64, size: usize) -> Code {
    after(code, || {
        _ = Direct::get().map(|direct| direct.heap.lock().give_to_rdma(address..address + size as u64))
    })
}
