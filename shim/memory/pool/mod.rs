//! The host memory that holds images. It stands in for the driver's staging buffers, from `open` to `close`.
//!
//! Everything that the hooks call here runs on the driver's restore thread, which may be the only one awake:
//! nothing allocates, starts a thread or waits for one of the shim's own.

mod block_cache;
mod free_pages;
mod image;
mod page_worker;
mod ranges;
mod region;
mod residency;
mod space;
mod stored;
#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

pub use self::block_cache::{BlockCache, PinChange};
use self::free_pages::FreePages;
use self::image::{Image, MOST_PAGES, PoolParts};
use self::page_worker::PageWorker;
use self::ranges::SLOTS;
use self::region::PAGE;
pub use self::region::Region;
use super::copy::CopyWorkers;
use crate::abi::cuda::State;
use crate::abi::journal;
use crate::abi::page::{Field, Note, Page};
use crate::abi::settings::{AfterRestore, Settings};
use crate::abi::units::Bytes;
use crate::shim::sys::log::{log, note};
use crate::shim::sys::{self, Notifier, base_page};

/// Where an open staging buffer is, readable by any thread without a lock.
#[derive(Default)]
struct OpenRange {
    start: AtomicUsize,
    length: AtomicUsize,
}

impl OpenRange {
    fn get(&self) -> Range<usize> {
        let length = self.length.load(Acquire);
        let start = self.start.load(Acquire);
        start..start + length
    }
}

struct Slot {
    image: Image,
    /// The driver chose the address, so the addresses go back to it at `close`.
    placed_by_driver: bool,
    /// The sum of `span` over the copies so far.
    written: u64,
    was_read: bool,
}

/// A checksum of a range that adds up over adjacent ranges, as a length does. Unlike with a length, a range that is
/// written twice cannot hide one that is left out.
fn span(range: Range<usize>) -> u64 {
    let scramble = |address: usize| BuildHasherDefault::<DefaultHasher>::new().hash_one(address);
    scramble(range.end).wrapping_sub(scramble(range.start))
}

/// Takes the lock by yielding until it is free. Sleeping on a lock allocates, and so can waking a sleeper.
fn without_sleeping<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    loop {
        match mutex.try_lock() {
            Some(guard) => return guard,
            None => std::thread::yield_now(),
        }
    }
}

struct PoolState {
    slots: [Slot; SLOTS],
    first_write: Option<Instant>,
    first_read: Option<Instant>,
}

pub struct Pool {
    open_ranges: [OpenRange; SLOTS],
    open_count: AtomicUsize,
    state: Mutex<PoolState>,
    /// Shared with the block cache. If the lock is held, the restore thread goes on without free pages.
    free_pages: Mutex<FreePages>,
    /// The images are in a store. This is set only while `state` is locked.
    is_stored: AtomicBool,
    fetched: Notifier,
    workers: CopyWorkers,
    page_worker: Arc<PageWorker>,
    after_restore: AfterRestore,
    status: &'static Page,
}

impl Pool {
    pub fn new(settings: &Settings, workers: CopyWorkers, status: &'static Page) -> Self {
        let slot = |_| Slot { image: Image::new(), placed_by_driver: false, written: 0, was_read: false };
        let state = PoolState { slots: std::array::from_fn(slot), first_write: None, first_read: None };
        Self {
            open_ranges: Default::default(),
            open_count: AtomicUsize::new(0),
            state: Mutex::new(state),
            free_pages: Mutex::default(),
            is_stored: AtomicBool::new(false),
            fetched: Notifier::new(),
            workers,
            page_worker: Arc::new(PageWorker::new(settings, status)),
            after_restore: settings.after_restore,
            status,
        }
    }

    pub fn start_page_worker(&self) -> std::io::Result<()> {
        let page_worker = self.page_worker.clone();
        sys::spawn("cuwake-pool", move || page_worker.serve()).map(drop)
    }

    pub fn preallocate_near(&self, numa_node: Option<usize>) {
        self.page_worker.preallocate_near(numa_node);
    }

    pub fn workers(&self) -> &CopyWorkers {
        &self.workers
    }

    /// Huge pages on that node, which are no part of any image.
    pub fn map_apart(&self, pages: usize, numa_node: Option<usize>) -> Option<Region> {
        Region::map(pages, region::Placement { numa_node, ..self.page_worker.placement() })
    }

