//! What `/proc` says about a process. Something is absent only if `/proc` says so, or hides it from this user. Any
//! other failure is an error, since it tells nothing about the process.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use procfs::FromRead;
use procfs::process::{MemoryMaps, Stat};
use rustix::process::{Pid, Signal};

use crate::abi::page::{self, Field, MappedPage};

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

pub fn pid_namespace() -> io::Result<u64> {
    let path = Path::new("/proc/self/ns/pid");
    Ok(fs::metadata(path).map_err(|error| about(path, error))?.ino())
}

fn about(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

/// `None` if what `path` names has gone, or is not this user's to see.
fn if_there<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<Option<T>> {
    match open(path) {
        Ok(found) => Ok(Some(found)),
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::ENOENT | libc::ESRCH | libc::EACCES | libc::EPERM)
            ) =>
        {
            Ok(None)
        }
        Err(error) => Err(about(path, error)),
    }
}

fn read(pid: i32, file: &str) -> io::Result<Option<Vec<u8>>> {
    if_there(Path::new(&format!("/proc/{pid}/{file}")), |path| fs::read(path))
}

fn entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(if_there(dir, |dir| fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect())?.unwrap_or_default())
}

fn stat_of(pid: i32) -> io::Result<Option<Stat>> {
    read(pid, "stat")?.map(|bytes| Stat::from_read(&bytes[..]).map_err(io::Error::other)).transpose()
}

fn is_live(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') && stat.flags & PF_EXITING == 0
}

/// Empty if the process or the line is missing.
fn status_numbers(pid: i32, key: &str) -> io::Result<Vec<i64>> {
    let status = read(pid, "status")?.unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    Ok(line.split_whitespace().filter_map(|word| word.parse().ok()).collect())
}

impl Process {
    /// `None` for a process that is gone, a zombie, or on its way out.
    pub fn find(pid: i32) -> io::Result<Option<Self>> {
        Ok(stat_of(pid)?.filter(is_live).map(|stat| Self {
            pid,
            parent: stat.ppid,
            session: stat.session,
            command: stat.comm.replace(char::is_control, "?"),
            started: stat.starttime,
        }))
    }

    /// This command's process.
    pub fn own() -> io::Result<Self> {
        Self::find(std::process::id() as i32)?.ok_or_else(|| io::Error::other("/proc is not mounted"))
    }

    /// The process that has this pid or thread id.
    pub fn owning(thread: i32) -> io::Result<Option<Self>> {
        status_numbers(thread, "Tgid:")?.pop().map_or(Ok(None), |pid| Self::find(pid as i32))
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let dirs = entries(Path::new("/proc"))?;
        let pids = dirs.iter().filter_map(|dir| dir.file_name()?.to_str()?.parse().ok());
        pids.filter_map(|pid| Self::find(pid).transpose()).collect()
    }

    /// `roots` and everything below them, by pid.
    pub fn trees(mut roots: Vec<Self>) -> io::Result<Vec<Self>> {
        let mut children = HashMap::<i32, Vec<Self>>::new();
        Self::all()?
            .into_iter()
            .for_each(|process| children.entry(process.parent).or_default().push(process));
        let mut found = Vec::new();
        while let Some(process) = roots.pop() {
            roots.extend(children.remove(&process.pid).unwrap_or_default());
            found.push(process);
        }
        found.sort_by_key(|process| process.pid);
        found.dedup_by_key(|process| process.pid);
        Ok(found)
    }

    /// Its parent, that one's, and so on.
    pub fn ancestors(&self) -> io::Result<Vec<Self>> {
        let mut ancestors = Vec::new();
        while let Some(parent) = Self::find(ancestors.last().unwrap_or(self).parent)? {
            ancestors.push(parent);
        }
        Ok(ancestors)
    }

    pub fn dir(&self) -> PathBuf {
        format!("/proc/{}", self.pid).into()
    }

    /// The real user, since anyone can start a set-user-ID program with an environment of their choice.
    pub fn user(&self) -> io::Result<Option<u32>> {
        Ok(status_numbers(self.pid, "Uid:")?.first().map(|user| *user as u32))
    }

    /// False only if it is known to have gone.
    pub fn is_alive(&self) -> bool {
        stat_of(self.pid)
            .map_or(true, |stat| stat.is_some_and(|stat| is_live(&stat) && stat.starttime == self.started))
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
        stat_of(self.pid).map_or(true, |stat| !stat.is_none_or(is_over))
    }

