//! Moves blocks between the GPU and the block cache, through the context's pinned ring.
//!
//! Each lane is a thread with two slots. It claims the next block, and copies one slot while the link serves the
//! other. The thread that started the transfer unmaps allocations meanwhile, or maps, unpacks and checks them.
//! Copies that are pinned themselves go to the GPU from where they lie, many in each slot's turn.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{slice, thread};

use super::driver::{Driver, Handle, Outcome};
use super::kernels::{Kernels, MOST_UPLOADS};
use super::resources::{ContextResources, SLOTS_A_LANE};
use crate::abi::cuda::{CudaError, check};
use crate::abi::digest::BLOCK;
use crate::abi::journal::{self, Phase};
use crate::abi::packing::Layout;
use crate::abi::page::{Field, Page};
use crate::os::cpus;
use crate::shim::intercept::gate;
use crate::shim::memory::copy::{CopyWorkers, Filling, Trial};
use crate::shim::sys;
use crate::shim::sys::log::log;

pub const POLL: Duration = Duration::from_micros(100);
/// A move faults in the pages of the one this far ahead. Packed blocks share pages, and each lane that wrote to a
/// missing one would clear a page for it.
const FAULTS_AHEAD: usize = 32;
/// These fill the link where nearly all is pinned, and more would only spin.
const LANES_FOR_PINS: usize = 4;
const FILLINGS: [Filling; 4] =
    [Filling::Streamed, Filling::HalfCached, Filling::HalfDemoted, Filling::Cached];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Out,
    /// A packed block arrives as it is, at the start of its 2 MiB.
    In,
    /// The CPU unpacks it on the way, which is slow.
    InUnpacked,
}

#[derive(Clone)]
pub struct Move {
    pub device: u64,
    pub host: Range<usize>,
    pub is_pinned: bool,
    /// `None` for plain bytes.
    pub layout: Option<Arc<Layout>>,
    /// The pages without memory that this is the first to write to.
    pub unbacked: Range<usize>,
}

pub struct Ring<'a> {
    pub driver: &'a Driver,
    pub context: Handle,
    pub resources: &'a ContextResources,
    pub workers: &'a CopyWorkers,
    /// At most this many.
    pub lanes: usize,
    pub status: &'a Page,
}

/// A transfer under way.
pub struct Transfer<'a> {
    ring: &'a Ring<'a>,
    direction: Direction,
    moves: &'a [Move],
    /// The moves that a lane claims at once: one, or several that are pinned.
    batches: Vec<Range<usize>>,
    is_done: Vec<AtomicBool>,
    claimed: AtomicUsize,
    allowed: AtomicUsize,
    failure: AtomicI32,
    trial: Trial,
    /// The blocks that have counted towards the trial.
    tried: AtomicUsize,
    is_clearing: AtomicBool,
    /// When the last lane ended.
    copied_at: AtomicU64,
}

