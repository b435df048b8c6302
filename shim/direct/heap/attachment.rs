//! Lets go of what this process shares before a checkpoint, and takes it up again after a restore. All of this runs
//! behind the shut gate, on an idle GPU. Either direction can be tried again after a failure at any call.

use super::Heap;
use super::allocation::{Allocation, Origin};
use super::mapping::Purpose;
use crate::abi::cuda::CudaError;
use crate::abi::page::Note;
use crate::shim::direct::driver::Outcome;
use crate::shim::direct::host_access;
use crate::shim::sys::log::log;

impl Heap {
    pub fn detach(&mut self) -> Outcome {
        let (driver, status, tables) = (self.driver, self.status, self.tables);
        if !tables.shares(status) {
            return Ok(());
        }
        // Nobody would save the memory of an exporter that has exited.
        if !self.is_detached && tables.sharing.imports.exporters().iter().any(|exporter| exporter.has_exited)
        {
            return Err(CudaError::NOT_FOUND);
        }
        let on_host = self.allocations.values().filter(|it| it.is_on_host()).flat_map(|it| &it.mappings);
        self.is_detached = true;
        host_access::hold(
            on_host.filter(|it| it.purpose != Purpose::Copying).map(|it| it.addresses.clone()),
        )?;
        tables.sharing.exports().inspect(|exports| exports.set_suspended(true));
        tables.events.detach(driver)?;
        self.in_any_context(|heap| heap.allocations.values_mut().try_for_each(|it| it.detach(driver, status)))
    }

    /// This process's own memory must be loaded. `NOT_READY` means that an exporter is not back yet.
    pub fn attach(&mut self) -> Outcome {
        if !self.is_detached {
            return Ok(());
        }
        let (driver, status, tables) = (self.driver, self.status, self.tables);
        self.may_have_stale_digests = true;
        // The offers come first, since the exporters may be waiting for them in turn.
        if let Some(exports) = tables.sharing.exports() {
            for (serial, allocation) in
                self.allocations.iter().filter(|(_, it)| matches!(it.origin, Origin::Exported))
            {
                exports.offer(*serial, allocation.offer().ok_or(CudaError::ILLEGAL_STATE)?);
            }
            tables.events.offer_again(driver, exports)?;
            exports.set_suspended(false);
        }
        self.follow_devices()?;
        let attach = |allocation: &mut Allocation| match (allocation.attach(driver), &allocation.origin) {
            (Err(CudaError::NOT_FOUND), Origin::Imported(claim)) if allocation.memory.is_none() => {
                if status.note(Note::SharedMemoryLost) {
                    log!(
                        Error,
                        "pid {} has exited: {}",
                        claim.ticket.exporter.pid(),
                        Note::SharedMemoryLost.explanation()
                    );
                }
                allocation.origin = Origin::Lost;
                Ok(())
            }
            (outcome, _) => outcome,
        };
        self.in_any_context(|heap| heap.allocations.values_mut().try_for_each(attach))?;
        tables.events.attach(driver)?;
        host_access::release();
        self.is_detached = false;
        Ok(())
    }

    /// The VMM API's memory belongs to no context, so any will do for the calls that want one.
    fn in_any_context(&mut self, work: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        match self.contexts.keys().next().copied() {
            Some(context) => self.driver.within(context, || work(self)),
            None => work(self),
        }
    }
}
