//! Lines on stderr, formatted on the stack so that the restore thread can log.

use std::fmt;
use std::io::{Cursor, Write};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::page::{Note, Page};
use crate::abi::settings::LogLevel;

static LEVEL: AtomicU8 = AtomicU8::new(LogLevel::Off as u8);

pub fn set_level(level: LogLevel) {
    LEVEL.store(level as u8, Relaxed);
}

pub fn write(level: LogLevel, message: fmt::Arguments<'_>) {
    if level as u8 > LEVEL.load(Relaxed) {
        return;
    }
    let mut line = [b'\n'; 512];
    let mut cursor = Cursor::new(&mut line[..511]);
    // A message that is too long is cut.
    let _ = write!(cursor, "cuwake[{}] {}: {message}", std::process::id(), level.word());
    let length = cursor.position() as usize + 1;
    // SAFETY: `length` is within `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length) };
}

macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        $crate::shim::sys::log::write($crate::abi::settings::LogLevel::$level, format_args!($($message)+))
    };
}
pub(crate) use log;

/// Shows a slow path in `cuwake status`, and warns the first time.
pub fn note(page: &Page, note: Note) {
    if page.note(note) {
        log!(Warn, "{}", note.explanation());
    }
}
