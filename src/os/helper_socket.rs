//! Where a GPU's helper listens. The name is abstract, so no cleaner removes it, and a second helper cannot take it.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::runtime_dir::user_id;
use super::sockets;
use crate::abi::cuda::{Uuid, job_id};
use crate::abi::helper::{LEAVE, VERSION};

/// Ending a context takes about 70 ms.
const LEAVING: Duration = Duration::from_secs(2);

fn name(runtime_dir: &Path, gpu: Uuid) -> String {
    let dir = job_id(runtime_dir.components().as_path().as_os_str().as_encoded_bytes());
    format!("cuwake-helper-{VERSION}-{}-{dir:x}-{gpu}", user_id())
}

pub fn listen(runtime_dir: &Path, gpu: Uuid) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name(runtime_dir, gpu))?)
}

pub fn ask(runtime_dir: &Path, gpu: Uuid, request: u64, patience: Duration) -> io::Result<UnixStream> {
    let stream = sockets::connect_abstract(&name(runtime_dir, gpu), patience)?;
    sockets::send(&stream, &request.to_le_bytes(), None).map(|()| stream)
}

/// Returns true if that has freed memory.
pub fn ask_to_leave(runtime_dir: &Path, gpu: Uuid) -> bool {
    ask(runtime_dir, gpu, LEAVE, LEAVING).and_then(|mut stream| stream.read_exact(&mut [0])).is_ok()
}
