//! The keyed digest by which the direct engine knows that a block is unchanged. `shim/direct/digest.cu` computes
//! the same on the GPU.
//!
//! It is NH, the inner hash of UMAC, on 32-bit words: the sum over all pairs of `(m₀ + k₀) · (m₁ + k₁)`, with the
//! additions modulo 2³² and the rest modulo 2⁶⁴. Four passes each shift the key by one more row. For two different
//! blocks and a random key that does not depend on them, all four agree with probability at most 2⁻¹²⁸.

pub const BLOCK: usize = 2 << 20;
/// What the kernel's 512 threads read in one step.
const ROW: usize = 512 * 16;
const PASSES: usize = 4;
pub const KEY_BYTES: usize = BLOCK + (PASSES - 1) * ROW;

pub type Digest = [u64; PASSES];

/// What the kernel writes for one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Finding {
    digest: Digest,
    /// Exact, and no matter of chance.
    has_data: u64,
}

impl Finding {
    /// Until a kernel has written it. It passes for neither zeros nor any real block.
    pub const UNWRITTEN: Self = Self { digest: [0; PASSES], has_data: 1 };

    pub fn of(block: &[u8], key: &[u8]) -> Self {
        assert_eq!((block.len(), key.len()), (BLOCK, KEY_BYTES));
        let digest = std::array::from_fn(|pass| {
            let product = |(data, key): (u64, u64)| {
                let half =
                    |shift: u32| u64::from(((data >> shift) as u32).wrapping_add((key >> shift) as u32));
                half(0) * half(32)
            };
            pairs(block).zip(pairs(&key[pass * ROW..])).map(product).fold(0, u64::wrapping_add)
        });
        Self { digest, has_data: pairs(block).any(|pair| pair != 0).into() }
    }

    /// `None` for a block of zeros.
    pub fn digest(self) -> Option<Digest> {
        (self.has_data != 0).then_some(self.digest)
    }
}

fn pairs(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|pair| u64::from_le_bytes(*pair))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;

    use super::*;

    fn noise(seed: u64, length: usize) -> Vec<u8> {
        let word = |index: u64| {
            let mixed = (seed << 32 | index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            (mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_left(29).to_le_bytes()
        };
        (0..length as u64 / 8).flat_map(word).collect()
    }

    static KEY: LazyLock<Vec<u8>> = LazyLock::new(|| noise(1, KEY_BYTES));
    static DATA: LazyLock<(Vec<u8>, Finding)> =
        LazyLock::new(|| (noise(2, BLOCK), Finding::of(&noise(2, BLOCK), &KEY)));

    /// Each pass alone should notice.
    fn differs_in_every_pass(change: impl FnOnce(&mut [u8])) -> bool {
        let mut block = DATA.0.clone();
        change(&mut block);
        Finding::of(&block, &KEY).digest.iter().zip(DATA.1.digest).all(|(new, old)| *new != old)
    }

    #[test]
    fn it_is_nh_with_a_key_that_shifts_by_a_row() {
        let (mut block, mut key) = (vec![0; BLOCK], vec![0; KEY_BYTES]);
        block[..8].copy_from_slice(&(5u64 << 32 | 0xFFFF_FFFF).to_le_bytes());
        key[..8].copy_from_slice(&(2u64 << 32 | 4).to_le_bytes());
        key[KEY_BYTES - 8..].copy_from_slice(&(6u64 << 32 | 7).to_le_bytes());
        let plain = 5 * 0xFFFF_FFFF;
        assert_eq!(Finding::of(&block, &key).digest(), Some([3 * 7, plain, plain, plain + 42]));
    }

    #[test]
    fn another_key_gives_another_digest() {
        assert_ne!(Finding::of(&DATA.0, &noise(3, KEY_BYTES)), DATA.1);
    }

    fn bits() -> impl Strategy<Value = usize> {
        prop_oneof![0..64usize, 0..8 * BLOCK, 8 * BLOCK - 64..8 * BLOCK]
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(96))]

        #[test]
        fn one_flipped_bit_shows(bit in bits()) {
            prop_assert!(differs_in_every_pass(|block| block[bit / 8] ^= 1 << (bit % 8)));
        }

        #[test]
        fn one_set_bit_is_not_taken_for_zeros(bit in bits()) {
            let mut block = vec![0; BLOCK];
            prop_assert_eq!(Finding::of(&block, &KEY).digest(), None);
            block[bit / 8] = 1 << (bit % 8);
            prop_assert!(Finding::of(&block, &KEY).digest().is_some());
        }

        /// From the two words of one pair, whose product alone would not care, up to the block's halves.
        #[test]
        fn swapped_words_and_moved_runs_show(power in 2..21u32, first in 0..BLOCK, gap in prop_oneof![Just(0), 0..BLOCK]) {
            let (length, runs) = (1 << power, BLOCK >> power);
            let first = first % (runs - 1);
            let second = first + 1 + gap % (runs - 1 - first);
            let swap = |block: &mut [u8]| {
                let (front, back) = block.split_at_mut(second * length);
                front[first * length..][..length].swap_with_slice(&mut back[..length]);
            };
            prop_assert!(differs_in_every_pass(swap));
        }

        #[test]
        fn a_block_that_slid_shows(by in prop_oneof![Just(ROW), Just(8), 1..BLOCK]) {
            prop_assert!(differs_in_every_pass(|block| block.rotate_left(by)));
        }
    }
}
