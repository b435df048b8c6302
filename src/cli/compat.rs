//! `cuda-checkpoint`'s flags, output and exit codes, so that a link of that name serves CRIU and gVisor.
//!
//! CRIU reads stdout and stderr from one pipe, so a question gets its answer and nothing else. Of a step it reads only
//! the exit code.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, anyhow, bail};
use clap::{ArgGroup, CommandFactory, Parser, ValueEnum};

use super::args::{Arrival, Force, Options, parse_gpu_pair};
use super::target::{Member, PROMPTLY, Process, Target};
use super::transaction::{StepError, Transaction, lock_step};
use super::{descriptors, driver, gpus, output};
use crate::common::cuda::{CudaError, GpuPair, State, Step};
use crate::common::protocol::Request;
use crate::common::settings::{COMMAND_PID, Settings};

pub const NAME: &str = "cuda-checkpoint";
/// `--force` for callers such as CRIU's plugin, whose flags are fixed.
pub const FORCE_VARIABLE: &str = "CUWAKE_FORCE";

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
    force: Option<Force>,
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
        descriptors::ensure_spare()?;
        let api = driver::api()?;
        let process = Process::owning(pid)?
            .with_context(|| format!("there is no process {pid}: {}, or never ran", StepError::Exited))?;
        let explain = |error| match error {
            CudaError::NOT_INITIALIZED => anyhow!("pid {pid} has not started CUDA"),
            _ if !process.is_alive() => anyhow!("pid {pid}: {}", StepError::Exited),
            _ if process.is_off_limits() => anyhow!("pid {pid}: {}", StepError::NotPermitted),
            error => anyhow!("pid {pid}: {}", StepError::Driver(error)),
        };
        let lock_timeout =
            Duration::from_millis(if self.timeout == 0 { u32::MAX } else { self.timeout }.into());
        let options = Options { lock_timeout, is_one_process: true, ..Options::default() };

        let restore_thread = driver::restore_thread(process.pid)?.map_err(explain)?;
        if self.get_restore_tid {
            return output::line(restore_thread);
        }
        // CRIU stops the other threads, and by ptrace. This one would never answer.
        if Process::find(restore_thread)?.is_some_and(|thread| thread.is_stopped_by_signal()) {
            bail!("pid {pid} is stopped; continue it with `kill -CONT {}`", process.pid);
        }
        if self.get_state {
            let state = driver::state_within(api, pid, options.timeout);
            return output::line(
                state.with_context(|| format!("pid {pid}: {}", StepError::NoAnswer))?.map_err(explain)?,
            );
        }

        let needs_images = matches!(self.action, None | Some(Action::Restore));
        let options = Options { force: self.force.or_else(force_from_env), needs_images, ..options };
        let member = gpus::opened_during(options.timeout, || Member::with_shim(&process))?
            .map_or_else(|| Member::bare(&process), Ok)?;
        let target =
            Target { label: format!("pid {}", process.pid), members: vec![member], roots: vec![process] };
        let settings = Settings::from_env().0;
        let count = |error: &anyhow::Error| target.count_if_refused(error);
        let step = match self.action {
            Some(Action::Lock) => lock_step(lock_timeout),
            Some(Action::Checkpoint) => Step::Checkpoint,
            Some(Action::Restore) => Step::Restore { device_map: self.device_map },
            Some(Action::Unlock) => Step::Unlock,
            None => return toggle(&target, self.device_map, options, &settings).inspect_err(count),
        };
        Transaction::begin_from_outside(&target, options, &settings)
            .and_then(|mut transaction| transaction.take_one(&step).map(|()| say_unchecked(&transaction)))
            .inspect_err(count)?;
        if matches!(step, Step::Lock { .. }) {
            clear_the_way_for_criu(&target.members[0]);
        }
        Ok(())
    }
}

/// A bad value only warns, since failing an unlock would strand the process.
fn force_from_env() -> Option<Force> {
    let value = env::var(FORCE_VARIABLE).ok().filter(|value| !value.trim().is_empty())?;
    let warn = |_: &String| {
        output::remark(format_args!("warning: {FORCE_VARIABLE}={value:?}: expected all or host-memory"))
    };
    Force::from_str(value.trim(), true).inspect_err(warn).ok()
}

fn toggle(
    target: &Target,
    device_map: Vec<GpuPair>,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<()> {
    let mut transaction = match target.members[0].is_stopped() {
        true => Transaction::begin_from_outside(target, options, settings)?,
        false => Transaction::begin(target, options, Duration::ZERO, settings)?,
    };
    match transaction.handles[0].initial {
        State::Running => transaction.checkpoint(),
        State::Checkpointed => transaction.restore(&Arrival { device_map, ..Arrival::default() }),
        state => bail!("cannot toggle {}: it is {state}; use --action", target.label),
    }
    .map(|()| say_unchecked(&transaction))
}

fn say_unchecked(transaction: &Transaction) {
    transaction
        .checks
        .unchecked()
        .iter()
        .for_each(|check| output::remark(format_args!("not checked: {check}")));
}

/// CRIU locks while the process still runs, and cannot dump it with a client on our socket.
pub fn clear_the_way_for_criu(member: &Member) {
    if !member.is_stopped()
        && let Some(mut connection) = member.connect()
        && connection.call(&Request::DropClients, PROMPTLY, || true).is_ok()
    {
        connection.hang_up();
    }
}

/// Every file called `name` on `PATH`, and whether it is this very program.
pub fn on_path(name: &str) -> Vec<(PathBuf, bool)> {
    let own = env::current_exe().and_then(fs::canonicalize).ok();
    let search_path = env::var_os("PATH").unwrap_or_default();
    let files = env::split_paths(&search_path).map(|dir| dir.join(name)).filter(|path| path.is_file());
    files.map(|path| (path.clone(), fs::canonicalize(path).ok() == own)).collect()
}

/// The job file's format is the driver's secret, so only NVIDIA's command can make one.
fn launch_job(command: &[OsString]) -> anyhow::Result<()> {
    // A copy of cuwake under that name would hand over for ever.
    let is_cuwake = |path: &Path| {
        let mut command = Command::new(path);
        let help = driver::within(Duration::from_secs(10), move || command.arg("-h").output());
        !matches!(help, Ok(Ok(help)) if !String::from_utf8_lossy(&help.stdout).contains("cuwake"))
    };
    let nvidia = on_path(NAME).into_iter().find(|(path, is_us)| !is_us && !is_cuwake(path));
    let (nvidia, _) =
        nvidia.context("--launch-job needs NVIDIA's own cuda-checkpoint; put it on PATH, after this one")?;
    Err(Command::new(&nvidia).arg("--launch-job").args(command).env_remove(COMMAND_PID).exec())
        .with_context(|| format!("cannot run {}", nvidia.display()))
}
