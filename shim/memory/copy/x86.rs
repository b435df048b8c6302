//! Streaming stores and cache control on x86-64.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use super::{Filling, SMALL_PAGE};

const LINE: usize = 64;

/// Splits off the unaligned ends, so that streaming stores always write whole cache lines.
fn whole_lines(bytes: &mut [u8]) -> (&mut [u8], &mut [u8], &mut [u8]) {
    let (head, rest) = bytes.split_at_mut(bytes.as_ptr().align_offset(LINE).min(bytes.len()));
    let (lines, tail) = rest.split_at_mut(rest.len() / LINE * LINE);
    (head, lines, tail)
}

/// What a copy does beside each line of one page. It leaves the lines outside the copy alone, since they are another
/// thread's.
struct Hints {
    reads_next: bool,
    owns_next: bool,
    demotes_last: bool,
}

impl Hints {
    fn for_page(page: usize, copy: &Range<usize>, way: Filling, reads_ahead: bool) -> Self {
        let has_next = page + 2 * SMALL_PAGE <= copy.end;
        Self {
            reads_next: has_next && reads_ahead,
            owns_next: has_next && way.caches(page + SMALL_PAGE),
            demotes_last: way.demotes() && page > copy.start && way.caches(page - SMALL_PAGE),
        }
    }

    #[inline(always)]
    fn give(&self, to: usize, from: usize) {
        if self.reads_next {
            prefetch_line(from + SMALL_PAGE);
        }
        if self.owns_next {
            // SAFETY: a prefetch never faults, whatever the address.
            unsafe {
                asm!("prefetchw [{}]", in(reg) to + SMALL_PAGE, options(nostack, preserves_flags, readonly))
            };
        }
        if self.demotes_last {
            demote_line(to - SMALL_PAGE);
        }
    }
}

macro_rules! vector_kernels {
    ($module:ident, $feature:literal, $width:literal, $load:ident, $store:ident, $stream:ident, $zero:ident) => {
        pub mod $module {
            use super::*;

            #[target_feature(enable = $feature)]
            pub fn copy(to: &mut [u8], from: &[u8], way: Filling, reads_ahead: bool) {
                let (head, lines, tail) = whole_lines(to);
                let (from_head, rest) = from.split_at(head.len());
                let (from_lines, from_tail) = rest.split_at(lines.len());
                head.copy_from_slice(from_head);
                tail.copy_from_slice(from_tail);
                let whole = lines.as_ptr() as usize..lines.as_ptr() as usize + lines.len();
                for (to, from) in lines.chunks_mut(SMALL_PAGE).zip(from_lines.chunks(SMALL_PAGE)) {
                    let page = to.as_ptr() as usize;
                    let (hints, is_cached) =
                        (Hints::for_page(page, &whole, way, reads_ahead), way.caches(page));
                    for (to, from) in to.chunks_exact_mut(LINE).zip(from.chunks_exact(LINE)) {
                        hints.give(to.as_ptr() as usize, from.as_ptr() as usize);
                        for (to, from) in to.chunks_exact_mut($width).zip(from.chunks_exact($width)) {
                            // SAFETY: each chunk is one vector wide, and `to` is aligned.
                            unsafe {
                                let (to, vector) = (to.as_mut_ptr().cast(), $load(from.as_ptr().cast()));
                                if is_cached { $store(to, vector) } else { $stream(to, vector) }
                            }
                        }
                    }
                }
                if way.demotes() {
                    demote(whole.start.max(whole.end.saturating_sub(SMALL_PAGE))..whole.end);
                }
                // Streaming stores are ordered with nothing else until a fence.
                _mm_sfence();
            }

            #[target_feature(enable = $feature)]
            pub fn clear(bytes: &mut [u8]) {
                let (head, lines, tail) = whole_lines(bytes);
                head.fill(0);
                tail.fill(0);
                for to in lines.as_chunks_mut::<$width>().0 {
                    // SAFETY: the chunk is one vector wide, and aligned.
                    unsafe { $stream(to.as_mut_ptr().cast(), $zero()) };
                }
                _mm_sfence();
            }

            #[target_feature(enable = $feature)]
            pub fn is_zero(bytes: &[u8]) -> bool {
                super::super::kernels::is_zero(bytes)
            }
        }
    };
}

vector_kernels!(
    avx512,
    "avx512f",
    64,
    _mm512_loadu_si512,
    _mm512_store_si512,
    _mm512_stream_si512,
    _mm512_setzero_si512
);
vector_kernels!(
    avx2,
    "avx2",
    32,
    _mm256_loadu_si256,
    _mm256_store_si256,
    _mm256_stream_si256,
    _mm256_setzero_si256
);

pub fn demote(addresses: Range<usize>) {
    addresses.step_by(LINE).for_each(demote_line);
}

fn demote_line(line: usize) {
    // SAFETY: a hint that changes no data and never faults, whatever the address.
    unsafe { asm!("cldemote [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
}

/// # Safety
/// The CPU must have `clflushopt`.
pub unsafe fn flush(bytes: &[u8]) {
    for line in bytes.chunks(LINE) {
        // SAFETY: the line is readable, and flushing it changes no data.
        unsafe {
            asm!("clflushopt [{}]", in(reg) line.as_ptr(), options(nostack, preserves_flags, readonly))
        };
    }
}

pub fn prefetch(address: usize, length: usize) {
    (address..address + length).step_by(LINE).for_each(prefetch_line);
}

fn prefetch_line(line: usize) {
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(line as *const i8) };
}
