//! Keeps saves and sweeps apart, on any backend and across hosts.
//!
//! Each writes its lease and then lists the others', so of two that overlap at least one sees the other. A sweep
//! then gives way, and a save waits. A lease counts until it has gone unrenewed for `LIFETIME` by the store's own
//! clock, or its process is seen to be gone. Its holder stops well before that.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::backend::Backend;
use super::liveness::Identity;

pub const FOLDER: &str = "leases";
const LIFETIME: Duration = Duration::from_secs(30 * 60);
const RENEWAL: Duration = Duration::from_secs(60);
const HELD: &[u8] = b"\n";
/// Written over a lease that cannot be deleted. A listing tells it by its length.
const ENDED: &[u8] = b"ended\n";

/// This process's leases that may have been left in a store that was down. `serve` lives on, and must not wait
/// for them.
static LEFT_BEHIND: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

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

fn holder_of(name: &str) -> Option<Identity> {
    let [_, host, pid, started, _] = name.split('.').collect::<Vec<_>>()[..] else { return None };
    let (boot_id, pid_namespace) = host.rsplit_once('-')?;
    Some(Identity {
        boot_id: boot_id.to_owned(),
        pid_namespace: pid_namespace.parse().ok()?,
        pid: pid.parse().ok()?,
        started: started.parse().ok()?,
    })
}

/// `None` for what is no lease.
fn purpose_of(name: &str) -> Option<Purpose> {
    let [word, _, _, _, _] = name.split('.').collect::<Vec<_>>()[..] else { return None };
    [Purpose::Save, Purpose::Sweep].into_iter().find(|purpose| purpose.word() == word && !name.contains('/'))
}

impl<'a> Lease<'a> {
    pub(super) fn take(backend: &'a dyn Backend, purpose: Purpose) -> anyhow::Result<Self> {
        let holder = match Identity::of(std::process::id() as i32) {
            Some(Identity { boot_id, pid_namespace, pid, started }) => {
                format!("{boot_id}-{pid_namespace}.{pid}.{started}")
            }
            // No one will take it for dead.
            None => "unknown.0.0".to_owned(),
        };
        let name = format!("{}.{holder}.{}", purpose.word(), super::manifest::new_token()?);
        let renewed = Mutex::new(SystemTime::now());
        backend
            .put(&format!("{FOLDER}/{name}"), HELD)
            .inspect_err(|_| _ = LEFT_BEHIND.lock().insert(name.clone()))?;
        Ok(Self { backend, name, renewed })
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
            self.backend.put(&self.key(), HELD)?;
            *renewed = now;
        }
        Ok(())
    }

    /// The names of the other leases, each with whether it still counts.
    fn others(&self) -> anyhow::Result<Vec<(String, bool)>> {
        let leases = self.backend.list(FOLDER)?;
        let now = leases
            .iter()
            .find(|lease| lease.name == self.name)
            .context("the store does not list what was just written")?
            .modified;
        let others = leases.into_iter().filter(|it| it.name != self.name && purpose_of(&it.name).is_some());
        let judged = others.map(|lease| {
            let has_ended = lease.bytes == ENDED.len() as u64
                || now.duration_since(lease.modified).is_ok_and(|age| age > LIFETIME)
                || LEFT_BEHIND.lock().contains(&lease.name)
                || holder_of(&lease.name).is_some_and(|holder| holder.is_known_dead());
            (lease.name, !has_ended)
        });
        Ok(judged.collect())
    }

    pub fn meets(&self, purpose: Purpose) -> anyhow::Result<bool> {
        Ok(self.others()?.iter().any(|(name, counts)| *counts && purpose_of(name) == Some(purpose)))
    }

    /// Left to sweeps, so that a save needs nothing deleted.
    pub fn clear_ended(&self) -> anyhow::Result<()> {
        let mut ended = self.others()?.into_iter().filter(|(_, counts)| !counts);
        ended.try_for_each(|(name, _)| self.backend.delete(&format!("{FOLDER}/{name}")))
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
        if self.backend.delete(&self.key()).or_else(|_| self.backend.put(&self.key(), ENDED)).is_err() {
            LEFT_BEHIND.lock().insert(self.name.clone());
        }
    }
}
