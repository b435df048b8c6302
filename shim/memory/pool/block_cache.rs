//! The pool's pages that hold the direct engine's copies of blocks, plain or packed.
//!
//! The cache is an image of its own, which the restore thread never touches. It shares only the free pages with the
//! staged engine's images. A page that the driver has pinned is neither freed nor moved, since the GPU would go on
//! reading the old one.

use std::collections::{BTreeMap, BTreeSet};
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
    /// The address space that follows the image, so that it can grow without moving.
    room: Region,
    /// The end of each run of pages that was pinned as one, by its start.
    pinned: BTreeMap<usize, usize>,
}

/// For a run of pages.
pub enum PinChange {
    /// They hold copies.
    Pin(Range<usize>),
    /// `trim` would free some of them.
    Unpin(Range<usize>),
}

impl BlockCache {
    pub fn new(pool: &'static Pool) -> Self {
        let (space, room, pinned) = Default::default();
        Self { pool, image: Image::new(), space, room, pinned }
    }

    /// They are valid until the next `take`.
    pub fn addresses_of(&self, place: &Range<usize>) -> Range<usize> {
        let start = self.addresses().start;
        start + place.start..start + place.end
    }

    pub fn addresses_of_pages(&self, pages: &Range<usize>) -> Range<usize> {
        self.addresses_of(&(pages.start * PAGE..pages.end * PAGE))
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

    /// A place of each length, as offsets. This adds no memory to the process. It fails if pinned pages would have to
    /// move.
    pub fn take(&mut self, lengths: &[usize]) -> Option<Vec<Range<usize>>> {
        let mut space = self.space.clone();
        let places = space.take(lengths, |page| self.is_resident(page));
        match (space.pages() <= MOST_PAGES)
            .then(|| space.pages().saturating_sub(self.image.region().pages()))?
        {
            0 => {}
            more if more <= self.room.pages() => {
                self.image.extend(self.room.open_front(more, self.pool.page_worker.placement())?);
            }
            _ => self.relocate(space.pages(), 0)?,
        }
        self.space = space;
        Some(places)
    }

    fn relocate(&mut self, pages: usize, room: usize) -> Option<()> {
        let mut all = self.pinned.is_empty().then(|| Region::reserve_unaccounted(pages + room))??;
        let page_worker = &self.pool.page_worker;
        self.image.relocate(all.open_front(pages, page_worker.placement())?, page_worker);
        self.room = all;
        Some(())
    }

    /// Leaves room to grow by that much, unless it is too late. Returns false if pins would not last.
    pub fn prepare_for_pins(&mut self, bytes: usize) -> bool {
        let is_ready = !self.pinned.is_empty() || self.room.pages() >= bytes / PAGE;
        self.pool.after_restore != AfterRestore::Release
            && (is_ready || self.relocate(self.image.region().pages(), 2 * bytes / PAGE).is_some())
    }

    /// The first that begins at page `from` or later.
    pub fn next_pin_change(&self, from: usize, most_pages: usize) -> Option<PinChange> {
        let is_wanted =
            |page: &usize| self.is_resident(*page) && !self.has_pinned(*page) && !self.is_free(*page);
        (from..self.image.region().pages()).find_map(|page| match self.pinned.get(&page) {
            Some(&end) => (page..end).any(|it| self.is_surplus(it)).then_some(PinChange::Unpin(page..end)),
            None => {
                let count = (page..).take(most_pages).take_while(is_wanted).count();
                (count > 0).then_some(PinChange::Pin(page..page + count))
            }
        })
    }

    pub fn pinned_runs(&self) -> Vec<Range<usize>> {
        self.pinned.iter().map(|(start, end)| *start..*end).collect()
    }

    pub fn mark_pinned(&mut self, run: &Range<usize>) {
        self.pinned.insert(run.start, run.end);
        self.pool.status.add(Field::PinnedBytes, (run.len() * PAGE) as u64);
    }

    pub fn mark_unpinned(&mut self, run: &Range<usize>) {
        self.pinned.remove(&run.start);
        self.pool.status.subtract(Field::PinnedBytes, (run.len() * PAGE) as u64);
    }

    /// True if one run holds all of it. The driver refuses a copy that reaches past the run in which it starts.
    pub fn is_pinned(&self, place: &Range<usize>) -> bool {
        self.pinned.range(..=place.start / PAGE).next_back().is_some_and(|(_, end)| place.end <= end * PAGE)
    }

    fn has_pinned(&self, page: usize) -> bool {
        self.is_pinned(&(page * PAGE..(page + 1) * PAGE))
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
            self.evict(*page);
        }
        self.publish();
    }

    pub fn empty_all(&mut self) {
        let pages = 0..self.image.region().pages();
        self.empty(pages.filter(|page| !self.image.is_untouched(*page)).collect());
    }

    fn evict(&mut self, page: usize) {
        if !self.has_pinned(page) {
            self.image.evict(page, &mut self.pool.parts());
        }
    }

    /// Marks as resident the pages that were written from a store.
    pub fn recount(&mut self) {
        self.image.recount(&self.pool.page_worker);
        self.publish();
    }

    /// Frees the pages that hold no copy, as far as the pool is past `CUWAKE_POOL`.
    pub fn trim(&mut self) {
        self.trim_pages(0..self.space.pages());
    }

    pub fn trim_pages(&mut self, pages: Range<usize>) {
        for page in pages.rev() {
            if self.is_surplus(page) {
                self.evict(page);
            }
        }
        self.publish();
    }

    fn is_surplus(&self, page: usize) -> bool {
        self.is_resident(page) && self.is_free(page) && self.pool.page_worker.is_over_floor()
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
