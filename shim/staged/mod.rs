//! The staged engine: it leaves the driver in charge of a checkpoint, and makes its `mmap`, `memcpy` and `munmap` fast.

mod engine;
mod guard;
mod hooks;
pub mod preemption;

pub use self::engine::Engine;
use self::engine::copy_threads;
use self::guard::Guard;
use super::memory::copy::{CopyWorkers, Kernels};
use super::memory::pool::Pool;
use super::sys::log::{log, note};
use super::sys::process::Process;
use crate::abi::cuda;
use crate::abi::page::{Field, Note, Text};
use crate::abi::settings::{self, Pages, Settings};

/// `None` leaves the driver to copy alone, and the status page says why.
pub fn start(process: &Process, settings: &Settings) -> Option<&'static Engine> {
    let status = process.status;
    let Some(api) = process.api else {
        log!(Warn, "{}", Note::NoCheckpointApi.explanation());
        return None;
    };
    let is_off = settings.engine == settings::Engine::Off;
    if is_off {
        status.note(Note::EngineOff);
    }
    let restore_thread = api
        .restore_thread(std::process::id() as i32)
        .inspect_err(|_| note(status, Note::StagingNotSeen))
        .ok()?;
    let version = process.cuda_version();
    // The hooks go in even with the engine off, since they also guard the restore and see managed memory.
    if !hooks::install(restore_thread, Guard::new(status, version)) {
        note(status, Note::ImportsNotRebound);
        return None;
    }
    status.set(Field::SeesMappings, 1);
    if is_off {
        return None;
    }
    if version != cuda::TESTED_VERSION {
        status.note(Note::UntestedDriver);
    }
    let kernels = Kernels::new(settings.copy, settings.cache);
    let pool = Pool::new(settings, CopyWorkers::start(copy_threads(settings.threads, 1), kernels), status);
    if let Err(error) = pool.start_page_worker() {
        log!(Warn, "the pool cannot be preallocated or released in the background: {error}");
    }
    status.set(Field::Threads, pool.workers().size() as u64);
    status.set(Field::TakesHugetlb, matches!(settings.pages, Pages::Auto | Pages::Hugetlb).into());
    status.set_text(Text::Kernel, &kernels.name());
    log!(Info, "ready: {} threads, {}", pool.workers().size(), kernels.name());
    Some(Box::leak(Box::new(Engine {
        pool,
        status,
        restore_thread,
        threads: settings.threads,
        sharers: 1.into(),
    })))
}
