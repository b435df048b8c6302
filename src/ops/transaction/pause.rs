//! Stops a target's ranks at a point where none waits for another.
//!
//! A rank may have launched a collective that spins until its peers launch theirs, so holding each at its next call can
//! leave one busy for ever. While any is busy, the idle ones therefore go on, one launch at a time, until all are idle
//! at once. Nothing has been changed by then, so a failure only lets them all go.

use std::time::{Duration, Instant};

use tracing::info_span;

use super::steps::on_each;
use super::{Handle, StepError, Transaction};
use crate::abi::cuda::{CudaError, State};
use crate::abi::protocol::Admit;

/// For the work that was queued when the ranks were held, and for one launch.
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LAUNCH_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A busy rank's work may also just be long, or wait for one of its own held calls. So, ever more rarely, none goes on for
/// a while, and then all run freely for a moment.
const FIRST_FREE_RUN: Duration = Duration::from_millis(300);

impl Transaction<'_> {
    /// Returns false, with the errors noted, if they could not be stopped by the deadline.
    pub(super) fn pause(&mut self, deadline: Instant) -> bool {
        let mut ranks: Vec<_> = self
            .handles
            .iter_mut()
            .filter(|handle| handle.may_go_direct && handle.can_share() && handle.is(State::Running))
            .collect();
        let gpus = |handle: &&mut Handle| handle.member.page().map_or(0, |page| page.gpus().len());
        if ranks.iter().map(gpus).sum::<usize>() < 2 {
            return true;
        }
        ranks.retain(|handle| gpus(handle) > 0);
        let answers = info_span!("pause the ranks").in_scope(|| catch_up(&mut ranks, deadline));
        let count = self.errors.len();
        for (handle, answer) in ranks.iter().zip(answers) {
            match answer {
                Ok(true) => {}
                Ok(false) => self.errors.push(format!(
                    "lock failed on {}: {}, since its GPU work or a graph capture outlasted the lock's timeout; \
                     let it go idle, or raise the timeout",
                    handle.member,
                    StepError::Driver(CudaError::NOT_READY)
                )),
                Err(error) => self.errors.push(format!("lock failed on {}: {error}", handle.member)),
            }
        }
        self.errors.len() == count
    }
}

/// Returns whether each rank is idle.
fn catch_up(ranks: &mut [&mut Handle], deadline: Instant) -> Vec<Result<bool, StepError>> {
    let mut ask =
        |admit, wait| on_each(ranks.iter_mut().map(|rank| &mut **rank), |rank| rank.pause(admit, wait));
    let (began, mut free_run_after, mut overtakes) = (Instant::now(), FIRST_FREE_RUN, 0);
    let is_over =
        |answers: &[_]| answers.iter().all(|it| *it == Ok(true)) || answers.iter().any(Result::is_err);
    let mut answers = ask(Admit::Nothing, FIRST_WAIT);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if is_over(&answers) || left.is_zero() {
            return answers;
        }
        let is_free_run = began.elapsed() >= free_run_after;
        if is_free_run {
            answers = ask(Admit::Nothing, free_run_after.min(left));
            free_run_after *= 4;
            if is_over(&answers) {
                continue;
            }
        }
        let launched_at = Instant::now();
        ask(if is_free_run { Admit::Everything } else { Admit::OneLaunch }, LAUNCH_WAIT);
        // A collective ends a little later in one rank than in another. Without this wait the first would go on to the
        // next collective, and the two would only change places.
        let grace = (launched_at.elapsed() * (1 + overtakes)).clamp(Duration::from_micros(200), LONGEST_WAIT);
        let before = std::mem::replace(&mut answers, ask(Admit::Nothing, grace));
        overtakes += u32::from(before.iter().zip(&answers).any(|pair| pair == (&Ok(true), &Ok(false))));
    }
}
