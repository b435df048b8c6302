//! Brings the heap back onto the GPUs, behind the shut gate.
//!
//! An allocation counts as loaded only when each of its blocks has the digest that it left with. So after a failure at
//! any call, this can be tried again.

use std::collections::BTreeMap;
use std::ops::Range;

use super::allocation::Allocation;
use super::block::Block;
use super::{BATCH, Depth, Heap};
use crate::abi::cuda::CudaError;
use crate::abi::digest::{BLOCK, Digest};
use crate::abi::page::{Field, Note};
use crate::shim::direct::driver::{Handle, Outcome};
use crate::shim::direct::ring::{Direction, Move, Ring, Transfer};
use crate::shim::memory::pool::BlockCache;
use crate::shim::sys::log::{log, note};

impl Heap {
    /// Reloads whatever is offloaded. After a failure, it gives up the memory that it has not filled.
    pub fn reload(&mut self) -> Outcome {
        if self.status.is_streamed() { Err(CudaError::NOT_FOUND) } else { self.reload_part(0..usize::MAX) }
    }

    /// Reloads the blocks whose places end in `window`. The first window also clears the zeros, and the last, which
    /// has no end, finishes.
    pub(super) fn reload_part(&mut self, window: Range<usize>) -> Outcome {
        if window.start == 0 {
            self.status.set(Field::DirectInBytes, 0);
        }
        self.follow_devices()?;
        self.restore_preemption()?;
        let key = self.key.clone();
        self.on_each_link(Field::DirectInNanos, |ring, cache, allocations| {
            let mut offloaded: Vec<_> = allocations.into_iter().filter(|it| !it.is_loaded).collect();
            let Ring { driver, resources, status, .. } = ring;
            reload(ring, cache, &key, &mut offloaded, &window).inspect_err(|_| {
                // Work that met an unmapped address would cost the program its context.
                if driver.within(ring.context, || resources.wait_until_idle(driver)).is_ok() {
                    offloaded
                        .into_iter()
                        .for_each(|allocation| _ = allocation.give_up_memory(driver, status));
                }
            })
        })?;
        self.status.withdraw(Note::CopyDamaged);
        Ok(())
    }

    /// Has the next `offload` take off what is off now, and no more.
    pub fn leave_as_now(&mut self) {
        self.depth = Depth::KeepContext { bytes: 0 };
        self.moved().for_each(|allocation| allocation.is_leaving = !allocation.is_loaded);
    }

    /// The GPU memory that each context lacks.
    pub fn lacking(&mut self) -> BTreeMap<Handle, u64> {
        let mut lacking: BTreeMap<_, _> = self.contexts.keys().map(|context| (*context, 0)).collect();
        for allocation in self.moved().filter(|allocation| allocation.memory.is_none()) {
            *lacking.entry(allocation.copier).or_default() += allocation.gpu_bytes();
        }
        lacking
    }

    /// Frees the block cache if `CUWAKE_AFTER_RESTORE` asks for that. Called just before the gate opens after a
    /// restore.
    pub fn finish_restore(&mut self) {
        if self.block_cache.release_if_asked() {
            self.blocks().for_each(|block| *block = Block::default());
        }
    }
}

/// Blocks to put on the GPU.
#[derive(Default)]
struct Load {
    zeros: Vec<u64>,
    moves: Vec<Move>,
    /// One for each move.
    digests: Vec<Digest>,
}

