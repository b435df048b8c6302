//! The engine's kernels in one context: they digest, measure, pack, upload and unpack blocks.

use std::ffi::CStr;
use std::ops::Range;

use parking_lot::Mutex;

use super::driver::{Driver, Handle, Outcome, made};
use crate::abi::cuda::CudaError;
use crate::abi::digest::{BLOCK, Finding, KEY_BYTES};
use crate::abi::packing::{Layout, TILES};

const MODULES: [&str; 2] =
    [concat!(include_str!("digest.ptx"), "\0"), concat!(include_str!("packing.ptx"), "\0")];
/// As in the `.cu` files.
const THREADS: u32 = 512;
const DIGESTED_TOGETHER: usize = 2;
pub const MOST_UPLOADS: usize = 128;
/// Enough reads are in flight to fill the link, and most of the GPU is left to the other kernels.
const UPLOAD_GRID: usize = 32;

/// The pinned block holds the addresses of a batch of blocks, then a finding or a layout for each. The kernels reach it
/// themselves, since a copy would queue behind the ring's.
const BATCH: usize = 32_768;
const BATCH_OF_LAYOUTS: usize = 4096;
const DETAILS_AT: usize = 8 * BATCH;
const _: () = assert!(DETAILS_AT + BATCH * size_of::<Finding>() <= BLOCK);
const _: () = assert!(DETAILS_AT + BATCH_OF_LAYOUTS * size_of::<Layout>() <= BLOCK);

/// A block to unpack, and where its packed bytes are. That may be its own start.
#[derive(Clone, Copy)]
pub struct Packed {
    pub block: u64,
    pub source: u64,
    pub layout: Layout,
}

/// The end of a slot that a block is packed into. No block that is worth packing reaches it.
#[repr(C)]
struct PackJob {
    layout: Layout,
    is_wrong: u32,
}

const JOB_AT: usize = BLOCK - 4096;

#[derive(Default)]
pub struct Kernels {
    modules: Vec<Handle>,
    digest: Handle,
    measure: Handle,
    pack: Handle,
    upload: Handle,
    upload_all: Handle,
    unpack: Handle,
    key: u64,
    stream: Handle,
    pinned: Mutex<usize>,
}

impl Kernels {
    /// For the current context. The driver compiles them for this GPU, so the digest is checked against the CPU's,
    /// and that checks the others whenever they run.
    ///
    /// # Safety
    /// `pinned` must be a block of registered memory, for this alone and for as long as it lives.
    pub unsafe fn load(&mut self, driver: &Driver, stream: Handle, pinned: usize, key: &[u8]) -> Outcome {
        (self.stream, *self.pinned.get_mut()) = (stream, pinned);
        for ptx in MODULES {
            // SAFETY: the PTX ends in NUL.
            self.modules
                .push(made(|module| unsafe { driver.cuModuleLoadData(module, ptx.as_ptr().cast()) })?);
        }
        let find = |module: usize, name: &CStr| {
            // SAFETY: the name is a C string.
            made(|kernel| unsafe { driver.cuModuleGetFunction(kernel, self.modules[module], name.as_ptr()) })
        };
        (self.digest, self.measure) = (find(0, c"digest")?, find(1, c"measure")?);
        (self.pack, self.unpack) = (find(1, c"pack")?, find(1, c"unpack")?);
        (self.upload, self.upload_all) = (find(1, c"upload")?, find(1, c"upload_all")?);
        self.key = made(|address| driver.cuMemAlloc_v2(address, KEY_BYTES))?;

        let offsets = [0, 16, KEY_BYTES - BLOCK];
        self.set_key(driver, key)?;
        let found = self.digest(driver, &offsets.map(|offset| self.key + offset as u64))?;
        let expected = offsets.map(|offset| Finding::of(&key[offset..offset + BLOCK], key));
        if found == expected { Ok(()) } else { Err(CudaError::UNKNOWN) }
    }

    pub fn unload(&mut self, driver: &Driver) {
        self.modules.drain(..).for_each(|module| _ = driver.cuModuleUnload(module));
        let _ = driver.cuMemFree_v2(self.key);
    }

    /// Do this each time that the program has run, since a stray write by the program could have weakened the key.
    pub fn set_key(&self, driver: &Driver, key: &[u8]) -> Outcome {
        let pinned = self.pinned.lock();
        (self.key..).step_by(BLOCK).zip(key.chunks(BLOCK)).try_for_each(|(to, part)| {
            driver.cuStreamSynchronize(self.stream)?;
            // SAFETY: it fits, and the block is written only while the stream is idle.
            unsafe {
                part.as_ptr().copy_to(*pinned as *mut u8, part.len());
                driver.cuMemcpyHtoDAsync_v2(to, *pinned, part.len(), self.stream)
            }
        })
    }

    /// A finding for the block at each address. Here and below, the kernels' context must be current.
    pub fn digest(&self, driver: &Driver, blocks: &[u64]) -> Outcome<Vec<Finding>> {
        let mut findings = vec![Finding::UNWRITTEN; blocks.len()];
        for (batch, findings) in blocks.chunks(BATCH).zip(findings.chunks_mut(BATCH)) {
            let grid = batch.len().div_ceil(DIGESTED_TOGETHER);
            // SAFETY: any bytes are a finding.
            unsafe { self.run(driver, self.digest, grid, (batch, &[self.key]), findings)? };
        }
        Ok(findings)
    }

