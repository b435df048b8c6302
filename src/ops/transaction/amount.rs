//! Shares out how much a checkpoint frees, and takes more from members that have kept their contexts.

use super::{Handle, Transaction};
use crate::abi::cuda::State;
use crate::ops::options::Amount;
use crate::os::failure::refused;

impl Transaction<'_> {
    /// Tells each member's shim what its next lock is for.
    pub(super) fn plan(&mut self, amount: Amount) -> anyhow::Result<()> {
        let is_holder = |handle: &Handle| {
            handle.member.may_have_context()
                && (!handle.is(State::Checkpointed) || handle.member.keeps_context())
        };
        let holders = self.members_where(is_holder);
        let held: u64 = holders.iter().map(|member| member.direct_bytes_on_gpu()).sum();
        let has_kept = holders.iter().all(|member| member.keeps_context());
        let mut wanted = match amount {
            Amount::Everything => None,
            Amount::AllButContexts => Some(held),
            Amount::AtLeast(bytes) => Some(bytes).filter(|bytes| *bytes <= held),
            Amount::UpTo(bytes) => Some(bytes.min(held)).filter(|_| held > 0),
        };
        if has_kept && wanted == Some(0) {
            return Ok(());
        }
        if let Some(bytes) = wanted {
            let unable = self.handles.iter_mut().filter(|handle| is_holder(handle)).find_map(|handle| {
                let own = u128::from(handle.member.direct_bytes_on_gpu());
                let share = (u128::from(bytes) * own).div_ceil(held.max(1).into()) as u64;
                let is_able = !handle.is(State::Locked);
                (!(is_able && handle.keep_context(share))).then_some(handle.member)
            });
            if let Some(member) = unable.filter(|_| amount == Amount::AllButContexts) {
                return Err(refused(format!(
                    "{member} cannot keep its context, since it lacks the direct engine, has an older shim, or is \
                     locked.\n  Start it with `cuwake run --engine direct`, or leave out --keep-context."
                )));
            }
            wanted = wanted.filter(|_| unable.is_none());
        }
        self.keeps_contexts = wanted.is_some();
        for handle in &mut self.handles {
            if wanted.is_none() || !is_holder(handle) {
                handle.allow_direct();
            }
            // It takes the same steps as a running one, behind a gate that stays shut.
            if handle.is(State::Checkpointed) && handle.member.keeps_context() {
                handle.resumed_from.get_or_insert(std::mem::replace(&mut handle.initial, State::Running));
                handle.state = Ok(State::Running);
            }
        }
        Ok(())
    }

    /// For a rollback, which leaves such members checkpointed. One that is locked must be unlocked first.
    pub(super) fn undo_plan(&mut self) {
        self.handles.iter_mut().for_each(Handle::resume_sleep);
        for handle in self.handles.iter_mut().filter(|handle| !handle.is(State::Locked)) {
            if let Some(initial) = handle.resumed_from.take() {
                let _ = handle.member.refresh();
                handle.initial = initial;
                if handle.is(State::Running) && handle.member.keeps_context() {
                    handle.state = Ok(State::Checkpointed);
                }
            }
        }
    }
}
