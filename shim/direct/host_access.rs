//! Holds a thread that touches the VMM API's host memory while it is unmapped. The CPU needs no CUDA call for that, so the
//! gate cannot stop it, and it would die of `SIGSEGV`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use once_cell::sync::OnceCell;

use super::driver::Outcome;
use crate::abi::cuda::CudaError;
use crate::shim::intercept::gate::sleep;
use crate::shim::sys::{self, Notifier};

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// A handler is never removed, since a fault may be on its way. The program may put its own on top, and that one may
/// call ours. So each time that ours must go on top again it is another function, with its own to pass faults to.
const HANDLERS: [Handler; 4] = [on_fault::<0>, on_fault::<1>, on_fault::<2>, on_fault::<3>];
static REPLACED: [OnceCell<libc::sigaction>; HANDLERS.len()] = [const { OnceCell::new() }; HANDLERS.len()];

/// They span every address that has been held.
static LOWEST: AtomicU64 = AtomicU64::new(u64::MAX);
static HIGHEST: AtomicU64 = AtomicU64::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);
static RELEASED: Notifier = Notifier::new();

thread_local! {
    /// The release after which this thread last tried again. A second fault after the same one is not ours.
    static RETRIED: Cell<u32> = const { Cell::new(0) };
}

/// Called before the ranges are unmapped.
pub fn hold(ranges: impl Iterator<Item = Range<u64>>) -> Outcome {
    let Some(span) = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else { return Ok(()) };
    LOWEST.fetch_min(span.start, SeqCst);
    HIGHEST.fetch_max(span.end, SeqCst);
    IS_HELD.store(true, SeqCst);
    // SAFETY: zeros are a valid action, and the kernel writes only to it.
    let current = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut current);
        current
    };
    if HANDLERS.iter().any(|handler| *handler as usize == current.sa_sigaction) {
        return Ok(());
    }
    let is_free = |place: &OnceCell<libc::sigaction>| {
        place.get_or_init(|| current).sa_sigaction == current.sa_sigaction
    };
    let index = REPLACED.iter().position(is_free).ok_or(CudaError::NOT_SUPPORTED)?;
    let sa_flags = current.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
    let ours = libc::sigaction { sa_sigaction: HANDLERS[index] as usize, sa_flags, ..current };
    // SAFETY: the handler makes only async-signal-safe calls, and the shim is never unloaded.
    unsafe { libc::sigaction(libc::SIGSEGV, &ours, std::ptr::null_mut()) };
    Ok(())
}

/// Called once they are mapped again, and in a forked child, where nobody would do that.
pub fn release() {
    if IS_HELD.load(SeqCst) {
        // The count goes up first too, so that a thread that finds nothing held also finds a new release.
        RELEASED.notify();
        IS_HELD.store(false, SeqCst);
        RELEASED.notify();
    }
}

/// Returns true if the access is worth trying again.
fn waits_for(address: u64) -> bool {
    if !(LOWEST.load(SeqCst)..HIGHEST.load(SeqCst)).contains(&address) {
        return false;
    }
    loop {
        let notified = RELEASED.count();
        if !IS_HELD.load(SeqCst) {
            let releases = RELEASED.count();
            return RETRIED.replace(releases) != releases;
        }
        sleep::want();
        RELEASED.wait(notified);
    }
}

extern "C" fn on_fault<const INDEX: usize>(signal: c_int, about: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel has filled it in. A positive code means a fault, and so an address.
    let address = unsafe { ((*about).si_code > 0).then(|| (*about).si_addr() as u64) };
    if sys::catch_panic(|| address.is_some_and(waits_for)) == Some(true) {
        return;
    }
    let Some(replaced) = REPLACED[INDEX].get() else { return };
    // SAFETY: this is what the kernel would have done with that action. A handler of one argument ignores the others.
    unsafe {
        if matches!(replaced.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN)
            || replaced.sa_flags & libc::SA_RESETHAND != 0
        {
            libc::sigaction(signal, replaced, std::ptr::null_mut());
            // A fault comes again by itself, whereas a signal that was sent does not.
            address.is_none().then(|| libc::raise(signal));
        } else {
            std::mem::transmute::<usize, Handler>(replaced.sa_sigaction)(signal, about, context);
        }
    }
}