fn reload(
    ring: &Ring,
    cache: &BlockCache,
    key: &[u8],
    offloaded: &mut [&mut Allocation],
    window: &Range<usize>,
) -> Outcome {
    // Those with most to copy for their size come first, so that the link never waits for a mapping.
    offloaded.sort_by_cached_key(|allocation| std::cmp::Reverse(allocation.share_of(Block::has_data)));
    let (mut load, mut counts, clears) = (Load::default(), Vec::new(), window.start == 0);
    for allocation in &*offloaded {
        let before = load.moves.len();
        for (index, block) in allocation.blocks.iter().enumerate() {
            let address = allocation.address_of(index);
            let Some(digest) = block.found else {
                load.zeros.extend(clears.then_some(address));
                continue;
            };
            let copy = block.saved().ok_or(CudaError::ILLEGAL_STATE)?;
            if window.contains(&(copy.place.end - 1)) {
                load.moves.push(copy.as_move(address, cache));
                load.digests.push(digest);
            }
        }
        counts.push(load.moves.len() - before);
    }
    let wrong = load.put(ring, key, Direction::In, |transfer| {
        for (allocation, count) in offloaded.iter_mut().zip(counts) {
            allocation.map_for_copy(ring.driver, ring.status)?;
            transfer.allow(count);
            // The driver does not promise that new memory is zeros.
            let mut address = allocation.address_of(0);
            for run in allocation.blocks.chunk_by(|a, b| a.has_data() == b.has_data()) {
                if clears && !run[0].has_data() {
                    clear(ring, address, run.len())?;
                }
                address += (run.len() * BLOCK) as u64;
            }
        }
        Ok(())
    })?;
    if wrong.len() > 0 {
        log!(Warn, "{} blocks came back wrong, and are copied again", wrong.len());
        ring.status.add(Field::BlocksCopiedAgain, wrong.len() as u64);
        let still_wrong = wrong.put(ring, key, Direction::InUnpacked, |transfer| {
            transfer.allow(wrong.moves.len());
            wrong.zeros.iter().try_for_each(|address| clear(ring, *address, 1))
        })?;
        if still_wrong.len() > 0 {
            note(ring.status, Note::CopyDamaged);
            return Err(CudaError::INVALID_IMAGE);
        }
    }
    offloaded.iter_mut().for_each(|allocation| allocation.is_loaded = window.end == usize::MAX);
    Ok(())
}

fn clear(ring: &Ring, address: u64, blocks: usize) -> Outcome {
    ring.driver.cuMemsetD8Async(address, 0, blocks * BLOCK, ring.resources.side_stream)
}

impl Load {
    fn len(&self) -> usize {
        self.zeros.len() + self.moves.len()
    }

    /// `prepare` must map the blocks, clear the zeros and allow every move. Returns the blocks that came out wrong.
    fn put(
        &self,
        ring: &Ring,
        key: &[u8],
        direction: Direction,
        prepare: impl FnOnce(&Transfer) -> Outcome,
    ) -> Outcome<Self> {
        let (driver, kernels, mut wrong) = (ring.driver, &ring.resources.kernels, Self::default());
        let alongside = |transfer: &Transfer| {
            prepare(transfer)?;
            kernels.set_key(driver, key)?;
            let findings = self.zeros.iter().zip(kernels.digest(driver, &self.zeros)?);
            wrong
                .zeros
                .extend(findings.filter(|(_, found)| found.digest().is_some()).map(|(address, _)| address));
            for (first, batch) in (0..).step_by(BATCH).zip(self.moves.chunks(BATCH)) {
                (first..first + batch.len()).try_for_each(|index| transfer.wait_for(index))?;
                if direction == Direction::In {
                    let packed = batch.iter().filter_map(|it| Some((it.device, **it.layout.as_ref()?)));
                    kernels.unpack(driver, &Vec::from_iter(packed))?;
                }
                let findings = kernels.digest(driver, &Vec::from_iter(batch.iter().map(|it| it.device)))?;
                for ((block, digest), found) in batch.iter().zip(&self.digests[first..]).zip(findings) {
                    if found.digest() != Some(*digest) {
                        wrong.moves.push(block.clone());
                        wrong.digests.push(*digest);
                    }
                }
            }
            Ok(())
        };
        // SAFETY: each block has a place of its own, and the heap is borrowed meanwhile.
        unsafe { ring.transfer(direction, &self.moves, alongside)? };
        Ok(wrong)
    }
}
