//! Takes the allocations that a scan has chosen off the GPUs, behind the shut gate.
//!
//! An allocation is unmapped only when each of its blocks is zeros or has a complete copy. So after a failure at any
//! call, this can be tried again, or undone by a reload.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::allocation::Allocation;
use super::block::{Block, HostCopy};
use super::{BATCH, Heap};
use crate::abi::cuda::CudaError;
use crate::abi::digest::{BLOCK, Finding};
use crate::abi::journal::{self, Phase};
use crate::abi::page::Field;
use crate::shim::direct::driver::Outcome;
use crate::shim::direct::ring::{Direction, Move, Ring};
use crate::shim::memory::pool::BlockCache;

/// A command has them all detach first, so this passes only when that command has died.
const IMPORTERS_DETACH: Duration = Duration::from_secs(2);

impl Heap {
    /// Other processes or the CPU may have written to shared memory since the scan, for as long as they had it mapped.
    pub(super) fn rescan_shared(&mut self) -> Outcome {
        let status = self.status;
        self.detach()?;
        self.tables.sharing.wait_for_importers_to_detach(IMPORTERS_DETACH)?;
        if !std::mem::take(&mut self.may_have_stale_digests) {
            return Ok(());
        }
        status
            .timed(Phase::Digest, || self.digest(Allocation::is_shared))
            .and_then(|()| self.find_places())
            .inspect_err(|_| self.may_have_stale_digests = true)
    }

    /// The gate must have been shut since the last `scan`.
    pub fn offload(&mut self) -> Outcome {
        self.rescan_shared()?;
        let (status, is_streamed) = (self.status, self.status.is_streamed());
        let mut count = |field, bytes: fn(&Block) -> usize| {
            let leaving = self.moved().filter(|allocation| allocation.is_leaving);
            status.set(field, leaving.flat_map(|it| &it.blocks).map(bytes).sum::<usize>() as u64);
        };
        status.clear_direct_cycle();
        count(Field::DirectImageBytes, |_| BLOCK);
        count(Field::DirectZeroBytes, |block| if block.has_data() { 0 } else { BLOCK });
        count(Field::DirectUnchangedBytes, |block| block.saved().map_or(0, |_| BLOCK));
        count(Field::DirectPackedBytes, |block| block.copy.as_ref().map_or(0, |copy| copy.place.len()));
        if is_streamed {
            status.set(Field::DirectUnchangedBytes, 0);
        }
        status.set(Field::DirectNeeds, 0);
        self.copy_out(if is_streamed { 0..0 } else { 0..usize::MAX }, true)
    }

    /// Copies the unsaved blocks whose places start in `window`.
    pub(super) fn copy_out(&mut self, window: Range<usize>, unmaps: bool) -> Outcome {
        let (status, began) = (self.status, journal::now());
        let copies = self.blocks().filter_map(|block| block.copy.as_ref()).filter(|copy| !copy.is_complete);
        let places = copies.map(|copy| &copy.place).filter(|place| window.contains(&place.start));
        let pages = places.flat_map(BlockCache::pages_of).collect();
        let mut unbacked = self.block_cache.commit(pages);
        let nodes: Vec<_> = self.contexts.values().map(|context| context.resources.numa_node).collect();
        if nodes.iter().any(|node| *node != nodes[0]) {
            self.block_cache.place_near_writers();
        }
        status.record((Phase::Pool, began..journal::now()));
        self.on_each_link(Field::DirectOutNanos, |ring, cache, all| {
            copy_out(ring, cache, all, unbacked.clone(), &window, unmaps)
        })
        .inspect_err(|_| {
            // Pages that got no copy must count against the host's memory again next time.
            let saved = self.blocks().filter_map(|block| block.saved());
            saved
                .flat_map(|copy| BlockCache::pages_of(&copy.place))
                .for_each(|page| _ = unbacked.remove(&page));
            self.block_cache.empty(unbacked);
        })
    }

