//! The host's GPUs, through NVML or, where that is not installed, through libcuda. Every call has a deadline.

mod cuda;
pub mod driver;
mod nvml;
pub mod uploader;

use std::fmt;
use std::time::Duration;

use anyhow::{anyhow, bail};
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use tracing::info_span;

pub use self::cuda::NEXT_TO_NOTHING;
use crate::abi::cuda::Uuid;
use crate::abi::device::is_mig_instance;
use crate::os::threads;

/// The longest that a call may take. Starting GPUs that lack persistence mode takes seconds for each.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// For figures that are only shown.
pub const BRIEFLY: Duration = Duration::from_secs(5);

/// Lists of processes are kept for as long as this lives, so open it anew for each operation.
#[derive(Default)]
pub struct Gpus {
    list: Vec<Gpu>,
    /// Those that do not answer, such as one that belongs to another container.
    left_out: usize,
}

pub struct Gpu {
    pub uuid: Uuid,
    pub model: String,
    pub index: u32,
    source: Source,
    limit: Duration,
    processes: Mutex<Option<ProcessList>>,
    /// Within `Gpus::at_one_moment`, whether `processes` has been brought up to date there.
    is_current: Mutex<Option<bool>>,
    mps_clients: Mutex<Option<Vec<i32>>>,
    is_split: OnceCell<bool>,
}

#[derive(Clone, Copy)]
enum Source {
    Nvml(&'static Device<'static>),
    Cuda(cuda::Device),
}

/// Listing the processes takes many milliseconds beside a large one, so a list serves until `used` changes.
#[derive(Clone, Default)]
pub struct ProcessList {
    used: u64,
    /// Each process with its bytes. In a container these may be the host's pids.
    pub holders: Vec<(i32, u64)>,
    pub is_complete: bool,
}

pub struct Memory {
    pub free: u64,
    pub used: u64,
}

/// Opening the GPUs takes about 20 ms, which `work` hides.
pub fn opened_during<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let open = move || info_span!("open NVML").in_scope(|| Gpus::through_nvml(limit).is_ok());
        let _ = threads::spawn_in(scope, open);
        work()
    })
}

/// The file that every user of a GPU shares.
pub fn device_file(minor: u32) -> String {
    format!("/dev/nvidia{minor}")
}

pub fn driver_version() -> anyhow::Result<String> {
    Ok(nvml::within(PATIENCE, || nvml::library()?.sys_driver_version())?)
}

impl Gpus {
    /// For a check. An NVML that is installed and fails is an error, since the host may be in any state then.
    pub fn open(limit: Duration) -> anyhow::Result<Self> {
        match Self::through_nvml(limit) {
            Err(error) if matches!(error.downcast_ref(), Some(nvml::Error::NotInstalled)) => {
                let limit = limit.min(PATIENCE);
                let gpu = |(index, (device, uuid, model))| {
                    Gpu::new(uuid, model, index, Source::Cuda(device), limit)
                };
                Ok(Self {
                    list: (0..).zip(cuda::devices(limit)?).map(gpu).collect(),
                    left_out: cuda::hides_some().into(),
                })
            }
            gpus => gpus,
        }
    }

