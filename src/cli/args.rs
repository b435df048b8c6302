//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::bench::{Method, Shape, Workload};
use super::http::parse_address;
use super::inspect::{Needle, parse_needle};
use crate::common::cuda::GpuPair;
use crate::common::units::{parse_duration, parse_size};

/// Takes a running CUDA program off the GPU and brings it back, fast.
#[derive(Parser)]
#[command(name = "cuwake", bin_name = "cuwake", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

const AFTER_HELP: &str = "\
A TARGET is a name or a pid: that process and every CUDA process below it.
Exit codes: 0 done, 1 failed, 2 usage, 3 refused with nothing changed.

cuda-checkpoint's flags work too, on one process, and exit 0 or 1:
  --action lock|checkpoint|restore|unlock, --toggle, --get-state or --get-restore-tid, with --pid PID";

#[derive(Subcommand)]
pub enum Command {
    /// Run a program with the shim preloaded
    Run(Run),
    /// Print the shim's path, for LD_PRELOAD
    Lib {
        /// Print the simulated driver's directory instead, for LD_LIBRARY_PATH
        #[arg(long)]
        simulate: bool,
    },
    /// Take a target off the GPU
    Checkpoint {
        #[command(flatten)]
        arguments: Move,
        /// Move its images to a directory or s3://BUCKET/PREFIX, and free the host memory; CUWAKE_STORE if given alone
        #[arg(long, value_name = "STORE", num_args = 0..=1)]
        to: Option<Option<String>>,
    },
    /// Bring a target back onto the GPU
    Restore {
        #[command(flatten)]
        arguments: Move,
        #[command(flatten)]
        arrival: Arrival,
    },
    /// Take one target off the GPU and bring another on; if that fails, the first comes back
    Swap(Swap),
    /// Show a target, or every process that has the shim
    Status {
        /// A name or a pid
        target: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what is in a checkpointed target's images
    Inspect {
        /// A name or a pid
        target: String,
        /// Also list where these bytes are
        #[arg(long, value_name = "HEX", value_parser = parse_needle)]
        find: Option<Needle>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Save a whole target in a store, and start it from there
    Snapshot(super::snapshot::Arguments),
    /// Put one OpenAI-compatible front before several servers, park idle ones and wake them on request
    Serve(Box<super::serve::Arguments>),
    /// Print Prometheus metrics for every target on this host
    Metrics {
        /// Serve them at /metrics instead: a port on loopback, or ADDRESS:PORT
        #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
        listen: Option<SocketAddr>,
        /// Also show this store's snapshots [env: CUWAKE_STORE]
        #[arg(long)]
        store: Option<String>,
    },
    /// Say whether this host is ready, and what would make it faster
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time the driver alone, cuwake and the link, side by side
    Bench(Bench),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man {
        /// Write a page for each command there instead
        dir: Option<PathBuf>,
    },
    #[command(hide = true)]
    BenchWorker(Shape),
    #[command(hide = true)]
    SnapshotReaper { descriptor: i32 },
    #[command(hide = true)]
    SnapshotWait { reaper: i32, root: i32 },
}

#[derive(Args)]
pub struct Run {
    /// A name for the target [env: CUWAKE_NAME]
    #[arg(long)]
    pub name: Option<String>,
    /// staged, direct, or off to leave the copying to the driver [env: CUWAKE_ENGINE]
    #[arg(long)]
    pub engine: Option<String>,
    /// Host memory to preallocate, which speeds up the first checkpoint [env: CUWAKE_POOL]
    #[arg(long, value_name = "SIZE")]
    pub pool: Option<String>,
    /// Make this launch one that CRIU can dump: turn io_uring off, and start a session if it needs one
    #[arg(long)]
    pub for_snapshot: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args, Clone, Copy)]
pub struct Options {
    /// How long to wait for the program's running kernels and CUDA calls
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_limit)]
    pub lock_timeout: Duration,
    /// How long to wait for another command, for each copy, and for CRIU
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_limit)]
    pub timeout: Duration,
    /// Skip the checks, or only one, at the risk of losing the process
    #[arg(long, value_name = "CHECK", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    pub force: Option<Force>,
    /// For cuda-checkpoint's flags: the direct engine stays out of a checkpoint, and a job is the caller's concern.
    #[arg(skip)]
    pub is_one_process: bool,
    /// Brings images in from a store first.
    #[arg(skip)]
    pub needs_images: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Force {
    All,
    /// For an image that fits because most of it is zeros
    HostMemory,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            lock_timeout: Duration::from_secs(10),
            timeout: Duration::from_secs(600),
            force: None,
            is_one_process: false,
            needs_images: false,
        }
    }
}

fn parse_limit(text: &str) -> Result<Duration, String> {
    let limit = parse_duration(text)?;
    if limit < Duration::from_millis(10) { Err("the shortest limit is 10ms".to_owned()) } else { Ok(limit) }
}

#[derive(Args)]
pub struct Tracing {
    /// Write a timeline there, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
}

#[derive(Args)]
pub struct Move {
    /// A name or a pid
    pub target: String,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub tracing: Tracing,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Default)]
pub struct Arrival {
    /// How long to wait for enough free GPU memory; 30s if no time is given
    #[arg(long, value_name = "TIME", value_parser = parse_wait)]
    #[arg(default_value = "0s", default_missing_value = "30s", num_args = 0..=1)]
    pub wait: Duration,
    /// Come back on other GPUs, named by their UUIDs
    #[arg(long, value_name = "OLD=NEW,...", value_delimiter = ',', value_parser = parse_gpu_pair)]
    pub device_map: Vec<GpuPair>,
}

fn parse_wait(text: &str) -> Result<Duration, String> {
    parse_duration(text).map_err(|why| format!("{why}; if this is the target, put it before --wait"))
}

pub fn parse_gpu_pair(text: &str) -> Result<GpuPair, String> {
    let (old, new) =
        text.split_once('=').ok_or("expected OLD=NEW, two UUIDs as `nvidia-smi -L` lists them")?;
    Ok(GpuPair { old: old.parse()?, new: new.parse()? })
}

#[derive(Args)]
pub struct Swap {
    /// The target that leaves the GPU
    #[arg(value_name = "OUT")]
    pub leaving: String,
    /// The target that comes onto it
    #[arg(value_name = "IN")]
    pub arriving: String,
    #[command(flatten)]
    pub arrival: Arrival,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub tracing: Tracing,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Bench {
    /// What is on the GPU, and what changes between cycles
    #[arg(long, default_value = "changing")]
    pub workload: Workload,
    /// Random data to put on the GPU [default: 4GiB, or 15GiB for a server; less when simulated]
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Zeros to put beside it, or the size of a server's cache [default: 0, or 56GiB for a server]
    #[arg(long, visible_alias = "cache", value_name = "SIZE", value_parser = parse_size)]
    pub zeros: Option<u64>,
    /// Warm cycles after the first
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub cycles: u32,
    /// Time only these methods
    #[arg(long, value_name = "METHOD,...", value_delimiter = ',')]
    pub only: Vec<Method>,
    /// Use the simulated driver even if there is a GPU
    #[arg(long, overrides_with = "simulate")]
    pub simulate: bool,
    /// Find this host's best settings and print them as variables; with `--only direct`, for that engine
    #[arg(long)]
    pub tune: bool,
    #[command(flatten)]
    pub tracing: Tracing,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
