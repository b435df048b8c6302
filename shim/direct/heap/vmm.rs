//! Records what the program does through the VMM API, so that a restore can do it again. The program gets the
//! engine's handles, since the driver's change with every restore.

use std::ops::Range;
use std::os::fd::OwnedFd;

use super::Heap;
use super::allocation::{Allocation, Origin};
use super::mapping::Mapping;
use crate::abi::cuda::{Access, CudaError, MemoryProperties};
use crate::abi::digest::BLOCK;
use crate::shim::direct::driver::Outcome;

/// The top of each of the engine's handles. The driver's are addresses, which never have it.
const TAG: u64 = 0xC0A7 << 48;

/// Mappings that the program is unmapping, with their serials.
pub struct Unmapping(Vec<(u64, Mapping)>);

impl Unmapping {
    /// The driver knows nothing of the mappings of memory that was lost.
    pub fn has_lost_memory(&self) -> bool {
        self.0.iter().any(|(_, mapping)| !mapping.is_mapped())
    }
}

impl Heap {
    /// `None` for a handle of the driver's.
    pub fn serial_of(handle: u64) -> Option<u64> {
        (handle >> 48 == TAG >> 48).then_some(handle ^ TAG)
    }

    /// False leaves the allocation to the driver.
    pub fn takes(&mut self, length: usize, properties: &MemoryProperties) -> bool {
        let _ = self.serve_current_context();
        length.is_multiple_of(BLOCK)
            && properties.is_plain()
            && self.context_for(properties.location).is_some()
    }

    /// Returns the program's handle.
    pub fn adopt(&mut self, allocation: Allocation) -> u64 {
        TAG | self.insert(allocation)
    }

    /// The driver's handle.
    pub fn memory_of(&mut self, serial: u64) -> Outcome<u64> {
        self.get(serial)?.memory.ok_or(CudaError::INVALID_VALUE)
    }

    pub fn retain(&mut self, serial: u64) -> Outcome<u64> {
        self.get(serial)?.references += 1;
        Ok(TAG | serial)
    }

    pub fn retain_at(&mut self, address: u64) -> Option<u64> {
        let (_, serial) = self.mapped_in(address..address.saturating_add(1)).pop()?;
        self.retain(serial).ok()
    }

    pub fn release(&mut self, serial: u64) -> Outcome {
        let references = &mut self.get(serial)?.references;
        *references = references.checked_sub(1).ok_or(CudaError::INVALID_VALUE)?;
        self.free_if_unused(serial)
    }

    pub fn record_mapping(&mut self, serial: u64, address: u64, length: usize, offset: usize) -> Outcome {
        self.get(serial)?.mappings.push(Mapping::adopt(address, length, offset));
        self.mapped.insert(address, serial);
        Ok(())
    }

    pub fn record_rights(&mut self, range: Range<u64>, rights: &[Access]) {
        for (start, serial) in self.mapped_in(range.clone()) {
            let mappings = self.get(serial).into_iter().flat_map(|allocation| &mut allocation.mappings);
            for mapping in mappings.filter(|mapping| mapping.addresses.start == start) {
                rights.iter().for_each(|access| mapping.record(range.clone(), *access));
            }
        }
    }

    /// Takes the records out before the driver's call, after which another thread may map those addresses at once.
    /// Each keeps its allocation until `finish_unmap`.
    pub fn begin_unmap(&mut self, range: Range<u64>) -> Unmapping {
        let mut taken = Vec::new();
        for (start, serial) in self.mapped_in(range) {
            self.mapped.remove(&start);
            let Ok(allocation) = self.get(serial) else { continue };
            allocation.references += 1;
            let mappings = allocation.mappings.extract_if(.., |mapping| mapping.addresses.start == start);
            taken.extend(mappings.map(|mapping| (serial, mapping)));
        }
        Unmapping(taken)
    }

    /// `answer` is the driver's, or `None` if it was not asked.
    pub fn finish_unmap(&mut self, Unmapping(taken): Unmapping, answer: Option<Outcome>) -> Outcome {
        let mut all = answer.unwrap_or(Ok(()));
        for (serial, mut mapping) in taken {
            let outcome = answer.unwrap_or_else(|| mapping.unmap(self.driver));
            if outcome.is_err() {
                self.mapped.insert(mapping.addresses.start, serial);
                self.get(serial)?.mappings.push(mapping);
            }
            all = all.and(outcome).and(self.release(serial));
        }
        all
    }

    pub fn export_descriptor(&mut self, serial: u64) -> Outcome<OwnedFd> {
        if let Origin::Imported(claim) = &self.get(serial)?.origin {
            return claim.ticket_descriptor().map_err(|_| CudaError::OPERATING_SYSTEM);
        }
        self.export(serial)?;
        self.tables.sharing.start_exports()?.roster.ticket(serial).map_err(|_| CudaError::OPERATING_SYSTEM)
    }
}
