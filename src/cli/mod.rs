//! The command line: it parses, calls the layers below, and prints.

mod args;
mod bench;
mod compat;
mod console;
mod cycle;
mod doctor;
mod flags;
mod helper;
mod idle;
mod inspect;
mod manual;
mod metrics;
mod output;
mod run;
mod serve;
mod snapshot;
mod status;

use std::process::ExitCode;

use clap::Parser;

use self::args::{Arguments, Command};
use crate::abi::settings::COMMAND_PID;
use crate::ops::embedded;
use crate::ops::options::Options;
use crate::os::failure::Failure;
use crate::snapshot::{hook, reaper, saver, stand_in};

pub fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var(COMMAND_PID, std::process::id().to_string()) };
    console::start();
    let arguments: Vec<_> = std::env::args_os().collect();
    if compat::is_meant(&arguments) {
        return compat::main(arguments);
    }
    let outcome = match std::env::var_os(hook::VARIABLE) {
        Some(dir) => hook::run(dir.as_ref()).map(|()| 0),
        None => dispatch(Arguments::parse_from(arguments).command),
    };
    match outcome {
        Ok(code) => ExitCode::from(code),
        Err(error) => {
            output::remark(format_args!("{error:#}"));
            ExitCode::from(error.downcast_ref().map_or(1, Failure::exit_code))
        }
    }
}

/// Returns the exit code.
fn dispatch(command: Command) -> anyhow::Result<u8> {
    let done = match command {
        Command::Run(arguments) => run::run(arguments),
        Command::Lib { simulate } => {
            let path = if simulate { embedded::simulated_driver()? } else { embedded::shim()? };
            output::line(path.display())
        }
        Command::Checkpoint { arguments, flags, cache } => cycle::checkpoint(arguments, flags, cache),
        Command::Restore { arguments, restore_options } => cycle::restore(arguments, restore_options),
        Command::Swap(arguments) => cycle::swap(arguments),
        Command::Helper => helper::helper(),
        Command::Metrics { listen, store } => metrics::metrics(listen, store.as_deref()),
        Command::Serve(arguments) => serve::serve(*arguments),
        Command::Doctor { json } => doctor::doctor(json),
        Command::Status { target, json } => status::status(target.as_deref(), json),
        Command::Bench(arguments) => bench::bench(arguments),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { dir } => manual::man(dir.as_deref()),
        Command::BenchWorker(shape) => bench::worker::serve(shape),
        Command::Inspect { target, find, json } => inspect::inspect(&target, find, json),
        Command::Snapshot(arguments) => snapshot::snapshot(arguments),
        Command::SnapshotReaper { descriptor } => return reaper::serve(descriptor),
        Command::SnapshotWait { reaper, root } => return stand_in::wait(reaper, root),
        Command::Idle(arguments) => return idle::idle(arguments),
        Command::SnapshotSaver => saver::run(Options::default()),
    };
    done.map(|()| 0)
}
