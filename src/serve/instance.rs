//! One launch of a model: its processes and their descendants. They run in their own session, so they outlive serve.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::ensure;
use parking_lot::Mutex;
use rustix::process::Signal;

use super::plan::Stage;
use super::ports;
use crate::abi::cuda::{State, Uuid};
use crate::abi::page::{Field, Note};
use crate::abi::settings::Settings;
use crate::ops::options::Options;
use crate::ops::{cycle, stored};
use crate::os::process::Process;
use crate::snapshot::read_files;
use crate::target::stats::CycleStats;
use crate::target::{Member, Target, registry};

/// How long an awake model has between SIGTERM and SIGKILL when serve stops.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Instance {
    pub port: u16,
    /// Its host and port.
    pub authority: String,
    /// The session id, which is also the root process's pid.
    pub session: i32,
    /// Its last job was a fetch. If that left it in the store, the wake streams it from there.
    pub wakes_from_store: AtomicBool,
    /// It has not started CUDA, and counts as checkpointed, so that room is made before its first request.
    pub is_set_aside: AtomicBool,
    /// A wake on other GPUs has failed, so it keeps to its own.
    pub cannot_move: AtomicBool,
    /// Its `/v1/models` has asked for a key, so it is read with a client's.
    pub hides_its_list: AtomicBool,
    /// An operator has told it to stop, so a request that this cuts must not start it again.
    pub is_told_to_stop: AtomicBool,
    /// The pieces of successful answers that it has sent.
    pub answered: AtomicU64,
    root: Option<Process>,
    known: Mutex<KnownProcesses>,
    up_since: OnceLock<Instant>,
    stopped_since: Mutex<Option<Instant>>,
}

/// The model's processes at the last `refresh_processes`. They are remembered because one that is in another session
/// cannot be found again once its parent has exited.
#[derive(Default)]
struct KnownProcesses {
    members: Arc<Vec<Member>>,
    tree: Vec<Process>,
}

/// The state that a model's processes are in, which may differ from the one in the table.
pub enum ObservedState {
    Stable(Stage),
    InTransition,
    /// With the reason.
    Dead(String),
}

fn state_of(member: &Member) -> Option<State> {
    Some(member.state_behind(member.page()?.state()))
}

impl Instance {
    pub fn new(port: u16, session: i32) -> io::Result<Self> {
        let (authority, root) = (format!("127.0.0.1:{port}"), Process::find(session)?);
        Ok(Self { port, authority, session, root, ..Self::default() })
    }

    /// A server that serve does not run, and only sends requests to.
    pub fn external(authority: &str) -> Self {
        Self { authority: authority.to_owned(), ..Self::default() }
    }

    pub fn is_external(&self) -> bool {
        self.session == 0
    }

    /// Returns `None` unless a process in the session has the model's name, because session ids get reused.
    pub fn adopt(name: &str, port: u16, session: i32) -> anyhow::Result<Option<Self>> {
        let instance = Self::new(port, session)?;
        for process in instance.processes()? {
            let on_page = Member::with_shim(&process)?.and_then(|member| member.name());
            if [process.environment()?.get("CUWAKE_NAME"), on_page].contains(&Some(name.to_owned())) {
                return Ok(Some(instance));
            }
        }
        Ok(None)
    }

    fn processes(&self) -> io::Result<Vec<Process>> {
        let number_is_reused = !self.has_root() && Process::find(self.session)?.is_some();
        let in_session = Process::all()?
            .into_iter()
            .filter(|process| process.session == self.session && !number_is_reused);
        let known = self.known.lock().tree.clone().into_iter().filter(Process::is_alive);
        Process::trees(in_session.chain(known).collect())
    }

    pub fn has_root(&self) -> bool {
        self.is_external() || self.root.as_ref().is_some_and(Process::is_alive)
    }

    /// Names a process that the driver reports as failed, if there is one.
    pub fn lost_member(&self) -> Option<String> {
        let is_lost = |member: &&Member| member.is_alive() && state_of(member) == Some(State::Failed);
        self.members().iter().find(is_lost).map(Member::to_string)
    }

