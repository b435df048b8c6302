//! `cuwake run`.

use std::ffi::OsString;

use clap::Args;

use super::{console, snapshot};
use crate::ops::launch::LaunchOptions;
use crate::serve::config::values::{Health, Port};
use crate::snapshot::launch::{self, AutomaticOptions};

#[derive(Args)]
pub struct Arguments {
    /// A name for the target [env: CUWAKE_NAME]
    #[arg(long)]
    name: Option<String>,
    /// staged, direct, or off to leave the copying to the driver [env: CUWAKE_ENGINE]
    #[arg(long)]
    engine: Option<String>,
    /// Host memory to preallocate, which speeds up the first checkpoint [env: CUWAKE_POOL]
    #[arg(long, value_name = "SIZE")]
    pool: Option<String>,
    /// Leave the GPU after this long without work, and come back at the next CUDA call [env: CUWAKE_IDLE]
    #[arg(long, value_name = "TIME")]
    idle: Option<String>,
    /// Make this launch one that CRIU can dump: turn io_uring off, and start a session if it needs one
    #[arg(long)]
    for_snapshot: bool,
    /// Start from a snapshot of this launch. If there is none, or it is stale, save one once the server is warm
    #[arg(long)]
    auto_snapshot: bool,
    /// Where the snapshot is kept [default: CUWAKE_STORE, or else /var/lib/cuwake]
    #[arg(long, requires = "auto_snapshot")]
    store: Option<String>,
    /// The path that answers 200 once the server is ready [default: /health]
    #[arg(long, value_name = "PATH", requires = "auto_snapshot")]
    health: Option<Health>,
    /// Where on 127.0.0.1 it answers that [default: where its highest process listens]
    #[arg(long, requires = "auto_snapshot")]
    port: Option<Port>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { name, engine, pool, idle, for_snapshot, auto_snapshot, store, health, port, command } =
        arguments;
    let options =
        LaunchOptions { name, engine, pool, idle, for_snapshot, command, more_variables: Vec::new() };
    if !auto_snapshot {
        return launch::run(options).map(|never| match never {});
    }
    let (health, port) = (health.map(|path| path.0), port.map(|port| port.0));
    let report = launch::automatically(
        options,
        AutomaticOptions { store, health, port, options: console::options() },
    )?;
    snapshot::follow_start(&report, false, false)
}
