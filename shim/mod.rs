//! The shim: what runs inside the program.
//!
//! One checkpoint, from end to end:
//!
//! 1. The program calls `cuInit`, which `watch` has wrapped. Until it succeeds, the shim does nothing.
//! 2. `Shim::start` makes the status page, the crew and the control socket, and `hooks` points libcuda's
//!    imports of `mmap`, `memcpy` and `munmap` at itself.
//! 3. A checkpoint is asked for, over the socket (`control`) or by any other process through the driver.
//! 4. The driver's restore thread maps its staging buffer, and gets it from the `pool`. It copies the GPU's
//!    bytes there 2 MiB at a time, and the crew (`copy`) shares each copy.
//! 5. A restore copies them back and unmaps the buffer. The pool keeps the pages for the next cycle.

mod control;
mod copy;
mod fork;
mod gpus;
mod hooks;
mod log;
mod pool;
mod rebind;
mod status;
mod sys;
mod watch;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use libloading::os::unix::Library;
use once_cell::sync::OnceCell;

use self::copy::{Crew, Kernels};
use self::log::{log, note};
use self::pool::Pool;
use crate::common::cpus;
use crate::common::cuda::CheckpointApi;
use crate::common::page::{Field, Note, Page, Text};
use crate::common::settings::{Engine, Pages, Settings};

static SHIM: OnceCell<Shim> = OnceCell::new();

pub struct Shim {
    settings: Settings,
    status: &'static Page,
    libcuda: &'static Library,
    api: Option<CheckpointApi>,
    restore_thread: Option<i32>,
    /// `None` if the driver is left to copy alone.
    pool: Option<Pool>,
}

impl Shim {
    /// `None` before CUDA starts, and in a forked child.
    fn get() -> Option<&'static Self> {
        SHIM.get().filter(|_| !fork::is_child())
    }

    /// Called after every `cuInit` that succeeds.
    fn start() {
        static STARTING: AtomicBool = AtomicBool::new(false);
        if STARTING.swap(true, SeqCst) {
            // Not for ever: this thread may hold the loader's lock, which the starting one needs.
            let deadline = Instant::now() + Duration::from_millis(500);
            while SHIM.get().is_none() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
            return;
        }
        let Some(libcuda) = watch::libcuda() else { return };
        let shim = SHIM.get_or_init(|| Self::new(libcuda));
        gpus::catch_up(shim);
        watch::report_unwatched();
        if let Some(Err(error)) = shim.api.map(|api| control::listen(shim, api)) {
            shim.status.note(Note::NoSocket);
            log!(Warn, "no control socket: {error}");
        }
    }

    fn new(libcuda: &'static Library) -> Self {
        let (settings, bad_values) = Settings::from_env();
        log::set_level(settings.log);
        for bad in bad_values {
            log!(Warn, "{bad}; using the default");
        }
        fork::watch();
        let status = status::create(&settings);
        let api = CheckpointApi::find(libcuda);
        let restore_thread = api.and_then(|api| api.restore_thread(std::process::id() as i32).ok());
        let mut shim = Self { settings, status, libcuda, api, restore_thread, pool: None };
        if api.is_none() {
            note(status, Note::NoCheckpointApi);
        } else if shim.settings.engine == Engine::Off {
            status.note(Note::EngineOff);
        } else if restore_thread.is_none() {
            note(status, Note::StagingNotSeen);
        } else if hooks::install() {
            shim.pool = Some(shim.start_pool());
        } else {
            note(status, Note::ImportsNotRebound);
        }
        shim
    }

    fn start_pool(&self) -> Pool {
        let kernels = Kernels::new(self.settings.copy, self.settings.cache);
        let pool = Pool::new(&self.settings, Crew::start(self.crew_size(1), kernels), self.status);
        if let Err(error) = pool.start_janitor() {
            log!(Warn, "the pool cannot be preallocated or released in the background: {error}");
        }
        self.status.set(Field::Threads, pool.crew().size() as u64);
        self.status
            .set(Field::TakesHugetlb, matches!(self.settings.pages, Pages::Auto | Pages::Hugetlb).into());
        self.status.set_text(Text::Kernel, &kernels.name());
        log!(Info, "ready: {} threads, {}", pool.crew().size(), kernels.name());
        pool
    }

    fn crew_size(&self, cpu_sharers: usize) -> usize {
        self.settings.threads.unwrap_or_else(|| cpus::crew_size(cpus::usable(), cpu_sharers))
    }
}
