//! The thread that watches the models, starts each job that the plan asks for, and books its outcome.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use rustix::process::WaitOptions;

use super::fleet::Seat;
use super::instance::{Instance, Sighting};
use super::jobs::Workshop;
use super::plan::{self, Job, Stage, View};
use crate::os::failure::is_refusal;
use crate::snapshot::reaper::exit_code;

/// Deaths and timers are noticed this often. A request calls the foreman at once.
const TICK: Duration = Duration::from_millis(100);
/// After this many failed wakes or fetches in a row, the model is started afresh.
const MOST_FAILED_ARRIVALS: u32 = 3;
/// A model that has lived this long has its back-off forgiven.
const LASTED: Duration = Duration::from_secs(60);
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

#[derive(Clone)]
struct Foreman(Arc<Workshop>);

/// The thread ends once the fleet is closed, and its models ended or left.
pub fn start(workshop: Workshop) -> anyhow::Result<JoinHandle<anyhow::Result<()>>> {
    let foreman = Foreman(Arc::new(workshop));
    for model in 0..foreman.0.claims.len() {
        if let Some(instance) = foreman.0.left_behind(model)? {
            foreman.say(model, format_args!("adopting pid {}", instance.session));
            let seat = &mut foreman.0.fleet.seats()[model];
            seat.instance = Some(Arc::new(instance));
            foreman.begin(seat, model, Job::Start);
        }
    }
    let thread = thread::Builder::new().name("foreman".to_owned()).spawn(move || {
        let fleet = &foreman.0.fleet;
        // Without this thread no model would wake again, and the next serve can adopt them.
        let work = AssertUnwindSafe(|| {
            while !fleet.is_closed() {
                foreman.look_around();
                foreman.follow_plan();
                fleet.wait_for_news(TICK);
            }
        });
        catch_unwind(work).unwrap_or_else(|_| std::process::exit(1));
        if fleet.config.keep_models { Ok(()) } else { foreman.end_all() }
    });
    Ok(thread?)
}

fn back_off(failures: u32) -> Instant {
    Instant::now() + LONGEST_BACK_OFF.min(FIRST_BACK_OFF * (1 << failures.saturating_sub(1).min(16)))
}

impl Foreman {
    fn say(&self, model: usize, text: impl std::fmt::Display) {
        tracing::info!("{}: {text}", self.0.fleet.config.models[model].name);
    }

    fn complain(&self, seat: &mut Seat, model: usize, trouble: String) {
        if seat.trouble.as_ref() != Some(&trouble) {
            self.say(model, &trouble);
        }
        seat.trouble = Some(trouble);
    }

