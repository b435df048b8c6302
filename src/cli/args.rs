//! The commands.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::bench::Shape;
use super::cycle::{CacheFlag, CheckpointFlags, SwapArguments, TargetFlags};
use super::flags::RestoreFlags;
use super::inspect::{Needle, parse_needle};
use crate::telemetry::http::parse_address;

/// Takes a running CUDA program off the GPU and brings it back, fast.
#[derive(Parser)]
#[command(name = "cuwake", bin_name = "cuwake", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

const AFTER_HELP: &str = "\
A TARGET is a name or a pid: that process and every CUDA process below it. @PID is that process alone.
Exit codes: 0 done, 1 failed, 2 usage, 3 refused with nothing changed.

cuda-checkpoint's flags work too, on one process, and exit 0 or 1:
  --action lock|checkpoint|restore|unlock, --toggle, --get-state or --get-restore-tid, with --pid PID";

#[derive(Subcommand)]
pub enum Command {
    /// Run a program with the shim preloaded
    Run(super::run::Arguments),
    /// Print the shim's path, for LD_PRELOAD
    Lib {
        /// Print the simulated driver's directory instead, for LD_LIBRARY_PATH
        #[arg(long)]
        simulate: bool,
    },
    /// Take a target off the GPU
    Checkpoint {
        #[command(flatten)]
        arguments: TargetFlags,
        #[command(flatten)]
        flags: CheckpointFlags,
        #[command(flatten)]
        cache: CacheFlag,
    },
    /// Bring a target back onto the GPU
    Restore {
        #[command(flatten)]
        arguments: TargetFlags,
        #[command(flatten)]
        restore_options: RestoreFlags,
    },
    /// Checkpoint one target to make room for another, and restore that one; if that fails, the first comes back
    Swap(SwapArguments),
    /// Stay on the GPUs, so that the direct engine can copy while the driver restores a context
    Helper,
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
    /// Run several servers behind one OpenAI-compatible proxy, checkpoint idle ones and wake them on request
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
    Bench(super::bench::Arguments),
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
    #[command(hide = true)]
    SnapshotSaver,
    #[command(hide = true)]
    Idle(super::idle::Arguments),
}
