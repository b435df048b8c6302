//! A running tree's TCP sockets, and the ports that a start may give it in place of its own.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::str::FromStr;

use anyhow::{Context, bail};
use procfs::net::{TcpNetEntry, TcpState};
use serde::{Deserialize, Serialize};

use super::sockets;
use crate::os::failure::{Failure, refused};
use crate::os::process::Process;

pub struct TcpSocket<'a> {
    pub holder: &'a Process,
    pub descriptor: i32,
    pub entry: TcpNetEntry,
}

/// With IPv4 addresses as such, whatever their socket's family.
pub fn sockets_of(tree: &[Process]) -> anyhow::Result<Vec<TcpSocket<'_>>> {
    let Some(first) = tree.first() else { return Ok(Vec::new()) };
    let process = procfs::process::Process::new(first.pid)?;
    let over_six = match process.tcp6() {
        Err(procfs::ProcError::NotFound(_)) => Vec::new(),
        entries => entries?,
    };
    let entries: HashMap<_, _> =
        process.tcp()?.into_iter().chain(over_six).map(|it| (it.inode, it)).collect();
    let mut found = Vec::new();
    for holder in tree {
        for (descriptor, inode) in sockets::held_by(holder)? {
            let Some(mut entry) = entries.get(&inode).cloned() else { continue };
            for end in [&mut entry.local_address, &mut entry.remote_address] {
                *end = SocketAddr::new(end.ip().to_canonical(), end.port());
            }
            found.push(TcpSocket { holder, descriptor, entry });
        }
    }
    Ok(found)
}

/// Where the highest process that listens does so. An engine's workers have listeners for each other.
pub fn main_listeners(tree: &[Process]) -> anyhow::Result<BTreeSet<SocketAddr>> {
    let depth = |process: &Process| {
        std::iter::successors(Some(process), |below| tree.iter().find(|it| it.pid == below.parent)).count()
    };
    let mut listeners = sockets_of(tree)?;
    listeners.retain(|socket| socket.entry.state == TcpState::Listen);
    let highest = listeners.iter().map(|socket| depth(socket.holder)).min();
    Ok(listeners
        .iter()
        .filter(|it| Some(depth(it.holder)) == highest)
        .map(|it| it.entry.local_address)
        .collect())
}

/// `[OLD=]NEW`.
#[derive(Clone, Copy)]
pub struct PortChoice {
    pub old: Option<u16>,
    pub new: u16,
}

impl FromStr for PortChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .filter(|port| *port > 0)
                .ok_or("expected a port, or OLD=NEW with two ports")
        };
        match text.split_once('=') {
            Some((old, new)) => Ok(Self { old: Some(port(old)?), new: port(new)? }),
            None => Ok(Self { old: None, new: port(text)? }),
        }
    }
}

/// A listener of the tree's, and where the host reaches it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Published {
    pub inside: SocketAddr,
    pub outside: SocketAddr,
}

/// Empty if every port stays as it was. `main` has the ports that a choice without an old one may mean.
pub fn publish(
    choices: &[PortChoice],
    listeners: &[SocketAddr],
    main: &[u16],
) -> anyhow::Result<Vec<Published>> {
    let all = BTreeSet::from_iter(listeners.iter().map(SocketAddr::port));
    let main = if main.is_empty() { all.clone() } else { main.iter().copied().collect() };
    let mut published = Vec::<Published>::new();
    for &PortChoice { old, new } in choices {
        let only_one = main.first().copied().filter(|_| main.len() == 1);
        let old = old.or(main.get(&new).copied()).or(only_one).filter(|old| all.contains(old)).with_context(
            || {
                Failure::Usage(format!(
                    "--port: it listens on the ports {all:?}; say which one moves, as OLD={new}"
                ))
            },
        )?;
        if published.iter().any(|earlier| earlier.outside.port() == new) {
            bail!(refused(format!("--port names {new} twice")));
        }
        let at_old = BTreeSet::from_iter(listeners.iter().filter(|at| at.port() == old));
        published
            .extend(at_old.into_iter().map(|at| Published { inside: *at, outside: (at.ip(), new).into() }));
    }
    Ok(if published.iter().all(|it| it.inside == it.outside) { Vec::new() } else { published })
}