    /// How each block would be packed.
    pub fn measure(&self, driver: &Driver, blocks: &[u64]) -> Outcome<Vec<Layout>> {
        let mut layouts = vec![Layout::PLAIN; blocks.len()];
        for (batch, layouts) in blocks.chunks(BATCH_OF_LAYOUTS).zip(layouts.chunks_mut(BATCH_OF_LAYOUTS)) {
            // SAFETY: any bytes are a layout.
            unsafe { self.run(driver, self.measure, batch.len() * TILES, (batch, &[]), layouts)? };
        }
        Ok(layouts)
    }

    pub fn unpack(&self, driver: &Driver, blocks: &[Packed]) -> Outcome {
        blocks.chunks(BATCH_OF_LAYOUTS).try_for_each(|batch| {
            let pairs = Vec::from_iter(batch.iter().flat_map(|it| [it.block, it.source]));
            let mut layouts = Vec::from_iter(batch.iter().map(|it| it.layout));
            // SAFETY: any bytes are a layout.
            unsafe { self.run(driver, self.unpack, batch.len(), (&pairs, &[]), &mut layouts) }
        })
    }

    /// Starts to pack a block straight into `slot`, so that it takes no GPU memory.
    ///
    /// # Safety
    /// `slot` must be a block of registered memory that nothing else uses until `stream` has done this.
    pub unsafe fn pack(
        &self,
        driver: &Driver,
        stream: Handle,
        block: u64,
        layout: &Layout,
        slot: usize,
    ) -> Outcome {
        assert!(layout.pays());
        // SAFETY: the caller's promise.
        unsafe { ((slot + JOB_AT) as *mut PackJob).write(PackJob { layout: *layout, is_wrong: 0 }) };
        let out = made(|address| driver.cuMemHostGetDevicePointer_v2(address, slot, 0))?;
        let job = out + JOB_AT as u64;
        launch(driver, self.pack, TILES, stream, &[block, job, out, job + size_of::<Layout>() as u64])
    }

    /// Starts to copy the bytes at `host` to a block, without a copy engine.
    ///
    /// # Safety
    /// `host` must be registered memory that nothing writes to until `stream` has done this.
    pub unsafe fn upload(&self, driver: &Driver, stream: Handle, block: u64, host: Range<usize>) -> Outcome {
        launch(driver, self.upload, UPLOAD_GRID, stream, &upload_arguments(driver, block, &host)?)
    }

    /// As `upload`, for several blocks in one launch.
    ///
    /// # Safety
    /// As for `upload`. `slot` takes their list, so it must be registered memory that nothing else uses meanwhile.
    pub unsafe fn upload_all<'a>(
        &self,
        driver: &Driver,
        stream: Handle,
        blocks: impl ExactSizeIterator<Item = (u64, &'a Range<usize>)>,
        slot: usize,
    ) -> Outcome {
        let count = blocks.len();
        assert!(count <= MOST_UPLOADS);
        for (index, (block, host)) in blocks.enumerate() {
            let arguments = upload_arguments(driver, block, host)?;
            // SAFETY: the caller's promise, and the list is far shorter than a slot.
            unsafe { (slot as *mut [u64; 3]).add(index).write(arguments) };
        }
        let list = made(|address| driver.cuMemHostGetDevicePointer_v2(address, slot, 0))?;
        launch(driver, self.upload_all, UPLOAD_GRID, stream, &[list, count as u64])
    }

    /// For a slot that `pack` has filled. False if unpacking it would not give the block's bytes.
    pub fn has_packed(slot: &[u8]) -> bool {
        slot[JOB_AT + size_of::<Layout>()..][..4] == [0; 4]
    }

    /// Waits for a kernel that takes the addresses, the count of `details`, `more`, and the details.
    ///
    /// # Safety
    /// Any bytes must be a `T`.
    unsafe fn run<T: Copy>(
        &self,
        driver: &Driver,
        kernel: Handle,
        grid: usize,
        (addresses, more): (&[u64], &[u64]),
        details: &mut [T],
    ) -> Outcome {
        assert!(size_of_val(addresses) <= DETAILS_AT && DETAILS_AT + size_of_val(details) <= BLOCK);
        let pinned = self.pinned.lock();
        let on_device = made(|address| driver.cuMemHostGetDevicePointer_v2(address, *pinned, 0))?;
        let arguments = [&[on_device, details.len() as u64], more, &[on_device + DETAILS_AT as u64]].concat();
        driver.cuStreamSynchronize(self.stream)?;
        // SAFETY: they fit, the block is aligned, and the CPU uses it only while the stream is idle.
        unsafe {
            let shared = (*pinned + DETAILS_AT) as *mut T;
            addresses.as_ptr().copy_to(*pinned as *mut u64, addresses.len());
            shared.copy_from(details.as_ptr(), details.len());
            launch(driver, kernel, grid, self.stream, &arguments)?;
            driver.cuStreamSynchronize(self.stream)?;
            shared.copy_to(details.as_mut_ptr(), details.len());
        }
        Ok(())
    }
}

fn upload_arguments(driver: &Driver, block: u64, host: &Range<usize>) -> Outcome<[u64; 3]> {
    assert!(host.len() <= BLOCK && (host.start | host.end).is_multiple_of(16));
    let from = made(|address| driver.cuMemHostGetDevicePointer_v2(address, host.start, 0))?;
    Ok([block, from, host.len() as u64])
}

fn launch(driver: &Driver, kernel: Handle, grid: usize, stream: Handle, arguments: &[u64]) -> Outcome {
    let arguments: Vec<_> = arguments.iter().collect();
    // SAFETY: each caller passes its kernel's arguments, which are all 64 bits wide.
    unsafe {
        driver.cuLaunchKernel(kernel, grid as u32, 1, 1, THREADS, 1, 1, 0, stream, arguments.as_ptr(), 0)
    }
}
