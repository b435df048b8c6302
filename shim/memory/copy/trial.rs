//! Finds the fastest way to fill the buffers that the GPU reads, by trying each for a while.
//!
//! On some hosts the limit is the GPU's reading, and on others the CPU's writing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::Filling;

/// Blocks that each way gets: several times the ring, and about 10 ms.
const STINT: usize = 192;
/// Threads are still starting, and allocations being mapped.
const WARM_UP: usize = 3 * STINT;

pub struct Trial {
    ways: &'static [Filling],
    /// When each stint's first block was begun, and the first one after them.
    marks: Box<[AtomicU64]>,
    winner: AtomicUsize,
}

impl Trial {
    /// `favourite` serves until there is a winner.
    pub fn new(ways: &'static [Filling], favourite: Filling) -> Self {
        let winner = ways.iter().position(|way| *way == favourite).unwrap_or(0);
        Self { ways, marks: (0..=ways.len()).map(|_| AtomicU64::new(0)).collect(), winner: winner.into() }
    }

    /// Called once for each block, with the time at which it is begun.
    pub fn way_at(&self, block: usize, nanos: u64) -> Filling {
        let Some(block) = block.checked_sub(WARM_UP) else { return self.winner() };
        let stint = block / STINT;
        if let Some(mark) = self.marks.get(stint).filter(|_| block % STINT == 0) {
            mark.store(nanos, Relaxed);
            if stint == self.ways.len() {
                let fastest = self.stint_nanos().enumerate().min_by_key(|(_, nanos)| *nanos);
                self.winner.store(fastest.map_or(0, |(way, _)| way), Relaxed);
            }
        }
        self.ways.get(stint).copied().unwrap_or_else(|| self.winner())
    }

    pub fn stint_nanos(&self) -> impl Iterator<Item = u64> {
        self.marks.windows(2).map(|ends| ends[1].load(Relaxed).saturating_sub(ends[0].load(Relaxed)))
    }

    pub fn winner(&self) -> Filling {
        self.ways[self.winner.load(Relaxed)]
    }
}

/// For the driver's own copies, which come one at a time with other work between them. It starts again now and then.
pub struct StandingTrial {
    trial: Trial,
    copies: AtomicUsize,
    last_began: AtomicU64,
    /// The time so far, without the pauses.
    busy: AtomicU64,
}

impl StandingTrial {
    /// 16 GiB.
    const ROUND: usize = 8192;
    /// Twice the slowest pace that was measured. Anything longer is a run of zeros, or the next restore.
    const PAUSE_NANOS: u64 = 200_000;

    pub fn new() -> Self {
        // On a host so slow that every copy counts as a pause, the first way wins.
        let trial =
            Trial::new(&[Filling::Streamed, Filling::HalfDemoted, Filling::Demoted], Filling::Demoted);
        Self { trial, copies: 0.into(), last_began: 0.into(), busy: 0.into() }
    }

    pub fn way_at(&self, nanos: u64) -> Filling {
        let took = nanos.saturating_sub(self.last_began.swap(nanos, Relaxed)).min(Self::PAUSE_NANOS);
        let busy = self.busy.fetch_add(took, Relaxed) + took;
        self.trial.way_at(self.copies.fetch_add(1, Relaxed) % Self::ROUND, busy)
    }

    pub fn winner(&self) -> Filling {
        self.trial.winner()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_way_gets_the_rest_of_the_transfer() {
        let tried = WARM_UP + Filling::ALL.len() * STINT;
        for fastest in Filling::ALL {
            let (trial, mut nanos) = (Trial::new(&Filling::ALL, Filling::Cached), 0);
            let ways: Vec<_> = (0..tried + STINT)
                .map(|block| {
                    let way = trial.way_at(block, nanos);
                    nanos += if way == fastest { 40 } else { 50 };
                    way
                })
                .collect();
            assert!(ways[..WARM_UP].iter().all(|way| *way == Filling::Cached));
            assert!(ways[tried..].iter().all(|way| *way == fastest));
        }
    }

    #[test]
    fn the_slowest_hosts_stream() {
        let trial = StandingTrial::new();
        (0..2000).for_each(|copy| _ = trial.way_at(copy * 300_000));
        assert_eq!(trial.winner(), Filling::Streamed);
    }

    #[test]
    fn a_standing_trial_follows_the_host_and_ignores_a_pause() {
        let (trial, mut nanos) = (StandingTrial::new(), 0);
        for fastest in [Filling::HalfDemoted, Filling::Streamed, Filling::Demoted] {
            let mut pause = Some(1_000_000_000);
            for copy in 0..StandingTrial::ROUND {
                let way = trial.way_at(nanos);
                nanos += if way == fastest { 48_000 } else { 55_000 };
                nanos += pause.take_if(|_| way == fastest && copy > WARM_UP).unwrap_or(0);
                assert!(copy < WARM_UP + 3 * STINT || way == fastest);
            }
        }
    }
}
