//! The `cuwake` command: what runs outside the program.

mod args;
mod bench;
mod checks;
mod compat;
mod cycle;
mod descriptors;
mod doctor;
mod driver;
mod embedded;
mod failure;
mod gpus;
mod http;
mod inspect;
mod manual;
mod metrics;
mod output;
mod parking;
mod progress;
mod run;
mod serve;
mod snapshot;
mod status;
mod store;
mod swap;
mod tally;
mod target;
mod trace;
mod transaction;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;

use self::args::{Arguments, Command};
use self::failure::Failure;
use crate::common::settings::{COMMAND_PID, Settings};

pub fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var(COMMAND_PID, std::process::id().to_string()) };
    let arguments: Vec<_> = std::env::args_os().collect();
    if compat::is_meant(&arguments) {
        return compat::main(arguments);
    }
    let outcome = match std::env::var_os(snapshot::shared_memory::HOOK_VARIABLE) {
        Some(dir) => snapshot::shared_memory::hook(dir.as_ref()).map(|()| 0),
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
        Command::Checkpoint { arguments, to } => cycle::checkpoint_command(arguments, to),
        Command::Restore { arguments, arrival } => cycle::restore_command(arguments, &arrival),
        Command::Swap(arguments) => swap::swap(arguments),
        Command::Metrics { listen, store } => metrics::metrics(listen, store),
        Command::Serve(arguments) => serve::serve(*arguments),
        Command::Doctor { json } => doctor::doctor(json),
        Command::Status { target, json } => status::status(target.as_deref(), json),
        Command::Bench(arguments) => bench::bench(arguments),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { dir } => manual::man(dir.as_deref()),
        Command::BenchWorker(shape) => bench::worker::serve(shape),
        Command::Inspect { target, find, json } => inspect::inspect(&target, find, json),
        Command::Snapshot(arguments) => snapshot::snapshot(arguments),
        Command::SnapshotReaper { descriptor } => return snapshot::reaper::serve(descriptor),
        Command::SnapshotWait { reaper, root } => return snapshot::wait(reaper, root),
    };
    done.map(|()| 0)
}

/// A path that runs this very build, even after an upgrade has replaced its file.
fn own_program() -> std::io::Result<PathBuf> {
    // The file's own path where it still has one, since `ps` shows a process by that.
    match std::env::current_exe().ok().filter(|path| path.exists()) {
        Some(path) => Ok(path),
        None => Ok(Path::new("/proc/self").canonicalize()?.join("exe")),
    }
}

/// The settings that this command itself follows. Only the runtime directory is its concern.
fn settings() -> anyhow::Result<Settings> {
    let (settings, bad) = Settings::from_env();
    match bad.iter().find(|bad| bad.variable == "CUWAKE_RUNTIME_DIR") {
        Some(bad) => Err(Failure::Usage(bad.to_string()).into()),
        None => Ok(settings),
    }
}
