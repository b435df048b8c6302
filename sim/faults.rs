//! Faults that tests ask for, and a log of the steps taken. Nothing here allocates.
//!
//! A file `fault-PID-PHASE` in the simulator's directory acts when that process reaches that phase.
//! `docs/testing.md` lists what it may hold.

use std::ffi::CStr;
use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read, Seek, Write};
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use super::config::CONFIG;
use crate::abi::cuda::{CudaError, check};

pub enum Fault {
    Error(CudaError),
    Lose(CudaError),
}

fn with_path<T>(name: fmt::Arguments, work: impl FnOnce(&CStr) -> T) -> Option<T> {
    let mut path = [0; 512];
    write!(Cursor::new(&mut path[..511]), "{}/{name}", CONFIG.dir.display()).ok()?;
    Some(work(CStr::from_bytes_until_nul(&path).ok()?))
}

fn open(name: fmt::Arguments, flags: i32) -> Option<File> {
    // SAFETY: the path is a C string, and the descriptor is new and ours.
    unsafe {
        let descriptor = with_path(name, |path| libc::open(path.as_ptr(), flags | libc::O_CLOEXEC, 0o666))?;
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))
    }
}

/// Appends `PID PHASE` to the file `events`, if a test has made one.
pub fn record(phase: &str) {
    let mut line = Cursor::new([0; 64]);
    let _ = writeln!(line, "{} {phase}", std::process::id());
    if let Some(mut events) = open(format_args!("events"), libc::O_WRONLY | libc::O_APPEND) {
        let _ = events.write_all(&line.get_ref()[..line.position() as usize]);
    }
}

/// For one of the calls that the direct engine makes. There are many, so only one that is held is recorded.
pub fn call(phase: &str) -> Result<(), CudaError> {
    act(&std::process::id(), phase, false).map_err(|(Fault::Error(error) | Fault::Lose(error))| error)
}

/// For an NVML call. Its caller is a command, whose pid a test cannot know beforehand.
pub fn nvml() -> Result<(), CudaError> {
    act(&"any", "nvml", false).map_err(|(Fault::Error(error) | Fault::Lose(error))| error)
}

/// For one of the restore thread's steps.
pub fn reach(phase: &str) -> Result<(), Fault> {
    record(phase);
    act(&std::process::id(), phase, true)
}

fn act(owner: &dyn fmt::Display, phase: &str, mut is_recorded: bool) -> Result<(), Fault> {
    let pid = std::process::id();
    let name = format_args!("fault-{owner}-{phase}");
    loop {
        let mut text = [0; 64];
        let Some(length) = open(name, libc::O_RDONLY).and_then(|mut file| file.read(&mut text).ok()) else {
            return Ok(());
        };
        let mut words = str::from_utf8(&text[..length]).unwrap_or_default().split_whitespace();
        let (action, code) = (words.next(), words.next().and_then(|code| code.parse().ok()).unwrap_or(999));
        match action {
            Some("error") => return check(code).map_err(Fault::Error),
            Some("lose") => return check(code).map_err(Fault::Lose),
            Some("once") => {
                if !is_due(name, words.next().and_then(|count| count.parse().ok()).unwrap_or(0)) {
                    return Ok(());
                }
                // SAFETY: the path is a C string.
                with_path(name, |path| unsafe { libc::unlink(path.as_ptr()) });
                return check(code).map_err(Fault::Error);
            }
            // SAFETY: this takes no pointer.
            Some("die") => _ = unsafe { libc::kill(pid as i32, libc::SIGKILL) },
            _ => {
                if !std::mem::replace(&mut is_recorded, true) {
                    record(phase);
                }
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        }
    }
}

/// True for one caller, after `skipped` others. Each caller takes a number by adding a space to the file.
fn is_due(name: fmt::Arguments, skipped: u64) -> bool {
    let Some(mut file) = open(name, libc::O_RDWR | libc::O_APPEND) else { return false };
    let (mut text, end) = ([0; 64], file.write_all(b" ").and_then(|()| file.stream_position()));
    let length = file.read_at(&mut text, 0).map_or(0, |length| text[..length].trim_ascii_end().len());
    end.is_ok_and(|end| end == length as u64 + 1 + skipped)
}
