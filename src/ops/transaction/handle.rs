//! One member inside a transaction: its lock, the way to its driver, and its state.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::process_lock;
use super::step_error::StepError;
use crate::abi::cuda::{CheckpointApi, CudaError, GpuPair, State, Step};
use crate::abi::journal;
use crate::abi::page::{Field, Note};
use crate::abi::peer::Peer;
use crate::abi::protocol::{Admit, Reply, Request};
use crate::gpu::driver;
use crate::ops::observer::{Observer, Silent, StepRecord};
use crate::ops::stored::Preloaded;
use crate::os::deadline;
use crate::os::failure::refused;
use crate::os::process::Process;
use crate::target::{Connection, Member, PROMPTLY};

/// How often a step is tried while the driver's error is transient.
const ATTEMPTS: u32 = 4;

enum Link {
    /// Through the shim, which undoes our lock if we die.
    Inside(Connection),
    Outside(CheckpointApi),
    /// A call went unanswered, so no other can be made.
    Broken,
}

pub struct Handle<'a> {
    pub member: &'a Member,
    pub initial: State,
    /// The state, or why it has none that we can act on.
    pub state: Result<State, StepError>,
    /// The completed device map for its restore, which differs from member to member.
    pub device_map: Vec<GpuPair>,
    /// This transaction has sent it through a device map, which no rollback undoes.
    pub has_moved: bool,
    /// Its next lock readies a checkpoint by the direct engine.
    pub may_go_direct: bool,
    /// `initial`, while a checkpoint treats a member that has kept its context as running.
    pub(super) resumed_from: Option<State>,
    /// Its blocks, which are on the GPU already.
    pub preloaded: Option<Preloaded>,
    /// It woke by itself until this transaction planned a checkpoint.
    has_ended_sleep: bool,
    link: Link,
    observer: &'static dyn Observer,
    pub(super) lock: Option<File>,
}

impl<'a> Handle<'a> {
    /// Waits until `deadline` for other commands. With a `lease`, goes through the shim if one answers.
    pub fn open(
        member: &'a Member,
        lock: Option<File>,
        deadline: Instant,
        lease: Option<Duration>,
    ) -> anyhow::Result<Self> {
        // The driver answers nothing while a restore waits for a stored image.
        if member.field(Field::Stored) != 0 && member.field(Field::AwaitsImage) != 0 {
            return Err(refused(format!(
                "a restore of {member} waits for its image, which is in a store; use `cuwake restore`"
            )));
        }
        if member.has_note(Note::WaitsForMemory) {
            return Err(refused(format!("{member}: {}", Note::WaitsForMemory.explanation())));
        }
        let Some(lease) = lease else { return Self::through_driver(member, lock, deadline) };
        let wait = deadline.saturating_duration_since(Instant::now());
        let begin = Request::Begin { wait_ms: milliseconds(wait), lease_ms: milliseconds(lease) };
        // A shim that is frozen or speaks another version shows it here, and not after the whole wait.
        if let Some(mut connection) = member.connect()
            && matches!(connection.call(&Request::Page, PROMPTLY, || member.is_alive()), Ok(Reply::Page(_)))
        {
            match connection.call(&begin, wait + PROMPTLY, || member.is_alive()) {
                Ok(Reply::Done) => return Self::new(member, Link::Inside(connection), lock, deadline),
                Ok(Reply::Busy) => return Err(process_lock::taken(member)),
                _ => {}
            }
        }
        // The driver would call it running.
        if member.keeps_context() {
            return Err(anyhow!("{member} has kept its context, and its shim does not answer; try again"));
        }
        Self::through_driver(member, lock, deadline)
    }

    fn through_driver(member: &'a Member, lock: Option<File>, deadline: Instant) -> anyhow::Result<Self> {
        if member.has_note(Note::NoCheckpointApi) {
            return Err(refused(format!("{member}: {}", Note::NoCheckpointApi.explanation())));
        }
        if member.process.is_none() {
            return Err(anyhow!("{member} does not answer on its socket; run this in its container"));
        }
        Self::new(member, Link::Outside(driver::api()?), lock, deadline)
    }

