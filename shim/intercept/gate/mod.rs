//! Holds the program's CUDA calls while the direct engine's memory is off the GPU. `docs/gate.md` shows why no call
//! can bypass it.
//!
//! `routes` makes every way into libcuda lead to a `thunk`, which calls `enter` and `leave` around the real
//! function. One word counts the calls inside and the open graph `captures`, so one load shows that both are zero.

pub mod captures;
pub mod originals;
pub mod routes;
pub mod sleep;
mod thunk;
mod turns;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::{Duration, Instant};

use crate::shim::sys::{self, Notifier};

const CALL: u64 = 1;
const CAPTURE: u64 = 1 << 32;
const SHUT: u64 = 1 << 63;
/// Holds calls as `SHUT` does. It is for a process that is idle, and lasts even where the driver moves the memory alone.
const SLEEPS: u64 = 1 << 62;
const HELD: u64 = SHUT | SLEEPS;

static WORD: AtomicU64 = AtomicU64::new(0);
static MAY_ENTER: Notifier = Notifier::new();
static RESTORE_THREAD: AtomicI32 = AtomicI32::new(0);

thread_local! {
    /// In a counted call, or one of the engine's own threads.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn captures_in(word: u64) -> u64 {
    (word & !HELD) / CAPTURE
}

/// Waits while the gate is shut. Returns true if the call was counted, and so must `leave`.
fn enter() -> bool {
    if IS_INSIDE.get() {
        return false;
    }
    loop {
        let notified = MAY_ENTER.count();
        let word = WORD.fetch_add(CALL, SeqCst);
        // A shut gate still admits calls while a capture is open, since ending the capture takes more calls, on any
        // thread.
        if word & HELD == 0 || captures_in(word) > 0 {
            IS_INSIDE.set(true);
            return true;
        }
        WORD.fetch_sub(CALL, SeqCst);
        if sys::thread_id() == RESTORE_THREAD.load(SeqCst) {
            return false;
        }
        if word & SLEEPS != 0 {
            sleep::want();
        }
        MAY_ENTER.wait(notified);
    }
}

/// Runs `work` with this thread counted out of its call, so that a checkpoint can come meanwhile.
pub fn outside<T>(work: impl FnOnce() -> T) -> T {
    leave();
    let result = work();
    enter();
    result
}

/// True if a call of this thread's would be held because the process sleeps. It waits while that is being decided.
fn meets_sleep() -> bool {
    while WORD.load(SeqCst) & SLEEPS != 0 && !IS_INSIDE.get() {
        if sleep::is_asleep() {
            return true;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    false
}

/// Holds new calls, and asks `is_idle`. Unless that is so and no call has come, they go on.
pub fn try_to_fall_asleep(is_idle: impl FnOnce() -> bool) -> bool {
    sleep::forget_wants();
    WORD.fetch_or(SLEEPS, SeqCst);
    let falls_asleep = is_idle() && !sleep::is_wanted();
    if falls_asleep {
        sleep::set_asleep(true)
    } else {
        end_sleep()
    }
    falls_asleep
}

/// Leaves the calls to `SHUT`, and counts as work.
pub fn end_sleep() {
    sleep::note_work();
    WORD.fetch_and(!SLEEPS, SeqCst);
    sleep::set_asleep(false);
    MAY_ENTER.notify();
}

/// The calls that have come since `end_sleep` try again, and so ask for a wake.
pub fn resume_sleep() {
    WORD.fetch_or(SLEEPS, SeqCst);
    sleep::set_asleep(true);
    MAY_ENTER.notify();
}

/// As `enter`, for a call that gives the GPU work for which another rank may be waiting.
fn enter_to_launch() -> bool {
    loop {
        let notified = MAY_ENTER.count();
        let is_counted = enter();
        if !is_counted || turns::take() || is_capturing() {
            return is_counted;
        }
        leave();
        MAY_ENTER.wait(notified);
    }
}

/// Runs `work` as a counted call, unless the gate is shut.
pub fn if_open(work: impl FnOnce()) {
    if WORD.fetch_add(CALL, SeqCst) & HELD == 0 {
        sys::catch_panic(work);
    }
    WORD.fetch_sub(CALL, SeqCst);
}

fn leave() {
    IS_INSIDE.set(false);
    WORD.fetch_sub(CALL, SeqCst);
}

/// Must be called inside a counted call. That way no capture can begin once `is_empty` has seen the count at zero.
fn capture_begins() {
    if WORD.fetch_add(CAPTURE, SeqCst) & HELD != 0 {
        MAY_ENTER.notify();
    }
}

fn capture_ends() {
    WORD.fetch_sub(CAPTURE, SeqCst);
}

fn is_capturing() -> bool {
    captures_in(WORD.load(SeqCst)) > 0
}

/// Holds new calls. Those inside go on.
pub fn shut() {
    WORD.fetch_or(SHUT, SeqCst);
}

/// True if the gate is shut, no call is inside and no capture is open. It stays so until the gate is opened.
pub fn is_empty() -> bool {
    let word = WORD.load(SeqCst);
    word & HELD != 0 && word & !HELD == 0
}

/// Returns false at the deadline.
pub fn wait_until_empty(deadline: Instant) -> bool {
    wait_until(is_empty, deadline)
}

fn wait_until(is_so: impl Fn() -> bool, deadline: Instant) -> bool {
    while !is_so() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Opens the shut gate for a moment.
pub fn admit_all(time: Duration) {
    open();
    std::thread::sleep(time);
    shut();
}

/// Opens the shut gate until `count` contexts other than the `busy` ones have launched once each, or for `time`.
pub fn admit_launches(busy: BTreeSet<usize>, count: usize, time: Duration) {
    let all = busy.len() + count;
    turns::begin(busy);
    open();
    wait_until(|| turns::spent() >= all, Instant::now() + time);
    shut();
    turns::end();
}

pub fn open() {
    WORD.fetch_and(!SHUT, SeqCst);
    MAY_ENTER.notify();
}

/// Lets this thread's calls pass a shut gate. The shim's own threads need that.
pub fn exempt_this_thread() {
    IS_INSIDE.set(true);
}

pub fn exempt_restore_thread(thread: i32) {
    RESTORE_THREAD.store(thread, SeqCst);
}

/// Opens the gate in a forked child, and counts only this thread's call. The child has no other thread, so nothing
/// else would open it.
pub fn reset_in_child() {
    turns::end();
    WORD.store(u64::from(IS_INSIDE.get()), SeqCst);
}
