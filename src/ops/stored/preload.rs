//! Puts a stored block cache on the GPU before its process exists, so that a snapshot's weights never pass through
//! that process's memory. The shim unpacks them from this buffer, verifies them and frees it.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tracing::info_span;

use crate::abi::cuda::{GpuPair, Uuid, mapped};
use crate::abi::helper::{SLOTS, SharedRing};
use crate::abi::protocol::BLOCK_CACHE;
use crate::gpu::uploader::Uploader;
use crate::gpu::{self, Gpus, Memory};
use crate::os::threads;
use crate::store::manifest::{Content, Images};
use crate::store::{CHUNK, Scratch, Store};

/// This part of the GPU is left for the command's own context.
const SPARE_DIVISOR: u64 = 32;
const POLL: Duration = Duration::from_micros(50);

pub struct Preload<'a> {
    pub gpu: Uuid,
    cache: &'a Content,
}

pub struct Preloaded {
    pub gpu: Uuid,
    pub bytes: u64,
    pub buffer: OwnedFd,
}

impl<'a> Preload<'a> {
    /// One for each of `processes` whose blocks fit on its GPU both packed and unpacked.
    pub fn of_each(processes: &'a [Images], device_map: &[GpuPair]) -> Vec<Option<Self>> {
        let gpus = Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default();
        let mut taken: Vec<(Uuid, u64)> = Vec::new();
        let plan = |images: &'a Images| {
            let gpu = gpus.get(mapped(images.gpu.as_ref()?.parse().ok()?, device_map))?;
            let cache = &images.extents.iter().find(|extent| extent.id == BLOCK_CACHE)?.content;
            let all: u64 = images.extents.iter().map(|extent| extent.content.length).sum();
            let Memory { free, used } = gpu.memory().ok()?;
            let needed = all + cache.length / 2 * 3 + (free + used) / SPARE_DIVISOR;
            let before: u64 =
                taken.iter().filter(|(uuid, _)| *uuid == gpu.uuid).map(|(_, bytes)| bytes).sum();
            (before + needed <= free).then(|| taken.push((gpu.uuid, needed)))?;
            Some(Self { gpu: gpu.uuid, cache })
        };
        processes.iter().map(plan).collect()
    }

    /// `lock` takes the GPU's lock, under which the buffer is made. It gives up once `is_wanted` is false.
    pub fn run<Lock>(
        &self,
        store: &Store,
        lock: impl FnOnce() -> anyhow::Result<Lock>,
        is_wanted: &(impl Fn() -> bool + Sync),
    ) -> anyhow::Result<Preloaded> {
        let (lock, bytes) = (lock()?, self.cache.length);
        let uploader = info_span!("make a context").in_scope(|| Uploader::open(self.gpu))?;
        let _span = info_span!("read the weights onto the GPU");
        let (ring, outcome) = (&SharedRing::map(&uploader.ring_file)?, &Mutex::new(None));
        let has_failed = &Mutex::new(false);
        let buffer = std::thread::scope(|scope| {
            let begin = || {
                drop(lock);
                let goes_on = move || is_wanted() && !*has_failed.lock();
                threads::spawn_in(scope, move || {
                    let sent = self.send(store, ring, goes_on);
                    *outcome.lock() = Some(sent);
                })?;
                Ok(())
            };
            let is_over = |_| outcome.lock().take().transpose().map(|done| done.is_some());
            uploader.fill(bytes, begin, is_over).inspect_err(|_| *has_failed.lock() = true)
        })?;
        Ok(Preloaded { gpu: self.gpu, bytes, buffer })
    }

    fn send(
        &self,
        store: &Store,
        ring: &SharedRing,
        goes_on: impl Fn() -> bool + Sync,
    ) -> anyhow::Result<()> {
        let pieces = Vec::from_iter((0..).step_by(CHUNK).zip(self.cache.pieces()));
        let claims = [const { Mutex::new(()) }; SLOTS];
        let claim = |slot: usize| {
            Some((slot, claims[slot].try_lock()?)).filter(|_| ring.slots()[slot].submitted().is_none())
        };
        let send = |scratch: &mut Scratch, &(offset, (hash, length)): &(u64, (Option<_>, usize))| {
            match hash {
                Some(hash) => store.read(hash, length, scratch)?,
                None => scratch.plain.resized(length).fill(0),
            }
            let deadline = Instant::now() + gpu::PATIENCE;
            let (slot, _claim) = loop {
                ensure!(goes_on(), "it is no longer needed");
                match (0..SLOTS).find_map(claim) {
                    Some(claimed) => break claimed,
                    None => (Instant::now() < deadline)
                        .then(|| std::thread::sleep(POLL))
                        .context("the GPU takes nothing")?,
                }
            };
            // SAFETY: the slot is this thread's until it is submitted, and a chunk fits in it.
            unsafe {
                (ring.bytes_of(slot) as *mut u8).copy_from_nonoverlapping(scratch.plain.as_ptr(), length)
            };
            ring.slots()[slot].submit(&(offset..offset + length as u64));
            Ok(())
        };
        store.read_in_parallel(&pieces, send)
    }
}
