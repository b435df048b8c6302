//! The pool's pages that hold the direct engine's copies, one block each.
//!
//! The cache is an image of its own, which the restore thread never touches. It shares only the free pages with the
//! staged engine's images.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Pool;
use super::image::{Image, MOST_PAGES, PoolParts};
use super::ranges::BLOCK_CACHE_RANGE;
use super::region::{PAGE, Region};
use crate::abi::page::Field;
use crate::abi::settings::AfterRestore;

pub struct BlockCache {
    pool: &'static Pool,
    image: Image,
    free: BTreeSet<usize>,
}

pub struct Granted {
    pub pages: Vec<usize>,
    /// The kernel could not move every page as the block cache grew, so no older copy can be trusted.
    pub lost_copies: bool,
}

impl BlockCache {
    pub fn new(pool: &'static Pool) -> Self {
        Self { pool, image: Image::new(), free: BTreeSet::new() }
    }

    /// The address is valid until the next `take`.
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

    /// Takes `count` unused pages, first those that have memory behind them. This adds no memory to the process.
    pub fn take(&mut self, count: usize) -> Option<Granted> {
        let had = self.image.region().pages();
        let size = had + count.saturating_sub(self.free.len());
        let mut lost_copies = false;
        if size > had {
            let page_worker = &self.pool.page_worker;
            let larger = (size <= MOST_PAGES).then(|| Region::map(size, page_worker.placement()))??;
            lost_copies = !self.image.relocate(larger, page_worker);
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

    /// Moves the pool's free pages behind the pages that were taken, and returns the bytes that those still lack.
    pub fn use_free_pages(&mut self) -> u64 {
        let mut free_pages = self.pool.lock_free_pages();
        let mut parts = PoolParts { free_pages: Some(&mut free_pages), ..self.pool.parts() };
        for run in self.unbacked_runs() {
            self.image.place_free_pages(run, &mut parts);
        }
        self.publish();
        (self.unbacked_runs().iter().map(Range::len).sum::<usize>() * PAGE) as u64
    }

    /// Marks every taken page as resident. The caller must fault in each one that was not resident before.
    pub fn commit(&mut self) {
        self.pool.page_worker.stop_preallocating();
        self.image.make_resident(&self.unbacked_runs(), &mut self.pool.parts());
        self.publish();
    }

    /// For GPUs on several nodes, whose lanes each run on their own.
    pub fn place_near_writers(&self) {
        self.image.region().place_near_writers();
    }

    /// The pages that were taken and have no memory yet.
    fn unbacked_runs(&self) -> Vec<Range<usize>> {
        let is_unbacked = |page: &usize| !self.is_resident(*page) && !self.free.contains(page);
        let unbacked: Vec<_> = (0..self.image.region().pages()).filter(is_unbacked).collect();
        unbacked.chunk_by(|page, next| page + 1 == *next).map(|run| run[0]..run[0] + run.len()).collect()
    }

    /// Takes the memory from behind pages that were taken and hold nothing.
    pub fn empty(&mut self, pages: Vec<usize>) {
        pages.into_iter().for_each(|page| _ = self.image.evict(page, &mut self.pool.parts()));
        self.publish();
    }

    pub fn empty_all(&mut self) {
        self.image.empty(&mut self.pool.parts());
        self.publish();
    }

    /// Marks as resident the pages that were written from a store.
    pub fn recount(&mut self) {
        self.image.recount(&self.pool.page_worker);
        self.publish();
    }

    /// Frees the pages that hold no copy, as far as the pool is past `CUWAKE_POOL`.
    pub fn trim(&mut self) {
        let (page_worker, mut parts) = (&self.pool.page_worker, self.pool.parts());
        for page in self.free.iter().rev().copied() {
            if self.image.is_resident(page) && page_worker.is_over_floor() {
                self.image.evict(page, &mut parts);
            }
        }
        self.publish();
    }

    /// Gives up every page if `CUWAKE_AFTER_RESTORE` says so, and returns true then.
    pub fn release_if_asked(&mut self) -> bool {
        let is_asked = self.pool.after_restore == AfterRestore::Release;
        if is_asked {
            self.pool.page_worker.free_later(self.image.take_region(&self.pool.page_worker));
            self.free.clear();
            self.publish();
        }
        is_asked
    }

    fn publish(&self) {
        let resident = (0..self.image.region().pages()).filter(|page| self.is_resident(*page)).count();
        self.pool.status.set(Field::BlockCacheBytes, (resident * PAGE) as u64);
        self.pool.status.set_pool_range(BLOCK_CACHE_RANGE, self.image.region().addresses());
    }
}
