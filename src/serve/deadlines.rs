//! Adjusts what the plan sees of each model once a wait has gone on too long.

use std::time::{Duration, Instant};

use super::model_state::ModelState;
use super::plan::{self, Eagerness, Job, View};

/// The longest that a failed parking holds off the next while a request waits.
const LONGEST_WAIT_TO_PARK: Duration = Duration::from_secs(4);

pub fn views_for_plan(states: &[ModelState], max_wait: Duration) -> Vec<View> {
    let (views, now) = (Vec::from_iter(states.iter().map(ModelState::view)), Instant::now());
    let for_plan = |(model, state): (usize, &ModelState)| {
        let mut view = views[model].clone();
        let is_awaited = plan::waiting_neighbours(&views, model).next().is_some();
        // Its open requests are cut or paused, since all that wait would be turned away otherwise.
        let is_overdue = view.order == Some(Job::End) && state.ordered_at.elapsed() > max_wait;
        if is_overdue || (is_awaited && state.has_drained_for(max_wait / 2)) {
            view.in_flight = 0;
        }
        // No 503 ends a paused request's wait, and its server's own watchdog is running.
        if state.is_paused() && view.since.elapsed() > max_wait / 2 {
            view.priority = i32::MAX;
        }
        if is_awaited {
            view.unload_after = view.unload_after.min(view.since + LONGEST_WAIT_TO_PARK);
        }
        // Such a start would have to give way before it could end.
        if view.eagerness == Eagerness::Soon && plan::delays_a_wake(&views, model, max_wait / 4, now) {
            view.eagerness = Eagerness::WhenQuiet;
        }
        view
    };
    states.iter().enumerate().map(for_plan).collect()
}
