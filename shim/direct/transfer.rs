//! Takes the heap off the GPU and brings it back. All of it runs behind the shut gate, on an idle GPU.
//!
//! Memory is unmapped only when each of its blocks is zeros or has a current copy, and is home again only when
//! every byte has landed. So after a failure at any call, either direction can be tried again.

use std::time::Instant;

use super::allocation::{Allocation, Block};
use super::driver::{Handle, Outcome};
use super::heap::{Context, Heap};
use super::ring::{Move, Ring, Way};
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
    pub fn survey(&mut self) -> Outcome {
        let status = self.status;
        status.timed(Phase::Digest, || self.digest())?;
        status.timed(Phase::Pool, || self.find_pages())
    }

    fn digest(&mut self) -> Outcome {
        let driver = self.driver;
        self.bury_ended();
        self.doomed.drain(..).for_each(|freed| _ = freed.release(driver));
        for (handle, Context { kit, allocations, .. }) in &mut self.contexts {
            let addresses = allocations.values().flat_map(|allocation| {
                (0..allocation.blocks.len()).map(|block| allocation.address_of(block))
            });
            let findings =
                driver.within(*handle, || kit.digest(driver, &self.key, &addresses.collect::<Vec<_>>()))?;
            let blocks = allocations.values_mut().flat_map(|allocation| &mut allocation.blocks);
            for (block, finding) in blocks.zip(findings) {
                block.found = finding.digest();
                if let Some(page) = block.page.take_if(|_| block.found.is_none()) {
                    block.saved = None;
                    self.shelf.give_back(page);
                }
            }
        }
        Ok(())
    }

    fn find_pages(&mut self) -> Outcome {
        let lacks_page = |block: &&mut Block| block.found.is_some() && block.page.is_none();
        let count = self.blocks().filter(lacks_page).count();
        let granted = self.shelf.take(count).ok_or(CudaError::OUT_OF_MEMORY)?;
        self.blocks().filter(lacks_page).zip(granted.pages).for_each(|(block, page)| block.page = Some(page));
        self.blocks().filter(|_| granted.lost_copies).for_each(|block| block.saved = None);
        self.status.set(Field::DirectNeeds, self.shelf.draw_on_stock());
        Ok(())
    }

    /// Needs a survey, and the gate shut ever since.
    pub fn leave(&mut self) -> Outcome {
        let (status, began) = (self.status, journal::now());
        let mut bytes = |is_counted: fn(&Block) -> bool| {
            (self.blocks().filter(|block| is_counted(block)).count() * BLOCK) as u64
        };
        status.clear_direct_cycle();
        status.set(Field::DirectImageBytes, bytes(|_| true));
        status.set(Field::DirectZeroBytes, bytes(|block| block.found.is_none()));
        status.set(Field::DirectUnchangedBytes, bytes(|block| block.found.is_some() && !block.is_unsaved()));

        let pages: Vec<_> = self.blocks().filter_map(|block| block.page).collect();
        let mut bare: Vec<_> = pages.into_iter().filter(|page| !self.shelf.is_resident(*page)).collect();
        bare.sort_unstable();
        self.shelf.commit();
        status.set(Field::DirectNeeds, 0);
        status.record((Phase::Pool, began..journal::now()));
        self.in_each_context(Field::DirectOutNanos, |heap, handle| heap.leave_context(handle, &bare))
            .inspect_err(|_| {
                // Pages that got no copy must count against the host's memory again next time.
                let unused =
                    self.blocks().filter(|block| block.saved.is_none()).filter_map(|block| block.page);
                let unused: Vec<_> = unused.filter(|page| bare.binary_search(page).is_ok()).collect();
                self.shelf.empty(unused);
            })
    }

    fn leave_context(&mut self, handle: Handle, bare: &[usize]) -> Outcome {
        let Self { driver, status, shelf, .. } = self;
        let Some(Context { kit, allocations, .. }) = self.contexts.get_mut(&handle) else { return Ok(()) };
        // The driver's checkpoint waits for freed memory to be scrubbed, so what can go soonest goes first.
        let mut leaving: Vec<_> = allocations.values_mut().collect();
        leaving.sort_by_cached_key(|allocation| allocation.share_of(Block::is_unsaved));
        let (mut moves, mut plan) = (Vec::new(), Vec::new());
        for allocation in leaving {
            let first = moves.len();
            for index in 0..allocation.blocks.len() {
                let (device, block) = (allocation.address_of(index), &mut allocation.blocks[index]);
                if block.is_unsaved() {
                    let page = block.page.ok_or(CudaError::ILLEGAL_STATE)?;
                    block.saved = None;
                    moves.push(Move {
                        device,
                        host: shelf.address(page),
                        is_bare: bare.binary_search(&page).is_ok(),
                    });
                }
            }
            plan.push((allocation, first..moves.len()));
        }

        let ring = Ring { driver, context: handle, kit, crew: self.pool.crew(), status };
        // SAFETY: each block has a page of its own, and the heap is borrowed meanwhile.
        unsafe {
            ring.transfer(Way::Out, &moves, |flow| {
                flow.allow(moves.len());
                for (allocation, mut own_moves) in plan {
                    own_moves.try_for_each(|index| flow.wait_for(index))?;
                    allocation.blocks.iter_mut().for_each(|block| block.saved = block.found);
                    allocation.unmap(driver, status)?;
                }
                Ok(())
            })
        }
    }

    /// Brings back whatever is away. After a failure it holds no memory that it has not filled.
    pub fn come_back(&mut self) -> Outcome {
        self.status.set(Field::DirectInBytes, 0);
        let driver = self.driver;
        self.in_each_context(Field::DirectInNanos, Self::come_back_to_context).inspect_err(|_| {
            for (handle, Context { kit, allocations, .. }) in &mut self.contexts {
                // Work that met an unmapped address would cost the program its context.
                if driver.within(*handle, || kit.wait_until_idle(driver)).is_ok() {
                    allocations
                        .values_mut()
                        .filter(|allocation| !allocation.is_home)
                        .for_each(|allocation| _ = allocation.unmap(driver, self.status));
                }
            }
        })
    }

    fn come_back_to_context(&mut self, handle: Handle) -> Outcome {
        let backing = self.backing(handle)?;
        let Self { driver, status, shelf, .. } = self;
        let Some(Context { kit, allocations, .. }) = self.contexts.get_mut(&handle) else { return Ok(()) };
        let data_blocks =
            |allocation: &Allocation| allocation.blocks.iter().filter(|block| block.found.is_some()).count();
        let mut away: Vec<_> = allocations.values_mut().filter(|allocation| !allocation.is_home).collect();
        // Those with most to copy for their size come first, so that the link never waits for a mapping.
        away.sort_by_cached_key(|allocation| {
            std::cmp::Reverse(allocation.share_of(|block| block.found.is_some()))
        });
        let mut moves = Vec::new();
        for allocation in &away {
            for (index, block) in
                allocation.blocks.iter().enumerate().filter(|(_, block)| block.found.is_some())
            {
                let page = block.page.filter(|_| !block.is_unsaved()).ok_or(CudaError::ILLEGAL_STATE)?;
                moves.push(Move {
                    device: allocation.address_of(index),
                    host: shelf.address(page),
                    is_bare: false,
                });
            }
        }

        let ring = Ring { driver, context: handle, kit, crew: self.pool.crew(), status };
        // SAFETY: as in `leave_context`.
        unsafe {
            ring.transfer(Way::In, &moves, |flow| {
                for allocation in &mut away {
                    allocation.map(driver, &backing, status)?;
                    flow.allow(data_blocks(allocation));
                    // The driver does not promise that new memory is zeros.
                    let mut address = allocation.address;
                    for run in allocation.blocks.chunk_by(|a, b| a.found.is_some() == b.found.is_some()) {
                        if run[0].found.is_none() {
                            driver.cuMemsetD8Async(address, 0, run.len() * BLOCK, kit.side_stream)?;
                        }
                        address += (run.len() * BLOCK) as u64;
                    }
                }
                Ok(())
            })?;
        }
        away.into_iter().for_each(|allocation| allocation.is_home = true);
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

    /// Their pages stay the blocks' own.
    pub fn forget_copies(&mut self) {
        self.blocks().for_each(|block| block.saved = None);
    }

    pub fn is_away(&mut self) -> bool {
        self.allocations().any(|allocation| !allocation.is_home)
    }

    /// Just before the gate opens after a restore.
    pub fn settle_in(&mut self) {
        if self.shelf.release_if_asked() {
            self.blocks().for_each(|block| *block = Block::default());
        }
    }
}
