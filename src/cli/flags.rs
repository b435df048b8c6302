//! The flags that several commands share, and the options that they stand for.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::console;
use crate::abi::cuda::GpuPair;
use crate::abi::units::parse_duration;
use crate::ops::options::{Force, Options, RestoreOptions};

#[derive(Args, Clone, Copy)]
pub struct StepFlags {
    /// How long to wait for the program's running kernels and CUDA calls
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_limit)]
    pub lock_timeout: Duration,
    /// How long to wait for another command, for each copy, and for CRIU
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_limit)]
    pub timeout: Duration,
    /// Skip the checks, or only one, at the risk of losing the process
    #[arg(long, value_name = "CHECK", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    pub force: Option<ForceFlag>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ForceFlag {
    All,
    /// For an image that fits because most of it is zeros
    HostMemory,
}

impl From<ForceFlag> for Force {
    fn from(flag: ForceFlag) -> Self {
        match flag {
            ForceFlag::All => Self::All,
            ForceFlag::HostMemory => Self::HostMemory,
        }
    }
}

impl From<StepFlags> for Options {
    fn from(StepFlags { lock_timeout, timeout, force }: StepFlags) -> Self {
        Self { lock_timeout, timeout, force: force.map(Force::from), ..console::options() }
    }
}

fn parse_limit(text: &str) -> Result<Duration, String> {
    let limit = parse_duration(text)?;
    if limit < Duration::from_millis(10) { Err("the shortest limit is 10ms".to_owned()) } else { Ok(limit) }
}

#[derive(Args)]
pub struct TraceFlag {
    /// Write a timeline there, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
}

#[derive(Args)]
pub struct RestoreFlags {
    /// How long to wait for enough free GPU memory; 30s if no time is given
    #[arg(long, value_name = "TIME", value_parser = parse_wait)]
    #[arg(default_value = "0s", default_missing_value = "30s", num_args = 0..=1)]
    pub wait: Duration,
    /// Come back on other GPUs, named by their UUIDs
    #[arg(long, value_name = "OLD=NEW,...", value_delimiter = ',', value_parser = parse_gpu_pair)]
    pub device_map: Vec<GpuPair>,
}

impl From<RestoreFlags> for RestoreOptions {
    fn from(RestoreFlags { wait, device_map }: RestoreFlags) -> Self {
        Self { wait, device_map }
    }
}

fn parse_wait(text: &str) -> Result<Duration, String> {
    parse_duration(text).map_err(|why| format!("{why}; if this is the target, put it before --wait"))
}

pub fn parse_gpu_pair(text: &str) -> Result<GpuPair, String> {
    let (old, new) =
        text.split_once('=').ok_or("expected OLD=NEW, two UUIDs as `nvidia-smi -L` lists them")?;
    Ok(GpuPair { old: old.parse()?, new: new.parse()? })
}
