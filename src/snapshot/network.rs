//! A network of its own for a tree that starts on other ports. The listeners that its processes have for each other
//! keep their ports there, and no copy can reach another's. The reaper passes on the calls to the chosen ports.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use rustix::net::sockopt::set_socket_linger;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::mounts;
use super::ports::Published;
use crate::os::loopback;
use crate::telemetry::http;

/// Where other hosts' calls seem to come from, since a server may trust those from loopback.
const OUTSIDE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 0, 1));
const OUTSIDE_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1));

#[derive(Serialize, Deserialize)]
pub struct Network {
    pub published: Vec<Published>,
    /// Those that the tree's sockets are bound to.
    pub addresses: BTreeSet<IpAddr>,
}

/// The listeners on the host, each with its listener in the tree.
pub struct Forwarder(Vec<(std::net::TcpListener, SocketAddr)>);

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

impl Network {
    /// Listens on the host, and then moves this thread to the new network.
    pub fn enter(&self) -> anyhow::Result<Forwarder> {
        let listen = |&Published { inside, outside }: &Published| {
            let listener = self.listen(outside);
            anyhow::Ok((
                listener.with_context(|| format!("cannot listen at {outside}; choose another --port"))?,
                inside,
            ))
        };
        let listeners = self.published.iter().map(listen).collect::<anyhow::Result<_>>()?;
        mounts::unshare(UnshareFlags::NEWNET)?;
        let has_six = self.published.iter().any(|it| it.inside.is_ipv6());
        let all = self.addresses.iter().copied().chain([OUTSIDE_V4]).chain(has_six.then_some(OUTSIDE_V6));
        let added =
            BTreeSet::from_iter(all.filter(|address| !address.is_loopback() && !address.is_unspecified()));
        loopback::bring_up(added).context("cannot set up its network")?;
        Ok(Forwarder(listeners))
    }

    fn listen(&self, at: SocketAddr) -> io::Result<std::net::TcpListener> {
        use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
        let family = if at.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if at.is_ipv6() {
            let has_four = |other: &Published| other.outside.is_ipv4() && other.outside.port() == at.port();
            sockopt::set_ipv6_v6only(&socket, self.published.iter().any(has_four))?;
        }
        net::bind(&socket, &at)?;
        net::listen(&socket, 4096)?;
        Ok(socket.into())
    }
}

impl Forwarder {
    /// It runs for as long as the result lives. The caller's thread must be in the tree's network.
    pub fn start(self) -> io::Result<tokio::runtime::Runtime> {
        http::allow_many_connections();
        let runtime = http::runtime()?;
        for (listener, inside) in self.0 {
            let _inside = runtime.enter();
            runtime.spawn(accept_all(TcpListener::from_std(listener)?, inside));
        }
        Ok(runtime)
    }
}

async fn accept_all(listener: TcpListener, inside: SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((client, peer)) => _ = tokio::spawn(forward(client, peer.ip().to_canonical(), inside)),
            // The likely cause is that no descriptor is free.
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

/// Unless both ends close cleanly, both are reset, so that a cut answer never looks whole.
async fn forward(mut client: TcpStream, peer: IpAddr, mut inside: SocketAddr) -> io::Result<()> {
    set_socket_linger(&client, Some(Duration::ZERO))?;
    if inside.ip().is_unspecified() {
        inside.set_ip(if peer.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let socket = socket_for(inside)?;
    if !peer.is_loopback() {
        socket.bind((if inside.is_ipv4() { OUTSIDE_V4 } else { OUTSIDE_V6 }, 0).into())?;
    }
    let mut server = socket.connect(inside).await?;
    set_socket_linger(&server, Some(Duration::ZERO))?;
    [&client, &server].into_iter().try_for_each(|end| end.set_nodelay(true))?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    [&client, &server].into_iter().try_for_each(|end| Ok(set_socket_linger(end, None)?))
}
