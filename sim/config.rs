//! The simulated host, from the `CUWAKE_SIM_*` variables. Processes that share a directory share its GPUs.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::LazyLock;

use super::outcome::Outcome;
use crate::abi::cuda::{CudaError, Uuid};
use crate::abi::units::{GIB, MIB, parse_size};
use crate::os::runtime_dir::user_id;

pub const MOST_GPUS: usize = 8;
pub const GPU_NAME: &str = "Simulated GPU";

pub struct Config {
    pub dir: PathBuf,
    pub gpus: usize,
    pub gpu_bytes: u64,
    /// What a bare context adds to an image.
    pub context_bytes: usize,
    pub driver_version: u32,
    pub in_job: bool,
    /// Maps the staging buffer with `MAP_FIXED`, as driver 580.95.05 is reported to.
    pub fixed_mmap: bool,
    /// Makes some copies without `memcpy`.
    pub inline_copies: bool,
    /// Fails a checkpoint where the real driver would search `/proc/self/maps` for low addresses.
    pub low_buffers: bool,
    /// Reports a PCIe link with half its lanes.
    pub narrow_link: bool,
    /// NVML lists no process, as in a container with a pid namespace of its own.
    pub unlisted: bool,
    /// Offers multicast and fabric handles.
    pub nvswitch: bool,
    /// Bytes a second that a stream's copies take, if they are slowed down.
    pub link_rate: Option<u64>,
    /// The CPU cannot read its channels.
    pub hidden_channels: bool,
    pub mig: bool,
    pub mps: bool,
}

pub static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let variable = |name: &str| std::env::var(format!("CUWAKE_SIM_{name}")).ok();
    let size = |name| variable(name).map(|text| parse_size(&text).unwrap_or_else(|why| refuse(name, &why)));
    let number = |name| {
        variable(name).map(|text| text.parse::<u32>().unwrap_or_else(|_| refuse(name, "expected a number")))
    };
    let quirks = variable("QUIRKS").unwrap_or_default();
    let quirk = |name| quirks.split(',').any(|quirk| quirk == name);
    let dir = variable("DIR").unwrap_or_else(|| format!("/tmp/cuwake-sim-{}", user_id()));
    std::fs::create_dir_all(&dir).unwrap_or_else(|error| refuse("DIR", &error.to_string()));
    Config {
        dir: dir.into(),
        gpus: number("GPUS").map_or(1, |gpus| (gpus as usize).min(MOST_GPUS)),
        gpu_bytes: size("MEMORY").unwrap_or(80 * GIB),
        context_bytes: size("CONTEXT").unwrap_or(555_109_520).max(12 * MIB) as usize,
        driver_version: number("DRIVER").unwrap_or(580),
        in_job: std::env::var_os(crate::abi::cuda::JOB_VARIABLE).is_some(),
        fixed_mmap: quirk("fixed-mmap"),
        inline_copies: quirk("inline-copies"),
        low_buffers: quirk("low-buffers"),
        narrow_link: quirk("narrow-link"),
        unlisted: quirk("unlisted"),
        nvswitch: quirk("nvswitch"),
        link_rate: size("LINK").filter(|rate| *rate > 0),
        hidden_channels: quirk("hidden-channels"),
        mig: quirk("mig"),
        mps: quirk("mps"),
    }
});

impl Config {
    pub fn cuda_version(&self) -> i32 {
        match self.driver_version {
            ..580 => 12_080,
            580..590 => 13_000,
            590.. => 13_010,
        }
    }
}

fn refuse(name: &str, why: &str) -> ! {
    eprintln!("simulated driver: CUWAKE_SIM_{name}: {why}");
    std::process::exit(2)
}

pub fn uuid_of(gpu: usize) -> Uuid {
    Uuid([0x11 * (gpu as u8 + 1); 16])
}

pub fn ordinal(device: c_int) -> Outcome<usize> {
    usize::try_from(device).ok().filter(|device| *device < CONFIG.gpus).ok_or(CudaError::INVALID_DEVICE)
}
