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
use crate::os::threads;
use crate::target::{Member, PROMPTLY};

/// Sharing the CPUs pays only if neither has more than this many times as much to copy as the other.
const MOST_UNEVEN: u64 = 2;
/// Unmapping is about this many times as fast as the link. A copy that is shorter gains nothing by starting during it.
const UNMAPPING_SPEED: u64 = 32;

/// How two targets copy at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Balance {
    /// Each takes half of the CPUs.
    Even,
    /// The leaving one is soon done, so the arriving one keeps all its threads.
    MostlyIn,
}

impl Balance {
    /// From the bytes that are freed, copied out and copied in. `None` if they should take turns.
    fn of(freed: u64, out: u64, coming: u64) -> Option<Self> {
        let is_worth_it = coming > freed / UNMAPPING_SPEED && coming >= out / MOST_UNEVEN;
        is_worth_it.then_some(if out < coming / MOST_UNEVEN { Self::MostlyIn } else { Self::Even })
    }
}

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
        let done = match Balance::of(bytes, out, coming).filter(|_| keeps_contexts) {
            Some(balance) => self.checkpoint_beside(back, balance),
            None => self.checkpoint_each(|_| true),
        };
        if done { Ok(()) } else { Err(self.fail("checkpoint")) }
    }

    /// For a target that is `prepare`d to keep its contexts. Once that is checkpointed, `back` has either its memory and
    /// awaits its unlock, or is as it was.
    fn checkpoint_beside(&mut self, back: &mut Transaction, balance: Balance) -> bool {
        let is_holder = |handle: &Handle| handle.member.may_have_context();
        let waiting = back.members_where(is_holder);
        let request = match balance {
            Balance::Even => {
                (self.other_copiers, back.other_copiers) =
                    (waiting.len(), self.members_where(is_holder).len());
                Request::AwaitMemory
            }
            Balance::MostlyIn => Request::AwaitClearing,
        };
        let mut takers = back.handles.iter_mut().filter(|handle| is_holder(handle));
        let can_wait =
            takers.all(|it| it.request(&request, PROMPTLY).is_ok_and(|reply| reply == Reply::Done));
        let (locks, span) = (back.gpu_locks.clone(), Span::current());
        // Only one can show its progress.
        let observer = std::mem::replace(&mut back.options.observer, &Silent);
        let (has_left, has_come) = thread::scope(|scope| {
            let restore = || span.in_scope(|| can_wait && back.restore_each(&locks, &[], |_| true));
            let arriving = threads::spawn_in(scope, restore);
            let has_left = self.checkpoint_each(|_| true);
            // It may have failed, or freed too little on some GPU. One that misses this gives up later.
            for member in waiting {
                let _ = member
                    .connect()
                    .map(|mut it| it.call(&Request::NoMoreMemory, PROMPTLY, || member.is_alive()));
            }
            (has_left, arriving.is_ok_and(|it| it.join().expect("a step does not panic")))
        });
        (self.other_copiers, back.other_copiers, back.options.observer) = (0, 0, observer);
        // It must give the memory up before the other can have it back.
        if !(has_left && has_come) && back.roll_back() {
            back.errors.clear();
        }
        has_left
    }
}

#[test]
fn they_copy_at_once_unless_little_comes_in() {
    assert_eq!(Balance::of(30_000, 30_000, 30_000), Some(Balance::Even));
    assert_eq!(Balance::of(68_000, 50, 8_700), Some(Balance::MostlyIn));
    assert_eq!(Balance::of(68_000, 4_000, 8_700), Some(Balance::MostlyIn));
    assert_eq!(Balance::of(68_000, 40_000, 8_700), None);
    assert_eq!(Balance::of(37_000, 60, 110), None);
    assert_eq!(Balance::of(1, 0, 0), None);
}
