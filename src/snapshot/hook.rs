//! CRIU's action script, which is this command again. It holds CRIU at the one moment when the tree is whole and
//! stopped, until the command that runs CRIU lets it go on. If that command fails or dies, CRIU gives up.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags};

/// Set to the images' directory when CRIU runs this command.
pub const VARIABLE: &str = "_CUWAKE_CRIU_HOOK";
const SOCKET: &str = "hook.sock";

/// Through a descriptor, since the directory's path may be too long for a socket's address.
fn socket_in(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into()
}

pub fn run(dir: &Path) -> anyhow::Result<()> {
    if !matches!(std::env::var("CRTOOLS_SCRIPT_ACTION").as_deref(), Ok("post-dump" | "post-restore")) {
        return Ok(());
    }
    let told =
        UnixStream::connect(socket_in(&File::open(dir)?)).and_then(|mut line| line.read_exact(&mut [0]));
    told.context("the command has given up")
}

pub struct Hook {
    dir: File,
    listener: UnixListener,
}

/// CRIU waits for as long as this lives.
pub struct Held(UnixStream);

impl Hook {
    pub fn listen(dir: &Path) -> anyhow::Result<Self> {
        let dir = File::open(dir)?;
        Ok(Self { listener: UnixListener::bind(socket_in(&dir))?, dir })
    }

    /// `None` if `other` becomes readable first, or the deadline passes.
    pub fn wait(self, other: impl AsFd, deadline: Instant) -> anyhow::Result<Option<Held>> {
        let mut watched =
            [self.listener.as_fd(), other.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&left)))?;
        fs::remove_file(socket_in(&self.dir))?;
        let has_called = !watched[0].revents().is_empty();
        Ok(has_called.then(|| self.listener.accept()).transpose()?.map(|(line, _)| Held(line)))
    }
}

impl Held {
    pub fn go_on(mut self) -> anyhow::Result<()> {
        self.0.write_all(&[0]).context("CRIU has not waited")
    }
}
