//! This command's file descriptors: that it has enough, and which of them a program inherits.

use std::fs::{self, File};
use std::io;

use rustix::process::{Resource, getrlimit};

use super::failure::refused;

/// For NVML's device files, `/proc`, the locks and a socket.
const WANTED: usize = 24;

/// The driver and NVML report a lack of them as something else.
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

/// The descriptors that this command had at one moment. Libraries may open others that an `exec` would keep, and CRIU
/// cannot dump a program that has inherited the driver's.
pub struct Inherited(Vec<i32>);

fn open_now() -> io::Result<Vec<i32>> {
    let names =
        fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    let numbers = names.iter().filter_map(|name| name.to_str()?.parse().ok());
    // SAFETY: it takes no pointer. It leaves out the directory's own descriptor, which is closed by now.
    Ok(numbers.filter(|number| unsafe { libc::fcntl(*number, libc::F_GETFD) } == 0).collect())
}

impl Inherited {
    pub fn now() -> io::Result<Self> {
        open_now().map(Self)
    }

    pub fn close_others_on_exec(&self) -> io::Result<()> {
        for descriptor in open_now()?.into_iter().filter(|descriptor| !self.0.contains(descriptor)) {
            // SAFETY: it takes no pointer, and closes nothing yet.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        Ok(())
    }
}

/// Closes all but the standard streams. The caller must not have opened any.
pub fn close_inherited() -> io::Result<()> {
    for descriptor in open_now()?.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns it.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}
