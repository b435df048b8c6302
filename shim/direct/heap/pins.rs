//! Pins the block cache while a checkpoint has kept the context, so that the GPU reads it with no copy by the CPU.
//!
//! Pinning and unpinning each take about as long as a restore, and pins end with the context. So they are made only for
//! a process that has come back to its context before, and stay until a checkpoint takes that off the GPU.

use super::{Depth, Heap};
use crate::abi::cuda::CudaError;
use crate::abi::page::Field;
use crate::os::host_memory;
use crate::shim::direct::driver::Outcome;
use crate::shim::direct::resources::MAPPED_ON_DEVICE;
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
        self.may_pin = is_kept
            && self.keeps_context()
            && self.contexts.len() == 1
            && self.check_room(bytes / GPU_ROOM_DIVISOR).is_ok()
            && self.block_cache.prepare_for_pins(bytes as usize);
        if !self.may_pin
            && let Err(error) = self.unpin_all()
        {
            log!(Info, "cannot unpin the block cache: {error}");
        }
    }

    /// Does a little of the work, and clears `may_pin` at its end or at a failure, which costs only speed.
    pub fn pin_more(&mut self) -> Outcome {
        let is_wanted = std::mem::take(&mut self.may_pin) && self.status.get(Field::Stored) == 0;
        let Some((handle, context)) = self.contexts.iter_mut().next().filter(|_| is_wanted) else {
            return Ok(());
        };
        let (driver, cache) = (self.driver, &mut self.block_cache);
        let host_room = self.status.get(Field::BlockCacheBytes) / HOST_ROOM_DIVISOR;
        context.has_pins = true;
        self.may_pin = driver.within(*handle, || {
            if cache.unpin_to_trim(|start| driver.cuMemHostUnregister(start))? {
                return Ok(true);
            }
            if host_memory::own_headroom() < host_room {
                return Err(CudaError::OUT_OF_MEMORY);
            }
            // SAFETY: the cache neither frees nor moves pages that are pinned.
            cache.pin_more(PAGES_AT_ONCE, |run| unsafe {
                driver.cuMemHostRegister_v2(run.start, run.len(), MAPPED_ON_DEVICE)
            })
        })?;
        Ok(())
    }

    pub(super) fn unpin_all(&mut self) -> Outcome {
        let (driver, cache) = (self.driver, &mut self.block_cache);
        for (handle, context) in self.contexts.iter_mut().filter(|(_, context)| context.has_pins) {
            driver.within(*handle, || cache.unpin_all(|start| driver.cuMemHostUnregister(start)))?;
            context.has_pins = false;
        }
        Ok(())
    }
}
