//! Addresses at which an allocation is mapped, and the rights that were granted there. Both outlast the memory.

use std::ffi::c_int;
use std::ops::Range;

use crate::abi::cuda::{Access, Location};
use crate::abi::digest::BLOCK;
use crate::shim::direct::driver::{Driver, Outcome, made};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The program reserved the addresses and mapped them.
    Vmm,
    /// The engine did, to answer `cuMemAlloc` or `cuIpcOpenMemHandle`.
    Pointer,
    /// The engine did, for its own copies.
    Copying,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unmapped,
    LacksRights,
    Usable,
}

pub struct Mapping {
    pub purpose: Purpose,
    pub addresses: Range<u64>,
    /// Into the allocation.
    offset: usize,
    /// Oldest first, since a later one may override part of an earlier one.
    grants: Vec<(Range<u64>, Access)>,
    stage: Stage,
}

impl Mapping {
    /// One that the program has just made.
    pub fn adopt(address: u64, length: usize, offset: usize) -> Self {
        let addresses = address..address + length as u64;
        Self { purpose: Purpose::Vmm, addresses, offset, grants: Vec::new(), stage: Stage::Usable }
    }

    /// Maps the memory at new addresses, where these devices may read and write it.
    pub fn new(
        driver: &Driver,
        purpose: Purpose,
        memory: u64,
        length: usize,
        devices: &[c_int],
    ) -> Outcome<Self> {
        let address = made(|address| driver.cuMemAddressReserve(address, length, BLOCK, 0, 0))?;
        let mut mapping = Self { purpose, stage: Stage::Unmapped, ..Self::adopt(address, length, 0) };
        devices.iter().for_each(|device| mapping.record(mapping.addresses.clone(), Access::full(*device)));
        match mapping.map(driver, memory) {
            Ok(()) => Ok(mapping),
            Err(error) => mapping.free(driver).and(Err(error)),
        }
    }

    pub fn length(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    pub fn is_mapped(&self) -> bool {
        self.stage != Stage::Unmapped
    }

    /// Notes rights that the driver has granted, in a range that may reach past this mapping.
    pub fn record(&mut self, range: Range<u64>, access: Access) {
        let range = range.start.max(self.addresses.start)..range.end.min(self.addresses.end);
        self.grants.retain(|(earlier, old)| {
            old.location != access.location || earlier.start < range.start || earlier.end > range.end
        });
        self.grants.push((range, access));
    }

    pub fn grant(&mut self, driver: &Driver, access: Access) -> Outcome {
        if self.is_mapped() {
            driver.set_access(self.addresses.start, self.length(), &[access])?;
        }
        self.record(self.addresses.clone(), access);
        Ok(())
    }

    /// True if `device` may read and write all of an allocation of that length here.
    pub fn reaches(&self, length: usize, device: c_int) -> bool {
        let latest = self.grants.iter().rfind(|(_, access)| access.location == Location::of(device));
        self.length() == length && latest == Some(&(self.addresses.clone(), Access::full(device)))
    }

    pub fn locations(&mut self) -> impl Iterator<Item = &mut Location> {
        self.grants.iter_mut().map(|(_, access)| &mut access.location)
    }

    /// Does whatever an earlier attempt has left undone.
    pub fn map(&mut self, driver: &Driver, memory: u64) -> Outcome {
        if self.stage == Stage::Unmapped {
            driver.cuMemMap(self.addresses.start, self.length(), self.offset, memory, 0)?;
            self.stage = Stage::LacksRights;
        }
        if self.stage == Stage::LacksRights {
            for run in self.grants.chunk_by(|a, b| a.0 == b.0) {
                let (range, rights): (_, Vec<_>) =
                    (&run[0].0, run.iter().map(|(_, access)| *access).collect());
                driver.set_access(range.start, (range.end - range.start) as usize, &rights)?;
            }
            self.stage = Stage::Usable;
        }
        Ok(())
    }

    pub fn unmap(&mut self, driver: &Driver) -> Outcome {
        if self.is_mapped() {
            driver.cuMemUnmap(self.addresses.start, self.length())?;
        }
        self.stage = Stage::Unmapped;
        Ok(())
    }

    /// For one whose addresses the engine reserved.
    pub fn free(mut self, driver: &Driver) -> Outcome {
        self.unmap(driver)?;
        driver.cuMemAddressFree(self.addresses.start, self.length())
    }
}
