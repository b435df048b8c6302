//! `cuwake inspect`: what is in a checkpointed target's images, and where.

use std::collections::HashSet;
use std::fmt::Write;

use anyhow::{Context, bail};
use serde::Serialize;

use super::output;
use crate::abi::cuda::State;
use crate::abi::protocol::{BLOCK_CACHE, Extent};
use crate::abi::units::Bytes;
use crate::ops::stored::{self, ImageConnection, pieces_of};
use crate::os::failure::refused;
use crate::os::program;
use crate::store::{CHUNK, Hash, Scratch, in_parallel};
use crate::target::{Member, Target};

const MOST_MATCHES: usize = 1000;
const LONGEST_NEEDLE: usize = 4096;
const MAP_WIDTH: usize = 64;
const MAP_LINES: usize = 8;
const ZERO: char = '.';
const REPEATED: char = '=';
const DENSE: char = '#';

#[derive(Clone)]
pub struct Needle(Vec<u8>);

pub fn parse_needle(text: &str) -> Result<Needle, String> {
    let digits: Option<Vec<_>> =
        text.chars().filter(|c| !c.is_whitespace() && *c != ':').map(|c| c.to_digit(16)).collect();
    match digits.as_deref().map(<[u32]>::as_chunks) {
        Some((pairs, [])) if (1..=LONGEST_NEEDLE).contains(&pairs.len()) => {
            Ok(Needle(pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect()))
        }
        _ => Err(format!(
            "expected 1 to {LONGEST_NEEDLE} bytes as pairs of hexadecimal digits, in memory order and without 0x, such as 65000000"
        )),
    }
}

#[derive(Serialize)]
struct Image {
    pid: i32,
    engine: &'static str,
    address: u64,
    bytes: u64,
    zero_bytes: u64,
    /// In pages that are the same as an earlier one, or one word over and over.
    repeated_bytes: u64,
    dense_bytes: u64,
    /// What it would add to an empty store.
    stored_bytes: u64,
    /// A character for each 2 MiB page.
    map: String,
    /// Offsets from `address`.
    matches: Option<Vec<u64>>,
    /// For the direct engine, their addresses on the GPU. Those in packed blocks are only here.
    gpu_matches: Option<Vec<u64>>,
    match_count: Option<u64>,
}

/// What one piece holds.
struct Sighting {
    length: usize,
    hash: Option<Hash>,
    is_one_word: bool,
    stored: usize,
    found: Found,
    /// As much of each end as a match across two pieces could take.
    ends: [Vec<u8>; 2],
}

#[derive(Default)]
struct Found {
    first: Vec<u64>,
    count: u64,
}

impl Found {
    /// Matches may overlap.
    fn of(needle: &[u8], bytes: &[u8]) -> Self {
        let finder = memchr::memmem::Finder::new(needle);
        let next = |last: &usize| Some(last + 1 + finder.find(&bytes[last + 1..])?);
        let mut offsets = std::iter::successors(finder.find(bytes), next);
        let first: Vec<_> = offsets.by_ref().take(MOST_MATCHES).map(|offset| offset as u64).collect();
        Self { count: (first.len() + offsets.count()) as u64, first }
    }

    fn add(&mut self, other: &Self, start: u64) {
        let room = MOST_MATCHES - self.first.len();
        self.first.extend(other.first.iter().take(room).map(|offset| start + offset));
        self.count += other.count;
    }
}

/// Searches the direct engine's blocks as they were on the GPU. Returns the matches by their addresses there, and the
/// offsets of those that lie plainly in the image.
fn find_in_blocks(member: &Member, needle: &[u8]) -> anyhow::Result<Option<(Found, Vec<u64>)>> {
    let Some(count) = ImageConnection::to(member)?.block(0)?.map(|(block, _)| block.count) else {
        return Ok(None);
    };
    let reach = needle.len() - 1;
    let blocks = in_parallel(
        &Vec::from_iter(0..count),
        || ImageConnection::to(member),
        |connection, index| {
            let (block, bytes) = connection.block(*index)?.context("someone else has begun to restore it")?;
            Ok((block, Found::of(needle, bytes), [bytes[..reach].to_vec(), bytes[CHUNK - reach..].to_vec()]))
        },
    )?;
    let (mut on_gpu, mut in_image) = (Found::default(), Found::default());
    for (index, (block, found, [_, end])) in blocks.iter().enumerate() {
        on_gpu.add(found, block.gpu_address);
        block.offset.inspect(|offset| in_image.add(found, *offset));
        let follows = |start: u64, next: u64| start.checked_add(CHUNK as u64) == Some(next);
        if let Some((next, _, [start, _])) = blocks.get(index + 1)
            && follows(block.gpu_address, next.gpu_address)
        {
            let seam = Found::of(needle, &[&end[..], start].concat());
            on_gpu.add(&seam, next.gpu_address - reach as u64);
            if let Some((_, next)) = block.offset.zip(next.offset).filter(|(own, next)| follows(*own, *next))
            {
                in_image.add(&seam, next - reach as u64);
            }
        }
    }
    Ok(Some((on_gpu, in_image.first)))
}

