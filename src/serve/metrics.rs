//! The `cuwake_serve_*` metrics.

use std::time::Duration;

use hyper::StatusCode;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts};

use super::model_table::ModelTable;
use super::plan::{Job, Stage};
use crate::telemetry::metrics::Sheet;

const WAKE_BUCKETS: [f64; 14] = [0.1, 0.25, 0.5, 0.65, 0.8, 1.0, 1.3, 2.0, 3.0, 5.0, 10.0, 30.0, 60.0, 120.0];

pub struct ServeMetrics {
    requests: IntCounterVec,
    jobs: IntCounterVec,
    wakes: HistogramVec,
}

impl ServeMetrics {
    pub fn new() -> prometheus::Result<Self> {
        let requests =
            Opts::new("cuwake_serve_requests_total", "Requests for a model, by the status that they got.");
        let jobs =
            Opts::new("cuwake_serve_jobs_total", "Starts, parkings, wakes and so on, by how they ended.");
        let wakes = HistogramOpts::new(
            "cuwake_serve_wake_seconds",
            "From a parked model's first request until it is awake.",
        );
        Ok(Self {
            requests: IntCounterVec::new(requests, &["model", "code"])?,
            jobs: IntCounterVec::new(jobs, &["model", "job_kind", "outcome"])?,
            wakes: HistogramVec::new(wakes.buckets(WAKE_BUCKETS.into()), &["model"])?,
        })
    }

    /// Creates its series at 0, because Prometheus shows no increase for one that first appears at 1.
    pub fn add_model(&self, name: &str) {
        self.wakes.with_label_values(&[name]);
        for code in ["200", "429", "502", "503"] {
            self.requests.with_label_values(&[name, code]);
        }
    }

    /// `name` must be the file's, or empty, so that a client cannot create new series.
    pub fn count_request(&self, name: &str, status: StatusCode) {
        self.requests.with_label_values(&[name, status.as_str()]).inc();
    }

    pub fn count_job(&self, name: &str, job: Job, is_done: bool) {
        let outcome = if is_done { "done" } else { "failed" };
        self.jobs.with_label_values(&[name, Stage::Busy(job).word(), outcome]).inc();
    }

    pub fn time_wake(&self, name: &str, time: Duration) {
        self.wakes.with_label_values(&[name]).observe(time.as_secs_f64());
    }

    pub fn sheet(&self, table: &ModelTable) -> Sheet {
        let mut sheet = Sheet::default();
        sheet.include(&self.requests);
        sheet.include(&self.jobs);
        sheet.include(&self.wakes);
        for state in table.states().iter().filter(|state| !state.is_removed) {
            let model = ("model", &*state.model.name);
            sheet.add(
                "serve_queue_depth",
                "Requests that wait for the model.",
                &[model],
                state.waiting.len() as f64,
            );
            sheet.add(
                "serve_in_flight",
                "Requests that the model is answering.",
                &[model],
                state.view.in_flight as f64,
            );
            for (stage, word) in Stage::ALL {
                let help = "1 for the state that the model is in.";
                sheet.add(
                    "serve_model_state",
                    help,
                    &[model, ("state", word)],
                    (stage == state.view.stage).into(),
                );
            }
        }
        sheet
    }
}
