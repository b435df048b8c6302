//! `cuda-checkpoint`'s flags, output and exit codes, so that a link of that name serves CRIU and gVisor.
//!
//! CRIU reads stdout and stderr from one pipe, so a question gets its answer and nothing else. Of a step it reads only
//! the exit code.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Context;
use clap::{ArgGroup, CommandFactory, Parser, ValueEnum};

use super::flags::{ForceFlag, parse_gpu_pair};
use super::{console, output};
use crate::abi::cuda::{GpuPair, Step};
use crate::abi::settings::{COMMAND_PID, Settings};
use crate::ops::options::{FORCE_VARIABLE, Force, Options};
use crate::ops::single::CudaProcess;
use crate::ops::transaction::lock_step;
use crate::os::deadline;
use crate::os::program::on_path;

pub const NAME: &str = "cuda-checkpoint";

/// cuwake, standing in for NVIDIA's cuda-checkpoint. It acts on one process, after cuwake's safety checks.
#[derive(Parser)]
#[command(name = NAME, bin_name = NAME, version, args_override_self = true)]
#[command(group = ArgGroup::new("operation").required(true))]
struct Flags {
    /// Take one step: running, locked, checkpointed, and back
    #[arg(long, group = "operation")]
    action: Option<Action>,
    /// Checkpoint a running process, or restore a checkpointed one
    #[arg(long, group = "operation")]
    toggle: bool,
    /// Print running, locked or checkpointed
    #[arg(long, group = "operation")]
    get_state: bool,
    /// Print the id of the driver's restore thread
    #[arg(long, group = "operation")]
    get_restore_tid: bool,
    /// Hand over to NVIDIA's own command, further along PATH, to start a driver job
    #[arg(short = 'j', long, group = "operation", value_name = "COMMAND", num_args = 1.., allow_hyphen_values = true)]
    launch_job: Option<Vec<OsString>>,
    /// The process, or one of its threads
    #[arg(short, long, required_unless_present = "launch_job", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Milliseconds to wait for the lock; 0 sets no limit
    #[arg(short, long, value_name = "MS", default_value_t = 600_000)]
    timeout: u32,
    /// Restore onto other GPUs, named by their UUIDs
    #[arg(short, long, value_name = "OLD=NEW,...", value_delimiter = ',', value_parser = parse_gpu_pair)]
    device_map: Vec<GpuPair>,
    /// Skip the checks, or only one, at the risk of losing the process [env: CUWAKE_FORCE]
    #[arg(long, value_name = "CHECK", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    force: Option<ForceFlag>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

/// True under `cuda-checkpoint`'s name, and under any name if the first argument is one of its own flags.
pub fn is_meant(arguments: &[OsString]) -> bool {
    let first = arguments.get(1).map(|first| first.to_string_lossy()).unwrap_or_default();
    let is_first = |flag: &clap::Arg| {
        flag.get_long().is_some_and(|long| first.split('=').next() == Some(&format!("--{long}")))
            || flag.get_short().is_some_and(|short| first.starts_with(&format!("-{short}")))
    };
    arguments.first().is_some_and(|name| Path::new(name).ends_with(NAME))
        || (first.starts_with('-') && Flags::command().get_arguments().any(is_first))
}

pub fn main(arguments: Vec<OsString>) -> ExitCode {
    let flags = match Flags::try_parse_from(arguments) {
        Ok(flags) => flags,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    flags
        .run()
        .inspect_err(|error| output::remark(format_args!("{error:#}")))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

impl Flags {
    fn run(self) -> anyhow::Result<()> {
        let Some(pid) = self.pid.filter(|_| self.launch_job.is_none()) else {
            return launch_job(&self.launch_job.unwrap_or_default());
        };
        let lock_timeout =
            Duration::from_millis(if self.timeout == 0 { u32::MAX } else { self.timeout }.into());
        let process = CudaProcess::find(pid)?;
        if self.get_restore_tid {
            return output::line(process.restore_thread);
        } else if self.get_state {
            return output::line(process.state(Options::default().timeout)?);
        }
        let force = self.force.or_else(force_from_env).map(Force::from);
        let (options, settings) =
            (Options { lock_timeout, force, ..console::options() }, Settings::from_env().0);
        let take = |step| process.take(&step, options, &settings);
        let unchecked = match self.action {
            Some(Action::Lock) => take(lock_step(lock_timeout)),
            Some(Action::Checkpoint) => take(Step::Checkpoint),
            Some(Action::Restore) => take(Step::Restore { device_map: self.device_map }),
            Some(Action::Unlock) => take(Step::Unlock),
            None => process.toggle(self.device_map, options, &settings),
        };
        unchecked?.iter().for_each(|check| output::remark(format_args!("not checked: {check}")));
        Ok(())
    }
}

/// A bad value only warns, since failing an unlock would strand the process.
fn force_from_env() -> Option<ForceFlag> {
    let value = env::var(FORCE_VARIABLE).ok().filter(|value| !value.trim().is_empty())?;
    let warn = |_: &String| {
        output::remark(format_args!("warning: {FORCE_VARIABLE}={value:?}: expected all or host-memory"))
    };
    ForceFlag::from_str(value.trim(), true).inspect_err(warn).ok()
}

/// The job file's format is the driver's secret, so only NVIDIA's command can make one.
fn launch_job(command: &[OsString]) -> anyhow::Result<()> {
    // A copy of cuwake under that name would hand over for ever.
    let is_cuwake = |path: &Path| {
        let mut command = Command::new(path);
        let help = deadline::within(Duration::from_secs(10), move || command.arg("-h").output());
        !matches!(help, Ok(Ok(help)) if !String::from_utf8_lossy(&help.stdout).contains("cuwake"))
    };
    let nvidia = on_path(NAME).into_iter().find(|(path, is_us)| !is_us && !is_cuwake(path));
    let (nvidia, _) =
        nvidia.context("--launch-job needs NVIDIA's own cuda-checkpoint; put it on PATH, after this one")?;
    Err(Command::new(&nvidia).arg("--launch-job").args(command).env_remove(COMMAND_PID).exec())
        .with_context(|| format!("cannot run {}", nvidia.display()))
}
