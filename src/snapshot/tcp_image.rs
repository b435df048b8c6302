//! Reads and edits the TCP sockets in CRIU's images.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::Context;
use prost::Message;

use super::criu_image::{self, Kind, MAGIC_BYTES, split_entry};

const FILES: &str = "files.img";

/// The kernel's numbers for TCP's states.
pub mod state {
    pub const ESTABLISHED: u32 = 1;
    pub const SYN_SENT: u32 = 2;
    pub const CLOSE: u32 = 7;
    pub const LISTEN: u32 = 10;
}

/// CRIU's `file_entry`, whole if it is that of an internet socket.
#[derive(Message)]
struct FileEntry {
    #[prost(uint32, required, tag = 1)]
    kind: u32,
    #[prost(uint32, required, tag = 2)]
    id: u32,
    /// Encoded, so that the fields which `SocketEntry` leaves out are kept.
    #[prost(bytes = "vec", optional, tag = 4)]
    socket: Option<Vec<u8>>,
}

/// Of CRIU's `inet_sk_entry`.
#[derive(Message)]
struct SocketEntry {
    #[prost(uint32, tag = 2)]
    inode: u32,
    #[prost(int32, tag = 5)]
    protocol: i32,
    #[prost(uint32, tag = 6)]
    state: u32,
    #[prost(uint32, tag = 7)]
    own_port: u32,
    #[prost(uint32, tag = 8)]
    peer_port: u32,
    #[prost(uint32, repeated, tag = 11)]
    own_address: Vec<u32>,
    #[prost(uint32, repeated, tag = 12)]
    peer_address: Vec<u32>,
}

/// Appended to a `SocketEntry`, since a field's last value counts.
#[derive(Message)]
pub struct Change {
    #[prost(uint32, optional, tag = 6)]
    state: Option<u32>,
    #[prost(uint32, optional, tag = 7)]
    own_port: Option<u32>,
    #[prost(uint32, optional, tag = 8)]
    peer_port: Option<u32>,
    #[prost(uint32, optional, tag = 19)]
    shutdown: Option<u32>,
}

impl Change {
    /// A new socket that is shut down both ways, as CRIU's `--tcp-close` makes of every connection.
    pub const CLOSED: Self =
        Self { state: Some(state::CLOSE), own_port: Some(0), peer_port: Some(0), shutdown: Some(3) };

    pub fn with_own_port(port: u16) -> Self {
        Self { own_port: Some(port.into()), ..Self::default() }
    }

    pub fn with_peer_port(port: u16) -> Self {
        Self { peer_port: Some(port.into()), ..Self::default() }
    }
}

/// Of CRIU's `tcp_stream_entry`.
#[derive(Message)]
struct StreamEntry {
    #[prost(uint32, tag = 1)]
    unread_bytes: u32,
}

#[derive(Clone, Copy)]
pub struct Socket {
    pub state: u32,
    pub own_end: SocketAddr,
    /// With port 0 if it has none.
    pub peer: SocketAddr,
    inode: u32,
    place: usize,
}

pub struct TcpImage {
    dir: PathBuf,
    entries: Vec<Vec<u8>>,
}

impl TcpImage {
    /// `None` if it is in another format than CRIU 4.2's.
    pub fn read(dir: &Path) -> anyhow::Result<Option<Self>> {
        Ok(criu_image::read(&dir.join(FILES), Kind::Files)?
            .map(|entries| Self { dir: dir.to_owned(), entries }))
    }

    pub fn sockets(&self) -> Vec<Socket> {
        let describe = |(place, entry): (usize, &Vec<u8>)| {
            let socket = SocketEntry::decode(&FileEntry::decode(&entry[..]).ok()?.socket?[..]).ok()?;
            (socket.protocol == libc::IPPROTO_TCP).then_some(Socket {
                state: socket.state,
                own_end: endpoint(&socket.own_address, socket.own_port)?,
                peer: endpoint(&socket.peer_address, socket.peer_port)?,
                inode: socket.inode,
                place,
            })
        };
        self.entries.iter().enumerate().filter_map(describe).collect()
    }

    /// Of a socket that has a peer.
    pub fn unread_bytes(&self, socket: &Socket) -> anyhow::Result<u32> {
        let image = fs::read(self.dir.join(format!("tcp-stream-{:x}.img", socket.inode)))?;
        let (entry, _) = image.get(MAGIC_BYTES..).and_then(split_entry).context("a stream is cut short")?;
        Ok(StreamEntry::decode(entry)?.unread_bytes)
    }

    pub fn change(&mut self, socket: &Socket, change: &Change) -> anyhow::Result<()> {
        let mut file = FileEntry::decode(&self.entries[socket.place][..])?;
        file.socket.get_or_insert_default().extend(change.encode_to_vec());
        self.entries[socket.place] = file.encode_to_vec();
        Ok(())
    }

    pub fn write(&self) -> anyhow::Result<()> {
        criu_image::write(&self.dir.join(FILES), Kind::Files, &self.entries)
    }
}

/// An IPv6 socket with an IPv4 peer gives the same as that peer does.
fn endpoint(words: &[u32], port: u32) -> Option<SocketAddr> {
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(address.to_canonical(), port.try_into().ok()?))
}
