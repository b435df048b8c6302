//! The running staged engine, as the hooks and the layers above find it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::page::Page;
use crate::os::cpus;
use crate::shim::memory::pool::Pool;
use crate::shim::sys::process::Published;

static ENGINE: Published<Engine> = Published::new();

pub struct Engine {
    pub pool: Pool,
    pub status: &'static Page,
    pub restore_thread: i32,
    /// `CUWAKE_THREADS`, if it is set.
    pub(super) threads: Option<usize>,
    pub(super) sharers: AtomicUsize,
}

impl Engine {
    /// `None` until CUDA has started, if the driver is left to copy alone, and in a forked child.
    pub fn get() -> Option<&'static Self> {
        ENGINE.get()
    }

    pub fn publish(engine: Option<&'static Self>) {
        ENGINE.set(engine);
    }

    /// Resizes the copy workers to an equal share of the usable CPUs, which `sharers` processes divide.
    pub fn share_cpus(&self, sharers: usize) {
        self.sharers.store(sharers.max(1), Relaxed);
        self.pool.workers().resize(copy_threads(self.threads, sharers));
    }

    /// The threads for each of this many GPUs that the process copies at once.
    pub fn threads_for_each(&self, gpus: usize) -> usize {
        let all = self.pool.workers().size();
        if gpus > 1 { all.min(copy_threads(self.threads, self.sharers.load(Relaxed) * gpus)) } else { all }
    }
}

pub(super) fn copy_threads(chosen: Option<usize>, sharers: usize) -> usize {
    chosen.unwrap_or_else(|| cpus::copy_threads(cpus::usable(), sharers))
}
