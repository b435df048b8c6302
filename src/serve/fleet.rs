//! Where each model stands, and the requests that are in it or wait for it. The lock is never held for long.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::config::{Config, Model};
use super::instance::Instance;
use super::plan::{Stage, View};
use super::rejection::Rejection;
use super::series::Series;

pub struct Fleet {
    pub config: Config,
    pub series: Series,
    seats: Mutex<Vec<Seat>>,
    has_news: Mutex<bool>,
    news: Condvar,
    tickets: AtomicU64,
    is_closed: AtomicBool,
}

pub struct Seat {
    /// Its `wanted_since` is filled in by `Seat::view`.
    pub view: View,
    pub instance: Option<Arc<Instance>>,
    /// A request failed on it, so it gets no other until the foreman has seen that it lives.
    pub is_suspect: bool,
    /// In a row: starts that failed or did not last, and moves that failed, towards the GPU and away from it.
    pub crashes: u32,
    pub failed_arrivals: u32,
    pub failed_departures: u32,
    pub trouble: Option<String>,
    /// Its first start has ended, one way or the other.
    pub was_tried: bool,
    waiting: BTreeMap<u64, Waiter>,
}

struct Waiter {
    since: Instant,
    call: oneshot::Sender<Arc<Instance>>,
}

impl Seat {
    fn new(model: &Model) -> Self {
        let now = Instant::now();
        let view = View {
            stage: Stage::Down,
            since: now,
            wanted_since: None,
            in_flight: 0,
            last_used: now,
            is_draining: false,
            arrives_after: now,
            leaves_after: now,
            gpus: BTreeSet::new(),
            host_bytes: 0,
            idle: model.idle,
            min_stay: model.min_stay,
        };
        let waiting = BTreeMap::new();
        Self {
            view,
            instance: None,
            is_suspect: false,
            crashes: 0,
            failed_arrivals: 0,
            failed_departures: 0,
            trouble: None,
            was_tried: false,
            waiting,
        }
    }

    pub fn view(&self) -> View {
        // Someone else may have checkpointed it in the middle of a request.
        let is_interrupted =
            self.view.in_flight > 0 && matches!(self.view.stage, Stage::Parked | Stage::Stored);
        let oldest = self.waiting.values().next().map(|waiter| waiter.since);
        View { wanted_since: is_interrupted.then_some(self.view.since).or(oldest), ..self.view.clone() }
    }

    pub fn queue_depth(&self) -> usize {
        self.waiting.len()
    }

    pub fn enter(&mut self, stage: Stage) {
        (self.view.stage, self.view.since, self.view.is_draining) = (stage, Instant::now(), false);
        self.let_in();
    }

    fn open_instance(&self) -> Option<Arc<Instance>> {
        self.instance
            .clone()
            .filter(|_| self.view.stage == Stage::Awake && !self.view.is_draining && !self.is_suspect)
    }

    /// All at once and under the lock, so that a wake always serves those who waited for it.
    pub fn let_in(&mut self) {
        let Some(instance) = self.open_instance() else { return };
        self.view.in_flight += self.waiting.len();
        std::mem::take(&mut self.waiting)
            .into_values()
            .for_each(|waiter| _ = waiter.call.send(instance.clone()));
    }
}

/// How a request comes to its model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Errand {
    Work,
    /// It was let in before, so the queue's limit is not for it.
    Retry,
    /// It neither wakes the model nor keeps it awake.
    Probe,
}

/// A place in the queue, and then in the model, which is not parked until this is dropped.
pub struct Ticket {
    fleet: Arc<Fleet>,
    model: usize,
    number: u64,
    errand: Errand,
}

impl Fleet {
    pub fn new(config: Config) -> anyhow::Result<Self> {
        Ok(Self {
            seats: Mutex::new(config.models.iter().map(Seat::new).collect()),
            series: Series::new(&config)?,
            config,
            has_news: Mutex::new(false),
            news: Condvar::new(),
            tickets: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        })
    }

    pub fn seats(&self) -> MutexGuard<'_, Vec<Seat>> {
        self.seats.lock()
    }

    pub fn call_foreman(&self) {
        *self.has_news.lock() = true;
        self.news.notify_all();
    }

    pub fn wait_for_news(&self, limit: Duration) {
        let mut has_news = self.has_news.lock();
        self.news.wait_while_for(&mut has_news, |has_news| !*has_news, limit);
        *has_news = false;
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.call_foreman();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Returns when the model is awake.
    pub async fn admit(
        self: &Arc<Self>,
        model: usize,
        errand: Errand,
    ) -> Result<(Ticket, Arc<Instance>), Rejection> {
        let (number, (call, is_called)) = (self.tickets.fetch_add(1, SeqCst), oneshot::channel());
        let ticket = || Ticket { fleet: self.clone(), model, number, errand };
        {
            let seat = &mut self.seats()[model];
            if let Some(instance) = seat.open_instance() {
                seat.view.in_flight += 1;
                return Ok((ticket(), instance));
            }
            self.check_wait(seat, model, errand)?;
            seat.waiting.insert(number, Waiter { since: Instant::now(), call });
            if seat.waiting.len() == 1 {
                self.call_foreman();
            }
        }
        let ticket = ticket();
        match tokio::time::timeout(self.config.max_wait, is_called).await {
            Ok(Ok(instance)) => Ok((ticket, instance)),
            _ => {
                let why = format!("did not come up within {:?}", self.config.max_wait);
                Err(self.unavailable(&self.seats()[model], model, &why))
            }
        }
    }

    fn check_wait(&self, seat: &Seat, model: usize, errand: Errand) -> Result<(), Rejection> {
        if errand == Errand::Probe {
            Err(self.unavailable(seat, model, "is not woken by a request like this"))
        } else if seat.view.arrives_after > Instant::now() + self.config.max_wait {
            Err(self.unavailable(seat, model, "keeps failing, and is not due for another try yet"))
        } else if errand == Errand::Work && seat.waiting.len() >= self.config.max_queue {
            Err(Rejection::queue_full(&self.config.models[model].name, self.config.max_queue))
        } else {
            Ok(())
        }
    }

    fn unavailable(&self, seat: &Seat, model: usize, why: &str) -> Rejection {
        let (name, stage) = (&self.config.models[model].name, seat.view.stage.word());
        let trouble = seat.trouble.as_ref().map_or(String::new(), |trouble| format!(": {trouble}"));
        let retry_after = seat.view.arrives_after.saturating_duration_since(Instant::now());
        Rejection::unavailable(format!("{name} {why}; it is {stage}{trouble}"), retry_after)
    }
}

impl Ticket {
    /// The model failed this request, and may be dead.
    pub fn suspect(&self) {
        self.fleet.seats()[self.model].is_suspect = true;
        self.fleet.call_foreman();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let seat = &mut self.fleet.seats()[self.model];
        let is_last = if seat.waiting.remove(&self.number).is_some() {
            seat.waiting.is_empty()
        } else {
            seat.view.in_flight -= 1;
            if self.errand != Errand::Probe {
                seat.view.last_used = Instant::now();
            }
            seat.view.in_flight == 0 && seat.view.is_draining
        };
        if is_last {
            self.fleet.call_foreman();
        }
    }
}
