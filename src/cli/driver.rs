//! The driver's checkpoint API, called from outside the target.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, anyhow};
use libloading::os::unix::Library;

use super::failure::refused;
use crate::common::cuda::{self, CheckpointApi, CudaError, State};

/// Loaded on first use, which takes longer than many a whole command.
pub fn libcuda() -> anyhow::Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    // SAFETY: libcuda's constructors ask nothing of their host.
    let load = || unsafe { Library::new(cuda::LIBRARY) }.map_err(|error| error.to_string());
    let library = LIBRARY.get_or_init(load).as_ref().map_err(|error| anyhow!("{error}"));
    library
        .context("cannot load the NVIDIA driver; install driver 570 or later, or put it on LD_LIBRARY_PATH")
}

pub fn api() -> anyhow::Result<CheckpointApi> {
    CheckpointApi::find(libcuda()?)
        .ok_or_else(|| refused(crate::common::page::Note::NoCheckpointApi.explanation()))
}

/// Holds the GPUs open from now on, without a context.
pub fn open_gpus() -> anyhow::Result<()> {
    // SAFETY: this is `cuInit`'s type, and it takes no pointer.
    let code = unsafe { libcuda()?.get::<unsafe extern "C" fn(u32) -> cuda::Code>(b"cuInit")?(0) };
    cuda::check(code).context("cannot open the GPU; `cuwake doctor` says why")
}

/// The driver's calls cannot be interrupted, so one that overruns is left behind on its thread.
pub fn within<T: Send + 'static>(limit: Duration, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(call()));
    receiver.recv_timeout(limit).ok()
}

/// `None` if there is no answer in time. The driver gives none until a step that is under way has ended.
pub fn state_within(api: CheckpointApi, pid: i32, limit: Duration) -> Option<Result<State, CudaError>> {
    within(limit, move || api.state(pid))
}
