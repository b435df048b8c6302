//! Lossless packing of a block of floating-point numbers. `shim/direct/packing.cu` does the same on the GPU.
//!
//! A block is 64 tiles, each packed by itself, one after another. In a packed tile every value keeps its sign and
//! mantissa, and its exponent becomes a code of three bits: one of seven exponents in a row, or an escape to a list of
//! bytes. No tile grows, so a block can be unpacked in place, from its last tile to its first.
//!
//! A tile's 32-bit words are dealt to 512 lanes in turn, as a GPU's threads read them. Each lane joins its values into
//! a string of bits, whose words are dealt out in the same way. The escapes follow, lane after lane.

use super::digest::BLOCK;

pub const TILE: usize = 32 << 10;
pub const TILES: usize = BLOCK / TILE;
const LANES: usize = 512;
const ROWS: usize = TILE / 4 / LANES;
const ESCAPE: u32 = 7;
/// A tile's length is a multiple of this.
const ALIGNMENT: usize = 64;

/// Less than a sixteenth is not worth the work.
const fn pays(packed: usize, plain: usize) -> bool {
    packed <= plain - plain / 16
}

/// A kind of number: a sign, an exponent and a mantissa.
#[derive(Clone, Copy)]
struct Form {
    width: u32,
    mantissa: u32,
}

/// bf16, fp16, and fp8 as E4M3 and E5M2.
const FORMS: [Form; 4] = [
    Form { width: 16, mantissa: 7 },
    Form { width: 16, mantissa: 10 },
    Form { width: 8, mantissa: 3 },
    Form { width: 8, mantissa: 2 },
];

impl Form {
    fn values(self, word: u32) -> impl Iterator<Item = u32> {
        (0..32 / self.width).map(move |index| word >> (index * self.width) & mask(self.width))
    }

    fn exponent(self, value: u32) -> u32 {
        (value & mask(self.width - 1)) >> self.mantissa
    }

    fn packed_width(self) -> u32 {
        self.mantissa + 4
    }

    /// Of a tile, without its escapes.
    fn packed_bytes(self) -> usize {
        TILE * self.packed_width() as usize / self.width as usize
    }
}

fn mask(bits: u32) -> u32 {
    (1 << bits) - 1
}

fn word_at(tile: &[u8], row: usize, lane: usize) -> u32 {
    u32::from_le_bytes(tile.as_chunks().0[row * LANES + lane])
}

fn set_word(tile: &mut [u8], row: usize, lane: usize, word: u32) {
    tile.as_chunks_mut().0[row * LANES + lane] = word.to_le_bytes();
}

/// How one tile is packed. A length of 0 is zeros, and one of `TILE` is plain bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct Tile {
    length: u16,
    /// The exponent of code 0.
    base: u8,
    form: u8,
}

impl Tile {
    const ZEROS: Self = Self { length: 0, base: 0, form: 0 };
    const PLAIN: Self = Self { length: TILE as u16, ..Self::ZEROS };

    /// Chooses by one word of each lane, so that data that does not pack is hardly read.
    fn measure(plain: &[u8]) -> Self {
        let estimate = |(index, form): (u8, Form)| {
            let mut counts = [0; 256 + ESCAPE as usize];
            let sample = (0..LANES).flat_map(|lane| form.values(word_at(plain, lane / 32, lane)));
            sample.for_each(|value| counts[form.exponent(value) as usize] += 1);
            let all: usize = counts.iter().sum();
            let length = |coded: &[usize]| form.packed_bytes() + (all - coded.iter().sum::<usize>()) * ROWS;
            let windows = counts.windows(ESCAPE as usize).zip(0..=u8::MAX);
            windows.map(|(coded, base)| (length(coded), index, base)).min()
        };
        let best = (0..).zip(FORMS).filter_map(estimate).min();
        let Some((_, form, base)) = best.filter(|(length, ..)| pays(*length, TILE)) else {
            return Self::PLAIN;
        };
        if plain.iter().all(|byte| *byte == 0) {
            return Self::ZEROS;
        }
        let tile = Self { length: 0, base, form };
        let values =
            plain.as_chunks().0.iter().flat_map(|word| tile.form().values(u32::from_le_bytes(*word)));
        let escapes = values.filter(|value| tile.code(*value) == ESCAPE).count();
        let length = (tile.form().packed_bytes() + escapes).next_multiple_of(ALIGNMENT);
        if pays(length, TILE) { Self { length: length as u16, ..tile } } else { Self::PLAIN }
    }

