//! The commands that the driver gives a GPU, laid out as in NVIDIA's published class headers.
//!
//! A channel has a ring of entries, and each entry names one push: a run of commands in host memory.

use std::ops::Range;

/// In a channel's control words: the entry that the GPU reads next, and the one at which it stops.
pub const GET: usize = 0x88;
pub const PUT: usize = 0x8c;
/// In the doorbell's page. A channel's token is written there, for the GPU to see its new `PUT`.
pub const DOORBELL: usize = 0x90;

/// Of the compute class: `SET_TRAP_HANDLER_A`, `SET_MME_SHADOW_SCRATCH(0)` and `SET_FALCON04`,
/// which writes a register as the scratch words say.
pub const TRAP_HANDLER: u32 = 0x25f8;
pub const SCRATCH: u32 = 0x3400;
pub const WRITE_REGISTER: u32 = 0x510;

/// A word that does nothing.
pub const NOP: u32 = 0;
/// The kinds of command: one whose words go to consecutive methods, and one whose header holds its value.
const INCREMENTING: u32 = 1;
const IMMEDIATE: u32 = 4;

/// A ring's entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Entry(pub u64);

impl Entry {
    /// As an unused one is.
    pub const NOP: Self = Self(0);

    /// With the address and flags of `other`.
    pub fn like(other: Self, words: usize) -> Self {
        Self(other.0 & !(0x1f_ffff << 42) | (words as u64) << 42)
    }

    pub fn new(address: usize, words: usize) -> Self {
        Self(address as u64 | (words as u64) << 42)
    }

    pub fn address(self) -> usize {
        (self.0 & 0xff_ffff_fffc) as usize
    }

    pub fn words(self) -> usize {
        (self.0 >> 42 & 0x1f_ffff) as usize
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Command {
    pub method: u32,
    /// Its place in the push, with the header.
    pub words: Range<usize>,
}

/// For the compute class.
pub fn header(method: u32, words: usize) -> u32 {
    INCREMENTING << 29 | (words as u32) << 16 | 1 << 13 | method >> 2
}

/// The commands that lie whole in `push`.
pub fn commands(push: &[u32]) -> impl Iterator<Item = Command> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (start, header) = (next, *push.get(next)?);
        next += 1 + if header >> 29 == IMMEDIATE { 0 } else { (header >> 16 & 0x1fff) as usize };
        (next <= push.len()).then_some(Command { method: (header & 0xfff) << 2, words: start..next })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_push_of_driver_580_reads_as_its_commands_and_a_cut_one_is_left_out() {
        let push = [0x2003_2d00, 0, 1, 1, 0x2001_2144, 0x42_4684, NOP, 0x8001_25a6, 0x2004_26c0, 2];
        let read: Vec<_> = commands(&push).map(|it| (it.method, it.words)).collect();
        assert_eq!(read, [(SCRATCH, 0..4), (WRITE_REGISTER, 4..6), (0, 6..7), (0x1698, 7..8)]);
        assert_eq!(header(SCRATCH, 3), push[0]);
        let entry = Entry(0x2e02_0081_0300);
        assert_eq!((entry.address(), entry.words()), (0x2_0081_0300, 11));
    }
}
