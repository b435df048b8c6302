//! A lock on each GPU for the time of a restore, so that two restores cannot count the same free memory.
//!
//! It is a lock on the GPU's device file, which users share, and one on `UUID.lock` in the runtime directory,
//! which containers can share. A restore goes on if its command is killed or gives up, so that file also names
//! the processes that are arriving, and whoever comes next waits for them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::process_lock::{cannot_take, lock, taken};
use crate::abi::cuda::Uuid;
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::gpu::driver;
use crate::os::process::{Process, pid_namespace};
use crate::os::runtime_dir;
use crate::target::{Member, registry};

const MOST_BYTES: usize = 64 << 10;

struct GpuLock {
    gpu: Uuid,
    lock_file: Option<(PathBuf, File)>,
    _device: Option<File>,
}

/// A clone shares them, as the two transactions of a swap do.
#[derive(Clone, Default)]
pub struct GpuLocks(Vec<Arc<GpuLock>>);

impl GpuLocks {
    /// Returns when nothing else is being restored onto these GPUs, which come with their device files and in the
    /// order of their UUIDs. It reuses the locks that `self` has.
    pub fn with(
        &self,
        gpus: &[(Uuid, Option<String>)],
        settings: &Settings,
        deadline: Instant,
    ) -> anyhow::Result<Self> {
        let mut locks = Self::default();
        for (gpu, device_file) in gpus {
            let held = self.0.iter().find(|lock| lock.gpu == *gpu).cloned();
            let lock = held.map_or_else(
                || GpuLock::take(*gpu, device_file.as_deref(), settings, deadline).map(Arc::new),
                Ok,
            )?;
            lock.lock_file.iter().try_for_each(|(_, file)| wait_for_those_named(file, deadline))?;
            locks.0.push(lock);
        }
        locks.clear_announcement();
        wait_for_other_containers(&gpus.iter().map(|(gpu, _)| *gpu).collect(), settings, deadline)?;
        Ok(locks)
    }

    pub fn announce(&self, members: &[&Member]) {
        let processes = members.iter().filter_map(|member| member.process.as_ref());
        let names: String = processes.filter_map(|process| Some(name_of(process).ok()? + "\n")).collect();
        self.lock_files().for_each(|mut file| _ = file.write_all(names.as_bytes()));
    }

    pub fn clear_announcement(&self) {
        self.lock_files().for_each(|file| _ = file.set_len(0));
    }

    fn lock_files(&self) -> impl Iterator<Item = &File> {
        self.0.iter().filter_map(|lock| Some(&lock.lock_file.as_ref()?.1))
    }
}

impl GpuLock {
    /// Either lock will do, since a container may lack the device file or a directory that it can write to.
    fn take(
        gpu: Uuid,
        device_file: Option<&str>,
        settings: &Settings,
        deadline: Instant,
    ) -> anyhow::Result<Self> {
        let _device = match device_file.map(File::open) {
            Some(Ok(file)) => lock(file, gpu, deadline)?,
            Some(Err(error))
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) =>
            {
                return Err(cannot_take(gpu, error));
            }
            _ => None,
        };
        loop {
            let path = runtime_dir::prepare(settings).map(|dir| dir.join(format!("{gpu}.lock")));
            let (path, file) = match path.and_then(|path| open_lock_file(&path).map(|file| (path, file))) {
                Ok(opened) => opened,
                Err(_) if _device.is_some() => return Ok(Self { gpu, lock_file: None, _device }),
                Err(error) => return Err(cannot_take(gpu, error)),
            };
            let file = lock(file, gpu, deadline)?;
            // The last holder removes the file, and a lock on a removed file excludes no one.
            if file.as_ref().map_or(Ok(1), |file| file.metadata().map(|file| file.nlink()))? > 0 {
                return Ok(Self { gpu, lock_file: file.map(|file| (path, file)), _device });
            }
        }
    }
}

/// In a shared directory the name may be another user's link or FIFO, which is removed if that is allowed.
fn open_lock_file(path: &Path) -> io::Result<File> {
    let open = || {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = match options.clone().append(true).create(true).open(path) {
            // Reading is enough for a lock, should another user have made the file.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => options.open(path),
            file => file,
        };
        match file {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ELOOP | libc::ENXIO | libc::EISDIR)) => {
                Ok(None)
            }
            Err(error) => Err(io::Error::new(error.kind(), format!("{}: {error}", path.display()))),
            Ok(file) => file.metadata().map(|about| (about.is_file() && about.nlink() <= 1).then_some(file)),
        }
    };
    if let Some(file) = open()? {
        return Ok(file);
    }
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
    open()?.ok_or_else(|| io::Error::other(format!("{} is no plain file; remove it", path.display())))
}

impl Drop for GpuLock {
    fn drop(&mut self) {
        // A cleaner may have removed ours, and the name then belongs to another command's.
        let is_idle = |file: &File| file.metadata().is_ok_and(|file| file.len() == 0 && file.nlink() > 0);
        if let Some((path, _)) = self.lock_file.as_ref().filter(|(_, file)| is_idle(file)) {
            let _ = fs::remove_file(path);
        }
    }
}

fn name_of(process: &Process) -> io::Result<String> {
    Ok(format!("{} {} {}", process.pid, process.started, pid_namespace()?))
}

fn wait_for_those_named(lock_file: &File, deadline: Instant) -> anyhow::Result<()> {
    let mut text = vec![0; MOST_BYTES];
    let length = lock_file.read_at(&mut text, 0)?;
    for name in String::from_utf8_lossy(&text[..length]).lines() {
        let Some(pid) = name.split(' ').next().and_then(|pid| pid.parse().ok()) else { continue };
        let limit = deadline.saturating_duration_since(Instant::now());
        if let Some(process) = Process::find(pid)?
            && name_of(&process)? == name
            && driver::state_within(driver::api()?, pid, limit).is_none()
        {
            return Err(taken(format_args!("pid {pid}")));
        }
    }
    Ok(())
}

/// Waits for restores in other containers. We cannot see their pids, so we poll their status pages.
fn wait_for_other_containers(
    gpus: &BTreeSet<Uuid>,
    settings: &Settings,
    deadline: Instant,
) -> anyhow::Result<()> {
    let uses_them =
        |member: &Member| member.page().is_some_and(|page| page.gpus().iter().any(|gpu| gpus.contains(gpu)));
    let members = if gpus.is_empty() { Vec::new() } else { registry::members(settings)? };
    for member in members.into_iter().filter(uses_them) {
        while member.field(Field::Restoring) != 0 && member.is_alive() {
            if Instant::now() >= deadline {
                return Err(taken(member));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_transactions_in_one_command_exclude_each_other_unless_they_share_a_lock() {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings { runtime_dir: Some(dir.path().into()), ..Settings::default() };
        let take = |held: &GpuLocks| held.with(&[(Uuid([1; 16]), None)], &settings, Instant::now());
        let first = take(&GpuLocks::default()).unwrap();
        assert!(take(&GpuLocks::default()).is_err() && take(&first).is_ok());
        drop(first);
        assert!(take(&GpuLocks::default()).is_ok());
    }
}
