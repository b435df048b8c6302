//! Pid 1 of a started snapshot. In its namespaces the old pids are free, and `/dev/shm` and the runtime directory
//! are the tree's own, so it takes nothing from another process.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use rustix::io::{Errno, FdFlags};
use rustix::process::{WaitOptions, WaitStatus};
use rustix::pty::{self, OpenptFlags};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use super::hook::{Held, Hook};
use super::network::{Forwarder, Network};
use super::{criu, mounts, shared_memory};
use crate::abi::settings::COMMAND_PID;
use crate::os::{program, threads};
use crate::store::manifest::Stream;
use crate::target;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub images: PathBuf,
    pub root_pid: i32,
    pub highest_pid: i32,
    pub streams: Vec<Stream>,
    /// Where the shims have their sockets, and the directory of ours that stands there.
    pub runtime_dirs: Vec<(PathBuf, PathBuf)>,
    /// For a copy on other ports, which needs its own Unix sockets too.
    pub network: Option<Network>,
    pub socket_dirs: BTreeSet<PathBuf>,
}

/// The command's hold on a reaper. Until `keep`, the tree ends with the command.
pub struct Reaper {
    child: Option<Child>,
    line: UnixStream,
}

impl Reaper {
    pub fn spawn() -> anyhow::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut command = Command::new(program::own_program()?);
        command
            .args(["snapshot-reaper", &theirs.as_raw_fd().to_string()])
            .env_remove("LD_PRELOAD")
            .env_remove(COMMAND_PID);
        // On a thread of its own, since one that has done this can start no more threads.
        let spawn = || mounts::unshare(UnshareFlags::NEWPID).and_then(|()| Ok(command.spawn()?));
        let child = std::thread::scope(|scope| {
            threads::spawn_in(scope, spawn)?.join().expect("spawning does not panic")
        })?;
        Ok(Self { child: Some(child), line })
    }

    /// Returns when CRIU has made the processes, and holds them before they run.
    pub fn begin(&mut self, plan: &Plan, hook: Hook, timeout: Duration) -> anyhow::Result<Held> {
        let deadline = Instant::now() + timeout;
        self.line.set_read_timeout(Some(timeout))?;
        writeln!(self.line, "{}", serde_json::to_string(plan)?)?;
        match hook.wait(&self.line, deadline)? {
            Some(held) => Ok(held),
            None if Instant::now() >= deadline => {
                bail!("CRIU has not restored it within {timeout:?}, and is ended; raise --timeout")
            }
            None => self.outcome().and_then(|()| bail!("CRIU has not run its action script")),
        }
    }

    /// Returns once the tree runs.
    pub fn finish(&mut self, held: Held) -> anyhow::Result<()> {
        held.go_on().and_then(|()| self.outcome())
    }

    fn outcome(&self) -> anyhow::Result<()> {
        let mut answer = String::new();
        match BufReader::new(&self.line).read_line(&mut answer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("CRIU has not let it run; raise --timeout")
            }
            read => read?,
        };
        let answer: Result<(), String> = serde_json::from_str(&answer).context("the restore was killed")?;
        answer.map_err(|why| anyhow!(why))
    }

    pub fn pid(&self) -> i32 {
        self.child.as_ref().map_or(0, |child| child.id() as i32)
    }

    /// From here on the tree outlives this command.
    pub fn keep(&mut self) -> anyhow::Result<()> {
        Ok(self.line.write_all(b"k")?)
    }

    /// From here on it outlives this value too.
    pub fn release(mut self) {
        let _ = self.keep();
        self.child = None;
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Returns the root's exit code.
pub fn serve(descriptor: i32) -> anyhow::Result<u8> {
    ensure!(std::process::id() == 1 && descriptor > 2, "only `cuwake snapshot start` runs this");
    rustix::thread::set_name(target::listing::REAPER)?;
    // SAFETY: `Reaper::spawn` left this descriptor open for us alone.
    let mut line = unsafe { UnixStream::from_raw_fd(descriptor) };
    rustix::io::fcntl_setfd(&line, FdFlags::CLOEXEC)?;
    let mut plan = String::new();
    BufReader::new(&line).read_line(&mut plan)?;
    // The command has refused the start, or died.
    if plan.is_empty() {
        return Ok(1);
    }
    let plan: Plan = serde_json::from_str(&plan)?;
    let restored = restore(&plan).map_err(|error| format!("{error:#}"));
    writeln!(line, "{}", serde_json::to_string(&restored.as_ref().map(drop))?)?;
    if line.read_exact(&mut [0]).is_err() {
        return Ok(1);
    }
    // For all of them, since our exit would kill those that are still on the GPU.
    let mut code = 1;
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == plan.root_pid => code = exit_code(status),
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return Ok(code),
        }
    }
}

/// As a shell gives it.
pub fn exit_code(status: WaitStatus) -> u8 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// Calls to the tree's ports are passed on for as long as the result lives.
fn restore(plan: &Plan) -> anyhow::Result<Option<Runtime>> {
    // CRIU gives the tree its own session, which must be one that has a number in here.
    rustix::process::setsid()?;
    let forwarder = plan.network.as_ref().map(Network::enter).transpose()?;
    mounts::enter()?;
    // CRIU and its helpers must take none of the tree's pids.
    let last_pid = fs::write("/proc/sys/kernel/ns_last_pid", plan.highest_pid.to_string());
    last_pid
        .with_context(|| format!("cannot have pid {}; raise the sysctl kernel.pid_max", plan.highest_pid))?;

    plan.socket_dirs.iter().try_for_each(|dir| mounts::hide_sockets(dir))?;
    plan.runtime_dirs.iter().try_for_each(|(theirs, ours)| mounts::replace_runtime_dir(theirs, ours))?;
    mounts::empty(shared_memory::DIR.as_ref())?;
    shared_memory::put_back(&plan.images).context("cannot put its shared memory back")?;

    let terminal = plan.streams.iter().any(|stream| stream.resource == criu::TERMINAL).then(new_terminal);
    criu::restore(&plan.streams, terminal.transpose()?, &plan.images)?;
    Ok(forwarder.map(Forwarder::start).transpose()?)
}

/// CRIU replaces a terminal only with another. What is written to this one goes to our stdout.
fn new_terminal() -> anyhow::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    rustix::process::ioctl_tiocsctty(&theirs)?;
    threads::spawn(move || {
        let mut ours = File::from(ours);
        // The tree must not be held up if our stdout is gone.
        let _ = std::io::copy(&mut ours, &mut std::io::stdout());
        std::io::copy(&mut ours, &mut std::io::sink())
    })?;
    Ok(theirs)
}