    /// This never starts CUDA.
    pub fn through_nvml(limit: Duration) -> anyhow::Result<Self> {
        let limit = limit.min(PATIENCE);
        let (devices, left_out) = nvml::within(limit, nvml::devices)?;
        let gpu = |found: &'static nvml::Found| {
            Gpu::new(found.uuid, found.model.clone(), found.index, Source::Nvml(&found.device), limit)
        };
        Ok(Self { list: devices.into_iter().map(gpu).collect(), left_out })
    }

    /// True where there is neither NVML nor a GPU for libcuda, as in a sidecar.
    pub fn are_absent(&self) -> bool {
        self.list.is_empty()
    }

    pub fn all(&self) -> &[Gpu] {
        &self.list
    }

    pub fn get(&self, uuid: Uuid) -> Option<&Gpu> {
        self.list.iter().find(|gpu| gpu.uuid == uuid)
    }

    /// The GPU that a process knows as `uuid`. After a move to another host with one GPU, it is that one.
    pub fn find(&self, uuid: Uuid) -> anyhow::Result<&Gpu> {
        let only = self.list.first().filter(|_| self.list.len() + self.left_out == 1);
        self.get(uuid).or(only).ok_or_else(|| anyhow!("this command cannot see {uuid}"))
    }

    /// During `work`, each GPU is asked for its processes only once. Otherwise a look at each of N ranks on N GPUs
    /// would take N² calls.
    pub fn at_one_moment<T>(&self, work: impl FnOnce() -> T) -> T {
        let set = |is_current| self.list.iter().for_each(|gpu| *gpu.is_current.lock() = is_current);
        set(Some(false));
        let result = work();
        set(None);
        result
    }

    /// What a process holds on each GPU that lists it.
    pub fn held_by(&self, pid: i32) -> anyhow::Result<Vec<(Uuid, u64)>> {
        let mut held = Vec::new();
        for gpu in &self.list {
            let holders = gpu.processes()?.holders.into_iter();
            held.extend(
                holders.filter(|(holder, _)| *holder == pid).map(|(_, bytes)| (gpu.uuid, bytes)).take(1),
            );
        }
        Ok(held)
    }

    /// True if a process that `held_by` does not find holds nothing.
    pub fn list_every_holder(&self) -> bool {
        let is_complete = |gpu: &Gpu| gpu.processes().is_ok_and(|processes| processes.is_complete);
        !self.list.is_empty() && self.left_out == 0 && self.list.iter().all(is_complete)
    }

    /// As in "driver 580". libcuda tells only the earliest that it can be.
    pub fn driver_release(&self) -> anyhow::Result<u32> {
        if self.list.iter().any(|gpu| matches!(gpu.source, Source::Cuda(_))) {
            return cuda::earliest_release();
        }
        let version = driver_version()?;
        let release = version.split('.').next().and_then(|release| release.parse().ok());
        release.ok_or_else(|| anyhow!("NVML calls the driver {version:?}"))
    }

    /// Those that a process with this `CUDA_VISIBLE_DEVICES` can see. CUDA numbers GPUs of different models in an order
    /// of its own, so numbers narrow the list only where all are alike.
    pub fn visible_with(&self, variable: Option<&str>) -> Vec<Uuid> {
        let narrowed = variable.and_then(|list| self.named_by(list));
        narrowed.unwrap_or_else(|| self.list.iter().map(|gpu| gpu.uuid).collect())
    }

    /// `None` unless each entry of this `CUDA_VISIBLE_DEVICES` is sure to name one of them.
    pub fn named_by(&self, list: &str) -> Option<Vec<Uuid>> {
        let are_alike = self.left_out == 0 && self.list.iter().all(|gpu| gpu.model == self.list[0].model);
        let named = |entry: &str| {
            let is_it = |gpu: &&Gpu| match entry.parse::<u32>() {
                Ok(index) => are_alike && gpu.index == index,
                Err(_) => entry.starts_with("GPU-") && gpu.uuid.to_string().starts_with(entry),
            };
            Some(self.list.iter().find(is_it)?.uuid)
        };
        list.split(',').map(str::trim).map(named).collect()
    }
}

impl Gpu {
    fn new(uuid: Uuid, model: String, index: u32, source: Source, limit: Duration) -> Self {
        let (processes, is_current, mps_clients, is_split) = Default::default();
        Self { uuid, model, index, source, limit, processes, is_current, mps_clients, is_split }
    }

    pub fn has_nvml(&self) -> bool {
        matches!(self.source, Source::Nvml(_))
    }

