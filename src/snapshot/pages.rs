//! Takes the processes' ordinary memory out of CRIU's hands. CRIU would need it in files first, and reads each
//! process's on one thread. Here many threads write it straight from the store, while the processes are still stopped.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, ensure};
use prost::Message;
use tempfile::TempDir;

use super::criu_image::{self, Kind};
use super::files::{self, Piece, Run};
use crate::ops::stored::ReadAhead;
use crate::os::process::Process;
use crate::os::process_memory;
use crate::store::manifest::File;
use crate::store::{Hash, Store};

const PRESENT: u32 = 1 << 2;
/// CRIU's `VMA_AREA_REGULAR` and `VMA_ANON_PRIVATE`, and its `VMA_AREA_HEAP`.
const PRIVATE_ANONYMOUS: u32 = 1 | 1 << 9;
const HEAP: u32 = 1 << 5;

#[derive(Message)]
struct PagemapHead {
    #[prost(uint32, required, tag = 1)]
    pages_id: u32,
}

#[derive(Clone, Message)]
struct PagemapEntry {
    #[prost(uint64, required, tag = 1)]
    address: u64,
    #[prost(uint32, required, tag = 2)]
    short_count: u32,
    #[prost(uint32, optional, tag = 4)]
    flags: Option<u32>,
    #[prost(uint64, optional, tag = 5)]
    count: Option<u64>,
}

#[derive(Message)]
struct MmEntry {
    #[prost(message, repeated, tag = 14)]
    mappings: Vec<Mapping>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    start: u64,
    #[prost(uint64, tag = 2)]
    end: u64,
    #[prost(int32, tag = 5)]
    protection: i32,
    #[prost(int32, tag = 6)]
    flags: i32,
    #[prost(uint32, tag = 7)]
    status: u32,
}

#[derive(Message)]
struct CoreEntry {
    #[prost(message, optional, tag = 5)]
    thread: Option<ThreadEntry>,
}

#[derive(Message)]
struct ThreadEntry {
    #[prost(message, optional, tag = 15)]
    rseq: Option<RseqEntry>,
}

#[derive(Message)]
struct RseqEntry {
    #[prost(uint64, tag = 1)]
    address: u64,
    #[prost(uint64, tag = 2)]
    size: u64,
}

/// The memory that CRIU leaves as zeros, each piece with its process's own pid.
pub struct Pages(Vec<(i32, Piece)>);

/// Writes CRIU's images, less that memory.
pub fn unpack(all: &[File], store: &Store) -> anyhow::Result<(TempDir, Pages)> {
    let dir = files::scratch_dir(all.iter().map(|file| file.content.data_bytes()).sum())?;
    let (page_files, others): (Vec<_>, Vec<_>) = all.iter().partition(|file| file.name.starts_with("pages-"));
    files::write(dir.path(), others.iter().map(|file| (*file, files::whole(file))), store)?;

    let (mut kept, mut pages) = (HashMap::new(), Vec::new());
    for (pid, ranges) in ranges_to_take(dir.path(), &others)? {
        let path = dir.path().join(format!("pagemap-{pid}.img"));
        let Some((id, for_criu, taken)) = cut_pagemap(&path, &ranges)? else { continue };
        let name = format!("pages-{id}.img");
        let file =
            page_files.iter().find(|file| file.name == name).with_context(|| format!("it lacks {name}"))?;
        let length: u64 = for_criu.iter().chain(&taken).map(|run| run.from.end - run.from.start).sum();
        ensure!(length == file.content.length, "{name} does not match its pagemap");
        pages.extend(files::pieces(&file.content, &taken).into_iter().map(|piece| (pid, piece)));
        kept.insert(name, for_criu);
    }
    let runs = |file: &File| kept.get(&file.name).cloned().unwrap_or_else(|| files::whole(file));
    files::write(dir.path(), page_files.iter().map(|file| (*file, runs(file))), store)?;
    Ok((dir, Pages(pages)))
}

/// The first entry of each image that is named `PREFIX-N.img`, with its N.
fn first_entries<T: Message + Default>(
    dir: &Path,
    files: &[&File],
    prefix: &str,
    kind: Kind,
) -> anyhow::Result<Option<Vec<(i32, T)>>> {
    let number = |file: &File| file.name.strip_prefix(prefix)?.strip_suffix(".img")?.parse().ok();
    let read = |(number, file): (i32, &File)| {
        let entry = criu_image::read(&dir.join(&file.name), kind)?.and_then(|all| all.into_iter().next());
        Ok(entry.map(|entry| T::decode(&entry[..])).transpose()?.map(|entry| (number, entry)))
    };
    files.iter().filter_map(|file| Some((number(file)?, *file))).map(read).collect()
}

/// For each process, the addresses that can be filled later, in order.
fn ranges_to_take(dir: &Path, files: &[&File]) -> anyhow::Result<Vec<(i32, Vec<Range<u64>>)>> {
    let processes = first_entries::<MmEntry>(dir, files, "mm-", Kind::Mm)?;
    let Some((processes, threads)) =
        processes.zip(first_entries::<CoreEntry>(dir, files, "core-", Kind::Core)?)
    else {
        return Ok(Vec::new());
    };
    // The kernel writes to a thread's rseq area as soon as CRIU has registered it.
    let page = procfs::page_size();
    let areas = threads.into_iter().filter_map(|(_, core)| core.thread?.rseq);
    let in_use = BTreeSet::from_iter(
        areas.flat_map(|it| [it.address, it.address + it.size].map(|at| at / page * page)),
    );
    // CRIU lets a forked child share its parent's pages again, where both have the same mapping.
    let mut owners = HashMap::<_, u32>::new();
    for Mapping { start, end, .. } in processes.iter().flat_map(|(_, mm)| &mm.mappings) {
        *owners.entry((*start, *end)).or_default() += 1;
    }
    let is_ordinary = |it: &&Mapping| {
        it.status & !HEAP == PRIVATE_ANONYMOUS
            && it.protection & libc::PROT_WRITE != 0
            && it.flags & (libc::MAP_GROWSDOWN | libc::MAP_HUGETLB) == 0
            && owners[&(it.start, it.end)] == 1
    };
    let around_areas = |it: &Mapping| {
        let holes = in_use.range(it.start..it.end).copied();
        let starts = [it.start].into_iter().chain(holes.clone().map(move |hole| hole + page));
        starts.zip(holes.chain([it.end])).map(|(start, end)| start..end).filter(|range| !range.is_empty())
    };
    let ranges = |(pid, mm): &(i32, MmEntry)| {
        (*pid, mm.mappings.iter().filter(is_ordinary).flat_map(around_areas).collect())
    };
    Ok(processes.iter().map(ranges).collect())
}

