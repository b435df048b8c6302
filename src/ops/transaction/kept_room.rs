//! Finds room for members that have kept their contexts by asking their shims, which is 30 ms sooner than starting NVML.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{GpuLocks, Transaction};
use crate::abi::cuda::{State, Uuid};
use crate::abi::page::Field;
use crate::abi::protocol::{Reply, Request};
use crate::gpu;
use crate::target::record::Share;
use crate::target::{Member, PROMPTLY, registry};

impl Transaction<'_> {
    /// The locks on the GPUs, if the target is sure to fit. Anything else is left to the full check.
    pub(super) fn room_beside_contexts(&mut self) -> Option<GpuLocks> {
        let mut arriving = self.off_gpu();
        self.checks.can_reopen_devices(&arriving).ok()?;
        arriving.retain(|member| member.may_have_context());
        let device_file =
            |share: &Share| Some((share.uuid.parse().ok()?, Some(gpu::device_file(share.minor?))));
        let mut gpus = BTreeMap::<Uuid, _>::new();
        for member in &arriving {
            let record = self.checks.record_of(member).filter(|_| member.keeps_context())?;
            gpus.extend(record.gpus.iter().map(device_file).collect::<Option<Vec<_>>>()?);
            member.page()?.gpus().iter().all(|gpu| gpus.contains_key(gpu)).then_some(())?;
        }
        // The lock may be that of a restore that waits for memory, so this does not wait for it.
        let locks = self.gpu_locks.with(&Vec::from_iter(gpus), self.settings, Instant::now()).ok()?;
        let mut others = registry::members(self.settings).ok()?;
        // These may take their memory back at any moment.
        others.retain(|other| other.page().is_some_and(|page| page.state() != State::Checkpointed));
        let claimants: Vec<_> = others.iter().chain(arriving.iter().copied()).collect();
        let gpus_of = |member: &Member| member.page().map(|page| page.gpus()).unwrap_or_default();
        for handle in self.handles.iter_mut().filter(|handle| handle.member.keeps_context()) {
            let own = gpus_of(handle.member);
            let beside = claimants.iter().filter(|other| gpus_of(other).iter().any(|gpu| own.contains(gpu)));
            let bytes = beside.map(|other| other.field(Field::DirectOffloaded)).fold(0, u64::saturating_add);
            let may_ask = handle.can_share() && handle.is(State::Checkpointed);
            (may_ask && handle.request(&Request::HasRoom { bytes }, PROMPTLY).ok()? == Reply::Done)
                .then_some(())?;
        }
        Some(locks)
    }
}