pub fn inspect(label: &str, needle: Option<Needle>, json: bool) -> anyhow::Result<()> {
    let target = Target::find(label, &program::settings()?)?;
    stored::check_members(&target.members)?;
    let mut images = Vec::new();
    for member in target.members.iter().filter(|member| member.may_have_context()) {
        if stored::is_stored(member) {
            bail!(refused(format!(
                "the image of {member} is in a store; `cuwake restore` and `cuwake checkpoint` put it in memory"
            )));
        } else if member.page().is_some_and(|page| page.state() != State::Checkpointed) {
            bail!(refused(format!("{member} has no image; use `cuwake checkpoint` first")));
        }
        for extent in ImageConnection::to(member)?.extents().with_context(|| member.to_string())?.1 {
            images.push(Image::of(member, &extent, needle.as_ref().map(|needle| &needle.0[..]))?);
        }
    }
    if json {
        output::json(&serde_json::json!({ "images": images }))
    } else {
        output::line(images.iter().map(Image::render).collect::<Vec<_>>().join("\n"))
    }
}

impl Image {
    fn of(member: &Member, extent: &Extent, needle: Option<&[u8]>) -> anyhow::Result<Self> {
        let in_blocks =
            needle.filter(|_| extent.id == BLOCK_CACHE).map(|needle| find_in_blocks(member, needle));
        if let Some((on_gpu, in_image)) = in_blocks.transpose()?.flatten() {
            let (match_count, gpu_matches) = (Some(on_gpu.count), Some(on_gpu.first));
            return Ok(Self {
                matches: Some(in_image),
                gpu_matches,
                match_count,
                ..Self::of(member, extent, None)?
            });
        }
        let (zeros, reach) = (vec![0; CHUNK], needle.map_or(0, |needle| needle.len() - 1));
        let start = || Ok((ImageConnection::to(member)?, Scratch::new()?));
        let sightings = in_parallel(&pieces_of(extent), start, |(connection, scratch), piece| {
            let bytes = connection.read(*piece)?.unwrap_or(&zeros[..piece.1]);
            let (hash, end) = (Hash::of(bytes), reach.min(bytes.len()));
            Ok(Sighting {
                length: bytes.len(),
                hash,
                is_one_word: bytes.len() > 8 && bytes[8..] == bytes[..bytes.len() - 8],
                stored: if hash.is_some() { scratch.pack(bytes)?.len() } else { 0 },
                found: needle.map(|needle| Found::of(needle, bytes)).unwrap_or_default(),
                ends: [bytes[..end].to_vec(), bytes[bytes.len() - end..].to_vec()],
            })
        })?;

        let (mut seen, mut found, mut map, mut stored_bytes) =
            (HashSet::new(), Found::default(), String::new(), 0);
        for (index, sighting) in sightings.iter().enumerate() {
            let is_new = seen.insert(sighting.hash);
            stored_bytes += if is_new { sighting.stored as u64 } else { 0 };
            map.push(match sighting.hash {
                None => ZERO,
                Some(_) if is_new && !sighting.is_one_word => DENSE,
                Some(_) => REPEATED,
            });
            found.add(&sighting.found, (index * CHUNK) as u64);
            if let (Some(needle), Some(next)) = (needle, sightings.get(index + 1)) {
                let seam = [&sighting.ends[1][..], &next.ends[0]].concat();
                found.add(&Found::of(needle, &seam), ((index + 1) * CHUNK - reach) as u64);
            }
        }
        let bytes_of = |kind| {
            map.chars()
                .zip(&sightings)
                .filter(|(mark, _)| *mark == kind)
                .map(|(_, piece)| piece.length as u64)
                .sum()
        };
        Ok(Self {
            pid: member.pid,
            engine: if extent.id == BLOCK_CACHE { "direct" } else { "staged" },
            address: extent.address,
            bytes: extent.length,
            zero_bytes: bytes_of(ZERO),
            repeated_bytes: bytes_of(REPEATED),
            dense_bytes: bytes_of(DENSE),
            stored_bytes,
            map,
            gpu_matches: None,
            match_count: needle.map(|_| found.count),
            matches: needle.map(|_| found.first),
        })
    }

    fn render(&self) -> String {
        let [bytes, zeros, repeated, dense, stored] =
            [self.bytes, self.zero_bytes, self.repeated_bytes, self.dense_bytes, self.stored_bytes]
                .map(Bytes);
        let mut text = format!("pid {}, {} image: {bytes} at {:#x}\n", self.pid, self.engine, self.address);
        let _ = writeln!(
            text,
            "  {zeros} zeros ({ZERO}), {repeated} repeated ({REPEATED}), {dense} dense ({DENSE}); {stored} in a store"
        );
        let pages_a_mark = self.map.len().div_ceil(MAP_WIDTH * MAP_LINES).max(1);
        let densest = |pages: &[u8]| {
            [DENSE, REPEATED].into_iter().find(|mark| pages.contains(&(*mark as u8))).unwrap_or(ZERO)
        };
        let marks: Vec<_> = self.map.as_bytes().chunks(pages_a_mark).map(densest).collect();
        for (line, marks) in marks.chunks(MAP_WIDTH).enumerate() {
            let _ = writeln!(
                text,
                "  {:#012x}  {}",
                line * MAP_WIDTH * pages_a_mark * CHUNK,
                String::from_iter(marks)
            );
        }
        let _ = write!(text, "  each mark is {}", Bytes((pages_a_mark * CHUNK) as u64));
        for offset in self.matches.iter().flatten() {
            let _ = write!(text, "\n  found at offset {offset:#x}, address {:#x}", self.address + offset);
        }
        for address in self.gpu_matches.iter().flatten() {
            let _ = write!(text, "\n  found on the GPU at {address:#x}");
        }
        match self.match_count {
            Some(0) => text + "\n  not found",
            Some(count) if count > MOST_MATCHES as u64 => {
                format!("{text}\n  and {} more", count - MOST_MATCHES as u64)
            }
            _ => text,
        }
    }
}
