//! Which addresses are the engine's, and what the driver would say of them had it made the allocation itself.
//!
//! This is apart from the heap so that a question about a pointer never waits for an allocation.

use std::collections::BTreeMap;
use std::ffi::c_int;

use parking_lot::RwLock;

use super::driver::{Driver, Handle};
use crate::abi::digest::BLOCK;

/// `CUpointer_attribute`.
const CONTEXT: c_int = 1;
pub const HOST_POINTER: c_int = 4;
pub const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const RANGE_SIZE: c_int = 12;
const MEMORY_BLOCK_ID: c_int = 20;
const CAN_DECOMPRESS: c_int = 21;

#[derive(Clone, Copy)]
pub struct Facts {
    pub start: u64,
    /// As the program asked for it.
    pub size: usize,
    context: Handle,
    /// The two ids are those of the first mapping, since every restore makes a new one.
    buffer_id: u64,
    memory_block_id: u64,
}

impl Facts {
    /// False in the rest of the last block, which is mapped but not the program's.
    pub fn holds(&self, address: u64) -> bool {
        address - self.start < self.size as u64
    }

    /// # Safety
    /// The driver must just have written that attribute to `value`.
    pub unsafe fn correct(&self, attribute: c_int, value: *mut u8) {
        let word = match attribute {
            CONTEXT => self.context as u64,
            BUFFER_ID => self.buffer_id,
            RANGE_SIZE => self.size as u64,
            MEMORY_BLOCK_ID => self.memory_block_id,
            // SAFETY: a boolean's first byte is its lowest.
            CAN_DECOMPRESS => return unsafe { value.write(1) },
            _ => return,
        };
        // SAFETY: each of these is 64 bits wide.
        unsafe { value.cast::<u64>().write_unaligned(word) };
    }
}

#[derive(Default)]
pub struct Index(RwLock<BTreeMap<u64, Facts>>);

impl Index {
    pub fn insert(&self, driver: &Driver, start: u64, size: usize, context: Handle) {
        let [buffer_id, memory_block_id] = [BUFFER_ID, MEMORY_BLOCK_ID].map(|attribute| {
            let mut id = 0u64;
            // SAFETY: both are 64 bits wide.
            let _ = unsafe { driver.cuPointerGetAttribute((&raw mut id).cast(), attribute, start) };
            id
        });
        self.0.write().insert(start, Facts { start, size, context, buffer_id, memory_block_id });
    }

    pub fn remove(&self, start: u64) {
        self.0.write().remove(&start);
    }

    /// The allocation whose blocks include `address`.
    pub fn find(&self, address: u64) -> Option<Facts> {
        let facts = *self.0.read().range(..=address).next_back()?.1;
        (address - facts.start < facts.size.next_multiple_of(BLOCK) as u64).then_some(facts)
    }
}
