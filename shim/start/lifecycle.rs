//! Starts the layers once the driver is up, and resets them in a forked child.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use crate::abi::cuda::CheckpointApi;
use crate::abi::page::{Note, Text};
use crate::abi::settings::{COMMAND_PID, Settings};
use crate::shim::control;
use crate::shim::direct::Direct;
use crate::shim::intercept::{gate, gpus, loader, watch};
use crate::shim::staged::{self, Engine};
use crate::shim::sys::log::{self, log};
use crate::shim::sys::process::Process;
use crate::shim::sys::{fork, status};

static ATTACHING: AtomicBool = AtomicBool::new(false);
static STARTING: AtomicBool = AtomicBool::new(false);
/// Each engine is running, or is known not to run.
static STARTED: AtomicBool = AtomicBool::new(false);

/// NVML starts the driver's restore thread too, so such a process is locked and checkpointed with the rest.
/// It gets a status page and a socket, but logs nothing and has nothing to copy.
pub fn nvml_started() {
    let is_our_command = || std::env::var(COMMAND_PID).is_ok_and(|pid| pid == std::process::id().to_string());
    let has_restore_thread =
        || CheckpointApi::find(loader::libcuda()?)?.restore_thread(std::process::id() as i32).ok();
    if !ATTACHING.load(SeqCst) && !is_our_command() && has_restore_thread().is_some() {
        attach();
    }
}

/// Called after every `cuInit` that succeeds.
pub fn cuda_started() {
    let Some(process) = attach() else { return };
    if !goes_first(&STARTING, || STARTED.load(SeqCst)) {
        return;
    }
    // The settings are read again, since a program may change them at any time before it starts CUDA.
    let (settings, bad_values) = Settings::from_env();
    log::set_level(settings.log);
    for bad in bad_values {
        log!(Warn, "{bad}; using the default");
    }
    process.status.set_text(Text::Name, settings.name.as_deref().unwrap_or_default());
    process.socket_error.get().inspect(|error| log!(Warn, "no control socket: {error}"));
    Engine::publish(staged::start(process, &settings));
    // A process that only calls cuInit, such as an API server, has no image. So the pool waits for a context.
    gpus::start_recording(|numa_node| {
        _ = Engine::get().inspect(|engine| engine.pool.preallocate_near(numa_node))
    });
    Direct::publish(Direct::start(process, &settings));
    STARTED.store(true, SeqCst);
    gpus::catch_up(process);
    watch::report_unwatched();
    gpus::list_visible(process);
}

/// Makes the status page and the control socket, once.
fn attach() -> Option<&'static Process> {
    if !goes_first(&ATTACHING, || Process::get().is_some()) {
        return Process::get();
    }
    let libcuda = loader::libcuda()?;
    let settings = Settings::from_env().0;
    // SAFETY: the handler only stores to atomics, and checks and closes descriptors.
    unsafe { fork::watch(reset_in_child) };
    let (status, api) = (status::create(&settings), CheckpointApi::find(libcuda));
    let process: &Process =
        Box::leak(Box::new(Process { status, libcuda, api, socket_error: OnceCell::new() }));
    match api.map(|api| control::listen(status, api, &settings)) {
        Some(Ok(())) => {}
        Some(Err(error)) => {
            status.note(Note::NoSocket);
            let _ = process.socket_error.set(error);
        }
        None => _ = status.note(Note::NoCheckpointApi),
    }
    Process::publish(Some(process));
    Some(process)
}

/// A forked child gets none of its parent's threads, pool, status page or socket. If the parent had only used NVML,
/// the driver lets the child start CUDA, and so the shim may attach again.
extern "C" fn reset_in_child() {
    Process::publish(None);
    Engine::publish(None);
    Direct::reset_in_child();
    gate::reset_in_child();
    ATTACHING.store(STARTING.load(SeqCst), SeqCst);
    fork::close_descriptors();
}

/// True for the first caller. The others wait up to 500 ms for it to finish. They cannot wait for ever, since one of
/// them may hold the loader's lock, which the first one needs.
fn goes_first(taken: &AtomicBool, is_done: impl Fn() -> bool) -> bool {
    let is_first = !taken.swap(true, SeqCst);
    let since = Instant::now();
    while !is_first && !is_done() && since.elapsed() < Duration::from_millis(500) {
        std::thread::sleep(Duration::from_millis(1));
    }
    is_first
}
