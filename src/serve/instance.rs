//! One launch of a model: a session of its own, which outlives serve, and all below it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::claim::Claim;
use super::config::{Config, Model};
use super::plan::Stage;
use crate::abi::cuda::{State, Uuid};
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::ops::options::Options;
use crate::ops::{cycle, stored};
use crate::os::process::Process;
use crate::target::stats::CycleStats;
use crate::target::{Member, Target, registry};
use crate::telemetry::http;

/// How long an awake model gets to exit by itself when serve stops.
const FAREWELL: Duration = Duration::from_secs(5);

pub struct Instance {
    pub port: u16,
    /// Also the root's pid.
    pub session: i32,
    root: Option<Process>,
    stock: Mutex<Stock>,
    up_since: OnceLock<Instant>,
}

/// Its processes as last counted. Some may be in other sessions, and lose their parent.
#[derive(Default)]
struct Stock {
    members: Arc<Vec<Member>>,
    tree: Vec<Process>,
}

pub enum Sighting {
    At(Stage),
    Moving,
    Dead(String),
}

fn state_of(member: &Member) -> Option<State> {
    Some(member.state_behind(member.page()?.state()))
}

fn is_listening(port: u16) -> bool {
    let connected =
        TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), Duration::from_millis(200));
    // One that is too busy to accept lives.
    !connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

/// A stranger on the port would pass the health check, and get the requests.
fn port_for(model: &Model, config: &Config) -> anyhow::Result<u16> {
    let is_free = |port: &u16| {
        let is_another_s = |other: &Model| other.port == *port && other.name != model.name;
        !config.models.iter().any(is_another_s) && !is_listening(*port)
    };
    let last = if model.takes_any_port { model.port.saturating_add(100) } else { model.port };
    let free = (model.port..=last).find(is_free);
    free.with_context(|| format!("something else listens on port {}; give the model another", model.port))
}

