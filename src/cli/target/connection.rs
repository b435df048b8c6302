//! The command's end of a control socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::common::protocol::{Frame, Reply, Request};
use crate::common::runtime_dir::{self, peer_of, user_id};

/// How often a waiting call makes sure that the process still lives. Its children may hold the socket open.
const LIVENESS_CHECKS: Duration = Duration::from_millis(100);

pub struct Connection {
    stream: UnixStream,
    /// `None` if the process lies outside our pid namespace.
    pub peer_pid: Option<i32>,
}

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Through a descriptor, since a path into a container's root can be too long for a socket address.
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let address = net::SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let stream = UnixStream::from(net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?);
        // This bounds `connect` too.
        stream.set_write_timeout(Some(Duration::from_secs(1)))?;
        stream.set_read_timeout(Some(LIVENESS_CHECKS))?;
        net::connect(&stream, &address)?;
        let peer = peer_of(&stream)?;
        if peer.uid != user_id() && user_id() != 0 {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Self { stream, peer_pid: Some(peer.pid).filter(|pid| *pid > 0) })
    }

    /// Returns when the shim has closed its end too.
    pub fn hang_up(self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Write);
        let _ = self.stream.set_read_timeout(Some(Duration::from_secs(1)));
        let _ = net::recv(&self.stream, &mut [0], RecvFlags::empty());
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
        let _ = self.stream.set_write_timeout(Some(Duration::from_secs(60)));
    }

    /// The bytes that follow a reply.
    pub fn receive(&mut self, bytes: &mut [u8], limit: Duration) -> io::Result<()> {
        self.stream.set_read_timeout(Some(limit))?;
        self.stream.read_exact(bytes)?;
        self.stream.set_read_timeout(Some(LIVENESS_CHECKS))
    }

    /// As `call`, with `bytes` after the request.
    pub fn call_with(
        &mut self,
        request: &Request,
        bytes: &[u8],
        limit: Duration,
        is_alive: impl Fn() -> bool,
    ) -> io::Result<Reply> {
        let deadline = Instant::now() + limit;
        request.encode().write(&mut self.stream)?;
        self.stream.write_all(bytes)?;
        while let Err(error) = net::recv(&self.stream, &mut [0], RecvFlags::PEEK) {
            if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) || !is_alive() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if Instant::now() >= deadline {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Reply::decode(Frame::read(&mut self.stream)?).ok_or_else(|| ErrorKind::InvalidData.into())
    }
}
