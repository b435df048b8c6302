//! Offloads the heap from the GPUs and reloads it. All of this runs behind the shut gate, on idle GPUs.
//!
//! An allocation is unmapped only when each of its blocks is zeros or has a current copy. It counts as loaded again
//! only when every byte has arrived. So after a failure at any call, either direction can be tried again.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use super::Heap;
use super::allocation::{Allocation, Block};
use crate::abi::cuda::CudaError;
use crate::abi::digest::BLOCK;
use crate::abi::journal::{self, Phase};
use crate::abi::page::Field;
use crate::shim::direct::driver::{Handle, Outcome};
use crate::shim::direct::ring::{Direction, Move, Ring};
use crate::shim::intercept::gate;
use crate::shim::memory::pool::BlockCache;

/// A command has them all detach first, so this passes only when that command has died.
const IMPORTERS_DETACH: Duration = Duration::from_secs(2);

impl Heap {
    fn moved(&mut self) -> impl Iterator<Item = &mut Allocation> {
        self.allocations.values_mut().filter(|allocation| allocation.is_moved())
    }

    fn blocks(&mut self) -> impl Iterator<Item = &mut Block> {
        self.moved().flat_map(|allocation| &mut allocation.blocks)
    }

    /// Digests every block and finds it a page if it needs one. This changes nothing that the program can see.
    pub fn scan(&mut self) -> Outcome {
        let (driver, status) = (self.driver, self.status);
        status.timed(Phase::Digest, || {
            self.free_ended_contexts();
            self.follow_devices()?;
            for freed in std::mem::take(&mut self.deferred_frees) {
                let _ = freed.wait_until_unused(driver).and(self.finish_free(freed));
            }
            self.sweep();
            let mut allocations = std::mem::take(&mut self.allocations);
            let prepared = allocations.values_mut().filter(|it| it.is_moved()).try_for_each(|allocation| {
                let (context, device) = match allocation.owner {
                    Some(owner) => self.contexts.get(&owner).map(|context| (owner, context.device)),
                    None => self.context_for(allocation.properties.location),
                }
                .ok_or(CudaError::INVALID_CONTEXT)?;
                driver.within(context, || allocation.prepare_copy(driver, context, device))
            });
            self.allocations = allocations;
            prepared.and_then(|()| self.digest(|_| true))
        })?;
        status.timed(Phase::Pool, || self.find_pages())
    }

