//! Faults that tests ask for, and a log of the steps taken. Nothing here allocates.
//!
//! A file `fault-PID-PHASE` in the simulator's directory acts when that process reaches that phase.
//! `docs/testing.md` lists what it may hold.

use std::ffi::CStr;
use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::os::fd::FromRawFd;

use super::config::CONFIG;
use crate::common::cuda::{CudaError, check};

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

pub fn reach(phase: &str) -> Result<(), Fault> {
    record(phase);
    let pid = std::process::id();
    let name = format_args!("fault-{pid}-{phase}");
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
                // SAFETY: the path is a C string.
                with_path(name, |path| unsafe { libc::unlink(path.as_ptr()) });
                return check(code).map_err(Fault::Error);
            }
            // SAFETY: this takes no pointer.
            Some("die") => _ = unsafe { libc::kill(pid as i32, libc::SIGKILL) },
            _ => std::thread::sleep(std::time::Duration::from_millis(2)),
        }
    }
}
