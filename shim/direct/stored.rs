//! What the shelf does when the process's images leave for a store.

use std::ops::Range;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::Direct;
use super::heap::Heap;

impl Direct {
    /// A lock from outside may have stopped a thread that holds the heap.
    fn heap_at_rest(&self) -> Option<MutexGuard<'_, Heap>> {
        self.heap.try_lock_for(Duration::from_secs(1))
    }

    /// Empty if the driver has saved that memory itself, since the shelf is then only a cache.
    pub fn shelf_at_rest(&self) -> Option<Range<usize>> {
        if !self.keeper.is_away() {
            return Some(0..0);
        }
        Some(self.heap_at_rest()?.shelf.addresses())
    }

    pub fn is_free_on_shelf(&self, page: usize) -> bool {
        self.heap_at_rest().is_some_and(|heap| heap.shelf.is_free(page))
    }

    /// Frees the shelf's pages if `park_pool` succeeds. The driver cannot restore until both are back.
    pub fn park_shelf_if(&self, park_pool: impl FnOnce() -> bool) -> bool {
        let is_away = self.keeper.is_away();
        let Some(mut heap) = self.heap_at_rest() else { return !is_away && park_pool() };
        let is_parked = park_pool();
        if is_parked {
            heap.shelf.empty_all();
            if !is_away {
                heap.forget_copies();
            }
        }
        is_parked
    }

    pub fn recount_shelf(&self) {
        if let Some(mut heap) = self.heap_at_rest() {
            heap.shelf.recount();
        }
    }
}
