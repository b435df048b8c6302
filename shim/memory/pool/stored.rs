//! Frees the images' pages once a store has them, and makes a restore wait until they are fetched again.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::ranges::SLOTS;
use super::{Pool, span};
use crate::abi::page::Field;
use crate::shim::sys::log::log;

impl Pool {
    /// The addresses in each slot, if there is an image and the driver has yet to read it. `None` also if an image
    /// was not written wholly through the hooks: the driver may then read it without them, and such a read cannot
    /// wait for a fetch.
    pub fn images_to_store(&self) -> Option<[Range<usize>; SLOTS]> {
        let state = self.state();
        let buffers = self.open_ranges.each_ref().map(|range| range.get());
        let mut open = state.slots.iter().zip(&buffers).filter(|(_, buffer)| !buffer.is_empty());
        let can_be_stored = open.all(|(slot, buffer)| !slot.was_read && slot.written == span(buffer.clone()));
        (can_be_stored && !self.is_idle()).then_some(buffers)
    }

    /// True only if all of the range is known to read as zeros.
    pub fn is_untouched(&self, slot: usize, addresses: Range<usize>) -> bool {
        self.state().slots.get(slot).is_some_and(|slot| slot.image.is_all_untouched(addresses))
    }

    /// Frees every page of the staged engine's. Returns false if the images are no longer those of that checkpoint.
    pub fn release_to_store(&self, checkpoint: u64) -> bool {
        let mut state = self.state();
        let is_read =
            |(slot, range): (&super::Slot, &super::OpenRange)| slot.was_read && !range.get().is_empty();
        if self.is_idle()
            || self.status.get(Field::Checkpoints) != checkpoint
            || state.slots.iter().zip(&self.open_ranges).any(is_read)
        {
            return false;
        }
        self.is_stored.store(true, SeqCst);
        state.slots.iter_mut().for_each(|slot| slot.image.empty(&mut self.parts()));
        drop(state);
        self.lock_free_pages().release(&self.page_worker);
        // CRIU would dump what the page worker has not freed yet.
        self.page_worker.free_queued();
        true
    }

    /// Lets the restore thread read the images. Every byte must have been written back.
    pub fn finish_fetch(&self) {
        self.state().slots.iter_mut().for_each(|slot| slot.image.recount(&self.page_worker));
        self.is_stored.store(false, SeqCst);
        self.fetched.notify();
    }

    /// Blocks the restore thread until `finish_fetch`. The caller must not hold the pool's `state`.
    pub(super) fn wait_while_stored(&self) {
        log!(Error, "a restore waits for the image, which is in a store; run `cuwake restore`");
        self.status.set(Field::AwaitsImage, 1);
        loop {
            let notified = self.fetched.count();
            if !self.is_stored.load(SeqCst) {
                return self.status.set(Field::AwaitsImage, 0);
            }
            self.fetched.wait(notified);
        }
    }
}
