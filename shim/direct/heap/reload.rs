//! Brings the heap back onto the GPUs, behind the shut gate.
//!
//! An allocation counts as loaded only when each of its blocks has the digest that it left with. So after a failure at
//! any call, this can be tried again.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

use super::allocation::Allocation;
use super::block::Block;
use super::load::{Arrival, Load};
use super::room::{Room, wait_until_free};
use super::{BATCH, Depth, Heap, handover, preloaded};
use crate::abi::cuda::CudaError;
use crate::abi::digest::BLOCK;
use crate::abi::page::{Field, Note};
use crate::shim::direct::driver::{Handle, Outcome, made};
use crate::shim::direct::overlap::{self, Handover};
use crate::shim::direct::ring::{Direction, Ring};
use crate::shim::memory::pool::BlockCache;
use crate::shim::sys::log::{log, note};

/// The moves that keep the link busy while the helper's buffer is unpacked.
const LEAD: usize = 3 * BATCH;

impl Heap {
    /// Reloads whatever is offloaded. After a failure, it gives up the memory that it has not filled.
    pub fn reload(&mut self, room: Room) -> Outcome {
        if self.status.is_streamed() {
            return Err(CudaError::NOT_FOUND);
        }
        // After a stream, whose figures would be lost.
        if !self.is_offloaded() {
            return self.follow_devices();
        }
        let had_help = !self.handovers.is_empty();
        match self.reload_part(0..usize::MAX, room) {
            Err(error) if had_help => {
                log!(Info, "the restore goes on without the helper's blocks: {error}");
                // A slow helper may still have its buffer.
                std::thread::sleep(overlap::PATIENCE);
                self.reload_part(0..usize::MAX, room)
            }
            outcome => outcome,
        }
    }

