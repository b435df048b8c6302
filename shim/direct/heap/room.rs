//! Where a reload's GPU memory comes from, and the wait for it while another target makes way.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::abi::cuda::CudaError;
use crate::abi::page::{Note, Page};
use crate::shim::direct::driver::{Driver, Outcome, made};

/// The longest that a target which makes way may take to free its next allocation.
const FREEING: Duration = Duration::from_secs(10);
/// The same once it has finished, or failed.
const AFTER_FREEING: Duration = Duration::from_millis(100);
/// A longer wait shows on the status page, so that serve does not take this process for frozen.
const UNREMARKABLE: Duration = Duration::from_millis(500);
/// A reload that takes memory as it is freed leaves this part of the GPU to other programs.
const RESERVE_DIVISOR: usize = 40;

static MORE_IS_COMING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Free,
    /// Another target gives it up meanwhile.
    BeingFreed,
    /// The same, and faster than the driver can clear it.
    BeingCleared,
}

impl Room {
    /// Any thread may say so during the reload.
    pub fn set_more_is_coming(is_coming: bool) {
        MORE_IS_COMING.store(is_coming, Relaxed);
    }

    /// What must stay free, if the reload has to wait for its memory.
    pub(super) fn reserve(self, driver: &Driver) -> Outcome<Option<usize>> {
        if self == Self::Free {
            return Ok(None);
        }
        let (mut free, mut total) = (0, 0);
        driver.cuMemGetInfo_v2(&mut free, &mut total)?;
        Ok(Some(free.min(total / RESERVE_DIVISOR)))
    }
}

pub(super) fn wait_until_free(driver: &Driver, status: &Page, bytes: usize) -> Outcome {
    let began = Instant::now();
    let (mut most, mut grew_at) = (0, began);
    let outcome = loop {
        let patience = if MORE_IS_COMING.load(Relaxed) { FREEING } else { AFTER_FREEING };
        match made(|free| driver.cuMemGetInfo_v2(free, &mut 0)) {
            Err(error) => break Err(error),
            Ok(free) if free >= bytes => break Ok(()),
            Ok(free) if free > most => (most, grew_at) = (free, Instant::now()),
            Ok(_) if grew_at.elapsed() >= patience => break Err(CudaError::OUT_OF_MEMORY),
            Ok(_) => std::thread::sleep(Duration::from_millis(1)),
        }
        if began.elapsed() > UNREMARKABLE {
            status.note(Note::WaitsForMemory);
        }
    };
    status.withdraw(Note::WaitsForMemory);
    outcome
}
