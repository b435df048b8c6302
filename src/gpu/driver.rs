//! The driver's checkpoint API, called from outside the target.

use std::time::Duration;

use anyhow::Context;
use libloading::os::unix::Library;
use once_cell::sync::OnceCell;

use crate::abi::cuda::{self, CheckpointApi, CudaError, State};
use crate::os::deadline::within;
use crate::os::failure::refused;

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
        .ok_or_else(|| refused(crate::abi::page::Note::NoCheckpointApi.explanation()))
}

/// Calls a driver function by name, with its argument types spelt out as in `cuda.h`.
macro_rules! cu {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        use $crate::abi::cuda::{Code, check};
        let name = stringify!($name);
        let function = $crate::gpu::driver::libcuda()?.get::<unsafe extern "C" fn($($type),*) -> Code>(name.as_bytes())?;
        anyhow::Context::context(check(function($($argument),*)), name)
    }};
}
pub(crate) use cu;

/// Holds the GPUs open from now on, without a context.
pub fn open_gpus() -> anyhow::Result<()> {
    // SAFETY: it takes no pointer.
    let opened = within(Duration::from_secs(60), || unsafe { cu!(cuInit(0 => u32)) });
    opened
        .context("the driver does not answer")
        .flatten()
        .context("cannot open the GPU; `cuwake doctor` says why")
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
