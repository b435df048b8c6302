//! One large allocation: addresses that never change, the GPU memory behind them while it is loaded, and what is
//! known of each block.

use std::ffi::c_int;

use super::driver::{Driver, Outcome, made};
use crate::abi::cuda::{Access, Location, MemoryProperties};
use crate::abi::digest::{BLOCK, Digest};
use crate::abi::page::{Field, Page};

#[derive(Clone, Default)]
pub struct Block {
    /// The digest that the last scan found on the GPU; `None` is zeros.
    pub found: Option<Digest>,
    /// Its page in the block cache. After a scan, exactly the blocks that are not zeros have one.
    pub page: Option<usize>,
    /// The digest of what that page holds. It is cleared before a copy there starts, and set once the copy is
    /// complete.
    pub saved: Option<Digest>,
}

impl Block {
    /// True if taking the GPU's memory away would lose its bytes.
    pub fn is_unsaved(&self) -> bool {
        self.found.is_some() && self.found != self.saved
    }
}

/// How the allocations of one context are backed.
pub struct Backing {
    pub properties: MemoryProperties,
    /// Their own device and its peers.
    pub devices: Vec<c_int>,
}

pub struct Allocation {
    pub address: u64,
    pub blocks: Vec<Block>,
    /// Memory is behind the addresses.
    pub is_mapped: bool,
    /// That memory holds the program's bytes.
    pub is_loaded: bool,
    pub is_exported: bool,
}

impl Allocation {
    /// `length` is a whole number of blocks.
    pub fn new(driver: &Driver, length: usize, backing: &Backing) -> Outcome<Self> {
        let address = made(|address| driver.cuMemAddressReserve(address, length, BLOCK, 0, 0))?;
        let mut is_mapped = false;
        if let Err(error) = map(driver, address, length, backing, &mut is_mapped, |_| ()) {
            let _ = is_mapped.then(|| driver.cuMemUnmap(address, length));
            let _ = driver.cuMemAddressFree(address, length);
            return Err(error);
        }
        let blocks = vec![Block::default(); length / BLOCK];
        Ok(Self { address, blocks, is_mapped, is_loaded: true, is_exported: false })
    }

    pub fn length(&self) -> usize {
        self.blocks.len() * BLOCK
    }

    pub fn address_of(&self, block: usize) -> u64 {
        self.address + (block * BLOCK) as u64
    }

    /// The share of its blocks that count, in thousandths.
    pub fn share_of(&self, is_counted: impl Fn(&Block) -> bool) -> usize {
        1000 * self.blocks.iter().filter(|block| is_counted(block)).count() / self.blocks.len()
    }

    /// Puts GPU memory behind the addresses. The allocation is not loaded until that memory has been filled.
    pub fn map(&mut self, driver: &Driver, backing: &Backing, status: &Page) -> Outcome {
        let length = self.length() as u64;
        // The status page is updated at once, since a checkpoint from outside may come before the next call and count
        // this memory too.
        let count = |is_held| {
            if is_held {
                status.subtract(Field::DirectOffloaded, length)
            } else {
                status.add(Field::DirectOffloaded, length)
            }
        };
        map(driver, self.address, self.length(), backing, &mut self.is_mapped, count)
    }

    pub fn unmap(&mut self, driver: &Driver, status: &Page) -> Outcome {
        if self.is_mapped {
            driver.cuMemUnmap(self.address, self.length())?;
            status.add(Field::DirectOffloaded, self.length() as u64);
        }
        (self.is_mapped, self.is_loaded) = (false, false);
        Ok(())
    }

    pub fn set_rights(&self, driver: &Driver, device: c_int, rights: c_int) -> Outcome {
        driver.set_access(self.address, self.length(), &[Access { location: Location::of(device), rights }])
    }

    /// The allocation is always mapped here, since only the program frees, and only while the gate is open.
    pub fn free(self, driver: &Driver) -> Outcome {
        driver.cuMemUnmap(self.address, self.length())?;
        driver.cuMemAddressFree(self.address, self.length())
    }
}

fn map(
    driver: &Driver,
    address: u64,
    length: usize,
    backing: &Backing,
    is_mapped: &mut bool,
    count: impl Fn(bool),
) -> Outcome {
    if !*is_mapped {
        let handle = made(|handle| driver.cuMemCreate(handle, length, &backing.properties, 0))?;
        count(true);
        let mapped = driver.cuMemMap(address, length, 0, handle, 0).inspect_err(|_| count(false));
        *is_mapped = mapped.is_ok();
        // From here on the mapping alone keeps the memory.
        mapped.and(driver.cuMemRelease(handle))?;
    }
    let access = |device: &c_int| Access { location: Location::of(*device), rights: Access::READ_WRITE };
    driver.set_access(address, length, &backing.devices.iter().map(access).collect::<Vec<_>>())
}
