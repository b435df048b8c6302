//! The gate's part in leaving the GPU when idle: when the last work was, and what a call does while the process sleeps.
//!
//! A call that only asks is answered here if that can be done, so that a watchdog wakes nothing. Any other wants a wake.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use super::{originals, turns};
use crate::abi::cuda::{Code, CudaError};
use crate::shim::intercept::gpus;
use crate::shim::sys::Notifier;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
static LAST_WORK_MS: AtomicU64 = AtomicU64::new(0);
/// Calls are held, and the GPU is known to have no work left.
static IS_ASLEEP: AtomicBool = AtomicBool::new(false);
static IS_WANTED: AtomicBool = AtomicBool::new(false);
/// The calls that were let into the driver during the sleep, and have not come out.
static PASSING: AtomicU32 = AtomicU32::new(0);
/// Notified when any of the last three changes.
pub static CHANGED: Notifier = Notifier::new();

thread_local! {
    static HAS_WORKED: Cell<bool> = const { Cell::new(false) };
    /// The free and the total bytes that this thread was last told.
    static MEMORY: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// A call that gives the GPU no work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Question {
    IsDone,
    Memory,
    Device,
    /// The driver answers it from the host's memory.
    Other,
}

/// The coarse clock costs a call a few nanoseconds.
fn now_ms() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes that one value.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

pub fn enable() {
    IS_ENABLED.store(true, SeqCst);
    note_work();
}

pub(super) fn is_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

pub(super) fn note_work() {
    let now = now_ms();
    // Mostly it is the same, and a store would take the line from the other threads' caches.
    if LAST_WORK_MS.load(Relaxed) != now {
        LAST_WORK_MS.store(now, Relaxed);
    }
    HAS_WORKED.set(true);
}

pub fn time_idle() -> Duration {
    Duration::from_millis(now_ms().saturating_sub(LAST_WORK_MS.load(Relaxed)))
}

/// Before calls are held.
pub(super) fn forget_wants() {
    IS_WANTED.store(false, SeqCst);
}

pub(super) fn set_asleep(is_asleep: bool) {
    IS_ASLEEP.store(is_asleep, SeqCst);
    CHANGED.notify();
}

pub fn is_asleep() -> bool {
    IS_ASLEEP.load(SeqCst)
}

/// Safe in a signal handler. It means nothing to a process that is not asleep.
pub fn want() {
    if !IS_WANTED.swap(true, SeqCst) {
        CHANGED.notify();
    }
}

pub fn is_wanted() -> bool {
    IS_WANTED.load(SeqCst)
}

/// The driver may hold such a call until the restore, and then it has to want one.
pub fn has_passing_calls() -> bool {
    PASSING.load(SeqCst) > 0
}

pub(super) fn begin_passing() {
    PASSING.fetch_add(1, SeqCst);
    CHANGED.notify();
}

pub(super) fn end_passing() {
    PASSING.fetch_sub(1, SeqCst);
}

/// A function that stands in for the driver's while the process is asleep.
pub(super) fn answer_to(question: Question) -> Option<usize> {
    extern "C" fn is_done() -> Code {
        0
    }
    extern "C" fn memory(free: Option<&mut usize>, total: Option<&mut usize>) -> Code {
        let (last_free, last_total) = MEMORY.get().unwrap_or_default();
        free.into_iter().for_each(|free| *free = last_free);
        total.into_iter().for_each(|total| *total = last_total);
        0
    }
    extern "C" fn device(out: Option<&mut c_int>) -> Code {
        let answer = out.zip(gpus::only_device()).map(|(out, device)| *out = device);
        answer.map_or(CudaError::INVALID_VALUE.code(), |()| 0)
    }
    match question {
        Question::IsDone => Some(is_done as *const () as usize),
        // A thread that works may be about to allocate by the answer, and must get a true one.
        Question::Memory => {
            (!HAS_WORKED.get() && MEMORY.get().is_some()).then_some(memory as *const () as usize)
        }
        Question::Device => (gpus::only_device().is_some() && turns::current_context() != 0)
            .then_some(device as *const () as usize),
        Question::Other => None,
    }
}

/// `cuMemGetInfo_v2`, whose answer is kept.
pub(super) extern "C" fn ask_memory(free: *mut usize, total: *mut usize) -> Code {
    let Some(function) = originals::driver_function(c"cuMemGetInfo_v2") else {
        return CudaError::NOT_FOUND.code();
    };
    // SAFETY: the type is that of cuda.h, and each pointer is null or the caller's.
    unsafe {
        let code = std::mem::transmute::<usize, unsafe extern "C" fn(*mut usize, *mut usize) -> Code>(
            function,
        )(free, total);
        MEMORY.set(free.as_ref().copied().zip(total.as_ref().copied()).filter(|_| code == 0));
        code
    }
}
