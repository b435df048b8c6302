//! What the block cache does when the process's images are read, or go to a store.

use std::ops::Range;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::Direct;
use super::heap::{Heap, HostCopy};
use crate::abi::digest::BLOCK;

impl Direct {
    /// Gives up after a second, since a lock from outside may have blocked a thread that holds the heap.
    pub(super) fn try_lock_heap(&self) -> Option<MutexGuard<'_, Heap>> {
        self.heap.try_lock_for(Duration::from_secs(1))
    }

    /// The addresses to store. They are empty if the driver has saved that memory itself, since no restore then needs
    /// the cache.
    pub fn block_cache_to_store(&self) -> Option<Range<usize>> {
        if !self.transfer_thread.is_offloaded() {
            return Some(0..0);
        }
        self.block_cache()
    }

    pub fn block_cache(&self) -> Option<Range<usize>> {
        Some(self.try_lock_heap()?.block_cache.addresses())
    }

    /// Frees the block cache, which a store has in whole. From here on only a command's restore opens the gate.
    pub fn finish_streaming_out(&self) -> bool {
        let is_done = self.transfer_thread.may_offload()
            && self.try_lock_heap().is_some_and(|mut heap| heap.finish_saving());
        is_done.then(|| self.transfer_thread.set_keeps_context(true));
        is_done
    }

    pub fn offloaded_copies(&self) -> Option<Vec<(u64, HostCopy)>> {
        Some(self.try_lock_heap()?.offloaded_copies())
    }

    /// The bytes that were on the GPU.
    pub fn unpacked(&self, copy: &HostCopy) -> Option<Vec<u8>> {
        let bytes = self.try_lock_heap()?.block_cache.read(&copy.place)?;
        let Some(layout) = &copy.layout else { return Some(bytes) };
        let mut block = vec![0; BLOCK];
        layout.unpack(&bytes, &mut block);
        Some(block)
    }

    pub fn is_free_in_block_cache(&self, page: usize) -> bool {
        self.try_lock_heap().is_some_and(|heap| heap.block_cache.is_free(page))
    }

    /// Frees the block cache's pages if `release_pool` succeeds. The driver cannot restore until both are back.
    pub fn empty_block_cache_if(&self, release_pool: impl FnOnce() -> bool) -> bool {
        let is_offloaded = self.transfer_thread.is_offloaded();
        let Some(mut heap) = self.try_lock_heap() else { return !is_offloaded && release_pool() };
        let is_stored = release_pool();
        if is_stored {
            heap.block_cache.empty_all();
            if !is_offloaded {
                heap.forget_copies();
            }
        }
        is_stored
    }

    pub fn recount_block_cache(&self) {
        if let Some(mut heap) = self.try_lock_heap() {
            heap.block_cache.recount();
        }
    }
}
