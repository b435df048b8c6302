//! `cuwake serve`: one OpenAI-compatible endpoint for several model servers. It checkpoints a model that is idle or
//! whose GPU memory is needed, and wakes it for the next request. Its output calls a checkpointed model `parked`.
//!
//! `routes` passes each request for a model to the `proxy`, which queues it in the `model_table` until the model is
//! awake. The `supervisor` thread reads that table, asks `plan` what to do next, and has `jobs` do it to the model's
//! `instance`.

pub mod config;
mod instance;
mod jobs;
mod lock_file;
mod metrics;
mod model_table;
mod plan;
mod proxy;
mod rejection;
mod request_body;
mod routes;
mod supervisor;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use self::config::{Config, ServeOptions};
use self::jobs::JobRunner;
use self::lock_file::LockFile;
use self::metrics::ServeMetrics;
use self::model_table::ModelTable;
use self::upstream::Upstream;
use crate::gpu::driver;
use crate::os::program;
use crate::telemetry::http;
use crate::telemetry::metrics::Exporter;

/// How long open requests may go on after serve is told to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

pub fn serve(options: ServeOptions) -> anyhow::Result<()> {
    let (config, settings) = (Config::of(options)?, program::settings()?);
    let exporter = Exporter::new(config.store.as_deref(), settings.clone())?;
    let lock_files = config.models.iter().map(|model| LockFile::acquire(&model.name, &settings));
    let lock_files = lock_files.collect::<anyhow::Result<Vec<_>>>()?;
    let runtime = http::runtime()?;
    let inside = runtime.enter();
    let (listener, mut stop) = (http::listen(config.listen)?, StopSignals::new()?);
    // Keeps the GPUs open, so that the driver has less to set up at each wake.
    driver::open_gpus()?;
    http::allow_many_connections();

    let metrics = Arc::new(ServeMetrics::new(&config)?);
    let (table, upstream) = (Arc::new(ModelTable::new(config)), Upstream::new());
    let runner = JobRunner {
        table: table.clone(),
        lock_files,
        settings,
        upstream: upstream.clone(),
        runtime: runtime.handle().clone(),
    };
    let supervisor = supervisor::start(runner, metrics.clone())?;
    let router = routes::router(table.clone(), upstream, metrics, exporter);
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
