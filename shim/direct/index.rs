//! Which pointers are the engine's, and what the driver would say of them had it made the allocation itself.
//!
//! This is apart from the heap so that a question about a pointer never waits for an allocation.

use std::collections::BTreeMap;
use std::ffi::c_int;

use parking_lot::RwLock;

use super::driver::Owner;
use super::sharing::IpcTicket;

/// `CUpointer_attribute`.
const CONTEXT: c_int = 1;
pub const HOST_POINTER: c_int = 4;
pub const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const HAS_LEGACY_IPC: c_int = 10;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const HANDLE_KINDS: c_int = 14;
const MEMORY_BLOCK_ID: c_int = 20;
const CAN_DECOMPRESS: c_int = 21;

/// The driver's ids change with every restore, so the program gets the engine's, which start where those never reach.
const FIRST_ID: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub struct Facts {
    pub start: u64,
    /// As the program asked for it, and with the rest of its slot or last block.
    pub size: usize,
    pub room: usize,
    pub owner: Owner,
    /// Of its allocation, which small pointers share, and of the pointer itself.
    pub serial: u64,
    pub id: u64,
    pub imported: Option<IpcTicket>,
}

impl Facts {
    /// False in the rest of its room, which is mapped but not the program's.
    pub fn holds(&self, address: u64) -> bool {
        address - self.start < self.size as u64
    }

    /// # Safety
    /// The driver must just have written that attribute to `value`.
    pub unsafe fn correct(&self, attribute: c_int, value: *mut u8) {
        let word = match attribute {
            CONTEXT => self.owner.handle as u64,
            BUFFER_ID => FIRST_ID + self.id,
            RANGE_START => self.start,
            RANGE_SIZE => self.size as u64,
            MEMORY_BLOCK_ID => FIRST_ID + self.serial,
            CAN_DECOMPRESS | HAS_LEGACY_IPC | HANDLE_KINDS => {
                // SAFETY: the value fits in its first byte, which is its lowest.
                return unsafe { value.write((attribute != HANDLE_KINDS).into()) };
            }
            _ => return,
        };
        // SAFETY: each of these is 64 bits wide.
        unsafe { value.cast::<u64>().write_unaligned(word) };
    }
}

#[derive(Default)]
pub struct Index(RwLock<BTreeMap<u64, Facts>>);

impl Index {
    pub fn insert(&self, facts: Facts) {
        self.0.write().insert(facts.start, facts);
    }

    pub fn remove(&self, start: u64) {
        self.0.write().remove(&start);
    }

    pub fn remove_context(&self, id: u64) -> Vec<Facts> {
        self.0.write().extract_if(.., |_, facts| facts.owner.id == id).map(|(_, facts)| facts).collect()
    }

    /// The pointer whose room includes `address`.
    pub fn find(&self, address: u64) -> Option<Facts> {
        let facts = *self.0.read().range(..=address).next_back()?.1;
        (address - facts.start < facts.room as u64).then_some(facts)
    }
}
