//! The benchmark's flags.

use clap::Args;

use super::method::{Method, Workload};
use crate::abi::units::parse_size;
use crate::cli::flags::TraceFlag;

#[derive(Args)]
pub struct Arguments {
    /// What is on the GPU, and what changes between cycles
    #[arg(long, default_value = "changing")]
    pub workload: Workload,
    /// Random data to put on the GPU [default: 4GiB, or 15GiB for a server; less when simulated]
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Zeros to put beside it, or the size of a server's cache [default: 0, or 56GiB for a server]
    #[arg(long, visible_alias = "cache", value_name = "SIZE", value_parser = parse_size)]
    pub zeros: Option<u64>,
    /// Make the data bf16 numbers from a bell curve, which pack as weights do, in place of random bytes
    #[arg(long)]
    pub bf16: bool,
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
    pub tracing: TraceFlag,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
