//! Each thread's stack of contexts, and the device behind a context's handle.

use std::cell::Cell;

use super::config::MOST_GPUS;
use super::outcome::Outcome;
use super::process::Process;
use crate::abi::cuda::CudaError;

thread_local! {
    /// A byte for each context on the thread's stack, the current one lowest.
    pub static STACK: Cell<u64> = const { Cell::new(0) };
}

pub fn device_of(context: usize) -> Outcome<usize> {
    context.checked_sub(1).filter(|device| *device < MOST_GPUS).ok_or(CudaError::INVALID_CONTEXT)
}

pub fn live_device_of(context: usize) -> Outcome<usize> {
    let device = device_of(context)?;
    if Process::get().contexts[device].users > 0 { Ok(device) } else { Err(CudaError::CONTEXT_IS_DESTROYED) }
}

pub fn current() -> usize {
    STACK.get() as u8 as usize
}

pub fn current_device() -> Outcome<usize> {
    live_device_of(current())
}

pub fn push(context: usize) {
    STACK.set(STACK.get() << 8 | context as u64);
}
