//! What passes between a shim and the helper, which fills a buffer on the GPU while the driver restores the shim's
//! context. There is one request for each connection:
//!
//! ```text
//! the buffer's size: u64  ->  the ring's descriptor  ->  (the ring runs)  ->  one byte  ->  the buffer's descriptor
//! 0: u64                  ->  one byte, once the helper has given up its context
//! ```
//!
//! Each descriptor comes with one byte. A helper that declines closes the connection.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::MmapRaw;

use super::digest::BLOCK;
use super::page::map_sealed;

/// Part of the socket's name, so that a shim never meets a helper of another version.
pub const VERSION: u32 = 1;
/// The request that has the helper leave the GPU.
pub const LEAVE: u64 = 0;
pub const SLOTS: usize = 24;
/// The slots' bytes, then a `Slot` for each.
pub const RING_BYTES: usize = (SLOTS + 1) * BLOCK;

#[repr(C, align(64))]
pub struct Slot {
    offset: AtomicU64,
    /// 0 while the shim may fill the slot.
    length: AtomicU64,
}

impl Slot {
    /// Asks for the slot's first bytes to be copied to this part of the buffer.
    pub fn submit(&self, place: &Range<u64>) {
        self.offset.store(place.start, Relaxed);
        self.length.store(place.end - place.start, Release);
    }

    pub fn submitted(&self) -> Option<Range<u64>> {
        let (length, offset) = (self.length.load(Acquire), self.offset.load(Relaxed));
        (length > 0).then(|| offset..offset.saturating_add(length))
    }

    pub fn free(&self) {
        self.length.store(0, Release);
    }
}

/// Memory that both have mapped, and the helper has pinned.
pub struct SharedRing(MmapRaw);

impl SharedRing {
    pub fn map(file: &File) -> io::Result<Self> {
        map_sealed(file, RING_BYTES).map(Self)
    }

    /// The address of a slot's 2 MiB.
    pub fn bytes_of(&self, slot: usize) -> usize {
        assert!(slot < SLOTS);
        self.0.as_mut_ptr() as usize + slot * BLOCK
    }

    pub fn slots(&self) -> &[Slot; SLOTS] {
        // SAFETY: the mapping is aligned, large enough and sealed against shrinking, and atomics may be written by
        // another process at any time.
        unsafe { &*self.0.as_ptr().add(SLOTS * BLOCK).cast() }
    }
}
