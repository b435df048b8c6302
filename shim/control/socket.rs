//! The control socket's file. An image in a store can come back only through the socket, so it is made again
//! whenever something removes it.

use std::ffi::{CString, c_char};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::abi::page::{Note, Page, Text};
use crate::abi::settings::Settings;
use crate::os::runtime_dir;
use crate::shim::sys::fork::CloseInChild;
use crate::shim::sys::log::note;

const CHECK_EVERY_MS: i32 = 1000;

/// Null once the process is exiting.
static PATH: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());

pub struct Socket {
    descriptor: CloseInChild,
    listener: UnixListener,
    path: PathBuf,
    owner: u32,
}

fn new_name() -> String {
    runtime_dir::socket_name(std::process::id(), RandomState::new().hash_one(0))
}

impl Socket {
    pub fn create(settings: &Settings, status: &Page) -> io::Result<Self> {
        Self::bind(runtime_dir::prepare(settings)?.join(new_name()), status)
    }

    fn bind(path: PathBuf, status: &Page) -> io::Result<Self> {
        let c_path = CString::new(path.as_os_str().as_bytes())?;
        let listener = UnixListener::bind(&path)?;
        let owner = listener
            .set_nonblocking(true)
            .and_then(|()| make_private(&path))
            .inspect_err(|_| _ = fs::remove_file(&path))?;
        status.set_text(Text::Socket, &path.to_string_lossy());
        // The old path is leaked, since an exiting thread may be reading it.
        PATH.store(c_path.into_raw(), SeqCst);
        Ok(Self { descriptor: CloseInChild::new(listener.as_raw_fd()), listener, path, owner })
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
                    if self.is_removed() && !PATH.load(SeqCst).is_null() {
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
            Ok(file) => !file.file_type().is_socket() || file.uid() != self.owner,
            Err(error) => matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory),
        }
    }

    /// Binds a new socket, under the old name if that is free. If the runtime directory cannot be made again, the
    /// socket goes in `/tmp`, where the command finds it through the status page.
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

/// Sets the socket's mode to 0600 and returns its owner. It works through a descriptor, since in a shared directory
/// another user may have replaced the name with a link.
fn make_private(path: &Path) -> io::Result<u32> {
    let file = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    let about = file.metadata()?;
    if !about.file_type().is_socket() {
        return Err(io::Error::other(format!("something has replaced {}", path.display())));
    }
    fs::set_permissions(format!("/proc/self/fd/{}", file.as_raw_fd()), PermissionsExt::from_mode(0o600))?;
    Ok(about.uid())
}

/// It does not allocate, since a signal handler may call `exit`.
pub fn remove_at_exit() {
    let path = PATH.swap(std::ptr::null_mut(), SeqCst);
    // SAFETY: it is a C string that is never freed.
    _ = (!path.is_null()).then(|| unsafe { libc::unlink(path) });
}
