//! Moves a process's device memory to a staging buffer and back, in the real driver's pattern of copies.
//!
//! ```text
//! | 4 MiB + 128 KiB of zeros | the allocations | the contexts' zeros | the driver's own state |
//! ```
//!
//! Copies are 2 MiB or less, and straddle pages after the first short one. The driver's state goes in one
//! larger copy, ahead of its turn.

use std::hash::{BuildHasher, RandomState};

use super::config::CONFIG;
use super::faults::{self, Fault};
use super::kernel_module::map_anonymous;
use super::outcome::Outcome;
use super::process::Process;
use crate::abi::cuda::CudaError;

const CHUNK: usize = 2 << 20;
const HEAD: usize = (4 << 20) + (128 << 10);
const STATE: usize = 6_202_384;

pub struct Transfer {
    bounce: [Vec<u8>; 2],
    /// What the driver must get back, and what it got.
    state: Vec<u8>,
    returned_state: Vec<u8>,
    cycle: u64,
    staging: usize,
    length: usize,
}

/// Where a chunk lies in the staging buffer, and the device memory that it stands for. `None` is zeros.
struct Chunk {
    offset: usize,
    length: usize,
    device: Option<usize>,
}

fn image_length(process: &Process) -> usize {
    process.usage().iter().sum::<u64>() as usize
}

fn chunks(process: &Process) -> impl Iterator<Item = Chunk> {
    let allocations = || process.on_gpu().map(|object| (object.length, Some(object.address)));
    let zeros = image_length(process) - HEAD - STATE - allocations().map(|(length, _)| length).sum::<usize>();
    let parts = [(HEAD, None)].into_iter().chain(allocations()).chain([(zeros, None)]);
    let cut = |(length, device): (usize, Option<usize>)| {
        (0..length).step_by(CHUNK).map(move |at| (CHUNK.min(length - at), device.map(|device| device + at)))
    };
    parts.flat_map(cut).scan(0, |offset, (length, device)| {
        Some(Chunk { offset: std::mem::replace(offset, *offset + length), length, device })
    })
}

/// # Safety
/// As for `memcpy`.
unsafe fn staged_copy(index: usize, to: *mut u8, from: *const u8, length: usize) {
    if CONFIG.inline_copies && index % 3 == 1 {
        // SAFETY: the caller's promise. Volatile, or the compiler would turn this back into memcpy.
        (0..length).for_each(|at| unsafe { to.add(at).write_volatile(*from.add(at)) });
    } else {
        // SAFETY: the caller's promise.
        unsafe { libc::memcpy(to.cast(), from.cast(), length) };
    }
}

/// Asks for three buffers with the lowest hint, as the real driver does in each step.
fn gets_low_buffers() -> bool {
    let buffers =
        [0x1000, 0x9000, 0x1000].map(|length| (map_anonymous(0x1000, length, libc::PROT_NONE, 0), length));
    let is_low = |(start, length): (Outcome<usize>, usize)| {
        // SAFETY: it was mapped just above.
        start.is_ok_and(|start| unsafe { libc::munmap(start as _, length) } == 0 && start < 1 << 32)
    };
    buffers.map(is_low) == [true; 3]
}

impl Transfer {
    pub fn new() -> Self {
        let (bounce, cycle) = ([vec![0; CHUNK], vec![0; CHUNK]], RandomState::new().hash_one(0));
        Self { bounce, state: vec![0; STATE], returned_state: vec![0; STATE], cycle, staging: 0, length: 0 }
    }

    pub fn save(&mut self, process: &Process) -> Result<(), Fault> {
        self.length = image_length(process);
        if self.length == 0 {
            return Ok(());
        }
        if CONFIG.low_buffers && !gets_low_buffers() {
            return Err(Fault::Error(CudaError::OPERATING_SYSTEM));
        }
        self.staging = self.map_staging().map_err(Fault::Error)?;
        let staging = self.staging as *mut u8;
        self.cycle = self.cycle.wrapping_add(1);
        for (index, word) in (0..).zip(self.state.as_chunks_mut().0) {
            *word = (self.cycle ^ index).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_ne_bytes();
        }
        for (index, chunk) in chunks(process).enumerate() {
            if index == 3 {
                faults::reach("checkpoint-copy").inspect_err(|_| self.unmap_staging())?;
                // SAFETY: the state is the end of the staging buffer.
                unsafe { staged_copy(0, staging.add(self.length - STATE), self.state.as_ptr(), STATE) };
            }
            let bounce = &mut self.bounce[index % 2][..chunk.length];
            // SAFETY: a chunk lies within its allocation and the staging buffer, and the gate is shut.
            unsafe {
                match chunk.device {
                    Some(device) => bounce.as_mut_ptr().copy_from(device as _, chunk.length),
                    None => bounce.fill(0),
                }
                staged_copy(index, staging.add(chunk.offset), bounce.as_ptr(), chunk.length);
            }
        }
        for object in process.on_gpu() {
            // SAFETY: the bytes are saved, and the gate is shut.
            unsafe { libc::madvise(object.address as _, object.length, libc::MADV_DONTNEED) };
        }
        Ok(())
    }

    /// Returns false if the driver's own bytes did not come back as they were.
    pub fn load(&mut self, process: &Process) -> Result<bool, Fault> {
        if self.length == 0 {
            return Ok(true);
        }
        let staging = self.staging as *const u8;
        let mut intact = true;
        for (index, chunk) in chunks(process).enumerate() {
            if index == 3 {
                faults::reach("restore-copy")?;
                // SAFETY: as in `save`.
                unsafe {
                    staged_copy(0, self.returned_state.as_mut_ptr(), staging.add(self.length - STATE), STATE)
                };
                intact &= self.returned_state == self.state;
            }
            let bounce = &mut self.bounce[index % 2][..chunk.length];
            // A copy that is skipped must not pass for a copy of zeros.
            bounce.iter_mut().step_by(4096).for_each(|byte| *byte = 0xDD);
            // SAFETY: as in `save`.
            unsafe {
                staged_copy(index, bounce.as_mut_ptr(), staging.add(chunk.offset), chunk.length);
                match chunk.device {
                    Some(device) => bounce.as_ptr().copy_to(device as _, chunk.length),
                    None => intact &= bounce.iter().fold(0, |all, byte| all | byte) == 0,
                }
            }
        }
        self.unmap_staging();
        Ok(intact)
    }

    fn map_staging(&self) -> Outcome<usize> {
        let (address, fixed) = match CONFIG.fixed_mmap {
            true => (map_anonymous(0, self.length, libc::PROT_NONE, libc::MAP_NORESERVE)?, libc::MAP_FIXED),
            false => (0, 0),
        };
        map_anonymous(address, self.length, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_POPULATE | fixed)
    }

    fn unmap_staging(&self) {
        // SAFETY: this is the mapping from `map_staging`.
        unsafe { libc::munmap(self.staging as _, self.length) };
    }
}
