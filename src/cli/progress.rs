//! A progress bar on a terminal, fed from the members' status pages.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::output;
use super::target::Member;
use crate::common::page::{Field, Note};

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
pub fn showing<T>(members: &[&Member], way: Way, work: impl FnOnce() -> T) -> T {
    let has_bar = std::io::stderr().is_terminal();
    let period = Duration::from_millis(if has_bar { 40 } else { 1000 });
    let cycle = |member: &Member| member.field(Field::Checkpoints);
    let stale: Vec<_> =
        members.iter().map(|member| (has_bar && way.starts_stale).then(|| cycle(member))).collect();
    let (done, is_done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            let style = |template| {
                ProgressStyle::with_template(template).expect("a valid template").progress_chars("=> ")
            };
            let bar =
                ProgressBar::new(0).with_message(way.verb).with_style(style("{msg} {spinner} {elapsed}"));
            let mut not_waiting = members.to_vec();
            while is_done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                for member in not_waiting.extract_if(.., |member| member.has_note(Note::WaitsForMemory)) {
                    bar.suspend(|| {
                        output::remark(format_args!("{member}: {}", Note::WaitsForMemory.explanation()))
                    });
                }
                let current =
                    members.iter().zip(&stale).filter(|(member, stale)| **stale != Some(cycle(member)));
                let sum = |fields: &[Field]| -> u64 {
                    current
                        .clone()
                        .flat_map(|(member, _)| fields.iter().map(|field| member.field(*field)))
                        .sum()
                };
                if sum(&[Field::ImageBytes]) > 0 {
                    bar.set_style(style("{msg} [{wide_bar}] {bytes}/{total_bytes}"));
                    bar.set_length(sum(&[Field::ImageBytes]) + sum(way.direct_total));
                    bar.set_position(sum(&way.done));
                }
                bar.tick();
            }
            bar.finish_and_clear();
        });
        let _done_when_dropped = done;
        work()
    })
}
