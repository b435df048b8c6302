//! `cuMemAlloc` and legacy IPC, made of the VMM API. The driver opens none of its own IPC handles after a restore, and
//! any allocation may be shared later, so the engine takes them all.

use super::allocation::Allocation;
use super::mapping::{Mapping, Purpose};
use super::{Freed, Heap, slabs};
use crate::abi::cuda::{CudaError, Location};
use crate::abi::digest::BLOCK;
use crate::shim::direct::driver::{Outcome, Owner, made};
use crate::shim::direct::index::Facts;
use crate::shim::direct::sharing::IpcTicket;

impl Heap {
    /// Allocates in the current context. After an error, the caller passes the request to the driver, which gives its
    /// usual answer.
    pub fn allocate(&mut self, size: usize) -> Outcome<u64> {
        let owner = self.serve_current_context()?;
        let slot = slabs::slot_for(size);
        let room = slot.or(size.checked_next_multiple_of(BLOCK)).ok_or(CudaError::OUT_OF_MEMORY)?;
        let (serial, start) = match slot {
            Some(slot) => self.take_slot(owner, slot)?,
            None => self.allocate_blocks(owner, room)?,
        };
        let id = self.tables.sharing.next_serial();
        self.tables.index.insert(Facts { start, size, room, owner, serial, id, imported: None });
        Ok(start)
    }

    fn take_slot(&mut self, owner: Owner, slot: usize) -> Outcome<(u64, u64)> {
        loop {
            let slabs = &mut self.contexts.get_mut(&owner.handle).ok_or(CudaError::INVALID_CONTEXT)?.slabs;
            if let Some(taken) = slabs.take(slot) {
                return Ok(taken);
            }
            let (serial, slab) = self.allocate_blocks(owner, BLOCK)?;
            self.contexts.entry(owner.handle).and_modify(|context| context.slabs.add(slot, serial, slab));
        }
    }

    /// Returns the serial and the address.
    fn allocate_blocks(&mut self, owner: Owner, length: usize) -> Outcome<(u64, u64)> {
        let mut properties = self.contexts[&owner.handle].resources.properties;
        properties.location = Location::of(self.driver.device_of(owner.handle)?);
        let memory = made(|memory| self.driver.cuMemCreate(memory, length, &properties, 0))?;
        self.map_pointer(Allocation::new(memory, length, properties), owner, length)
    }

    fn map_pointer(
        &mut self,
        mut allocation: Allocation,
        owner: Owner,
        length: usize,
    ) -> Outcome<(u64, u64)> {
        let mapping = self.devices_of(owner.handle).and_then(|devices| {
            let memory = allocation.memory.ok_or(CudaError::INVALID_VALUE)?;
            Mapping::new(self.driver, Purpose::Pointer, memory, length, &devices)
        });
        let mapping = match mapping {
            Ok(mapping) => mapping,
            Err(error) => return allocation.free(self.driver).and(Err(error)),
        };
        let address = mapping.addresses.start;
        allocation.mappings.push(mapping);
        allocation.owner = Some(owner.handle);
        Ok((self.insert(allocation), address))
    }

    /// The first half of a free. `None` unless a pointer from `allocate` starts at `address`.
    pub fn remove(&mut self, address: u64) -> Option<Freed> {
        let facts =
            self.tables.index.find(address).filter(|it| it.start == address && it.imported.is_none())?;
        Some(self.unlist(facts))
    }

    fn unlist(&self, facts: Facts) -> Freed {
        self.tables.index.remove(facts.start);
        Freed { facts, users: self.peers_of(facts.owner.handle).chain([facts.owner.handle]).collect() }
    }

    /// The second half, once no work uses the pointer.
    pub fn finish_free(&mut self, Freed { facts, .. }: Freed) -> Outcome {
        let context =
            self.contexts.get_mut(&facts.owner.handle).filter(|context| context.id == facts.owner.id);
        let is_last = facts.imported.is_some()
            || facts.room >= BLOCK
            || context.is_some_and(|context| context.slabs.give_back(facts.room, facts.start));
        if is_last { self.free_pointer_mapping(facts.serial) } else { Ok(()) }
    }

    pub(super) fn free_pointer_mapping(&mut self, serial: u64) -> Outcome {
        let Some(allocation) = self.allocations.get_mut(&serial) else { return Ok(()) };
        (allocation.references, allocation.owner) = (0, None);
        let mappings = allocation.mappings.extract_if(.., |mapping| mapping.purpose == Purpose::Pointer);
        let unmapped = mappings.map(|mapping| mapping.free(self.driver)).fold(Ok(()), Outcome::and);
        unmapped.and(self.free_if_unused(serial))
    }

    pub fn export_pointer(&mut self, facts: Facts) -> Outcome<IpcTicket> {
        let (offset, size) = (facts.start % BLOCK as u64, facts.size as u64);
        Ok(IpcTicket { ticket: self.export(facts.serial)?, offset, size })
    }

    /// A context gets the same pointer each time, until it has closed it as often.
    pub fn open_again(&mut self, owner: Owner, handle: IpcTicket) -> Option<u64> {
        let facts = *self.opened.get(&(owner.handle, handle))?;
        self.get(facts.serial).ok()?.references += 1;
        Some(facts.start)
    }

    pub fn open(&mut self, owner: Owner, handle: IpcTicket, imported: Allocation) -> Outcome<u64> {
        // Another thread may have opened it while this one waited for the exporter.
        if let Some(start) = self.open_again(owner, handle) {
            return imported.free(self.driver).map(|()| start);
        }
        let (offset, size) = (handle.offset as usize % BLOCK, handle.size as usize);
        let length = offset.saturating_add(size).checked_next_multiple_of(BLOCK).unwrap_or(0);
        let (serial, address) = self.map_pointer(imported, owner, length)?;
        let (start, room) = (address + offset as u64, length - offset);
        let facts = Facts { start, size, room, owner, serial, id: serial, imported: Some(handle) };
        self.tables.index.insert(facts);
        self.opened.insert((owner.handle, handle), facts);
        Ok(start)
    }

    /// Returns the pointer if this was its last close.
    pub fn close(&mut self, address: u64) -> Outcome<Option<Freed>> {
        let facts = self.tables.index.find(address).filter(|facts| facts.start == address);
        let (facts, handle) =
            facts.and_then(|it| Some((it, it.imported?))).ok_or(CudaError::INVALID_VALUE)?;
        let references = &mut self.get(facts.serial)?.references;
        *references -= 1;
        let is_last = *references == 0 && self.opened.remove(&(facts.owner.handle, handle)).is_some();
        Ok(is_last.then(|| self.unlist(facts)))
    }
}
