//! The control socket. Each client gets a thread, so one that is slow or silent holds up no other.

pub mod cache;
mod clients;
mod images;
mod session;
mod socket;

use std::io;
use std::os::unix::net::UnixStream;

use self::session::{Session, Shared};
use self::socket::Socket;
use crate::abi::cuda::CheckpointApi;
use crate::abi::page::Page;
use crate::abi::settings::Settings;
use crate::os::runtime_dir::{peer_of, user_id};
use crate::shim::sys;
use crate::shim::sys::log::log;
use crate::shim::sys::process::Process;

pub fn listen(status: &'static Page, api: CheckpointApi, settings: &Settings) -> io::Result<()> {
    let (socket, settings) = (Socket::create(settings, status)?, settings.clone());
    // SAFETY: the handler is a plain function, and the shim is never unloaded.
    unsafe { libc::atexit(remove_socket) };
    let shared: &Shared = Box::leak(Box::default());
    let serve = move || socket.serve(&settings, status, |stream| admit(status, api, shared, stream));
    sys::spawn("cuwake-control", serve).map(drop)
}

/// A forked child inherits this handler, and must leave its parent's socket alone.
extern "C" fn remove_socket() {
    Process::get().inspect(|_| socket::remove_at_exit());
}

fn admit(status: &'static Page, api: CheckpointApi, shared: &'static Shared, stream: UnixStream) {
    if !peer_of(&stream).is_ok_and(|peer| peer.uid == user_id() || peer.uid == 0) {
        log!(Info, "refused a client of another user");
        return;
    }
    if let Some(connection) = shared.clients.add(stream) {
        let _ = sys::spawn("cuwake-client", move || Session::new(status, api, shared, &connection).serve());
    }
}