impl Ring<'_> {
    /// Makes the moves while `alongside` runs on this thread. Unless it fails, `alongside` must `allow` all of them.
    ///
    /// # Safety
    /// Each move's host addresses must be memory that nothing else uses until this returns.
    pub unsafe fn transfer(
        &self,
        direction: Direction,
        moves: &[Move],
        alongside: impl FnOnce(&Transfer) -> Outcome,
    ) -> Outcome {
        let began = journal::now();
        let transfer = &Transfer {
            ring: self,
            direction,
            moves,
            batches: batches(direction, moves),
            is_done: moves.iter().map(|_| AtomicBool::new(false)).collect(),
            claimed: AtomicUsize::new(0),
            allowed: AtomicUsize::new(0),
            failure: AtomicI32::new(0),
            trial: Trial::new(&FILLINGS, *self.resources.filling.lock()),
            tried: AtomicUsize::new(0),
            is_clearing: AtomicBool::new(false),
            copied_at: AtomicU64::new(began),
        };
        let batches = transfer.batches.len();
        let useful = if batches < moves.len() / 8 { LANES_FOR_PINS } else { batches };
        let lanes = self.lanes.min(self.resources.events.len() / SLOTS_A_LANE).min(useful);
        let near_cpus = &self.resources.numa_node.and_then(|node| cpus::on_node(node, lanes));
        let synchronize = || self.resources.wait_until_idle(self.driver);
        self.driver.within(self.context, || {
            synchronize()?;
            thread::scope(|scope| {
                let start = |lane: &usize| {
                    let (lane, builder) = (*lane, thread::Builder::new().name("cuwake-lane".to_owned()));
                    let run = move || {
                        near_cpus.iter().for_each(cpus::run_this_thread_on);
                        transfer.run_lane(lane)
                    };
                    builder.spawn_scoped(scope, run).is_ok()
                };
                let has_no_lane = (0..lanes).take_while(start).count() == 0 && lanes > 0;
                transfer.attempt(|| {
                    if has_no_lane { Err(CudaError::OPERATING_SYSTEM) } else { alongside(transfer) }
                });
            });
            transfer.attempt(synchronize);
            // Mapping and unmapping go on beside the copy, so only what outlasts it counts.
            let (copy, rest) = if direction == Direction::Out {
                (Phase::DirectOut, Phase::Unmap)
            } else {
                (Phase::DirectIn, Phase::Map)
            };
            let copied_at = transfer.copied_at.load(Relaxed);
            self.status.record((copy, began..copied_at));
            self.status.record((rest, copied_at..journal::now()));
            if direction == Direction::In {
                log!(
                    Debug,
                    "filled the ring {} times, {:?}, after trials of {:?} ns",
                    transfer.tried.load(Relaxed),
                    transfer.trial.winner(),
                    transfer.trial.sample_nanos().collect::<Vec<_>>()
                );
                *self.resources.filling.lock() = transfer.trial.winner();
            }
            transfer.outcome()
        })
    }
}

