//! Passes a descriptor over a Unix socket, which the standard library cannot do yet.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// A control message with room for one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: c_int,
}

const RIGHTS_LENGTH: usize = std::mem::offset_of!(Rights, descriptor) + size_of::<c_int>();

impl Rights {
    fn of(descriptor: c_int) -> Self {
        let header = libc::cmsghdr {
            cmsg_len: RIGHTS_LENGTH,
            cmsg_level: libc::SOL_SOCKET,
            cmsg_type: libc::SCM_RIGHTS,
        };
        Self { header, descriptor }
    }
}

fn message(bytes: &mut libc::iovec, rights: Option<&mut Rights>) -> libc::msghdr {
    // SAFETY: zeros are a valid, empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (bytes, 1);
    if let Some(rights) = rights {
        (message.msg_control, message.msg_controllen) = (std::ptr::from_mut(rights).cast(), RIGHTS_LENGTH);
    }
    message
}

/// The kernel moves a message this small whole.
fn whole(moved: isize, length: usize) -> io::Result<()> {
    match moved {
        -1 => Err(io::Error::last_os_error()),
        _ if moved as usize == length => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

pub fn send(stream: &UnixStream, bytes: &[u8], descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let mut span = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let mut rights = descriptor.map(|descriptor| Rights::of(descriptor.as_raw_fd()));
    let message = message(&mut span, rights.as_mut());
    // SAFETY: the kernel only reads the message, whose parts outlive the call.
    whole(unsafe { libc::sendmsg(stream.as_raw_fd(), &message, libc::MSG_NOSIGNAL) }, bytes.len())
}

pub fn receive(stream: &UnixStream, bytes: &mut [u8]) -> io::Result<Option<OwnedFd>> {
    let mut span = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let mut rights = Rights::of(-1);
    let mut message = message(&mut span, Some(&mut rights));
    // SAFETY: the kernel writes no more than the two parts hold.
    let moved = unsafe { libc::recvmsg(stream.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    // SAFETY: a number that the kernel has written is a new descriptor, and ours.
    let descriptor = (rights.descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(rights.descriptor) });
    whole(moved, bytes.len())?;
    // The kernel drops a descriptor for which the process has no number left.
    if message.msg_flags & libc::MSG_CTRUNC != 0 {
        Err(io::Error::from_raw_os_error(libc::EMFILE))
    } else {
        Ok(descriptor)
    }
}
