//! Closes the shim's descriptors in a forked child, so that it does not hold its parent's status page or socket.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

static IS_WATCHED: AtomicBool = AtomicBool::new(false);
/// The `identity` of each descriptor of ours; 0 is a free place.
static DESCRIPTORS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Has every forked child run `in_child`.
///
/// # Safety
/// `in_child` must make only async-signal-safe calls.
pub unsafe fn watch(in_child: unsafe extern "C" fn()) {
    // A child inherits the handler.
    if !IS_WATCHED.swap(true, SeqCst) {
        // SAFETY: the caller's promise, and the shim is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// Only for a child that has just been forked.
pub fn close_descriptors() {
    super::catch_panic(|| {
        for place in &DESCRIPTORS {
            if let Some(descriptor) = still_ours(place.swap(0, SeqCst)) {
                // SAFETY: the thread that owned it does not exist in the child.
                unsafe { libc::close(descriptor) };
            }
        }
    });
}

/// The descriptor's number, with a digest of the socket's name, the device's number or the file's first bytes. The digest changes if the
/// program closes the descriptor and reuses the number. An inode would not do, since CRIU changes it.
fn identity(descriptor: RawFd) -> Option<u64> {
    let mut mark = [0u8; size_of::<libc::sockaddr_un>()];
    let (out, mut length) = (mark.as_mut_ptr(), mark.len() as libc::socklen_t);
    // SAFETY: zeros are a valid `stat`, and nothing writes more than it or `mark` holds.
    let known = unsafe {
        let mut about: libc::stat = std::mem::zeroed();
        libc::syscall(libc::SYS_fstat, descriptor, &raw mut about);
        out.cast::<libc::dev_t>().write_unaligned(about.st_rdev);
        about.st_mode & libc::S_IFMT == libc::S_IFCHR
            || libc::getsockname(descriptor, out.cast(), &mut length) == 0
            || libc::pread(descriptor, out.cast(), 8, 0) == 8
    };
    known.then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(mark) << 32 | descriptor as u64)
}

fn still_ours(entry: u64) -> Option<RawFd> {
    Some(entry as RawFd).filter(|descriptor| entry != 0 && identity(*descriptor) == Some(entry))
}

/// While this lives, a forked child closes the descriptor.
pub struct CloseInChild(Option<&'static AtomicU64>);

impl CloseInChild {
    pub fn new(descriptor: RawFd) -> Self {
        let claim =
            |entry| DESCRIPTORS.iter().find(|place| place.compare_exchange(0, entry, SeqCst, SeqCst).is_ok());
        Self(identity(descriptor).and_then(claim))
    }

    /// False once the program has closed the descriptor.
    pub fn is_still_ours(&self) -> bool {
        self.0.is_none_or(|place| still_ours(place.load(SeqCst)).is_some())
    }
}

impl Drop for CloseInChild {
    fn drop(&mut self) {
        self.0.inspect(|place| place.store(0, SeqCst));
    }
}
