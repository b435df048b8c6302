//! Commands take turns by `flock`, which the kernel releases if one is killed.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

use crate::cli::failure::refused;
use crate::cli::target::Member;

/// Locks `/proc/PID/fd`, which only the process's own user can open and which leaves no file behind.
/// Where that cannot be done, the shim's lease is the only turn.
pub fn on_process(member: &Member, deadline: Instant) -> anyhow::Result<Option<File>> {
    match member.process.as_ref().and_then(|process| File::open(process.dir().join("fd")).ok()) {
        Some(file) if !lock(&file, deadline) => Err(taken(member)),
        file => Ok(file),
    }
}

pub fn taken(what: impl std::fmt::Display) -> anyhow::Error {
    refused(format!("another command is still at work on {what}; wait for it, or raise --timeout"))
}

/// False only if someone else still holds the lock at the deadline.
pub fn lock(file: &File, deadline: Instant) -> bool {
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}