    fn new(member: &'a Member, link: Link, lock: Option<File>, deadline: Instant) -> anyhow::Result<Self> {
        let mut handle = Self {
            member,
            initial: State::Running,
            state: Ok(State::Running),
            device_map: Vec::new(),
            has_moved: false,
            may_go_direct: false,
            resumed_from: None,
            preloaded: None,
            has_ended_sleep: false,
            link,
            observer: &Silent,
            lock,
        };
        // The driver answers only when a step that is under way has ended.
        let mut ask = || handle.call(None, deadline.saturating_duration_since(Instant::now()) + PROMPTLY);
        let mut state = ask();
        // After a restore from outside, the direct engine's memory follows by itself.
        while matches!(state, Ok(State::Checkpointing | State::Restoring)) && Instant::now() < deadline {
            if member.has_note(Note::WaitsToReturn) {
                return Err(refused(format!("{member}: {}", Note::WaitsToReturn.explanation())));
            }
            sleep(Duration::from_millis(10));
            state = ask();
        }
        handle.initial = state.map_err(|error| anyhow!("{member}: {error}"))?;
        handle.state = state;
        Ok(handle)
    }

    pub fn observed_by(mut self, observer: &'static dyn Observer) -> Self {
        self.observer = observer;
        self
    }

    pub fn allow_direct(&mut self) {
        self.choose_direct(&Request::AllowDirect);
    }

    /// Returns false if its shim cannot.
    pub fn keep_context(&mut self, bytes: u64) -> bool {
        self.choose_direct(&Request::KeepContext { bytes });
        self.may_go_direct
    }

    /// A checkpoint that has failed must not keep a sleeping process from waking.
    pub(super) fn resume_sleep(&mut self) {
        if std::mem::take(&mut self.has_ended_sleep) && self.initial == State::Checkpointed {
            let _ = self.request(&Request::ResumeSleep, PROMPTLY);
        }
    }

    fn choose_direct(&mut self, request: &Request) {
        self.has_ended_sleep |= self.member.has_note(Note::WakesByItself);
        if let (Link::Inside(connection), 1..) = (&mut self.link, self.member.field(Field::DirectEngine)) {
            match connection.call(request, PROMPTLY, || self.member.is_alive()) {
                Ok(reply) => self.may_go_direct = reply == Reply::Done,
                Err(_) => self.link = Link::Broken,
            }
        }
    }

    pub fn is(&self, state: State) -> bool {
        self.state == Ok(state)
    }

    pub fn is_outside(&self) -> bool {
        matches!(self.link, Link::Outside(_))
    }

    /// True if its shim answers the requests below.
    pub fn can_share(&self) -> bool {
        matches!(self.link, Link::Inside(_)) && self.member.field(Field::PeerId) != 0
    }

    pub fn peers(&mut self) -> anyhow::Result<Vec<Peer>> {
        match self.ask(&Request::Peers, PROMPTLY).map_err(|error| anyhow!("{error}"))? {
            Reply::Peers(peers) => Ok(peers),
            _ => Err(anyhow!("its shim cannot list them")),
        }
    }

    /// Returns true if it is idle.
    pub fn pause(&mut self, admit: Admit, wait: Duration) -> Result<bool, StepError> {
        let answer = self.ask(&Request::Pause { admit, wait_us: wait.as_micros() as u32 }, wait + PROMPTLY);
        answer
            .map(|reply| reply == Reply::Paused { is_idle: true })
            .inspect_err(|error| self.state = Err(*error))
    }

    /// Lets a process that was paused and never locked go on.
    pub fn resume(&mut self) {
        let _ = self.ask(&Request::Resume, PROMPTLY);
    }

    /// Detaches or attaches. The process stays locked, whatever the outcome.
    pub fn share(
        &mut self,
        request: &Request,
        title: &'static str,
        limit: Duration,
    ) -> Result<(), StepError> {
        self.observed(title, |handle| match handle.ask(request, limit) {
            Ok(Reply::State(answer)) => answer.map(drop).map_err(StepError::Driver),
            Ok(Reply::DirectFailed(error)) => Err(StepError::Direct(error)),
            other => handle.give_up(other.err().unwrap_or(StepError::NoAnswer)),
        })
    }

