//! The driver's own gate, which holds a process's calls while it is locked.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::outcome::Outcome;
use crate::abi::cuda::CudaError;

/// The pid that called `cuInit`. A forked child finds another's here.
pub static INITIALISED_IN: AtomicU32 = AtomicU32::new(0);
static GATE_SHUT: AtomicBool = AtomicBool::new(false);
static CALLS_IN_FLIGHT: AtomicU32 = AtomicU32::new(0);

const POLL: Duration = Duration::from_micros(200);

/// Runs one CUDA call. The gate polls, so that a frozen thread never holds anything that unlocking needs.
pub fn gated(call: impl FnOnce() -> Outcome) -> Outcome {
    if INITIALISED_IN.load(SeqCst) != std::process::id() {
        return Err(CudaError::NOT_INITIALIZED);
    }
    loop {
        CALLS_IN_FLIGHT.fetch_add(1, SeqCst);
        if !GATE_SHUT.load(SeqCst) {
            break;
        }
        CALLS_IN_FLIGHT.fetch_sub(1, SeqCst);
        while GATE_SHUT.load(SeqCst) {
            std::thread::sleep(5 * POLL);
        }
    }
    let outcome = call();
    CALLS_IN_FLIGHT.fetch_sub(1, SeqCst);
    outcome
}

/// Waits for the calls in flight and then, through `drain`, for the GPU. A timeout of 0 waits for ever.
pub fn shut(timeout_ms: u32, drain: fn(Option<Instant>) -> Outcome) -> Outcome {
    let deadline = (timeout_ms != 0).then(|| Instant::now() + Duration::from_millis(timeout_ms.into()));
    GATE_SHUT.store(true, SeqCst);
    while CALLS_IN_FLIGHT.load(SeqCst) > 0 {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            open();
            return Err(CudaError::NOT_READY);
        }
        std::thread::sleep(POLL);
    }
    drain(deadline).inspect_err(|_| open())
}

pub fn open() {
    GATE_SHUT.store(false, SeqCst);
}
