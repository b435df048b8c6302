//! The pages behind one staging buffer, and the copies into and out of them.
//!
//! The rule here is that the buffer always reads as what was written to it. A page is swapped for another
//! only if the kernel says that it was never written, and freed only if its bytes say that it holds zeros.
//! The books below steer speed, never correctness, so writes that pass no hook and copies in any order are safe.

use std::mem;
use std::ops::Range;

use super::free_pages::Stock;
use super::page_worker::Janitor;
use super::region::{PAGE, Region};
use super::residency::Residency;
use crate::abi::page::{Field, Note};
use crate::shim::memory::copy::Crew;
use crate::shim::sys::log::note;

/// 2 TiB.
pub const MOST_PAGES: usize = 1 << 20;
/// Moving pages in splits the mapping, and a process has about 65,000 mappings in all.
const MOST_SEAMS: usize = 16_384;
/// How far pages are made ready ahead of the copy, for each thread of the crew.
const PAGES_AHEAD: usize = 8;

#[derive(Clone, Copy, Default)]
struct Entry {
    resident: bool,
    hugetlb: bool,
    /// A mapping may start at this page. Older kernels move only one mapping at a time.
    seam: bool,
    /// Zeros were skipped here in this cycle, so there is no point in faulting it in ahead.
    skipped: bool,
}

/// What an image works with.
pub struct Tools<'a> {
    pub crew: &'a Crew,
    pub janitor: &'a Janitor,
    /// `None` while another thread has it, which may be frozen.
    pub stock: Option<&'a mut Stock>,
}

