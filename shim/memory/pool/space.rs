//! Which bytes of the block cache are in use. A plain block takes a whole page, so that equal ones are equal chunks
//! in a store. Packed blocks lie end to end.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::region::PAGE;

#[derive(Clone, Default)]
pub struct Space {
    /// The end of each free run, by its start. No two touch.
    free: BTreeMap<usize, usize>,
    end: usize,
}

impl Space {
    pub fn pages(&self) -> usize {
        self.end.div_ceil(PAGE)
    }

    pub fn is_free(&self, page: usize) -> bool {
        let run = self.free.range(..=page * PAGE).next_back();
        run.is_some_and(|(_, end)| *end >= self.end.min((page + 1) * PAGE))
    }

    /// A place of each length, up to a page. Pages that have memory are used first, and the space grows last.
    pub fn take(&mut self, lengths: &[usize], is_resident: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
        let mut places = vec![0..0; lengths.len()];
        let mut pages: Vec<_> =
            self.free.iter().flat_map(|(start, end)| start.div_ceil(PAGE)..end / PAGE).collect();
        pages.sort_by_key(|page| !is_resident(*page));
        let (mut pages, old_end) = (pages.into_iter(), self.end);
        for (place, _) in places.iter_mut().zip(lengths).filter(|(_, length)| **length == PAGE) {
            *place = match pages.next() {
                Some(page) => self.claim(page * PAGE..(page + 1) * PAGE),
                None => self.grow(self.end.next_multiple_of(PAGE), PAGE),
            };
        }

        // By length, so that each takes the smallest hole that it fits.
        let mut holes = [BTreeSet::new(), BTreeSet::new()];
        for (start, end) in &self.free {
            let pages: Vec<_> = (start / PAGE..end.div_ceil(PAGE)).collect();
            for run in pages.chunk_by(|a, b| is_resident(*a) == is_resident(*b)) {
                let hole = (*start).max(run[0] * PAGE)..(*end).min((run[0] + run.len()) * PAGE);
                let is_cold = hole.start >= old_end.next_multiple_of(PAGE) || !is_resident(run[0]);
                holes[usize::from(is_cold)].insert((hole.len(), hole.start));
            }
        }
        for (place, &length) in places.iter_mut().zip(lengths).filter(|(_, length)| **length < PAGE) {
            let fit = |holes: &mut BTreeSet<(usize, usize)>| {
                let (room, start) = *holes.range((length, 0)..).next()?;
                holes.remove(&(room, start));
                holes.insert((room - length, start + length));
                Some(start)
            };
            *place = match holes.iter_mut().find_map(fit) {
                Some(start) => self.claim(start..start + length),
                None => self.grow(self.end, length),
            };
        }
        places
    }

    fn claim(&mut self, place: Range<usize>) -> Range<usize> {
        let (&start, &end) = self.free.range(..=place.start).next_back().expect("the place is free");
        self.free.remove(&start);
        self.free
            .extend([(start, place.start), (place.end, end)].into_iter().filter(|(start, end)| start < end));
        place
    }

    fn grow(&mut self, start: usize, length: usize) -> Range<usize> {
        self.give_back(self.end..start);
        self.end = start + length;
        start..self.end
    }

    pub fn give_back(&mut self, place: Range<usize>) {
        if place.is_empty() {
            return;
        }
        let before = self.free.range(..place.start).next_back().filter(|(_, end)| **end == place.start);
        let start = before.map_or(place.start, |(start, _)| *start);
        let end = self.free.remove(&place.end).unwrap_or(place.end);
        self.free.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn blocks_that_change_again_and_again_reuse_their_room() {
        let mut space = Space::default();
        let lengths =
            |round: usize| Vec::from_iter((0..500).map(|block| 1_460_000 + (block * round * 64) % 20_000));
        let mut places = space.take(&lengths(1), |_| true);
        assert!(space.pages() <= 500 * 71 / 100);
        for round in 2..50 {
            places.into_iter().for_each(|place| space.give_back(place));
            places = space.take(&lengths(round), |_| true);
        }
        assert!(space.pages() <= 500 * 71 / 100);
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(300))]

        #[test]
        fn places_never_overlap_and_a_page_is_free_only_without_any(
            rounds in vec((vec(prop_oneof![Just(PAGE), 1..PAGE], 0..12), any::<u64>(), any::<u64>()), 1..8),
        ) {
            let (mut space, mut used) = (Space::default(), Vec::new());
            for (lengths, resident, mut freed) in rounds {
                let places = space.take(&lengths, |page| resident >> (page % 64) & 1 != 0);
                prop_assert_eq!(Vec::from_iter(places.iter().map(Range::len)), lengths);
                prop_assert!(places.iter().all(|place| place.len() < PAGE || place.start % PAGE == 0));
                used.extend(places);
                used.sort_by_key(|place| place.start);
                prop_assert!(used.windows(2).all(|pair| pair[0].end <= pair[1].start));
                prop_assert!(used.iter().all(|place| place.end <= space.pages() * PAGE));

                let is_freed = |_: &mut _| {
                    freed = freed.rotate_left(1);
                    freed & 1 != 0
                };
                used.extract_if(.., is_freed).for_each(|place| space.give_back(place));
                for page in 0..space.pages() {
                    let is_used = used.iter().any(|it| it.start < (page + 1) * PAGE && page * PAGE < it.end);
                    prop_assert_eq!(space.is_free(page), !is_used);
                }
            }
        }
    }
}
