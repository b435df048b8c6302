//! The open connections, and the limit on their number.

use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::shim::sys::fork::CloseInChild;

const MOST_CLIENTS: usize = 32;

/// Every connection that has a thread, oldest first.
#[derive(Default)]
pub struct Clients(Mutex<Vec<Client>>);

impl Clients {
    /// `None` if there are too many, even counting those that were told to hang up.
    pub fn add(&'static self, stream: UnixStream) -> Option<Connection> {
        let stream = Arc::new(stream);
        {
            let mut clients = self.0.lock();
            if clients.len() >= 2 * MOST_CLIENTS {
                return None;
            }
            // The oldest are disconnected, so that silent clients cannot lock a real one out.
            let surplus = (clients.len() + 1).saturating_sub(MOST_CLIENTS);
            clients.iter().filter(|client| !client.holds_lease).take(surplus).for_each(Client::hang_up);
            clients.push(Client { stream: stream.clone(), holds_lease: false });
        }
        Some(Connection { _descriptor: CloseInChild::new(stream.as_raw_fd()), stream, clients: &self.0 })
    }
}

struct Client {
    stream: Arc<UnixStream>,
    holds_lease: bool,
}

impl Client {
    fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// One client's stream. The client is on the list for as long as this lives.
pub struct Connection {
    _descriptor: CloseInChild,
    clients: &'static Mutex<Vec<Client>>,
    pub stream: Arc<UnixStream>,
}

impl Connection {
    fn is(&self, client: &Client) -> bool {
        Arc::ptr_eq(&client.stream, &self.stream)
    }

    pub fn took_lease(&self) {
        self.clients
            .lock()
            .iter_mut()
            .filter(|client| self.is(client))
            .for_each(|client| client.holds_lease = true);
    }

    /// Disconnects the other clients that hold no lease, and waits up to 200 ms for their threads to close the
    /// streams.
    pub fn drop_others(&self) {
        let is_other = |client: &&Client| !client.holds_lease && !self.is(client);
        for _ in 0..200 {
            if self.clients.lock().iter().filter(is_other).inspect(|client| client.hang_up()).count() == 0 {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.clients.lock().retain(|client| !self.is(client));
    }
}