fn command_for(model: &Model, port: u16, store: Option<&str>) -> anyhow::Result<Command> {
    let fill_in = |text: &String| text.replace("{name}", &model.name).replace("{port}", &port.to_string());
    // Unlike `current_exe`, this path outlasts an upgrade.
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
            root: Process::find(session)?,
            stock: Mutex::default(),
            up_since: OnceLock::new(),
        })
    }

    pub fn launch(model: &Model, config: &Config, claim: &Claim) -> anyhow::Result<Self> {
        let port = port_for(model, config)?;
        let (mut command, record) =
            (command_for(model, port, config.store.as_deref())?, claim.recorder(port)?);
        let prepare = move || {
            rustix::process::setsid()?;
            http::restore_descriptor_limit();
            // The driver's descriptors would keep the GPU open in it, and stop CRIU. Linux before 5.11 refuses this.
            // SAFETY: this takes no pointer, and closes nothing until the exec.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            record()
        };
        // SAFETY: `prepare` makes only system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn().context("cannot run cuwake")?;
        Ok(Self::new(port, child.id() as i32)?)
    }

    /// `None` unless something in that session carries the name, since its number may have passed to another.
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
        let known = self.stock.lock().tree.clone().into_iter().filter(Process::is_alive);
        Process::trees(in_session.chain(known).collect())
    }

    pub fn has_root(&self) -> bool {
        self.root.as_ref().is_some_and(Process::is_alive)
    }

    /// The member that the driver has given up on.
    pub fn lost_member(&self) -> Option<String> {
        let is_lost = |member: &&Member| member.is_alive() && state_of(member) == Some(State::Failed);
        self.members().iter().find(is_lost).map(Member::to_string)
    }

    /// `cuwake snapshot start` becomes another command once it is done.
    pub fn is_being_restored(&self) -> bool {
        let line = fs::read(format!("/proc/{}/cmdline", self.session));
        line.is_ok_and(|line| line.starts_with(b"cuwake\0snapshot\0start\0"))
    }

    pub fn take_stock(&self, settings: &Settings) -> anyhow::Result<()> {
        let members = Arc::new(Target::find(&self.session.to_string(), settings)?.members);
        // Only their pages say where they stand.
        ensure!(
            members.iter().any(|member| member.page().is_some()),
            "it runs without the shim; its command must pass LD_PRELOAD on"
        );
        let tree = self.processes()?;
        *self.stock.lock() = Stock { members, tree };
        Ok(())
    }

    pub fn members(&self) -> Arc<Vec<Member>> {
        self.stock.lock().members.clone()
    }

    pub fn is_up_now(&self) {
        self.up_since.get_or_init(Instant::now);
    }

    pub fn time_up(&self) -> Option<Duration> {
        self.up_since.get().map(Instant::elapsed)
    }

    pub fn gpus(&self) -> BTreeSet<Uuid> {
        self.members().iter().filter_map(Member::page).flat_map(|page| page.gpus()).collect()
    }

    /// What its images take in host memory, or would if they were fetched.
    pub fn host_bytes(&self) -> u64 {
        let bytes = |member: &Member| {
            let CycleStats { bytes, zero_bytes, .. } =
                CycleStats::of(member.page().filter(|_| stored::is_stored(member))?);
            bytes?.checked_sub(zero_bytes?)
        };
        self.members().iter().map(|member| bytes(member).unwrap_or(member.field(Field::PoolBytes))).sum()
    }

    /// From `/proc` and the status pages, so it never waits.
    pub fn sight(&self) -> Sighting {
        if !self.has_root() {
            return Sighting::Dead("its process has exited".to_owned());
        }
        let members = self.members();
        let (live, dead): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.is_alive());
        let holders: Vec<_> = live.iter().copied().filter(|member| member.may_have_context()).collect();
        // Helpers come and go. An engine that loses one of several ranks exits by itself.
        if let Some(member) = dead.iter().find(|member| holders.is_empty() && member.may_have_context()) {
            return Sighting::Dead(format!("{member} has exited"));
        }
        let all_are = |wanted, members: &[&Member]| {
            members.iter().copied().filter_map(state_of).all(|state| state == wanted)
        };
        if let Some(member) = self.lost_member() {
            Sighting::Dead(format!("the driver has lost {member}"))
        } else if live.iter().any(|member| stored::is_stored(member)) {
            Sighting::At(Stage::Stored)
        } else if all_are(State::Running, &live) {
            Sighting::At(Stage::Awake)
        } else if all_are(State::Checkpointed, &holders) {
            Sighting::At(Stage::Parked)
        } else {
            Sighting::Moving
        }
    }

    /// A closer look, after a request has failed.
    pub fn examine(&self) -> Sighting {
        match self.sight() {
            Sighting::At(_) | Sighting::Moving if !is_listening(self.port) => {
                Sighting::Dead(format!("it no longer listens on port {}", self.port))
            }
            sighting => sighting,
        }
    }

    /// Returns when its ports and its GPU memory are free.
    pub fn end(&self, is_polite: bool, settings: &Settings) -> anyhow::Result<()> {
        let (processes, counted) = (self.processes()?, self.members());
        let members = processes
            .iter()
            .filter_map(|process| Member::with_shim(process).transpose())
            .collect::<io::Result<Vec<_>>>()?;
        // Killing a process that CRIU restored while it holds the GPU is reported to freeze some hosts.
        let is_restored =
            |member: &&Member| member.process.as_ref().is_some_and(Process::may_be_in_inner_pid_namespace);
        let restored: Vec<_> = members.iter().filter(is_restored).collect();
        for member in restored.iter().filter(|member| !stored::is_off_gpu(member)) {
            let options = Options { timeout: Duration::from_secs(60), ..Options::default() };
            if let Err(error) = cycle::checkpoint(&member.pid.to_string(), options, settings) {
                tracing::warn!("{member} is ended on the GPU: {error:#}");
            }
        }
        if is_polite && restored.is_empty() && matches!(self.sight(), Sighting::At(Stage::Awake)) {
            self.root.iter().for_each(|root| root.signal(Signal::TERM));
            let deadline = Instant::now() + FAREWELL;
            while processes.iter().any(Process::is_alive) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        let mut doomed: Vec<_> = processes.into_iter().chain(self.stock.lock().tree.clone()).collect();
        // One may have forked meanwhile.
        while !doomed.is_empty() {
            Process::kill_all(&doomed)?;
            doomed = self.processes()?;
        }
        ensure!(!self.has_root(), "pid {} cannot be found, yet lives", self.session);
        members.iter().chain(counted.iter()).for_each(stored::remove_if_dead);
        // Reading it clears their sockets away.
        let _ = registry::members(settings);
        Ok(())
    }
}
