//! What a caller can choose about an operation.

use std::time::Duration;

use super::observer::{Observer, Silent};
use crate::abi::cuda::GpuPair;

#[derive(Clone, Copy)]
pub struct Options {
    /// How long to wait for the program's running kernels and CUDA calls.
    pub lock_timeout: Duration,
    /// How long to wait for another command, and for each copy.
    pub timeout: Duration,
    pub force: Option<Force>,
    pub observer: &'static dyn Observer,
    /// For cuda-checkpoint's flags: the direct engine stays out of a checkpoint, and a job is the caller's concern.
    pub is_one_process: bool,
    /// Fetch stored images before anything else.
    pub needs_images: bool,
    /// Except those that the host cannot hold, which the restore then streams.
    pub may_stream: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            lock_timeout: Duration::from_secs(10),
            timeout: Duration::from_secs(600),
            force: None,
            observer: &Silent,
            is_one_process: false,
            needs_images: false,
            may_stream: false,
        }
    }
}

/// The checks to skip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Force {
    All,
    HostMemory,
}

/// `Force` as a variable, for callers such as CRIU's plugin whose flags are fixed.
pub const FORCE_VARIABLE: &str = "CUWAKE_FORCE";

#[derive(Default)]
pub struct RestoreOptions {
    /// How long to wait for enough free GPU memory.
    pub wait: Duration,
    /// It need not name every GPU.
    pub device_map: Vec<GpuPair>,
}

/// How much of a target a checkpoint takes off the GPU. With any but the first, the contexts may stay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    Everything,
    /// All that the direct engine holds. It is refused without that engine.
    AllButContexts,
    /// Everything, if the direct engine holds less.
    AtLeast(u64),
    /// As much of that as the direct engine holds. Everything, if it has nothing left.
    UpTo(u64),
}