    fn digest(&mut self, is_wanted: fn(&Allocation) -> bool) -> Outcome {
        let driver = self.driver;
        for (handle, context) in &mut self.contexts {
            let is_chosen = |it: &&mut Allocation| it.is_moved() && it.copier == *handle && is_wanted(it);
            let chosen: Vec<_> = self.allocations.values_mut().filter(is_chosen).collect();
            let addresses: Vec<_> =
                chosen.iter().flat_map(|it| (0..it.blocks.len()).map(|block| it.address_of(block))).collect();
            if addresses.is_empty() {
                continue;
            }
            let findings =
                driver.within(*handle, || context.resources.digest(driver, &self.key, &addresses))?;
            for (block, finding) in chosen.into_iter().flat_map(|it| &mut it.blocks).zip(findings) {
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

    /// Other processes or the CPU may have written to shared memory since the scan, for as long as they had it mapped.
    fn rescan_shared(&mut self) -> Outcome {
        let status = self.status;
        self.detach()?;
        self.tables.sharing.wait_for_importers_to_detach(IMPORTERS_DETACH)?;
        if !std::mem::take(&mut self.may_have_stale_digests) {
            return Ok(());
        }
        status
            .timed(Phase::Digest, || self.digest(Allocation::is_shared))
            .and_then(|()| status.timed(Phase::Pool, || self.find_pages()))
            .inspect_err(|_| self.may_have_stale_digests = true)
    }

    /// Copies the changed blocks to the host and unmaps every allocation. The gate must have been shut since the last
    /// `scan`.
    pub fn offload(&mut self) -> Outcome {
        self.rescan_shared()?;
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
        let nodes: Vec<_> = self.contexts.values().map(|context| context.resources.numa_node).collect();
        if nodes.iter().any(|node| *node != nodes[0]) {
            self.block_cache.place_near_writers();
        }
        status.set(Field::DirectNeeds, 0);
        status.record((Phase::Pool, began..journal::now()));
        self.on_each_link(Field::DirectOutNanos, |ring, cache, all| offload(ring, cache, all, &unbacked))
            .inspect_err(|_| {
                // Pages that got no copy must count against the host's memory again next time.
                let unused =
                    self.blocks().filter(|block| block.saved.is_none()).filter_map(|block| block.page);
                let unused: Vec<_> = unused.filter(|page| unbacked.binary_search(page).is_ok()).collect();
                self.block_cache.empty(unused);
            })
    }

    /// Reloads whatever is offloaded. After a failure, it gives up the memory that it has not filled.
    pub fn reload(&mut self) -> Outcome {
        self.status.set(Field::DirectInBytes, 0);
        self.follow_devices()?;
        self.on_each_link(Field::DirectInNanos, |ring, cache, allocations| {
            let mut offloaded: Vec<_> = allocations.into_iter().filter(|it| !it.is_loaded).collect();
            let Ring { driver, status, .. } = ring;
            reload(ring, cache, &mut offloaded).inspect_err(|_| {
                // Work that met an unmapped address would cost the program its context.
                if driver.within(ring.context, || ring.resources.wait_until_idle(driver)).is_ok() {
                    offloaded
                        .into_iter()
                        .for_each(|allocation| _ = allocation.give_up_memory(driver, status));
                }
            })
        })
    }

    /// Runs `work` for all contexts at once, each with its allocations and its share of the CPUs.
    fn on_each_link(
        &mut self,
        time: Field,
        work: impl Fn(&Ring, &BlockCache, Vec<&mut Allocation>) -> Outcome + Sync,
    ) -> Outcome {
        let started = Instant::now();
        let Self { driver, engine, status, block_cache, contexts, allocations, .. } = self;
        let mut shares = BTreeMap::<Handle, Vec<_>>::new();
        for allocation in allocations.values_mut().filter(|allocation| allocation.is_moved()) {
            shares.entry(allocation.copier).or_default().push(allocation);
        }
        let (lanes, workers) = (engine.threads_for_each(shares.len()), engine.pool.workers());
        let run = |(context, share)| {
            gate::exempt_this_thread();
            let resources = &contexts.get(&context).ok_or(CudaError::INVALID_CONTEXT)?.resources;
            work(&Ring { driver, context, resources, workers, lanes, status }, block_cache, share)
        };
        let outcome = thread::scope(|scope| {
            let (own, run) = (shares.pop_first(), &run);
            let start = |share| {
                thread::Builder::new().name("cuwake-link".to_owned()).spawn_scoped(scope, move || run(share))
            };
            let others: Vec<_> = shares.into_iter().map(start).collect();
            others.into_iter().fold(own.map_or(Ok(()), run), |outcome, thread| {
                let joined = thread.ok().and_then(|thread| thread.join().ok());
                outcome.and(joined.unwrap_or(Err(CudaError::OPERATING_SYSTEM)))
            })
        });
        status.set(time, started.elapsed().as_nanos() as u64);
        outcome
    }

    /// The GPU memory that each context lacks.
    pub fn lacking(&mut self) -> BTreeMap<Handle, u64> {
        let mut lacking: BTreeMap<_, _> = self.contexts.keys().map(|context| (*context, 0)).collect();
        for allocation in self.moved().filter(|allocation| allocation.memory.is_none()) {
            *lacking.entry(allocation.copier).or_default() += allocation.gpu_bytes();
        }
        lacking
    }

    /// Marks every block's copy as lost. Each block keeps its page.
    pub fn forget_copies(&mut self) {
        self.blocks().for_each(|block| block.saved = None);
    }

    pub fn is_offloaded(&self) -> bool {
        self.allocations.values().any(|allocation| !allocation.is_loaded)
    }

    /// Frees the block cache if `CUWAKE_AFTER_RESTORE` asks for that. Called just before the gate opens after a
    /// restore.
    pub fn finish_restore(&mut self) {
        if self.block_cache.release_if_asked() {
            self.blocks().for_each(|block| *block = Block::default());
        }
    }
}

fn offload(
    ring: &Ring,
    cache: &BlockCache,
    mut allocations: Vec<&mut Allocation>,
    unbacked: &[usize],
) -> Outcome {
    // The driver's checkpoint waits for freed memory to be scrubbed, so what can go soonest goes first.
    allocations.sort_by_cached_key(|allocation| allocation.share_of(Block::is_unsaved));
    let (mut moves, mut plan) = (Vec::new(), Vec::new());
    for allocation in allocations {
        let first = moves.len();
        for index in 0..allocation.blocks.len() {
            let (device, block) = (allocation.address_of(index), &mut allocation.blocks[index]);
            if block.is_unsaved() {
                let page = block.page.filter(|_| allocation.is_loaded).ok_or(CudaError::ILLEGAL_STATE)?;
                block.saved = None;
                let is_unbacked = unbacked.binary_search(&page).is_ok();
                moves.push(Move { device, host: cache.address(page), is_unbacked });
            }
        }
        plan.push((allocation, first..moves.len()));
    }
    // SAFETY: each block has a page of its own, and the heap is borrowed meanwhile.
    unsafe {
        ring.transfer(Direction::Out, &moves, |transfer| {
            transfer.allow(moves.len());
            for (allocation, mut own_moves) in plan {
                own_moves.try_for_each(|index| transfer.wait_for(index))?;
                allocation.blocks.iter_mut().for_each(|block| block.saved = block.found);
                allocation.is_loaded = false;
                allocation.give_up_memory(ring.driver, ring.status)?;
            }
            Ok(())
        })
    }
}

fn reload(ring: &Ring, cache: &BlockCache, offloaded: &mut [&mut Allocation]) -> Outcome {
    let has_data = |block: &Block| block.found.is_some();
    // Those with most to copy for their size come first, so that the link never waits for a mapping.
    offloaded.sort_by_cached_key(|allocation| std::cmp::Reverse(allocation.share_of(has_data)));
    let mut moves = Vec::new();
    for allocation in &*offloaded {
        for (index, block) in allocation.blocks.iter().enumerate().filter(|(_, block)| has_data(block)) {
            let page = block.page.filter(|_| !block.is_unsaved()).ok_or(CudaError::ILLEGAL_STATE)?;
            moves.push(Move {
                device: allocation.address_of(index),
                host: cache.address(page),
                is_unbacked: false,
            });
        }
    }
    let Ring { driver, resources, status, .. } = ring;
    // SAFETY: as in `offload`.
    unsafe {
        ring.transfer(Direction::In, &moves, |transfer| {
            for allocation in &mut *offloaded {
                allocation.map_for_copy(driver, status)?;
                transfer.allow(allocation.blocks.iter().filter(|block| has_data(block)).count());
                // The driver does not promise that new memory is zeros.
                let mut address = allocation.address_of(0);
                for run in allocation.blocks.chunk_by(|a, b| has_data(a) == has_data(b)) {
                    if !has_data(&run[0]) {
                        driver.cuMemsetD8Async(address, 0, run.len() * BLOCK, resources.side_stream)?;
                    }
                    address += (run.len() * BLOCK) as u64;
                }
            }
            Ok(())
        })?;
    }
    offloaded.iter_mut().for_each(|allocation| allocation.is_loaded = true);
    Ok(())
}
