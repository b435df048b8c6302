//! Finds the requests that a tree is answering, which every start of a snapshot would resume.
//!
//! It goes by the connections that the tree has accepted from outside, and so needs to know no protocol.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use procfs::net::TcpState;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::ports::{self, TcpSocket};
use crate::os::process::Process;

/// A connection whose last bytes went out this long ago is taken for one that is only kept alive.
const QUIET: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("a request from {0} came during the save")]
pub struct Interrupted(SocketAddr);

/// Requests have kept a save from being made. The way out depends on who asked for it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);

/// Returns when it found none.
pub fn wait_for_none(root: &Process, deadline: Instant) -> anyhow::Result<Instant> {
    loop {
        let now = Instant::now();
        match client_of(&Process::trees(vec![root.clone()])?, QUIET)? {
            None => return Ok(now),
            Some(client) if now >= deadline => {
                bail!(Busy(format!("it is still answering {client}, and every start would resume that")))
            }
            Some(_) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// An answer cannot go on while its process is off the GPU, so any connection that has been used `since` counts.
pub fn ensure_none(tree: &[Process], since: Instant) -> anyhow::Result<()> {
    client_of(tree, since.elapsed())?.map_or(Ok(()), |client| Err(Interrupted(client).into()))
}

/// One that waits for an answer, or has sent or got bytes within `quiet`.
fn client_of(tree: &[Process], quiet: Duration) -> anyhow::Result<Option<SocketAddr>> {
    let sockets = ports::sockets_of(tree)?;
    let entries = || sockets.iter().map(|socket| &socket.entry);
    let ports: HashSet<_> =
        entries().filter(|it| it.state == TcpState::Listen).map(|it| it.local_address.port()).collect();
    let ends: HashSet<_> = entries().map(|it| (it.local_address, it.remote_address)).collect();
    for socket @ TcpSocket { entry, .. } in &sockets {
        if matches!(entry.state, TcpState::Established | TcpState::CloseWait)
            && ports.contains(&entry.local_address.port())
            && !ends.contains(&(entry.remote_address, entry.local_address))
            && let Some(last) = Traffic::on(socket).context("cannot look at its connections")?
            && (entry.rx_queue > 0 || entry.tx_queue > 0 || last.may_await_an_answer() || last.sent < quiet)
        {
            return Ok(Some(entry.remote_address));
        }
    }
    Ok(None)
}

/// How long ago each last happened on a connection, by a clock that ticks every few milliseconds.
struct Traffic {
    received: Duration,
    sent: Duration,
    acknowledged: Duration,
}

impl Traffic {
    /// Within one tick the order is unknown, unless the client has acknowledged an answer since.
    fn may_await_an_answer(&self) -> bool {
        self.received < self.sent || (self.received == self.sent && self.acknowledged >= self.received)
    }

    /// `None` if it has been closed meanwhile.
    fn on(socket: &TcpSocket) -> anyhow::Result<Option<Self>> {
        let pid = Pid::from_raw(socket.holder.pid).context("it has no pid")?;
        let copy = pidfd_open(pid, PidfdFlags::empty())
            .and_then(|process| pidfd_getfd(process, socket.descriptor, PidfdGetfdFlags::empty()));
        let copy = match copy {
            Err(Errno::BADF | Errno::SRCH) => return Ok(None),
            copy => copy?,
        };
        if rustix::fs::fstat(&copy)?.st_ino != socket.entry.inode {
            return Ok(None);
        }
        // SAFETY: zeros are a valid `tcp_info`, and the kernel writes no more than `length` bytes of it.
        let info = unsafe {
            let (mut info, mut length) =
                (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
            let result = libc::getsockopt(
                copy.as_raw_fd(),
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            );
            (result == 0).then_some(info).ok_or_else(std::io::Error::last_os_error)?
        };
        let [received, sent, acknowledged] =
            [info.tcpi_last_data_recv, info.tcpi_last_data_sent, info.tcpi_last_ack_recv]
                .map(|it| Duration::from_millis(it.into()));
        Ok(Some(Self { received, sent, acknowledged }))
    }
}
