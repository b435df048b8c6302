//! While ranks are being stopped, lets each idle context launch once, and holds its next launch.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::originals;
use crate::abi::cuda::Code;

static IS_IN_FORCE: AtomicBool = AtomicBool::new(false);
/// The contexts that may not launch.
static SPENT: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(super) fn begin(spent: BTreeSet<usize>) {
    *SPENT.lock() = spent;
    IS_IN_FORCE.store(true, SeqCst);
}

pub(super) fn end() {
    IS_IN_FORCE.store(false, SeqCst);
}

pub(super) fn spent() -> usize {
    SPENT.lock().len()
}

/// True if the current context may launch.
pub(super) fn take() -> bool {
    !IS_IN_FORCE.load(SeqCst) || {
        let context = current_context();
        SPENT.lock().insert(context)
    }
}

pub(super) fn current_context() -> usize {
    let mut context = 0;
    // SAFETY: the type is that of cuda.h.
    originals::driver_function(c"cuCtxGetCurrent").map(|function| unsafe {
        std::mem::transmute::<usize, unsafe extern "C" fn(*mut usize) -> Code>(function)(&mut context)
    });
    context
}
