//! Lets the images leave for a store and come back, while the process is checkpointed.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::ranges::SLOTS;
use super::{Pool, span};
use crate::abi::page::Field;
use crate::shim::sys::log::log;

impl Pool {
    /// The addresses in each slot, if there is an image and the driver has yet to read it. Only hooked reads can
    /// wait for an image, so one that was written in any other way must stay.
    pub fn images_at_rest(&self) -> Option<[Range<usize>; SLOTS]> {
        let books = self.books();
        let buffers = self.windows.each_ref().map(|window| window.get());
        let mut open = books.slots.iter().zip(&buffers).filter(|(_, buffer)| !buffer.is_empty());
        let is_at_rest = open.all(|(slot, buffer)| !slot.was_read && slot.written == span(buffer.clone()));
        (is_at_rest && !self.is_idle()).then_some(buffers)
    }

    /// True only if all of the range is known to read as zeros.
    pub fn is_untouched(&self, slot: usize, addresses: Range<usize>) -> bool {
        self.books().slots.get(slot).is_some_and(|slot| slot.image.is_all_untouched(addresses))
    }

    /// Frees every page of the staged engine's. Returns false if the images are no longer those of that checkpoint.
    pub fn park(&self, checkpoint: u64) -> bool {
        let mut books = self.books();
        let is_read =
            |(slot, window): (&super::Slot, &super::Window)| slot.was_read && !window.get().is_empty();
        if self.is_idle()
            || self.status.get(Field::Checkpoints) != checkpoint
            || books.slots.iter().zip(&self.windows).any(is_read)
        {
            return false;
        }
        self.is_parked.store(true, SeqCst);
        books.slots.iter_mut().for_each(|slot| slot.image.empty(&mut self.tools()));
        drop(books);
        self.lock_stock().release(&self.janitor);
        // CRIU would dump what the janitor has not freed yet.
        self.janitor.free_retired();
        true
    }

    /// Every byte is back.
    pub fn unpark(&self) {
        self.books().slots.iter_mut().for_each(|slot| slot.image.recount(&self.janitor));
        self.is_parked.store(false, SeqCst);
        self.unparked.ring();
    }

    /// For the restore thread. It must not hold the books meanwhile.
    pub(super) fn wait_while_parked(&self) {
        log!(Error, "a restore waits for the image, which is in a store; run `cuwake restore`");
        self.status.set(Field::AwaitsImage, 1);
        loop {
            let rings = self.unparked.rings();
            if !self.is_parked.load(SeqCst) {
                return self.status.set(Field::AwaitsImage, 0);
            }
            self.unparked.wait(rings);
        }
    }
}
