//! Moves all the processes of a target together: check, lock all, checkpoint all; or check, restore all,
//! unlock all. After a failure, each goes back to where it was.

mod amount;
mod both_ways;
mod gpu_lock;
mod handle;
mod kept_room;
mod pause;
mod preloaded_room;
mod process_lock;
mod step_error;
mod steps;
mod stream;

use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use tracing::info_span;

pub use self::gpu_lock::GpuLocks;
pub use self::handle::Handle;
use self::handle::milliseconds;
pub use self::step_error::StepError;
use super::checks::{Checks, Requirements};
use super::options::{Amount, Options, RestoreOptions};
use super::stored;
use crate::abi::cuda::{CudaError, GpuPair, State, Step};
use crate::abi::settings::Settings;
use crate::os::failure::refused;
use crate::os::signals::Uninterrupted;
use crate::target::{Member, PROMPTLY, Target, record};

/// A rank that is locked can keep another waiting in a collective, so several tries share the lock's timeout.
const LOCK_ROUNDS: u32 = 3;

/// Keeps other commands away from a target.
pub struct ProcessLocks {
    _files: Vec<std::fs::File>,
}

impl ProcessLocks {
    pub fn take(target: &Target, options: Options) -> anyhow::Result<Self> {
        Ok(Self { _files: lock_each(target, options)?.into_iter().flatten().collect() })
    }
}

fn lock_each(target: &Target, options: Options) -> anyhow::Result<Vec<Option<std::fs::File>>> {
    let deadline = Instant::now() + options.timeout;
    target.members.iter().map(|member| process_lock::on_process(member, deadline)).collect()
}

pub struct Transaction<'a> {
    pub target: &'a Target,
    pub handles: Vec<Handle<'a>>,
    pub checks: Checks<'a>,
    options: Options,
    settings: &'a Settings,
    /// The GPU locks that the caller already holds, as in a swap.
    pub gpu_locks: GpuLocks,
    /// The last checkpoint was planned to leave them.
    keeps_contexts: bool,
    /// The processes of another target that copy at the same time.
    other_copiers: usize,
    /// What went wrong, a line each.
    errors: Vec<String>,
}

impl<'a> Transaction<'a> {
    /// Waits for other commands on the same processes, then reads their states. The members may be left
    /// waiting for `idle` on top of this transaction's own steps.
    pub fn begin(
        target: &'a Target,
        options: Options,
        idle: Duration,
        settings: &'a Settings,
    ) -> anyhow::Result<Self> {
        // The driver's thread is stopped with the rest, so any step would hang.
        if let Some(member) = target.members.iter().find(|member| member.is_stopped()) {
            return Err(refused(format!(
                "{member} is stopped; continue it with `kill -CONT {}`",
                member.pid
            )));
        }
        Self::open(target, options, Some(idle + longest_time(target, options)), settings)
    }

    /// Never touches a socket, so it works when every thread but the driver's is stopped. It holds no lease.
    pub fn begin_from_outside(
        target: &'a Target,
        options: Options,
        settings: &'a Settings,
    ) -> anyhow::Result<Self> {
        Self::open(target, options, None, settings)
    }

    fn open(
        target: &'a Target,
        options: Options,
        lease: Option<Duration>,
        settings: &'a Settings,
    ) -> anyhow::Result<Self> {
        let locks = info_span!("wait for other commands").in_scope(|| lock_each(target, options))?;
        // Before the driver is asked anything, since a restore from outside may be waiting for them.
        if options.needs_images && !(options.may_stream && stored::must_stream(&target.members)) {
            stored::fetch(&target.members, options.force)?;
        }
        let deadline = Instant::now() + options.timeout;
        let handles = target.members.iter().zip(locks).map(|(member, lock)| {
            Handle::open(member, lock, deadline, lease).map(|handle| handle.observed_by(options.observer))
        });
        let handles = info_span!("connect").in_scope(|| handles.collect::<anyhow::Result<Vec<_>>>())?;
        if let Some(handle) = handles.iter().find(|handle| handle.initial as u32 > State::Checkpointed as u32)
        {
            return Err(match handle.initial {
                State::Failed => {
                    anyhow!("{} is lost: the driver failed on it earlier; restart it", handle.member)
                }
                _ => process_lock::taken(handle.member),
            });
        }
        let checks = Checks::new(options.force, options.timeout, settings);
        let is_lost =
            |handle: &&Handle| handle.is(State::Checkpointed) && record::is_lost(handle.member, settings);
        if let Some(handle) = handles.iter().find(is_lost).filter(|_| !checks.are_skipped()) {
            return Err(anyhow!("{} is lost: an earlier restore failed for good; restart it", handle.member));
        }
        if options.is_one_process {
            target.members.iter().for_each(|member| checks.leave_job_to_caller(member));
        } else {
            checks.has_whole_jobs(target)?;
        }
        Ok(Self {
            target,
            handles,
            checks,
            options,
            settings,
            gpu_locks: GpuLocks::default(),
            keeps_contexts: false,
            other_copiers: 0,
            errors: Vec::new(),
        })
    }

