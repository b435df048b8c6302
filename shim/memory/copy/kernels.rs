//! The single-threaded loops, picked at run time for this CPU.

use std::ops::Range;

use super::Filling;
use crate::abi::settings::{CacheHint, CopyKernel};

#[derive(Clone, Copy)]
pub struct Kernels {
    kernel: CopyKernel,
    cache: CacheHint,
    /// The user chose the hint, so it applies however few threads copy.
    pub always_evicts: bool,
}

/// Calls the vector version of a loop, or evaluates the portable one.
macro_rules! dispatch {
    ($self:ident.$function:ident($($argument:expr),+) else $portable:expr) => {
        match $self.kernel {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `new` keeps only a kernel that this CPU runs.
            CopyKernel::Avx512 => unsafe { super::x86::avx512::$function($($argument),+) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            CopyKernel::Avx2 => unsafe { super::x86::avx2::$function($($argument),+) },
            _ => $portable,
        }
    };
}

impl Kernels {
    /// Takes the best that this CPU runs in place of `auto`, or of a choice that it cannot run.
    pub fn new(kernel: CopyKernel, cache: CacheHint) -> Self {
        let kernels = [kernel, CopyKernel::Avx512, CopyKernel::Avx2];
        let caches = [cache, CacheHint::Demote, CacheHint::Flush];
        Self {
            always_evicts: cache != CacheHint::Auto,
            kernel: kernels
                .into_iter()
                .find(|k| *k != CopyKernel::Auto && k.runs_here())
                .unwrap_or(CopyKernel::Portable),
            cache: caches
                .into_iter()
                .find(|c| *c != CacheHint::Auto && c.runs_here())
                .unwrap_or(CacheHint::Keep),
        }
    }

    pub fn name(self) -> String {
        format!("{}+{}", self.kernel.word(), self.cache.word())
    }

    /// Copies out of a buffer that the GPU has just written. The vector kernels store past the cache, since no core
    /// reads these bytes next.
    pub fn copy(self, to: &mut [u8], from: &[u8]) {
        dispatch!(self.copy(to, from, Filling::Streamed, false) else to.copy_from_slice(from));
    }

    /// Copies into a buffer that the GPU reads next. It reads ahead, since the source is in no cache. Where lines are
    /// not to be demoted, those ways stream.
    pub fn fill(self, to: &mut [u8], from: &[u8], way: Filling) {
        let is_barred = way.demotes() && self.cache != CacheHint::Demote;
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
        let way = if is_barred { Filling::Streamed } else { way };
        dispatch!(self.copy(to, from, way, true) else to.copy_from_slice(from));
    }

    pub fn clear(self, bytes: &mut [u8]) {
        dispatch!(self.clear(bytes) else bytes.fill(0));
    }

    pub fn is_zero(self, bytes: &[u8]) -> bool {
        dispatch!(self.is_zero(bytes) else is_zero(bytes))
    }

    /// While lines of a bounce buffer sit in a core's cache, the GPU's next write to it runs at under half speed.
    /// Either this or `demote` gets them out, whichever was chosen.
    pub fn flush(self, bytes: &[u8]) {
        match self.cache {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `new` keeps only a hint that this CPU runs.
            CacheHint::Flush => unsafe { super::x86::flush(bytes) },
            _ => _ = bytes,
        }
    }

    /// A hint: the addresses need not be mapped, so it can wait until the buffer has been handed back.
    pub fn demote(self, addresses: Range<usize>) {
        match self.cache {
            #[cfg(target_arch = "x86_64")]
            CacheHint::Demote => super::x86::demote(addresses),
            _ => _ = addresses,
        }
    }

    /// A hint: `address` need not be mapped.
    pub fn prefetch(self, address: usize, length: usize) {
        #[cfg(target_arch = "x86_64")]
        super::x86::prefetch(address, length);
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (address, length);
    }
}

/// Inlined so that each vector kernel gets its own vectorised copy. It stops within a block of the first data.
#[inline(always)]
pub(super) fn is_zero(bytes: &[u8]) -> bool {
    let (blocks, tail) = bytes.as_chunks::<1024>();
    let merged =
        |block: &[u8; 1024]| block.as_chunks().0.iter().fold(0, |all, word| all | u64::from_ne_bytes(*word));
    blocks.iter().all(|block| merged(block) == 0) && tail.iter().all(|byte| *byte == 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GUARD: u8 = 0xEE;

    fn every_variant() -> impl Iterator<Item = Kernels> {
        let kernels = [CopyKernel::Avx512, CopyKernel::Avx2, CopyKernel::Portable];
        let caches = [CacheHint::Demote, CacheHint::Flush, CacheHint::Keep];
        kernels.into_iter().flat_map(move |kernel| caches.map(|cache| Kernels::new(kernel, cache)))
    }

    fn lengths() -> impl Strategy<Value = usize> {
        prop_oneof![0..300usize, 0..14_000usize]
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(1500))]

        #[test]
        fn copy_and_clear_write_exactly_their_range(length in lengths(), to in 0..128usize, from in 0..128usize) {
            let source: Vec<u8> = (0..from + length).map(|index| (index % 211 + 1) as u8).collect();
            for kernels in every_variant() {
                let mut expected = vec![GUARD; to + length + 128];
                let mut actual = expected.clone();
                expected[to..to + length].copy_from_slice(&source[from..]);
                kernels.copy(&mut actual[to..to + length], &source[from..]);
                kernels.flush(&source[from..]);
                kernels.demote(source.as_ptr() as usize..source.as_ptr() as usize + length);
                prop_assert!(actual == expected, "copy with {}", kernels.name());

                for way in Filling::ALL {
                    actual[to..to + length].fill(0);
                    kernels.fill(&mut actual[to..to + length], &source[from..], way);
                    prop_assert!(actual == expected, "{way:?} with {}", kernels.name());
                }

                expected[to..to + length].fill(0);
                kernels.clear(&mut actual[to..to + length]);
                prop_assert!(actual == expected, "clear with {}", kernels.name());
            }
        }

        #[test]
        fn one_set_bit_anywhere_is_seen(length in lengths(), start in 0..128usize, bit in any::<usize>()) {
            let mut bytes = vec![GUARD; start + length + 128];
            let range = start..start + length;
            bytes[range.clone()].fill(0);
            prop_assert!(every_variant().all(|kernels| kernels.is_zero(&bytes[range.clone()])));
            if length > 0 {
                bytes[start + bit / 8 % length] = 1 << (bit % 8);
                prop_assert!(every_variant().all(|kernels| !kernels.is_zero(&bytes[range.clone()])));
            }
        }
    }
}