pub struct Image {
    region: Region,
    /// One for each page of `region`. Its capacity is reserved at the start, so it never allocates.
    entries: Vec<Entry>,
    seams: usize,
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
            seams: 0,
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
        self.seams >= MOST_SEAMS
    }

    /// Makes `region` the image's addresses. The pages keep their offsets, and those past its end are freed.
    /// Returns false if the kernel could not move some, which then read as zeros.
    pub fn relocate(&mut self, region: Region, janitor: &Janitor) -> bool {
        let mut old = mem::replace(&mut self.region, region);
        let kept = old.pages().min(self.region.pages());
        let (mut at, mut all_moved) = (0, true);
        while at < kept {
            let end = (at + 1..kept).find(|page| self.entries[*page].seam).unwrap_or(kept);
            if !old.take_front(end - at).move_to(&mut self.region, at, janitor.placement()) {
                self.write_off(at..end, janitor);
                all_moved = false;
            }
            at = end;
        }
        self.write_off(kept..self.entries.len(), janitor);
        janitor.retire(old);
        self.entries.truncate(kept);
        self.entries.resize(self.region.pages(), Entry::default());
        self.mark_seams(0..kept);
        self.seams = self.entries.iter().filter(|entry| entry.seam).count();
        all_moved
    }

    /// Gives up the addresses with their pages.
    pub fn take_region(&mut self, janitor: &Janitor) -> Region {
        self.write_off(0..self.entries.len(), janitor);
        self.entries.clear();
        self.seams = 0;
        mem::take(&mut self.region)
    }

    /// Makes every page read as zeros, and keeps its memory.
    pub fn clear(&mut self, crew: &Crew) {
        self.residency = Residency::of_this_host();
        for page in 0..self.region.pages() {
            if !self.is_untouched(page) {
                crew.clear(self.region.bytes(page..page + 1));
            }
        }
    }

    /// Readies the first `pages` for a checkpoint, before the driver sees them.
    pub fn begin(&mut self, pages: usize, is_new: bool, tools: &mut Tools) {
        self.residency = Residency::of_this_host();
        self.last_batch = 0..0;
        self.entries.iter_mut().for_each(|entry| entry.skipped = false);
        if is_new {
            // In one move while the crew sleeps, so that a dense image needs none during the copy.
            self.place_from_stock(0..pages, tools);
        }
        let missing = self.entries[..pages].iter().filter(|entry| !entry.resident).count();
        self.use_hugetlb = missing > 0 && tools.janitor.wants_hugetlb(missing);
    }

    /// Copies `from` to `to`, which lies in the staging buffer. Returns the bytes of zeros that took no memory.
    pub fn write(&mut self, to: &mut [u8], from: &[u8], tools: &mut Tools) -> usize {
        let (mut copied, mut skipped) = (0, 0);
        for (page, piece) in pieces(self.region.addresses(), to) {
            let Some(page) = page else { continue };
            if !tools.crew.is_zero(&from[piece.clone()]) {
                self.make_ready(page, tools);
                continue;
            }
            tools.crew.save(&mut to[copied..piece.start], &from[copied..piece.start]);
            copied = piece.end;
            if self.write_zeros(page, &mut to[piece.clone()], tools) {
                skipped += piece.len();
            }
        }
        tools.crew.save(&mut to[copied..], &from[copied..]);
        skipped
    }

    /// Copies `from`, which lies in the staging buffer, to `to`, without faulting in the pages of zeros.
    pub fn read(&self, to: &mut [u8], from: &[u8], crew: &Crew) {
        let mut copied = 0;
        for (page, piece) in pieces(self.region.addresses(), from) {
            if page.is_some_and(|page| self.is_untouched(page)) {
                crew.load(&mut to[copied..piece.start], &from[copied..piece.start]);
                copied = piece.end;
                crew.load_zeros(&mut to[piece]);
            }
        }
        crew.load(&mut to[copied..], &from[copied..]);
    }

    fn is_untouched(&self, page: usize) -> bool {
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
    pub fn empty(&mut self, tools: &mut Tools) {
        for page in 0..self.region.pages() {
            if !self.is_untouched(page) {
                self.evict(page, tools);
            }
        }
    }

    /// Books the pages that were written past the hooks.
    pub fn recount(&mut self, janitor: &Janitor) {
        for page in 0..self.region.pages() {
            if !self.is_untouched(page) {
                self.book(page..page + 1, janitor);
            }
        }
    }

    /// Returns true if the page takes no memory afterwards.
    fn write_zeros(&mut self, page: usize, piece: &mut [u8], tools: &mut Tools) -> bool {
        if !self.is_untouched(page) {
            self.book(page..page + 1, tools.janitor);
            let before = piece.as_ptr() as usize % PAGE;
            let zeroes_the_page = before + piece.len() == PAGE
                && tools.crew.is_zero(&self.region.bytes(page..page + 1)[..before]);
            if !(zeroes_the_page && self.evict(page, tools)) {
                tools.crew.clear(piece);
                return false;
            }
        }
        self.entries[page].skipped = true;
        true
    }

    /// Takes the memory from behind a page, so that it reads as zeros.
    pub fn evict(&mut self, page: usize, tools: &mut Tools) -> bool {
        let pages = page..page + 1;
        if self.entries[page].hugetlb {
            // An empty hugetlb mapping could raise SIGBUS later, so an ordinary one takes its place.
            let placement = tools.janitor.placement();
            let ordinary = Region::map(1, placement).filter(|_| !self.is_too_fragmented());
            if !ordinary.is_some_and(|ordinary| ordinary.move_to(&mut self.region, page, placement)) {
                return false;
            }
            self.mark_seams(pages.clone());
        } else {
            if let Some(stock) = &mut tools.stock
                && stock.wants_a_page(tools.janitor)
            {
                tools.crew.clear(self.region.bytes(pages.clone()));
                if stock.keep(&mut self.region, page, tools.janitor) {
                    self.entries[page].resident = false;
                    return true;
                }
            }
            let address = self.region.addresses().start + page * PAGE;
            if !self.region.discard(page) || self.residency.is_seen_to_stay(address) {
                return false;
            }
        }
        self.write_off(pages, tools.janitor);
        true
    }

    /// Puts memory behind `page` and some after it. Left to the copy, every thread would fault on the same page.
    fn make_ready(&mut self, page: usize, tools: &mut Tools) {
        if self.entries[page].resident {
            return;
        }
        let threads = tools.crew.size();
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
        let mut ready = self.place_from_stock(untouched.clone(), tools);
        if self.use_hugetlb && ready < untouched.end && self.place_hugetlb(ready..untouched.end, tools) {
            ready = untouched.end;
        }
        let rest = self.region.bytes(ready..batch.end);
        if !tools.crew.populate(rest) {
            tools.crew.touch(rest);
        }
        self.book(ready..batch.end, tools.janitor);
    }

    /// Books these untouched pages. Ordinary ones get their memory only as they are written.
    pub fn furnish(&mut self, runs: &[Range<usize>], tools: &mut Tools) {
        let missing = runs.iter().map(Range::len).sum();
        self.use_hugetlb = missing > 0 && tools.janitor.wants_hugetlb(missing);
        for run in runs {
            if !(self.use_hugetlb && self.place_hugetlb(run.clone(), tools)) {
                self.book(run.clone(), tools.janitor);
            }
        }
    }

    /// Covers as many of these untouched pages as the stock can, and returns the first that it did not.
    pub fn place_from_stock(&mut self, mut pages: Range<usize>, tools: &mut Tools) -> usize {
        while !pages.is_empty() && !self.is_too_fragmented() {
            let Some((stocked, hugetlb)) =
                tools.stock.as_mut().and_then(|stock| stock.take(pages.len(), tools.janitor))
            else {
                break;
            };
            let count = stocked.pages();
            tools.janitor.status.subtract(Field::PoolBytes, (count * PAGE) as u64);
            if !self.place(stocked, pages.start, hugetlb, tools.janitor) {
                break;
            }
            pages.start += count;
        }
        pages.start
    }

    /// The pages are faulted in elsewhere first, so the driver never meets one that would raise SIGBUS.
    fn place_hugetlb(&mut self, pages: Range<usize>, tools: &mut Tools) -> bool {
        self.use_hugetlb = !self.is_too_fragmented()
            && Region::map_hugetlb(pages.len(), tools.janitor.placement()).is_some_and(|mut fresh| {
                tools.crew.populate(fresh.bytes(0..pages.len()))
                    && self.place(fresh, pages.start, true, tools.janitor)
            });
        if !self.use_hugetlb {
            note(tools.janitor.status, Note::HugetlbFellBack);
        }
        self.use_hugetlb
    }

    fn place(&mut self, zeros: Region, at: usize, hugetlb: bool, janitor: &Janitor) -> bool {
        let pages = at..at + zeros.pages();
        let moved = zeros.move_to(&mut self.region, at, janitor.placement());
        self.mark_seams(pages.clone());
        if moved {
            self.entries[pages.clone()].iter_mut().for_each(|entry| entry.hugetlb = hugetlb);
            self.book(pages, janitor);
        }
        moved
    }

    fn mark_seams(&mut self, pages: Range<usize>) {
        for page in [pages.start, pages.end] {
            if let Some(entry) = self.entries.get_mut(page) {
                self.seams += usize::from(!mem::replace(&mut entry.seam, true));
            }
        }
    }

    fn book(&mut self, pages: Range<usize>, janitor: &Janitor) {
        let new = self.entries[pages]
            .iter_mut()
            .filter_map(|entry| (!mem::replace(&mut entry.resident, true)).then_some(()));
        janitor.status.add(Field::PoolBytes, (new.count() * PAGE) as u64);
    }

    fn write_off(&mut self, pages: Range<usize>, janitor: &Janitor) {
        let mut freed = 0;
        for entry in &mut self.entries[pages] {
            freed += usize::from(entry.resident);
            *entry = Entry { seam: entry.seam, ..Entry::default() };
        }
        janitor.status.subtract(Field::PoolBytes, (freed * PAGE) as u64);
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
