//! One launch of a model: its processes and their descendants. They run in their own session, so they outlive serve.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::config::{Config, Model};
use super::lock_file::LockFile;
use super::plan::Stage;
use crate::abi::cuda::{State, Uuid};
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::ops::options::{Amount, Options};
use crate::ops::{cycle, stored};
use crate::os::process::Process;
use crate::target::stats::CycleStats;
use crate::target::{Member, Target, registry};
use crate::telemetry::http;

/// How long an awake model has between SIGTERM and SIGKILL when serve stops.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Instance {
    pub port: u16,
    /// The session id, which is also the root process's pid.
    pub session: i32,
    /// Its last job was a fetch. If that left it in the store, the wake streams it from there.
    pub wakes_from_store: AtomicBool,
    root: Option<Process>,
    known: Mutex<KnownProcesses>,
    up_since: OnceLock<Instant>,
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

fn is_listening(port: u16) -> bool {
    let connected =
        TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), Duration::from_millis(200));
    // Only a refusal means that nothing listens. A timeout may be a server that is too busy to accept.
    !connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

/// Picks a port that nothing listens on. Another server there would pass the health check and get the requests.
fn port_for(model: &Model, config: &Config) -> anyhow::Result<u16> {
    let is_free = |port: &u16| {
        let is_configured_for_other = |other: &Model| other.port == *port && other.name != model.name;
        !config.models.iter().any(is_configured_for_other) && !is_listening(*port)
    };
    let last = if model.takes_any_port { model.port.saturating_add(100) } else { model.port };
    let free = (model.port..=last).find(is_free);
    free.with_context(|| format!("something else listens on port {}; give the model another", model.port))
}

fn command_for(model: &Model, port: u16, store: Option<&str>) -> anyhow::Result<Command> {
    let fill_in = |text: &String| text.replace("{name}", &model.name).replace("{port}", &port.to_string());
    // Unlike `current_exe`, this path still works after an upgrade has replaced the binary.
    let mut command = Command::new("/proc/self/exe");
    command.envs(model.env.iter().map(|(variable, value)| (variable, fill_in(value))));
    command.arg0("cuwake").env("CUWAKE_NAME", &model.name).stdin(Stdio::null());
    match model.snapshot.as_deref().zip(store) {
        Some((snapshot, store)) => command
            .args(["snapshot", "start", snapshot, "--store", store, "--name", &model.name])
            .args((!model.command.is_empty()).then_some("--or")),
        None => command.args(["run", "--"]),
    };
    command.args(model.command.iter().map(fill_in));
    if let Some(path) = &model.log {
        let log = File::options().append(true).create(true).open(path);
        let log = log.with_context(|| format!("cannot write {}", path.display()))?;
        command.stdout(log.try_clone()?).stderr(log);
    }
    Ok(command)
}

impl Instance {
    fn new(port: u16, session: i32) -> io::Result<Self> {
        Ok(Self {
            port,
            session,
            wakes_from_store: AtomicBool::new(false),
            root: Process::find(session)?,
            known: Mutex::default(),
            up_since: OnceLock::new(),
        })
    }

    pub fn launch(model: &Model, config: &Config, lock_file: &LockFile) -> anyhow::Result<Self> {
        let port = port_for(model, config)?;
        let (mut command, record) =
            (command_for(model, port, config.store.as_deref())?, lock_file.recorder(port)?);
        let prepare = move || {
            rustix::process::setsid()?;
            http::restore_descriptor_limit();
            // Closes serve's descriptors at the exec, because the driver's would keep the GPU open in the child and
            // make CRIU fail. Linux before 5.11 refuses this call.
            // SAFETY: this takes no pointer, and closes nothing until the exec.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            record()
        };
        // SAFETY: `prepare` makes only system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn().context("cannot run cuwake")?;
        Ok(Self::new(port, child.id() as i32)?)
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
        self.root.as_ref().is_some_and(Process::is_alive)
    }

    /// Names a process that the driver reports as failed, if there is one.
    pub fn lost_member(&self) -> Option<String> {
        let is_lost = |member: &&Member| member.is_alive() && state_of(member) == Some(State::Failed);
        self.members().iter().find(is_lost).map(Member::to_string)
    }

    /// Whether the root process is still `cuwake snapshot start`, which execs another command when it is done.
    pub fn is_being_restored(&self) -> bool {
        let line = fs::read(format!("/proc/{}/cmdline", self.session));
        line.is_ok_and(|line| line.starts_with(b"cuwake\0snapshot\0start\0"))
    }

    pub fn refresh_processes(&self, settings: &Settings) -> anyhow::Result<()> {
        let members = Arc::new(Target::find(&self.session.to_string(), settings)?.members);
        // serve reads each process's state from its status page, which only the shim provides.
        ensure!(
            members.iter().any(|member| member.page().is_some()),
            "it runs without the shim; its command must pass LD_PRELOAD on"
        );
        let tree = self.processes()?;
        *self.known.lock() = KnownProcesses { members, tree };
        Ok(())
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
            ObservedState::Stable(_) | ObservedState::InTransition if !is_listening(self.port) => {
                ObservedState::Dead(format!("it no longer listens on port {}", self.port))
            }
            observed => observed,
        }
    }

    /// Kills the model's processes, and returns when their ports and GPU memory are free.
    pub fn end(&self, is_graceful: bool, settings: &Settings) -> anyhow::Result<()> {
        let (processes, known_members) = (self.processes()?, self.members());
        let members = processes
            .iter()
            .filter_map(|process| Member::with_shim(process).transpose())
            .collect::<io::Result<Vec<_>>>()?;
        // A process that CRIU restored is checkpointed first. Killing one on the GPU is reported to freeze some hosts.
        let is_restored =
            |member: &&Member| member.process.as_ref().is_some_and(Process::may_be_in_inner_pid_namespace);
        let restored: Vec<_> = members.iter().filter(is_restored).collect();
        for member in restored.iter().filter(|member| !stored::is_off_gpu(member)) {
            let options = Options { timeout: Duration::from_secs(60), ..Options::default() };
            if let Err(error) =
                cycle::checkpoint(&member.pid.to_string(), Amount::Everything, None, options, settings)
            {
                tracing::warn!("{member} is ended on the GPU: {error:#}");
            }
        }
        if is_graceful && restored.is_empty() && matches!(self.observe(), ObservedState::Stable(Stage::Awake))
        {
            self.root.iter().for_each(|root| root.signal(Signal::TERM));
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
