//! What the engine needs in each context: the digest kernel, two streams and the pinned ring.
//!
//! These are made with the context's first allocation. A checkpoint would be too late: the GPU may be full by
//! then, and a thread at the gate may hold the loader's lock, which compiling the kernel needs.

use std::ffi::c_int;

use parking_lot::Mutex;

use super::driver::{Driver, Handle, Outcome, made};
use crate::abi::cuda::{CudaError, MemoryProperties};
use crate::abi::digest::{BLOCK, Finding, KEY_BYTES};
use crate::shim::intercept::gpus;
use crate::shim::memory::copy::Filling;
use crate::shim::memory::pool::{Pool, Region};

const PTX: &str = concat!(include_str!("digest.ptx"), "\0");
/// As in `digest.cu`.
const THREADS: u32 = 512;
const TOGETHER: usize = 2;

/// The GPU transfers one slot while the lane's thread copies the other.
pub const SLOTS_A_LANE: usize = 2;
/// Blocks digested in one launch. Their addresses and findings fit beside the key on the GPU.
const BATCH: usize = 32_768;
const ADDRESSES_AT: u64 = KEY_BYTES as u64;
const FINDINGS_AT: u64 = ADDRESSES_AT + 8 * BATCH as u64;
const SCRATCH_BYTES: usize = FINDINGS_AT as usize + BATCH * size_of::<Finding>();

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
    /// One for each page of the ring.
    pub events: Vec<Handle>,
    /// Recorded behind all the context's work, to learn when that has finished.
    pub drained: Handle,
    pub numa_node: Option<usize>,
    /// What was fastest in the last transfer.
    pub filling: Mutex<Filling>,
    ring: Region,
    module: Handle,
    kernel: Handle,
    scratch: u64,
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
            ring: pool
                .map_apart(SLOTS_A_LANE * pool.workers().size(), numa_node)
                .ok_or(CudaError::OUT_OF_MEMORY)?,
            module: 0,
            kernel: 0,
            scratch: 0,
        };
        // Without the relaxed mode, these calls would break a capture that another thread begins meanwhile.
        let mut mode = RELAXED_CAPTURE;
        driver.cuThreadExchangeStreamCaptureMode(&mut mode)?;
        let filled = resources
            .fill(driver)
            .and_then(|()| resources.self_test(driver, key))
            .inspect_err(|_| resources.destroy(driver));
        let _ = driver.cuThreadExchangeStreamCaptureMode(&mut mode);
        filled.map(|()| resources)
    }

    fn fill(&mut self, driver: &Driver) -> Outcome {
        let ring = self.ring.addresses();
        // SAFETY: the ring outlives its registration, and the PTX and the name end in NUL.
        unsafe {
            driver.cuMemHostRegister_v2(ring.start, ring.len(), 0)?;
            self.module = made(|module| driver.cuModuleLoadData(module, PTX.as_ptr().cast()))?;
            self.kernel = made(|kernel| driver.cuModuleGetFunction(kernel, self.module, c"digest".as_ptr()))?;
        }
        self.scratch = made(|address| driver.cuMemAlloc_v2(address, SCRATCH_BYTES))?;
        self.copy_stream = made(|stream| driver.cuStreamCreate(stream, NON_BLOCKING))?;
        self.side_stream = made(|stream| driver.cuStreamCreate(stream, NON_BLOCKING))?;
        self.drained = made(|event| driver.cuEventCreate(event, NO_TIMING))?;
        for _ in 0..self.ring.pages() {
            self.events.push(made(|event| driver.cuEventCreate(event, NO_TIMING))?);
        }
        Ok(())
    }

    /// The driver compiles the kernel for this GPU, so its result is checked once against the CPU's.
    fn self_test(&mut self, driver: &Driver, key: &[u8]) -> Outcome {
        let offsets = [0, 16, KEY_BYTES - BLOCK];
        let found = self.digest(driver, key, &offsets.map(|offset| self.scratch + offset as u64))?;
        let expected = offsets.map(|offset| Finding::of(&key[offset..offset + BLOCK], key));
        if found == expected { Ok(()) } else { Err(CudaError::UNKNOWN) }
    }

    fn destroy(&mut self, driver: &Driver) {
        let exists = |handle: &Handle| *handle != 0;
        for stream in [self.copy_stream, self.side_stream].into_iter().filter(exists) {
            let _ = driver.cuStreamSynchronize(stream);
            let _ = driver.cuStreamDestroy_v2(stream);
        }
        let events = self.events.iter().copied().chain([self.drained]);
        events.filter(exists).for_each(|event| _ = driver.cuEventDestroy_v2(event));
        Some(self.module).filter(exists).map(|module| driver.cuModuleUnload(module));
        let _ = driver.cuMemFree_v2(self.scratch);
        let _ = driver.cuMemHostUnregister(self.ring.addresses().start);
    }

    /// After a failure, either stream may still be using the ring or an allocation.
    pub fn wait_until_idle(&self, driver: &Driver) -> Outcome {
        driver.cuStreamSynchronize(self.copy_stream).and(driver.cuStreamSynchronize(self.side_stream))
    }

    pub fn slot(&self, index: usize) -> usize {
        assert!(index < self.ring.pages());
        self.ring.addresses().start + index * BLOCK
    }

    /// A finding for the block at each address. The context that owns these resources must be current.
    pub fn digest(&mut self, driver: &Driver, key: &[u8], blocks: &[u64]) -> Outcome<Vec<Finding>> {
        // The key is uploaded each time, since a stray write by the program could have weakened it.
        self.upload(driver, self.scratch, key)?;
        let mut findings = Vec::with_capacity(blocks.len());
        for batch in blocks.chunks(BATCH) {
            let addresses: Vec<_> = batch.iter().flat_map(|address| address.to_le_bytes()).collect();
            self.upload(driver, self.scratch + ADDRESSES_AT, &addresses)?;
            let arguments =
                [self.scratch + ADDRESSES_AT, batch.len() as u64, self.scratch, self.scratch + FINDINGS_AT];
            let (grid, stream, host) =
                (batch.len().div_ceil(TOGETHER) as u32, self.side_stream, self.slot(0));
            // SAFETY: these are the kernel's arguments. The findings fit in the slot, which is ours and aligned,
            // and any bytes are a finding.
            unsafe {
                driver.cuLaunchKernel(
                    self.kernel,
                    grid,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments.each_ref().as_ptr(),
                    0,
                )?;
                driver.cuMemcpyDtoHAsync_v2(
                    host,
                    arguments[3],
                    batch.len() * size_of::<Finding>(),
                    stream,
                )?;
                driver.cuStreamSynchronize(stream)?;
                findings.extend(std::slice::from_raw_parts(host as *const Finding, batch.len()));
            }
        }
        Ok(findings)
    }

    fn upload(&mut self, driver: &Driver, to: u64, bytes: &[u8]) -> Outcome {
        self.wait_until_idle(driver)?;
        self.ring.bytes(0..SLOTS_A_LANE)[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: the ring holds that many bytes, and stays as it is until the stream is idle.
        unsafe { driver.cuMemcpyHtoDAsync_v2(to, self.slot(0), bytes.len(), self.side_stream) }
    }
}

const _: () = assert!(BATCH * size_of::<Finding>() <= BLOCK && KEY_BYTES <= SLOTS_A_LANE * BLOCK);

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
