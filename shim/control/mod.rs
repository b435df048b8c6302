//! The control socket. Each client gets a thread, so one that is slow or silent holds up no other.

mod images;
mod session;
mod socket;

use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use self::images::Images;
use self::session::Session;
use self::socket::Socket;
use super::fork::CloseInChild;
use super::log::log;
use super::{Shim, sys};
use crate::abi::cuda::CheckpointApi;
use crate::abi::page::Note;
use crate::abi::settings::Settings;
use crate::os::runtime_dir::{peer_of, user_id};

const MOST_CLIENTS: usize = 32;

#[derive(Default)]
pub struct Control {
    failure: OnceCell<io::Error>,
    /// Every connection that has a thread, oldest first.
    clients: Mutex<Vec<Client>>,
    /// Held by the session that has the lease.
    turn: Mutex<()>,
    images: Images,
}

impl Control {
    pub fn warn_if_unreachable(&self) {
        self.failure.get().inspect(|error| log!(Warn, "no control socket: {error}"));
    }
}

struct Client {
    stream: Arc<UnixStream>,
    holds_lease: bool,
}

pub fn listen(shim: &'static Shim, api: CheckpointApi, settings: &Settings) {
    if let Err(error) = try_listen(shim, api, settings) {
        shim.status.note(Note::NoSocket);
        let _ = shim.control.failure.set(error);
    }
}

fn try_listen(shim: &'static Shim, api: CheckpointApi, settings: &Settings) -> io::Result<()> {
    let (socket, settings) = (Socket::create(settings, shim.status)?, settings.clone());
    // SAFETY: the handler is a plain function, and the shim is never unloaded.
    unsafe { libc::atexit(remove_socket) };
    let serve = move || socket.serve(&settings, shim.status, |stream| admit(shim, api, stream));
    sys::spawn("cuwake-control", serve).map(drop)
}

extern "C" fn remove_socket() {
    Shim::get().inspect(|_| socket::remove_at_exit());
}

fn admit(shim: &'static Shim, api: CheckpointApi, stream: UnixStream) {
    if !peer_of(&stream).is_ok_and(|peer| peer.uid == user_id() || peer.uid == 0) {
        log!(Info, "turned away a client of another user");
        return;
    }
    let stream = Arc::new(stream);
    {
        let mut clients = shim.control.clients.lock();
        if clients.len() >= 2 * MOST_CLIENTS {
            return;
        }
        // The oldest make room, so silent clients cannot lock a real one out.
        let surplus = (clients.len() + 1).saturating_sub(MOST_CLIENTS);
        clients.iter().filter(|client| !client.holds_lease).take(surplus).for_each(Client::hang_up);
        clients.push(Client { stream: stream.clone(), holds_lease: false });
    }
    let seat =
        Seat { _descriptor: CloseInChild::new(stream.as_raw_fd()), stream, clients: &shim.control.clients };
    let _ = sys::spawn("cuwake-client", move || Session::new(shim, api, &seat).serve());
}

impl Client {
    fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// A connection's place among the clients.
struct Seat {
    _descriptor: CloseInChild,
    clients: &'static Mutex<Vec<Client>>,
    stream: Arc<UnixStream>,
}

impl Seat {
    fn is(&self, client: &Client) -> bool {
        Arc::ptr_eq(&client.stream, &self.stream)
    }

    fn took_lease(&self) {
        self.clients
            .lock()
            .iter_mut()
            .filter(|client| self.is(client))
            .for_each(|client| client.holds_lease = true);
    }

    /// Waits a moment for their threads to close them.
    fn drop_others(&self) {
        let is_other = |client: &&Client| !client.holds_lease && !self.is(client);
        for _ in 0..200 {
            if self.clients.lock().iter().filter(is_other).inspect(|client| client.hang_up()).count() == 0 {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.clients.lock().retain(|client| !self.is(client));
    }
}
