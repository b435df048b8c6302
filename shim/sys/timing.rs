//! Calls the driver's checkpoint API, and notes in the journal where the time went.

use crate::abi::cuda::{CheckpointApi, CudaError, Step};
use crate::abi::journal::{self, Phase};
use crate::abi::page::{Field, Page};

pub fn drive(api: CheckpointApi, status: &Page, step: &Step) -> Result<(), CudaError> {
    use Phase::*;
    let take = || api.take(step, std::process::id() as i32);
    let (copy_nanos, phases) = match step {
        Step::Lock { .. } => return status.timed(Lock, take),
        Step::Unlock => return status.timed(Unlock, take),
        Step::Checkpoint => (Field::OutNanos, [CheckpointSetup, CopyOut, CheckpointTeardown]),
        Step::Restore { .. } => (Field::InNanos, [RestoreSetup, CopyIn, RestoreTeardown]),
    };
    let began = journal::now();
    let result = take();
    let (pool, copy) =
        (status.get(Field::PoolBegan)..status.get(Field::PoolEnded), status.get(Field::CopyBegan));
    let spans = journal::split_call(began..journal::now(), pool, copy..copy + status.get(copy_nanos), phases);
    spans.into_iter().for_each(|span| status.record(span));
    result
}
