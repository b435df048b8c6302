//! The pool against a plain `Vec` that takes the same writes.

use proptest::collection::vec;
use proptest::prelude::*;

use super::residency::Residency;
use super::*;
use crate::abi::settings::Pages;
use crate::shim::memory::copy::Kernels;

const POISON: u8 = 0xA5;

fn pool(floor_pages: usize, pages: Pages, after_restore: AfterRestore) -> Pool {
    let settings =
        Settings { pool: (floor_pages * PAGE) as u64, pages, after_restore, ..Settings::default() };
    let workers =
        CopyWorkers::start(2, Kernels::new(Default::default(), crate::abi::settings::CacheHint::Keep));
    let pool = Pool::new(&settings, workers, Box::leak(Box::new(Page::blank())));
    pool.preallocate_near(Some(0));
    pool.page_worker.do_pending_work();
    pool
}

fn pool_pages(pool: &Pool) -> usize {
    pool.status.get(Field::PoolBytes) as usize / PAGE
}

/// A staging buffer, used as the driver uses it.
struct Buffer<'a> {
    pool: &'a Pool,
    start: usize,
    expected: Vec<u8>,
    /// What is left of the driver's own reservation around a fixed address.
    surroundings: [Range<usize>; 2],
}

impl<'a> Buffer<'a> {
    fn open(pool: &'a Pool, length: usize, fixed_at_offset: Option<usize>) -> Self {
        let (mut address, mut flags, mut surroundings) = (0, libc::MAP_POPULATE, [0..0, 0..0]);
        if let Some(offset) = fixed_at_offset {
            let reserved =
                std::mem::ManuallyDrop::new(Region::reserve(length / PAGE + 2).unwrap()).addresses();
            (address, flags) = (reserved.start + offset, flags | libc::MAP_FIXED);
            surroundings = [reserved.start..address, (address + length).next_multiple_of(4096)..reserved.end];
        }
        // SAFETY: a fixed address lies in the reservation just made.
        let start = unsafe { pool.open(address, length, flags) }.unwrap();
        assert!(address == 0 || start == address);
        Self { pool, start, expected: vec![0; length], surroundings }
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is open until `close` consumes it.
        unsafe { std::slice::from_raw_parts_mut(self.start as *mut u8, self.expected.len()) }
    }

