//! What libcuda can tell of the GPUs, for a container that has no NVML.

use std::ffi::c_int;
use std::time::Duration;

use anyhow::Context;

use super::driver::{self, cu};
use crate::abi::cuda::{CudaError, MemoryProperties, Uuid};
use crate::abi::device::DeviceFacts;
use crate::os::deadline;

/// A GPU with less than this in use is empty but for processes that have only called `cuInit`.
pub const NEXT_TO_NOTHING: u64 = 16 << 20;
const GRANULE: u64 = 2 << 20;

#[derive(Clone, Copy)]
pub struct Device {
    ordinal: c_int,
    pub bytes: u64,
    pub has_mps: bool,
}

fn within<T: Send + 'static>(
    limit: Duration,
    calls: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let answer = deadline::within(limit, calls).context("the driver does not answer");
    answer.flatten().context("NVML is not installed, and libcuda cannot stand in")
}

/// True if this command's own environment may hide GPUs from it.
pub fn hides_some() -> bool {
    std::env::var_os("CUDA_VISIBLE_DEVICES").is_some()
}

pub fn earliest_release() -> anyhow::Result<u32> {
    let mut version = 0;
    // SAFETY: it writes one int.
    unsafe { cu!(cuDriverGetVersion(&mut version => *mut c_int))? };
    Ok(if version >= 13_000 { 580 } else { 570 })
}

/// Each with its UUID and model. There is none in a container that was given no GPU.
pub fn devices(limit: Duration) -> anyhow::Result<Vec<(Device, Uuid, String)>> {
    let describe = |ordinal| {
        let DeviceFacts { uuid, model, bytes, has_mps } = DeviceFacts::of(driver::libcuda()?, ordinal)?;
        Ok((Device { ordinal, bytes, has_mps }, uuid, model))
    };
    within(limit, move || {
        if driver::libcuda().is_err_and(|error| driver::is_not_installed(&error)) {
            return Ok(Vec::new());
        }
        let mut count = 0;
        // SAFETY: the second call writes one int.
        match unsafe { cu!(cuInit(0 => u32)).and(cu!(cuDeviceGetCount(&mut count => *mut c_int))) } {
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(&(CudaError::NO_DEVICE | CudaError::STUB_LIBRARY))
                ) =>
            {
                Ok(Vec::new())
            }
            counted => counted.and_then(|()| (0..count).map(describe).collect()),
        }
    })
}

impl Device {
    /// Takes the memory and gives it back, which needs no context.
    pub fn can_allocate(self, bytes: u64, limit: Duration) -> anyhow::Result<bool> {
        let bytes = bytes.min(self.bytes.saturating_sub(NEXT_TO_NOTHING)).max(GRANULE) / GRANULE * GRANULE;
        within(limit, move || {
            let (mut handle, properties) = (0, MemoryProperties::on(self.ordinal));
            // SAFETY: the first call reads `properties` and writes the handle, which the second gives up.
            unsafe {
                match cu!(cuMemCreate(&mut handle => *mut u64, bytes => u64, &properties => *const MemoryProperties, 0 => u64))
                {
                    Err(error) if error.downcast_ref() == Some(&CudaError::OUT_OF_MEMORY) => Ok(false),
                    made => made.and_then(|()| cu!(cuMemRelease(handle => u64))).map(|()| true),
                }
            }
        })
    }

    /// This counts the context that it needs in order to ask. If there is no room for one, all is in use.
    pub fn used_at_most(self, limit: Duration) -> anyhow::Result<u64> {
        within(limit, move || {
            let (mut context, mut free, mut total) = (0, 0, 0);
            // SAFETY: each call writes only the values that it is lent, and the context is this thread's alone.
            unsafe {
                if cu!(cuCtxCreate_v2(&mut context => *mut usize, 0 => u32, self.ordinal => c_int)).is_err() {
                    return Ok(self.bytes);
                }
                let asked = cu!(cuMemGetInfo_v2(&mut free => *mut u64, &mut total => *mut u64));
                cu!(cuCtxDestroy_v2(context => usize)).and(asked)?;
            }
            Ok(total.saturating_sub(free))
        })
    }
}
