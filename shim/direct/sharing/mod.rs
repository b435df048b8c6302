//! Lets processes share memory and events in a way that outlasts a checkpoint. `docs/sharing.md` has the design.
//!
//! An exporter hands out a `ticket`. An importer marks itself on the exporter's `roster`, and redeems the ticket
//! over the `wire` for the driver's handle: at first, and again after each restore.

mod exports;
mod imports;
mod roster;
mod ticket;
mod wire;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

pub use self::exports::{Exports, Offer};
use self::imports::Imports;
pub use self::imports::{Claim, patiently};
use self::roster::Mark;
pub use self::roster::ticket_in;
pub use self::ticket::{IpcTicket, Ticket};
pub use self::wire::Answer;
use super::driver::{Driver, Outcome};
use crate::abi::cuda::CudaError;
use crate::abi::page::{Field, Note, Page};
use crate::abi::peer::{Peer, PeerId};
use crate::shim::sys;
use crate::shim::sys::log::log;

pub struct Sharing {
    pub id: PeerId,
    pub imports: Imports,
    /// Started by the first export, so that other programs have no socket or thread for it.
    exports: OnceCell<&'static Exports>,
    last_serial: AtomicU64,
    has_hidden_multicast: AtomicBool,
    driver: &'static Driver,
    status: &'static Page,
    /// Frees the memory that was kept only for peers that have let go since.
    sweep: fn(),
}

impl Sharing {
    pub fn new(driver: &'static Driver, status: &'static Page, sweep: fn()) -> Self {
        let id = PeerId::new(RandomState::new().hash_one(0), std::process::id());
        status.set(Field::PeerId, id.0);
        let (imports, exports) = (Imports::new(id, status), OnceCell::new());
        Self {
            id,
            imports,
            exports,
            last_serial: 0.into(),
            has_hidden_multicast: false.into(),
            driver,
            status,
            sweep,
        }
    }

    pub fn next_serial(&self) -> u64 {
        self.last_serial.fetch_add(1, Relaxed) + 1
    }

    pub fn multicast_was_hidden(&self) {
        self.has_hidden_multicast.store(true, Relaxed);
        if self.is_in_use() {
            self.explain_multicast();
        }
    }

    /// The CUDA runtime asks every program's GPU about multicast, so the note waits until something is shared.
    fn explain_multicast(&self) {
        self.has_hidden_multicast.load(Relaxed).then(|| self.status.note(Note::MulticastHidden));
    }

    pub fn claim_memory(&'static self, ticket: Ticket) -> Outcome<Claim> {
        self.explain_multicast();
        self.imports.claim(ticket, true)
    }

    pub fn claim_event(&'static self, ticket: Ticket) -> Outcome<Claim> {
        self.imports.claim(ticket, false)
    }

    pub fn exports(&self) -> Option<&'static Exports> {
        self.exports.get().copied()
    }

    pub fn start_exports(&self) -> Outcome<&'static Exports> {
        let start = || {
            self.explain_multicast();
            let exports: &_ = Box::leak(Box::new(Exports::new(self.driver, self.status, self.id)?));
            let sweep = self.sweep;
            sys::spawn("cuwake-exports", move || exports.serve(sweep)).map(|_| exports)
        };
        self.exports.get_or_try_init(start).copied().map_err(|error: io::Error| {
            log!(Warn, "cannot export: {error}");
            CudaError::OPERATING_SYSTEM
        })
    }

    pub fn is_in_use(&self) -> bool {
        self.exports().is_some() || !self.imports.is_empty()
    }

    /// The processes that this one imports from, and those that import from it.
    pub fn peers(&self) -> io::Result<Vec<Peer>> {
        let importers = self.exports().map(|exports| exports.roster.peers(Mark::Imports)).transpose()?;
        let importers = importers.into_iter().flatten().map(|id| Peer { id, has_exited: false });
        Ok(importers.chain(self.imports.exporters()).collect())
    }

    /// Returns once no other process can reach the exported memory, which must be suspended.
    pub fn wait_for_importers_to_detach(&self, limit: Duration) -> Outcome {
        let (Some(exports), deadline) = (self.exports(), Instant::now() + limit) else { return Ok(()) };
        loop {
            let attached = exports.roster.peers(Mark::Attached).map_err(|_| CudaError::OPERATING_SYSTEM)?;
            let Some(importer) = attached.first() else { return Ok(()) };
            if Instant::now() >= deadline {
                log!(Warn, "its memory stays on the GPU, since pid {} still uses some", importer.pid());
                return Err(CudaError::ALREADY_MAPPED);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
