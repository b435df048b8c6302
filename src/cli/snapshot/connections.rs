//! TCP connections in CRIU's images. One that leads out of the tree cannot be picked up where it was: its other end has
//! moved on, and an earlier copy may still hold its addresses, which fails the restore. CRIU can close all connections
//! or none, and engines have some between their own processes, so we mark the others as closed in its image.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::Path;

use anyhow::Context;
use prost::Message;

const FILES: &str = "files.img";
/// Every image's magic number, then that of `FILES`.
const FILES_MAGIC: [u32; 2] = [0x5456_4319, 0x5630_3138];
const MAGIC_BYTES: usize = size_of_val(&FILES_MAGIC);
const TCP_CLOSE: u32 = 7;
const TCP_CLOSE_WAIT: u32 = 8;
const SHUT_BOTH_WAYS: u32 = 3;

/// CRIU's `file_entry`, whole if it is that of an internet socket.
#[derive(Message)]
struct File {
    #[prost(uint32, required, tag = 1)]
    kind: u32,
    #[prost(uint32, required, tag = 2)]
    id: u32,
    /// Encoded, so that the fields which `Socket` leaves out are kept.
    #[prost(bytes = "vec", optional, tag = 4)]
    socket: Option<Vec<u8>>,
}

/// Of CRIU's `inet_sk_entry`.
#[derive(Message)]
struct Socket {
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

/// Appended to a `Socket`, since a field's last value counts.
#[derive(Message)]
struct Change {
    #[prost(uint32, optional, tag = 6)]
    state: Option<u32>,
    #[prost(uint32, optional, tag = 7)]
    own_port: Option<u32>,
    #[prost(uint32, optional, tag = 8)]
    peer_port: Option<u32>,
    #[prost(uint32, optional, tag = 19)]
    shutdown: Option<u32>,
}

const CLOSED: Change =
    Change { state: Some(TCP_CLOSE), own_port: Some(0), peer_port: Some(0), shutdown: Some(SHUT_BOTH_WAYS) };

/// Of CRIU's `tcp_stream_entry`.
#[derive(Message)]
struct Queues {
    #[prost(uint32, tag = 1)]
    unread_bytes: u32,
}

struct Connection {
    socket: Socket,
    own_end: SocketAddr,
    peer: SocketAddr,
}

impl Connection {
    fn of(file: &File) -> Option<Self> {
        let socket = Socket::decode(file.socket.as_deref()?).ok()?;
        let own_end = endpoint(&socket.own_address, socket.own_port)?;
        let peer = endpoint(&socket.peer_address, socket.peer_port)?;
        (socket.protocol == libc::IPPROTO_TCP && peer.port() != 0).then_some(Self { socket, own_end, peer })
    }

    /// Parts it from its peer.
    fn cut(&self, images: &Path) -> anyhow::Result<Change> {
        if !self.holds_last_words(images)? {
            return Ok(CLOSED);
        }
        // Its peer has gone, so any port will do, and what is left of the old one would be in the way.
        let unused = TcpListener::bind((self.own_end.ip(), 0))?.local_addr()?.port();
        Ok(Change { peer_port: Some(unused.into()), ..Change::default() })
    }

    /// The tree itself may have written them and closed its end, and the reader must not miss them.
    fn holds_last_words(&self, images: &Path) -> anyhow::Result<bool> {
        if self.socket.state != TCP_CLOSE_WAIT || !self.own_end.ip().is_loopback() {
            return Ok(false);
        }
        let image = fs::read(images.join(format!("tcp-stream-{:x}.img", self.socket.inode)))?;
        let (entry, _) = image.get(MAGIC_BYTES..).and_then(split_entry).context("a stream is cut short")?;
        Ok(Queues::decode(entry)?.unread_bytes > 0)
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

/// An entry is its length and its message.
fn split_entry(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_ne_bytes(*length) as usize)
}

/// The tree will find each of them at its end, as if the peer had hung up.
pub fn close_those_that_lead_outside(images: &Path) -> anyhow::Result<()> {
    let path = images.join(FILES);
    let image = fs::read(&path)?;
    let mut edited = FILES_MAGIC.map(u32::to_ne_bytes).concat();
    // A CRIU with another format gets its image as it wrote it.
    let Some(mut rest) = image.strip_prefix(&edited[..]) else { return Ok(()) };
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let entry;
        (entry, rest) = split_entry(rest).context("an entry is cut short")?;
        let file = File::decode(entry)?;
        entries.push((entry, Connection::of(&file), file));
    }
    let connections = entries.iter().filter_map(|(_, connection, _)| connection.as_ref());
    let held: HashSet<_> = connections.map(|connection| (connection.own_end, connection.peer)).collect();
    for (entry, connection, mut file) in entries {
        let entry = match connection.filter(|it| !held.contains(&(it.peer, it.own_end))) {
            Some(outward) => {
                file.socket.get_or_insert_default().extend(outward.cut(images)?.encode_to_vec());
                &file.encode_to_vec()
            }
            None => entry,
        };
        edited.extend((entry.len() as u32).to_ne_bytes().iter().chain(entry));
    }
    Ok(fs::write(path, edited)?)
}
