//! The pool's pages that hold the direct engine's copies of blocks, plain or packed.
//!
//! The cache is an image of its own, which the restore thread never touches. It shares only the free pages with the
//! staged engine's images.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Pool;
use super::image::{Image, MOST_PAGES, PoolParts};
use super::ranges::BLOCK_CACHE_RANGE;
use super::region::{PAGE, Region};
use super::space::Space;
use crate::abi::page::Field;
use crate::abi::settings::AfterRestore;

pub struct BlockCache {
    pool: &'static Pool,
    image: Image,
    space: Space,
}

impl BlockCache {
    pub fn new(pool: &'static Pool) -> Self {
        Self { pool, image: Image::new(), space: Space::default() }
    }

    /// They are valid until the next `take`.
    pub fn addresses_of(&self, place: &Range<usize>) -> Range<usize> {
        let start = self.addresses().start;
        start + place.start..start + place.end
    }

    /// `None` for a place from before the cache was released.
    pub fn read(&self, place: &Range<usize>) -> Option<Vec<u8>> {
        let start = (place.end <= self.addresses().len()).then(|| self.addresses_of(place).start)?;
        // SAFETY: the place lies in the cache, which is borrowed.
        Some(unsafe { std::slice::from_raw_parts(start as *const u8, place.len()) }.to_vec())
    }

    pub fn pages_of(place: &Range<usize>) -> Range<usize> {
        place.start / PAGE..place.end.div_ceil(PAGE)
    }

    pub fn addresses(&self) -> Range<usize> {
        self.image.region().addresses()
    }

    pub fn is_free(&self, page: usize) -> bool {
        self.space.is_free(page)
    }

    fn is_resident(&self, page: usize) -> bool {
        page < self.image.region().pages() && self.image.is_resident(page)
    }

    /// A place of each length, as offsets. This adds no memory to the process.
    pub fn take(&mut self, lengths: &[usize]) -> Option<Vec<Range<usize>>> {
        let mut space = self.space.clone();
        let places = space.take(lengths, |page| self.is_resident(page));
        if space.pages() > self.image.region().pages() {
            let (size, page_worker) = (space.pages(), &self.pool.page_worker);
            let larger =
                (size <= MOST_PAGES).then(|| Region::map_unaccounted(size, page_worker.placement()))??;
            self.image.relocate(larger, page_worker);
        }
        self.space = space;
        Some(places)
    }

    pub fn give_back(&mut self, place: Range<usize>) {
        self.space.give_back(place);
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

    /// Marks these pages as resident. Returns those that were not, which the caller must fault in.
    pub fn commit(&mut self, mut pages: BTreeSet<usize>) -> BTreeSet<usize> {
        pages.retain(|page| !self.is_resident(*page));
        self.pool.page_worker.stop_preallocating();
        self.image.make_resident(&runs_of(&Vec::from_iter(pages.iter().copied())), &mut self.pool.parts());
        self.publish();
        pages
    }

    /// For GPUs on several nodes, whose lanes each run on their own.
    pub fn place_near_writers(&self) {
        self.image.region().place_near_writers();
    }

    /// The pages that were taken and have no memory yet.
    fn unbacked_runs(&self) -> Vec<Range<usize>> {
        let is_unbacked = |page: &usize| !self.is_resident(*page) && !self.is_free(*page);
        runs_of(&Vec::from_iter((0..self.image.region().pages()).filter(is_unbacked)))
    }

    /// Takes the memory from behind pages whose bytes are not needed.
    pub fn empty(&mut self, pages: BTreeSet<usize>) {
        for page in pages.range(..self.image.region().pages()) {
            self.image.evict(*page, &mut self.pool.parts());
        }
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
        for page in (0..self.space.pages()).rev() {
            if self.image.is_resident(page) && self.space.is_free(page) && page_worker.is_over_floor() {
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
            self.space = Space::default();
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

fn runs_of(pages: &[usize]) -> Vec<Range<usize>> {
    pages.chunk_by(|page, next| page + 1 == *next).map(|run| run[0]..run[0] + run.len()).collect()
}
