//! An owned run of 2 MiB pages of address space. Only its owner may change its mapping.
//!
//! These are raw system calls, since an allocator that wraps libc's may take a lock.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, slice};

use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE, c_int};

pub const PAGE: usize = 2 << 20;
/// The span of one page table, which the kernel moves whole between aligned addresses.
const TABLE: usize = 1 << 30;
const HUGETLB: c_int = libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// How new memory should be backed.
#[derive(Clone, Copy, Default)]
pub struct Placement {
    pub small_pages: bool,
    pub numa_node: Option<usize>,
}

#[derive(Default)]
pub struct Region {
    start: usize,
    pages: usize,
}

/// # Safety
/// With `MAP_FIXED`, the range must be the caller's to replace.
pub unsafe fn map_anonymous(address: usize, length: usize, protection: c_int, flags: c_int) -> Option<usize> {
    let flags = flags | MAP_PRIVATE | MAP_ANONYMOUS;
    // SAFETY: the caller's promise.
    let mapped = unsafe { libc::syscall(libc::SYS_mmap, address, length, protection, flags, -1, 0usize) };
    (mapped != -1).then_some(mapped as usize)
}

/// # Safety
/// The range must be the caller's, and unused from now on.
pub unsafe fn unmap(range: Range<usize>) {
    if !range.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { libc::syscall(libc::SYS_munmap, range.start, range.len()) };
    }
}

impl Region {
    /// Address space alone, to move pages into. Its bytes must not be used until then.
    pub fn reserve(pages: usize) -> Option<Self> {
        Self::reserve_with(pages, 0)
    }

    fn reserve_with(pages: usize, flags: c_int) -> Option<Self> {
        let length = pages.checked_mul(PAGE)?;
        let alignment = if length >= TABLE { TABLE } else { PAGE };
        // SAFETY: the kernel picks a free range, and we give back only its two ends.
        unsafe {
            let padded = map_anonymous(0, length + alignment, libc::PROT_NONE, flags)?;
            let start = padded.next_multiple_of(alignment);
            unmap(padded..start);
            unmap(start + length..padded + length + alignment);
            Some(Self { start, pages })
        }
    }

    /// Zeros that take no memory yet. It is accounted as the driver's own buffer would be, so an image that
    /// can never fit fails here and not in the OOM killer.
    pub fn map(pages: usize, placement: Placement) -> Option<Self> {
        Self::reserve(pages)?.opened(placement)
    }

    /// As `reserve`, for what may be larger than the host's memory, since it passes through to a store.
    pub fn reserve_unaccounted(pages: usize) -> Option<Self> {
        Self::reserve_with(pages, libc::MAP_NORESERVE)
    }

    /// Splits zeros that take no memory yet off the front of a reservation. After a failure none of it is left.
    pub fn open_front(&mut self, pages: usize, placement: Placement) -> Option<Self> {
        let mut rest = mem::take(self);
        rest.take_front(pages).opened(placement).inspect(|_| *self = rest)
    }

    fn opened(self, placement: Placement) -> Option<Self> {
        self.advise(0..self.pages, placement);
        // SAFETY: the range is ours. Unlike a second mmap, this leaves no hole if it fails.
        (unsafe { libc::mprotect(self.start as _, self.pages * PAGE, READ_WRITE) } == 0).then_some(self)
    }

    /// Whether this many hugetlb pages are free for this process just now.
    pub fn hugetlb_has(pages: usize) -> bool {
        // SAFETY: the kernel picks a free range, which is given back as the region drops.
        unsafe { map_anonymous(0, pages * PAGE, READ_WRITE, HUGETLB) }
            .map(|start| Self { start, pages })
            .is_some()
    }

    /// A store to one of these pages may raise `SIGBUS` until it has been populated. None is reserved, because
    /// moving part of a mapping makes the kernel leak the rest's reservations until the host reboots.
    pub fn map_hugetlb(pages: usize, placement: Placement) -> Option<Self> {
        // SAFETY: the kernel picks a free range.
        let start = unsafe { map_anonymous(0, pages * PAGE, READ_WRITE, HUGETLB | libc::MAP_NORESERVE)? };
        let region = Self { start, pages };
        region.advise(0..pages, placement);
        Some(region)
    }

