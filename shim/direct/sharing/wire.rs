//! How an importer asks an exporter: one connection for each question, on an abstract socket named for the exporter.
//! No file is involved, so nothing that cleans a directory can part two peers.
//!
//! ```text
//! question: serial: u64, or 0 for the roster       answer: CUresult: i32 | flag: u8 | IPC handle, and perhaps a descriptor
//! ```

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use crate::abi::cuda::{CudaError, IpcHandle, check, code_of};
use crate::abi::peer::PeerId;
use crate::os::sockets;

pub const ROSTER: u64 = 0;
const PATIENCE: Duration = Duration::from_secs(1);

pub enum Answer {
    /// The roster, or memory.
    Descriptor { descriptor: OwnedFd, is_on_host: bool },
    /// `None` for one that has been destroyed, and whose work has finished.
    Event(Option<IpcHandle>),
}

fn name_of(exporter: PeerId) -> String {
    format!("cuwake-{:x}", exporter.0)
}

pub fn listen(exporter: PeerId) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name_of(exporter))?)
}

pub fn answer(mut stream: UnixStream, find: impl FnOnce(u64) -> Result<Answer, CudaError>) -> io::Result<()> {
    let mut serial = [0; 8];
    sockets::admit(&stream, PATIENCE)?;
    stream.read_exact(&mut serial)?;
    let found = find(u64::from_le_bytes(serial));
    let (flag, handle, descriptor) = match &found {
        Ok(Answer::Descriptor { descriptor, is_on_host }) => (*is_on_host, None, Some(descriptor.as_fd())),
        Ok(Answer::Event(handle)) => (handle.is_some(), *handle, None),
        Err(_) => (false, None, None),
    };
    let code = code_of(found.as_ref().map_err(|error| *error));
    sockets::send(
        &stream,
        &[&code.to_le_bytes()[..], &[flag.into()], &handle.unwrap_or_default().0].concat(),
        descriptor,
    )
}

pub fn ask(exporter: PeerId, serial: u64) -> io::Result<Result<Answer, CudaError>> {
    let mut stream = sockets::connect_abstract(&name_of(exporter), PATIENCE)?;
    stream.write_all(&serial.to_le_bytes())?;
    let mut bytes = [0; 69];
    let descriptor = sockets::receive(&stream, &mut bytes)?;
    let [c0, c1, c2, c3, flag, handle @ ..] = bytes;
    let answer = match descriptor {
        Some(descriptor) => Answer::Descriptor { descriptor, is_on_host: flag != 0 },
        None => Answer::Event((flag != 0).then_some(IpcHandle(handle))),
    };
    Ok(check(i32::from_le_bytes([c0, c1, c2, c3])).map(|()| answer))
}
