//! The engine's kernels in one context: they digest, measure, pack and unpack blocks.

use std::ffi::CStr;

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

/// The scratch memory holds the key, then the addresses of a batch of blocks, then a finding or a layout for each.
const BATCH: usize = 32_768;
const BATCH_OF_LAYOUTS: usize = 4096;
const ADDRESSES_AT: u64 = KEY_BYTES as u64;
const DETAILS_AT: u64 = ADDRESSES_AT + 8 * BATCH as u64;
const DETAILS_BYTES: usize = BATCH * size_of::<Finding>();
const _: () = assert!(BATCH_OF_LAYOUTS * size_of::<Layout>() <= DETAILS_BYTES && DETAILS_BYTES <= BLOCK);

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
    unpack: Handle,
    scratch: u64,
    stream: Handle,
    /// The address of a pinned block, through which everything passes to and from the scratch memory.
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
        (self.digest, self.measure, self.pack, self.unpack) =
            (find(0, c"digest")?, find(1, c"measure")?, find(1, c"pack")?, find(1, c"unpack")?);
        self.scratch = made(|address| driver.cuMemAlloc_v2(address, DETAILS_AT as usize + DETAILS_BYTES))?;

        let offsets = [0, 16, KEY_BYTES - BLOCK];
        self.set_key(driver, key)?;
        let found = self.digest(driver, &offsets.map(|offset| self.scratch + offset as u64))?;
        let expected = offsets.map(|offset| Finding::of(&key[offset..offset + BLOCK], key));
        if found == expected { Ok(()) } else { Err(CudaError::UNKNOWN) }
    }

    pub fn unload(&mut self, driver: &Driver) {
        self.modules.drain(..).for_each(|module| _ = driver.cuModuleUnload(module));
        let _ = driver.cuMemFree_v2(self.scratch);
    }

    /// Do this each time that the program has run, since a stray write by the program could have weakened the key.
    pub fn set_key(&self, driver: &Driver, key: &[u8]) -> Outcome {
        (0..).step_by(BLOCK).zip(key.chunks(BLOCK)).try_for_each(|(at, part)| self.upload(driver, at, part))
    }

    /// A finding for the block at each address. Here and below, the kernels' context must be current.
    pub fn digest(&self, driver: &Driver, blocks: &[u64]) -> Outcome<Vec<Finding>> {
        let mut findings = Vec::with_capacity(blocks.len());
        for batch in blocks.chunks(BATCH) {
            let grid = batch.len().div_ceil(DIGESTED_TOGETHER);
            self.run(driver, self.digest, grid, batch, &[self.scratch, self.scratch + DETAILS_AT])?;
            // SAFETY: any bytes are a finding.
            unsafe { self.download(driver, batch.len(), &mut findings)? };
        }
        Ok(findings)
    }

    /// How each block would be packed.
    pub fn measure(&self, driver: &Driver, blocks: &[u64]) -> Outcome<Vec<Layout>> {
        let mut layouts = Vec::with_capacity(blocks.len());
        for batch in blocks.chunks(BATCH_OF_LAYOUTS) {
            self.run(driver, self.measure, batch.len() * TILES, batch, &[self.scratch + DETAILS_AT])?;
            // SAFETY: any bytes are a layout.
            unsafe { self.download(driver, batch.len(), &mut layouts)? };
        }
        Ok(layouts)
    }

    /// Starts to unpack each block in place, ahead of any later digest.
    pub fn unpack(&self, driver: &Driver, blocks: &[(u64, Layout)]) -> Outcome {
        blocks.chunks(BATCH_OF_LAYOUTS).try_for_each(|batch| {
            let (addresses, layouts): (Vec<_>, Vec<_>) = batch.iter().copied().unzip();
            self.upload(driver, DETAILS_AT, &layouts)?;
            self.run(driver, self.unpack, batch.len(), &addresses, &[self.scratch + DETAILS_AT])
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

    /// For a slot that `pack` has filled. False if unpacking it would not give the block's bytes.
    pub fn has_packed(slot: &[u8]) -> bool {
        slot[JOB_AT + size_of::<Layout>()..][..4] == [0; 4]
    }

    /// The kernel takes the blocks' addresses, their count, and `rest`.
    fn run(&self, driver: &Driver, kernel: Handle, grid: usize, blocks: &[u64], rest: &[u64]) -> Outcome {
        self.upload(driver, ADDRESSES_AT, blocks)?;
        let arguments = [&[self.scratch + ADDRESSES_AT, blocks.len() as u64], rest].concat();
        launch(driver, kernel, grid, self.stream, &arguments)
    }

    fn upload<T: Copy>(&self, driver: &Driver, offset: u64, items: &[T]) -> Outcome {
        assert!(size_of_val(items) <= BLOCK);
        let pinned = self.pinned.lock();
        driver.cuStreamSynchronize(self.stream)?;
        // SAFETY: they fit, the block is aligned, and it is written only while the stream is idle.
        unsafe {
            items.as_ptr().copy_to(*pinned as *mut T, items.len());
            driver.cuMemcpyHtoDAsync_v2(self.scratch + offset, *pinned, size_of_val(items), self.stream)
        }
    }

    /// # Safety
    /// Any bytes must be a `T`.
    unsafe fn download<T: Copy>(&self, driver: &Driver, count: usize, items: &mut Vec<T>) -> Outcome {
        assert!(count * size_of::<T>() <= DETAILS_BYTES);
        let pinned = self.pinned.lock();
        // SAFETY: they fit, the block is aligned, and it is read only once the stream is idle.
        unsafe {
            driver.cuMemcpyDtoHAsync_v2(
                *pinned,
                self.scratch + DETAILS_AT,
                count * size_of::<T>(),
                self.stream,
            )?;
            driver.cuStreamSynchronize(self.stream)?;
            items.extend(std::slice::from_raw_parts(*pinned as *const T, count));
        }
        Ok(())
    }
}

fn launch(driver: &Driver, kernel: Handle, grid: usize, stream: Handle, arguments: &[u64]) -> Outcome {
    let arguments: Vec<_> = arguments.iter().collect();
    // SAFETY: each caller passes its kernel's arguments, which are all 64 bits wide.
    unsafe {
        driver.cuLaunchKernel(kernel, grid as u32, 1, 1, THREADS, 1, 1, 0, stream, arguments.as_ptr(), 0)
    }
}
