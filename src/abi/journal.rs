//! Where a step's time went, as the shim notes it on the status page: a total for each phase, and the latest spans.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::page::{Field, PHASE_TOTALS, Page, SPANS};

/// A span is two words: its start, then its phase in the top byte above its length.
const KEPT: u64 = (SPANS.end - SPANS.start) as u64 / 2;
const PHASE_SHIFT: u32 = 56;

/// Wall-clock nanoseconds. The monotonic clock differs between time namespaces, and CRIU makes one.
pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

macro_rules! phases {
    ($($variant:ident = $number:literal $word:literal $title:literal,)+) => {
        /// No two overlap, so their times add up, unless a process copies for several GPUs at once.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Phase { $($variant = $number),+ }

        impl Phase {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }

            pub fn title(self) -> &'static str {
                match self { $(Self::$variant => $title),+ }
            }
        }
    };
}

phases! {
    Lock = 0 "lock" "driver lock",
    Unlock = 1 "unlock" "driver unlock",
    Pool = 2 "pool" "pool",
    CheckpointSetup = 3 "checkpoint_setup" "driver setup",
    CopyOut = 4 "copy_out" "copy out",
    CheckpointTeardown = 5 "checkpoint_teardown" "driver teardown",
    RestoreSetup = 6 "restore_setup" "driver setup",
    CopyIn = 7 "copy_in" "copy in",
    RestoreTeardown = 8 "restore_teardown" "driver teardown",
    DriverAlone = 9 "driver_alone" "driver alone",
    Gate = 10 "gate" "shut the gate",
    Digest = 11 "digest" "digest",
    DirectOut = 12 "direct_copy_out" "direct copy out",
    Unmap = 13 "unmap" "unmap",
    DirectIn = 14 "direct_copy_in" "direct copy in",
    Map = 15 "map" "map, unpack and verify",
    Detach = 16 "detach" "let go of shared memory",
    Attach = 17 "attach" "share memory again",
    Measure = 18 "measure" "measure for packing",
    Handover = 19 "handover" "take the helper's buffer",
    Unpin = 20 "unpin" "unpin",
}

const _: () = assert!(Phase::ALL.len() <= PHASE_TOTALS.end - PHASE_TOTALS.start);

pub type Span = (Phase, Range<u64>);

impl Page {
    pub fn stamp_checkpoint(&self) {
        self.set(Field::CheckpointedAt, now());
    }

    pub fn record(&self, (phase, time): Span) {
        let nanos = time.end.saturating_sub(time.start) % (1 << PHASE_SHIFT);
        self.words(PHASE_TOTALS)[phase as usize].fetch_add(nanos, Relaxed);
        let slot = &self.words(SPANS)[2 * (self.get(Field::Spans) % KEPT) as usize..];
        slot[0].store(time.start, Relaxed);
        slot[1].store((phase as u64) << PHASE_SHIFT | nanos, Release);
        self.add(Field::Spans, 1);
    }

    pub fn timed<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        let began = now();
        let result = work();
        self.record((phase, began..now()));
        result
    }

    pub fn nanos_in(&self, phase: Phase) -> u64 {
        self.words(PHASE_TOTALS)[phase as usize].load(Relaxed)
    }

    /// Those still kept of the spans since `Field::Spans` was `count`, less any of a phase that only a newer shim knows.
    pub fn spans_since(&self, count: u64) -> Vec<Span> {
        let end = self.get(Field::Spans);
        let read = |number: u64| {
            let slot = &self.words(SPANS)[2 * (number % KEPT) as usize..];
            let (word, start) = (slot[1].load(Acquire), slot[0].load(Relaxed));
            let phase = *Phase::ALL.get((word >> PHASE_SHIFT) as usize)?;
            Some((phase, start..start.saturating_add(word % (1 << PHASE_SHIFT))))
        };
        (count.max(end.saturating_sub(KEPT))..end).filter_map(read).collect()
    }
}

/// Cuts a driver call into the pool's work, the copy, and the driver's own time before and after the copy. A mark
/// that lies outside the call is from an earlier one.
pub fn split_call(call: Range<u64>, pool: Range<u64>, copy: Range<u64>, phases: [Phase; 3]) -> Vec<Span> {
    let [setup, copying, teardown] = phases;
    if !call.contains(&copy.start) {
        return vec![(Phase::DriverAlone, call)];
    }
    let own = |time: Range<u64>| (if time.start < copy.start { setup } else { teardown }, time);
    let mut ours = [(Phase::Pool, pool), (copying, copy.clone())];
    ours.sort_by_key(|(_, time)| time.start);
    let (mut spans, mut at) = (Vec::new(), call.start);
    for (phase, time) in ours {
        if (at..call.end).contains(&time.start) {
            spans.push(own(at..time.start));
            at = time.end.clamp(time.start, call.end);
            spans.push((phase, time.start..at));
        }
    }
    spans.push(own(at..call.end));
    spans.retain(|(_, time)| !time.is_empty());
    spans
}

#[cfg(test)]
mod tests {
    use super::Phase::*;
    use super::*;

    const OUT: [Phase; 3] = [CheckpointSetup, CopyOut, CheckpointTeardown];

    #[test]
    fn a_call_is_cut_around_the_pool_and_the_copy() {
        let expected = [
            (CheckpointSetup, 10..20),
            (Pool, 20..25),
            (CheckpointSetup, 25..30),
            (CopyOut, 30..80),
            (CheckpointTeardown, 80..100),
        ];
        assert_eq!(split_call(10..100, 20..25, 30..80, OUT), expected);
        assert_eq!(split_call(10..100, 1..2, 3..8, OUT), [(DriverAlone, 10..100)]);
    }

    #[test]
    fn the_pieces_tile_the_call_wherever_the_marks_are() {
        let ranges = || (0..8).flat_map(|start| (0..8).map(move |end| start..end));
        for (pool, copy) in ranges().flat_map(|pool| ranges().map(move |copy| (pool.clone(), copy))) {
            let spans = split_call(2..6, pool, copy, OUT);
            assert_eq!(spans.into_iter().flat_map(|(_, time)| time).collect::<Vec<_>>(), [2, 3, 4, 5]);
        }
    }

    /// Released shims write these offsets, so they must never move.
    #[test]
    fn the_page_keeps_every_total_and_the_latest_spans() {
        let page = Page::blank();
        (0..100).for_each(|number| page.record((CopyIn, number..number + 3)));
        assert_eq!(page.nanos_in(CopyIn), 300);
        assert_eq!(page.spans_since(98), [(CopyIn, 98..101), (CopyIn, 99..102)]);
        assert_eq!(page.spans_since(0).len(), 56);
        let bytes = page.to_bytes();
        assert_eq!(bytes[888..890], [44, 1]);
        assert_eq!(bytes[3200..3216], [56, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 7]);
        assert!(Phase::ALL.iter().enumerate().all(|(index, phase)| *phase as usize == index));
    }
}
