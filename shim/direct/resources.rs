//! What the engine needs in each context: its kernels, its streams and the pinned ring.
//!
//! These are made with the context's first allocation. A checkpoint would be too late: the GPU may be full by
//! then, and a thread at the gate may hold the loader's lock, which compiling the kernels needs.

use std::ffi::c_int;

use parking_lot::Mutex;

use super::driver::{Driver, Handle, Outcome, made};
use super::kernels::Kernels;
use crate::abi::cuda::{CudaError, MemoryProperties};
use crate::abi::digest::BLOCK;
use crate::shim::intercept::gpus;
use crate::shim::memory::copy::Filling;
use crate::shim::memory::pool::{Pool, Region};

/// The GPU transfers one slot while the lane's thread copies the other.
pub const SLOTS_A_LANE: usize = 2;

pub const MAPPED_ON_DEVICE: u32 = 2;
const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;
const RELAXED_CAPTURE: c_int = 2;
const HAS_DESCRIPTORS: c_int = 103;
const HAS_RDMA_WITH_VMM: c_int = 110;
const DECOMPRESSION_ALGORITHMS: c_int = 136;
const USED_FOR_DECOMPRESSION: u16 = 2;

pub struct ContextResources {
    /// What the driver's own allocations can do, asked for explicitly.
    pub properties: MemoryProperties,
    /// Every copy goes through one stream, which is faster than one a thread.
    pub copy_stream: Handle,
    pub side_stream: Handle,
    /// One for each slot of the ring.
    pub events: Vec<Handle>,
    /// Recorded behind all the context's work, to learn when that has finished.
    pub drained: Handle,
    pub numa_node: Option<usize>,
    /// What was fastest in the last transfer.
    pub filling: Mutex<Filling>,
    pub kernels: Kernels,
    /// The ring's slots, then a page for the kernels.
    pinned: Region,
}

impl ContextResources {
    /// For the current context.
    pub fn new(driver: &Driver, pool: &Pool, key: &[u8]) -> Outcome<Self> {
        let properties = properties(driver)?;
        let numa_node = gpus::numa_node(properties.location.device);
        let mut resources = Self {
            properties,
            drained: 0,
            numa_node,
            copy_stream: 0,
            side_stream: 0,
            events: Vec::new(),
            filling: Mutex::new(Filling::Streamed),
            kernels: Kernels::default(),
            pinned: pool
                .map_apart(SLOTS_A_LANE * pool.workers().size() + 1, numa_node)
                .ok_or(CudaError::OUT_OF_MEMORY)?,
        };
        // Without the relaxed mode, these calls would break a capture that another thread begins meanwhile.
        let mut mode = RELAXED_CAPTURE;
        driver.cuThreadExchangeStreamCaptureMode(&mut mode)?;
        let filled = resources.fill(driver, key).inspect_err(|_| resources.destroy(driver));
        let _ = driver.cuThreadExchangeStreamCaptureMode(&mut mode);
        filled.map(|()| resources)
    }

    fn fill(&mut self, driver: &Driver, key: &[u8]) -> Outcome {
        let pinned = self.pinned.addresses();
        // SAFETY: the pages outlive their registration.
        unsafe { driver.cuMemHostRegister_v2(pinned.start, pinned.len(), MAPPED_ON_DEVICE)? };
        self.copy_stream = made(|stream| driver.cuStreamCreate(stream, NON_BLOCKING))?;
        self.side_stream = made(|stream| driver.cuStreamCreate(stream, NON_BLOCKING))?;
        self.drained = made(|event| driver.cuEventCreate(event, NO_TIMING))?;
        for _ in 1..self.pinned.pages() {
            self.events.push(made(|event| driver.cuEventCreate(event, NO_TIMING))?);
        }
        // SAFETY: the last page is no slot.
        unsafe { self.kernels.load(driver, self.side_stream, pinned.end - BLOCK, key) }
    }

    fn destroy(&mut self, driver: &Driver) {
        let exists = |handle: &Handle| *handle != 0;
        for stream in [self.copy_stream, self.side_stream].into_iter().filter(exists) {
            let _ = driver.cuStreamSynchronize(stream);
            let _ = driver.cuStreamDestroy_v2(stream);
        }
        let events = self.events.iter().copied().chain([self.drained]);
        events.filter(exists).for_each(|event| _ = driver.cuEventDestroy_v2(event));
        self.kernels.unload(driver);
        let _ = driver.cuMemHostUnregister(self.pinned.addresses().start);
    }

    /// After a failure, either stream may still be using the ring or an allocation.
    pub fn wait_until_idle(&self, driver: &Driver) -> Outcome {
        driver.cuStreamSynchronize(self.copy_stream).and(driver.cuStreamSynchronize(self.side_stream))
    }

    pub fn slot(&self, index: usize) -> usize {
        assert!(index < self.events.len());
        self.pinned.addresses().start + index * BLOCK
    }
}

fn properties(driver: &Driver) -> Outcome<MemoryProperties> {
    let device = made(|device| driver.cuCtxGetDevice(device))?;
    let has = |attribute| {
        made(|value| driver.cuDeviceGetAttribute(value, attribute, device)).is_ok_and(|value| value != 0)
    };
    let mut properties = MemoryProperties::on(device);
    properties.handle_kinds = if has(HAS_DESCRIPTORS) { MemoryProperties::DESCRIPTOR } else { 0 };
    properties.is_rdma_capable = has(HAS_RDMA_WITH_VMM).into();
    properties.usage = if has(DECOMPRESSION_ALGORITHMS) { USED_FOR_DECOMPRESSION } else { 0 };
    let granule = made(|granule| driver.cuMemGetAllocationGranularity(granule, &properties, 0))?;
    if BLOCK.is_multiple_of(granule) { Ok(properties) } else { Err(CudaError::NOT_SUPPORTED) }
}
