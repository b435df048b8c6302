//! Finds the fastest way to fill the buffers that the GPU reads, by trying each for a while.
//!
//! On some hosts the limit is the GPU's reading, and on others the CPU's writing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::Filling;

/// The blocks in each way's sample: several times the ring's size, and about 10 ms.
const SAMPLE: usize = 192;
/// These first blocks are not timed, since threads are still starting and allocations are being mapped.
const WARM_UP: usize = 3 * SAMPLE;

pub struct Trial {
    ways: &'static [Filling],
    /// When each sample began, and last when the final one ended.
    marks: Box<[AtomicU64]>,
    winner: AtomicUsize,
}

impl Trial {
    /// `initial` serves until there is a winner.
    pub fn new(ways: &'static [Filling], initial: Filling) -> Self {
        let winner = ways.iter().position(|way| *way == initial).unwrap_or(0);
        Self { ways, marks: (0..=ways.len()).map(|_| AtomicU64::new(0)).collect(), winner: winner.into() }
    }

    /// Called once for each block, with the time at which it is begun.
    pub fn way_at(&self, block: usize, nanos: u64) -> Filling {
        let Some(block) = block.checked_sub(WARM_UP) else { return self.winner() };
        let sample = block / SAMPLE;
        if let Some(mark) = self.marks.get(sample).filter(|_| block % SAMPLE == 0) {
            mark.store(nanos, Relaxed);
            if sample == self.ways.len() {
                let fastest = self.sample_nanos().enumerate().min_by_key(|(_, nanos)| *nanos);
                self.winner.store(fastest.map_or(0, |(way, _)| way), Relaxed);
            }
        }
        self.ways.get(sample).copied().unwrap_or_else(|| self.winner())
    }

    pub fn sample_nanos(&self) -> impl Iterator<Item = u64> {
        self.marks.windows(2).map(|ends| ends[1].load(Relaxed).saturating_sub(ends[0].load(Relaxed)))
    }

    pub fn winner(&self) -> Filling {
        self.ways[self.winner.load(Relaxed)]
    }
}

/// A trial for the driver's own copies, which come one at a time with other work between them. It starts again after
/// every `ROUND` copies.
pub struct RepeatingTrial {
    trial: Trial,
    copies: AtomicUsize,
    last_began: AtomicU64,
    /// The time so far, without the pauses.
    busy: AtomicU64,
}

impl RepeatingTrial {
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
        let tried = WARM_UP + Filling::ALL.len() * SAMPLE;
        for fastest in Filling::ALL {
            let (trial, mut nanos) = (Trial::new(&Filling::ALL, Filling::Cached), 0);
            let ways: Vec<_> = (0..tried + SAMPLE)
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
        let trial = RepeatingTrial::new();
        (0..2000).for_each(|copy| _ = trial.way_at(copy * 300_000));
        assert_eq!(trial.winner(), Filling::Streamed);
    }

    #[test]
    fn a_repeating_trial_follows_the_host_and_ignores_a_pause() {
        let (trial, mut nanos) = (RepeatingTrial::new(), 0);
        for fastest in [Filling::HalfDemoted, Filling::Streamed, Filling::Demoted] {
            let mut pause = Some(1_000_000_000);
            for copy in 0..RepeatingTrial::ROUND {
                let way = trial.way_at(nanos);
                nanos += if way == fastest { 48_000 } else { 55_000 };
                nanos += pause.take_if(|_| way == fastest && copy > WARM_UP).unwrap_or(0);
                assert!(copy < WARM_UP + 3 * SAMPLE || way == fastest);
            }
        }
    }
}
