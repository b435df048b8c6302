//! The command's end of a control socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::abi::protocol::{Frame, Reply, Request, Until};
use crate::os::runtime_dir::{self, peer_of, user_id};
use crate::os::sockets;

/// How often a waiting call makes sure that the process still lives. Its children may hold the socket open.
const LIVENESS_CHECKS: Duration = Duration::from_millis(100);
/// For `connect`, and for the rest of a reply that has begun.
const A_MOMENT: Duration = Duration::from_secs(1);

pub struct Connection {
    stream: UnixStream,
    /// `None` if the process lies outside our pid namespace.
    pub peer_pid: Option<i32>,
    pub peer_user: u32,
}

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Through a descriptor, since a path into a container's root can be too long for a socket address.
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        if !rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).is_socket() {
            return Err(ErrorKind::InvalidData.into());
        }
        let address = net::SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let stream = UnixStream::from(net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?);
        stream.set_write_timeout(Some(A_MOMENT))?;
        net::connect(&stream, &address)?;
        let peer = peer_of(&stream)?;
        if peer.uid != user_id() && user_id() != 0 {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Self { stream, peer_pid: Some(peer.pid).filter(|pid| *pid > 0), peer_user: peer.uid })
    }

    /// Returns when the shim has closed its end too.
    pub fn hang_up(self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Write);
        let _ = self.within(A_MOMENT).read(&mut [0]);
    }

    fn within(&self, limit: Duration) -> Until<'_> {
        Until { stream: &self.stream, deadline: Instant::now() + limit }
    }

    /// After an error the connection is out of step, and must be dropped.
    pub fn call(
        &mut self,
        request: &Request,
        limit: Duration,
        is_alive: impl Fn() -> bool,
    ) -> io::Result<Reply> {
        self.call_with(request, &[], limit, is_alive)
    }

    /// For a connection that carries pieces of an image.
    pub fn widen(&self) {
        runtime_dir::widen(&self.stream);
    }

    /// The bytes that follow a reply.
    pub fn receive(&mut self, bytes: &mut [u8], limit: Duration) -> io::Result<()> {
        self.within(limit).read_exact(bytes)
    }

    /// As `call`, with `bytes` after the request.
    pub fn call_with(
        &mut self,
        request: &Request,
        bytes: &[u8],
        limit: Duration,
        is_alive: impl Fn() -> bool,
    ) -> io::Result<Reply> {
        let mut stream = self.within(limit);
        request.encode().write(&mut stream)?;
        stream.write_all(bytes)?;
        self.reply(stream.deadline, is_alive)
    }

    /// As `call`, with a descriptor after the request. It is closed here before the shim has answered.
    pub fn call_giving(
        &mut self,
        request: &Request,
        descriptor: OwnedFd,
        limit: Duration,
        is_alive: impl Fn() -> bool,
    ) -> io::Result<Reply> {
        let mut stream = self.within(limit);
        request.encode().write(&mut stream)?;
        sockets::send(&self.stream, &[0], Some(descriptor.as_fd()))?;
        drop(descriptor);
        self.reply(stream.deadline, is_alive)
    }

    fn reply(&self, deadline: Instant, is_alive: impl Fn() -> bool) -> io::Result<Reply> {
        self.stream.set_read_timeout(Some(LIVENESS_CHECKS))?;
        while let Err(error) = net::recv(&self.stream, &mut [0], RecvFlags::PEEK) {
            if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
                return Err(error.into());
            }
            if !is_alive() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if Instant::now() >= deadline {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Reply::decode(Frame::read(&mut self.within(A_MOMENT))?).ok_or_else(|| ErrorKind::InvalidData.into())
    }
}
