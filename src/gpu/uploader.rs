//! The helper's context on one GPU: it copies from a ring that a shim fills into a buffer, and gives that buffer away.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::fs::File;
use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::fs::{MemfdFlags, SealFlags};

use super::driver::{self, cu};
use crate::abi::cuda::{Access, CudaError, MemoryProperties, Uuid};
use crate::abi::device::DeviceFacts;
use crate::abi::digest::BLOCK;
use crate::abi::helper::{RING_BYTES, SLOTS, SharedRing};

const COMPUTE_MODE: c_int = 20;
const STACK_SIZE: c_int = 0;
const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;
/// The ring holds about ten times as much of the link.
const POLL: Duration = Duration::from_micros(50);

/// Each GPU that CUDA shows this process, in CUDA's order.
pub fn visible_gpus() -> anyhow::Result<Vec<Uuid>> {
    driver::open_gpus()?;
    let libcuda = driver::libcuda()?;
    Ok((0..).map_while(|device| DeviceFacts::of(libcuda, device).ok()).map(|facts| facts.uuid).collect())
}

/// Its context is current on the thread that made it.
pub struct Uploader {
    device: c_int,
    context: usize,
    stream: usize,
    events: [usize; SLOTS],
    ring: SharedRing,
    pub ring_file: File,
    stays_on_its_thread: PhantomData<*const ()>,
}

/// GPU memory, mapped here.
struct Buffer {
    memory: u64,
    address: u64,
    length: u64,
}

impl Uploader {
    pub fn open(gpu: Uuid) -> anyhow::Result<Self> {
        let device = visible_gpus()?.iter().position(|visible| *visible == gpu);
        let device = device.context("CUDA does not show it to this process")? as c_int;
        let ring_file = File::from(rustix::fs::memfd_create(
            "cuwake-ring",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        ring_file.set_len(RING_BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&ring_file, SealFlags::SHRINK)?;
        let (ring, mut mode, mut context) = (SharedRing::map(&ring_file)?, 0, 0);
        // SAFETY: each call writes only the value that it is lent, and the ring outlives the context that pins it.
        unsafe {
            cu!(cuDeviceGetAttribute(&mut mode => *mut c_int, COMPUTE_MODE => c_int, device => c_int))?;
            ensure!(mode == 0, "its compute mode allows one process, and that must be the target");
            cu!(cuCtxCreate_v2(&mut context => *mut usize, 0 => u32, device => c_int))?;
            let (stream, events, stays_on_its_thread) = Default::default();
            let mut this = Self { device, context, stream, events, ring, ring_file, stays_on_its_thread };
            // It runs no kernel, and their stacks are half of a context.
            cu!(cuCtxSetLimit(STACK_SIZE => c_int, 0 => usize))?;
            cu!(cuMemHostRegister_v2(this.ring.bytes_of(0) => usize, SLOTS * BLOCK => usize, 0 => u32))?;
            cu!(cuStreamCreate(&mut this.stream => *mut usize, NON_BLOCKING => u32))?;
            for event in &mut this.events {
                cu!(cuEventCreate(event => *mut usize, NO_TIMING => u32))?;
            }
            Ok(this)
        }
    }

    pub fn free_bytes(&self) -> anyhow::Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes those two.
        unsafe { cu!(cuMemGetInfo_v2(&mut free => *mut u64, &mut total => *mut u64)) }.map(|()| free)
    }

    /// Makes a buffer, calls `begin`, and copies what is submitted until `is_over`, which is told whether anything has
    /// moved since it was last asked. Returns the only hold on the buffer.
    pub fn fill(
        &self,
        length: u64,
        begin: impl FnOnce() -> anyhow::Result<()>,
        is_over: impl FnMut(bool) -> anyhow::Result<bool>,
    ) -> anyhow::Result<OwnedFd> {
        let buffer = Buffer::new(self.device, length)?;
        self.ring.slots().iter().for_each(|slot| slot.free());
        let filled = begin().and_then(|()| self.copy(&buffer, is_over));
        // SAFETY: the stream is ours.
        filled.and(unsafe { cu!(cuStreamSynchronize(self.stream => usize)) })?;
        buffer.export()
    }

    fn copy(
        &self,
        buffer: &Buffer,
        mut is_over: impl FnMut(bool) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let (slots, mut on_link, mut has_moved) = (self.ring.slots(), VecDeque::new(), true);
        loop {
            // Asked first, so that nothing that was submitted before the end is left out.
            let is_last = is_over(std::mem::take(&mut has_moved))?;
            for (index, slot) in slots.iter().enumerate() {
                let Some(place) = slot.submitted().filter(|_| !on_link.contains(&index)) else { continue };
                let (to, length) = (buffer.address.wrapping_add(place.start), place.end - place.start);
                ensure!(
                    place.end <= buffer.length && length <= BLOCK as u64,
                    "a block lies outside the buffer"
                );
                // SAFETY: the slot holds that much, and stays pinned.
                unsafe {
                    cu!(cuMemcpyHtoDAsync_v2(to => u64, self.ring.bytes_of(index) => usize, length => u64, self.stream => usize))?;
                    cu!(cuEventRecord(self.events[index] => usize, self.stream => usize))?;
                }
                on_link.push_back(index);
            }
            if is_last {
                return Ok(());
            }
            std::thread::sleep(POLL);
            while let Some(&index) = on_link.front() {
                // SAFETY: the event is ours.
                match unsafe { cu!(cuEventQuery(self.events[index] => usize)) } {
                    Err(error) if error.downcast_ref() == Some(&CudaError::NOT_READY) => break,
                    landed => landed?,
                }
                slots[index].free();
                on_link.pop_front();
                has_moved = true;
            }
        }
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and takes its stream, events and pinning with it.
        let _ = (|| unsafe { cu!(cuCtxDestroy_v2(self.context => usize)) })();
    }
}

impl Buffer {
    fn new(device: c_int, length: u64) -> anyhow::Result<Self> {
        let mut properties = MemoryProperties::on(device);
        properties.handle_kinds = MemoryProperties::DESCRIPTOR;
        let mut memory = 0;
        // SAFETY: each call reads or writes only the values that it is lent.
        unsafe {
            cu!(cuMemCreate(&mut memory => *mut u64, length => u64, &properties => *const MemoryProperties, 0 => u64))?;
            let mut buffer = Self { memory, address: 0, length };
            cu!(cuMemAddressReserve(&mut buffer.address => *mut u64, length => u64, BLOCK => usize, 0 => u64, 0 => u64))?;
            cu!(cuMemMap(buffer.address => u64, length => u64, 0 => u64, memory => u64, 0 => u64))?;
            cu!(cuMemSetAccess(buffer.address => u64, length => u64, &Access::full(device) => *const Access, 1 => usize))?;
            Ok(buffer)
        }
    }

    fn export(self) -> anyhow::Result<OwnedFd> {
        let (mut descriptor, kind) = (-1, MemoryProperties::DESCRIPTOR);
        // SAFETY: it writes a descriptor that is new and ours.
        unsafe {
            cu!(cuMemExportToShareableHandle(&mut descriptor => *mut c_int, self.memory => u64, kind => c_int, 0 => u64))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: these take no pointer, and refuse what was never mapped.
        let _ = (|| unsafe {
            let _ = cu!(cuMemUnmap(self.address => u64, self.length => u64));
            let _ = cu!(cuMemAddressFree(self.address => u64, self.length => u64));
            cu!(cuMemRelease(self.memory => u64))
        })();
    }
}
