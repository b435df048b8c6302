//! Knows which streams are capturing a graph. Waiting for the GPU would ruin a capture, so the gate stays open
//! and a free is put off until none is left.

use std::collections::BTreeSet;
use std::ffi::c_int;

use parking_lot::{Mutex, RwLock};

use super::routes;
use crate::common::cuda::Code;
use crate::shim::sys;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

/// Each stream, with the thread if it is that thread's default stream.
static OPEN: Mutex<BTreeSet<(usize, i32)>> = Mutex::new(BTreeSet::new());
static NONE_MAY_BEGIN: RwLock<()> = RwLock::new(());

/// The legacy stream cannot capture, so null can only mean the thread's own.
fn key(stream: usize) -> (usize, i32) {
    if stream <= PER_THREAD { (PER_THREAD, sys::thread_id()) } else { (stream, 0) }
}

pub(super) fn before_begin() {
    let _alone = NONE_MAY_BEGIN.write();
    super::capture_begins();
}

pub(super) fn after_begin(stream: usize, code: Code) {
    if code != 0 || !OPEN.lock().insert(key(stream)) {
        super::capture_ends();
    }
}

/// Takes the stream out first, since another thread may have it, or its address, as soon as the call is over.
pub(super) fn before_end(stream: usize) -> bool {
    OPEN.lock().remove(&key(stream))
}

/// For a stream that `before_end` took out. Some errors end a capture and others do not, so the driver is asked.
pub(super) fn after_end(stream: usize, code: Code) {
    let goes_on = code != 0 && is_still_capturing(key(stream).0);
    after_begin(stream, Code::from(!goes_on));
}

fn is_still_capturing(stream: usize) -> bool {
    let Some(ask) = routes::driver_function(c"cuStreamIsCapturing") else { return true };
    let mut status = 0;
    // SAFETY: the type is that of cuda.h, and the stream was capturing a moment ago.
    let code = unsafe {
        std::mem::transmute::<usize, unsafe extern "C" fn(usize, *mut c_int) -> Code>(ask)(
            stream,
            &mut status,
        )
    };
    code == 0 && status != 0
}

/// Runs `work` only if no capture is open, and lets none begin meanwhile.
pub fn if_none<T>(work: impl FnOnce() -> T) -> Option<T> {
    let _shared = NONE_MAY_BEGIN.read_recursive();
    (!super::is_capturing()).then(work)
}
