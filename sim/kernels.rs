//! CPU versions of the project's GPU kernels, found by name.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::outcome::Outcome;
use super::process::{Use, device_bytes};
use super::{channels, faults};
use crate::abi::cuda::CudaError;
use crate::abi::digest::{BLOCK, Finding, KEY_BYTES};
use crate::abi::packing::Layout;
use crate::abi::pushbuffer::NOP;

pub struct Kernel {
    name: &'static CStr,
    /// How many it takes. All are 64 bits wide.
    pub arguments: usize,
    body: fn(&Launch) -> Outcome,
}

static KERNELS: [Kernel; 10] = [
    Kernel { name: c"fill", arguments: 3, body: fill },
    Kernel { name: c"count_wrong", arguments: 4, body: count_wrong },
    Kernel { name: c"increment", arguments: 1, body: |launch| launch.add(launch.arguments[0], 1) },
    Kernel { name: c"spin", arguments: 1, body: spin },
    Kernel { name: c"digest", arguments: 4, body: digest },
    Kernel { name: c"measure", arguments: 3, body: measure },
    Kernel { name: c"pack", arguments: 4, body: pack },
    Kernel { name: c"upload", arguments: 3, body: |launch| upload(launch, &launch.arguments) },
    Kernel { name: c"upload_all", arguments: 2, body: upload_all },
    Kernel { name: c"unpack", arguments: 3, body: unpack },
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

    /// For the direct engine's kernels, which run while nothing else uses that memory.
    fn bytes<'a>(&self, address: u64, length: usize, how: Use) -> Outcome<&'a mut [u8]> {
        // SAFETY: as above. What they write lies apart from what they read.
        unsafe { device_bytes(address as usize, length, self.device, how) }
    }

    /// Any bytes must be a `T`.
    fn item<'a, T>(&self, address: u64) -> Outcome<&'a mut T> {
        let item = self.bytes(address, size_of::<T>(), Use::Write)?.as_mut_ptr().cast::<T>();
        // SAFETY: it has that size, and is aligned.
        item.is_aligned().then(|| unsafe { &mut *item }).ok_or(CudaError::ILLEGAL_ADDRESS)
    }

    /// For a kernel whose first arguments are a list of blocks, and whose last has an item for each.
    fn each_block<T>(&self, work: impl Fn(&[u8], &mut T)) -> Outcome {
        let items = self.arguments[self.kernel.arguments - 1];
        for (index, block) in (0..).zip(self.words(self.arguments[0], self.arguments[1], Use::Read)?) {
            work(
                self.bytes(block.load(Relaxed), BLOCK, Use::Read)?,
                self.item(items + index * size_of::<T>() as u64)?,
            );
        }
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
fn spin(launch: &Launch) -> Outcome {
    if !channels::with(launch.device, |channel| channel.push(&[&[NOP]]).map(|()| channel.is_preemptible()))? {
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
    let key = launch.bytes(launch.arguments[2], KEY_BYTES, Use::Read)?;
    launch.each_block(|block, finding| *finding = Finding::of(block, key))
}

fn measure(launch: &Launch) -> Outcome {
    launch.each_block(|block, layout| *layout = Layout::measure(block))
}

fn pack(launch: &Launch) -> Outcome {
    let [block, layout, out, is_wrong] = launch.arguments;
    let layout: &mut Layout = launch.item(layout)?;
    let block = launch.bytes(block, BLOCK, Use::Read)?;
    if !layout.pack(block, launch.bytes(out, layout.length(), Use::Write)?) || faults::call("pack").is_err() {
        *launch.item(is_wrong)? = 1u32;
    }
    Ok(())
}

fn upload_all(launch: &Launch) -> Outcome {
    let [list, count, ..] = launch.arguments;
    (0..count).try_for_each(|index| upload(launch, launch.item::<[u64; 3]>(list + 24 * index)?))
}

fn upload(launch: &Launch, arguments: &[u64]) -> Outcome {
    let (to, from, length) = (arguments[0], arguments[1], arguments[2]);
    if !(to | from).is_multiple_of(16) {
        return Err(CudaError::ILLEGAL_ADDRESS);
    }
    let length = length as usize / 16 * 16;
    let to = launch.bytes(to, length, Use::Write)?;
    to.copy_from_slice(launch.bytes(from, length, Use::Read)?);
    to.iter_mut().take(1).for_each(|byte| *byte ^= u8::from(faults::call("upload-kernel").is_err()));
    Ok(())
}

fn unpack(launch: &Launch) -> Outcome {
    let [pairs, count, layouts, _] = launch.arguments;
    for (index, pair) in (0..).zip(launch.words(pairs, 2 * count, Use::Read)?.chunks(2)) {
        let layout: &mut Layout = launch.item(layouts + index * size_of::<Layout>() as u64)?;
        let packed = launch.bytes(pair[1].load(Relaxed), layout.length(), Use::Read)?.to_vec();
        let block = launch.bytes(pair[0].load(Relaxed), BLOCK, Use::Write)?;
        layout.unpack(&packed, block);
        block[0] ^= u8::from(faults::call("unpack").is_err());
    }
    Ok(())
}

/// As in `src/cli/bench/kernels.cu`.
fn pattern(seed: u64, index: u64) -> u64 {
    let noise = |index: u64| {
        let mixed = (seed << 32).wrapping_add(index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9)
    };
    let weight = |dice: u64| {
        let sum: i32 = (0..4).map(|die| i32::from((dice >> (16 * die)) as u16)).sum();
        u64::from(((sum - 0x1fffe) as f32 / 2_097_152.0).to_bits() >> 16)
    };
    match seed {
        0 => 0,
        _ if seed >> 63 == 0 => noise(index),
        _ => (0..4).map(|part| weight(noise(4 * index + part)) << (16 * part)).sum(),
    }
}
