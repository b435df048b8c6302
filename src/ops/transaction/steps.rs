//! Takes one step on many processes: all at once, or one at a time in a driver job.

use std::time::Duration;
use std::{io, thread};

use tracing::info_span;

use super::{Handle, StepError, Transaction};
use crate::abi::cuda::{CudaError, State, Step};
use crate::abi::page::Field;
use crate::abi::protocol::Request;
use crate::ops::progress;
use crate::os::threads;
use crate::target::{Member, PROMPTLY, record};

type Failures<'a> = Vec<(&'a Member, StepError)>;

impl<'a> Transaction<'a> {
    /// Checkpoints the locked members that are `wanted`. An exporter's memory leaves only once no importer has it.
    pub(super) fn checkpoint_each(&mut self, wanted: impl Fn(&Handle) -> bool) -> bool {
        self.each_sharer(&Request::Detach, "detach", &wanted)
            && self.each(&Step::Checkpoint, wanted).is_empty()
    }

    /// Lets the locked members run, once all have their shared memory again.
    pub(super) fn unlock_all(&mut self) -> bool {
        self.each_sharer(&Request::Attach, "attach", |_| true)
            && self.each(&Step::Unlock, |_| true).is_empty()
    }

    pub(super) fn each_sharer(
        &mut self,
        request: &Request,
        title: &'static str,
        wanted: impl Fn(&Handle) -> bool,
    ) -> bool {
        let is_chosen =
            |it: &Handle| it.is(State::Locked) && it.can_share() && it.member.has_peers() && wanted(it);
        let (members, limit) = (self.members_where(is_chosen), self.options.timeout);
        let chosen = self.handles.iter_mut().filter(|handle| is_chosen(handle));
        let outcomes = on_each(chosen, |handle| handle.share(request, title, limit));
        let failures =
            members.iter().zip(outcomes).filter_map(|(member, outcome)| Some((member, outcome.err()?)));
        let count = self.errors.len();
        self.errors.extend(failures.map(|(member, error)| format!("{title} failed on {member}: {error}")));
        self.errors.len() == count
    }

    /// Takes `step` on every member that is ready for it and `wanted`. Returns the errors.
    pub(super) fn each(&mut self, step: &Step, wanted: impl Fn(&Handle) -> bool) -> Vec<StepError> {
        let limit = match step {
            Step::Lock { timeout_ms } => Duration::from_millis((*timeout_ms).into()) + PROMPTLY,
            _ => self.options.timeout,
        };
        let is_chosen = |handle: &Handle| handle.is(step.starts_from()) && wanted(handle);
        let members = self.members_where(is_chosen);
        let in_job = self.target.members.iter().any(Member::is_in_job);
        let chosen: Vec<_> = self.handles.iter_mut().filter(|handle| is_chosen(handle)).collect();
        let device_maps: Vec<_> = chosen.iter().map(|handle| handle.device_map.clone()).collect();
        let take = || {
            let all = || {
                if in_job {
                    in_order(chosen, step, limit)
                } else {
                    at_once(chosen, step, self.other_copiers, limit)
                }
            };
            if members.is_empty() {
                Vec::new()
            } else {
                info_span!("step", title = format_args!("{} all", step.word())).in_scope(all)
            }
        };
        let failures = match step {
            Step::Checkpoint => {
                let record =
                    || members.iter().map(|member| self.checks.record_requirements(member)).collect();
                let drafts: Vec<_> =
                    info_span!("record the sizes").in_scope(|| self.checks.at_one_moment(record));
                let failures = progress::showing(self.options.observer, &members, progress::OUT, take);
                for (member, draft) in members.iter().zip(drafts) {
                    // After a step that failed or is still under way, there may be no image to find.
                    if let Some(draft) = draft.filter(|_| failures.is_empty()) {
                        self.checks.finish_record(member, draft);
                    }
                }
                failures
            }
            Step::Restore { .. } => {
                let is_direct = |member: &Member| member.field(Field::DirectOffloaded) > 0;
                let records: Vec<_> = members
                    .iter()
                    .map(|member| is_direct(member).then(|| self.checks.record_of(member))?)
                    .collect();
                let failures = progress::showing(self.options.observer, &members, progress::IN, take);
                for ((member, record), device_map) in members.iter().zip(records).zip(device_maps) {
                    let is_left_behind = |(failed, error): &(&Member, StepError)| {
                        std::ptr::eq(*failed, *member) && !matches!(error, StepError::Direct(_))
                    };
                    if let Some(record) =
                        record.filter(|_| is_direct(member) && !failures.iter().any(is_left_behind))
                    {
                        self.checks.move_record(member, record, &device_map);
                    }
                }
                failures
            }
            Step::Lock { .. } | Step::Unlock => take(),
        };
        self.on_gpu().into_iter().for_each(|member| self.checks.remove_record(member));
        for (member, error) in &failures {
            if matches!(error, StepError::Lost(_)) {
                record::mark_lost(member, self.settings);
            }
            self.errors.push(format!("{} failed on {member}: {error}{}", step.word(), advice(step, *error)));
        }
        failures.into_iter().map(|(_, error)| error).collect()
    }
}

