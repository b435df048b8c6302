//! Packs small allocations into slabs of one block, as the driver does. Each slab has slots of one size.

use std::collections::{BTreeMap, BTreeSet};

use crate::abi::digest::BLOCK;

/// What the driver's own allocations have.
const ALIGNMENT: usize = 512;

/// The slot for an allocation, or `None` if it needs blocks of its own. A slab has 2, 3, 4, 6, 8, 12, ... slots, so
/// there are few sizes and at most a third of a slot is wasted.
pub fn slot_for(size: usize) -> Option<usize> {
    let most = BLOCK / size.max(1).checked_next_multiple_of(ALIGNMENT)?;
    let half = 1 << most.checked_ilog2()?.checked_sub(1)?;
    Some(BLOCK / (most / half * half) / ALIGNMENT * ALIGNMENT)
}

#[derive(Default)]
struct Slab {
    serial: u64,
    used: usize,
}

#[derive(Default)]
pub struct Slabs {
    /// Each free slot's size and address.
    free: BTreeSet<(usize, u64)>,
    by_address: BTreeMap<u64, Slab>,
}

fn slab_of(address: u64) -> u64 {
    address - address % BLOCK as u64
}

impl Slabs {
    pub fn add(&mut self, slot: usize, serial: u64, slab: u64) {
        self.by_address.insert(slab, Slab { serial, used: 0 });
        self.free.extend((0..BLOCK / slot).map(|index| (slot, slab + (index * slot) as u64)));
    }

    /// Returns the slab's serial, and the slot's address.
    pub fn take(&mut self, slot: usize) -> Option<(u64, u64)> {
        let (_, address) = self.free.extract_if((slot, 0)..=(slot, u64::MAX), |_| true).next()?;
        let slab = self.by_address.get_mut(&slab_of(address))?;
        slab.used += 1;
        Some((slab.serial, address))
    }

    /// Returns true if its slab is empty now. That slab is then forgotten.
    pub fn give_back(&mut self, slot: usize, address: u64) -> bool {
        let slab = slab_of(address);
        self.free.insert((slot, address));
        let is_empty = self.by_address.entry(slab).and_modify(|it| it.used -= 1).or_default().used == 0;
        if is_empty {
            self.by_address.remove(&slab);
            self.free.extract_if((slot, slab)..(slot, slab + BLOCK as u64), |_| true).for_each(drop);
        }
        is_empty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_size_fits_its_slot_with_little_waste() {
        for size in (1..=BLOCK / 2).step_by(97).chain([512, 513, BLOCK / 2]) {
            let slot = slot_for(size).unwrap();
            assert!(slot >= size && slot.is_multiple_of(ALIGNMENT), "{size} in {slot}");
            assert!(2 * slot <= 3 * size.next_multiple_of(ALIGNMENT) + ALIGNMENT, "{size} in {slot}");
        }
        assert_eq!([BLOCK / 2 + 1, BLOCK, usize::MAX].map(slot_for), [None; 3]);
    }

    #[test]
    fn a_slab_ends_with_its_last_slot() {
        let (mut slabs, slot, start) = (Slabs::default(), slot_for(BLOCK / 4 + 1).unwrap(), 4 * BLOCK as u64);
        slabs.add(slot, 9, start);
        let taken: Vec<_> = std::iter::from_fn(|| slabs.take(slot)).map(|(_, address)| address).collect();
        assert_eq!(taken, [0, 1, 2].map(|index| start + index * slot as u64));
        assert!(!slabs.give_back(slot, taken[1]));
        assert_eq!((slabs.take(ALIGNMENT), slabs.take(slot)), (None, Some((9, taken[1]))));
        assert_eq!(
            taken.iter().map(|address| slabs.give_back(slot, *address)).collect::<Vec<_>>(),
            [false, false, true]
        );
        assert_eq!(slabs.take(slot), None);
    }
}
