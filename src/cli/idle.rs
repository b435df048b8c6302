//! `cuwake idle`, which only a shim runs. `src/abi/idle.rs` has its arguments.

use std::time::Duration;

use clap::{Args, Subcommand};

use crate::abi::cuda::Uuid;
use crate::ops::idle::{self, CannotHelp};
use crate::os::{descriptors, program};
use crate::target;

#[derive(Args)]
pub struct Arguments {
    group: u64,
    #[command(subcommand)]
    step: Step,
}

#[derive(Subcommand)]
enum Step {
    Leave { milliseconds: u64 },
    Wake,
    Room { gpu: String, bytes: u64 },
}

/// Returns the exit code.
pub fn idle(Arguments { group, step }: Arguments) -> anyhow::Result<u8> {
    // The driver's would keep the program's memory on the GPU.
    descriptors::close_inherited()?;
    rustix::thread::set_name(target::IDLE_STEP)?;
    let settings = program::settings()?;
    let done = match step {
        Step::Leave { milliseconds } => idle::leave(group, Duration::from_millis(milliseconds), &settings),
        Step::Wake => idle::wake(group, &settings),
        Step::Room { gpu, bytes } => {
            idle::make_room(group, gpu.parse::<Uuid>().map_err(anyhow::Error::msg)?, bytes, &settings)
        }
    };
    done.map(|()| 0).or_else(|error| if error.is::<CannotHelp>() { Ok(3) } else { Err(error) })
}
