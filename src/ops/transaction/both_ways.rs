//! Checkpoints one target and restores another at the same time, so that the link carries both ways at once. The
//! arriving one takes each allocation's memory as it is freed.
//!
//! Both must keep their contexts. The driver takes no part then, so a shortage of memory loses nothing.

use std::thread;

use tracing::Span;

use super::{Handle, Transaction};
use crate::abi::cuda::State;
use crate::abi::page::Field;
use crate::abi::protocol::{Reply, Request};
use crate::ops::observer::Silent;
use crate::ops::options::Amount;
use crate::target::{Member, PROMPTLY};

/// Sharing the CPUs pays only if neither has this many times as much to copy as the other.
const MOST_UNEVEN: u64 = 8;

impl Transaction<'_> {
    /// Whether a swap that frees `bytes` of this target for `back` can go both ways at once.
    pub fn can_trade(&self, back: &Transaction, bytes: u64) -> bool {
        let is_direct = |handle: &Handle| handle.can_share() || !handle.member.may_have_context();
        let has_kept = |it: &Member| !it.may_have_context() || (it.keeps_context() && !it.is_streamed());
        let held: u64 = self.target.members.iter().map(Member::direct_bytes_on_gpu).sum();
        (1..=held).contains(&bytes)
            && self.handles.iter().all(|handle| is_direct(handle) && handle.is(State::Running))
            && back
                .handles
                .iter()
                .all(|it| is_direct(it) && it.is(State::Checkpointed) && has_kept(it.member))
    }

    /// As `checkpoint`, where this target `can_trade` with `back`. A `restore` of that one must follow.
    pub fn trade(&mut self, back: &mut Transaction, bytes: u64) -> anyhow::Result<()> {
        let _signals = self.prepare(Amount::AtLeast(bytes))?;
        let sum = |it: &Transaction, field| it.target.members.iter().map(|it| it.field(field)).sum::<u64>();
        let (out, coming) = (sum(self, Field::DirectUnsaved), sum(back, Field::DirectPackedBytes));
        // The driver moves a member that the direct engine has failed to scan.
        let is_scanned = |it: &Member| !it.may_have_context() || it.field(Field::DirectHeld) != 0;
        let keeps_contexts = self.keeps_contexts && self.target.members.iter().all(is_scanned);
        let done = match keeps_contexts && out.min(coming) > out.max(coming) / MOST_UNEVEN {
            true => self.checkpoint_beside(back),
            false => self.checkpoint_each(|_| true),
        };
        if done { Ok(()) } else { Err(self.fail("checkpoint")) }
    }

    /// For a target that is `prepare`d to keep its contexts. Once that is checkpointed, `back` has either its memory and
    /// awaits its unlock, or is as it was.
    fn checkpoint_beside(&mut self, back: &mut Transaction) -> bool {
        let holders = |it: &Transaction| it.members_where(|handle| handle.member.may_have_context()).len();
        (self.other_copiers, back.other_copiers) = (holders(back), holders(self));
        let mut takers = back.handles.iter_mut().filter(|handle| handle.member.may_have_context());
        let can_wait = takers
            .all(|it| it.request(&Request::AwaitMemory, PROMPTLY).is_ok_and(|reply| reply == Reply::Done));
        let (locks, span) = (back.gpu_locks.clone(), Span::current());
        // Only one can show its progress.
        let observer = std::mem::replace(&mut back.options.observer, &Silent);
        let (has_left, has_come) = thread::scope(|scope| {
            let restore = || span.in_scope(|| can_wait && back.restore_each(&locks, &[], |_| true));
            let arriving = thread::Builder::new().spawn_scoped(scope, restore);
            (
                self.checkpoint_each(|_| true),
                arriving.is_ok_and(|it| it.join().expect("a step does not panic")),
            )
        });
        (self.other_copiers, back.other_copiers, back.options.observer) = (0, 0, observer);
        // It must give the memory up before the other can have it back.
        if !(has_left && has_come) && back.roll_back() {
            back.errors.clear();
        }
        has_left
    }
}
