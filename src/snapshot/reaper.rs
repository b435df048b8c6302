//! Pid 1 of a started snapshot. In its namespaces the old pids are free, and `/dev/shm` and the runtime directory
//! are the tree's own, so it takes nothing from another process.

use std::fs::{self, DirBuilder, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{WaitOptions, WaitStatus};
use rustix::pty::{self, OpenptFlags};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::{criu, shared_memory};
use crate::abi::settings::COMMAND_PID;
use crate::os::{program, runtime_dir};
use crate::store::manifest::Stream;
use crate::target::registry::STARTED;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub images: PathBuf,
    pub root_pid: i32,
    pub highest_pid: i32,
    pub streams: Vec<Stream>,
    /// Where the shims have their sockets, and the directory of ours that stands there.
    pub runtime_dirs: Vec<(PathBuf, PathBuf)>,
}

/// The command's hold on a reaper. Until `keep`, the tree ends with the command.
pub struct Reaper {
    child: Option<Child>,
    line: UnixStream,
}

impl Reaper {
    /// Returns once CRIU has restored the tree.
    pub fn start(plan: &Plan, timeout: Duration) -> anyhow::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        line.set_read_timeout(Some(timeout))?;
        rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut command = Command::new(program::own_program()?);
        command
            .args(["snapshot-reaper", &theirs.as_raw_fd().to_string()])
            .env_remove("LD_PRELOAD")
            .env_remove(COMMAND_PID);
        // On a thread of its own, since one that has done this can start no more threads.
        let spawn = || unshare(UnshareFlags::NEWPID).and_then(|()| Ok(command.spawn()?));
        let child = std::thread::scope(|scope| scope.spawn(spawn).join().expect("spawning does not panic"))?;
        drop(theirs);
        let mut reaper = Self { child: Some(child), line };
        writeln!(reaper.line, "{}", serde_json::to_string(plan)?)?;
        let mut answer = String::new();
        match BufReader::new(&reaper.line).read_line(&mut answer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("CRIU has not restored it within {timeout:?}, and is ended; raise --timeout")
            }
            read => read?,
        };
        let answer: Result<(), String> = serde_json::from_str(&answer).context("the restore was killed")?;
        answer.map(|()| reaper).map_err(|why| anyhow!(why))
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

fn unshare(flags: UnshareFlags) -> anyhow::Result<()> {
    // SAFETY: descriptors are not unshared, which is what could be unsound.
    unsafe { rustix::thread::unshare_unsafe(flags) }
        .context("cannot make a namespace; this needs CAP_SYS_ADMIN")
}

/// Returns the root's exit code.
pub fn serve(descriptor: i32) -> anyhow::Result<u8> {
    ensure!(std::process::id() == 1 && descriptor > 2, "only `cuwake snapshot start` runs this");
    // SAFETY: `Reaper::start` left this descriptor open for us alone.
    let mut line = unsafe { UnixStream::from_raw_fd(descriptor) };
    rustix::io::fcntl_setfd(&line, FdFlags::CLOEXEC)?;
    let mut plan = String::new();
    BufReader::new(&line).read_line(&mut plan)?;
    let plan: Plan = serde_json::from_str(&plan)?;
    let restored = restore(&plan).map_err(|error| format!("{error:#}"));
    writeln!(line, "{}", serde_json::to_string(&restored)?)?;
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

fn restore(plan: &Plan) -> anyhow::Result<()> {
    // CRIU gives the tree its own session, which must be one that has a number in here.
    rustix::process::setsid()?;
    unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let harmless = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount("proc", "/proc", "proc", harmless, None).context("cannot mount /proc")?;
    // CRIU and its helpers must take none of the tree's pids.
    let last_pid = fs::write("/proc/sys/kernel/ns_last_pid", plan.highest_pid.to_string());
    last_pid
        .with_context(|| format!("cannot have pid {}; raise the sysctl kernel.pid_max", plan.highest_pid))?;

    for (theirs, ours) in &plan.runtime_dirs {
        make_runtime_dir(theirs)?;
        cover(theirs, |dir| mount::mount_bind(ours, dir))?;
    }
    cover(Path::new(shared_memory::DIR), |dir| mount::mount("shm", dir, "tmpfs", harmless, None))?;
    shared_memory::put_back(&plan.images).context("cannot put its shared memory back")?;

    let terminal = plan.streams.iter().any(|stream| stream.resource == criu::TERMINAL).then(new_terminal);
    criu::restore(&plan.streams, terminal.transpose()?, &plan.images)
}

/// It outlasts us, so a user's default one must be that user's.
fn make_runtime_dir(dir: &Path) -> anyhow::Result<()> {
    if dir.try_exists()? {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let user = dir.to_string_lossy().rsplit('-').next().and_then(|user| user.parse().ok());
    Ok(std::os::unix::fs::chown(dir, user.filter(|user| runtime_dir::default_for(*user) == dir), None)?)
}

/// Mounts over `dir`, but leaves its subdirectories in view: the shim, a model or CRIU's images may be in one.
fn cover(dir: &Path, mount: impl FnOnce(&Path) -> rustix::io::Result<()>) -> anyhow::Result<()> {
    let mut kept = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(STARTED) {
            continue;
        }
        // Another user's link or pipe is not opened.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::open(entry.path(), flags, Mode::empty()) {
            // The last is for another user's FUSE mount.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => {}
            old => kept.push((
                old.with_context(|| format!("cannot open {}", entry.path().display()))?,
                entry.path(),
            )),
        }
    }
    mount(dir).with_context(|| format!("cannot mount over {}", dir.display()))?;
    for (old, path) in kept {
        fs::create_dir(&path)?;
        // Its owner may have removed it meanwhile.
        let _ = mount::mount_bind_recursive(format!("/proc/self/fd/{}", old.as_raw_fd()), &path);
    }
    Ok(())
}

/// CRIU replaces a terminal only with another. What is written to this one goes to our stdout.
fn new_terminal() -> anyhow::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    rustix::process::ioctl_tiocsctty(&theirs)?;
    std::thread::spawn(move || {
        let mut ours = File::from(ours);
        // The tree must not be held up if our stdout is gone.
        let _ = std::io::copy(&mut ours, &mut std::io::stdout());
        std::io::copy(&mut ours, &mut std::io::sink())
    });
    Ok(theirs)
}