    /// True unless it is known not to be.
    pub fn may_be_in_inner_pid_namespace(&self) -> bool {
        status_numbers(self.pid, "NStgid:").map_or(true, |pids| pids.len() > 1)
    }

    /// A wrong "no" costs only time, since every step has a deadline.
    pub fn is_stopped(&self) -> bool {
        matches!(stat_of(self.pid), Ok(Some(Stat { state: 'T' | 't', .. })))
    }

    pub fn is_stopped_by_signal(&self) -> bool {
        matches!(stat_of(self.pid), Ok(Some(Stat { state: 'T', .. })))
    }

    /// The driver needs the same right in order to reach the process from outside.
    pub fn is_off_limits(&self) -> bool {
        fs::read_link(self.dir().join("exe")).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    }

    /// The variables that the process was started with. A process that retitles itself loses them.
    pub fn environment(&self) -> io::Result<Environment> {
        Ok(Environment(read(self.pid, "environ")?.unwrap_or_default()))
    }

    /// A quick way to rule a process out without loading the driver, which NVML starts too.
    pub fn may_use_cuda(&self) -> bool {
        let has_driver =
            |maps: &str| ["/libcuda.so", "/libnvidia-ml.so"].iter().any(|file| maps.contains(file));
        fs::read(self.dir().join("maps")).map_or(true, |maps| has_driver(&String::from_utf8_lossy(&maps)))
    }

    /// True if a thread is named as the driver names its restore thread, such as `cuda0000240000a`.
    pub fn has_restore_thread(&self) -> io::Result<bool> {
        for task in entries(&self.dir().join("task"))? {
            let name = if_there(&task.join("comm"), |path| fs::read(path))?.unwrap_or_default();
            let digits = name.trim_ascii().strip_prefix(b"cuda").unwrap_or_default();
            if digits.len() == 11 && digits.iter().all(u8::is_ascii_hexdigit) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How many more files it may open.
    pub fn spare_descriptors(&self) -> io::Result<u64> {
        let Some(limits) = read(self.pid, "limits")? else { return Ok(u64::MAX) };
        let limits = procfs::process::Limits::from_read(&limits[..]).map_err(io::Error::other)?;
        let procfs::process::LimitValue::Value(limit) = limits.max_open_files.soft_limit else {
            return Ok(u64::MAX);
        };
        Ok(limit.saturating_sub(entries(&self.dir().join("fd"))?.len() as u64))
    }

    /// `file` is `maps` or `smaps`.
    pub fn mappings(&self, file: &str) -> io::Result<MemoryMaps> {
        let path = self.dir().join(file);
        let text = fs::read(&path).map_err(|error| about(&path, error))?;
        MemoryMaps::from_read(String::from_utf8_lossy(&text).as_bytes()).map_err(io::Error::other)
    }

    /// As the process itself sees it.
    pub fn own_pid(&self) -> io::Result<i32> {
        Ok(status_numbers(self.pid, "NStgid:")?.pop().map_or(self.pid, |pid| pid as i32))
    }

    pub fn status_page(&self) -> io::Result<Option<MappedPage>> {
        let name = [b"/memfd:", page::MEMFD_NAME.to_bytes()].concat();
        for path in entries(&self.dir().join("fd"))? {
            let link = if_there(&path, |path| fs::read_link(path))?;
            if link.is_some_and(|link| link.as_os_str().as_bytes().starts_with(&name))
                && let Some(page) = if_there(&path, map_page)?.flatten()
                && page.get(Field::Magic) == page::MAGIC
                && page.get(Field::Pid) == self.own_pid()? as u64
            {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }
}

/// The process may have put anything behind that descriptor, so it is looked at before it is opened.
fn map_page(path: &Path) -> io::Result<Option<MappedPage>> {
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !found.metadata()?.is_file() {
        return Ok(None);
    }
    let same = format!("/proc/self/fd/{}", found.as_raw_fd());
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(same);
    match file.and_then(|file| MappedPage::map(&file)) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::InvalidData
                    | ErrorKind::WouldBlock
                    | ErrorKind::ReadOnlyFilesystem
                    | ErrorKind::ExecutableFileBusy
            ) =>
        {
            Ok(None)
        }
        page => page.map(Some),
    }
}

pub struct Environment(Vec<u8>);

impl Environment {
    pub fn get(&self, name: &str) -> Option<String> {
        let mut entries = self.0.split(|byte| *byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).trim().to_owned())
    }
}