    fn write(&mut self, at: usize, bytes: &[u8], hooked: bool) {
        self.expected[at..][..bytes.len()].copy_from_slice(bytes);
        if hooked {
            // SAFETY: the line above checked the range.
            assert!(unsafe { self.pool.copy((self.start + at) as *mut u8, bytes.as_ptr(), bytes.len()) });
        } else {
            self.bytes()[at..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    /// A page of `byte` for each entry, in copies that straddle the pages as the driver's do.
    fn filled(pool: &'a Pool, pages: &[u8]) -> Self {
        let image: Vec<u8> = pages.iter().map(|byte| vec![*byte; PAGE]).collect::<Vec<_>>().concat();
        let mut buffer = Self::open(pool, image.len(), None);
        let short = 128 << 10;
        buffer.write(0, &image[..short], true);
        for (index, chunk) in image[short..].chunks(PAGE).enumerate() {
            buffer.write(short + index * PAGE, chunk, true);
        }
        buffer
    }

    fn touched_pages(&self) -> Vec<usize> {
        let residency = Residency::of_this_host();
        (0..self.expected.len() / PAGE)
            .filter(|page| !residency.is_untouched(self.start + page * PAGE))
            .collect()
    }

    fn check_through_hook(&self, chunk: usize) {
        for (index, expected) in self.expected.chunks(chunk).enumerate() {
            let mut bounce = vec![POISON; expected.len()];
            // SAFETY: the chunk lies in the buffer.
            assert!(unsafe {
                self.pool.copy(bounce.as_mut_ptr(), (self.start + index * chunk) as _, bounce.len())
            });
            assert!(bounce == expected, "chunk {index} differs");
        }
    }

    fn check_directly(&mut self) {
        let expected = self.expected.clone();
        assert!(*self.bytes() == expected);
    }

    fn close(self) {
        self.check_through_hook(PAGE);
        assert!(self.pool.close(self.start, self.expected.len()));
        // SAFETY: these are ours, from `open`.
        self.surroundings.into_iter().for_each(|range| unsafe { region::unmap(range) });
    }
}

#[derive(Clone, Debug)]
struct Write {
    length: usize,
    /// `None` is all zeros; `Some(0)` is zeros with one stray bit.
    byte: Option<u8>,
    hooked: bool,
    /// Writes with a lower turn go first.
    turn: u8,
}

impl Write {
    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![self.byte.unwrap_or(0); self.length];
        if self.byte == Some(0) {
            bytes[self.length / 3 * 2] = 1;
        }
        bytes
    }
}

fn writes(hooked: impl Strategy<Value = bool>) -> impl Strategy<Value = Write> {
    let length = prop_oneof![3 => Just(PAGE), 1 => Just(4096), 1 => Just(128 << 10), 2 => 1..3 * PAGE];
    let byte = prop_oneof![4 => Just(None), 1 => Just(Some(0)), 3 => (1..=255u8).prop_map(Some)];
    let turn = prop_oneof![5 => Just(1), 1 => 0..3u8];
    (length, byte, hooked, turn).prop_map(|(length, byte, hooked, turn)| Write { length, byte, hooked, turn })
}

proptest! {
    #![proptest_config(crate::abi::seeded(60))]

    /// Each cycle tiles a buffer with writes, in any order and some past the hook, then overwrites parts of it.
    #[test]
    fn the_buffer_always_reads_as_written(
        floor in prop_oneof![Just(0), 1..12usize],
        pages in proptest::sample::select(vec![Pages::Auto, Pages::Hugetlb, Pages::Thp, Pages::Small]),
        after_restore in prop_oneof![4 => Just(AfterRestore::Keep), 1 => Just(AfterRestore::Release)],
        cycles in vec((
            vec(writes(proptest::bool::weighted(0.93)), 1..9),
            vec((any::<usize>(), writes(any::<bool>())), 0..3),
            proptest::option::weighted(0.3, prop_oneof![Just(0), 0..512usize]),
            any::<bool>(),
        ), 1..5),
    ) {
        let pool = pool(floor, pages, after_restore);
        for (tiles, patches, fixed, page_worker_runs) in cycles {
            let length = tiles.iter().map(|tile| tile.length).sum();
            let mut buffer = Buffer::open(&pool, length, fixed.map(|small_pages| small_pages * 4096));
            let offsets = tiles.iter().scan(0, |at, tile| Some(std::mem::replace(at, *at + tile.length)));
            let mut plan: Vec<_> = offsets.zip(&tiles).collect();
            plan.extend(patches.iter().filter_map(|(at, patch)| Some((at % (length.checked_sub(patch.length)? + 1), patch))));
            plan.sort_by_key(|(_, write)| write.turn);
            for (at, write) in plan {
                buffer.write(at, &write.bytes(), write.hooked);
            }
            // A page worker that was frozen resumes in the middle of a later image.
            if page_worker_runs {
                pool.page_worker.do_pending_work();
            }
            buffer.check_through_hook(PAGE - 4097);
            if page_worker_runs {
                buffer.check_directly();
            }
            // Whatever memory the pool keeps is poisoned for the next cycle.
            let residency = Residency::of_this_host();
            for page in (buffer.start.next_multiple_of(PAGE) - buffer.start..length).step_by(PAGE) {
                if !residency.is_untouched(buffer.start + page) {
                    buffer.write(page, &vec![POISON; PAGE.min(length - page)], false);
                }
            }
            buffer.close();
            prop_assert!(pool.is_idle() && pool_pages(&pool) < 100);
        }
    }
}

#[test]
fn zeros_take_no_memory_even_where_data_was() {
    let pool = pool(0, Pages::Thp, AfterRestore::Keep);
    for (layout, touched) in
        [([1, 1, 1, 0, 0, 0, 0, 1], vec![0, 1, 2, 7]), ([0, 0, 2, 0, 2, 0, 0, 0], vec![2, 4])]
    {
        let buffer = Buffer::filled(&pool, &layout);
        buffer.check_through_hook(PAGE);
        assert_eq!((pool_pages(&pool), buffer.touched_pages()), (touched.len(), touched));
        buffer.close();
    }
}

#[test]
fn a_small_preallocation_serves_a_large_sparse_image() {
    let pool = pool(4, Pages::Thp, AfterRestore::Keep);
    assert_eq!(pool_pages(&pool), 4);
    let mut layout = [0; 24];
    (layout[1], layout[15], layout[23]) = (1, 2, 3);
    let buffer = Buffer::filled(&pool, &layout);
    assert_eq!((buffer.touched_pages(), pool_pages(&pool)), (vec![1, 15, 23], 4));
    buffer.close();
}

#[test]
fn the_pool_grows_and_shrinks_with_the_image_and_keeps_its_pages_meanwhile() {
    let pool = pool(0, Pages::Thp, AfterRestore::Keep);
    Buffer::filled(&pool, &[1; 3]).close();
    let grown = Buffer::open(&pool, 6 * PAGE, Some(0));
    assert_eq!(grown.touched_pages(), [0, 1, 2]);
    assert!(pool.close(grown.start, 6 * PAGE));
    for pages in [6, 2] {
        Buffer::filled(&pool, &vec![1; pages]).close();
        assert_eq!(pool_pages(&pool), pages);
    }
}

#[test]
fn release_gives_everything_back() {
    let pool = pool(6, Pages::Thp, AfterRestore::Release);
    Buffer::filled(&pool, &[1, 0, 1]).close();
    assert_eq!((pool_pages(&pool), pool.status.pool_ranges()), (0, vec![]));
}

#[test]
fn a_driver_that_leaves_bytes_unwritten_gets_zeros_there_in_every_cycle() {
    let pool = pool(4, Pages::Thp, AfterRestore::Keep);
    for at in [0, PAGE, 100] {
        let mut buffer = Buffer::open(&pool, 2 * PAGE, None);
        // As many bytes as the buffer has, all on one quarter of it.
        (0..4).for_each(|_| buffer.write(at, &[7; PAGE / 2], true));
        buffer.close();
    }
    assert_eq!(pool.status.notes().collect::<Vec<_>>(), [Note::UnhookedWrites]);
}

#[test]
fn on_an_untested_driver_unwritten_bytes_are_zeros_even_after_a_cycle_that_wrote_them_all() {
    let pool = pool(0, Pages::Thp, AfterRestore::Keep);
    pool.status.note(Note::UntestedDriver);
    Buffer::filled(&pool, &[9, 9, 9]).close();
    let mut buffer = Buffer::open(&pool, 3 * PAGE, None);
    buffer.write(100, &[7; PAGE], true);
    buffer.check_directly();
    buffer.close();
}

#[test]
fn a_buffer_that_is_given_up_in_parts_is_left_to_the_driver() {
    let pool = pool(0, Pages::Thp, AfterRestore::Keep);
    let mut first = Buffer::filled(&pool, &[1, 0, 2]);
    assert!(!pool.close(first.start, PAGE));
    pool.abandon(first.start, PAGE);
    Buffer::filled(&pool, &[9, 9, 9]).close();
    pool.page_worker.do_pending_work();
    first.check_directly();
}

#[test]
fn several_buffers_can_be_open_at_once() {
    let pool = pool(3, Pages::Thp, AfterRestore::Keep);
    for _ in 0..2 {
        let buffers = [[1, 0], [0, 2], [3, 3]].map(|layout| Buffer::filled(&pool, &layout));
        assert_eq!(pool.status.get(Field::ImageBytes), 6 * PAGE as u64);
        buffers.into_iter().for_each(Buffer::close);
    }
}

#[test]
fn a_preallocation_that_cannot_fit_is_not_tried() {
    let pool = pool(4 << 20, Pages::Thp, AfterRestore::Keep);
    assert_eq!((pool_pages(&pool), pool.page_worker.floor()), (0, 0));
    Buffer::filled(&pool, &[1, 0]).close();
}
