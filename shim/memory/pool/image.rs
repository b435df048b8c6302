//! The pages behind one staging buffer, and the copies into and out of them.
//!
//! The buffer always reads as what was written to it. A page is swapped for another only if the kernel says that it
//! was never written, and freed only if its bytes are zeros. The entries below affect only speed, so writes that pass
//! no hook and copies in any order are safe.

use std::mem;
use std::ops::Range;

use super::free_pages::FreePages;
use super::page_worker::PageWorker;
use super::region::{PAGE, Region};
use super::residency::Residency;
use crate::abi::page::{Field, Note};
use crate::shim::memory::copy::CopyWorkers;
use crate::shim::sys::log::note;

/// 2 TiB.
pub const MOST_PAGES: usize = 1 << 20;
/// Moving pages in splits the mapping, and a process has about 65,000 mappings in all.
const MOST_MAPPINGS: usize = 16_384;
/// How many pages are faulted in ahead of the copy, for each copy worker.
const PAGES_AHEAD: usize = 8;

#[derive(Clone, Copy, Default)]
struct Entry {
    resident: bool,
    hugetlb: bool,
    /// A mapping may start at this page. Older kernels move only one mapping at a time.
    starts_mapping: bool,
    /// Zeros were skipped here in this cycle, so there is no point in faulting it in ahead.
    skipped: bool,
}

/// The parts of the pool that an image uses.
pub struct PoolParts<'a> {
    pub workers: &'a CopyWorkers,
    pub page_worker: &'a PageWorker,
    /// `None` while another thread has it, which may be frozen.
    pub free_pages: Option<&'a mut FreePages>,
}

pub struct Image {
    region: Region,
    /// One for each page of `region`. Its capacity is reserved at the start, so it never allocates.
    entries: Vec<Entry>,
    mappings: usize,
    residency: Residency,
    use_hugetlb: bool,
    /// The pages last made ready. The next batch doubles if the data runs on from there.
    last_batch: Range<usize>,
}