/// The number of a file of pages, its runs that stay, with their new offsets, and those that go, with their addresses.
type Cut = (u32, Vec<Run>, Vec<Run>);

/// Removes `ranges` from a pagemap. `None` leaves one that is not understood as it is.
fn cut_pagemap(path: &Path, ranges: &[Range<u64>]) -> anyhow::Result<Option<Cut>> {
    let Some(mut image) = criu_image::read(path, Kind::Pagemap)?.filter(|it| !it.is_empty()) else {
        return Ok(None);
    };
    let entries: Vec<_> =
        image.drain(1..).map(|it| PagemapEntry::decode(&it[..])).collect::<Result<_, _>>()?;
    if entries.iter().any(|entry| entry.flags.is_none_or(|flags| flags & PRESENT == 0)) {
        return Ok(None);
    }
    let (page, mut kept, mut taken) = (procfs::page_size(), Vec::new(), Vec::new());
    let (mut offset, mut kept_bytes) = (0, 0);
    for entry in entries {
        let length = entry.count.unwrap_or(entry.short_count.into()) * page;
        for (addresses, is_taken) in split(entry.address..entry.address + length, ranges) {
            let length = addresses.end - addresses.start;
            let from = offset..offset + length;
            offset += length;
            if is_taken {
                taken.push(Run { from, to: addresses.start });
                continue;
            }
            kept.push(Run { from, to: kept_bytes });
            kept_bytes += length;
            let (address, count) = (addresses.start, length / page);
            let short_count = count.try_into().unwrap_or(0);
            image.push(PagemapEntry { address, short_count, count: Some(count), ..entry }.encode_to_vec());
        }
    }
    criu_image::write(path, Kind::Pagemap, &image)?;
    Ok(Some((PagemapHead::decode(&image[0][..])?.pages_id, kept, taken)))
}

/// Cuts `whole` at the ends of `ranges`, which are in order, and says of each part whether it is in one.
fn split(mut whole: Range<u64>, ranges: &[Range<u64>]) -> Vec<(Range<u64>, bool)> {
    let mut parts = Vec::new();
    while !whole.is_empty() {
        let (end, is_inside) = match ranges.get(ranges.partition_point(|range| range.end <= whole.start)) {
            Some(range) if range.start <= whole.start => (range.end, true),
            next => (next.map_or(u64::MAX, |range| range.start), false),
        };
        parts.push((whole.start..end.min(whole.end), is_inside));
        whole.start = end;
    }
    parts
}

impl Pages {
    pub fn chunks(&self) -> impl Iterator<Item = (Hash, usize)> {
        self.0.iter().map(|(_, piece)| (piece.hash, piece.length))
    }

    /// `tree` must be stopped. Pages of zeros are left as they are, and take no memory.
    pub fn fill(&self, tree: &[Process], source: &ReadAhead) -> anyhow::Result<()> {
        let pids = tree.iter().map(|process| Ok((process.own_pid()?, process.pid)));
        let (pids, page) = (pids.collect::<std::io::Result<HashMap<_, _>>>()?, procfs::page_size() as usize);
        source.store.read_in_parallel(&self.0, |scratch, (own_pid, piece)| {
            let pid = *pids.get(own_pid).with_context(|| format!("CRIU has not restored pid {own_pid}"))?;
            source.with_chunk(piece.hash, piece.length, scratch, |chunk| {
                let mut parts = Vec::<(u64, &[u8])>::new();
                for (mut address, bytes) in piece.parts_of(chunk) {
                    let has_data = Vec::from_iter(bytes.chunks(page).map(crate::store::has_data));
                    let mut rest = bytes;
                    for run in has_data.chunk_by(|a, b| a == b) {
                        let part = rest.split_off(..run.len() * page).context("a page is cut short")?;
                        parts.extend(run[0].then_some((address, part)));
                        address += part.len() as u64;
                    }
                }
                process_memory::write(pid, &parts)
                    .with_context(|| format!("cannot write to the memory of pid {pid}"))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::abi::seeded(500))]

        #[test]
        fn each_address_is_in_one_part_and_inside_only_if_a_range_has_it(
            ends in proptest::collection::vec(0..40u64, 0..12),
            start in 0..40u64,
            length in 0..40u64,
        ) {
            let mut ends = ends;
            ends.sort();
            let ranges = ends.as_chunks().0.iter().map(|[start, end]| *start..*end).filter(|it| !it.is_empty());
            let (ranges, whole) = (Vec::from_iter(ranges), start..start + length);
            let found = split(whole.clone(), &ranges).into_iter().flat_map(|(part, is)| part.map(move |at| (at, is)));
            prop_assert!(found.eq(whole.map(|at| (at, ranges.iter().any(|range| range.contains(&at))))));
        }
    }
}
