//! What `/proc` says about a process.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use procfs::process::Stat;
use procfs::{ProcError, ProcResult};
use rustix::process::{Pid, Signal};

use crate::common::page::{self, Field, MappedPage};

const PF_EXITING: u32 = 4;

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub session: i32,
    pub command: String,
    /// Tells this process from a later one with the same pid.
    pub started: u64,
}

pub fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

fn stat_of(pid: i32) -> ProcResult<Stat> {
    procfs::process::Process::new(pid)?.stat()
}

fn is_live(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') && stat.flags & PF_EXITING == 0
}

fn live_stat(pid: i32) -> Option<Stat> {
    stat_of(pid).ok().filter(is_live)
}

/// The error is about us, and says nothing of the process.
fn is_our_shortage(error: &ProcError) -> bool {
    matches!(error, ProcError::Io(error, _) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)))
}

impl Process {
    /// `None` for a process that is gone, a zombie, or on its way out.
    pub fn find(pid: i32) -> Option<Self> {
        let stat = live_stat(pid)?;
        Some(Self {
            pid,
            parent: stat.ppid,
            session: stat.session,
            command: stat.comm.replace(char::is_control, "?"),
            started: stat.starttime,
        })
    }

    /// This command's process.
    pub fn own() -> Option<Self> {
        Self::find(std::process::id() as i32)
    }

    /// The process that has this pid or thread id.
    pub fn owning(thread: i32) -> Option<Self> {
        Self::find(status_numbers(thread, "Tgid:")?.pop()?)
    }

    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    /// `roots` and everything below them, by pid.
    pub fn trees(mut roots: Vec<Self>) -> Vec<Self> {
        let mut children = HashMap::<i32, Vec<Self>>::new();
        Self::all().into_iter().for_each(|process| children.entry(process.parent).or_default().push(process));
        let mut found = Vec::new();
        while let Some(process) = roots.pop() {
            roots.extend(children.remove(&process.pid).unwrap_or_default());
            found.push(process);
        }
        found.sort_by_key(|process| process.pid);
        found.dedup_by_key(|process| process.pid);
        found
    }

    /// This process, its parent, and so on.
    pub fn ancestry(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |process| Self::find(process.parent))
    }

    pub fn dir(&self) -> PathBuf {
        format!("/proc/{}", self.pid).into()
    }

    pub fn user(&self) -> Option<u32> {
        fs::metadata(self.dir()).ok().map(|dir| dir.uid())
    }

    pub fn is_alive(&self) -> bool {
        stat_of(self.pid).map_or_else(
            |error| is_our_shortage(&error),
            |stat| is_live(&stat) && stat.starttime == self.started,
        )
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid).filter(|_| self.is_alive()) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    /// Returns when their files are closed, which frees their ports and their GPU memory.
    pub fn kill_all(processes: &[Self]) -> anyhow::Result<()> {
        processes.iter().for_each(|process| process.signal(Signal::KILL));
        let deadline = Instant::now() + Duration::from_secs(60);
        while let Some(process) = processes.iter().find(|process| process.has_open_files()) {
            anyhow::ensure!(Instant::now() < deadline, "pid {} does not end", process.pid);
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// A thread that has let go of them may still be closing them, until it is gone or a zombie.
    fn has_open_files(&self) -> bool {
        let is_over =
            |stat: Stat| stat.starttime != self.started || (stat.state == 'Z' && stat.num_threads <= 1);
        stat_of(self.pid).map_or_else(|error| is_our_shortage(&error), |stat| !is_over(stat))
    }

    pub fn is_in_inner_pid_namespace(&self) -> bool {
        status_numbers(self.pid, "NStgid:").is_some_and(|pids| pids.len() > 1)
    }

    pub fn is_stopped(&self) -> bool {
        live_stat(self.pid).is_some_and(|stat| matches!(stat.state, 'T' | 't'))
    }

    pub fn is_stopped_by_signal(&self) -> bool {
        live_stat(self.pid).is_some_and(|stat| stat.state == 'T')
    }

    /// The driver needs the same right in order to reach the process from outside.
    pub fn is_off_limits(&self) -> bool {
        fs::read_link(self.dir().join("exe"))
            .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    }

    /// A variable that the process was started with. A process that retitles itself loses them.
    pub fn variable(&self, name: &str) -> Option<String> {
        let environment = fs::read(self.dir().join("environ")).ok()?;
        let value = environment
            .split(|byte| *byte == 0)
            .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        Some(String::from_utf8_lossy(value?).trim().to_owned())
    }

    /// A quick way to rule a process out without loading the driver, which NVML starts too.
    pub fn may_use_cuda(&self) -> bool {
        let has_driver =
            |maps: &str| ["/libcuda.so", "/libnvidia-ml.so"].iter().any(|file| maps.contains(file));
        fs::read(self.dir().join("maps")).map_or(true, |maps| has_driver(&String::from_utf8_lossy(&maps)))
    }

    /// As the process itself sees it.
    pub fn own_pid(&self) -> i32 {
        status_numbers(self.pid, "NStgid:").and_then(|mut pids| pids.pop()).unwrap_or(self.pid)
    }

    pub fn status_page(&self) -> Option<MappedPage> {
        let own_pid = self.own_pid();
        let link = [b"/memfd:", page::MEMFD_NAME.to_bytes()].concat();
        let descriptors = fs::read_dir(self.dir().join("fd")).ok()?.flatten().map(|entry| entry.path());
        descriptors
            .filter(|path| {
                fs::read_link(path).is_ok_and(|target| target.as_os_str().as_bytes().starts_with(&link))
            })
            .filter_map(|path| MappedPage::map(&File::options().read(true).write(true).open(path).ok()?).ok())
            .find(|page| page.get(Field::Magic) == page::MAGIC && page.get(Field::Pid) == own_pid as u64)
    }
}

fn status_numbers(pid: i32, key: &str) -> Option<Vec<i32>> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .map(|word| word.parse().ok())
        .collect()
}
