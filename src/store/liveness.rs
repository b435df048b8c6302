//! Whether a process that left something in a store has ended. Whatever cannot be found out counts as a no.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::process::{MMapPath, Process};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use crate::abi::page::MEMFD_NAME;

/// One process, among those of every host that shares a store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub boot_id: String,
    pub pid_namespace: u64,
    pub pid: i32,
    /// In clock ticks since the boot.
    pub started: u64,
}

/// A process whose image a manifest holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    #[serde(flatten)]
    pub process: Identity,
    /// As it was when the process was stored.
    pub host_has_criu: bool,
    /// Only in a store on that host's own disk. Cloned hosts may have the same id, but they share no such disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine_id: Option<String>,
}

/// The boot and the pid namespace, in which a pid means the same process.
fn here() -> Option<(String, u64)> {
    let boot_id = procfs::sys::kernel::random::boot_id().ok()?.trim().to_owned();
    let status = Process::myself().ok()?.status().ok()?;
    // A /proc that was mounted for an outer namespace has other numbers.
    let is_ours = status.pid as u32 == std::process::id() && status.nspid.is_none_or(|pids| pids.len() == 1);
    Some((boot_id, namespace("self", "pid").ok()?)).filter(|(boot_id, _)| is_ours && !boot_id.is_empty())
}

fn machine_id() -> Option<String> {
    Some(fs::read_to_string("/etc/machine-id").ok()?.trim().to_owned()).filter(|id| id.len() == 32)
}

fn namespace(process: &str, kind: &str) -> std::io::Result<u64> {
    fs::metadata(format!("/proc/{process}/ns/{kind}")).map(|about| about.ino())
}

/// By a signal's test, which needs no descriptor and finds a process that /proc hides.
pub fn is_pid_free(pid: i32) -> bool {
    pid > 0 && Pid::from_raw(pid).is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        let (boot_id, pid_namespace) = here()?;
        Some(Self { boot_id, pid_namespace, pid, started: Process::new(pid).ok()?.stat().ok()?.starttime })
    }

    /// For a process that read its own start time.
    pub fn is_known_dead(&self) -> bool {
        // Each time namespace shows other start times.
        self.has_ended(|holder| match namespace("self", "time") {
            Ok(ours) => namespace(&holder.pid.to_string(), "time").is_ok_and(|theirs| theirs == ours),
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        })
    }

    /// `is_another` has the last word on a process that has this pid and a different start time.
    fn has_ended(&self, is_another: impl FnOnce(&Process) -> bool) -> bool {
        if here() != Some((self.boot_id.clone(), self.pid_namespace)) {
            return false;
        }
        let by_proc = || {
            let holder = Process::new(self.pid).ok()?;
            let stat = holder.stat().ok()?;
            // A main thread that has exited before the others is a zombie too.
            let is_zombie = stat.state == 'Z' && stat.num_threads <= 1;
            Some(is_zombie || (stat.starttime != self.started && is_another(&holder)))
        };
        is_pid_free(self.pid) || by_proc() == Some(true)
    }
}

impl Owner {
    pub fn of(pid: i32, is_store_local: bool) -> Option<Self> {
        let machine_id = machine_id().filter(|_| is_store_local);
        Some(Self { process: Identity::of(pid)?, host_has_criu: may_have_criu(), machine_id })
    }

    /// Whether the host has been restarted since, if it is the one with these ids.
    fn is_of_earlier_boot(&self, machine_id: &str, boot_id: &str) -> bool {
        self.machine_id.as_deref() == Some(machine_id) && self.process.boot_id != boot_id
    }

    pub fn has_ended(&self) -> bool {
        if machine_id()
            .zip(here())
            .is_some_and(|(machine, (boot, _))| self.is_of_earlier_boot(&machine, &boot))
        {
            return true;
        }
        // A process that CRIU has restored has its old pid, a new start time, and still the shim's page.
        let page = format!("/memfd:{}", MEMFD_NAME.to_string_lossy());
        let is_page = |path: &MMapPath| matches!(path, MMapPath::Path(path) if path.to_string_lossy().starts_with(&page));
        self.process.has_ended(|holder| {
            holder.maps().is_ok_and(|maps| maps.len() > 0 && !maps.iter().any(|map| is_page(&map.pathname)))
        })
    }

    /// CRIU ends a process that it has dumped and leaves no sign of that, and the dump still needs the image.
    pub fn is_gone_for_good(&self) -> bool {
        !self.host_has_criu && self.has_ended() && !may_have_criu()
    }
}

fn may_have_criu() -> bool {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    // Root may dump the process of a user whose PATH lacks these.
    let for_root = ["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from);
    let may_have = |dir: &Path| match rustix::fs::stat(dir.join("criu")) {
        Ok(_) => true,
        Err(error) => !matches!(error, Errno::NOENT | Errno::NOTDIR | Errno::ACCESS),
    };
    std::env::split_paths(&search_path).chain(for_root).any(|dir| may_have(&dir))
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::{WaitId, WaitIdOptions, waitid};

    use super::*;

    #[test]
    fn only_an_end_that_was_seen_on_this_boot_and_in_this_namespace_counts() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let it = Identity::of(child.id() as i32).unwrap();
        assert!(!it.is_known_dead());
        assert!(Identity { started: it.started + 1, ..it.clone() }.is_known_dead());

        drop(child.stdin.take());
        waitid(WaitId::Pid(Pid::from_child(&child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert!(it.is_known_dead());
        child.wait().unwrap();
        assert!(it.is_known_dead());
        for unknown in [
            Identity { boot_id: "another".to_owned(), ..it.clone() },
            Identity { pid_namespace: 0, ..it.clone() },
            Identity { pid: 0, ..it.clone() },
            Identity { pid: -it.pid, ..it.clone() },
        ] {
            assert!(!unknown.is_known_dead(), "{unknown:?}");
        }
    }

    #[test]
    fn a_restart_counts_only_on_the_host_whose_own_disk_has_the_store() {
        let elsewhere = Owner::of(std::process::id() as i32, false).unwrap();
        let local = Owner { machine_id: Some("this".to_owned()), ..elsewhere.clone() };
        assert!(local.is_of_earlier_boot("this", "a later boot"));
        assert!(!local.is_of_earlier_boot("this", &local.process.boot_id));
        assert!(!local.is_of_earlier_boot("another", "a later boot"));
        assert!(elsewhere.machine_id.is_none() && !elsewhere.is_of_earlier_boot("this", "a later boot"));
    }

    #[test]
    fn a_process_with_the_pid_and_a_status_page_may_be_the_owner_restored() {
        let mut owner = Owner::of(std::process::id() as i32, false).unwrap();
        owner.process.started += 1;
        let page =
            fs::File::from(rustix::fs::memfd_create(MEMFD_NAME, rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        page.set_len(4096).unwrap();
        // SAFETY: nothing else has this file, and the mapping is never read.
        let _mapped = unsafe { memmap2::Mmap::map(&page) }.unwrap();
        assert!(!owner.has_ended());
    }
}
