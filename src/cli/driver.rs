//! The driver's checkpoint API, called from outside the target.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Context;
use libloading::os::unix::Library;
use once_cell::sync::OnceCell;

use super::failure::refused;
use crate::common::cuda::{self, CheckpointApi, CudaError, State};

/// Loaded on first use, which takes longer than many a whole command.
pub fn libcuda() -> anyhow::Result<&'static Library> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    // SAFETY: libcuda's constructors ask nothing of their host.
    let library = LIBRARY.get_or_try_init(|| unsafe { Library::new(cuda::LIBRARY) });
    library
        .context("cannot load the NVIDIA driver; install driver 570 or later, or put it on LD_LIBRARY_PATH")
}

/// For the error of a library that could not be loaded. Only the loader's words tell, and it uses the same
/// ones if it cannot open any file just now.
pub fn is_not_installed(error: &anyhow::Error) -> bool {
    format!("{error:#}").contains("No such file") && std::fs::File::open("/proc/self/exe").is_ok()
}

pub fn api() -> anyhow::Result<CheckpointApi> {
    CheckpointApi::find(libcuda()?)
        .ok_or_else(|| refused(crate::common::page::Note::NoCheckpointApi.explanation()))
}

/// Calls a driver function by name, with its argument types spelt out as in `cuda.h`.
macro_rules! cu {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        use $crate::common::cuda::{Code, check};
        let name = stringify!($name);
        let function = $crate::cli::driver::libcuda()?.get::<unsafe extern "C" fn($($type),*) -> Code>(name.as_bytes())?;
        anyhow::Context::context(check(function($($argument),*)), name)
    }};
}
pub(super) use cu;

/// Holds the GPUs open from now on, without a context.
pub fn open_gpus() -> anyhow::Result<()> {
    // SAFETY: it takes no pointer.
    let opened = within(Duration::from_secs(60), || unsafe { cu!(cuInit(0 => u32)) });
    opened
        .context("the driver does not answer")
        .flatten()
        .context("cannot open the GPU; `cuwake doctor` says why")
}

/// The driver's calls cannot be interrupted, so one that overruns is left behind on its thread.
pub fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(call()))
        .map_err(|error| io::Error::other(format!("cannot start a thread: {error}")))?;
    receiver.recv_timeout(limit).map_err(|_| io::ErrorKind::TimedOut.into())
}

/// `None` if there is no answer in time. The driver gives none until a step that is under way has ended.
pub fn state_within(api: CheckpointApi, pid: i32, limit: Duration) -> Option<Result<State, CudaError>> {
    within(limit, move || api.state(pid)).ok()
}

/// The id of a process's restore thread, or the driver's error.
pub fn restore_thread(pid: i32) -> anyhow::Result<Result<i32, CudaError>> {
    let api = api()?;
    within(Duration::from_secs(30), move || api.restore_thread(pid))
        .with_context(|| format!("the driver does not say whether pid {pid} uses CUDA"))
}
