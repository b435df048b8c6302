//! Follows a copy on the members' status pages, or in a store.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::observer::{Observer, Progress};
use crate::abi::page::{Field, Note};
use crate::abi::units::{Bytes, GIB};
use crate::os::threads;
use crate::store::Store;
use crate::target::Member;

const BAR_PERIOD: Duration = Duration::from_millis(40);
const LINE_PERIOD: Duration = Duration::from_secs(5);

/// A way of copying, and what the status page says of it.
pub struct Way {
    verb: &'static str,
    /// Until a checkpoint starts to copy, the page still has the figures of the one before.
    starts_stale: bool,
    done: [Field; 2],
    /// Beside the driver's image, what the direct engine copies.
    direct_total: &'static [Field],
}

pub const OUT: Way = Way {
    verb: "checkpointing",
    starts_stale: true,
    done: [Field::OutBytes, Field::DirectOutBytes],
    direct_total: &[Field::DirectOutBytes],
};
pub const IN: Way = Way {
    verb: "restoring",
    starts_stale: false,
    done: [Field::InBytes, Field::DirectInBytes],
    direct_total: &[Field::DirectOutBytes, Field::DirectUnchangedBytes],
};

/// Runs `work`, and meanwhile shows how far the copy has come in each of `members`, and which have to wait.
pub fn showing<T>(observer: &dyn Observer, members: &[&Member], way: Way, work: impl FnOnce() -> T) -> T {
    let is_wanted = observer.wants_progress();
    let period = if is_wanted { BAR_PERIOD } else { Duration::from_secs(1) };
    let cycle = |member: &Member| member.field(Field::Checkpoints);
    let stale: Vec<_> =
        members.iter().map(|member| (is_wanted && way.starts_stale).then(|| cycle(member))).collect();
    let (done, is_done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let _ = threads::spawn_in(scope, move || {
            let mut not_waiting = members.to_vec();
            while is_done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                for member in not_waiting.extract_if(.., |member| member.has_note(Note::WaitsForMemory)) {
                    tracing::info!("{member}: {}", Note::WaitsForMemory.explanation());
                }
                let current =
                    members.iter().zip(&stale).filter(|(member, stale)| **stale != Some(cycle(member)));
                let sum = |fields: &[Field]| -> u64 {
                    current
                        .clone()
                        .flat_map(|(member, _)| fields.iter().map(|field| member.field(*field)))
                        .sum()
                };
                if is_wanted {
                    let keeps_context = sum(&[Field::KeepsContext]) > 0;
                    let image = Some(sum(&[Field::ImageBytes])).filter(|bytes| *bytes > 0 || keeps_context);
                    let total = image.map(|image| image + sum(way.direct_total));
                    observer.progress(Some(Progress { verb: way.verb, done: sum(&way.done), total }));
                }
            }
            observer.progress(None);
        });
        let _done_when_dropped = done;
        work()
    })
}

/// Runs `work`, which reads or adds about `total` bytes of chunks. Without a terminal it logs a line now and then.
pub fn of_store<T>(
    observer: &dyn Observer,
    store: &Store,
    verb: &'static str,
    total: u64,
    work: impl FnOnce() -> T,
) -> T {
    let (before, (done, is_done)) = (store.bytes_moved(), mpsc::channel::<()>());
    let period = if observer.wants_progress() { BAR_PERIOD } else { LINE_PERIOD };
    std::thread::scope(|scope| {
        let _ = threads::spawn_in(scope, move || {
            while is_done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let done = total.min(store.bytes_moved() - before);
                if observer.wants_progress() {
                    observer.progress(Some(Progress { verb, done, total: Some(total) }));
                } else if total >= GIB {
                    tracing::info!("{verb}: {} of about {}", Bytes(done), Bytes(total));
                }
            }
            observer.progress(None);
        });
        let _done_when_dropped = done;
        work()
    })
}
