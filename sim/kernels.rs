//! CPU versions of the project's GPU kernels, found by name.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::outcome::Outcome;
use super::process::{Use, device_bytes};
use super::{faults, kernel_module};
use crate::abi::cuda::CudaError;
use crate::abi::digest::{BLOCK, Finding, KEY_BYTES};

pub struct Kernel {
    name: &'static CStr,
    /// How many it takes. All are 64 bits wide.
    pub arguments: usize,
    body: fn(&Launch) -> Outcome,
}

static KERNELS: [Kernel; 5] = [
    Kernel { name: c"fill", arguments: 3, body: fill },
    Kernel { name: c"count_wrong", arguments: 4, body: count_wrong },
    Kernel { name: c"increment", arguments: 1, body: |launch| launch.add(launch.arguments[0], 1) },
    Kernel { name: c"spin", arguments: 1, body: spin },
    Kernel { name: c"digest", arguments: 4, body: digest },
];

pub fn named(name: &CStr) -> Outcome<&'static Kernel> {
    KERNELS.iter().find(|kernel| kernel.name == name).ok_or(CudaError::NOT_FOUND)
}

#[derive(Clone, Copy)]
pub struct Launch {
    kernel: &'static Kernel,
    arguments: [u64; 4],
    device: usize,
    submitted: Instant,
}

impl Launch {
    pub fn new(kernel: &'static Kernel, arguments: &[u64], device: usize) -> Self {
        let arguments = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        Self { kernel, arguments, device, submitted: Instant::now() }
    }

    pub fn run(&self) -> Outcome {
        (self.kernel.body)(self)
    }

    pub fn ends_after(&self, moment: Instant) -> bool {
        self.kernel.name == c"spin" && self.end_of_spin() > moment
    }

    fn end_of_spin(&self) -> Instant {
        self.submitted + Duration::from_nanos(self.arguments[0])
    }

    fn add(&self, address: u64, amount: u64) -> Outcome {
        self.words(address, 1, Use::Write)?[0].fetch_add(amount, Relaxed);
        Ok(())
    }

    fn words<'a>(&self, address: u64, count: u64, how: Use) -> Outcome<&'a [AtomicU64]> {
        if !address.is_multiple_of(8) {
            return Err(CudaError::ILLEGAL_ADDRESS);
        }
        // SAFETY: kernels run inside the gate, and share this aligned memory only through atomics.
        unsafe {
            let bytes = device_bytes(address as usize, count as usize * 8, self.device, how)?;
            Ok(std::slice::from_raw_parts(bytes.as_ptr().cast(), count as usize))
        }
    }
}

/// The stream has done the waiting. Other processes do not wait for it here, so a test is only told that they would have.
fn spin(_: &Launch) -> Outcome {
    if !kernel_module::is_preemptible() {
        faults::record("blocked-the-gpu");
    }
    Ok(())
}

fn fill(launch: &Launch) -> Outcome {
    let [address, count, seed, _] = launch.arguments;
    (0..)
        .zip(launch.words(address, count, Use::Write)?)
        .for_each(|(index, word)| word.store(pattern(seed, index), Relaxed));
    Ok(())
}

fn count_wrong(launch: &Launch) -> Outcome {
    let [address, count, seed, total] = launch.arguments;
    let words = (0..).zip(launch.words(address, count, Use::Read)?);
    launch
        .add(total, words.filter(|(index, word)| word.load(Relaxed) != pattern(seed, *index)).count() as u64)
}

fn digest(launch: &Launch) -> Outcome {
    let [blocks, count, key, findings] = launch.arguments;
    // SAFETY: the engine digests only while nothing else runs, and writes the findings apart from what it reads.
    let bytes =
        |address: u64, length| unsafe { device_bytes(address as usize, length, launch.device, Use::Read) };
    for (index, block) in (0..).zip(launch.words(blocks, count, Use::Read)?) {
        let finding = Finding::of(bytes(block.load(Relaxed), BLOCK)?, bytes(key, KEY_BYTES)?);
        let place = bytes(findings + index * size_of::<Finding>() as u64, size_of::<Finding>())?;
        // SAFETY: the place has that size.
        unsafe { place.as_mut_ptr().cast::<Finding>().write_unaligned(finding) };
    }
    Ok(())
}

/// As in `src/cli/bench/kernels.cu`.
fn pattern(seed: u64, index: u64) -> u64 {
    if seed == 0 {
        return 0;
    }
    let mixed = (seed << 32).wrapping_add(index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9)
}