    /// Ends the leases and closes the connections.
    pub fn into_locks(mut self) -> ProcessLocks {
        ProcessLocks { _files: self.handles.iter_mut().filter_map(|handle| handle.lock.take()).collect() }
    }

    pub fn on_gpu(&self) -> Vec<&'a Member> {
        self.members_where(|handle| handle.is(State::Running) || handle.is(State::Locked))
    }

    /// Those on the GPU, and those that are checkpointed and have kept their contexts.
    pub fn with_contexts(&self) -> Vec<&'a Member> {
        self.members_where(|it| it.is(State::Running) || it.is(State::Locked) || it.member.keeps_context())
    }

    pub fn off_gpu(&self) -> Vec<&'a Member> {
        self.members_where(|handle| handle.is(State::Checkpointed))
    }

    fn members_where(&self, wanted: impl Fn(&Handle) -> bool) -> Vec<&'a Member> {
        self.handles.iter().filter(|handle| wanted(handle)).map(|handle| handle.member).collect()
    }

    pub fn checkpoint(&mut self, amount: Amount) -> anyhow::Result<()> {
        let _signals = self.prepare(amount)?;
        if self.checkpoint_each(|_| true) { Ok(()) } else { Err(self.fail("checkpoint")) }
    }

    /// Checks, locks, and checks again.
    fn prepare(&mut self, amount: Amount) -> anyhow::Result<Option<Uninterrupted>> {
        if !self.options.is_one_process {
            self.plan(amount).inspect_err(|_| self.undo_plan())?;
        }
        let may_go_direct = self.members_where(|handle| handle.may_go_direct && handle.is(State::Running));
        let checked =
            self.checks.before_lock(&self.on_gpu(), &may_go_direct).and_then(|()| self.check_peers());
        checked.inspect_err(|_| self.undo_plan())?;
        let signals = self.defer_signals();
        if !self.lock_all() {
            return Err(self.fail("checkpoint"));
        }
        // It may have imported or allocated more between the check and the lock.
        if let Err(refusal) = self.checks.before_checkpoint(&self.on_gpu()).and_then(|()| self.check_peers())
        {
            if self.roll_back() {
                return Err(refusal);
            }
            self.errors.insert(0, refusal.to_string());
            return Err(self.failure("checkpoint"));
        }
        Ok(signals)
    }

    fn check_peers(&mut self) -> anyhow::Result<()> {
        let mut sharers = self.handles.iter_mut().filter(|it| it.can_share() && !it.is(State::Checkpointed));
        sharers
            .try_for_each(|handle| self.checks.has_its_peers(self.target, handle.member, || handle.peers()))
    }

    pub fn restore(&mut self, restore_options: &RestoreOptions) -> anyhow::Result<()> {
        let locks = self.find_room(restore_options)?;
        self.restore_under(&locks, &restore_options.device_map)
    }

    /// The first half of `restore`, which may wait long, and puts nothing on the GPU.
    pub fn find_room(&mut self, restore_options: &RestoreOptions) -> anyhow::Result<GpuLocks> {
        // Another tool may have restored its context, and this leaves it checkpointed with that.
        self.each(&Step::Unlock, |handle| handle.member.is_streamed());
        let at_once = restore_options.device_map.is_empty().then(|| self.room_beside_contexts()).flatten();
        match at_once.or_else(|| self.room_beside_preloaded(restore_options)) {
            Some(locks) => Ok(locks),
            None => self.wait_for_room(&self.off_gpu(), &[], restore_options, self.checks.are_skipped()),
        }
    }

    /// The second half.
    pub fn restore_under(&mut self, locks: &GpuLocks, device_map: &[GpuPair]) -> anyhow::Result<()> {
        let _signals = self.defer_signals();
        // The steps would pass over a member that has gone, or stopped answering, since this transaction began.
        if self.handles.iter().any(|handle| handle.state.is_err()) {
            self.errors.push("not every process can be reached".to_owned());
            return Err(self.fail("restore"));
        }
        let done = self.restore_each(locks, device_map, |_| true) && self.unlock_all();
        if done { Ok(()) } else { Err(self.fail("restore")) }
    }

    /// Takes the restore step, under `locks`.
    fn restore_each(
        &mut self,
        locks: &GpuLocks,
        device_map: &[GpuPair],
        wanted: impl Fn(&Handle) -> bool,
    ) -> bool {
        for handle in
            self.handles.iter_mut().filter(|handle| handle.is(State::Checkpointed) && wanted(handle))
        {
            match self.checks.device_map_for(handle.member, device_map) {
                Ok(whole) => handle.device_map = whole,
                Err(error) => {
                    self.errors.push(error.to_string());
                    return false;
                }
            }
        }
        locks.announce(&self.members_where(|handle| handle.is(State::Checkpointed) && wanted(handle)));
        let step = Step::Restore { device_map: Vec::new() };
        // One whose memory is in a store gets its context first, then the memory, and then the rest of its restore.
        let awaits_stream = |handle: &Handle| handle.member.is_streamed() && handle.member.keeps_context();
        let mut errors = self.each(&step, |handle| wanted(handle) && !awaits_stream(handle));
        self.handles.iter_mut().for_each(|handle| handle.device_map.clear());
        let has_streamed = errors.is_empty() && self.stream_in(&wanted);
        if has_streamed {
            errors = self.each(&step, wanted);
        }
        if !errors.iter().any(|error| matches!(error, StepError::NoAnswer | StepError::Disconnected(_))) {
            locks.clear_announcement();
        }
        errors.is_empty() && has_streamed
    }

    /// One step with its checks, for callers that run the sequence themselves.
    pub fn take_one(&mut self, step: &Step) -> anyhow::Result<()> {
        if let Some(handle) = self.handles.iter().find(|handle| !handle.is(step.starts_from())) {
            let (member, from) = (handle.member, step.starts_from());
            return Err(anyhow!("cannot {} {member}: it is {}, not {from}", step.word(), handle.initial));
        }
        let done = match step {
            Step::Restore { device_map } => {
                let restore_options =
                    RestoreOptions { device_map: device_map.clone(), ..RestoreOptions::default() };
                let locks =
                    self.wait_for_room(&self.off_gpu(), &[], &restore_options, self.checks.are_skipped())?;
                self.restore_each(&locks, device_map, |_| true)
            }
            Step::Unlock => self.each(step, |_| true).is_empty(),
            // Also before the lock: after a checkpoint fails, CRIU's plugin leaves the process locked.
            Step::Lock { .. } | Step::Checkpoint => {
                self.checks.before_checkpoint(&self.on_gpu())?;
                self.each(step, |_| true).is_empty()
            }
        };
        if done { Ok(()) } else { Err(anyhow!(self.errors.join("; "))) }
    }

    /// Waits until `arriving` would fit if `leaving` were off the GPU, and returns the locks on the GPUs of both.
    pub fn wait_for_room(
        &self,
        arriving: &[&Member],
        leaving: &[&Member],
        restore_options: &RestoreOptions,
        unchecked: bool,
    ) -> anyhow::Result<GpuLocks> {
        let _span = info_span!("wait for room");
        let moves = restore_options.device_map.iter().any(|pair| pair.old != pair.new);
        if let Some(member) = arriving.iter().find(|member| moves && member.keeps_context()) {
            return Err(refused(format!(
                "{member} has kept its context, which cannot change GPUs; use a plain `cuwake checkpoint` first"
            )));
        }
        if unchecked {
            // A forced restore still takes the GPU locks if it can.
            let locks = self
                .checks
                .requirements_of(arriving, &restore_options.device_map)
                .and_then(|required| self.take_gpus(&required, leaving));
            return Ok(locks.unwrap_or_default());
        }
        let required = self.checks.requirements_of(arriving, &restore_options.device_map)?;
        let give_up_at = Instant::now() + restore_options.wait;
        loop {
            // A restore that waits for memory holds the GPU's lock, perhaps for long, so we do not queue behind it.
            if let Some(waiter) = self.checks.waiter_in(&required)? {
                if Instant::now() >= give_up_at {
                    return Err(refused(format!(
                        "the restore of {waiter} waits for memory on that GPU.\n  Free some first, as with `cuwake checkpoint`."
                    )));
                }
                thread::sleep(Duration::from_millis(50));
                continue;
            }
            let locks = self.take_gpus(&required, leaving)?;
            let Some(shortage) = self.checks.shortage(&required, leaving)? else {
                return self.checks.can_reopen_devices(arriving).map(|()| locks);
            };
            if let Some(member) = arriving.iter().find(|member| !member.is_alive()) {
                return Err(anyhow!("{member}: {}", StepError::Exited));
            }
            if Instant::now() >= give_up_at {
                let despite = if leaving.is_empty() { "" } else { "even after the swap, " };
                let advice =
                    if restore_options.wait.is_zero() { "give cuwake --wait" } else { "wait longer" };
                return Err(refused(format!("{despite}{shortage}.\n  Free that memory, or {advice}.")));
            }
            // The locks are released while we wait, since another command may be what frees the memory.
            drop(locks);
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn take_gpus(&self, required: &Requirements, leaving: &[&Member]) -> anyhow::Result<GpuLocks> {
        let uuids = &required.gpus() | &self.checks.gpus_of(leaving)?;
        let with_file = |uuid| Ok((uuid, self.checks.gpus()?.find(uuid)?.device_file()?));
        let gpus = uuids.into_iter().map(with_file).collect::<anyhow::Result<Vec<_>>>()?;
        self.gpu_locks.with(&gpus, self.settings, Instant::now() + self.options.timeout)
    }

    /// Without a shim, nothing would unlock a process if Ctrl-C ended this command.
    fn defer_signals(&self) -> Option<Uninterrupted> {
        self.handles.iter().any(Handle::is_outside).then(Uninterrupted::begin)
    }

    fn lock_all(&mut self) -> bool {
        let rounds = if self.members_where(|handle| handle.member.may_have_context()).len() > 1 {
            LOCK_ROUNDS
        } else {
            1
        };
        let (lock, deadline) =
            (lock_step(self.options.lock_timeout / rounds), Instant::now() + self.options.lock_timeout);
        for round in 1..=rounds {
            if !self.pause(deadline) {
                break;
            }
            let errors = self.each(&lock, |_| true);
            if errors.is_empty() {
                return true;
            }
            if round == rounds || errors.iter().any(|error| *error != StepError::Driver(CudaError::NOT_READY))
            {
                break;
            }
            self.errors.clear();
            if !self.each(&Step::Unlock, |handle| handle.initial == State::Running).is_empty() {
                break;
            }
            thread::sleep(Duration::from_millis(20));
        }
        self.handles
            .iter_mut()
            .filter(|handle| handle.can_share() && handle.is(State::Running))
            .for_each(Handle::resume);
        false
    }

    /// Returns true if every process is back where it was.
    pub fn roll_back(&mut self) -> bool {
        let _signals = self.defer_signals();
        self.undo_plan();
        let left_the_gpu =
            |handle: &Handle| handle.is(State::Checkpointed) && handle.initial != State::Checkpointed;
        // Someone else may have taken the memory already, and then staying checkpointed is what is safe.
        let restore_options = RestoreOptions { wait: Duration::from_secs(1), ..RestoreOptions::default() };
        match self.wait_for_room(&self.members_where(left_the_gpu), &[], &restore_options, false) {
            Ok(locks) => _ = self.restore_each(&locks, &[], left_the_gpu),
            Err(error) => self.errors.push(format!("bringing it back was {error}")),
        }
        self.each(&lock_step(self.options.lock_timeout), |handle| handle.initial != State::Running);
        // It may have run for a moment, and imported memory then.
        let came_back = |handle: &Handle| handle.is(State::Locked) && handle.initial == State::Checkpointed;
        match self.checks.before_checkpoint(&self.members_where(came_back)) {
            Ok(()) => _ = self.checkpoint_each(came_back),
            Err(error) => self.errors.push(format!("taking it off again was {error}")),
        }
        self.each(&Step::Unlock, |handle| handle.initial != State::Locked);
        self.undo_plan();
        self.handles.iter().all(|handle| handle.is(handle.initial))
    }

    fn fail(&mut self, action: &str) -> anyhow::Error {
        self.roll_back();
        self.failure(action)
    }

    /// What went wrong, and a line for each process.
    pub fn failure(&self, action: &str) -> anyhow::Error {
        let mut report = format!("cannot {action} {}: {}", self.target.label, self.errors.join("\n  and "));
        for handle in &self.handles {
            let _ = match handle.state {
                Ok(state) if handle.has_moved => {
                    write!(report, "\n  {}: {state}, and now belongs to the new GPU", handle.member)
                }
                Ok(state) if state == handle.initial => {
                    write!(report, "\n  {}: {state}, as before", handle.member)
                }
                Ok(state) => write!(report, "\n  {}: {state}, but was {}", handle.member, handle.initial),
                Err(error) => write!(report, "\n  {}: {error}", handle.member),
            };
        }
        self.checks.unchecked().iter().for_each(|check| _ = write!(report, "\n  not checked: {check}"));
        anyhow!(report)
    }
}

/// How long a transaction can take: a step and its rollback for each member, one after another.
pub fn longest_time(target: &Target, options: Options) -> Duration {
    (options.timeout + options.lock_timeout + PROMPTLY) * (2 * target.members.len() as u32 + 2)
}

pub fn lock_step(timeout: Duration) -> Step {
    Step::Lock { timeout_ms: milliseconds(timeout).max(1) }
}
