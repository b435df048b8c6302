//! Keeps saves and sweeps apart, on any backend and across hosts.
//!
//! Each writes its lease and then lists the others', so of two that overlap at least one sees the other. A sweep
//! then gives way, and a save waits. A lease counts until it has gone unrenewed for `LIFETIME` by the store's own
//! clock, or its process is seen to be gone. Its holder stops well before that.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::Backend;
use crate::cli::target::{Process, pid_namespace};

pub const FOLDER: &str = "leases";
const LIFETIME: Duration = Duration::from_secs(30 * 60);
const RENEWAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Save,
    Sweep,
}

impl Purpose {
    fn word(self) -> &'static str {
        if self == Self::Save { "save" } else { "sweep" }
    }
}

pub struct Lease<'a> {
    backend: &'a dyn Backend,
    /// `PURPOSE.HOST.PID.STARTTIME.RANDOM`
    name: String,
    /// By the wall clock, which goes on while the host sleeps.
    renewed: Mutex<SystemTime>,
}

/// Where a pid means the same process.
fn host() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}-{}", boot.trim(), pid_namespace())
}

fn is_known_dead(name: &str) -> bool {
    let [_, there, pid, started, _] = name.split('.').collect::<Vec<_>>()[..] else { return false };
    let Some(pid) = pid.parse().ok().filter(|_| there == host() && !there.starts_with('-')) else {
        return false;
    };
    // A process that /proc hides from us still answers a signal's test.
    let exists = || {
        rustix::process::Pid::from_raw(pid)
            .is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::PERM))
    };
    Process::find(pid).map_or_else(|| !exists(), |process| process.started.to_string() != started)
}

impl<'a> Lease<'a> {
    pub(super) fn take(backend: &'a dyn Backend, purpose: Purpose) -> anyhow::Result<Self> {
        let own = Process::own().context("/proc is not mounted")?;
        let name = format!(
            "{}.{}.{}.{}.{}",
            purpose.word(),
            host(),
            own.pid,
            own.started,
            super::manifest::new_token()?
        );
        let renewed = Mutex::new(SystemTime::now());
        backend.put(&format!("{FOLDER}/{name}"), b"\n").map(|()| Self { backend, name, renewed })
    }

    fn key(&self) -> String {
        format!("{FOLDER}/{}", self.name)
    }

    /// Call this before each act that relies on the lease.
    pub fn keep_up(&self) -> anyhow::Result<()> {
        let (mut renewed, now) = (self.renewed.lock(), SystemTime::now());
        let age = now.duration_since(*renewed).unwrap_or(RENEWAL);
        ensure!(
            age < LIFETIME / 2,
            "this command was held up for too long to trust what it saw there; run it again"
        );
        if age >= RENEWAL {
            self.backend.put(&self.key(), b"\n")?;
            *renewed = now;
        }
        Ok(())
    }

    /// Also clears away the leases that no longer count.
    pub fn meets(&self, purpose: Purpose) -> anyhow::Result<bool> {
        let leases = self.backend.list(FOLDER)?;
        let now = leases
            .iter()
            .find(|lease| lease.name == self.name)
            .context("the store does not list what was just written")?
            .modified;
        let mut is_met = false;
        for lease in leases.iter().filter(|lease| {
            lease.name != self.name && lease.name.split('.').count() == 5 && !lease.name.contains('/')
        }) {
            if now.duration_since(lease.modified).is_ok_and(|age| age > LIFETIME)
                || is_known_dead(&lease.name)
            {
                self.backend.delete(&format!("{FOLDER}/{}", lease.name))?;
            } else {
                is_met |= lease.name.starts_with(purpose.word());
            }
        }
        Ok(is_met)
    }

    pub fn after_sweeps(self, patience: Duration) -> anyhow::Result<Self> {
        let since = Instant::now();
        while self.meets(Purpose::Sweep)? {
            ensure!(
                since.elapsed() < patience,
                "another command is freeing chunks there; if it was killed on another host, its lease ends within 30 minutes"
            );
            std::thread::sleep(Duration::from_millis(100));
            self.keep_up()?;
        }
        Ok(self)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let _ = self.backend.delete(&self.key());
    }
}
