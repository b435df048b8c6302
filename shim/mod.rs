//! The shim: what runs inside the program.
//!
//! One checkpoint, from end to end:
//!
//! 1. The program calls `cuInit`, which `watch` has wrapped. Until the driver is up, the shim does nothing.
//! 2. `Shim::attach` makes the status page and the control socket. `Engine::start` makes the crew and the pool,
//!    and `hooks` points libcuda's imports of `mmap`, `memcpy` and `munmap` at itself.
//! 3. A checkpoint is asked for, over the socket (`control`) or by any other process through the driver.
//! 4. The driver's restore thread maps its staging buffer, and gets it from the `pool`. It copies the GPU's
//!    bytes there 2 MiB at a time, and the crew (`copy`) shares each copy.
//! 5. A restore copies them back and unmaps the buffer. The pool keeps the pages for the next cycle.
//!
//! With the `direct` engine, the large allocations leave before step 4 and return after step 5, behind the `gate`.

mod control;
mod copy;
mod direct;
mod engine;
mod fork;
mod gate;
mod gpus;
mod guard;
mod hooks;
mod log;
mod low_addresses;
mod pool;
mod status;
mod sys;
mod timing;
mod watch;

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::{Duration, Instant};

use libloading::os::unix::Library;
use once_cell::sync::OnceCell;

use self::control::Control;
use self::direct::Direct;
use self::engine::Engine;
use self::log::log;
use crate::abi::cuda::CheckpointApi;
use crate::abi::page::{Note, Page, Text};
use crate::abi::settings::{COMMAND_PID, Settings};

static SHIM: AtomicPtr<Shim> = AtomicPtr::new(std::ptr::null_mut());
static ATTACHING: AtomicBool = AtomicBool::new(false);
static STARTING: AtomicBool = AtomicBool::new(false);

pub struct Shim {
    status: &'static Page,
    libcuda: &'static Library,
    api: Option<CheckpointApi>,
    control: Control,
    /// Set once CUDA has started. It holds `None` if the driver is left to copy alone.
    engine: OnceCell<Option<Engine>>,
    /// Set last. It holds `None` unless that engine was chosen and can run.
    direct: OnceCell<Option<&'static Direct>>,
}

impl Shim {
    /// `None` until the driver is up, and in a forked child.
    fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or from a box that is never freed.
        unsafe { SHIM.load(Acquire).as_ref() }
    }

    fn engine(&self) -> Option<&Engine> {
        self.engine.get()?.as_ref()
    }

    fn direct(&self) -> Option<&'static Direct> {
        *self.direct.get()?
    }

    /// As `cuDriverGetVersion` gives it, or 0.
    fn cuda_version(&self) -> i32 {
        let mut version = 0;
        // SAFETY: this is the function's type, and it writes one int.
        unsafe {
            let get = self.libcuda.get::<unsafe extern "C" fn(*mut i32) -> i32>(b"cuDriverGetVersion\0");
            let _ = get.map(|get| get(&mut version));
        }
        version
    }

    /// NVML starts the driver's restore thread too, so such a process is locked and checkpointed with the rest.
    /// It gets a page and a socket, in silence, but has nothing to copy.
    fn nvml_started() {
        let is_our_command =
            || std::env::var(COMMAND_PID).is_ok_and(|pid| pid == std::process::id().to_string());
        let has_restore_thread =
            || CheckpointApi::find(watch::libcuda()?)?.restore_thread(std::process::id() as i32).ok();
        if !ATTACHING.load(SeqCst) && !is_our_command() && has_restore_thread().is_some() {
            Self::attach();
        }
    }

    /// Called after every `cuInit` that succeeds.
    fn cuda_started() {
        let Some(shim) = Self::attach() else { return };
        if !goes_first(&STARTING, || shim.direct.get().is_some()) {
            return;
        }
        // Read afresh, since a program may set them at any time before it starts CUDA.
        let (settings, bad_values) = Settings::from_env();
        log::set_level(settings.log);
        for bad in bad_values {
            log!(Warn, "{bad}; using the default");
        }
        shim.status.set_text(Text::Name, settings.name.as_deref().unwrap_or_default());
        shim.control.warn_if_unreachable();
        let _ = shim.engine.set(Engine::start(shim, &settings));
        let _ = shim.direct.set(Direct::start(shim, &settings));
        gpus::catch_up(shim);
        watch::report_unwatched();
        gpus::list_visible(shim);
    }

    fn attach() -> Option<&'static Self> {
        if !goes_first(&ATTACHING, || Self::get().is_some()) {
            return Self::get();
        }
        let libcuda = watch::libcuda()?;
        let settings = Settings::from_env().0;
        fork::watch();
        let (status, api) = (status::create(&settings), CheckpointApi::find(libcuda));
        let shim: &'static Self = Box::leak(Box::new(Self {
            status,
            libcuda,
            api,
            control: Control::default(),
            engine: OnceCell::new(),
            direct: OnceCell::new(),
        }));
        match api {
            Some(api) => control::listen(shim, api, &settings),
            None => _ = status.note(Note::NoCheckpointApi),
        }
        SHIM.store(std::ptr::from_ref(shim).cast_mut(), Release);
        Some(shim)
    }

    /// In a forked child. It may start afresh, as the driver lets it, if its parent had only used NVML.
    fn forget() {
        SHIM.store(std::ptr::null_mut(), Release);
        gate::reset_in_child();
        ATTACHING.store(STARTING.load(SeqCst), SeqCst);
    }
}

/// True for one caller. The others wait for it, but not for ever: one of them may hold the loader's lock, which
/// the first one needs.
fn goes_first(taken: &AtomicBool, is_done: impl Fn() -> bool) -> bool {
    let is_first = !taken.swap(true, SeqCst);
    let since = Instant::now();
    while !is_first && !is_done() && since.elapsed() < Duration::from_millis(500) {
        std::thread::sleep(Duration::from_millis(1));
    }
    is_first
}
