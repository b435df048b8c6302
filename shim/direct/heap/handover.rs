//! Chooses the blocks that go through the helper, and takes them from its buffer.
//!
//! The buffer is never larger than the allocations that are mapped only after it is freed. So a restore needs no more
//! GPU memory with the helper than without.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::Heap;
use super::allocation::Allocation;
use super::mapping::{Mapping, Purpose};
use crate::abi::cuda::{GpuPair, MemoryProperties, mapped};
use crate::abi::digest::BLOCK;
use crate::abi::journal::{self, Phase};
use crate::abi::packing::Layout;
use crate::abi::page::{Field, Hazard};
use crate::abi::units::GIB;
use crate::shim::direct::driver::{Handle, Outcome, made};
use crate::shim::direct::kernels::Packed;
use crate::shim::direct::overlap::{Handover, Overlap, Plan};
use crate::shim::direct::ring::{Move, Ring};
use crate::shim::memory::pool::BlockCache;
use crate::shim::sys::log::log;

/// More than the link carries during the driver's restore.
const LARGEST_BUFFER: u64 = 10 * GIB;

fn plan(mut offloaded: Vec<&Allocation>, cache: &BlockCache) -> Plan {
    offloaded.sort_by_cached_key(|allocation| allocation.reload_order());
    let (mut plan, mut unmapped) = (Plan::default(), offloaded.iter().map(|it| it.gpu_bytes()).sum::<u64>());
    for allocation in offloaded {
        unmapped -= allocation.gpu_bytes();
        for (index, block) in allocation.blocks.iter().enumerate() {
            let block = block.saved().map(|copy| copy.as_move(allocation.address_of(index), cache));
            if block.is_some_and(|block| !plan.add(block, unmapped.min(LARGEST_BUFFER))) {
                return plan;
            }
        }
    }
    plan
}

impl Heap {
    /// Sends blocks to each GPU's helper for as long as `restore` runs. The next reload takes them up.
    pub fn overlap<T>(
        &mut self,
        runtime_dir: &Path,
        device_map: &[GpuPair],
        restore: impl FnOnce() -> T,
    ) -> T {
        let (gpus, must_stop) = (self.status.visible_gpus(), &AtomicBool::new(false));
        let lanes = self.engine.threads_for_each(self.contexts.len());
        let overlap = |context: Handle| {
            let Self { allocations, contexts, block_cache, engine, .. } = &*self;
            let is_away = |it: &&Allocation| it.is_moved() && it.memory.is_none() && it.copier == context;
            let plan = plan(allocations.values().filter(is_away).collect(), block_cache);
            let gpu = mapped(*gpus.get(contexts[&context].device as usize)?, device_map);
            let (resources, workers) = (&contexts[&context].resources, engine.pool.workers());
            let overlap =
                Some(Overlap { plan, gpu, resources, workers, lanes }).filter(|it| !it.plan.is_empty())?;
            // SAFETY: the heap is borrowed meanwhile.
            let handover = unsafe { overlap.run(runtime_dir, must_stop) };
            let handover = handover.inspect_err(|error| log!(Debug, "no help on {gpu}: {error}"));
            let is_absent =
                handover.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
            (!is_absent).then(|| (context, handover.ok()))
        };
        let (result, handovers) = thread::scope(|scope| {
            let start = |&context| {
                thread::Builder::new()
                    .name("cuwake-link".to_owned())
                    .spawn_scoped(scope, move || overlap(context))
                    .ok()
            };
            let threads = Vec::from_iter(self.contexts.keys().filter_map(start));
            let (result, restored_at) = (restore(), journal::now());
            must_stop.store(true, SeqCst);
            let handovers = BTreeMap::from_iter(threads.into_iter().filter_map(|thread| thread.join().ok()?));
            if !handovers.is_empty() {
                self.status.record((Phase::Handover, restored_at..journal::now()));
            }
            (result, handovers)
        });
        self.handovers = handovers;
        result
    }
}

/// Unpacks `blocks`, which the buffer must have, and frees it. The ring's context must be current.
pub fn unpack(ring: &Ring, handover: Handover, blocks: &[Move]) -> Outcome {
    let unpack_from = |start: u64| {
        let packed = |block: &Move| Packed {
            block: block.device,
            source: start + handover.offsets[&block.device],
            layout: block.layout.as_deref().copied().unwrap_or(Layout::PLAIN),
        };
        ring.resources.kernels.unpack(ring.driver, &Vec::from_iter(blocks.iter().map(packed)))
    };
    with_mapped(ring, &handover, unpack_from)?;
    ring.status.add(Field::OverlappedBytes, (blocks.len() * BLOCK) as u64);
    Ok(())
}

/// Gives `work` the buffer's address, and waits for what it has put on the side stream.
pub fn with_mapped(ring: &Ring, handover: &Handover, work: impl FnOnce(u64) -> Outcome) -> Outcome {
    let (Ring { driver, resources, status, .. }, Handover { memory, length, .. }) = (ring, handover);
    let device = made(|device| driver.cuCtxGetDevice(device))?;
    let (descriptor, kind) = (memory.as_raw_fd() as usize, MemoryProperties::DESCRIPTOR);
    // The driver would lose the process to another tool's checkpoint meanwhile.
    let count_import = |change| status.count_hazard(Hazard::VmmImport, change);
    count_import(1);
    let import = made(|import| driver.cuMemImportFromShareableHandle(import, descriptor, kind))
        .inspect_err(|_| count_import(-1))?;
    let (worked, unmapped) = match Mapping::new(driver, Purpose::Copying, import, *length as usize, &[device])
    {
        Ok(mapping) => {
            let worked = work(mapping.addresses.start);
            // Work that met an unmapped address would cost the program its context.
            (worked, driver.cuStreamSynchronize(resources.side_stream).and_then(|()| mapping.free(driver)))
        }
        Err(error) => (Err(error), Ok(())),
    };
    unmapped.and(driver.cuMemRelease(import)).inspect(|()| count_import(-1))?;
    worked
}
