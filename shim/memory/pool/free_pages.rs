//! Pages of zeros that are faulted in and belong to no image.

use std::mem;

use super::page_worker::PageWorker;
use super::ranges::{FRESH_RANGES, SPARES_RANGE};
use super::region::{PAGE, Region};
use crate::abi::page::Field;

/// Each spare page may be a mapping of its own, and a process has about 65,000 in all.
const MOST_SPARES: usize = 12_288;

#[derive(Default)]
pub struct FreePages {
    /// Preallocated pages, ordinary and hugetlb.
    fresh: [Region; 2],
    /// Pages that an image gave back, and the reserved addresses right after them.
    spares: Region,
    reserved: Region,
    /// The kernel cannot move a page out of an image, so none is offered again.
    is_broken: bool,
}

impl FreePages {
    /// Up to `pages` that lie in one mapping, and whether they are hugetlb.
    pub fn take(&mut self, pages: usize, page_worker: &PageWorker) -> Option<(Region, bool)> {
        for hugetlb in [true, false] {
            let fresh = &mut self.fresh[usize::from(hugetlb)];
            if fresh.pages() == 0 {
                *fresh = page_worker.fresh[usize::from(hugetlb)].take();
            }
            if fresh.pages() > 0 {
                let taken = fresh.take_front(pages);
                page_worker.status.set_pool_range(FRESH_RANGES + usize::from(hugetlb), fresh.addresses());
                return Some((taken, hugetlb));
            }
        }
        let spare = self.spares.take_front(1);
        page_worker.status.set_pool_range(SPARES_RANGE, self.spares.addresses());
        (spare.pages() > 0).then_some((spare, false))
    }

    /// True while the pool is within `CUWAKE_POOL` and there is room for a spare.
    pub fn wants_a_page(&mut self, page_worker: &PageWorker) -> bool {
        if self.is_broken || page_worker.is_over_floor() {
            return false;
        }
        if self.reserved.pages() == 0 && self.spares.pages() == 0 {
            self.reserved = Region::reserve(MOST_SPARES.min(4 * page_worker.floor())).unwrap_or_default();
        }
        self.reserved.pages() > 0
    }

    /// Takes a page that holds only zeros out of `image`, once `wants_a_page` has said yes.
    pub fn keep(&mut self, image: &mut Region, page: usize, page_worker: &PageWorker) -> bool {
        let moved = image.give_page(page, &mut self.reserved);
        if moved {
            self.spares.append(self.reserved.take_front(1));
            page_worker.status.set_pool_range(SPARES_RANGE, self.spares.addresses());
        }
        self.is_broken = !moved;
        moved
    }

    pub fn release(&mut self, page_worker: &PageWorker) {
        let Self { fresh, spares, reserved, .. } = mem::take(self);
        drop(reserved);
        for region in
            fresh.into_iter().chain([spares]).chain(page_worker.fresh.iter().map(|mailbox| mailbox.take()))
        {
            page_worker.status.subtract(Field::PoolBytes, (region.pages() * PAGE) as u64);
            page_worker.free_later(region);
        }
        (FRESH_RANGES..=SPARES_RANGE).for_each(|range| page_worker.status.set_pool_range(range, 0..0));
    }
}
