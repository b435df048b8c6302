//! Streaming stores and cache control on x86-64.

use std::arch::asm;
use std::arch::x86_64::*;

const LINE: usize = 64;

/// Splits off the unaligned ends, so that streaming stores always write whole cache lines.
fn whole_lines(bytes: &mut [u8]) -> (&mut [u8], &mut [u8], &mut [u8]) {
    let (head, rest) = bytes.split_at_mut(bytes.as_ptr().align_offset(LINE).min(bytes.len()));
    let (lines, tail) = rest.split_at_mut(rest.len() / LINE * LINE);
    (head, lines, tail)
}

macro_rules! vector_kernels {
    ($module:ident, $feature:literal, $width:literal, $load:ident, $stream:ident, $zero:ident) => {
        pub mod $module {
            use super::*;

            #[target_feature(enable = $feature)]
            pub fn copy(to: &mut [u8], from: &[u8]) {
                let (head, lines, tail) = whole_lines(to);
                let (from_head, rest) = from.split_at(head.len());
                let (from_lines, from_tail) = rest.split_at(lines.len());
                head.copy_from_slice(from_head);
                tail.copy_from_slice(from_tail);
                for (to, from) in
                    lines.as_chunks_mut::<$width>().0.iter_mut().zip(from_lines.as_chunks::<$width>().0)
                {
                    // SAFETY: each chunk is one vector wide, and `to` is aligned.
                    unsafe { $stream(to.as_mut_ptr().cast(), $load(from.as_ptr().cast())) };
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

vector_kernels!(avx512, "avx512f", 64, _mm512_loadu_si512, _mm512_stream_si512, _mm512_setzero_si512);
vector_kernels!(avx2, "avx2", 32, _mm256_loadu_si256, _mm256_stream_si256, _mm256_setzero_si256);

pub fn demote(addresses: std::ops::Range<usize>) {
    for line in addresses.step_by(LINE) {
        // SAFETY: a hint that changes no data and never faults, whatever the address.
        unsafe { asm!("cldemote [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
    }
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
    for line in (address..address + length).step_by(LINE) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line as *const i8) };
    }
}
