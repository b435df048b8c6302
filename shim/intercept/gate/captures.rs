//! Knows which streams are capturing a graph. Waiting for the GPU would ruin a capture, so the gate stays open
//! and a free is put off until none is left.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};

use parking_lot::{Mutex, RwLock};

use super::originals;
use crate::abi::cuda::Code;
use crate::shim::sys;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

/// A stream's handle. For a thread's default stream, the thread's id and the context follow; otherwise both are 0.
type Key = (usize, i32, usize);

/// A context's handle and its id, which differs after a reset.
type Context = (usize, Option<u64>);

static OPEN: Mutex<BTreeMap<Key, Context>> = Mutex::new(BTreeMap::new());
static NONE_MAY_BEGIN: RwLock<()> = RwLock::new(());

/// The legacy stream cannot capture, so null can only mean the thread's own.
fn key(stream: usize) -> Key {
    if stream <= PER_THREAD {
        (PER_THREAD, sys::thread_id(), context_of(PER_THREAD).0)
    } else {
        (stream, 0, 0)
    }
}

/// One of the driver's calls that writes a number about a handle.
fn ask<T: Default>(name: &CStr, handle: usize) -> Option<T> {
    let (function, mut answer) = (originals::driver_function(name)?, T::default());
    // SAFETY: each caller names a function of this type, and a handle that was in use a moment ago.
    let code = unsafe {
        std::mem::transmute::<usize, unsafe extern "C" fn(usize, *mut T) -> Code>(function)(
            handle,
            &mut answer,
        )
    };
    (code == 0).then_some(answer)
}

fn context_of(stream: usize) -> Context {
    let context = ask(c"cuStreamGetCtx", stream.max(PER_THREAD)).unwrap_or(0);
    (context, ask(c"cuCtxGetId", context))
}

pub(super) fn before_begin() {
    let _alone = NONE_MAY_BEGIN.write();
    super::capture_begins();
}

pub(super) fn after_begin(stream: usize, code: Code) {
    let entry = (code == 0).then(|| (key(stream), context_of(stream)));
    if entry.is_none_or(|(key, context)| OPEN.lock().insert(key, context).is_some()) {
        super::capture_ends();
    }
}

/// Forgets the stream before the call, since another thread may reuse it, or its address, as soon as the call
/// returns.
pub(super) fn before_end(stream: usize) -> bool {
    let key = key(stream);
    OPEN.lock().remove(&key).is_some()
}

/// For a stream that `before_end` took out. Some errors end a capture and others do not, so the driver is asked.
pub(super) fn after_end(stream: usize, code: Code) {
    let goes_on = code != 0
        && ask::<c_int>(c"cuStreamIsCapturing", stream.max(PER_THREAD)).is_some_and(|status| status != 0);
    after_begin(stream, Code::from(!goes_on));
}

/// A capture ends with its context: the one that was `destroyed`, or a primary one that is no longer the same.
pub fn forget_ended(destroyed: Option<usize>) {
    let has_ended = |(context, id): Context| {
        destroyed.map_or_else(|| ask(c"cuCtxGetId", context) != id, |destroyed| destroyed == context)
    };
    OPEN.lock().extract_if(.., |_, context| has_ended(*context)).for_each(|_| super::capture_ends());
}

/// Runs `work` only if no capture is open, and lets none begin meanwhile.
pub fn if_none<T>(work: impl FnOnce() -> T) -> Option<T> {
    let _shared = NONE_MAY_BEGIN.read_recursive();
    (!super::is_capturing()).then(work)
}