    fn parts(&self) -> PoolParts<'_> {
        PoolParts { workers: &self.workers, page_worker: &self.page_worker, free_pages: None }
    }

    /// True if no staging buffer is open. Every other `memcpy` in libcuda pays only for this check.
    pub fn is_idle(&self) -> bool {
        self.open_count.load(Acquire) == 0
    }

    /// The slot of an open buffer that shares a byte with this range.
    pub fn overlapping(&self, address: usize, length: usize) -> Option<usize> {
        let overlaps =
            |buffer: Range<usize>| buffer.start.max(address) < buffer.end.min(address.saturating_add(length));
        self.open_ranges.iter().position(|range| overlaps(range.get()))
    }

    fn holding(&self, address: usize, length: usize) -> Option<usize> {
        let slot = self.overlapping(address, length)?;
        let buffer = self.open_ranges[slot].get();
        (buffer.start <= address && length <= buffer.end.saturating_sub(address)).then_some(slot)
    }

    /// Only the restore thread, and a thread that serves a command's request for an image, ever take this lock.
    fn state(&self) -> MutexGuard<'_, PoolState> {
        without_sleeping(&self.state)
    }

    fn lock_free_pages(&self) -> MutexGuard<'_, FreePages> {
        without_sleeping(&self.free_pages)
    }

    /// Serves the driver's staging `mmap`, or returns `None` to leave it to the kernel.
    ///
    /// # Safety
    /// The arguments must be those of a private anonymous `mmap` that the caller may make.
    pub unsafe fn open(&self, address: usize, length: usize, flags: c_int) -> Option<usize> {
        self.status.set(Field::PoolBegan, journal::now());
        let mut state = self.state();
        let PoolState { slots, first_write, first_read } = &mut *state;
        let index = self.open_ranges.iter().position(|range| range.get().is_empty())?;
        let image = &mut slots[index].image;
        let pages = Some(length.div_ceil(PAGE)).filter(|pages| (1..=MOST_PAGES).contains(pages))?;
        let (had, placement) = (image.region().pages(), self.page_worker.placement());
        self.page_worker.stop_preallocating();

        let start = if address == 0 {
            let size = pages.max(had.min(self.page_worker.floor()));
            if size != had {
                image.relocate(Region::map(size, placement)?, &self.page_worker);
            }
            image.region().addresses().start
        } else {
            // SAFETY: this is the caller's own mapping, less the populating, and it is handed to us.
            unsafe {
                let protection = libc::PROT_READ | libc::PROT_WRITE;
                let start = region::map_anonymous(address, length, protection, flags & !libc::MAP_POPULATE)?;
                image.relocate(Region::adopt(start..start + length, placement), &self.page_worker);
                start
            }
        };
        let mut free_pages = self.free_pages.try_lock();
        let mut parts = PoolParts { free_pages: free_pages.as_deref_mut(), ..self.parts() };
        // Driver 580 writes every byte. Another may leave some alone, and count on them being zeros.
        if self.status.notes().any(|note| note == Note::UntestedDriver) {
            image.clear(&self.workers);
        }
        image.begin(pages.min(image.region().pages()), had == 0, &mut parts);
        self.status.set_pool_range(index, image.region().addresses());
        let slot = &mut slots[index];
        (slot.placed_by_driver, slot.written, slot.was_read) = (address != 0, 0, false);

        if self.is_idle() {
            (*first_write, *first_read) = (None, None);
            self.begin_cycle();
        }
        self.status.add(Field::ImageBytes, length as u64);
        self.open_ranges[index].start.store(start, Release);
        self.open_ranges[index].length.store(length, Release);
        self.open_count.fetch_add(1, Release);
        log!(Info, "serving a staging buffer of {} at {start:#x}", Bytes(length as u64));
        self.status.set(Field::PoolEnded, journal::now());
        Some(start)
    }

    fn begin_cycle(&self) {
        self.status.begin_cycle();
        self.status.set(Field::KeepsContext, 0);
        self.status.set(Field::Threads, self.workers.size() as u64);
        self.status.set_state(State::Checkpointing);
    }

    /// Does a `memcpy` between a staging buffer and other memory. Returns false for any other copy.
    ///
    /// # Safety
    /// As for `memmove`.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, length: usize) -> bool {
        let (to_address, from_address) = (to as usize, from as usize);
        let (index, saving) = match (self.holding(to_address, length), self.holding(from_address, length)) {
            (Some(index), None) => (index, true),
            (None, Some(index)) => (index, false),
            _ => return false,
        };
        if to_address.abs_diff(from_address) < length {
            return false;
        }
        // SAFETY: the caller lends both ranges, and they do not overlap.
        let (to, from) =
            unsafe { (std::slice::from_raw_parts_mut(to, length), std::slice::from_raw_parts(from, length)) };
        let mut state = self.state();
        while self.is_stored.load(Acquire) {
            drop(state);
            self.wait_while_stored();
            state = self.state();
        }
        let PoolState { slots, first_write, first_read } = &mut *state;
        let (slot, status) = (&mut slots[index], self.status);
        let begin = || {
            status.set(Field::CopyBegan, journal::now());
            Instant::now()
        };
        if saving {
            let since = *first_write.get_or_insert_with(begin);
            let mut free_pages = self.free_pages.try_lock();
            let zeros = slot.image.write(
                to,
                from,
                &mut PoolParts { free_pages: free_pages.as_deref_mut(), ..self.parts() },
            );
            slot.written = slot.written.wrapping_add(span(to_address..to_address + length));
            status.add(Field::OutBytes, length as u64);
            status.add(Field::OutZeroBytes, zeros as u64);
            status.set(Field::OutNanos, since.elapsed().as_nanos() as u64);
            if status.get(Field::OutBytes) >= status.get(Field::ImageBytes) {
                status.set_state(State::Checkpointed);
            }
        } else {
            let since = *first_read.get_or_insert_with(begin);
            slot.image.read(to, from, &self.workers);
            slot.was_read = true;
            status.add(Field::InBytes, length as u64);
            status.set(Field::InNanos, since.elapsed().as_nanos() as u64);
            status.set_state(State::Restoring);
        }
        true
    }

    /// Serves the driver's `munmap` of a whole staging buffer. Returns false for any other range.
    pub fn close(&self, address: usize, length: usize) -> bool {
        let Some(index) = self.overlapping(address, length) else { return false };
        let mut state = self.state();
        let buffer = self.open_ranges[index].get();
        if address != buffer.start || length.div_ceil(base_page()) != buffer.len().div_ceil(base_page()) {
            return false;
        }
        self.status.set(Field::PoolBegan, journal::now());
        self.close_range(index);
        let Slot { image, placed_by_driver, written, was_read } = &mut state.slots[index];
        // The driver may count on the bytes that it leaves unwritten being zeros, as in a fresh mapping.
        let fully_rewritten = *written == span(buffer.clone());
        if !fully_rewritten && *was_read {
            note(self.status, Note::UnhookedWrites);
        }
        if *placed_by_driver {
            let inner = image.region().addresses();
            match Region::map(image.region().pages(), self.page_worker.placement()) {
                Some(own) => image.relocate(own, &self.page_worker),
                None => drop(image.take_region(&self.page_worker)),
            }
            // Only the two ends are unmapped, since another thread may have been given the middle already.
            for end in [buffer.start..inner.start.min(buffer.end), inner.end..buffer.end] {
                // SAFETY: the driver is giving this range up.
                unsafe { region::unmap(end) };
            }
        }
        let release = self.after_restore == AfterRestore::Release;
        if release || !fully_rewritten || image.is_too_fragmented() {
            self.page_worker.free_later(image.take_region(&self.page_worker));
        }
        if release && let Some(mut free_pages) = self.free_pages.try_lock() {
            free_pages.release(&self.page_worker);
        }
        self.status.set_pool_range(index, image.region().addresses());
        self.status.set(Field::PoolEnded, journal::now());
        true
    }

    /// The driver is changing this range in a way that we do not know. Every buffer in it becomes the driver's
    /// own, with the bytes that it holds.
    pub fn abandon(&self, address: usize, length: usize) {
        while let Some(index) = self.overlapping(address, length) {
            let mut state = self.state();
            let buffer = self.open_ranges[index].get();
            self.close_range(index);
            let mut region = state.slots[index].image.take_region(&self.page_worker);
            let given = region.take_front(buffer.end.saturating_sub(region.addresses().start).div_ceil(PAGE));
            // SAFETY: past the buffer's last small page, the addresses are still ours.
            unsafe { region::unmap(buffer.end.next_multiple_of(base_page())..given.addresses().end) };
            std::mem::forget(given);
            self.page_worker.free_later(region);
            self.status.set_pool_range(index, 0..0);
            note(self.status, Note::UnexpectedRelease);
        }
    }

    fn close_range(&self, index: usize) {
        if self.open_ranges[index].length.swap(0, Release) != 0 && self.open_count.fetch_sub(1, Release) == 1
        {
            self.status.set_state(State::Running);
        }
    }
}
