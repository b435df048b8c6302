//! Passes the block cache to and from a store a window of pages at a time, where it does not fit in host memory.
//!
//! On the way out the GPU keeps every byte until the store has them all. On the way in the store does. So a stream
//! that breaks off in either direction loses nothing, and starts again from its first page.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Heap, Room};
use crate::abi::cuda::CudaError;
use crate::abi::digest::BLOCK;
use crate::abi::page::Field;
use crate::abi::protocol::Window;
use crate::shim::direct::driver::Outcome;
use crate::shim::memory::pool::BlockCache;

impl Heap {
    /// Returns its bytes. The stream is broken off unless the caller sets `streamed_to` again.
    fn begin_window(&mut self, window: Window) -> Outcome<Range<usize>> {
        let follows = self.streamed_to.take() == Some(window.start) || window.start == 0;
        let bytes = window.start as usize * BLOCK..window.end as usize * BLOCK;
        (follows && window.start <= window.end).then_some(bytes).ok_or(CudaError::ILLEGAL_STATE)
    }

    /// Frees the pages before the window, which the command has read, and fills those in it.
    pub fn save_window(&mut self, window: Window) -> Outcome {
        let bytes = self.begin_window(window)?;
        if self.status.is_streamed() || self.keeps_context() {
            return Err(CudaError::ILLEGAL_STATE);
        }
        self.rescan_shared()?;
        let mut read: BTreeSet<_> = (0..window.start as usize).collect();
        for allocation in self.moved() {
            let copies = allocation.blocks.iter_mut().filter_map(|block| block.copy.as_mut());
            for copy in copies.filter(|copy| copy.place.start < bytes.start) {
                // What is off the GPU already has no other copy yet.
                match allocation.is_loaded {
                    true => copy.is_complete = false,
                    false => BlockCache::pages_of(&copy.place).for_each(|page| _ = read.remove(&page)),
                }
            }
        }
        self.block_cache.empty(read);
        self.copy_out(bytes, false)?;
        self.streamed_to = Some(window.end);
        Ok(())
    }

    /// For when the store has every page. Returns false unless the stream has reached the last one.
    pub fn finish_saving(&mut self) -> bool {
        let pages = self.block_cache.addresses().len() / BLOCK;
        let is_whole =
            self.streamed_to.take().is_some_and(|end| end as usize >= pages) && !self.status.is_streamed();
        if is_whole {
            self.status.set(Field::Streamed, 1);
            self.blocks().filter_map(|block| block.copy.as_mut()).for_each(|copy| copy.is_complete = true);
            self.block_cache.empty_all();
        }
        is_whole
    }

    /// Reloads the blocks that end in the window, and frees its pages but the last, in which the next block may begin.
    pub fn load_window(&mut self, window: Window) -> Outcome {
        let bytes = self.begin_window(window)?;
        // Another tool's checkpoint may have left some.
        self.unpin_all();
        let is_last = bytes.end >= self.block_cache.addresses().len();
        let loaded = self.reload_part(bytes.start..if is_last { usize::MAX } else { bytes.end }, Room::Free);
        if is_last && loaded.is_ok() {
            self.block_cache.empty_all();
            self.forget_copies();
            self.status.set(Field::Stored, 0);
            self.status.set(Field::Streamed, 0);
        } else {
            self.block_cache.empty(window.spent().collect());
            self.streamed_to = loaded.is_ok().then_some(window.end);
        }
        loaded
    }
}
