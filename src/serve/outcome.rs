//! What the end of a job, or a model's failure, means for the model's state.

use std::time::{Duration, Instant};

use super::instance::ObservedState;
use super::model_state::ModelState;
use super::plan::{Eagerness, Job, Stage};
use crate::os::failure::is_refusal;

/// After this many failed wakes or fetches in a row, the model is started afresh.
const MAX_FAILED_LOADS: u32 = 3;
/// After this many failed parkings in a row, the model is ended when another needs its room.
const MAX_FAILED_PARKINGS: u32 = 3;
/// If a model dies after running this long, its back-off starts again from the shortest delay.
const STABLE_UPTIME: Duration = Duration::from_secs(60);
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);
/// A server that serve does not run costs nothing to ask again.
const LONGEST_FOR_A_URL: u32 = 4;

/// A start that has failed displaces no model for this many times as long as it had their GPU.
const REST_FACTOR: u32 = 4;

/// A start was given up for another model's sake, which is no failure of its own.
#[derive(Debug, thiserror::Error)]
#[error("it gave way to another model's request")]
pub struct GaveWay;

/// The caller must now end the model.
#[must_use]
pub struct MustEnd;

fn back_off(failures: u32) -> Instant {
    Instant::now() + LONGEST_BACK_OFF.min(FIRST_BACK_OFF * (1 << failures.saturating_sub(1).min(16)))
}

impl ModelState {
    pub fn finish(
        &mut self,
        job: Job,
        outcome: anyhow::Result<()>,
        observed: Option<ObservedState>,
    ) -> Option<MustEnd> {
        self.view.kept = self.instance.as_ref().and_then(|instance| instance.kept());
        let is_refused = outcome.as_ref().is_err_and(is_refusal);
        let gave_way = outcome.as_ref().is_err_and(|error| error.is::<GaveWay>());
        let failure = outcome.err().map(|error| format!("{} failed: {error:#}", Stage::Busy(job).word()));
        if job == Job::End {
            failure.into_iter().for_each(|failure| self.record_error(failure));
            self.go_down();
            return None;
        }
        let stage = match observed {
            Some(ObservedState::Stable(stage)) => stage,
            // The model is between states. Treat it as checkpointed, so the next wake restores it.
            Some(ObservedState::InTransition) => Stage::Checkpointed,
            Some(ObservedState::Dead(why)) => return Some(self.fail(failure.unwrap_or(why))),
            None => return Some(self.fail(failure.unwrap_or_default())),
        };
        let Some(failure) = failure else {
            self.log(format_args!("{} after {:.2} s", stage.word(), self.view.since.elapsed().as_secs_f64()));
            (self.last_error, self.needs_check) = (None, false);
            (self.failed_loads, self.failed_unloads, self.failed_parkings) = (0, 0, 0);
            (self.view.unload_after, self.view.displace_after) = (Instant::now(), Instant::now());
            self.swap_has_failed &= job != Job::Wake;
            if job == Job::Start && self.view.order != Some(Job::End) {
                self.view.eagerness = self.eagerness_unless_lazy(Eagerness::WhenQuiet);
            }
            self.enter(stage);
            return None;
        };
        match job {
            Job::Checkpoint | Job::Store => {
                self.failed_unloads += 1;
                self.failed_parkings += u32::from(job == Job::Checkpoint && !is_refused);
                self.view.unload_after = back_off(self.failed_unloads + 2);
                self.view.order.take_if(|order| *order == job);
            }
            // A refusal does not count towards a restart: its cause is outside the model, so a restart would not help.
            Job::Wake | Job::Fetch if is_refused => self.view.load_after = back_off(2),
            Job::Wake | Job::Fetch if self.failed_loads + 1 < MAX_FAILED_LOADS => {
                self.failed_loads += 1;
                self.view.load_after = back_off(2 * self.failed_loads - 1);
            }
            Job::Start if gave_way => {
                self.view.eagerness = self.eagerness_unless_lazy(Eagerness::IntoFreeRoom);
                self.record_error(failure);
                return Some(MustEnd);
            }
            _ => return Some(self.fail(failure)),
        }
        self.record_error(failure);
        self.enter(stage);
        None
    }

    pub fn cannot_be_parked(&self) -> bool {
        self.failed_parkings >= MAX_FAILED_PARKINGS
    }

    pub fn fail(&mut self, why: String) -> MustEnd {
        // It was going to end anyway.
        if self.view.order == Some(Job::End) {
            return MustEnd;
        }
        let uptime = self.instance.as_ref().and_then(|instance| instance.uptime());
        self.crashes = if uptime.is_some_and(|time| time > STABLE_UPTIME) { 1 } else { self.crashes + 1 };
        if self.view.stage == Stage::Busy(Job::Start) {
            self.view.eagerness = self.eagerness_unless_lazy(Eagerness::IntoFreeRoom);
            self.view.displace_after =
                Instant::now() + LONGEST_BACK_OFF.min(self.view.since.elapsed() * REST_FACTOR);
        }
        self.last_error = None;
        self.record_error(why);
        MustEnd
    }

    fn go_down(&mut self) {
        (self.instance, self.placement, self.needs_check) = (None, None, false);
        (self.failed_unloads, self.failed_parkings, self.stall) = Default::default();
        (self.view.host_bytes, self.view.uses_gpu) = (0, self.model.may_use_gpus());
        self.view.gpus.clear();
        self.view.load_after =
            back_off(self.crashes.min(self.model.url.as_ref().map_or(u32::MAX, |_| LONGEST_FOR_A_URL)));
        self.forget_adapters();
        self.enter(Stage::Down);
    }
}