impl Transfer<'_> {
    /// Lets the lanes make this many more moves.
    pub fn allow(&self, count: usize) {
        self.allowed.fetch_add(count, Release);
    }

    /// For `work` that lasts while the driver clears memory. That halves the rate of copies, so a kernel uploads
    /// meanwhile, and the trial of fillings waits for a steady rate.
    pub fn while_clearing<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_clearing.store(true, Relaxed);
        let result = work();
        self.is_clearing.store(false, Relaxed);
        result
    }

    pub fn is_done(&self, index: usize) -> bool {
        self.is_done[index].load(Acquire)
    }

    /// Returns when the move's bytes are all at their destination.
    pub fn wait_for(&self, index: usize) -> Outcome {
        self.wait_until(|| self.is_done(index))
    }

    fn wait_until(&self, is_so: impl Fn() -> bool) -> Outcome {
        while self.outcome().map(|()| !is_so())? {
            thread::sleep(POLL);
        }
        Ok(())
    }

    fn outcome(&self) -> Outcome {
        check(self.failure.load(SeqCst))
    }

    /// The first failure, or panic, stops everyone.
    fn attempt(&self, work: impl FnOnce() -> Outcome) {
        if let Err(error) = sys::catch_panic(work).unwrap_or(Err(CudaError::UNKNOWN)) {
            let _ = self.failure.compare_exchange(0, error.code(), SeqCst, SeqCst);
        }
    }

    fn run_lane(&self, lane: usize) {
        gate::exempt_this_thread();
        self.attempt(|| {
            self.ring.driver.within(self.ring.context, || {
                let mut on_link = [None; SLOTS_A_LANE];
                loop {
                    for (slot, on_link) in (lane * SLOTS_A_LANE..).zip(&mut on_link) {
                        on_link.take().map_or(Ok(()), |batch| self.finish(batch, slot))?;
                        *on_link = self.batches.get(self.claimed.fetch_add(1, Relaxed));
                        on_link.map_or(Ok(()), |batch| self.begin(batch, slot))?;
                    }
                    if on_link == [None; SLOTS_A_LANE] {
                        return Ok(());
                    }
                }
            })
        });
        self.copied_at.fetch_max(journal::now(), Relaxed);
    }

    fn begin(&self, batch: &Range<usize>, slot: usize) -> Outcome {
        let index = batch.start;
        let (Ring { driver, resources, workers, .. }, Move { device, host, layout, .. }) =
            (self.ring, &self.moves[index]);
        self.wait_until(|| batch.end <= self.allowed.load(Acquire))?;
        let (pinned, mut stream) = (resources.slot(slot), resources.copy_stream);
        // SAFETY: the slot is this lane's and the link is done with it; the claim makes the host's bytes ours.
        unsafe {
            match (self.direction, layout) {
                (Direction::Out, None) => driver.cuMemcpyDtoHAsync_v2(pinned, *device, BLOCK, stream)?,
                (Direction::Out, Some(layout)) => {
                    // Two streams, so that one block is packed while another crosses the link.
                    stream = [stream, resources.side_stream][index % 2];
                    resources.kernels.pack(driver, stream, *device, layout, pinned)?;
                }
                (Direction::InUnpacked, Some(layout)) => {
                    layout.unpack(bytes(host), bytes(&(pinned..pinned + BLOCK)));
                    driver.cuMemcpyHtoDAsync_v2(*device, pinned, BLOCK, stream)?;
                }
                (Direction::In, _) if self.moves[index].is_pinned => {
                    let mut blocks = self.moves[batch.clone()].iter().map(|it| (it.device, &it.host));
                    if self.is_clearing.load(Relaxed) {
                        resources.kernels.upload_all(driver, stream, blocks, pinned)?;
                    } else {
                        blocks.try_for_each(|(to, from)| {
                            driver.cuMemcpyHtoDAsync_v2(to, from.start, from.len(), stream)
                        })?;
                    }
                }
                _ => {
                    let (is_clearing, filled) = (self.is_clearing.load(Relaxed), pinned..pinned + host.len());
                    let tried = if is_clearing { 0 } else { self.tried.fetch_add(1, Relaxed) };
                    workers.kernels().fill(
                        bytes(&filled),
                        bytes(host),
                        self.trial.way_at(tried, journal::now()),
                    );
                    match is_clearing {
                        true => resources.kernels.upload(driver, stream, *device, filled)?,
                        false => driver.cuMemcpyHtoDAsync_v2(*device, pinned, host.len(), stream)?,
                    }
                }
            }
        }
        driver.cuEventRecord(resources.events[slot], stream)
    }

    fn finish(&self, batch: &Range<usize>, slot: usize) -> Outcome {
        let index = batch.start;
        let (Ring { driver, resources, workers, status, .. }, Move { host, layout, .. }) =
            (self.ring, &self.moves[index]);
        let own = (index < FAULTS_AHEAD).then(|| &self.moves[index]);
        for ahead in own.into_iter().chain(self.moves.get(index + FAULTS_AHEAD)) {
            // Where this is refused, the copy's own stores fault the page in.
            sys::populate_range(ahead.unbacked.clone());
        }
        driver.cuEventSynchronize(resources.events[slot])?;
        if self.direction == Direction::Out {
            // SAFETY: the slot is this lane's and the link is done with it; the claim makes the host's bytes ours.
            let (to, from) =
                unsafe { (bytes(host), bytes(&(resources.slot(slot)..resources.slot(slot) + BLOCK))) };
            if layout.is_some() && !Kernels::has_packed(from) {
                return Err(CudaError::INVALID_IMAGE);
            }
            workers.kernels().copy(to, &from[..host.len()]);
        }
        self.is_done[batch.clone()].iter().for_each(|is_done| is_done.store(true, Release));
        status.add(
            if self.direction == Direction::Out { Field::DirectOutBytes } else { Field::DirectInBytes },
            (batch.len() * BLOCK) as u64,
        );
        Ok(())
    }
}

/// A block that came back wrong goes through a slot, pinned or not.
fn batches(direction: Direction, moves: &[Move]) -> Vec<Range<usize>> {
    let runs = moves.chunk_by(|a, b| direction == Direction::In && a.is_pinned && b.is_pinned);
    let mut end = 0;
    let place = |batch: &[Move]| {
        end += batch.len();
        end - batch.len()..end
    };
    runs.flat_map(|run| run.chunks(MOST_UPLOADS)).map(place).collect()
}

/// # Safety
/// The caller must have that memory to itself.
unsafe fn bytes<'a>(addresses: &Range<usize>) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(addresses.start as *mut u8, addresses.len()) }
}
