//! Steps on a single process, for callers that run the sequence themselves, as CRIU's plugin does.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};

use super::options::{Amount, Options, RestoreOptions};
use super::transaction::{StepError, Transaction};
use crate::abi::cuda::{CudaError, GpuPair, State, Step};
use crate::abi::settings::Settings;
use crate::gpu::{self, driver};
use crate::os::descriptors;
use crate::os::process::Process;
use crate::target::{Member, Target};

pub struct CudaProcess {
    process: Process,
    /// The id that the caller gave, which may be a thread's.
    id: i32,
    pub restore_thread: i32,
}

fn explain(error: CudaError, process: &Process, id: i32) -> anyhow::Error {
    match error {
        CudaError::NOT_INITIALIZED => anyhow!("pid {id} has not started CUDA"),
        _ if !process.is_alive() => anyhow!("pid {id}: {}", StepError::Exited),
        _ if process.is_off_limits() => anyhow!("pid {id}: {}", StepError::NotPermitted),
        error => anyhow!("pid {id}: {}", StepError::Driver(error)),
    }
}

impl CudaProcess {
    pub fn find(id: i32) -> anyhow::Result<Self> {
        descriptors::ensure_spare()?;
        driver::api()?;
        let process = Process::owning(id)?
            .with_context(|| format!("there is no process {id}: {}, or never ran", StepError::Exited))?;
        let restore_thread =
            driver::restore_thread(process.pid)?.map_err(|error| explain(error, &process, id))?;
        Ok(Self { process, id, restore_thread })
    }

    /// CRIU stops the other threads, and by ptrace. If a signal has stopped this one, it would never answer.
    fn ensure_it_answers(&self) -> anyhow::Result<()> {
        let is_stopped =
            Process::find(self.restore_thread)?.is_some_and(|thread| thread.is_stopped_by_signal());
        ensure!(
            !is_stopped,
            "pid {} is stopped; continue it with `kill -CONT {}`",
            self.id,
            self.process.pid
        );
        Ok(())
    }

    pub fn state(&self, limit: Duration) -> anyhow::Result<State> {
        self.ensure_it_answers()?;
        let state = driver::state_within(driver::api()?, self.id, limit);
        let state = state.with_context(|| format!("pid {}: {}", self.id, StepError::NoAnswer))?;
        state.map_err(|error| explain(error, &self.process, self.id))
    }

    fn as_target(&self, limit: Duration) -> anyhow::Result<Target> {
        self.ensure_it_answers()?;
        let with_shim = gpu::opened_during(limit, || Member::with_shim(&self.process))?;
        let members = vec![with_shim.map_or_else(|| Member::bare(&self.process), Ok)?];
        Ok(Target { label: format!("pid {}", self.process.pid), members, roots: vec![self.process.clone()] })
    }

    /// Returns what could not be checked.
    pub fn take(&self, step: &Step, options: Options, settings: &Settings) -> anyhow::Result<Vec<String>> {
        let target = self.as_target(options.timeout)?;
        let options =
            Options { is_one_process: true, needs_images: matches!(step, Step::Restore { .. }), ..options };
        let unchecked = Transaction::begin_from_outside(&target, options, settings)
            .and_then(|mut transaction| transaction.take_one(step).map(|()| transaction.checks.unchecked()))
            .inspect_err(|error| target.count_if_refused(error))?;
        // CRIU's dump follows its lock, which it takes while the process still runs.
        if matches!(step, Step::Lock { .. }) {
            target.members[0].drop_clients();
        }
        Ok(unchecked)
    }

    /// Checkpoints a running process, or restores a checkpointed one. Returns what could not be checked.
    pub fn toggle(
        &self,
        device_map: Vec<GpuPair>,
        options: Options,
        settings: &Settings,
    ) -> anyhow::Result<Vec<String>> {
        let target = self.as_target(options.timeout)?;
        let options = Options { is_one_process: true, needs_images: true, ..options };
        let toggle = || {
            // The driver calls a process that has kept its context running, and so must its flags.
            let mut transaction = match target.members[0].is_stopped() || target.members[0].keeps_context() {
                true => Transaction::begin_from_outside(&target, options, settings)?,
                false => Transaction::begin(&target, options, Duration::ZERO, settings)?,
            };
            match transaction.handles[0].initial {
                State::Running => transaction.checkpoint(Amount::Everything)?,
                State::Checkpointed => {
                    transaction.restore(&RestoreOptions { device_map, ..RestoreOptions::default() })?
                }
                state => bail!("cannot toggle {}: it is {state}; use --action", target.label),
            }
            Ok(transaction.checks.unchecked())
        };
        toggle().inspect_err(|error| target.count_if_refused(error))
    }
}
