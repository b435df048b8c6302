//! Puts blocks on the GPU, and finds those that do not have their digests there.

use std::ops::Range;

use super::BATCH;
use crate::abi::digest::{BLOCK, Digest};
use crate::shim::direct::driver::Outcome;
use crate::shim::direct::kernels::Packed;
use crate::shim::direct::ring::{Direction, Move, Ring, Transfer};

/// The last batch is unpacked and checked while the link is idle, so it is this short.
const LAST_BATCH: usize = 128;
/// About 2 ms of the GPU.
const BATCH_OF_ZEROS: usize = 4096;

#[derive(Default)]
pub struct Blocks {
    pub moves: Vec<Move>,
    /// One for each move.
    digests: Vec<Digest>,
}

#[derive(Default)]
pub struct Load {
    /// Only those that came out wrong are listed.
    pub zeros: Vec<u64>,
    pub through_ring: Blocks,
    /// Those in the helper's buffer.
    pub handed_over: Blocks,
}

/// A `Load` on its way.
pub struct Arrival<'a> {
    ring: &'a Ring<'a>,
    pub transfer: &'a Transfer<'a>,
    direction: Direction,
    blocks: &'a Blocks,
    /// How many of them have been checked.
    checked: usize,
    unchecked_zeros: Vec<u64>,
    wrong: Load,
}

impl Blocks {
    pub fn push(&mut self, block: Move, digest: Digest) {
        self.moves.push(block);
        self.digests.push(digest);
    }

    fn add_wrong(&mut self, ring: &Ring, moves: &[Move], digests: &[Digest]) -> Outcome {
        let addresses = Vec::from_iter(moves.iter().map(|it| it.device));
        let findings = ring.resources.kernels.digest(ring.driver, &addresses)?;
        for ((block, digest), found) in moves.iter().zip(digests).zip(findings) {
            if found.digest() != Some(*digest) {
                self.push(block.clone(), *digest);
            }
        }
        Ok(())
    }
}

impl Load {
    pub fn len(&self) -> usize {
        self.zeros.len() + self.through_ring.moves.len() + self.handed_over.moves.len()
    }

    /// `prepare` must map the blocks, clear the zeros, unpack what was handed over and allow every move. Returns the
    /// blocks that came out wrong.
    pub fn put(
        &self,
        ring: &Ring,
        key: &[u8],
        direction: Direction,
        prepare: impl FnOnce(&mut Arrival) -> Outcome,
    ) -> Outcome<Self> {
        let (blocks, mut wrong) = (&self.through_ring, Self::default());
        let alongside = |transfer: &Transfer| {
            ring.resources.kernels.set_key(ring.driver, key)?;
            let (checked, unchecked_zeros) = Default::default();
            let mut arrival = Arrival {
                ring,
                transfer,
                direction,
                blocks,
                checked,
                unchecked_zeros,
                wrong: Self::default(),
            };
            prepare(&mut arrival)?;
            arrival.check_zeros()?;
            arrival.wrong.through_ring.add_wrong(ring, &self.handed_over.moves, &self.handed_over.digests)?;
            while arrival.checked < blocks.moves.len() {
                arrival.check_batch()?;
            }
            wrong = arrival.wrong;
            Ok(())
        };
        // SAFETY: each block has a place of its own, and the heap is borrowed meanwhile.
        unsafe { ring.transfer(direction, &blocks.moves, alongside)? };
        Ok(wrong)
    }
}

impl Arrival<'_> {
    pub fn clear(&mut self, address: u64, blocks: usize) -> Outcome {
        self.unchecked_zeros.extend((address..).step_by(BLOCK).take(blocks));
        self.ring.driver.cuMemsetD8Async(address, 0, blocks * BLOCK, self.ring.resources.side_stream)
    }

    /// Checks what has arrived. Memory that was just freed is so slow to map that the checks would otherwise pile up.
    pub fn catch_up(&mut self) -> Outcome {
        if self.unchecked_zeros.len() >= BATCH_OF_ZEROS {
            self.check_zeros()?;
        }
        // This must not wait, since a lane may hold a move back until it is allowed its next one.
        let batch = self.next_batch();
        let has_arrived = !batch.is_empty() && batch.rev().all(|index| self.transfer.is_done(index));
        if has_arrived { self.check_batch() } else { Ok(()) }
    }

    fn check_zeros(&mut self) -> Outcome {
        let findings = self.ring.resources.kernels.digest(self.ring.driver, &self.unchecked_zeros)?;
        let wrong =
            self.unchecked_zeros.drain(..).zip(findings).filter(|(_, found)| found.digest().is_some());
        self.wrong.zeros.extend(wrong.map(|(address, _)| address));
        Ok(())
    }

    fn next_batch(&self) -> Range<usize> {
        let left = self.blocks.moves.len() - self.checked;
        self.checked..self.checked + (left / 2).clamp(LAST_BATCH, BATCH).min(left)
    }

    fn check_batch(&mut self) -> Outcome {
        let (batch, Blocks { moves, digests }) = (self.next_batch(), self.blocks);
        batch.clone().try_for_each(|index| self.transfer.wait_for(index))?;
        if self.direction == Direction::In {
            let packed = |it: &Move| {
                Some(Packed { block: it.device, source: it.device, layout: **it.layout.as_ref()? })
            };
            let packed = Vec::from_iter(moves[batch.clone()].iter().filter_map(packed));
            self.ring.resources.kernels.unpack(self.ring.driver, &packed)?;
        }
        self.checked = batch.end;
        self.wrong.through_ring.add_wrong(self.ring, &moves[batch.clone()], &digests[batch])
    }
}