    /// One that may take as long as a step, and leaves the state as it is.
    pub fn request(&mut self, request: &Request, limit: Duration) -> anyhow::Result<Reply> {
        match self.ask(request, limit).inspect_err(|error| self.state = Err(*error)) {
            Ok(Reply::DirectFailed(error)) => Err(StepError::Direct(error)),
            Ok(Reply::State(Err(error))) => Err(StepError::Driver(error)),
            answer => answer,
        }
        .map_err(|error| anyhow!("{}: {error}", self.member))
    }

    /// Has the shim take up what was preloaded. After a failure the blocks can still be streamed.
    pub fn load_preloaded(&mut self, limit: Duration) -> Result<(), StepError> {
        let Some(Preloaded { buffer, .. }) = self.preloaded.take() else { return Ok(()) };
        self.observed("unpack the weights", |handle| {
            let member = handle.member;
            let answer = handle.exchange(|connection| {
                connection.call_giving(&Request::LoadPreloaded, buffer, limit, || member.is_alive())
            });
            match answer.inspect_err(|error| handle.state = Err(*error))? {
                Reply::Done => Ok(()),
                Reply::DirectFailed(error) => Err(StepError::Direct(error)),
                _ => Err(StepError::Direct(CudaError::ILLEGAL_STATE)),
            }
        })
    }

    fn observed(
        &mut self,
        title: &'static str,
        work: impl FnOnce(&mut Self) -> Result<(), StepError>,
    ) -> Result<(), StepError> {
        let (earlier_spans, began) = (self.member.field(Field::Spans), journal::now());
        let result = work(self);
        let error = result.err().map(|error| error.to_string());
        self.observer
            .took_step(self.member, &StepRecord { title, time: began..journal::now(), earlier_spans, error });
        result
    }

    /// A request to the shim. After an error there can be no other.
    fn ask(&mut self, request: &Request, limit: Duration) -> Result<Reply, StepError> {
        let member = self.member;
        self.exchange(|connection| connection.call(request, limit, || member.is_alive()))
    }

    fn exchange(
        &mut self,
        call: impl FnOnce(&mut Connection) -> io::Result<Reply>,
    ) -> Result<Reply, StepError> {
        let member = self.member;
        let answer = match &mut self.link {
            Link::Inside(connection) => call(connection),
            _ => Err(ErrorKind::TimedOut.into()),
        };
        answer.map_err(|error| {
            self.link = Link::Broken;
            match error.kind() {
                ErrorKind::TimedOut if member.is_alive() => StepError::NoAnswer,
                _ if exits_soon(member) => StepError::Exited,
                _ => StepError::Disconnected(error.raw_os_error().unwrap_or(libc::ECONNRESET)),
            }
        })
    }

    /// Takes one step, retrying what is transient, and finds out where a failure has left the process.
    pub fn take(&mut self, step: &Step, cpu_sharers: usize, limit: Duration) -> Result<(), StepError> {
        // The shim declines some checkpoints that come from outside, unless it knows that they are ours.
        let page = (*step == Step::Checkpoint && self.is_outside()).then(|| self.member.page()).flatten();
        page.inspect(|page| page.set(Field::OwnCheckpoint, 1));
        let result = self.observed(step.word(), |handle| handle.take_with_retries(step, cpu_sharers, limit));
        page.inspect(|page| page.set(Field::OwnCheckpoint, 0));
        result
    }

    fn take_with_retries(
        &mut self,
        step: &Step,
        cpu_sharers: usize,
        limit: Duration,
    ) -> Result<(), StepError> {
        let own = Step::Restore { device_map: self.device_map.clone() };
        let step = if matches!(step, Step::Restore { .. }) { &own } else { step };
        let mut attempt = 1;
        loop {
            let error = match self.call(Some((step, cpu_sharers)), limit) {
                Ok(state) => {
                    if let Step::Restore { device_map } = step {
                        self.note_arrival(device_map);
                    }
                    self.state = Ok(state);
                    return Ok(());
                }
                Err(StepError::Driver(error)) => {
                    // A shim counts its own.
                    self.member
                        .page()
                        .inspect(|page| page.add(Field::DriverErrors, self.is_outside().into()));
                    error
                }
                Err(error @ StepError::Direct(_)) => {
                    if let Step::Restore { device_map } = step {
                        self.note_arrival(device_map);
                    }
                    self.state = self.call(None, PROMPTLY);
                    return Err(error);
                }
                Err(other) => return self.give_up(other),
            };
            self.state = self.call(None, PROMPTLY);
            // The driver gives that code when it cannot reach the process, too, so it counts only if it stays.
            let is_unsure =
                error == CudaError::OPERATING_SYSTEM && attempt < ATTEMPTS && step.is_lost_by(error);
            if self.state == Err(StepError::Exited) {
                return Err(StepError::Exited);
            } else if (step.is_lost_by(error) && !is_unsure && self.state.is_ok()) || self.is(State::Failed) {
                return self.give_up(StepError::Lost(error));
            } else if attempt == ATTEMPTS
                || !(is_unsure || is_transient(error, step))
                || !self.is(step.starts_from())
            {
                return Err(StepError::Driver(error));
            }
            sleep(Duration::from_millis(25 << attempt));
            attempt += 1;
        }
    }

