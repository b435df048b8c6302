//! A progress bar on a terminal, fed from the members' status pages.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::target::Member;
use crate::common::page::Field;

/// Runs `work`, and meanwhile shows how far `counter` has come in each of `members`.
pub fn showing<T>(verb: &'static str, members: &[&Member], counter: Field, work: impl FnOnce() -> T) -> T {
    if !std::io::stderr().is_terminal() {
        return work();
    }
    // Until a checkpoint starts to copy, the page still has the figures of the one before.
    let cycle = |member: &Member| member.field(Field::Checkpoints);
    let stale: Vec<_> =
        members.iter().map(|member| matches!(counter, Field::OutBytes).then(|| cycle(member))).collect();
    let (done, is_done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let style = |template| {
                ProgressStyle::with_template(template).expect("a valid template").progress_chars("=> ")
            };
            let bar = ProgressBar::new(0).with_message(verb).with_style(style("{msg} {spinner} {elapsed}"));
            while is_done.recv_timeout(Duration::from_millis(40)) == Err(RecvTimeoutError::Timeout) {
                let current =
                    members.iter().zip(&stale).filter(|(member, stale)| **stale != Some(cycle(member)));
                let sum = |field| current.clone().map(|(member, _)| member.field(field)).sum();
                if sum(Field::ImageBytes) > 0 {
                    bar.set_style(style("{msg} [{wide_bar}] {bytes}/{total_bytes}"));
                    bar.set_length(sum(Field::ImageBytes));
                    bar.set_position(sum(counter));
                }
                bar.tick();
            }
            bar.finish_and_clear();
        });
        let _done_when_dropped = done;
        work()
    })
}
