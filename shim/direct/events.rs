//! Events that are shared between processes. The driver wants an imported one destroyed before a checkpoint, so the
//! program holds a local event that stands for it.
//!
//! All work has finished at a checkpoint, so an event has no state to save.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::RwLock;

use super::driver::{Driver, Handle, Outcome, Owner, made};
use super::sharing::{Answer, Claim, Exports, IpcTicket, Offer, Sharing, Ticket, patiently};
use crate::abi::cuda::{CudaError, IpcHandle};

const NO_TIMING: u32 = 2;

enum Role {
    Exported {
        serial: u64,
    },
    /// `opened` is the driver's event, while it is attached.
    Imported {
        claim: Claim,
        opened: Option<Handle>,
    },
}

#[derive(Default)]
pub struct Events {
    /// By the program's handle.
    shared: RwLock<BTreeMap<Handle, (Owner, Role)>>,
    /// False until the first, so that most programs never take the lock.
    ever_any: AtomicBool,
}

/// `None` if there is nothing to wait for any more.
fn open(driver: &Driver, answer: Answer) -> Outcome<Option<Handle>> {
    let Answer::Event(handle) = answer else { return Err(CudaError::INVALID_VALUE) };
    handle.map(|handle| made(|event| driver.cuIpcOpenEventHandle(event, handle))).transpose()
}

impl Events {
    /// The event to give the driver for one of the program's.
    pub fn real(&self, event: Handle) -> Handle {
        match self.ever_any.load(SeqCst).then(|| self.shared.read()).as_ref().and_then(|all| all.get(&event))
        {
            Some((_, Role::Imported { opened: Some(opened), .. })) => *opened,
            _ => event,
        }
    }

    /// `handle` is the driver's for that event.
    pub fn export(
        &self,
        sharing: &Sharing,
        owner: Owner,
        event: Handle,
        handle: IpcHandle,
    ) -> Outcome<IpcHandle> {
        let exports = sharing.start_exports()?;
        self.ever_any.store(true, SeqCst);
        let mut shared = self.shared.write();
        let (_, role) =
            shared.entry(event).or_insert_with(|| (owner, Role::Exported { serial: sharing.next_serial() }));
        let Role::Exported { serial } = *role else { return Err(CudaError::INVALID_VALUE) };
        exports.offer(serial, Offer::Event(Some(handle)));
        Ok(IpcTicket { ticket: Ticket { exporter: sharing.id, serial }, offset: 0, size: 0 }.to_handle())
    }

    pub fn import(&self, driver: &Driver, owner: Owner, mut claim: Claim) -> Outcome<Handle> {
        let opened = patiently(|| claim.attach(|answer| open(driver, answer)))?;
        let event = made(|event| driver.cuEventCreate(event, NO_TIMING))
            .inspect_err(|_| _ = opened.map(|opened| driver.cuEventDestroy_v2(opened)))?;
        if opened.is_some() {
            self.ever_any.store(true, SeqCst);
            self.shared.write().insert(event, (owner, Role::Imported { claim, opened }));
        }
        Ok(event)
    }

    /// Called before the program's event is destroyed, after which another may get its handle.
    pub fn forget(&self, driver: &Driver, sharing: &Sharing, event: Handle) {
        match self.ever_any.load(SeqCst).then(|| self.shared.write().remove(&event)).flatten() {
            Some((_, Role::Exported { serial })) => _ = sharing.exports().inspect(|it| it.retire(serial)),
            Some((_, Role::Imported { opened: Some(opened), claim })) => {
                let _ = driver.cuEventDestroy_v2(opened);
                drop(claim);
            }
            _ => {}
        }
    }

    /// The driver has destroyed that context's events already.
    pub fn forget_context(&self, id: u64, sharing: &Sharing) {
        for (_, (_, role)) in self.shared.write().extract_if(.., |_, (owner, _)| owner.id == id) {
            if let (Role::Exported { serial }, Some(exports)) = (role, sharing.exports()) {
                exports.retire(serial);
            }
        }
    }

    pub fn detach(&self, driver: &Driver) -> Outcome {
        for (owner, role) in self.shared.write().values_mut() {
            if let Role::Imported { claim, opened } = role {
                opened.map_or(Ok(()), |opened| {
                    driver.within(owner.handle, || driver.cuEventDestroy_v2(opened))
                })?;
                *opened = None;
                claim.detach();
            }
        }
        Ok(())
    }

    /// The driver's handles do not outlast a restore.
    pub fn offer_again(&self, driver: &Driver, exports: &Exports) -> Outcome {
        for (event, (owner, role)) in self.shared.read().iter() {
            if let Role::Exported { serial } = role {
                let handle =
                    driver.within(owner.handle, || made(|it| driver.cuIpcGetEventHandle(it, *event)))?;
                exports.offer(*serial, Offer::Event(Some(handle)));
            }
        }
        Ok(())
    }

    /// Where the exporter's event is gone, the local one serves from now on.
    pub fn attach(&self, driver: &Driver) -> Outcome {
        let (mut shared, mut gone) = (self.shared.write(), Vec::new());
        let attached = shared.iter_mut().try_for_each(|(event, (owner, role))| {
            let Role::Imported { claim, opened: opened @ None } = role else { return Ok(()) };
            match driver.within(owner.handle, || claim.attach(|answer| open(driver, answer))) {
                Ok(None) | Err(CudaError::NOT_FOUND) => gone.push(*event),
                outcome => *opened = outcome?,
            }
            Ok(())
        });
        gone.iter().for_each(|event| _ = shared.remove(event));
        attached
    }
}
