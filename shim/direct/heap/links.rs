//! Gives each context's allocations to a thread of its own, so that all GPUs copy at once.

use std::collections::BTreeMap;
use std::thread;
use std::time::Instant;

use super::Heap;
use super::allocation::Allocation;
use crate::abi::cuda::CudaError;
use crate::abi::page::Field;
use crate::shim::direct::driver::{Handle, Outcome};
use crate::shim::direct::ring::Ring;
use crate::shim::intercept::gate;
use crate::shim::memory::pool::BlockCache;

impl Heap {
    /// Runs `work` for all contexts at once, each with its leaving allocations and its share of the CPUs.
    pub(super) fn on_each_link(
        &mut self,
        time: Field,
        work: impl Fn(&Ring, &BlockCache, Vec<&mut Allocation>) -> Outcome + Sync,
    ) -> Outcome {
        let started = Instant::now();
        let Self { driver, engine, status, block_cache, contexts, allocations, .. } = self;
        let mut shares = BTreeMap::<Handle, Vec<_>>::new();
        for allocation in allocations.values_mut().filter(|it| it.is_moved() && it.is_leaving) {
            shares.entry(allocation.copier).or_default().push(allocation);
        }
        let (lanes, workers) = (engine.threads_for_each(shares.len()), engine.pool.workers());
        let run = |(context, share)| {
            gate::exempt_this_thread();
            let resources = &contexts.get(&context).ok_or(CudaError::INVALID_CONTEXT)?.resources;
            work(&Ring { driver, context, resources, workers, lanes, status }, block_cache, share)
        };
        let outcome = thread::scope(|scope| {
            let (own, run) = (shares.pop_first(), &run);
            let start = |share| {
                thread::Builder::new().name("cuwake-link".to_owned()).spawn_scoped(scope, move || run(share))
            };
            let others: Vec<_> = shares.into_iter().map(start).collect();
            others.into_iter().fold(own.map_or(Ok(()), run), |outcome, thread| {
                let joined = thread.ok().and_then(|thread| thread.join().ok());
                outcome.and(joined.unwrap_or(Err(CudaError::OPERATING_SYSTEM)))
            })
        });
        status.set(time, started.elapsed().as_nanos() as u64);
        outcome
    }
}
