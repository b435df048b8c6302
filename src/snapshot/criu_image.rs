//! The framing of CRIU's images: two magic numbers, and then entries, each a length and a protobuf message.

use std::fs;
use std::path::Path;

use anyhow::Context;

const COMMON_MAGIC: u32 = 0x5456_4319;
pub const MAGIC_BYTES: usize = 8;

/// The second magic number.
#[derive(Clone, Copy)]
pub enum Kind {
    Files = 0x5630_3138,
    Pagemap = 0x5608_4025,
    Mm = 0x5749_2820,
    Core = 0x5505_3847,
}

fn magic(kind: Kind) -> Vec<u8> {
    [COMMON_MAGIC, kind as u32].map(u32::to_ne_bytes).concat()
}

/// `None` if it is in another format than CRIU 4.2's.
pub fn read(path: &Path, kind: Kind) -> anyhow::Result<Option<Vec<Vec<u8>>>> {
    let image = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let Some(mut rest) = image.strip_prefix(&magic(kind)[..]) else { return Ok(None) };
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let entry;
        (entry, rest) = split_entry(rest).context("an entry is cut short")?;
        entries.push(entry.to_vec());
    }
    Ok(Some(entries))
}

pub fn write(path: &Path, kind: Kind, entries: &[Vec<u8>]) -> anyhow::Result<()> {
    let mut image = magic(kind);
    for entry in entries {
        image.extend((entry.len() as u32).to_ne_bytes().iter().chain(entry));
    }
    Ok(fs::write(path, image)?)
}

pub fn split_entry(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_ne_bytes(*length) as usize)
}
