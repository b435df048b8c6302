//! A futex that the restore thread can use, since it neither locks nor allocates.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Wakes sleeping threads without a lock, so `notify` never waits for a thread that is frozen.
#[derive(Default)]
pub struct Notifier(AtomicU32);

impl Notifier {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// The number of notifications so far. Read it before looking for work and pass it to `wait`, so that a
    /// notification in between is not missed.
    pub fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn wait(&self, notified: u32) {
        wait_while_equal(&self.0, notified);
    }

    pub fn wait_for(&self, notified: u32, limit: Duration) {
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        futex(&self.0, libc::FUTEX_WAIT, notified, Some(&limit));
    }

    pub fn notify(&self) {
        self.0.fetch_add(1, SeqCst);
        futex(&self.0, libc::FUTEX_WAKE, i32::MAX as u32, None);
    }
}

/// It may return early. CRIU starts the wait again, so a restored thread looks at the word afresh.
pub fn wait_while_equal(word: &AtomicU32, value: u32) {
    futex(word, libc::FUTEX_WAIT, value, None);
}

fn futex(word: &AtomicU32, operation: i32, value: u32, limit: Option<&libc::timespec>) {
    let limit = limit.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the word outlives the call, and neither operation writes to it.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, limit)
    };
}
