//! What NVML says about the host's GPUs.

use std::fmt;
use std::sync::{Mutex, OnceLock};

use anyhow::anyhow;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use super::target::Member;
use crate::common::cuda::{State, Uuid};

pub struct Gpu {
    pub uuid: Uuid,
    index: u32,
    pub device: Device<'static>,
    census: Mutex<Option<Census>>,
    mps_clients: Mutex<Option<Vec<i32>>>,
}

/// Listing the processes takes many milliseconds beside a large one, so a list serves until `used` changes.
#[derive(Clone)]
struct Census {
    used: Option<u64>,
    holders: Vec<(i32, u64)>,
    is_complete: bool,
}

pub struct Memory {
    pub free: u64,
    pub used: u64,
}

/// It stays open, which keeps a GPU without persistence mode ready for a restore.
fn nvml() -> anyhow::Result<&'static Nvml> {
    static NVML: OnceLock<Result<Nvml, String>> = OnceLock::new();
    let started = NVML.get_or_init(|| Nvml::init().map_err(|error| error.to_string()));
    started.as_ref().map_err(|error| anyhow!("NVML is not available ({error})"))
}

/// Opening the GPUs takes about 20 ms, which `work` hides.
pub fn opened_during<T>(work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        scope.spawn(|| super::trace::span("open NVML", || all().is_ok()));
        work()
    })
}

pub fn driver_version() -> anyhow::Result<String> {
    Ok(nvml()?.sys_driver_version()?)
}

/// As in "driver 580".
pub fn driver_release() -> Option<u32> {
    driver_version().ok()?.split('.').next()?.parse().ok()
}

/// Leaves out a GPU that does not answer, such as one that belongs to another container.
pub fn all() -> anyhow::Result<&'static [Gpu]> {
    static GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();
    let nvml = nvml()?;
    let gpu = |index| {
        let device = nvml.device_by_index(index).ok()?;
        let uuid = device.uuid().ok()?.parse().ok()?;
        Some(Gpu { uuid, index, device, census: Mutex::default(), mps_clients: Mutex::default() })
    };
    Ok(GPUS.get_or_init(|| (0..nvml.device_count().unwrap_or(0)).filter_map(gpu).collect()))
}

/// For a command that lives on: another process of the same size may have taken a listed one's place.
pub fn forget_processes() {
    for gpu in all().unwrap_or_default() {
        *gpu.census.lock().unwrap() = None;
        *gpu.mps_clients.lock().unwrap() = None;
    }
}

impl Gpu {
    pub fn memory(&self) -> Option<Memory> {
        self.device.memory_info().ok().map(|memory| Memory { free: memory.free, used: memory.used })
    }

    /// Each process on this GPU, with its bytes. In a container these may be the host's pids.
    pub fn holders(&self) -> Vec<(i32, u64)> {
        self.census().holders
    }

    pub fn lists_every_holder(&self) -> bool {
        self.census().is_complete
    }

    fn census(&self) -> Census {
        let used = self.memory().map(|memory| memory.used);
        let mut census = self.census.lock().unwrap();
        census.take_if(|census| census.used != used || used.is_none());
        let take = || {
            let listed = self.device.running_compute_processes().ok();
            let holders: Vec<_> = listed.iter().flatten().filter_map(holder).collect();
            Census { used, is_complete: listed.is_some_and(|listed| listed.len() == holders.len()), holders }
        };
        census.get_or_insert_with(take).clone()
    }

    /// The device file that every user of this GPU shares.
    pub fn device_file(&self) -> Option<String> {
        Some(format!("/dev/nvidia{}", self.device.minor_number().ok()?))
    }

    pub fn mps_clients(&self) -> Vec<i32> {
        let clients = || self.device.mps_running_compute_processes().unwrap_or_default();
        let pids = || clients().into_iter().map(|process| process.pid as i32).collect();
        self.mps_clients.lock().unwrap().get_or_insert_with(pids).clone()
    }

    pub fn is_split_by_mig(&self) -> bool {
        self.device.mig_mode().is_ok_and(|mode| mode.current != 0)
    }
}

fn holder(process: &ProcessInfo) -> Option<(i32, u64)> {
    match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some((process.pid as i32, bytes)),
        UsedGpuMemory::Unavailable => None,
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.index)
    }
}

/// The GPU that a process knows as `uuid`. After a move to another host with one GPU, it is that one.
pub fn find(gpus: &[Gpu], uuid: Uuid) -> Option<&Gpu> {
    gpus.iter().find(|gpu| gpu.uuid == uuid).or(gpus.first().filter(|_| gpus.len() == 1))
}

/// What a member holds on each GPU that lists it.
pub fn held_by(gpus: &[Gpu], member: &Member) -> Vec<(Uuid, u64)> {
    let Some(pid) = member.process.as_ref().map(|process| process.pid) else { return Vec::new() };
    let on = |gpu: &Gpu| {
        gpu.holders().into_iter().find(|(holder, _)| *holder == pid).map(|(_, bytes)| (gpu.uuid, bytes))
    };
    gpus.iter().filter_map(on).collect()
}

/// All that a member in `state` holds. `None` where NVML cannot see it.
pub fn bytes_of(gpus: &[Gpu], member: &Member, state: Option<State>) -> Option<u64> {
    let held = held_by(gpus, member);
    let holds_nothing =
        state == Some(State::Checkpointed) || member.page().is_some_and(|page| page.gpus().is_empty());
    (!held.is_empty() || holds_nothing).then(|| held.iter().map(|(_, bytes)| bytes).sum())
}