    /// `None` if NVML does not offer that here.
    pub fn ask<T: Send + 'static>(
        &self,
        query: fn(&Device) -> Result<T, NvmlError>,
    ) -> anyhow::Result<Option<T>> {
        let Source::Nvml(device) = self.source else { return Ok(None) };
        Ok(nvml::within(self.limit, move || nvml::if_offered(query(device)))?)
    }

    pub fn memory(&self) -> anyhow::Result<Memory> {
        let Some(memory) = self.ask(|device| device.memory_info())? else {
            bail!("NVML does not show the memory of {self}")
        };
        Ok(Memory { free: memory.free, used: memory.used })
    }

    /// No less than is in use. Without NVML a close figure takes a context for a moment, so by default this is then
    /// the GPU's whole size.
    pub fn used_at_most(&self, at_any_cost: bool) -> anyhow::Result<u64> {
        match self.source {
            Source::Nvml(_) => Ok(self.memory()?.used),
            Source::Cuda(device) if at_any_cost => device.used_at_most(self.limit),
            Source::Cuda(device) => Ok(device.bytes),
        }
    }

    /// For a GPU without NVML. Anything larger than the GPU counts as fitting if the GPU is empty.
    pub fn can_allocate(&self, bytes: u64) -> anyhow::Result<bool> {
        match self.source {
            Source::Nvml(_) => Ok(bytes <= self.memory()?.free),
            Source::Cuda(device) => device.can_allocate(bytes, self.limit),
        }
    }

    pub fn processes(&self) -> anyhow::Result<ProcessList> {
        if !self.has_nvml() {
            return Ok(ProcessList::default());
        }
        let mut is_current = self.is_current.lock();
        let known = self.processes.lock().clone().filter(|_| *is_current == Some(true));
        known.map_or_else(|| self.list_processes().inspect(|_| *is_current = is_current.and(Some(true))), Ok)
    }

    fn list_processes(&self) -> anyhow::Result<ProcessList> {
        // Under MIG, NVML may show neither figure.
        let used = self.ask(|device| device.memory_info())?.map_or(u64::MAX, |memory| memory.used);
        let mut processes = self.processes.lock();
        if let Some(processes) = processes.as_ref().filter(|processes| processes.used == used) {
            return Ok(processes.clone());
        }
        let listed = self.ask(|device| device.running_compute_processes())?;
        let holders: Vec<_> = listed.iter().flatten().filter_map(holder).collect();
        // A sandbox may hide every process, and still show the memory that they use.
        let is_complete = listed.is_some_and(|listed| listed.len() == holders.len())
            && (!holders.is_empty() || used < NEXT_TO_NOTHING);
        Ok(processes.insert(ProcessList { used, holders, is_complete }).clone())
    }

    pub fn minor(&self) -> anyhow::Result<Option<u32>> {
        self.ask(|device| device.minor_number())
    }

    pub fn device_file(&self) -> anyhow::Result<Option<String>> {
        Ok(self.minor()?.map(device_file))
    }

    /// libcuda tells only whether this command would be one, and so stands in for all with the pid 0.
    pub fn mps_clients(&self) -> anyhow::Result<Vec<i32>> {
        let mut known = self.mps_clients.lock();
        let pids = match (&*known, self.source) {
            (Some(pids), _) => pids.clone(),
            (None, Source::Cuda(device)) => Vec::from_iter(device.has_mps.then_some(0)),
            (None, Source::Nvml(_)) => {
                let clients = self.ask(|device| device.mps_running_compute_processes())?;
                clients.into_iter().flatten().map(|process| process.pid as i32).collect()
            }
        };
        Ok(known.insert(pids).clone())
    }

    pub fn is_split_by_mig(&self) -> anyhow::Result<bool> {
        let ask = || anyhow::Ok(self.ask(|device| device.mig_mode())?.is_some_and(|mode| mode.current != 0));
        Ok(is_mig_instance(&self.model) || *self.is_split.get_or_try_init(ask)?)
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