impl Image {
    pub fn new() -> Self {
        Self {
            region: Region::default(),
            entries: Vec::with_capacity(MOST_PAGES),
            mappings: 0,
            residency: Residency::of_this_host(),
            use_hugetlb: false,
            last_batch: 0..0,
        }
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn is_resident(&self, page: usize) -> bool {
        self.entries[page].resident
    }

    pub fn is_too_fragmented(&self) -> bool {
        self.mappings >= MOST_MAPPINGS
    }

    /// Makes `region` the image's addresses. The pages keep their offsets, and those past its end are freed.
    pub fn relocate(&mut self, region: Region, page_worker: &PageWorker) {
        let mut old = mem::replace(&mut self.region, region);
        let (kept, mut at) = (old.pages().min(self.region.pages()), 0);
        while at < kept {
            let end = (at + 1..kept).find(|page| self.entries[*page].starts_mapping).unwrap_or(kept);
            let moved = old.take_front(end - at).try_move_to(&mut self.region, at, page_worker.placement());
            // They may be the only copy of memory that is off the GPU.
            if let Err(mut unmoved) = moved {
                for page in (at..end).filter(|page| self.entries[*page].resident) {
                    self.region
                        .bytes(page..page + 1)
                        .copy_from_slice(unmoved.bytes(page - at..page - at + 1));
                    unmoved.discard(page - at);
                }
                self.entries[at..end].iter_mut().for_each(|entry| entry.hugetlb = false);
            }
            at = end;
        }
        self.mark_freed(kept..self.entries.len(), page_worker);
        page_worker.free_later(old);
        self.entries.truncate(kept);
        self.entries.resize(self.region.pages(), Entry::default());
        self.mark_mapping_edges(0..kept);
        self.mappings = self.entries.iter().filter(|entry| entry.starts_mapping).count();
    }

    /// Adds the untouched addresses that follow the image's.
    pub fn extend(&mut self, more: Region) {
        let end = self.region.pages();
        self.region.append(more);
        self.entries.resize(self.region.pages(), Entry::default());
        self.mark_mapping_edges(end..end);
    }

    /// Gives up the addresses with their pages.
    pub fn take_region(&mut self, page_worker: &PageWorker) -> Region {
        self.mark_freed(0..self.entries.len(), page_worker);
        self.entries.clear();
        self.mappings = 0;
        mem::take(&mut self.region)
    }

    /// Makes every page read as zeros, and keeps its memory.
    pub fn clear(&mut self, workers: &CopyWorkers) {
        self.residency = Residency::of_this_host();
        for page in 0..self.region.pages() {
            if !self.is_untouched(page) {
                workers.clear(self.region.bytes(page..page + 1));
            }
        }
    }

    /// Readies the first `pages` for a checkpoint, before the driver sees them.
    pub fn begin(&mut self, pages: usize, is_new: bool, parts: &mut PoolParts) {
        self.residency = Residency::of_this_host();
        self.last_batch = 0..0;
        self.entries.iter_mut().for_each(|entry| entry.skipped = false);
        if is_new {
            // Free pages are moved in now, while the workers sleep, so that a dense image needs no move during the
            // copy.
            self.place_free_pages(0..pages, parts);
        }
        let missing = self.entries[..pages].iter().filter(|entry| !entry.resident).count();
        self.use_hugetlb = missing > 0 && parts.page_worker.wants_hugetlb(missing);
    }

    /// Copies `from` to `to`, which lies in the staging buffer. Returns the bytes of zeros that took no memory.
    pub fn write(&mut self, to: &mut [u8], from: &[u8], parts: &mut PoolParts) -> usize {
        let (mut copied, mut skipped) = (0, 0);
        for (page, piece) in pieces(self.region.addresses(), to) {
            let Some(page) = page else { continue };
            if !parts.workers.is_zero(&from[piece.clone()]) {
                self.make_ready(page, parts);
                continue;
            }
            parts.workers.save(&mut to[copied..piece.start], &from[copied..piece.start]);
            copied = piece.end;
            if self.write_zeros(page, &mut to[piece.clone()], parts) {
                skipped += piece.len();
            }
        }
        parts.workers.save(&mut to[copied..], &from[copied..]);
        skipped
    }

    /// Copies `from`, which lies in the staging buffer, to `to`, without faulting in the pages of zeros.
    pub fn read(&self, to: &mut [u8], from: &[u8], workers: &CopyWorkers) {
        let mut copied = 0;
        for (page, piece) in pieces(self.region.addresses(), from) {
            if page.is_some_and(|page| self.is_untouched(page)) {
                workers.load(&mut to[copied..piece.start], &from[copied..piece.start]);
                copied = piece.end;
                workers.load_zeros(&mut to[piece]);
            }
        }
        workers.load(&mut to[copied..], &from[copied..]);
    }

    pub fn is_untouched(&self, page: usize) -> bool {
        !self.entries[page].resident
            && self.residency.is_untouched(self.region.addresses().start + page * PAGE)
    }

    pub fn is_all_untouched(&self, addresses: Range<usize>) -> bool {
        let own = self.region.addresses();
        let page = |address| (address - own.start) / PAGE;
        own.start <= addresses.start
            && addresses.end <= own.end
            && (page(addresses.start)..=page(addresses.end - 1)).all(|page| self.is_untouched(page))
    }

    /// Frees every page that can be freed. The others keep their bytes.
    pub fn empty(&mut self, parts: &mut PoolParts) {
        for page in 0..self.region.pages() {
            if !self.is_untouched(page) {
                self.evict(page, parts);
            }
        }
    }

    /// Marks as resident the pages that were written without a hook.
    pub fn recount(&mut self, page_worker: &PageWorker) {
        for page in 0..self.region.pages() {
            if !self.is_untouched(page) {
                self.mark_resident(page..page + 1, page_worker);
            }
        }
    }

    /// Returns true if the page takes no memory afterwards.
    fn write_zeros(&mut self, page: usize, piece: &mut [u8], parts: &mut PoolParts) -> bool {
        if !self.is_untouched(page) {
            self.mark_resident(page..page + 1, parts.page_worker);
            let before = piece.as_ptr() as usize % PAGE;
            let zeroes_the_page = before + piece.len() == PAGE
                && parts.workers.is_zero(&self.region.bytes(page..page + 1)[..before]);
            if !(zeroes_the_page && self.evict(page, parts)) {
                parts.workers.clear(piece);
                return false;
            }
        }
        self.entries[page].skipped = true;
        true
    }

    /// Takes the memory from behind a page, so that it reads as zeros.
    pub fn evict(&mut self, page: usize, parts: &mut PoolParts) -> bool {
        let pages = page..page + 1;
        if self.entries[page].hugetlb {
            // An empty hugetlb mapping could raise SIGBUS later, so an ordinary one takes its place.
            let placement = parts.page_worker.placement();
            let ordinary = Region::map(1, placement).filter(|_| !self.is_too_fragmented());
            if !ordinary.is_some_and(|ordinary| ordinary.move_to(&mut self.region, page, placement)) {
                return false;
            }
            self.mark_mapping_edges(pages.clone());
        } else {
            if let Some(free_pages) = &mut parts.free_pages
                && free_pages.wants_a_page(parts.page_worker)
            {
                parts.workers.clear(self.region.bytes(pages.clone()));
                if free_pages.keep(&mut self.region, page, parts.page_worker) {
                    self.entries[page].resident = false;
                    return true;
                }
            }
            let address = self.region.addresses().start + page * PAGE;
            if !self.region.discard(page) || self.residency.is_seen_to_stay(address) {
                return false;
            }
        }
        self.mark_freed(pages, parts.page_worker);
        true
    }

    /// Puts memory behind `page` and some after it. Left to the copy, every thread would fault on the same page.
    fn make_ready(&mut self, page: usize, parts: &mut PoolParts) {
        if self.entries[page].resident {
            return;
        }
        let threads = parts.workers.size();
        let runs_on = self.last_batch.end == page && page > 0;
        let wanted =
            if runs_on { (2 * self.last_batch.len()).clamp(threads, PAGES_AHEAD * threads) } else { 1 };
        let ahead = self.entries[page + 1..]
            .iter()
            .take(wanted - 1)
            .take_while(|entry| !entry.resident && !entry.skipped);
        let batch = page..page + 1 + ahead.count();
        self.last_batch = batch.clone();

        let untouched = page..batch.clone().find(|page| !self.is_untouched(*page)).unwrap_or(batch.end);
        let mut ready = self.place_free_pages(untouched.clone(), parts);
        if self.use_hugetlb && ready < untouched.end && self.place_hugetlb(ready..untouched.end, parts) {
            ready = untouched.end;
        }
        let rest = self.region.bytes(ready..batch.end);
        if !parts.workers.populate(rest) {
            parts.workers.touch(rest);
        }
        self.mark_resident(ready..batch.end, parts.page_worker);
    }

    /// Marks these untouched pages as resident. Hugetlb pages get their memory now, and ordinary ones as they are
    /// written.
    pub fn make_resident(&mut self, runs: &[Range<usize>], parts: &mut PoolParts) {
        let missing = runs.iter().map(Range::len).sum();
        self.use_hugetlb = missing > 0 && parts.page_worker.wants_hugetlb(missing);
        for run in runs {
            if !(self.use_hugetlb && self.place_hugetlb(run.clone(), parts)) {
                self.mark_resident(run.clone(), parts.page_worker);
            }
        }
    }

    /// Moves free pages behind as many of these untouched pages as it can, and returns the first that got none.
    pub fn place_free_pages(&mut self, mut pages: Range<usize>, parts: &mut PoolParts) -> usize {
        while !pages.is_empty() && !self.is_too_fragmented() {
            let Some((taken, hugetlb)) = parts
                .free_pages
                .as_mut()
                .and_then(|free_pages| free_pages.take(pages.len(), parts.page_worker))
            else {
                break;
            };
            let count = taken.pages();
            parts.page_worker.status.subtract(Field::PoolBytes, (count * PAGE) as u64);
            if !self.place(taken, pages.start, hugetlb, parts.page_worker) {
                break;
            }
            pages.start += count;
        }
        pages.start
    }

    /// The pages are faulted in elsewhere first, so the driver never meets one that would raise SIGBUS.
    fn place_hugetlb(&mut self, pages: Range<usize>, parts: &mut PoolParts) -> bool {
        self.use_hugetlb = !self.is_too_fragmented()
            && Region::map_hugetlb(pages.len(), parts.page_worker.placement()).is_some_and(|mut fresh| {
                parts.workers.populate(fresh.bytes(0..pages.len()))
                    && self.place(fresh, pages.start, true, parts.page_worker)
            });
        if !self.use_hugetlb {
            note(parts.page_worker.status, Note::HugetlbFellBack);
        }
        self.use_hugetlb
    }

    fn place(&mut self, zeros: Region, at: usize, hugetlb: bool, page_worker: &PageWorker) -> bool {
        let pages = at..at + zeros.pages();
        let moved = zeros.move_to(&mut self.region, at, page_worker.placement());
        self.mark_mapping_edges(pages.clone());
        if moved {
            self.entries[pages.clone()].iter_mut().for_each(|entry| entry.hugetlb = hugetlb);
            self.mark_resident(pages, page_worker);
        }
        moved
    }

    fn mark_mapping_edges(&mut self, pages: Range<usize>) {
        for page in [pages.start, pages.end] {
            if let Some(entry) = self.entries.get_mut(page) {
                self.mappings += usize::from(!mem::replace(&mut entry.starts_mapping, true));
            }
        }
    }

    fn mark_resident(&mut self, pages: Range<usize>, page_worker: &PageWorker) {
        let new = self.entries[pages]
            .iter_mut()
            .filter_map(|entry| (!mem::replace(&mut entry.resident, true)).then_some(()));
        page_worker.status.add(Field::PoolBytes, (new.count() * PAGE) as u64);
    }

    fn mark_freed(&mut self, pages: Range<usize>, page_worker: &PageWorker) {
        let mut freed = 0;
        for entry in &mut self.entries[pages] {
            freed += usize::from(entry.resident);
            *entry = Entry { starts_mapping: entry.starts_mapping, ..Entry::default() };
        }
        page_worker.status.subtract(Field::PoolBytes, (freed * PAGE) as u64);
    }
}

/// Cuts `bytes` at page boundaries, into offsets and the page of `region` that each lies in. The ends of a
/// buffer that the driver placed at an unaligned address lie in none.
fn pieces(region: Range<usize>, bytes: &[u8]) -> impl Iterator<Item = (Option<usize>, Range<usize>)> + use<> {
    let (start, length) = (bytes.as_ptr() as usize, bytes.len());
    let mut offset = 0;
    std::iter::from_fn(move || {
        let address = start + offset;
        let piece = offset..length.min(offset + PAGE - address % PAGE);
        offset = piece.end;
        (!piece.is_empty())
            .then(|| (region.contains(&address).then(|| (address - region.start) / PAGE), piece))
    })
}
