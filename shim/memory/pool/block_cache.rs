//! The pool's pages that hold the direct engine's copies, one block each.
//!
//! The shelf is an image of its own, which the restore thread never touches. The two share only the stock.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Pool;
use super::image::{Image, MOST_PAGES, Tools};
use super::ranges::SHELF_RANGE;
use super::region::{PAGE, Region};
use crate::abi::page::Field;
use crate::abi::settings::AfterRestore;

pub struct Shelf {
    pool: &'static Pool,
    image: Image,
    free: BTreeSet<usize>,
}

pub struct Granted {
    pub pages: Vec<usize>,
    /// The kernel could not move every page as the shelf grew, so no older copy can be trusted.
    pub lost_copies: bool,
}

impl Shelf {
    pub fn new(pool: &'static Pool) -> Self {
        Self { pool, image: Image::new(), free: BTreeSet::new() }
    }

    /// Holds until the next `take`.
    pub fn address(&self, page: usize) -> usize {
        self.image.region().addresses().start + page * PAGE
    }

    pub fn addresses(&self) -> Range<usize> {
        self.image.region().addresses()
    }

    pub fn is_free(&self, page: usize) -> bool {
        self.free.contains(&page)
    }

    pub fn is_resident(&self, page: usize) -> bool {
        self.image.is_resident(page)
    }

    /// Free pages, first those that have memory behind them. This adds no memory to the process.
    pub fn take(&mut self, count: usize) -> Option<Granted> {
        let had = self.image.region().pages();
        let size = had + count.saturating_sub(self.free.len());
        let mut lost_copies = false;
        if size > had {
            let janitor = &self.pool.janitor;
            let larger = (size <= MOST_PAGES).then(|| Region::map(size, janitor.placement()))??;
            lost_copies = !self.image.relocate(larger, janitor);
            self.free.extend(had..size);
        }
        let mut pages: Vec<_> = self.free.iter().copied().collect();
        pages.sort_by_key(|page| !self.is_resident(*page));
        pages.truncate(count);
        pages.iter().for_each(|page| _ = self.free.remove(page));
        Some(Granted { pages, lost_copies })
    }

    pub fn give_back(&mut self, page: usize) {
        self.free.insert(page);
    }

    /// Moves the stock behind the pages that were taken, and returns the bytes that they still lack.
    pub fn draw_on_stock(&mut self) -> u64 {
        let mut stock = self.pool.lock_stock();
        let mut tools = Tools { stock: Some(&mut stock), ..self.pool.tools() };
        for run in self.bare_runs() {
            self.image.place_from_stock(run, &mut tools);
        }
        self.publish();
        (self.bare_runs().iter().map(Range::len).sum::<usize>() * PAGE) as u64
    }

    /// Books the rest. Whoever copies there must fault each one in, unless `is_resident` said so before.
    pub fn commit(&mut self) {
        self.pool.janitor.stop_preallocating();
        self.image.furnish(&self.bare_runs(), &mut self.pool.tools());
        self.publish();
    }

    /// The pages that were taken and have no memory yet.
    fn bare_runs(&self) -> Vec<Range<usize>> {
        let is_bare = |page: &usize| !self.is_resident(*page) && !self.free.contains(page);
        let bare: Vec<_> = (0..self.image.region().pages()).filter(is_bare).collect();
        bare.chunk_by(|page, next| page + 1 == *next).map(|run| run[0]..run[0] + run.len()).collect()
    }

    /// Takes the memory from behind pages that were taken and hold nothing.
    pub fn empty(&mut self, pages: Vec<usize>) {
        pages.into_iter().for_each(|page| _ = self.image.evict(page, &mut self.pool.tools()));
        self.publish();
    }

    pub fn empty_all(&mut self) {
        self.image.empty(&mut self.pool.tools());
        self.publish();
    }

    /// After the pages were written from a store.
    pub fn recount(&mut self) {
        self.image.recount(&self.pool.janitor);
        self.publish();
    }

    /// Frees the pages that hold no copy, as far as the pool is past `CUWAKE_POOL`.
    pub fn trim(&mut self) {
        let (janitor, mut tools) = (&self.pool.janitor, self.pool.tools());
        for page in self.free.iter().rev().copied() {
            if self.image.is_resident(page) && janitor.is_over_floor() {
                self.image.evict(page, &mut tools);
            }
        }
        self.publish();
    }

    /// Gives up every page if `CUWAKE_AFTER_RESTORE` says so, and returns true then.
    pub fn release_if_asked(&mut self) -> bool {
        let is_asked = self.pool.after_restore == AfterRestore::Release;
        if is_asked {
            self.pool.janitor.retire(self.image.take_region(&self.pool.janitor));
            self.free.clear();
            self.publish();
        }
        is_asked
    }

    fn publish(&self) {
        let resident = (0..self.image.region().pages()).filter(|page| self.is_resident(*page)).count();
        self.pool.status.set(Field::BlockCacheBytes, (resident * PAGE) as u64);
        self.pool.status.set_pool_range(SHELF_RANGE, self.image.region().addresses());
    }
}
