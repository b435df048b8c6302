//! `cuwake run`.

use std::ffi::OsString;

use clap::Args;

use crate::ops::launch::{self, LaunchOptions};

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
    /// Make this launch one that CRIU can dump: turn io_uring off, and start a session if it needs one
    #[arg(long)]
    for_snapshot: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(Arguments { name, engine, pool, for_snapshot, command }: Arguments) -> anyhow::Result<()> {
    launch::run(LaunchOptions { name, engine, pool, for_snapshot, command }).map(|never| match never {})
}