    /// Whether the root process is still the command that launches it or starts its snapshot, and then execs another.
    pub fn is_being_launched(&self) -> bool {
        let line = fs::read(format!("/proc/{}/cmdline", self.session)).unwrap_or_default();
        line.starts_with(b"cuwake\0run\0") || line.starts_with(b"cuwake\0snapshot\0start\0")
    }

    /// Whether its automatic snapshot is yet to be saved.
    pub fn awaits_save(&self, settings: &Settings) -> bool {
        self.root.as_ref().is_some_and(|root| read_files::is_kept(&read_files::list_of(root, settings)))
    }

    pub fn refresh_processes(&self, settings: &Settings) -> anyhow::Result<()> {
        if self.is_external() {
            return Ok(());
        }
        let members = Arc::new(Target::find_even_without_cuda(&self.session.to_string(), settings)?.members);
        // serve reads each process's state from its status page, which only the shim provides.
        ensure!(
            members.is_empty() || members.iter().any(|member| member.page().is_some()),
            "it runs without the shim; its command must pass LD_PRELOAD on"
        );
        let tree = self.processes()?;
        *self.known.lock() = KnownProcesses { members, tree };
        Ok(())
    }

    /// False if the command only had some other process start the server, as `docker run` does.
    pub fn holds_its_port(&self) -> anyhow::Result<bool> {
        Ok(self.is_external() || ports::is_listened_on_by(self.port, &self.processes()?)?)
    }

    /// A figure that changes as long as a checkpoint or a restore gets on. `None` unless the shim is in one, and could tell.
    pub fn progress(&self) -> Option<u64> {
        use Field::*;
        let members = self.members();
        let is_in_step = |it: &Member| {
            it.is_staged() && it.field(OwnCheckpoint) != 0 && !it.has_note(Note::WaitsForMemory)
        };
        let figures = |it: &Member| {
            [Spans, OutBytes, InBytes, DirectOutBytes, DirectInBytes].map(|field| it.field(field))
        };
        members.iter().any(is_in_step).then(|| members.iter().flat_map(figures).fold(0, u64::wrapping_add))
    }

    /// How long, over successive calls, a signal has kept one of its processes stopped while it `is_wanted`.
    pub fn time_stopped(&self, is_wanted: bool) -> Duration {
        let members = self.members();
        let mut processes = members.iter().filter_map(|member| member.process.as_ref()).chain(&self.root);
        let is_stopped = is_wanted && processes.any(Process::is_stopped_by_signal);
        let mut since = self.stopped_since.lock();
        *since = is_stopped.then(|| since.unwrap_or_else(Instant::now));
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// So that a job that waits for it ends.
    pub fn kill(&self) {
        self.known.lock().tree.iter().for_each(|process| process.signal(Signal::KILL));
    }

    pub fn members(&self) -> Arc<Vec<Member>> {
        self.known.lock().members.clone()
    }

    pub fn mark_ready(&self) {
        self.up_since.get_or_init(Instant::now);
    }

    pub fn uptime(&self) -> Option<Duration> {
        self.up_since.get().map(Instant::elapsed)
    }

    pub fn gpus(&self) -> BTreeSet<Uuid> {
        self.members().iter().filter_map(Member::page).flat_map(|page| page.gpus()).collect()
    }

    /// The host memory that the model's images take. For a stored model, what they would take once fetched.
    pub fn host_bytes(&self) -> u64 {
        let bytes = |member: &Member| {
            let stats = CycleStats::of(member.page().filter(|_| stored::is_stored(member))?);
            stats.bytes?.checked_sub(stats.zero_bytes?)?.checked_sub(stats.saved_by_packing_bytes?)
        };
        self.members().iter().map(|member| bytes(member).unwrap_or(member.field(Field::PoolBytes))).sum()
    }

    /// As `View::kept`.
    pub fn kept(&self) -> Option<u64> {
        Member::kept_bytes(&self.members())
    }

    /// Reads only `/proc` and the status pages, so it never waits for the model.
    pub fn observe(&self) -> ObservedState {
        if !self.has_root() {
            return ObservedState::Dead("its process has exited".to_owned());
        }
        let members = self.members();
        if members.is_empty() && self.is_set_aside.load(SeqCst) {
            return ObservedState::Stable(Stage::Checkpointed);
        }
        let (live, dead): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.is_alive());
        let holders: Vec<_> = live.iter().copied().filter(|member| member.may_have_context()).collect();
        // An exit is fatal only if no process with a CUDA context is left. Helper processes exit in normal use, and an
        // engine that loses one of several ranks exits by itself.
        if let Some(member) = dead.iter().find(|member| holders.is_empty() && member.may_have_context()) {
            return ObservedState::Dead(format!("{member} has exited"));
        }
        let all_are = |wanted, members: &[&Member]| {
            members.iter().copied().filter_map(state_of).all(|state| state == wanted)
        };
        if let Some(member) = self.lost_member() {
            ObservedState::Dead(format!("the driver has lost {member}"))
        } else if live.iter().any(|member| {
            stored::is_stored(member) && !(member.is_streamed() && self.wakes_from_store.load(SeqCst))
        }) {
            ObservedState::Stable(Stage::Stored)
        } else if all_are(State::Running, &live) {
            ObservedState::Stable(Stage::Awake)
        } else if all_are(State::Checkpointed, &holders) {
            ObservedState::Stable(Stage::Checkpointed)
        } else {
            ObservedState::InTransition
        }
    }

