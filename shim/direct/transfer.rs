//! Offloads the heap from the GPU and reloads it. All of this runs behind the shut gate, on an idle GPU.
//!
//! An allocation is unmapped only when each of its blocks is zeros or has a current copy. It counts as loaded again
//! only when every byte has arrived. So after a failure at any call, either direction can be tried again.

use std::time::Instant;

use super::allocation::{Allocation, Block};
use super::driver::{Handle, Outcome};
use super::heap::{Context, Heap};
use super::ring::{Direction, Move, Ring};
use crate::abi::cuda::CudaError;
use crate::abi::digest::BLOCK;
use crate::abi::journal::{self, Phase};
use crate::abi::page::Field;

impl Heap {
    fn allocations(&mut self) -> impl Iterator<Item = &mut Allocation> {
        self.contexts.values_mut().flat_map(|context| context.allocations.values_mut())
    }

    fn blocks(&mut self) -> impl Iterator<Item = &mut Block> {
        self.allocations().flat_map(|allocation| &mut allocation.blocks)
    }

    /// Digests every block and finds it a page if it needs one. This changes nothing that the program can see.
    pub fn scan(&mut self) -> Outcome {
        let status = self.status;
        status.timed(Phase::Digest, || self.digest())?;
        status.timed(Phase::Pool, || self.find_pages())
    }

    fn digest(&mut self) -> Outcome {
        let driver = self.driver;
        self.free_ended_contexts();
        self.deferred_frees.drain(..).for_each(|freed| _ = freed.release(driver));
        for (handle, Context { resources, allocations, .. }) in &mut self.contexts {
            let addresses = allocations.values().flat_map(|allocation| {
                (0..allocation.blocks.len()).map(|block| allocation.address_of(block))
            });
            let findings = driver
                .within(*handle, || resources.digest(driver, &self.key, &addresses.collect::<Vec<_>>()))?;
            let blocks = allocations.values_mut().flat_map(|allocation| &mut allocation.blocks);
            for (block, finding) in blocks.zip(findings) {
                block.found = finding.digest();
                if let Some(page) = block.page.take_if(|_| block.found.is_none()) {
                    block.saved = None;
                    self.block_cache.give_back(page);
                }
            }
        }
        Ok(())
    }

    fn find_pages(&mut self) -> Outcome {
        let lacks_page = |block: &&mut Block| block.found.is_some() && block.page.is_none();
        let count = self.blocks().filter(lacks_page).count();
        let granted = self.block_cache.take(count).ok_or(CudaError::OUT_OF_MEMORY)?;
        self.blocks().filter(lacks_page).zip(granted.pages).for_each(|(block, page)| block.page = Some(page));
        self.blocks().filter(|_| granted.lost_copies).for_each(|block| block.saved = None);
        self.status.set(Field::DirectNeeds, self.block_cache.use_free_pages());
        Ok(())
    }

    /// Copies the changed blocks to the host and unmaps every allocation. The gate must have been shut since the last
    /// `scan`.
    pub fn offload(&mut self) -> Outcome {
        let (status, began) = (self.status, journal::now());
        let mut bytes = |is_counted: fn(&Block) -> bool| {
            (self.blocks().filter(|block| is_counted(block)).count() * BLOCK) as u64
        };
        status.clear_direct_cycle();
        status.set(Field::DirectImageBytes, bytes(|_| true));
        status.set(Field::DirectZeroBytes, bytes(|block| block.found.is_none()));
        status.set(Field::DirectUnchangedBytes, bytes(|block| block.found.is_some() && !block.is_unsaved()));

        let pages: Vec<_> = self.blocks().filter_map(|block| block.page).collect();
        let mut unbacked: Vec<_> =
            pages.into_iter().filter(|page| !self.block_cache.is_resident(*page)).collect();
        unbacked.sort_unstable();
        self.block_cache.commit();
        status.set(Field::DirectNeeds, 0);
        status.record((Phase::Pool, began..journal::now()));
        self.in_each_context(Field::DirectOutNanos, |heap, handle| heap.offload_context(handle, &unbacked))
            .inspect_err(|_| {
                // Pages that got no copy must count against the host's memory again next time.
                let unused =
                    self.blocks().filter(|block| block.saved.is_none()).filter_map(|block| block.page);
                let unused: Vec<_> = unused.filter(|page| unbacked.binary_search(page).is_ok()).collect();
                self.block_cache.empty(unused);
            })
    }

