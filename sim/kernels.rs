//! CPU versions of the project's GPU kernels, found by name. A launch runs to its end before it returns.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Outcome;
use super::process::device_bytes;
use crate::common::cuda::CudaError;

/// Each takes a function that gives its arguments, all of which are 64 bits wide.
pub type Kernel = fn(&dyn Fn(usize) -> u64) -> Outcome;

pub fn named(name: &CStr) -> Outcome<Kernel> {
    Ok(match name.to_bytes() {
        b"fill" => |argument| {
            let seed = argument(2);
            (0..)
                .zip(words(argument(0), argument(1))?)
                .for_each(|(index, word)| word.store(pattern(seed, index), Relaxed));
            Ok(())
        },
        b"count_wrong" => |argument| {
            let seed = argument(2);
            let words = (0..).zip(words(argument(0), argument(1))?);
            add(
                argument(3),
                words.filter(|(index, word)| word.load(Relaxed) != pattern(seed, *index)).count() as u64,
            )
        },
        b"increment" => |argument| add(argument(0), 1),
        b"spin" => |argument| {
            std::thread::sleep(std::time::Duration::from_nanos(argument(0)));
            Ok(())
        },
        _ => return Err(CudaError::NOT_FOUND),
    })
}

/// As in `src/cli/bench/kernels.cu`.
fn pattern(seed: u64, index: u64) -> u64 {
    if seed == 0 {
        return 0;
    }
    let mixed = (seed << 32).wrapping_add(index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9)
}

fn add(address: u64, amount: u64) -> Outcome {
    words(address, 1)?[0].fetch_add(amount, Relaxed);
    Ok(())
}

fn words<'a>(address: u64, count: u64) -> Outcome<&'a [AtomicU64]> {
    if !address.is_multiple_of(8) {
        return Err(CudaError::ILLEGAL_ADDRESS);
    }
    // SAFETY: kernels run inside the gate, and share this aligned memory only through atomics.
    unsafe {
        Ok(std::slice::from_raw_parts(
            device_bytes(address as usize, count as usize * 8)?.as_ptr().cast(),
            count as usize,
        ))
    }
}
