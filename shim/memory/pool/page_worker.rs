//! The pool's background thread: it preallocates pages, and frees the regions that are handed to it.
//!
//! It shares no region with the restore thread: each region passes between them through a mailbox. So this thread can
//! be frozen at any point, and never touches an image when it resumes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use super::ranges::FRESH_RANGES;
use super::region::{Mailbox, PAGE, Placement, Region};
use crate::abi::page::{Field, Note, Page};
use crate::abi::settings::{Pages, Settings};
use crate::abi::units::Bytes;
use crate::os::{cpus, host_memory};
use crate::shim::sys::log::{log, note};
use crate::shim::sys::{self, Notifier};

/// Pages faulted in or freed at a time: few enough not to hold up the program's own `mmap`.
const ROUND: usize = 128;
const NO_NODE: usize = usize::MAX;

pub struct PageWorker {
    pub status: &'static Page,
    pages: Pages,
    linux: (u32, u32),
    /// `CUWAKE_POOL` in pages. Freed pages are kept while the pool is no larger.
    floor: AtomicUsize,
    numa_node: AtomicUsize,
    preallocation_asked: AtomicBool,
    preallocation_stopped: AtomicBool,
    /// Preallocated zeros, ordinary and hugetlb.
    pub fresh: [Mailbox; 2],
    to_free: [Mailbox; 16],
    freeing: parking_lot::Mutex<()>,
    notifier: Notifier,
}

impl PageWorker {
    pub fn new(settings: &Settings, status: &'static Page) -> Self {
        Self {
            status,
            pages: settings.pages,
            linux: linux_version().unwrap_or_default(),
            floor: AtomicUsize::new((settings.pool as usize).div_ceil(PAGE)),
            numa_node: AtomicUsize::new(NO_NODE),
            preallocation_asked: AtomicBool::new(false),
            preallocation_stopped: AtomicBool::new(false),
            fresh: Default::default(),
            to_free: Default::default(),
            freeing: Default::default(),
            notifier: Notifier::default(),
        }
    }

    pub fn floor(&self) -> usize {
        self.floor.load(SeqCst)
    }

    pub fn is_over_floor(&self) -> bool {
        self.status.get(Field::PoolBytes) > (self.floor() * PAGE) as u64
    }

    pub fn placement(&self) -> Placement {
        let numa_node = Some(self.numa_node.load(SeqCst)).filter(|node| *node != NO_NODE);
        Placement { small_pages: self.pages == Pages::Small, numa_node }
    }

    pub fn preallocate_near(&self, numa_node: Option<usize>) {
        self.numa_node.store(numa_node.unwrap_or(NO_NODE), SeqCst);
        self.status.set(Field::PoolPending, (self.floor() * PAGE) as u64);
        self.preallocation_asked.store(true, SeqCst);
        self.notifier.notify();
    }

    /// From the first checkpoint on, the copy workers fault in what is missing.
    pub fn stop_preallocating(&self) {
        self.preallocation_stopped.store(true, SeqCst);
    }

    /// Frees the region in the background, or at once if the page worker is far behind.
    pub fn free_later(&self, region: Region) {
        let mut region = Some(region).filter(|region| region.pages() > 0);
        for mailbox in &self.to_free {
            region = region.and_then(|region| mailbox.put(region).err());
        }
        self.notifier.notify();
    }

    /// Whether `pages` should come from hugetlb: always if asked for, and by default if that many are free.
    pub fn wants_hugetlb(&self, pages: usize) -> bool {
        // Pages reach an image by mremap. Before 5.16 it refuses hugetlb, and only after unmapping the destination.
        let usable = |pages| self.linux >= (5, 16) && Region::hugetlb_has(pages);
        match self.pages {
            Pages::Auto => usable(pages),
            Pages::Hugetlb if usable(1) => true,
            Pages::Hugetlb => {
                note(self.status, Note::HugetlbFellBack);
                false
            }
            Pages::Thp | Pages::Small => false,
        }
    }

    pub fn serve(&self) {
        loop {
            let notified = self.notifier.count();
            self.do_pending_work();
            self.notifier.wait(notified);
        }
    }

    pub fn do_pending_work(&self) {
        if self.preallocation_asked.swap(false, SeqCst) {
            self.preallocate();
            self.status.set(Field::PoolPending, 0);
        }
        self.free_queued();
    }

    /// Returns when every queued region is freed, by this thread or another. It may wait, so the restore thread must
    /// not call it.
    pub fn free_queued(&self) {
        let _alone = self.freeing.lock();
        for mailbox in &self.to_free {
            let mut region = mailbox.take();
            while region.take_front(ROUND).pages() > 0 {}
        }
    }

    fn preallocate(&self) {
        let mut wanted = self.floor();
        if wanted > 0 && self.wants_hugetlb(wanted) {
            wanted -=
                Region::map_hugetlb(wanted, self.placement()).map_or(0, |region| self.fill(region, true));
            if wanted > 0 && !self.preallocation_stopped.load(SeqCst) {
                note(self.status, Note::HugetlbFellBack);
            }
        }
        if wanted == 0 {
            return;
        }
        let (bytes, free) = ((wanted * PAGE) as u64, host_memory::own_headroom());
        match (bytes <= free / 10 * 9).then(|| Region::map(wanted, self.placement())).flatten() {
            Some(region) => _ = self.fill(region, false),
            None => {
                self.floor.fetch_sub(wanted, SeqCst);
                log!(Warn, "CUWAKE_POOL asks for {} and {} is free; using auto", Bytes(bytes), Bytes(free));
            }
        }
    }

    /// Publishes each round as it is ready, and returns the pages filled.
    fn fill(&self, mut region: Region, hugetlb: bool) -> usize {
        let lanes = cpus::usable().div_ceil(4).min(4);
        let mailbox = &self.fresh[usize::from(hugetlb)];
        let mut filled = 0;
        while region.pages() > 0 && !self.preallocation_stopped.load(SeqCst) {
            let mut round = region.take_front(ROUND);
            let pages = round.pages();
            // Other processes may be preallocating too.
            if !hugetlb && host_memory::own_headroom() < 2 * (pages * PAGE) as u64 {
                log!(
                    Warn,
                    "memory ran short, so only {} of CUWAKE_POOL is preallocated",
                    Bytes((filled * PAGE) as u64)
                );
                break;
            }
            if !populate_in_lanes(round.bytes(0..pages), lanes) {
                if hugetlb {
                    break;
                }
                sys::touch(round.bytes(0..pages));
            }
            self.status.add(Field::PoolBytes, (pages * PAGE) as u64);
            self.status.subtract(Field::PoolPending, (pages * PAGE) as u64);
            let mut ready = mailbox.take();
            ready.append(round);
            self.status.set_pool_range(FRESH_RANGES + usize::from(hugetlb), ready.addresses());
            // Only this thread puts, so the box is empty.
            let _ = mailbox.put(ready);
            filled += pages;
        }
        filled
    }
}

fn linux_version() -> Option<(u32, u32)> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn populate_in_lanes(bytes: &mut [u8], lanes: usize) -> bool {
    let lane_length = (bytes.len() / PAGE).div_ceil(lanes) * PAGE;
    thread::scope(|scope| {
        let start = |lane| thread::Builder::new().spawn_scoped(scope, || sys::populate(lane));
        let lanes: Vec<_> = bytes.chunks_mut(lane_length).map(start).collect();
        lanes.into_iter().filter_map(|lane| lane.ok()?.join().ok()).filter(|done| *done).count()
    }) == bytes.len().div_ceil(lane_length)
}
