//! What this process offers its peers, and the thread that redeems their tickets.
//!
//! This has a lock of its own, since two peers may each hold their heap while they import from the other.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::roster::{Mark, Roster};
use super::wire::{self, Answer, ROSTER};
use crate::abi::cuda::{CudaError, IpcHandle, MemoryProperties};
use crate::abi::page::{Hazard, Page};
use crate::abi::peer::PeerId;
use crate::shim::direct::driver::{Driver, Handle, Outcome, made};
use crate::shim::intercept::gate::sleep;
use crate::shim::sys::fork::CloseInChild;

const TICK: Duration = Duration::from_millis(250);

/// Programs send an event's handle and destroy the event at once, so this many stay on offer after that.
const RETIRED_EVENTS: usize = 4096;

/// With the driver's handle.
#[derive(Clone, Copy)]
pub enum Offer {
    Memory { handle: u64, is_on_host: bool },
    Event(Option<IpcHandle>),
}

#[derive(Default)]
struct Offers {
    /// The driver's handles are about to end, or have.
    is_suspended: bool,
    /// The status page counts the importers, as one hazard.
    has_importers: bool,
    by_serial: BTreeMap<u64, Offer>,
    retired: VecDeque<u64>,
    context: Option<Handle>,
}

pub struct Exports {
    driver: &'static Driver,
    status: &'static Page,
    pub roster: Roster,
    offers: Mutex<Offers>,
    descriptor: CloseInChild,
    listener: UnixListener,
}

impl Exports {
    /// The caller starts the thread, on `serve`.
    pub fn new(driver: &'static Driver, status: &'static Page, id: PeerId) -> io::Result<Self> {
        let (roster, listener) = (Roster::create(id)?, wire::listen(id)?);
        listener.set_nonblocking(true)?;
        let descriptor = CloseInChild::new(listener.as_raw_fd());
        Ok(Self { driver, status, roster, offers: Mutex::default(), descriptor, listener })
    }

    pub fn offer(&self, serial: u64, offer: Offer) {
        self.offers.lock().by_serial.insert(serial, offer);
    }

    pub fn set_context(&self, context: Option<Handle>) {
        self.offers.lock().context = context;
    }

    /// For an event that has been destroyed.
    pub fn retire(&self, serial: u64) {
        let Offers { by_serial, retired, .. } = &mut *self.offers.lock();
        retired.push_back(serial);
        retired
            .drain(..retired.len().saturating_sub(RETIRED_EVENTS))
            .for_each(|oldest| _ = by_serial.remove(&oldest));
    }

    /// Returns false, and keeps the offer, while a ticket or an import holds it.
    pub fn withdraw_if_unused(&self, serial: u64) -> bool {
        let mut offers = self.offers.lock();
        let is_unused = !self.roster.has(Mark::Holds(serial));
        is_unused.then(|| offers.by_serial.remove(&serial)).is_some()
    }

    /// While it is suspended, importers are told to ask again. An importer marks itself attached before it asks, so
    /// one that has no mark from now on has none of this memory, and cannot get any.
    pub fn set_suspended(&self, is_suspended: bool) {
        let offers = &mut *self.offers.lock();
        offers.is_suspended = is_suspended;
        if is_suspended {
            offers.by_serial.extend(offers.retired.iter().map(|serial| (*serial, Offer::Event(None))));
        }
    }

    /// Calls `tick` a few times a second. Returns only if the program closes the descriptor.
    pub fn serve(&self, tick: impl Fn()) {
        let mut ticked = Instant::now();
        while self.descriptor.is_still_ours() {
            let mut watched =
                libc::pollfd { fd: self.listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry, as we say.
            unsafe { libc::poll(&mut watched, 1, TICK.as_millis() as i32) };
            match self.listener.accept() {
                Ok((stream, _)) => _ = wire::answer(stream, |serial| self.redeem(serial)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Most likely the program is out of descriptors for now.
                Err(_) => std::thread::sleep(TICK),
            }
            if ticked.elapsed() >= TICK {
                self.count_importers();
                tick();
                ticked = Instant::now();
            }
        }
    }

    /// An importer leaves without a word, so this is called again before the count matters.
    pub fn count_importers(&self) {
        // A lock from outside may have blocked the thread that holds the offers. It has counted its importer.
        let Some(mut offers) = self.offers.try_lock_for(TICK) else { return };
        let has_importers = !self.roster.peers(Mark::Imports).is_ok_and(|peers| peers.is_empty());
        self.set_has_importers(&mut offers, has_importers);
    }

    fn set_has_importers(&self, offers: &mut Offers, has_importers: bool) {
        let had = std::mem::replace(&mut offers.has_importers, has_importers);
        self.status.count_hazard(Hazard::Shared, i64::from(has_importers) - i64::from(had));
    }

    fn redeem(&self, serial: u64) -> Outcome<Answer> {
        if serial == ROSTER {
            let roster = self.roster.reopen().map_err(|_| CudaError::OPERATING_SYSTEM)?;
            return Ok(Answer::Descriptor { descriptor: roster.into(), is_on_host: false });
        }
        let mut offers = self.offers.lock();
        self.set_has_importers(&mut offers, true);
        match *offers.by_serial.get(&serial).ok_or(CudaError::NOT_FOUND)? {
            _ if offers.is_suspended => {
                sleep::want();
                Err(CudaError::NOT_READY)
            }
            Offer::Event(handle) => Ok(Answer::Event(handle)),
            Offer::Memory { handle, is_on_host } => {
                let (driver, kind) = (self.driver, MemoryProperties::DESCRIPTOR);
                let export = || made(|out| driver.cuMemExportToShareableHandle(out, handle, kind, 0));
                let descriptor =
                    offers.context.map_or_else(export, |context| driver.within(context, export))?;
                // SAFETY: the descriptor is new and ours.
                Ok(Answer::Descriptor { descriptor: unsafe { OwnedFd::from_raw_fd(descriptor) }, is_on_host })
            }
        }
    }
}