    fn form(self) -> Form {
        FORMS[usize::from(self.form) % FORMS.len()]
    }

    fn code(self, value: u32) -> u32 {
        self.form().exponent(value).wrapping_sub(self.base.into()).min(ESCAPE)
    }

    /// `None` if these are not the bytes that were measured.
    fn pack(self, plain: &[u8], packed: &mut [u8]) -> Option<()> {
        match packed.len() {
            0 => return plain.iter().all(|byte| *byte == 0).then_some(()),
            TILE => {
                packed.copy_from_slice(plain);
                return Some(());
            }
            _ => packed.fill(0),
        }
        let form = self.form();
        let (strings, escapes) = packed.split_at_mut_checked(form.packed_bytes())?;
        let mut escapes = escapes.iter_mut();
        for lane in 0..LANES {
            let (mut bits, mut count, mut rows) = (0u64, 0, 0..);
            for value in (0..ROWS).flat_map(|row| form.values(word_at(plain, row, lane))) {
                let (sign, code) = (value >> (form.width - 1), self.code(value));
                if code == ESCAPE {
                    *escapes.next()? = form.exponent(value) as u8;
                }
                bits |= u64::from((code << 1 | sign) << form.mantissa | value & mask(form.mantissa)) << count;
                count += form.packed_width();
                if count >= 32 {
                    set_word(strings, rows.next()?, lane, bits as u32);
                    (bits, count) = (bits >> 32, count - 32);
                }
            }
        }
        Some(())
    }

    /// Damaged bytes give wrong ones, and no panic.
    fn unpack(self, packed: &[u8], plain: &mut [u8]) {
        let form = self.form();
        let (strings, mut escapes) = match packed.split_at_checked(form.packed_bytes()) {
            _ if packed.len() == TILE => return plain.copy_from_slice(packed),
            Some((strings, escapes)) => (strings, escapes.iter()),
            None => return plain.fill(0),
        };
        for lane in 0..LANES {
            let (mut bits, mut count, mut next_row) = (0u64, 0, 0);
            for row in 0..ROWS {
                let mut word = 0;
                for shift in (0..32).step_by(form.width as usize) {
                    if count < form.packed_width() {
                        bits |= u64::from(word_at(strings, next_row, lane)) << count;
                        (count, next_row) = (count + 32, next_row + 1);
                    }
                    let (mantissa, rest) = (bits as u32 & mask(form.mantissa), bits as u32 >> form.mantissa);
                    (bits, count) = (bits >> form.packed_width(), count - form.packed_width());
                    let exponent = match rest >> 1 & ESCAPE {
                        ESCAPE => escapes.next().copied().unwrap_or(0).into(),
                        code => code + u32::from(self.base),
                    };
                    word |= ((rest & 1) << (form.width - 1) | exponent << form.mantissa | mantissa) << shift;
                }
                set_word(plain, row, lane, word);
            }
        }
    }
}

/// How a block is packed, as the kernels read and write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Layout([Tile; TILES]);

impl Layout {
    pub const PLAIN: Self = Self([Tile::PLAIN; TILES]);

    pub fn measure(block: &[u8]) -> Self {
        Self(std::array::from_fn(|index| Tile::measure(&block[index * TILE..][..TILE])))
    }

    pub fn length(&self) -> usize {
        self.0.iter().map(|tile| usize::from(tile.length)).sum()
    }

    pub fn pays(&self) -> bool {
        self.length() > 0 && pays(self.length(), BLOCK)
    }