    /// Reloads the blocks whose places end in `window`. The first window also clears the zeros, and the last, which
    /// has no end, finishes.
    pub(super) fn reload_part(&mut self, window: Range<usize>, room: Room) -> Outcome {
        let handovers = Mutex::new(std::mem::take(&mut self.handovers));
        if window.start == 0 {
            self.status.set(Field::DirectInBytes, 0);
            self.status.set(Field::OverlappedBytes, 0);
        }
        self.follow_devices()?;
        let key = self.key.clone();
        self.on_each_link(Field::DirectInNanos, |ring, cache, allocations| {
            let mut offloaded: Vec<_> = allocations.into_iter().filter(|it| !it.is_loaded).collect();
            let Ring { driver, resources, status, .. } = ring;
            let handover = handovers.lock().remove(&ring.context).flatten();
            let reload = Reload { ring, cache, key: &key, window: &window, room };
            reload.run(&mut offloaded, handover).inspect_err(|_| {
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

    /// Fails unless each of its GPUs has that much free.
    pub fn check_room(&self, bytes: u64) -> Outcome {
        self.contexts.keys().try_for_each(|context| {
            let free =
                self.driver.within(*context, || made(|free| self.driver.cuMemGetInfo_v2(free, &mut 0)))?;
            if free as u64 >= bytes { Ok(()) } else { Err(CudaError::OUT_OF_MEMORY) }
        })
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

/// One context's.
struct Reload<'a> {
    ring: &'a Ring<'a>,
    cache: &'a BlockCache,
    key: &'a [u8],
    window: &'a Range<usize>,
    room: Room,
}

impl Reload<'_> {
    fn run(&self, offloaded: &mut [&mut Allocation], mut handover: Option<Handover>) -> Outcome {
        let Self { ring, key, window, cache, .. } = *self;
        offloaded.sort_by_cached_key(|allocation| allocation.reload_order());
        let mut has_copies = true;
        if let Some(handover) = handover.as_mut().filter(|it| it.is_whole_cache) {
            ring.driver.within(ring.context, || preloaded::divide(ring, cache, offloaded, handover))?;
            has_copies = false;
        }
        let (load, counts) = self.list(offloaded, handover.as_ref())?;
        let wrong = load.put(ring, key, Direction::In, |arrival| {
            let transfer = arrival.transfer;
            let map = || self.map(arrival, offloaded, &counts, &load, handover);
            // The last mapping has to wait until the driver has cleared nearly all that was freed.
            if self.room == Room::BeingCleared { transfer.while_clearing(map) } else { map() }
        })?;
        if wrong.len() > 0 && !has_copies {
            return Err(CudaError::INVALID_IMAGE);
        } else if wrong.len() > 0 {
            log!(Warn, "{} blocks came back wrong, and are copied again", wrong.len());
            ring.status.add(Field::BlocksCopiedAgain, wrong.len() as u64);
            let still_wrong = wrong.put(ring, key, Direction::InUnpacked, |arrival| {
                arrival.transfer.allow(wrong.through_ring.moves.len());
                wrong.zeros.iter().try_for_each(|address| arrival.clear(*address, 1))
            })?;
            if still_wrong.len() > 0 {
                note(ring.status, Note::CopyDamaged);
                return Err(CudaError::INVALID_IMAGE);
            }
        }
        offloaded.iter_mut().for_each(|allocation| allocation.is_loaded = window.end == usize::MAX);
        Ok(())
    }

    /// Also returns how many of each allocation's blocks go each way.
    fn list(
        &self,
        offloaded: &[&mut Allocation],
        handover: Option<&Handover>,
    ) -> Outcome<(Load, Vec<Counts>)> {
        let (mut load, mut all_counts) = (Load::default(), Vec::new());
        for allocation in offloaded {
            let mut counts = Counts::default();
            for (index, block) in allocation.blocks.iter().enumerate() {
                let address = allocation.address_of(index);
                let Some(digest) = block.found else { continue };
                let copy = block.saved().ok_or(CudaError::ILLEGAL_STATE)?;
                if self.window.contains(&(copy.place.end - 1)) {
                    let (blocks, count) = match handover.is_some_and(|it| it.offsets.contains_key(&address)) {
                        true => (&mut load.handed_over, &mut counts.handed_over),
                        false => (&mut load.through_ring, &mut counts.through_ring),
                    };
                    blocks.push(copy.as_move(address, self.cache), digest);
                    *count += 1;
                }
            }
            all_counts.push(counts);
        }
        Ok((load, all_counts))
    }

    /// Maps every allocation, clears its zeros and lets the ring fill it. The helper's buffer is unpacked as soon as the
    /// link has enough to do, or its memory is needed.
    fn map(
        &self,
        arrival: &mut Arrival,
        offloaded: &mut [&mut Allocation],
        counts: &[Counts],
        load: &Load,
        handover: Option<Handover>,
    ) -> Outcome {
        let reserve = self.room.reserve(self.ring.driver)?;
        let mut next = 0;
        if let Some(handover) = handover {
            let helped = counts.iter().rposition(|counts| counts.handed_over > 0).map_or(0, |last| last + 1);
            let mut unmapped: u64 = offloaded[helped..].iter().map(|it| it.gpu_bytes()).sum();
            let mut allowed = 0;
            // The ring's first blocks are in the last allocation that was helped.
            next = counts
                .iter()
                .position(|counts| counts.through_ring > 0)
                .map_or(helped, |first| first.min(helped));
            let helped_only = 0..next;
            while let Some(allocation) = offloaded.get_mut(next) {
                unmapped -= if next < helped { 0 } else { allocation.gpu_bytes() };
                if next >= helped && (allowed >= LEAD || unmapped < handover.length) {
                    break;
                }
                self.map_one(arrival, allocation, counts[next].through_ring, reserve)?;
                (allowed, next) = (allowed + counts[next].through_ring, next + 1);
            }
            offloaded[helped_only].iter_mut().try_for_each(|it| self.map_one(arrival, it, 0, reserve))?;
            handover::unpack(self.ring, handover, &load.handed_over.moves)?;
        }
        let mut rest = offloaded.iter_mut().zip(counts).skip(next);
        rest.try_for_each(|(allocation, counts)| {
            self.map_one(arrival, allocation, counts.through_ring, reserve)
        })
    }

    fn map_one(
        &self,
        arrival: &mut Arrival,
        allocation: &mut Allocation,
        moves: usize,
        reserve: Option<usize>,
    ) -> Outcome {
        let Ring { driver, status, .. } = self.ring;
        if let Some(reserve) = reserve.filter(|_| allocation.memory.is_none()) {
            wait_until_free(driver, status, allocation.gpu_bytes() as usize + reserve)?;
        }
        allocation.map_for_copy(driver, status)?;
        arrival.transfer.allow(moves);
        // The driver does not promise that new memory is zeros.
        let mut address = allocation.address_of(0);
        for run in allocation.blocks.chunk_by(|a, b| a.has_data() == b.has_data()) {
            if self.window.start == 0 && !run[0].has_data() {
                arrival.clear(address, run.len())?;
            }
            address += (run.len() * BLOCK) as u64;
        }
        arrival.catch_up()
    }
}

#[derive(Default)]
struct Counts {
    through_ring: usize,
    handed_over: usize,
}