/// Does `work` on all the handles at once, and returns the outcomes in their order.
pub(super) fn on_each<'a: 'b, 'b, T: Send>(
    handles: impl IntoIterator<Item = &'b mut Handle<'a>>,
    work: impl Fn(&mut Handle<'a>) -> Result<T, StepError> + Sync,
) -> Vec<Result<T, StepError>> {
    thread::scope(|scope| {
        let start = |handle| threads::spawn_in(scope, || work(handle));
        let threads: Vec<_> = handles.into_iter().map(start).collect();
        let outcome = |thread: io::Result<thread::ScopedJoinHandle<_>>| {
            thread.map_err(|_| StepError::NoThread)?.join().expect("a step does not panic")
        };
        threads.into_iter().map(outcome).collect()
    })
}

fn at_once<'a>(
    handles: Vec<&mut Handle<'a>>,
    step: &Step,
    other_copiers: usize,
    limit: Duration,
) -> Failures<'a> {
    let members: Vec<_> = handles.iter().map(|handle| handle.member).collect();
    let cpu_sharers =
        members.iter().filter(|member| member.may_have_context()).count().max(1) + other_copiers;
    let outcomes = on_each(handles, |handle| handle.take(step, cpu_sharers, limit));
    members.into_iter().zip(outcomes).filter_map(|(member, outcome)| Some((member, outcome.err()?))).collect()
}

/// A job comes back in the order in which it left, which another tool may have chosen. Stops at a failure,
/// except when unlocking.
fn in_order<'a>(mut handles: Vec<&mut Handle<'a>>, step: &Step, limit: Duration) -> Failures<'a> {
    let left_at = |handle: &&mut Handle| handle.member.field(Field::CheckpointedAt);
    let is_stamped = |handle: &&mut Handle| left_at(handle) > 0 || !handle.member.may_have_context();
    if matches!(step, Step::Restore { .. }) && handles.iter().all(is_stamped) {
        handles.sort_by_key(left_at);
    }
    let failures =
        handles.into_iter().filter_map(|handle| Some((handle.member, handle.take(step, 1, limit).err()?)));
    failures.take(if *step == Step::Unlock { usize::MAX } else { 1 }).collect()
}

fn advice(step: &Step, error: StepError) -> &'static str {
    match (step, error) {
        (Step::Lock { .. }, StepError::Driver(CudaError::NOT_READY)) => {
            ", since its GPU work or a graph capture outlasted the lock's timeout; let it go idle, or raise the timeout"
        }
        (Step::Checkpoint, StepError::Driver(CudaError::OUT_OF_MEMORY)) => {
            ", since the host has too little memory for the image, or the GPU has not 8 MiB to spare"
        }
        (Step::Checkpoint, StepError::Direct(CudaError::INVALID_IMAGE)) => {
            ", since a block changed while it was copied, or did not unpack to the same bytes; nothing is lost"
        }
        (Step::Restore { .. } | Step::Unlock, StepError::Direct(CudaError::INVALID_IMAGE)) => {
            ", since some blocks came back twice with other bytes than they left with; the image is kept, so check the \
             host's memory and the GPU, and try again"
        }
        (Step::Restore { .. } | Step::Unlock, StepError::Direct(_)) => {
            "; nothing is lost, so make sure that the GPU has room and try again"
        }
        (Step::Restore { .. }, StepError::Driver(_)) => {
            "; the driver may have lost it, which another restore will show"
        }
        _ => "",
    }
}