    fn note_arrival(&mut self, device_map: &[GpuPair]) {
        self.has_moved |= !device_map.is_empty();
        if let Some(page) = self.member.page() {
            page.set(Field::Lost, 0);
            // A step through the shim has done this already.
            if self.is_outside() {
                page.move_gpus(device_map);
            }
        }
    }

    fn give_up(&mut self, error: StepError) -> Result<(), StepError> {
        self.state = Err(error);
        Err(error)
    }

    /// Takes a step, or with none asks for the state.
    fn call(&mut self, step: Option<(&Step, usize)>, limit: Duration) -> Result<State, StepError> {
        let (member, pid) = (self.member, self.member.pid);
        let answer = match &mut self.link {
            Link::Inside(_) => {
                let request = step.map_or(Request::State, |(step, sharers)| Request::Step {
                    step: step.clone(),
                    cpu_sharers: sharers as u32,
                });
                match self.ask(&request, limit)? {
                    Reply::State(answer) => Some(answer),
                    Reply::DirectFailed(error) => return Err(StepError::Direct(error)),
                    _ => None,
                }
            }
            &mut Link::Outside(api) => {
                let step = step.map(|(step, _)| step.clone());
                let answer = deadline::within(limit, move || match step {
                    Some(step) => api.take(&step, pid).map(|()| step.leads_to()),
                    None => api.state(pid),
                });
                if answer.as_ref().is_err_and(|error| error.kind() != ErrorKind::TimedOut) {
                    return Err(StepError::NoThread);
                }
                answer.ok()
            }
            Link::Broken => None,
        };
        let Some(answer) = answer else {
            self.link = Link::Broken;
            return Err(if member.is_alive() { StepError::NoAnswer } else { StepError::Exited });
        };
        // The driver has one answer for a dead process, one that is not ours, and one that it has lost.
        answer.map_err(|error| match error {
            _ if !member.is_alive() => StepError::Exited,
            CudaError::OPERATING_SYSTEM
                if self.is_outside() && member.process.as_ref().is_some_and(Process::is_off_limits) =>
            {
                StepError::NotPermitted
            }
            _ => StepError::Driver(error),
        })
    }
}

/// If the process was locked before we came and still is, the shim must not unlock it when our lease ends.
impl Drop for Handle<'_> {
    fn drop(&mut self) {
        if let (State::Locked, Ok(State::Locked), Link::Inside(connection)) =
            (self.initial, self.state, &mut self.link)
        {
            let _ = connection.call(&Request::KeepLock, PROMPTLY, || true);
        }
    }
}

fn is_transient(error: CudaError, step: &Step) -> bool {
    // For a lock, "not ready" is its timeout, which the transaction deals with.
    matches!(error, CudaError::DEVICE_UNAVAILABLE | CudaError::SYSTEM_NOT_READY)
        || (error == CudaError::NOT_READY && !matches!(step, Step::Lock { .. }))
}

/// A dying process's socket can close before `/proc` shows that it is gone.
fn exits_soon(member: &Member) -> bool {
    (0..50).any(|_| {
        sleep(Duration::from_millis(10));
        !member.is_alive()
    })
}

pub(super) fn milliseconds(time: Duration) -> u32 {
    u32::try_from(time.as_millis()).unwrap_or(u32::MAX)
}
