//! Pins the block cache while a checkpoint has kept the context, so that the GPU reads it with no copy by the CPU.
//!
//! Pinning and unpinning each take about as long as a restore, and pins end with the context. So they are made only for
//! a process that has come back to its context before, and stay until a checkpoint takes that off the GPU.

use parking_lot::MutexGuard;

use super::{Depth, Heap};
use crate::abi::cuda::CudaError;
use crate::abi::journal::Phase;
use crate::abi::page::Field;
use crate::os::host_memory;
use crate::shim::direct::driver::Outcome;
use crate::shim::direct::resources::MAPPED_ON_DEVICE;
use crate::shim::memory::pool::PinChange;
use crate::shim::sys::log::log;

/// A request that arrives meanwhile waits for these pages, about 3 ms.
const PAGES_AT_ONCE: usize = 64;
/// The driver's page tables take 1/512 of what is pinned on the GPU, and 1/80 on the host. So pins need several times
/// that free, as a share of the allocations and of the block cache.
const GPU_ROOM_DIVISOR: u64 = 64;
const HOST_ROOM_DIVISOR: u64 = 16;

impl Heap {
    /// For a scan, before it takes on `depth`.
    pub(super) fn plan_pins(&mut self, depth: Depth) {
        let (is_kept, bytes) = (depth != Depth::Everything, self.status.get(Field::DirectBytes));
        // With some memory off the GPU, what is free there is not the program's to spare.
        if is_kept && self.is_offloaded() {
            return;
        }
        let pins_pay = is_kept
            && self.keeps_context()
            && self.contexts.len() == 1
            && self.check_room(bytes / GPU_ROOM_DIVISOR).is_ok()
            && self.block_cache.prepare_for_pins(bytes as usize);
        if pins_pay { self.pin_from = Some(0) } else { self.unpin_all() }
    }

    pub fn may_pin(&self) -> bool {
        self.pin_from.is_some()
    }

    /// Makes the next change. A failure ends the pass, and costs only speed.
    ///
    /// The heap is unlocked during the driver's call, which another tool's checkpoint may hold for good.
    pub fn pin_more(heap: &mut MutexGuard<Self>) -> Outcome {
        let (driver, status) = (heap.driver, heap.status);
        let from = heap.pin_from.take().filter(|_| status.get(Field::Stored) == 0);
        let change = from.and_then(|from| heap.block_cache.next_pin_change(from, PAGES_AT_ONCE));
        let (Some(change), Some((&handle, context))) = (change, heap.contexts.iter_mut().next()) else {
            return Ok(());
        };
        context.has_pins = true;
        let next = match change {
            PinChange::Pin(run) => {
                if host_memory::own_headroom() < status.get(Field::BlockCacheBytes) / HOST_ROOM_DIVISOR {
                    return Err(CudaError::OUT_OF_MEMORY);
                }
                let addresses = heap.block_cache.addresses_of_pages(&run);
                heap.block_cache.mark_pinned(&run);
                // SAFETY: the cache neither frees nor moves pages that are marked as pinned.
                let pin = || unsafe {
                    driver.cuMemHostRegister_v2(addresses.start, addresses.len(), MAPPED_ON_DEVICE)
                };
                MutexGuard::unlocked(heap, || driver.within(handle, pin))
                    .inspect_err(|_| heap.block_cache.mark_unpinned(&run))?;
                run.end
            }
            PinChange::Unpin(run) => {
                let start = heap.block_cache.addresses_of_pages(&run).start;
                MutexGuard::unlocked(heap, || driver.within(handle, || driver.cuMemHostUnregister(start)))?;
                heap.block_cache.mark_unpinned(&run);
                heap.block_cache.trim_pages(run.clone());
                run.start
            }
        };
        heap.pin_from = Some(next);
        Ok(())
    }

    /// Pages that it fails to unpin stay as they are, which is safe.
    pub(super) fn unpin_all(&mut self) {
        self.pin_from = None;
        let (driver, cache) = (self.driver, &mut self.block_cache);
        for (handle, context) in self.contexts.iter_mut().filter(|(_, context)| context.has_pins) {
            let unpin = || {
                cache.pinned_runs().into_iter().try_for_each(|run| {
                    let start = cache.addresses_of_pages(&run).start;
                    driver.cuMemHostUnregister(start).map(|()| cache.mark_unpinned(&run))
                })
            };
            match self.status.timed(Phase::Unpin, || driver.within(*handle, unpin)) {
                Ok(()) => context.has_pins = false,
                Err(error) => log!(Info, "cannot unpin the block cache: {error}"),
            }
        }
    }
}
