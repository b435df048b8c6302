//! Makes sure of enough file descriptors beforehand. The driver and NVML report a lack of them as something else.

use std::fs::File;
use std::io;

use rustix::process::{Resource, getrlimit};

use super::failure::refused;

/// For NVML's device files, `/proc`, the locks and a socket.
const WANTED: usize = 24;

pub fn ensure_spare() -> anyhow::Result<()> {
    let limit = || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    match (0..WANTED).map(|_| File::open("/")).collect::<io::Result<Vec<_>>>() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Err(refused(format!(
                "this command needs {WANTED} more open files, under a limit of {}: {error}.\n  Raise it with `ulimit -n`.",
                limit()
            )))
        }
        _ => Ok(()),
    }
}
