//! The driver API calls that the benchmark's workload makes.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use crate::gpu::driver::{self, cu};

const KERNELS: &str = concat!(include_str!("kernels.ptx"), "\0");

type Handle = *mut c_void;

/// Opens the GPU without making a context, and returns its name.
pub fn open_gpu() -> anyhow::Result<String> {
    driver::open_gpus()?;
    let mut name = [0u8; 96];
    // SAFETY: the buffer is longer than we say.
    unsafe { cu!(cuDeviceGetName(name.as_mut_ptr().cast() => *mut c_char, 95 => i32, 0 => i32)) }?;
    Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
}

/// Device memory, which lives as long as the process.
#[derive(Clone, Copy)]
pub struct Block {
    address: u64,
    pub bytes: u64,
}

impl Block {
    /// The first `bytes` or fewer, and the rest.
    pub fn split_at(self, bytes: u64) -> (Self, Self) {
        let bytes = bytes.min(self.bytes);
        (Self { bytes, ..self }, Self { address: self.address + bytes, bytes: self.bytes - bytes })
    }
}

/// Pinned host memory, which lives as long as the process.
pub struct Pinned {
    address: *mut u8,
    pub bytes: u64,
}

/// A context on the first GPU, current on this thread.
pub struct Gpu {
    fill: Handle,
    count_wrong: Handle,
}

impl Gpu {
    pub fn start() -> anyhow::Result<Self> {
        open_gpu()?;
        let [mut context, mut module, mut fill, mut count_wrong]: [Handle; 4] = [null_mut(); 4];
        // SAFETY: each call writes one handle, and the PTX and the names end in NUL.
        unsafe {
            cu!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, 0 => i32))?;
            cu!(cuCtxSetCurrent(context => Handle))?;
            cu!(cuModuleLoadData(&mut module => *mut Handle, KERNELS.as_ptr() => *const u8))?;
            for (function, name) in [(&mut fill, c"fill"), (&mut count_wrong, c"count_wrong")] {
                cu!(cuModuleGetFunction(function => *mut Handle, module => Handle, name.as_ptr() => *const c_char))?;
            }
        }
        Ok(Self { fill, count_wrong })
    }

    pub fn allocate(&self, bytes: u64) -> anyhow::Result<Block> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        unsafe { cu!(cuMemAlloc_v2(&mut address => *mut u64, bytes => u64)) }?;
        Ok(Block { address, bytes })
    }

    pub fn pin(&self, bytes: u64) -> anyhow::Result<Pinned> {
        let mut address = null_mut();
        // SAFETY: the call writes one address.
        unsafe { cu!(cuMemAllocHost_v2(&mut address => *mut *mut u8, bytes => u64)) }?;
        Ok(Pinned { address, bytes })
    }

    /// Copies as much as both hold, and returns that amount when it has landed.
    pub fn copy(&self, block: Block, host: &mut Pinned, to_host: bool) -> anyhow::Result<u64> {
        let bytes = block.bytes.min(host.bytes);
        // SAFETY: both sides hold `bytes`.
        unsafe {
            match to_host {
                true => cu!(cuMemcpyDtoH_v2(host.address => *mut u8, block.address => u64, bytes => u64))?,
                false => cu!(cuMemcpyHtoD_v2(block.address => u64, host.address => *const u8, bytes => u64))?,
            }
            cu!(cuCtxSynchronize())?;
        }
        Ok(bytes)
    }

    pub fn fill(&self, block: Block, seed: u64) -> anyhow::Result<()> {
        self.launch(self.fill, &[block.address, block.bytes / 8, seed])
    }

    /// How many words of `block` differ from what `fill` writes. `scratch` takes the count.
    pub fn count_wrong(&self, block: Block, seed: u64, scratch: Block) -> anyhow::Result<u64> {
        self.fill(scratch, 0)?;
        self.launch(self.count_wrong, &[block.address, block.bytes / 8, seed, scratch.address])?;
        let mut wrong = u64::MAX;
        // SAFETY: the call writes one word.
        unsafe { cu!(cuMemcpyDtoH_v2(&mut wrong => *mut u64, scratch.address => u64, 8 => u64)) }?;
        Ok(wrong)
    }

    fn launch(&self, kernel: Handle, arguments: &[u64]) -> anyhow::Result<()> {
        let arguments: Vec<*const u64> = arguments.iter().map(std::ptr::from_ref).collect();
        // SAFETY: our two callers pass the arguments that their kernels are declared with.
        unsafe {
            cu!(cuLaunchKernel(
                kernel => Handle, 2048 => u32, 1 => u32, 1 => u32, 256 => u32, 1 => u32, 1 => u32, 0 => u32,
                null_mut() => Handle, arguments.as_ptr() => *const *const u64, null() => *const c_void
            ))?;
            cu!(cuCtxSynchronize())
        }
    }
}
