//! What NVML says about the host's GPUs.

use std::sync::OnceLock;

use anyhow::anyhow;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};

use crate::common::cuda::Uuid;

pub struct Gpu {
    pub uuid: Uuid,
    device: Device<'static>,
}

fn nvml() -> anyhow::Result<&'static Nvml> {
    static NVML: OnceLock<Result<Nvml, String>> = OnceLock::new();
    let started = NVML.get_or_init(|| Nvml::init().map_err(|error| error.to_string()));
    started.as_ref().map_err(|error| anyhow!("NVML is not available ({error})"))
}

pub fn driver_version() -> anyhow::Result<String> {
    Ok(nvml()?.sys_driver_version()?)
}

/// Leaves out a GPU that does not answer, such as one that belongs to another container.
pub fn all() -> anyhow::Result<Vec<Gpu>> {
    let nvml = nvml()?;
    let gpu = |index| {
        let device = nvml.device_by_index(index).ok()?;
        Some(Gpu { uuid: device.uuid().ok()?.parse().ok()?, device })
    };
    Ok((0..nvml.device_count()?).filter_map(gpu).collect())
}

impl Gpu {
    /// Each process on this GPU, with its bytes. In a container these may be the host's pids.
    pub fn holders(&self) -> Vec<(i32, u64)> {
        let processes = self.device.running_compute_processes().unwrap_or_default().into_iter();
        let holder =
            |process: nvml_wrapper::struct_wrappers::device::ProcessInfo| match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some((process.pid as i32, bytes)),
                UsedGpuMemory::Unavailable => None,
            };
        processes.filter_map(holder).collect()
    }
}

/// What `pid` holds on each GPU that lists it.
pub fn held_by(gpus: &[Gpu], pid: i32) -> Vec<(Uuid, u64)> {
    let on = |gpu: &Gpu| {
        gpu.holders().into_iter().find(|(holder, _)| *holder == pid).map(|(_, bytes)| (gpu.uuid, bytes))
    };
    gpus.iter().filter_map(on).collect()
}
