//! The control socket's file. An image in a store can come back only through the socket, so it is made again
//! whenever something removes it.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crate::common::page::{Note, Page, Text};
use crate::common::runtime_dir::{self, user_id};
use crate::common::settings::Settings;
use crate::shim::fork::CloseInChild;
use crate::shim::log::note;

const CHECK_EVERY_MS: i32 = 1000;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub struct Socket {
    descriptor: CloseInChild,
    listener: UnixListener,
    path: PathBuf,
}

fn new_name() -> String {
    runtime_dir::socket_name(std::process::id(), RandomState::new().hash_one(0))
}

impl Socket {
    pub fn create(settings: &Settings, status: &Page) -> io::Result<Self> {
        Self::bind(runtime_dir::prepare(settings)?.join(new_name()), status)
    }

    fn bind(path: PathBuf, status: &Page) -> io::Result<Self> {
        let listener = UnixListener::bind(&path)?;
        listener.set_nonblocking(true)?;
        // Through a descriptor, since in a shared directory the name may be another user's link by now.
        let file = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(&path)?;
        if !file.metadata()?.file_type().is_socket() {
            return Err(io::Error::other(format!("something has replaced {}", path.display())));
        }
        fs::set_permissions(format!("/proc/self/fd/{}", file.as_raw_fd()), PermissionsExt::from_mode(0o600))?;
        status.set_text(Text::Socket, &path.to_string_lossy());
        Ok(Self { descriptor: CloseInChild::new(listener.as_raw_fd()), listener, path })
    }

    /// Returns only if the program closes the descriptor.
    pub fn serve(mut self, settings: &Settings, status: &Page, admit: impl Fn(UnixStream)) {
        loop {
            let mut watched =
                libc::pollfd { fd: self.listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry, as we say.
            unsafe { libc::poll(&mut watched, 1, CHECK_EVERY_MS) };
            if !self.descriptor.is_still_ours() {
                // The number now belongs to the program.
                std::mem::forget(self.listener);
                return note(status, Note::NoSocket);
            }
            match self.listener.accept() {
                Ok((stream, _)) => admit(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if self.is_removed() && !IS_EXITING.load(SeqCst) {
                        self = self.replacement(settings, status).unwrap_or(self);
                    }
                }
                // Most likely the program is out of descriptors for now.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    fn is_removed(&self) -> bool {
        match fs::symlink_metadata(&self.path) {
            // A program may have dropped root since it made the socket.
            Ok(file) => !file.file_type().is_socket() || ![0, user_id()].contains(&file.uid()),
            Err(error) => matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory),
        }
    }

    /// Under the old name if that is free. Where the directory cannot be made again, the command still finds one in
    /// `/tmp`, through the status page.
    fn replacement(&self, settings: &Settings, status: &Page) -> Option<Self> {
        let bind_in = |dir: &Path| {
            let under = |name: &std::ffi::OsStr| Self::bind(dir.join(name), status).ok();
            under(self.path.file_name()?).or_else(|| under(new_name().as_ref()))
        };
        runtime_dir::prepare(settings)
            .ok()
            .and_then(|dir| bind_in(&dir))
            .or_else(|| bind_in(Path::new("/tmp")))
    }
}

pub fn remove_at_exit(status: &Page) {
    IS_EXITING.store(true, SeqCst);
    status.text(Text::Socket).inspect(|path| _ = fs::remove_file(path));
}