    fn offload_context(&mut self, handle: Handle, unbacked: &[usize]) -> Outcome {
        let Self { driver, status, block_cache, .. } = self;
        let Some(Context { resources, allocations, .. }) = self.contexts.get_mut(&handle) else {
            return Ok(());
        };
        // The driver's checkpoint waits for freed memory to be scrubbed, so what can go soonest goes first.
        let mut in_order: Vec<_> = allocations.values_mut().collect();
        in_order.sort_by_cached_key(|allocation| allocation.share_of(Block::is_unsaved));
        let (mut moves, mut plan) = (Vec::new(), Vec::new());
        for allocation in in_order {
            let first = moves.len();
            for index in 0..allocation.blocks.len() {
                let (device, block) = (allocation.address_of(index), &mut allocation.blocks[index]);
                if block.is_unsaved() {
                    let page = block.page.ok_or(CudaError::ILLEGAL_STATE)?;
                    block.saved = None;
                    moves.push(Move {
                        device,
                        host: block_cache.address(page),
                        is_unbacked: unbacked.binary_search(&page).is_ok(),
                    });
                }
            }
            plan.push((allocation, first..moves.len()));
        }

        let ring = Ring { driver, context: handle, resources, workers: self.pool.workers(), status };
        // SAFETY: each block has a page of its own, and the heap is borrowed meanwhile.
        unsafe {
            ring.transfer(Direction::Out, &moves, |transfer| {
                transfer.allow(moves.len());
                for (allocation, mut own_moves) in plan {
                    own_moves.try_for_each(|index| transfer.wait_for(index))?;
                    allocation.blocks.iter_mut().for_each(|block| block.saved = block.found);
                    allocation.unmap(driver, status)?;
                }
                Ok(())
            })
        }
    }

    /// Reloads whatever is offloaded. After a failure, it unmaps the memory that it has not filled.
    pub fn reload(&mut self) -> Outcome {
        self.status.set(Field::DirectInBytes, 0);
        let driver = self.driver;
        self.in_each_context(Field::DirectInNanos, Self::reload_context).inspect_err(|_| {
            for (handle, Context { resources, allocations, .. }) in &mut self.contexts {
                // Work that met an unmapped address would cost the program its context.
                if driver.within(*handle, || resources.wait_until_idle(driver)).is_ok() {
                    allocations
                        .values_mut()
                        .filter(|allocation| !allocation.is_loaded)
                        .for_each(|allocation| _ = allocation.unmap(driver, self.status));
                }
            }
        })
    }

    fn reload_context(&mut self, handle: Handle) -> Outcome {
        let backing = self.backing(handle)?;
        let Self { driver, status, block_cache, .. } = self;
        let Some(Context { resources, allocations, .. }) = self.contexts.get_mut(&handle) else {
            return Ok(());
        };
        let data_blocks =
            |allocation: &Allocation| allocation.blocks.iter().filter(|block| block.found.is_some()).count();
        let mut offloaded: Vec<_> =
            allocations.values_mut().filter(|allocation| !allocation.is_loaded).collect();
        // Those with most to copy for their size come first, so that the link never waits for a mapping.
        offloaded.sort_by_cached_key(|allocation| {
            std::cmp::Reverse(allocation.share_of(|block| block.found.is_some()))
        });
        let mut moves = Vec::new();
        for allocation in &offloaded {
            for (index, block) in
                allocation.blocks.iter().enumerate().filter(|(_, block)| block.found.is_some())
            {
                let page = block.page.filter(|_| !block.is_unsaved()).ok_or(CudaError::ILLEGAL_STATE)?;
                moves.push(Move {
                    device: allocation.address_of(index),
                    host: block_cache.address(page),
                    is_unbacked: false,
                });
            }
        }

        let ring = Ring { driver, context: handle, resources, workers: self.pool.workers(), status };
        // SAFETY: as in `offload_context`.
        unsafe {
            ring.transfer(Direction::In, &moves, |transfer| {
                for allocation in &mut offloaded {
                    allocation.map(driver, &backing, status)?;
                    transfer.allow(data_blocks(allocation));
                    // The driver does not promise that new memory is zeros.
                    let mut address = allocation.address;
                    for run in allocation.blocks.chunk_by(|a, b| a.found.is_some() == b.found.is_some()) {
                        if run[0].found.is_none() {
                            driver.cuMemsetD8Async(address, 0, run.len() * BLOCK, resources.side_stream)?;
                        }
                        address += (run.len() * BLOCK) as u64;
                    }
                }
                Ok(())
            })?;
        }
        offloaded.into_iter().for_each(|allocation| allocation.is_loaded = true);
        Ok(())
    }

    fn in_each_context(
        &mut self,
        time: Field,
        mut work: impl FnMut(&mut Self, Handle) -> Outcome,
    ) -> Outcome {
        let (started, handles) = (Instant::now(), self.contexts.keys().copied().collect::<Vec<_>>());
        let outcome = handles.into_iter().try_for_each(|handle| work(self, handle));
        self.status.set(time, started.elapsed().as_nanos() as u64);
        outcome
    }

    /// The bytes that each context lacks.
    pub fn unmapped(&self) -> Vec<(Handle, usize)> {
        let lacking = |context: &Context| {
            context
                .allocations
                .values()
                .filter(|allocation| !allocation.is_mapped)
                .map(Allocation::length)
                .sum()
        };
        self.contexts.iter().map(|(handle, context)| (*handle, lacking(context))).collect()
    }

    /// Marks every block's copy as lost. Each block keeps its page.
    pub fn forget_copies(&mut self) {
        self.blocks().for_each(|block| block.saved = None);
    }

    pub fn is_offloaded(&mut self) -> bool {
        self.allocations().any(|allocation| !allocation.is_loaded)
    }

    /// Frees the block cache if `CUWAKE_AFTER_RESTORE` asks for that. Called just before the gate opens after a
    /// restore.
    pub fn finish_restore(&mut self) {
        if self.block_cache.release_if_asked() {
            self.blocks().for_each(|block| *block = Block::default());
        }
    }
}
