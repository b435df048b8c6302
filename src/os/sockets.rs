//! What the standard library cannot do with a Unix socket yet: connect with a deadline, and pass a descriptor.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::runtime_dir::{peer_of, user_id};

/// Connects to an abstract name. Each later call on the stream has the same `patience`.
pub fn connect_abstract(name: &str, patience: Duration) -> io::Result<UnixStream> {
    // SAFETY: it takes no pointer.
    let stream = match unsafe { libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new and ours.
        descriptor => unsafe { UnixStream::from_raw_fd(descriptor) },
    };
    stream.set_write_timeout(Some(patience))?;
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
    let copied = address.sun_path[1..].iter_mut().zip(name.bytes()).map(|(to, from)| *to = from as _).count();
    let length = std::mem::offset_of!(libc::sockaddr_un, sun_path) + 1 + copied;
    // SAFETY: the address is no shorter than we say.
    if unsafe { libc::connect(stream.as_raw_fd(), (&raw const address).cast(), length as _) } != 0 {
        return Err(io::Error::last_os_error());
    }
    admit(&stream, patience).map(|()| stream)
}

/// Anyone can bind or reach an abstract name, so both ends check the other's user.
pub fn admit(stream: &UnixStream, patience: Duration) -> io::Result<()> {
    if peer_of(stream)?.uid != user_id() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(Some(patience))
}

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
