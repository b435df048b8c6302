//! Asks the kernel whether a page was ever written. The pool's own records miss writes that pass no hook.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use super::region::{PAGE, Region};
use crate::shim::sys;

/// Enough for the smallest base page, 4 KiB.
const ENTRIES: usize = PAGE / 4096;

pub struct Residency {
    base_page: usize,
    host_swaps: bool,
}

impl Residency {
    pub fn of_this_host() -> Self {
        // SAFETY: zeros are a valid `sysinfo`, which the kernel fills.
        unsafe {
            let mut info: libc::sysinfo = std::mem::zeroed();
            let host_swaps = libc::sysinfo(&mut info) != 0 || info.totalswap > 0;
            Self { base_page: sys::base_page(), host_swaps }
        }
    }

    /// True only if no part of the 2 MiB at `address` has memory behind it, so that all of it reads as zeros.
    pub fn is_untouched(&self, address: usize) -> bool {
        if self.host_swaps { self.absent_from_pagemap(address) } else { Self::absent_from_core(address) }
    }

    /// True if a page that was just discarded still has memory, which happens under qemu-user. If the kernel reports
    /// even a fresh page as touched, this cannot be checked, and the discard is trusted.
    pub fn is_seen_to_stay(&self, address: usize) -> bool {
        !self.is_untouched(address)
            && Region::reserve(1).is_none_or(|fresh| self.is_untouched(fresh.addresses().start))
    }

    fn absent_from_core(address: usize) -> bool {
        let mut resident = [0u8; ENTRIES];
        // SAFETY: the kernel writes a byte for each base page, and there is room for all.
        let answered = unsafe { libc::mincore(address as _, PAGE, resident.as_mut_ptr()) } == 0;
        answered && resident.iter().fold(0, |all, page| all | page) & 1 == 0
    }

    /// Slower than `mincore`, which takes a page that was swapped out for one never written.
    fn absent_from_pagemap(&self, address: usize) -> bool {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        // SAFETY: the path is a C string, and the descriptor is new and ours.
        let pagemap = unsafe {
            let descriptor =
                libc::open(c"/proc/thread-self/pagemap".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
            (descriptor >= 0).then(|| File::from_raw_fd(descriptor))
        };
        let mut entries = [0u8; ENTRIES * 8];
        let entries = &mut entries[..PAGE / self.base_page * 8];
        pagemap.is_some_and(|file| file.read_exact_at(entries, (address / self.base_page * 8) as u64).is_ok())
            && entries.as_chunks().0.iter().all(|entry| u64::from_ne_bytes(*entry) & PRESENT_OR_SWAPPED == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::super::region::Placement;
    use super::*;

    #[test]
    fn one_written_byte_shows_by_either_method() {
        for (host_swaps, small_pages) in [(false, false), (false, true), (true, false), (true, true)] {
            let residency = Residency { host_swaps, ..Residency::of_this_host() };
            let mut region = Region::map(3, Placement { small_pages, numa_node: None }).unwrap();
            region.bytes(1..2)[PAGE - 1] = 1;
            let untouched =
                [0, 1, 2].map(|page| residency.is_untouched(region.addresses().start + page * PAGE));
            assert_eq!(untouched, [true, false, true]);
        }
    }
}
