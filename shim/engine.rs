//! The staged engine: the hooks, the pool and its crew, started together when CUDA starts.

use super::copy::{Crew, Kernels};
use super::guard::Guard;
use super::log::{log, note};
use super::pool::Pool;
use super::{Shim, hooks};
use crate::abi::cuda;
use crate::abi::page::{Field, Note, Text};
use crate::abi::settings::{self, Pages, Settings};
use crate::os::cpus;

pub struct Engine {
    pub pool: Pool,
    pub restore_thread: i32,
    threads: Option<usize>,
}

impl Engine {
    /// `None` leaves the driver to copy alone, and the status page says why.
    pub fn start(shim: &Shim, settings: &Settings) -> Option<Self> {
        let status = shim.status;
        let Some(api) = shim.api else {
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
        let version = shim.cuda_version();
        // Even with the engine off, since the hooks also guard the restore and see managed memory.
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
        let pool = Pool::new(settings, Crew::start(copy_threads(settings.threads, 1), kernels), status);
        if let Err(error) = pool.start_janitor() {
            log!(Warn, "the pool cannot be preallocated or released in the background: {error}");
        }
        status.set(Field::Threads, pool.crew().size() as u64);
        status.set(Field::TakesHugetlb, matches!(settings.pages, Pages::Auto | Pages::Hugetlb).into());
        status.set_text(Text::Kernel, &kernels.name());
        log!(Info, "ready: {} threads, {}", pool.crew().size(), kernels.name());
        Some(Self { pool, restore_thread, threads: settings.threads })
    }

    /// Sizes the crew for the CPUs as they are now, of which it gets one in `sharers`.
    pub fn share_cpus(&self, sharers: usize) {
        self.pool.crew().resize(copy_threads(self.threads, sharers));
    }
}

fn copy_threads(chosen: Option<usize>, sharers: usize) -> usize {
    chosen.unwrap_or_else(|| cpus::copy_threads(cpus::usable(), sharers))
}