    /// Like `observe`, but a model that no longer listens on its port is dead too. Used after a request has failed.
    pub fn observe_with_port_check(&self) -> ObservedState {
        match self.observe() {
            ObservedState::Stable(_) | ObservedState::InTransition
                if !self.is_external() && !ports::is_listening(self.port) =>
            {
                ObservedState::Dead(format!("it no longer listens on port {}", self.port))
            }
            observed => observed,
        }
    }

    /// By `observe_with_port_check`, off the runtime's threads.
    pub async fn is_dead(self: Arc<Self>) -> bool {
        let observed = tokio::task::spawn_blocking(move || self.observe_with_port_check()).await;
        matches!(observed, Ok(ObservedState::Dead(_)))
    }

    /// Kills the model's processes, and returns when their ports and GPU memory are free.
    pub fn end(&self, is_graceful: bool, settings: &Settings) -> anyhow::Result<()> {
        if self.is_external() {
            return Ok(());
        }
        let (processes, known_members) = (self.processes()?, self.members());
        let members = processes
            .iter()
            .filter_map(|process| Member::with_shim(process).transpose())
            .collect::<io::Result<Vec<_>>>()?;
        // A process that CRIU restored is checkpointed first. Killing one on the GPU is reported to freeze some hosts.
        let restored = Vec::from_iter(processes.iter().filter(|it| it.may_be_in_inner_pid_namespace()));
        // Whole trees, since ranks that share memory can only leave together.
        for top in restored.iter().filter(|it| restored.iter().all(|above| above.pid != it.parent)) {
            let options = Options { timeout: Duration::from_secs(60), ..Options::default() };
            if let Err(error) = cycle::leave_gpu(top.pid, options, settings) {
                tracing::warn!("pid {} is ended on the GPU: {error:#}", top.pid);
            }
        }
        // Without CUDA it may be the client of a container, which only a signal that it can catch would stop.
        let is_restored = |member: &Member| restored.iter().any(|process| process.pid == member.pid);
        let is_awake =
            !members.iter().any(is_restored) && matches!(self.observe(), ObservedState::Stable(Stage::Awake));
        if members.is_empty() || (is_graceful && is_awake) {
            let addressed = if members.is_empty() { &processes[..] } else { self.root.as_slice() };
            addressed.iter().for_each(|process| process.signal(Signal::TERM));
            let deadline = Instant::now() + EXIT_TIMEOUT;
            while processes.iter().any(Process::is_alive) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        let mut remaining: Vec<_> = processes.into_iter().chain(self.known.lock().tree.clone()).collect();
        // Repeats, because a process may fork before it is killed.
        while !remaining.is_empty() {
            Process::kill_all(&remaining)?;
            remaining = self.processes()?;
        }
        ensure!(!self.has_root(), "pid {} cannot be found, yet lives", self.session);
        members.iter().chain(known_members.iter()).for_each(stored::remove_if_dead);
        // Listing the registry removes the sockets of dead processes.
        let _ = registry::members(settings);
        Ok(())
    }
}
