//! Commands take turns by `flock`, which the kernel releases if one is killed.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::cli::failure::refused;
use crate::cli::target::{Member, registry};
use crate::common::cuda::Uuid;
use crate::common::page::Field;
use crate::common::runtime_dir;
use crate::common::settings::Settings;

/// The GPUs that this command already has its turn on. A swap keeps them across its two transactions.
static HELD: Mutex<BTreeSet<Uuid>> = Mutex::new(BTreeSet::new());

/// Locks `/proc/PID/fd`, which only the process's own user can open and which leaves no file behind.
/// Where that cannot be done, the shim's lease is the only turn.
pub fn on_process(member: &Member, deadline: Instant) -> anyhow::Result<Option<File>> {
    match member.process.as_ref().and_then(|process| File::open(process.dir().join("fd")).ok()) {
        Some(file) if !lock(&file, deadline) => Err(taken(member)),
        file => Ok(file),
    }
}

/// The sole right to restore onto a GPU, so that two restores cannot count the same free memory.
pub struct GpuTurn {
    gpu: Uuid,
    path: PathBuf,
    _lock: File,
}

pub fn on_gpus(
    gpus: &BTreeSet<Uuid>,
    settings: &Settings,
    deadline: Instant,
) -> anyhow::Result<Vec<GpuTurn>> {
    let wanted: Vec<_> = gpus.difference(&HELD.lock().unwrap()).copied().collect();
    // With no runtime directory there is no one to take turns with.
    let Some(dir) = wanted.first().and_then(|_| runtime_dir::prepare(settings).ok()) else {
        return Ok(Vec::new());
    };
    let turns = wanted
        .iter()
        .filter_map(|gpu| GpuTurn::take(*gpu, dir.join(format!("{gpu}.lock")), deadline).transpose());
    let turns = turns.collect::<anyhow::Result<_>>()?;
    // The shim goes on with a restore whose command was killed, and so lost its turn.
    let may_land_here = |member: &Member| {
        member.page().is_some_and(|page| page.gpus().iter().any(|gpu| wanted.contains(gpu)))
    };
    for member in registry::members(settings) {
        let is_arriving =
            || member.field(Field::Restoring) != 0 && may_land_here(&member) && member.is_alive();
        while is_arriving() {
            if Instant::now() >= deadline {
                return Err(taken(member));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(turns)
}

impl GpuTurn {
    fn take(gpu: Uuid, path: PathBuf, deadline: Instant) -> anyhow::Result<Option<Self>> {
        loop {
            // Reading is enough for a lock, should another user have made the file.
            let open = File::options().append(true).create(true).open(&path).or_else(|_| File::open(&path));
            let Ok(file) = open else { return Ok(None) };
            if !lock(&file, deadline) {
                return Err(taken(gpu));
            }
            // The last holder removes the file, and a lock on a removed file excludes no one.
            if file.metadata()?.nlink() > 0 {
                HELD.lock().unwrap().insert(gpu);
                return Ok(Some(Self { gpu, path, _lock: file }));
            }
        }
    }
}

impl Drop for GpuTurn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        HELD.lock().unwrap().remove(&self.gpu);
    }
}

pub fn taken(what: impl std::fmt::Display) -> anyhow::Error {
    refused(format!("another command is still at work on {what}; wait for it, or raise --timeout"))
}

/// False only if someone else still holds the lock at the deadline.
fn lock(file: &File, deadline: Instant) -> bool {
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}
