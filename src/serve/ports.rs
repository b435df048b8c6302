//! Who listens on a port of this host.

use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use procfs::net::TcpState;
use procfs::process::FDTarget;

use crate::os::process::Process;

pub fn is_listening(port: u16) -> bool {
    let connected =
        TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), Duration::from_millis(200));
    // Only a refusal means that nothing listens. A timeout may be a server that is too busy to accept.
    !connected.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

pub fn is_listened_on_by(port: u16, processes: &[Process]) -> anyhow::Result<bool> {
    // A host without IPv6 has no second table.
    let sockets = procfs::net::tcp()?.into_iter().chain(procfs::net::tcp6().unwrap_or_default());
    let listeners = sockets.filter(|it| it.state == TcpState::Listen && it.local_address.port() == port);
    let listeners = Vec::from_iter(listeners.map(|socket| FDTarget::Socket(socket.inode)));
    let descriptors =
        |process: &Process| procfs::process::Process::new(process.pid).and_then(|it| it.fd()).ok();
    Ok(processes.iter().filter_map(descriptors).flatten().flatten().any(|it| listeners.contains(&it.target)))
}