    /// Orphans too, which are ours as pid 1 of a container.
    fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let is_it =
                |seat: &Seat| seat.instance.as_ref().is_some_and(|known| known.session == pid.as_raw_pid());
            let model = self.0.fleet.seats().iter().position(is_it);
            model
                .inspect(|model| self.say(*model, format_args!("it exited with code {}", exit_code(status))));
        }
    }

    /// Notices deaths, and what other commands have done. Only this thread moves a model that has no job.
    fn look_around(&self) {
        self.reap();
        for model in 0..self.0.claims.len() {
            // After a failure the next look tries again.
            let _ = self.0.claims[model].renew(&self.0.settings);
            let (instance, is_suspect) = match &self.0.fleet.seats()[model] {
                Seat { view: View { stage: Stage::Busy(_), .. }, .. } | Seat { instance: None, .. } => {
                    continue;
                }
                Seat { instance: Some(instance), is_suspect, .. } => (instance.clone(), *is_suspect),
            };
            let sighting = if is_suspect { instance.examine() } else { instance.sight() };
            let seat = &mut self.0.fleet.seats()[model];
            seat.is_suspect &= !is_suspect;
            (seat.view.gpus, seat.view.host_bytes) = (instance.gpus(), instance.host_bytes());
            match sighting {
                Sighting::Dead(why) => self.give_up(seat, model, why),
                Sighting::At(stage) if stage != seat.view.stage => {
                    self.say(model, format_args!("another command has left it {}", stage.word()));
                    seat.enter(stage);
                }
                Sighting::At(_) | Sighting::Moving => seat.let_in(),
            }
        }
    }

    fn follow_plan(&self) {
        let fleet = &self.0.fleet;
        let (views, instances): (Vec<_>, Vec<_>) =
            fleet.seats().iter().map(|seat| (seat.view(), seat.instance.clone())).unzip();
        let shortage = |model, leaving: &[usize]| self.0.shortage(model, leaving, &views, &instances);
        let plan = plan::plan(&views, Instant::now(), fleet.config.host_memory, shortage);

        let mut seats = fleet.seats();
        for (model, why) in plan.blocked {
            self.complain(&mut seats[model], model, why);
        }
        for (model, seat) in seats.iter_mut().enumerate() {
            let job = plan.jobs.iter().find(|(chosen, _)| *chosen == model).map(|(_, job)| *job);
            // A request may have got in since the plan was made.
            let is_late = job == Some(Job::Park) && seat.view.in_flight > 0;
            seat.view.is_draining = plan.draining.contains(&model) || is_late;
            match job.filter(|_| !is_late) {
                Some(job) => self.begin(seat, model, job),
                None => seat.let_in(),
            }
            if is_late || (seat.view.is_draining && seat.view.in_flight == 0) {
                fleet.call_foreman();
            }
        }
    }

    fn begin(&self, seat: &mut Seat, model: usize, job: Job) {
        seat.enter(Stage::Busy(job));
        let (this, instance) = (self.clone(), seat.instance.clone());
        thread::spawn(move || {
            let work = AssertUnwindSafe(|| this.0.run(job, model, instance));
            let outcome =
                catch_unwind(work).unwrap_or_else(|_| Err(anyhow!("an internal error; please report it")));
            let instance = this.0.fleet.seats()[model].instance.clone();
            let sighting = instance.as_deref().map(Instance::sight);
            this.book(&mut this.0.fleet.seats()[model], model, job, outcome, sighting);
            this.0.fleet.call_foreman();
        });
    }

    fn book(
        &self,
        seat: &mut Seat,
        model: usize,
        job: Job,
        outcome: anyhow::Result<()>,
        sighting: Option<Sighting>,
    ) {
        let (series, took) = (&self.0.fleet.series, seat.view.since.elapsed().as_secs_f64());
        series.count_job(model, job, outcome.is_ok());
        let is_refused = outcome.as_ref().is_err_and(is_refusal);
        let failure = outcome.err().map(|error| format!("{} failed: {error:#}", Stage::Busy(job).word()));
        if job == Job::End {
            failure.into_iter().for_each(|failure| self.complain(seat, model, failure));
            (seat.instance, seat.view.host_bytes, seat.is_suspect) = (None, 0, false);
            (seat.view.arrives_after, seat.was_tried) = (back_off(seat.crashes), true);
            return seat.enter(Stage::Down);
        }
        let stage = match sighting {
            Some(Sighting::At(stage)) => stage,
            // Halfway, which a wake mends.
            Some(Sighting::Moving) => Stage::Parked,
            Some(Sighting::Dead(why)) => return self.give_up(seat, model, failure.unwrap_or(why)),
            None => return self.give_up(seat, model, failure.unwrap_or_default()),
        };
        let Some(failure) = failure else {
            if let (Job::Wake, Some(since)) = (job, seat.view().wanted_since) {
                series.time_wake(model, since.elapsed());
            }
            self.say(model, format_args!("{} after {took:.2} s", stage.word()));
            (seat.trouble, seat.was_tried, seat.is_suspect) = (None, true, false);
            (seat.failed_arrivals, seat.failed_departures, seat.view.leaves_after) = (0, 0, Instant::now());
            return seat.enter(stage);
        };
        match job {
            Job::Park | Job::Store => {
                seat.failed_departures += 1;
                seat.view.leaves_after = back_off(seat.failed_departures + 2);
            }
            // The cause lies outside the model, so a new one would fare no better.
            Job::Wake | Job::Fetch if is_refused => seat.view.arrives_after = back_off(2),
            Job::Wake | Job::Fetch if seat.failed_arrivals + 1 < MOST_FAILED_ARRIVALS => {
                seat.failed_arrivals += 1;
                seat.view.arrives_after = back_off(2 * seat.failed_arrivals - 1);
            }
            _ => return self.give_up(seat, model, failure),
        }
        self.complain(seat, model, failure);
        seat.enter(stage);
    }

    fn give_up(&self, seat: &mut Seat, model: usize, why: String) {
        let has_lasted =
            seat.instance.as_ref().and_then(|instance| instance.time_up()).is_some_and(|time| time > LASTED);
        seat.crashes = if has_lasted { 1 } else { seat.crashes + 1 };
        seat.trouble = None;
        self.complain(seat, model, why);
        self.begin(seat, model, Job::End);
    }

    fn end_all(&self) -> anyhow::Result<()> {
        let fleet = &self.0.fleet;
        while fleet.seats().iter().any(|seat| matches!(seat.view.stage, Stage::Busy(_))) {
            fleet.wait_for_news(TICK);
        }
        let instances: Vec<_> = fleet.seats().iter().map(|seat| seat.instance.clone()).collect();
        thread::scope(|scope| {
            let end = |(model, instance)| scope.spawn(move || self.0.run(Job::End, model, instance));
            let threads: Vec<_> = instances.into_iter().enumerate().map(end).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("ending does not panic"))
        })
    }
}
