//! Reloads from a copy of the block cache that a command has put on the GPU, while the cache itself is in a store.

use std::os::fd::OwnedFd;

use super::allocation::Allocation;
use super::{Heap, handover};
use crate::abi::cuda::CudaError;
use crate::abi::digest::BLOCK;
use crate::abi::protocol::Window;
use crate::abi::units::MIB;
use crate::shim::direct::driver::{Outcome, made};
use crate::shim::direct::overlap::Handover;
use crate::shim::direct::ring::Ring;
use crate::shim::memory::pool::BlockCache;

/// What stays free beside the buffer, for the driver's page tables.
const SPARE: u64 = 64 * MIB;

impl Heap {
    /// Returns the window that loads all of it.
    pub fn accept_preloaded(&mut self, buffer: OwnedFd) -> Outcome<Window> {
        let [context] = Vec::from_iter(self.contexts.keys().copied())[..] else {
            return Err(CudaError::NOT_SUPPORTED);
        };
        let length = self.block_cache.addresses().len();
        let mut handover = Handover::new(buffer, length as u64);
        handover.is_whole_cache = true;
        self.handovers = [(context, Some(handover))].into();
        Ok(Window { start: 0, end: (length / BLOCK) as u32 })
    }
}

/// Lists in `handover` the blocks of as many allocations as fit beside its buffer. The others' blocks are copied from the
/// buffer into the cache, and go back through the ring once the buffer is freed.
pub fn divide(
    ring: &Ring,
    cache: &BlockCache,
    offloaded: &[&mut Allocation],
    handover: &mut Handover,
) -> Outcome {
    let Ring { driver, resources, .. } = ring;
    let free = made(|free| driver.cuMemGetInfo_v2(free, &mut 0))? as u64;
    let (mut needed, mut left_over) = (SPARE, Vec::new());
    for allocation in offloaded {
        needed += allocation.gpu_bytes();
        for (index, block) in allocation.blocks.iter().enumerate() {
            match block.saved().map(|copy| &copy.place) {
                Some(place) if needed > free => left_over.push(place),
                Some(place) => _ = handover.offsets.insert(allocation.address_of(index), place.start as u64),
                None => {}
            }
        }
    }
    if left_over.is_empty() {
        return Ok(());
    }
    handover::with_mapped(ring, handover, |start| {
        left_over.into_iter().try_for_each(|place| {
            let (host, device) = (cache.addresses_of(place).start, start + place.start as u64);
            // SAFETY: the place lies in the cache, which is borrowed until the stream has been waited for.
            unsafe { driver.cuMemcpyDtoHAsync_v2(host, device, place.len(), resources.side_stream) }
        })
    })
}
