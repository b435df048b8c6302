//! This process's claims on what others export.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::Duration;

use parking_lot::Mutex;

use super::roster::{Mark, Roster};
use super::ticket::Ticket;
use super::wire::{self, Answer, ROSTER};
use crate::abi::cuda::CudaError;
use crate::abi::page::{Hazard, Page};
use crate::abi::peer::{Peer, PeerId};
use crate::shim::direct::driver::Outcome;
use crate::shim::sys::log::log;

const RETRY: Duration = Duration::from_millis(10);

struct Exporter {
    roster: Roster,
    /// How many claims there are on each serial, and how many of all those are on memory, and attached.
    claims: BTreeMap<u64, usize>,
    on_memory: usize,
    attached: usize,
}

pub struct Imports {
    id: PeerId,
    status: &'static Page,
    exporters: Mutex<BTreeMap<PeerId, Exporter>>,
}

/// Keeps a ticket's memory in its exporter, and this process on that one's roster.
pub struct Claim {
    imports: &'static Imports,
    pub ticket: Ticket,
    is_on_memory: bool,
    is_attached: bool,
}

/// `NOT_READY` is worth asking again.
fn error_of(error: io::Error, ticket: Ticket) -> CudaError {
    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
        return CudaError::NOT_READY;
    }
    log!(Info, "cannot import from pid {}: {error}", ticket.exporter.pid());
    CudaError::OPERATING_SYSTEM
}

/// For a call of the program's, which waits for as long as the exporter is off the GPU.
pub fn patiently<T>(mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    loop {
        match attempt() {
            Err(CudaError::NOT_READY) => std::thread::sleep(RETRY),
            Err(CudaError::NOT_FOUND) => return Err(CudaError::INVALID_VALUE),
            outcome => return outcome,
        }
    }
}

impl Imports {
    pub fn new(id: PeerId, status: &'static Page) -> Self {
        Self { id, status, exporters: Mutex::default() }
    }

    pub fn claim(&'static self, ticket: Ticket, is_on_memory: bool) -> Outcome<Claim> {
        let mut exporters = self.exporters.lock();
        if !exporters.contains_key(&ticket.exporter) {
            drop(exporters);
            let roster = Roster::from(patiently(|| ask_for_roster(ticket))?);
            roster.set(Mark::Imports(self.id)).map_err(|error| error_of(error, ticket))?;
            exporters = self.exporters.lock();
            exporters.entry(ticket.exporter).or_insert(Exporter {
                roster,
                claims: BTreeMap::new(),
                on_memory: 0,
                attached: 0,
            });
        }
        let exporter = exporters.get_mut(&ticket.exporter).ok_or(CudaError::UNKNOWN)?;
        *exporter.claims.entry(ticket.serial).or_default() += 1;
        exporter.on_memory += usize::from(is_on_memory);
        let marked = exporter.roster.set(Mark::Holds(ticket.serial));
        drop(exporters);
        self.status.count_hazard(Hazard::Shared, 1);
        let claim = Claim { imports: self, ticket, is_on_memory, is_attached: false };
        marked.map(|()| claim).map_err(|error| error_of(error, ticket))
    }

    pub fn is_empty(&self) -> bool {
        self.exporters.lock().is_empty()
    }

    /// Less those that have exited and left only events, since nothing goes with those.
    pub fn exporters(&self) -> Vec<Peer> {
        let peer = |(id, exporter): (&PeerId, &Exporter)| {
            let has_exited = !exporter.roster.has(Mark::ExporterLives);
            (!has_exited || exporter.on_memory > 0).then_some(Peer { id: *id, has_exited })
        };
        self.exporters.lock().iter().filter_map(peer).collect()
    }
}

fn ask_for_roster(ticket: Ticket) -> Outcome<OwnedFd> {
    match wire::ask(ticket.exporter, ROSTER) {
        Ok(Ok(Answer::Descriptor { descriptor, .. })) => Ok(descriptor),
        Ok(answer) => answer.and(Err(CudaError::UNKNOWN)),
        Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied) => {
            let pid = ticket.exporter.pid();
            log!(
                Warn,
                "cannot import from pid {pid}: it has exited, or has another user or network namespace"
            );
            Err(CudaError::NOT_FOUND)
        }
        Err(error) => Err(error_of(error, ticket)),
    }
}

impl Claim {
    fn with_exporter<T>(&self, work: impl FnOnce(&mut Exporter) -> T) -> T {
        work(
            self.imports.exporters.lock().get_mut(&self.ticket.exporter).expect("a claim keeps its exporter"),
        )
    }

    /// Gets the driver's handle, and gives it to `open`. `NOT_READY` means that the exporter is off the GPU, and
    /// `NOT_FOUND` that it has exited or given the thing up.
    pub fn attach<T>(&mut self, open: impl FnOnce(Answer) -> Outcome<T>) -> Outcome<T> {
        let was_attached = std::mem::replace(&mut self.is_attached, true);
        let marked = self.with_exporter(|exporter| {
            exporter.attached += usize::from(!was_attached);
            exporter.roster.set(Mark::Attached(self.imports.id))
        });
        let answer = marked.and_then(|()| wire::ask(self.ticket.exporter, self.ticket.serial));
        let answer = answer.unwrap_or_else(|error| {
            let lives = self.with_exporter(|exporter| exporter.roster.has(Mark::ExporterLives));
            Err(if lives { error_of(error, self.ticket) } else { CudaError::NOT_FOUND })
        });
        answer.and_then(open).inspect_err(|_| self.detach())
    }

    /// For when the driver has let go of it.
    pub fn detach(&mut self) {
        if std::mem::take(&mut self.is_attached) {
            self.with_exporter(|exporter| {
                exporter.attached -= 1;
                if exporter.attached == 0 {
                    exporter.roster.clear(Mark::Attached(self.imports.id));
                }
            });
        }
    }

    /// Another ticket for the same memory, for a program that passes an import on.
    pub fn ticket_descriptor(&self) -> io::Result<OwnedFd> {
        self.with_exporter(|exporter| exporter.roster.ticket(self.ticket.serial))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.detach();
        let Ticket { exporter: id, serial } = self.ticket;
        let mut exporters = self.imports.exporters.lock();
        let Some(Exporter { roster, claims, on_memory, .. }) = exporters.get_mut(&id) else { return };
        *on_memory -= usize::from(self.is_on_memory);
        claims.entry(serial).and_modify(|count| *count -= 1);
        if claims.get(&serial) == Some(&0) {
            claims.remove(&serial);
            roster.clear(Mark::Holds(serial));
        }
        if claims.is_empty() {
            roster.clear(Mark::Imports(self.imports.id));
            exporters.remove(&id);
        }
        self.imports.status.count_hazard(Hazard::Shared, -1);
    }
}