    /// The whole pages inside `range`.
    ///
    /// # Safety
    /// `range` must be private anonymous memory that the caller hands over.
    pub unsafe fn adopt(range: Range<usize>, placement: Placement) -> Self {
        let start = range.start.next_multiple_of(PAGE);
        let region = Self { start, pages: range.end.saturating_sub(start) / PAGE };
        region.advise(0..region.pages, placement);
        region
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn addresses(&self) -> Range<usize> {
        self.addresses_of(0..self.pages)
    }

    fn addresses_of(&self, pages: Range<usize>) -> Range<usize> {
        assert!(pages.start <= pages.end && pages.end <= self.pages);
        self.start + pages.start * PAGE..self.start + pages.end * PAGE
    }

    pub fn bytes(&mut self, pages: Range<usize>) -> &mut [u8] {
        let range = self.addresses_of(pages);
        // SAFETY: the pages are ours, and borrowed with `self`.
        unsafe { slice::from_raw_parts_mut(range.start as *mut u8, range.len()) }
    }

    /// Splits off up to `pages` from the front.
    pub fn take_front(&mut self, pages: usize) -> Self {
        let front = Self { start: self.start, pages: pages.min(self.pages) };
        self.start = front.addresses().end;
        self.pages -= front.pages;
        front
    }

    /// Adds the region that follows this one.
    pub fn append(&mut self, next: Self) {
        if self.pages == 0 {
            self.start = next.start;
        }
        assert_eq!(self.addresses().end, next.start);
        self.pages += next.pages;
        mem::forget(next);
    }

    /// Moves these pages, which must lie in one mapping, over those of `target` from page `at`. If the kernel
    /// refuses, they are freed and that part of `target` is as it was, or reads as zeros.
    pub fn move_to(self, target: &mut Self, at: usize, placement: Placement) -> bool {
        self.try_move_to(target, at, placement).is_ok()
    }

    /// As `move_to`, but gives the pages back if the kernel refuses.
    pub fn try_move_to(self, target: &mut Self, at: usize, placement: Placement) -> Result<(), Self> {
        let pages = at..at + self.pages;
        if target.receive(self.start, pages.clone(), 0) {
            mem::forget(self);
            return Ok(());
        }
        target.remap_if_unmapped(pages, placement);
        Err(self)
    }

    /// Moves one page to the front of `target`, and leaves zeros in its place. Needs Linux 5.7. After a failure
    /// `target` is empty.
    pub fn give_page(&mut self, page: usize, target: &mut Self) -> bool {
        let address = self.addresses_of(page..page + 1).start;
        let moved = target.receive(address, 0..1, libc::MREMAP_DONTUNMAP);
        if moved {
            // qemu-user takes the place for unmapped until it is told otherwise.
            // SAFETY: the page is ours, and has this protection already.
            unsafe { libc::mprotect(address as _, PAGE, READ_WRITE) };
        } else {
            // The kernel may have unmapped that page and given it to another thread, so it is no longer ours.
            mem::forget(mem::take(target).take_front(1));
        }
        moved
    }

    fn receive(&mut self, from: usize, pages: Range<usize>, flags: c_int) -> bool {
        let to = self.addresses_of(pages);
        let flags = flags | MREMAP_MAYMOVE | MREMAP_FIXED;
        // SAFETY: both callers own the source, and the destination is ours.
        unsafe { libc::syscall(libc::SYS_mremap, from, to.len(), to.len(), flags, to.start) != -1 }
    }

    /// Maps zeros over `pages` if a failed move left them unmapped. That happens only if the kernel is out of memory
    /// for page tables.
    fn remap_if_unmapped(&mut self, pages: Range<usize>, placement: Placement) {
        let range = self.addresses_of(pages.clone());
        // SAFETY: this flag replaces nothing, and a range that landed elsewhere is ours to give back.
        unsafe {
            match map_anonymous(
                range.start,
                range.len(),
                READ_WRITE,
                libc::MAP_FIXED_NOREPLACE | libc::MAP_NORESERVE,
            ) {
                Some(start) if start == range.start => self.advise(pages, placement),
                Some(start) => unmap(start..start + range.len()),
                None => {}
            }
        }
    }

    /// Frees an ordinary page, which then reads as zeros. Fails on locked memory.
    pub fn discard(&mut self, page: usize) -> bool {
        // SAFETY: the page is ours.
        unsafe { libc::madvise(self.addresses_of(page..page + 1).start as _, PAGE, libc::MADV_DONTNEED) == 0 }
    }

    /// From now on, a new page comes from the node of the thread that first writes it.
    pub fn place_near_writers(&self) {
        let range = self.addresses();
        // SAFETY: the range is ours, and this policy takes no mask and moves no page.
        unsafe {
            libc::syscall(libc::SYS_mbind, range.start, range.len(), libc::MPOL_DEFAULT, 0usize, 0usize, 0)
        };
    }

    /// Each of these may be refused, at a cost in speed only.
    fn advise(&self, pages: Range<usize>, placement: Placement) {
        let range = self.addresses_of(pages);
        let size = if placement.small_pages { libc::MADV_NOHUGEPAGE } else { libc::MADV_HUGEPAGE };
        for advice in [size, libc::MADV_DONTFORK] {
            // SAFETY: the range is ours, and neither advice changes its bytes.
            unsafe { libc::madvise(range.start as _, range.len(), advice) };
        }
        let mut nodes = [0u64; 16];
        if let Some(node) = placement.numa_node.filter(|node| *node < 1023) {
            nodes[node / 64] = 1 << (node % 64);
            // SAFETY: the kernel reads at most 1,024 bits of the mask.
            unsafe {
                libc::syscall(
                    libc::SYS_mbind,
                    range.start,
                    range.len(),
                    libc::MPOL_PREFERRED,
                    &nodes,
                    1024usize,
                    0,
                )
            };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing borrows it.
        unsafe { unmap(self.addresses()) };
    }
}

/// Passes a region between threads in one atomic step, so that it never has two owners.
#[derive(Default)]
pub struct Mailbox(AtomicU64);

impl Mailbox {
    const COUNT_BITS: u32 = 28;

    /// Gives the region back if the box is full.
    pub fn put(&self, region: Region) -> Result<(), Region> {
        let packed = (((region.start / PAGE) << Self::COUNT_BITS) | region.pages) as u64;
        if region.pages > 0 && self.0.compare_exchange(0, packed, SeqCst, SeqCst).is_err() {
            return Err(region);
        }
        mem::forget(region);
        Ok(())
    }

    /// An empty box gives an empty region.
    pub fn take(&self) -> Region {
        let packed = self.0.swap(0, SeqCst) as usize;
        Region { start: (packed >> Self::COUNT_BITS) * PAGE, pages: packed & ((1 << Self::COUNT_BITS) - 1) }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.take();
    }
}
