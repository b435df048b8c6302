//! Sees a few CUDA calls, however the program reaches them: a linked import, `dlsym` or `cuGetProcAddress`.
//!
//! The driver always resolves the name itself. Only an answer that is exactly one of the entry points in
//! `start::calls` is replaced, so every version and stream flag gets the variant that it would get without us.

pub mod channel_groups;
pub mod contexts;
pub mod entry;
pub mod hazards;
pub mod managed;
pub mod pushes;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::page::Note;
use crate::shim::sys::log::note;
use crate::shim::sys::process::Process;

static UNWATCHED: AtomicBool = AtomicBool::new(false);

fn went_unwatched() {
    UNWATCHED.store(true, Relaxed);
    report_unwatched();
}

/// Notes on the status page that some call escaped watching. Start-up calls this too, since most look-ups come before
/// there is a page.
pub fn report_unwatched() {
    if let Some(process) = Process::get().filter(|_| UNWATCHED.load(Relaxed)) {
        note(process.status, Note::UnwatchedCalls);
    }
}
