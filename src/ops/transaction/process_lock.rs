//! Keeps two commands off one process. It uses `flock`, which the kernel releases if a command is killed.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use crate::os::failure::refused;
use crate::target::Member;

/// Locks `/proc/PID/fd`, which only the process's own user can open and which leaves no file behind.
/// For a process in another pid namespace there is no such lock, and the shim's lease does the job alone.
pub fn on_process(member: &Member, deadline: Instant) -> anyhow::Result<Option<File>> {
    let Some(process) = &member.process else { return Ok(None) };
    match File::open(process.dir().join("fd")) {
        Ok(file) => lock(file, member, deadline),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(None),
        Err(error) => Err(cannot_take(member, error)),
    }
}

pub fn taken(what: impl Display) -> anyhow::Error {
    refused(format!("another command is still at work on {what}; wait for it, or raise --timeout"))
}

pub fn cannot_take(what: impl Display, error: io::Error) -> anyhow::Error {
    refused(format!("cannot keep other commands away from {what}: {error}"))
}

/// `None` on a file system that has no locks.
pub fn lock(file: File, what: impl Display, deadline: Instant) -> anyhow::Result<Option<File>> {
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Err(taken(what)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(cannot_take(what, error)),
        }
    }
}