    /// Marks every block's copy as lost. Each block keeps its place.
    pub fn forget_copies(&mut self) {
        self.blocks().filter_map(|block| block.copy.as_mut()).for_each(|copy| copy.is_complete = false);
    }

    pub fn is_offloaded(&self) -> bool {
        self.allocations.values().any(|allocation| !allocation.is_loaded)
    }

    /// The copy of each block that is off the GPU and not zeros, by their addresses there.
    pub fn offloaded_copies(&self) -> Vec<(u64, HostCopy)> {
        let mut copies = Vec::new();
        for allocation in self.allocations.values().filter(|allocation| !allocation.is_loaded) {
            let copy =
                |(index, block): (_, &Block)| Some((allocation.address_of(index), block.saved()?.clone()));
            copies.extend(allocation.blocks.iter().enumerate().filter_map(copy));
        }
        copies.sort_by_key(|(address, _)| *address);
        copies
    }
}

fn copy_out(
    ring: &Ring,
    cache: &BlockCache,
    mut allocations: Vec<&mut Allocation>,
    mut unbacked: BTreeSet<usize>,
    window: &Range<usize>,
    unmaps: bool,
) -> Outcome {
    // The driver's checkpoint waits for freed memory to be scrubbed, so what can go soonest goes first.
    allocations.sort_by_cached_key(|allocation| allocation.share_of(Block::is_unsaved));
    let (mut moves, mut digests, mut plan) = (Vec::new(), Vec::new(), Vec::<(Vec<_>, Range<usize>)>::new());
    for allocation in allocations {
        let first = moves.len();
        for (index, block) in allocation.blocks.iter().enumerate().filter(|(_, block)| block.is_unsaved()) {
            let copy =
                block.copy.as_ref().filter(|_| allocation.is_loaded).ok_or(CudaError::ILLEGAL_STATE)?;
            if !window.contains(&copy.place.start) {
                // It would be unmapped without a copy.
                if unmaps { return Err(CudaError::ILLEGAL_STATE) } else { continue }
            }
            let pages: Vec<_> =
                BlockCache::pages_of(&copy.place).filter(|page| unbacked.remove(page)).collect();
            let pages = pages.first().map_or(0..0, |first| *first..first + pages.len());
            let unbacked = cache.addresses_of_pages(&pages);
            digests.push(block.found);
            moves.push(Move { unbacked, ..copy.as_move(allocation.address_of(index), cache) });
        }
        // A few at a time, since each check takes about a millisecond.
        match plan.last_mut().filter(|(_, group)| (1..BATCH).contains(&group.len())) {
            Some((allocations, group)) => {
                allocations.push(allocation);
                group.end = moves.len();
            }
            None => plan.push((vec![allocation], first..moves.len())),
        }
    }
    // SAFETY: each block has a place of its own, and the heap is borrowed meanwhile.
    unsafe {
        ring.transfer(Direction::Out, &moves, |transfer| {
            transfer.allow(moves.len());
            for (allocations, group) in plan {
                group.clone().try_for_each(|index| transfer.wait_for(index))?;
                // A block that something wrote to since the scan could never pass its restore's check.
                let copied: Vec<_> = moves[group.clone()].iter().map(|it| it.device).collect();
                let findings = ring.resources.kernels.digest(ring.driver, &copied)?;
                if !findings.into_iter().map(Finding::digest).eq(digests[group].iter().copied()) {
                    return Err(CudaError::INVALID_IMAGE);
                }
                for allocation in allocations {
                    let copies = allocation.blocks.iter_mut().filter_map(|block| block.copy.as_mut());
                    copies.for_each(|copy| copy.is_complete |= window.contains(&copy.place.start));
                    if unmaps {
                        allocation.is_loaded = false;
                        allocation.give_up_memory(ring.driver, ring.status)?;
                    }
                }
            }
            Ok(())
        })
    }
}
