//! The memory that an object is read into and written from.

use std::ops::{Deref, DerefMut};

use memmap2::{MmapMut, MmapOptions};

/// Bytes on a page boundary, as direct I/O needs them. Only the pages that are used take memory.
pub struct Buffer {
    pages: MmapMut,
    length: usize,
}

impl Buffer {
    pub fn new(capacity: usize) -> std::io::Result<Self> {
        let pages = MmapOptions::new().len(capacity).map_anon()?;
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Self { pages, length: 0 })
    }

    pub(super) fn capacity(&self) -> usize {
        self.pages.len()
    }

    /// Sets the length, and gives all the room that there is.
    pub(super) fn room_for(&mut self, length: u64) -> Result<&mut [u8], Unfit> {
        self.length =
            usize::try_from(length).ok().filter(|length| *length <= self.pages.len()).ok_or(Unfit::Size)?;
        Ok(&mut self.pages)
    }

    /// Whatever it held is still there.
    pub fn resized(&mut self, length: usize) -> &mut [u8] {
        self.length = length;
        self
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages[..self.length]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[..self.length]
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("it is larger than any that cuwake writes")]
    Size,
    #[error("it is not a plain file")]
    Kind,
}
