//! Readies a checkpoint: digests every block, chooses the allocations that leave the GPU, and finds room in the block
//! cache for their changed blocks. This runs behind the shut gate, and changes nothing that the program can see.

use std::collections::BTreeMap;

use super::allocation::Allocation;
use super::block::{Block, HostCopy};
use super::{Context, Depth, Heap};
use crate::abi::cuda::CudaError;
use crate::abi::digest::BLOCK;
use crate::abi::journal::Phase;
use crate::abi::packing::Layout;
use crate::abi::page::Field;
use crate::shim::direct::driver::{Driver, Handle, Outcome};
use crate::shim::direct::kernels::Kernels;

impl Heap {
    pub fn scan(&mut self, depth: Depth) -> Outcome {
        let (driver, status) = (self.driver, self.status);
        self.plan_pins(depth);
        status.timed(Phase::Digest, || {
            // Nothing is freed while some memory is off the GPU.
            if !self.is_offloaded() {
                self.free_ended_contexts();
                self.follow_devices()?;
                for freed in std::mem::take(&mut self.deferred_frees) {
                    let _ = freed.wait_until_unused(driver).and(self.finish_free(freed));
                }
                self.sweep();
            }
            let mut allocations = std::mem::take(&mut self.allocations);
            let mut loaded = allocations.values_mut().filter(|it| it.is_moved() && it.is_loaded);
            let prepared = loaded.try_for_each(|allocation| {
                let (context, device) = match allocation.owner {
                    Some(owner) => self.contexts.get(&owner).map(|context| (owner, context.device)),
                    None => self.context_for(allocation.properties.location),
                }
                .ok_or(CudaError::INVALID_CONTEXT)?;
                driver.within(context, || allocation.prepare_copy(driver, context, device))
            });
            self.allocations = allocations;
            prepared?;
            for (handle, context) in &self.contexts {
                driver.within(*handle, || context.resources.kernels.set_key(driver, &self.key))?;
            }
            self.digest(|_| true)
        })?;
        self.choose_leaving(depth);
        self.find_places()
    }

    /// Also drops the copies that are out of date.
    pub(super) fn digest(&mut self, is_wanted: fn(&Allocation) -> bool) -> Outcome {
        let Self { driver, contexts, allocations, block_cache, .. } = self;
        let digest = |kernels: &Kernels, blocks: &[u64]| kernels.digest(driver, blocks);
        for (block, finding) in ask_kernels(driver, contexts, allocations, |it, _| is_wanted(it), digest)? {
            if std::mem::replace(&mut block.found, finding.digest()) != block.found
                && let Some(outdated) = block.copy.take()
            {
                block_cache.give_back(outdated.place);
            }
        }
        Ok(())
    }

    /// Each GPU gives the same share of what it has left.
    fn choose_leaving(&mut self, depth: Depth) {
        (self.depth, self.streamed_to) = (depth, None);
        self.moved().for_each(|it| it.is_leaving = depth == Depth::Everything || !it.is_loaded);
        let Depth::KeepContext { bytes } = depth else { return };
        let mut shares = BTreeMap::<Handle, Vec<_>>::new();
        self.moved()
            .filter(|it| it.is_loaded && !it.is_on_host())
            .for_each(|allocation| shares.entry(allocation.copier).or_default().push(allocation));
        let size =
            |share: &Vec<&mut Allocation>| share.iter().map(|it| u128::from(it.gpu_bytes())).sum::<u128>();
        let all: u128 = shares.values().map(size).sum();
        for mut share in shares.into_values() {
            let mut lacking = (u128::from(bytes) * size(&share)).div_ceil(all) as u64;
            // Zeros cross the link neither way, a saved block one way, and any other both.
            share.sort_by_cached_key(|it| it.share_of(Block::has_data) + it.share_of(Block::is_unsaved));
            for allocation in share {
                allocation.is_leaving = lacking > 0;
                lacking = lacking.saturating_sub(allocation.gpu_bytes());
            }
        }
    }

    /// Measures each leaving block that has no copy, and gives it a place of that size.
    pub(super) fn find_places(&mut self) -> Outcome {
        match self.take_places() {
            // The cache may have outgrown its addresses.
            Err(CudaError::OUT_OF_MEMORY) if self.status.get(Field::PinnedBytes) > 0 => {
                self.unpin_all();
                self.take_places()
            }
            outcome => outcome,
        }
    }

    fn take_places(&mut self) -> Outcome {
        if self.status.is_streamed() {
            return Ok(());
        }
        let Self { driver, status, contexts, allocations, block_cache, .. } = self;
        // A place that was never filled would count against the host's memory.
        for block in allocations.values_mut().filter(|it| !it.is_leaving).flat_map(|it| &mut it.blocks) {
            block
                .copy
                .take_if(|copy| !copy.is_complete)
                .into_iter()
                .for_each(|it| block_cache.give_back(it.place));
        }
        let lacks_place =
            |it: &Allocation, block: &Block| it.is_leaving && block.has_data() && block.copy.is_none();
        let measure = |kernels: &Kernels, blocks: &[u64]| kernels.measure(driver, blocks);
        let measured = status
            .timed(Phase::Measure, || ask_kernels(driver, contexts, allocations, lacks_place, measure))?;
        status.timed(Phase::Pool, || {
            let length = |(_, layout): &(_, Layout)| if layout.pays() { layout.length() } else { BLOCK };
            let places = block_cache.take(&Vec::from_iter(measured.iter().map(length)));
            for ((block, layout), place) in measured.into_iter().zip(places.ok_or(CudaError::OUT_OF_MEMORY)?)
            {
                let layout = layout.pays().then(|| layout.into());
                block.copy = Some(HostCopy { place, layout, is_complete: false });
            }
            status.set(Field::DirectNeeds, block_cache.use_free_pages());
            Ok(())
        })?;
        let unsaved = self.blocks().filter_map(|block| block.copy.as_ref()).filter(|copy| !copy.is_complete);
        let unsaved = unsaved.map(|copy| copy.place.len() as u64).sum();
        self.status.set(Field::DirectUnsaved, unsaved);
        Ok(())
    }
}

/// Gives `ask` the addresses of the wanted blocks that are on the GPU, a context at a time. Returns each block with its
/// answer.
fn ask_kernels<'a, T>(
    driver: &Driver,
    contexts: &BTreeMap<Handle, Context>,
    allocations: &'a mut BTreeMap<u64, Allocation>,
    is_wanted: impl Fn(&Allocation, &Block) -> bool,
    ask: impl Fn(&Kernels, &[u64]) -> Outcome<Vec<T>>,
) -> Outcome<Vec<(&'a mut Block, T)>> {
    let mut shares = BTreeMap::<Handle, (Vec<_>, Vec<_>)>::new();
    for allocation in allocations.values_mut().filter(|it| it.is_moved() && it.is_loaded) {
        let address = |(index, block)| is_wanted(allocation, block).then(|| allocation.address_of(index));
        let addresses: Vec<_> = allocation.blocks.iter().enumerate().map(address).collect();
        let wanted = addresses.into_iter().zip(&mut allocation.blocks).filter_map(|(at, it)| Some((at?, it)));
        shares.entry(allocation.copier).or_default().extend(wanted);
    }
    let mut answered = Vec::new();
    for (context, (addresses, blocks)) in shares.into_iter().filter(|(_, share)| !share.0.is_empty()) {
        let kernels = &contexts.get(&context).ok_or(CudaError::INVALID_CONTEXT)?.resources.kernels;
        answered.extend(blocks.into_iter().zip(driver.within(context, || ask(kernels, &addresses))?));
    }
    Ok(answered)
}
