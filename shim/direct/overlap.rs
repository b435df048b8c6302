//! Sends blocks to the GPU through the helper while the driver rebuilds this process's context.
//!
//! They land in a buffer of the helper's, and the reload unpacks them from there into memory of the process's own. So
//! nothing stays imported, and whatever goes wrong here costs only time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{slice, thread};

use super::resources::{ContextResources, SLOTS_A_LANE};
use super::ring::{Move, POLL};
use crate::abi::cuda::Uuid;
use crate::abi::digest::BLOCK;
use crate::abi::helper::{SLOTS, SharedRing};
use crate::os::{cpus, helper_socket, sockets};
use crate::shim::memory::copy::CopyWorkers;
use crate::shim::sys::fork::CloseInChild;

/// A helper that is busy with another restore, or stopped, is given up after this.
pub const PATIENCE: Duration = Duration::from_millis(250);
const ALIGNMENT: u64 = 4096;

/// The first blocks of one context's reload, each with its place in the buffer.
#[derive(Default)]
pub struct Plan {
    moves: Vec<(Move, Range<u64>)>,
}

/// The helper's buffer, once it is ours.
pub struct Handover {
    /// A child that the program forks meanwhile would keep the buffer.
    _close_in_child: CloseInChild,
    pub memory: OwnedFd,
    pub length: u64,
    /// The offset of each block that is in it, by the block's address.
    pub offsets: BTreeMap<u64, u64>,
    /// It has every block at its place in the block cache, which is empty.
    pub is_whole_cache: bool,
}

impl Handover {
    pub fn new(memory: OwnedFd, length: u64) -> Self {
        let _close_in_child = CloseInChild::new(memory.as_raw_fd());
        Self { _close_in_child, memory, length, offsets: BTreeMap::new(), is_whole_cache: false }
    }
}

pub struct Overlap<'a> {
    pub plan: Plan,
    pub gpu: Uuid,
    pub resources: &'a ContextResources,
    pub workers: &'a CopyWorkers,
    pub lanes: usize,
}

impl Plan {
    fn length(&self) -> u64 {
        self.moves.last().map_or(0, |(_, place)| place.end.next_multiple_of(BLOCK as u64))
    }

    /// Returns false if the buffer would grow past `limit`.
    pub fn add(&mut self, block: Move, limit: u64) -> bool {
        let start = self.moves.last().map_or(0, |(_, place)| place.end.next_multiple_of(ALIGNMENT));
        let place = start..start + block.host.len() as u64;
        let fits = place.end.next_multiple_of(BLOCK as u64) <= limit;
        self.moves.extend(fits.then_some((block, place)));
        fits
    }

    pub fn is_empty(&self) -> bool {
        self.moves.is_empty()
    }
}

impl Overlap<'_> {
    /// Sends blocks until `must_stop`, and returns those that have arrived.
    ///
    /// # Safety
    /// Nothing may change the plan's host memory until this returns.
    pub unsafe fn run(&self, runtime_dir: &Path, must_stop: &AtomicBool) -> io::Result<Handover> {
        let length = self.plan.length();
        let stream = helper_socket::ask(runtime_dir, self.gpu, length, PATIENCE)?;
        let receive =
            || sockets::receive(&stream, &mut [0])?.ok_or(io::Error::from(io::ErrorKind::InvalidData));
        let (ring, claimed) = (&SharedRing::map(&File::from(receive()?))?, &AtomicUsize::new(0));
        let lanes = self.lanes.min(SLOTS / SLOTS_A_LANE);
        let near_cpus = &self.resources.numa_node.and_then(|node| cpus::on_node(node, lanes));
        thread::scope(|scope| {
            for lane in 0..lanes {
                let _ =
                    thread::Builder::new().name("cuwake-lane".to_owned()).spawn_scoped(scope, move || {
                        near_cpus.iter().for_each(cpus::run_this_thread_on);
                        self.run_lane(lane, ring, claimed, must_stop)
                    });
            }
        });
        // The buffer stays the helper's until then, so that it is freed if the driver waits long for memory.
        while !must_stop.load(SeqCst) {
            thread::sleep(POLL);
        }
        sockets::send(&stream, &[0], None)?;
        let sent = self.plan.moves.iter().take(claimed.load(SeqCst));
        let offsets = sent.map(|(block, place)| (block.device, place.start)).collect();
        Ok(Handover { offsets, ..Handover::new(receive()?, length) })
    }

    /// It claims a block only once it has a free slot, so every block that is claimed is sent.
    fn run_lane(
        &self,
        lane: usize,
        ring: &SharedRing,
        claimed: &AtomicUsize,
        must_stop: &AtomicBool,
    ) -> Option<()> {
        let filling = *self.resources.filling.lock();
        (lane * SLOTS_A_LANE..).take(SLOTS_A_LANE).cycle().try_for_each(|slot| {
            let deadline = Instant::now() + PATIENCE;
            while ring.slots()[slot].submitted().is_some() && !must_stop.load(SeqCst) {
                (Instant::now() < deadline).then(|| thread::sleep(POLL))?;
            }
            let index = (!must_stop.load(SeqCst)).then(|| claimed.fetch_add(1, SeqCst))?;
            let (Move { host, .. }, place) = self.plan.moves.get(index)?;
            // SAFETY: the slot is this lane's until it is submitted, a block fits in it, and `run`'s caller keeps the
            // host's bytes as they are.
            let (to, from) = unsafe {
                (
                    slice::from_raw_parts_mut(ring.bytes_of(slot) as *mut u8, host.len()),
                    slice::from_raw_parts(host.start as *const u8, host.len()),
                )
            };
            self.workers.kernels().fill(to, from, filling);
            ring.slots()[slot].submit(place);
            Some(())
        })
    }
}
