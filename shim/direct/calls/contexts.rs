//! The calls that end a context, or let one use another's memory.

use super::outcomes::after;
use crate::abi::cuda::{Code, code_of};
use crate::shim::direct::Direct;
use crate::shim::direct::driver::{Handle, made};
use crate::shim::intercept::gate::captures;

fn current(direct: &Direct) -> Option<Handle> {
    made(|context| direct.driver.cuCtxGetCurrent(context)).ok()
}

pub fn set_peer(code: Code, owner: Handle, has_access: bool) -> Code {
    let Some((direct, Some(peer))) =
        Direct::get().filter(|_| code == 0).map(|direct| (direct, current(direct)))
    else {
        return code;
    };
    code_of(direct.heap.lock().set_peer(owner, peer, has_access))
}

/// Memory that is allocated in a green context outlives it, so its handle would be no use to the engine.
pub fn made_green(code: Code, out: *mut Handle) -> Code {
    // SAFETY: the driver has written it.
    after(code, || _ = Direct::get().map(|direct| direct.heap.lock().leave_to_driver(unsafe { *out })))
}

pub fn destroy(context: Handle, call: impl FnOnce() -> Code) -> Code {
    may_end(context, call, |_| true)
}

/// Only the last release ends it, and takes it off the thread.
pub fn release(context: Handle, call: impl FnOnce() -> Code) -> Code {
    may_end(context, call, |direct| current(direct) != Some(context))
}

fn may_end(context: Handle, call: impl FnOnce() -> Code, has_ended: impl FnOnce(&Direct) -> bool) -> Code {
    let Some(direct) = Direct::get() else { return call() };
    let ending = direct.heap.lock().forget_context(context);
    let code = call();
    if code == 0 && has_ended(direct) {
        captures::forget_ended(Some(context));
        direct.heap.lock().free_context(ending)
    } else {
        direct.heap.lock().keep_context(ending)
    }
    code
}

pub fn primary_may_have_ended(code: Code) -> Code {
    after(code, || {
        if let Some(direct) = Direct::get() {
            captures::forget_ended(None);
            direct.heap.lock().free_ended_contexts();
        }
    })
}
