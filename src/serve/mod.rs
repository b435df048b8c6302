//! `cuwake serve`: one OpenAI-compatible endpoint for several model servers. It checkpoints a model that is idle or
//! whose GPU memory is needed, and wakes it for the next request. Its output calls a checkpointed model `parked`.
//!
//! `routes` checks `access`, and passes each request for a model to the `proxy`, which queues it in the `model_table`
//! until the model is awake. The `supervisor` thread keeps `watch` over that table, asks `plan` what to do next, and has
//! `jobs` do it to the model's `instance`. `reload` and `operate` change the table from outside.

mod access;
mod catalog;
pub mod config;
mod deadlines;
mod health;
mod instance;
mod jobs;
mod json_fields;
mod launch;
mod lock_file;
mod metrics;
mod model_state;
mod model_table;
mod moving;
mod named_model;
mod operate;
mod outcome;
mod placement;
mod plan;
mod ports;
mod proxy;
mod rejection;
mod reload;
mod request_body;
mod responses;
mod room;
mod routes;
mod supervisor;
mod upstream;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::config::{Config, KEY_VARIABLES, ServeOptions};
use self::jobs::JobRunner;
use self::metrics::ServeMetrics;
use self::model_table::ModelTable;
pub use self::reload::read as check;
use self::reload::{Changes, Reloader};
use self::upstream::Upstream;
use crate::gpu::driver;
use crate::os::{loopback, program};
use crate::telemetry::http;
use crate::telemetry::metrics::Exporter;

/// How long open requests may go on after serve is told to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
const RELOAD_TIMEOUT: Duration = Duration::from_secs(120);

pub fn serve(options: ServeOptions) -> anyhow::Result<()> {
    let (config, settings) = (Arc::new(check(options.clone())?), program::settings()?);
    let exporter = Exporter::new(config.store.as_deref(), settings.clone())?;
    let (table, metrics) = (Arc::new(ModelTable::new(config.clone())), Arc::new(ServeMetrics::new()?));
    let reloader = Arc::new(Reloader {
        options: options.into(),
        table: table.clone(),
        metrics: metrics.clone(),
        settings: settings.clone(),
    });
    reloader.apply(config.clone())?;
    let runtime = http::runtime()?;
    let inside = runtime.enter();
    let (listener, mut stop) = (http::listen(config.listen)?, StopSignals::new()?);
    runtime.spawn(reload_on(signal(SignalKind::hangup())?, reloader.clone()));
    // Keeps the GPUs open, so that the driver has less to set up at each wake.
    if config.models.iter().any(|model| model.may_use_gpus()) {
        driver::open_gpus()?;
    }
    http::allow_many_connections();

    let (upstream, launching) = (Upstream::new(), Default::default());
    let runner = JobRunner {
        table: table.clone(),
        settings,
        upstream: upstream.clone(),
        runtime: runtime.handle().clone(),
        launching,
    };
    let supervisor = supervisor::start(runner, metrics)?;
    let router = routes::router(reloader, upstream, exporter);
    tracing::info!("serving http://{}/v1", listener.local_addr()?);

    let outcome = runtime.block_on(async {
        let open = http::serve(listener, router, stop.received()).await;
        tracing::info!("stopping");
        tokio::select! {
            _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, open.shutdown()) => {}
            () = stop.received() => {}
        }
        table.close();
        tokio::select! {
            Ok(Ok(outcome)) = tokio::task::spawn_blocking(|| supervisor.join()) => outcome,
            () = stop.received() => Err(anyhow::anyhow!("some models may be left, for the next serve to adopt")),
        }
    });
    drop(inside);
    runtime.shutdown_background();
    outcome
}

async fn reload_on(mut hangup: Signal, reloader: Arc<Reloader>) {
    while hangup.recv().await.is_some() {
        let reloader = reloader.clone();
        let _ = tokio::task::spawn_blocking(move || reloader.reload()).await;
    }
}

/// Has the serve that listens where the file says read it again. It takes its key from the environment.
pub fn ask_to_reload(options: ServeOptions) -> anyhow::Result<impl std::fmt::Display> {
    let address = loopback::way_to(Config::of(options)?.listen);
    let key =
        KEY_VARIABLES.iter().rev().find_map(|variable| std::env::var(variable).ok()).unwrap_or_default();
    let request = hyper::Request::post(format!("http://{address}{}", routes::RELOAD));
    let request = request.header("authorization", format!("Bearer {key}")).body(Default::default())?;
    let answer = http::runtime()?.block_on(async { Upstream::new().call(request, RELOAD_TIMEOUT).await });
    let (status, body) = answer.with_context(|| format!("no serve answers at {address}"))?;
    let answer: serde_json::Value =
        serde_json::from_slice(&body).with_context(|| format!("what answers at {address} is not serve"))?;
    ensure!(
        status.is_success(),
        "{}\n  Nothing has changed. A key comes from {}.",
        answer["error"]["message"].as_str().unwrap_or_default(),
        KEY_VARIABLES[1]
    );
    Ok(serde_json::from_value::<Changes>(answer)?)
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn received(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
