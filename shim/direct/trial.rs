//! Finds the fastest way to fill the ring, by trying each at the start of a transfer.
//!
//! On one H100 host the GPU read 50 GB/s from the CPU's cache and 40 from memory. On others memory was the faster.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use crate::shim::copy::Filling;

/// Blocks that each way gets: several times the ring, and about 10 ms.
const STINT: usize = 192;
/// The lanes are still starting, and the allocations being mapped.
const WARM_UP: usize = 3 * STINT;
const WAYS: [Filling; 4] = Filling::ALL;

pub struct Trial {
    since: Instant,
    /// When each stint's first block was begun, and the first one after them.
    marks: [AtomicU64; WAYS.len() + 1],
    winner: AtomicUsize,
}

impl Trial {
    /// `favourite` serves until there is a winner.
    pub fn new(favourite: Filling) -> Self {
        let winner = WAYS.iter().position(|way| *way == favourite).unwrap_or(0);
        Self { since: Instant::now(), marks: Default::default(), winner: AtomicUsize::new(winner) }
    }

    /// Called once for each block, as it is begun.
    pub fn way_for(&self, block: usize) -> Filling {
        self.way_at(block, self.since.elapsed().as_nanos() as u64)
    }

    fn way_at(&self, block: usize, nanos: u64) -> Filling {
        let Some(block) = block.checked_sub(WARM_UP) else { return self.winner() };
        let stint = block / STINT;
        if let Some(mark) = self.marks.get(stint).filter(|_| block % STINT == 0) {
            mark.store(nanos, Relaxed);
            if stint == WAYS.len() {
                let nanos = self.stint_nanos();
                self.winner.store((0..WAYS.len()).min_by_key(|way| nanos[*way]).unwrap_or(0), Relaxed);
            }
        }
        WAYS.get(stint).copied().unwrap_or_else(|| self.winner())
    }

    pub fn stint_nanos(&self) -> [u64; WAYS.len()] {
        std::array::from_fn(|way| {
            self.marks[way + 1].load(Relaxed).saturating_sub(self.marks[way].load(Relaxed))
        })
    }

    pub fn winner(&self) -> Filling {
        WAYS[self.winner.load(Relaxed)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_way_gets_the_rest_of_the_transfer() {
        for fastest in WAYS {
            let (trial, mut nanos) = (Trial::new(Filling::Cached), 0);
            let ways: Vec<_> = (0..WARM_UP + (WAYS.len() + 1) * STINT)
                .map(|block| {
                    let way = trial.way_at(block, nanos);
                    nanos += if way == fastest { 40 } else { 50 };
                    way
                })
                .collect();
            assert!(ways[..WARM_UP].iter().all(|way| *way == Filling::Cached));
            assert!(ways[WARM_UP + WAYS.len() * STINT..].iter().all(|way| *way == fastest));
        }
    }
}