    /// Returns false if `block` is not what was measured.
    pub fn pack(&self, block: &[u8], mut packed: &mut [u8]) -> bool {
        self.0.iter().zip(block.chunks(TILE)).all(|(tile, plain)| {
            packed.split_off_mut(..tile.length.into()).and_then(|packed| tile.pack(plain, packed)).is_some()
        })
    }

    pub fn unpack(&self, mut packed: &[u8], block: &mut [u8]) {
        for (tile, plain) in self.0.iter().zip(block.chunks_mut(TILE)) {
            tile.unpack(packed.split_off(..tile.length.into()).unwrap_or_default(), plain);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn noise(seed: u64, index: usize) -> u64 {
        let mixed = (seed << 32 | index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_left(29)
    }

    /// Numbers whose exponents fall away from `top` as those of weights do. One in `rarity` is any bits at all, and
    /// as many again are infinite or no number.
    fn numbers(form: Form, top: u32, rarity: u64, seed: u64, bytes: usize) -> Vec<u8> {
        let (size, all_ones) = (form.width as usize / 8, mask(form.width - 1 - form.mantissa));
        let value = |index| {
            let (bits, dice) = (noise(seed, index), noise(!seed, index));
            let exponent = match (dice >> 32) % rarity {
                0 => (bits >> 20) as u32,
                1 => all_ones,
                _ => (top & all_ones).saturating_sub(dice.trailing_zeros()),
            };
            bits as u32 & !(all_ones << form.mantissa) | (exponent & all_ones) << form.mantissa
        };
        (0..bytes / size).flat_map(|index| value(index).to_le_bytes().into_iter().take(size)).collect()
    }

    fn round_trip(block: &[u8]) -> (Layout, Vec<u8>) {
        let layout = Layout::measure(block);
        let (mut packed, mut back) = (vec![0xEE; layout.length()], vec![0xEE; BLOCK]);
        assert!(layout.pack(block, &mut packed));
        layout.unpack(&packed, &mut back);
        assert!(back == block);
        (layout, packed)
    }

    #[test]
    fn each_kind_of_number_packs_and_noise_does_not() {
        for (form, most) in FORMS.into_iter().zip([0.70, 0.89, 0.89, 0.77]) {
            let (layout, _) = round_trip(&numbers(form, 13, u64::MAX, 1, BLOCK));
            assert!(layout.pays() && layout.length() as f64 <= most * BLOCK as f64, "{most}");
        }
        let block: Vec<_> = (0..BLOCK / 8).flat_map(|index| noise(1, index).to_le_bytes()).collect();
        assert_eq!(round_trip(&block).0, Layout([Tile::PLAIN; TILES]));
    }

    #[test]
    fn bytes_that_have_changed_since_they_were_measured_are_not_packed() {
        let mut block = numbers(FORMS[0], 120, u64::MAX, 1, BLOCK);
        block[..TILE].fill(0);
        let (layout, mut packed) = round_trip(&block);
        for changed in [0..1, TILE..2 * TILE] {
            let mut block = block.clone();
            block[changed].fill(0xFF);
            assert!(!layout.pack(&block, &mut packed));
        }
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(12))]

        /// Runs of any length and kind, at any offset, between zeros.
        #[test]
        fn every_bit_comes_back(
            runs in proptest::collection::vec((0..4usize, 0..256u32, 3..400u64, 0..BLOCK, 0..BLOCK / 2), 1..6),
            damaged in any::<usize>(),
        ) {
            let mut block = vec![0; BLOCK];
            for (form, top, rarity, start, length) in runs {
                let run = numbers(FORMS[form], top, rarity, start as u64, length.min(BLOCK - start));
                block[start..][..run.len()].copy_from_slice(&run);
            }
            let (layout, mut packed) = round_trip(&block);
            packed.iter_mut().skip(damaged % TILE).take(TILE).for_each(|byte| *byte = 0xFF);
            layout.unpack(&packed, &mut block);
        }
    }
}
