//! What becomes of a tree's TCP connections at a start. One that leads outside cannot be picked up where it was: its
//! peer has moved on, and what an earlier copy left under the same addresses fails the restore. CRIU can close all
//! connections or none, and engines have some between their own processes, so we decide for each.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::tcp_image::{Change, Socket, TcpImage, state};

/// The kernel keeps a closed connection for a minute.
const LINGERING: Duration = Duration::from_secs(65);

#[derive(Default)]
pub struct Listeners {
    pub addresses: Vec<SocketAddr>,
    /// Those of all the tree's sockets, connected ones too.
    pub bound: BTreeSet<IpAddr>,
}

impl Listeners {
    fn take_calls_to(&self, end: SocketAddr) -> bool {
        let takes = |at: &SocketAddr| at.port() == end.port() && (at.ip().is_unspecified() || *at == end);
        self.addresses.iter().any(takes)
    }

    /// A listener without `SO_REUSEADDR`, such as NCCL's, cannot have its port while an earlier copy's connections linger.
    pub fn wait_until_free(&self) {
        let deadline = Instant::now() + LINGERING;
        for at in self.addresses.iter().filter(|at| is_held_by_no_process(at)) {
            tracing::warn!("waiting up to a minute for the closed connections that hold {at}");
            while is_held_by_no_process(at) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }

    /// Adds to a failed restore's error which address is in the way, since CRIU names none.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let obstacle = self.addresses.iter().find_map(|at| match TcpListener::bind(at).err()?.kind() {
            ErrorKind::AddrInUse => {
                Some(format!("it listens at {at}, which is in use; end what has that port, or give --port"))
            }
            ErrorKind::AddrNotAvailable => Some(format!(
                "it listens at {at}, which is not this host's; save one that listens on loopback or on every address"
            )),
            _ => None,
        });
        match obstacle {
            Some(obstacle) => error.context(obstacle),
            None => error,
        }
    }
}

/// Whatever else is in the way is left for CRIU to find.
fn is_held_by_no_process(at: &SocketAddr) -> bool {
    let sockets = || [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    TcpListener::bind(at).is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        && sockets().filter(|it| it.local_address.port() == at.port()).map(|it| it.inode).max() == Some(0)
}

/// Edits CRIU's images, so that the tree can start any number of times.
pub fn prepare(images: &Path) -> anyhow::Result<Listeners> {
    let Some(mut image) = TcpImage::read(images)? else { return Ok(Listeners::default()) };
    let sockets = image.sockets();
    let listening = sockets.iter().filter(|socket| socket.state == state::LISTEN);
    let bound = sockets.iter().map(|socket| socket.own_end.ip()).collect();
    let listeners = Listeners { addresses: listening.map(|socket| socket.own_end).collect(), bound };
    let connected = sockets.iter().filter(|socket| socket.peer.port() != 0);
    let by_ends: HashMap<_, _> = connected.clone().map(|it| ((it.own_end, it.peer), it)).collect();
    let mut ports = SparePorts::default();
    for socket in connected {
        let Some(other) = by_ends.get(&(socket.peer, socket.own_end)) else {
            let change = part_from_peer(socket, &image, &listeners, &mut ports)?;
            image.change(socket, &change)?;
            continue;
        };
        // A pair that is half closed does not close cleanly a second time, and lingers. Its caller gets a new port.
        let is_half_closed = [socket, other].iter().any(|end| end.state != state::ESTABLISHED);
        let rank = |end: &Socket| (!listeners.take_calls_to(end.own_end), end.own_end);
        if is_half_closed
            && rank(socket) > rank(other)
            && let Some(port) = ports.take(socket.own_end.ip())?
        {
            image.change(socket, &Change::with_own_port(port))?;
            image.change(other, &Change::with_peer_port(port))?;
        }
    }
    image.write()?;
    Ok(listeners)
}

/// For a connection whose other end no process of the tree holds.
fn part_from_peer(
    socket: &Socket,
    image: &TcpImage,
    listeners: &Listeners,
    ports: &mut SparePorts,
) -> anyhow::Result<Change> {
    let is_local = socket.peer.ip().is_loopback() || socket.peer.ip() == socket.own_end.ip();
    let calls_the_tree = is_local && listeners.take_calls_to(socket.peer);
    if calls_the_tree && socket.state == state::SYN_SENT {
        // CRIU connects it again.
        return Ok(Change::with_own_port(0));
    }
    // The peer may have been the tree itself, whose bytes must be read, or missed with a reset and not a clean end.
    // Nothing answers at a spare port.
    let may_be_inside = calls_the_tree || (is_local && image.unread_bytes(socket)? > 0);
    let port = if may_be_inside { ports.take(socket.peer.ip())? } else { None };
    Ok(port.map_or(Change::CLOSED, Change::with_peer_port))
}

/// Each is held until the edit is done, so that no two are the same.
#[derive(Default)]
struct SparePorts(Vec<TcpListener>);

impl SparePorts {
    /// `None` if this host lacks the address. Any other failure must not pass for that, which drops unread bytes.
    fn take(&mut self, address: IpAddr) -> anyhow::Result<Option<u16>> {
        // The last is for a link-local address, which has lost its interface.
        const LACKING: [i32; 3] = [libc::EADDRNOTAVAIL, libc::EAFNOSUPPORT, libc::EINVAL];
        let listener = match TcpListener::bind((address, 0)) {
            Err(error) if error.raw_os_error().is_some_and(|code| LACKING.contains(&code)) => {
                return Ok(None);
            }
            bound => bound.with_context(|| format!("cannot get a spare port at {address}"))?,
        };
        let port = listener.local_addr()?.port();
        self.0.push(listener);
        Ok(Some(port))
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;
    use std::os::fd::AsRawFd;

    use super::*;

    fn set(socket: &impl AsRawFd, level: i32, option: i32, value: i32) {
        // SAFETY: both options that are set here take an int.
        let result =
            unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) };
        assert_eq!(result, 0);
    }

    #[test]
    fn a_start_waits_for_closed_connections_and_not_for_a_listener() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        set(&listener, libc::SOL_SOCKET, libc::SO_REUSEADDR, 0);
        let at = listener.local_addr().unwrap();
        let (_caller, accepted) = (TcpStream::connect(at).unwrap(), listener.accept().unwrap());
        assert!(!is_held_by_no_process(&at));
        // It lingers for two seconds.
        set(&accepted.0, libc::IPPROTO_TCP, libc::TCP_LINGER2, 2);
        drop((listener, accepted));
        Listeners { addresses: vec![at], ..Listeners::default() }.wait_until_free();
        TcpListener::bind(at).unwrap();
    }
}
