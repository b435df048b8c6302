//! `cuwake serve`: one OpenAI-compatible front for several servers, which parks them and wakes them on request.
//!
//! The `front` reads a request and takes a ticket from the `fleet`, which holds it until its model is awake. The
//! `foreman` thread looks at the fleet, asks `plan` what to do, and runs each job on the model's `instance`.

mod claim;
mod config;
mod fleet;
mod foreman;
mod front;
mod instance;
mod intake;
mod jobs;
mod plan;
mod rejection;
mod series;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use self::claim::Claim;
pub use self::config::Arguments;
use self::config::Config;
use self::fleet::Fleet;
use self::front::Front;
use self::jobs::Workshop;
use self::upstream::Upstream;
use crate::gpu::driver;
use crate::os::program;
use crate::telemetry::http;
use crate::telemetry::metrics::Exporter;

/// How long open requests get once serve is told to stop.
const GRACE: Duration = Duration::from_secs(20);

pub fn serve(arguments: Arguments) -> anyhow::Result<()> {
    let (config, settings) = (Config::of(arguments)?, program::settings()?);
    let exporter = Exporter::new(config.store.as_deref(), settings.clone())?;
    let claims = config.models.iter().map(|model| Claim::take(&model.name, &settings));
    let claims = claims.collect::<anyhow::Result<Vec<_>>>()?;
    let runtime = http::runtime()?;
    let inside = runtime.enter();
    let (listener, mut stop) = (http::listen(config.listen)?, Stop::new()?);
    // The driver then has less to set up at each wake.
    driver::open_gpus()?;
    http::allow_many_connections();

    let (fleet, upstream) = (Arc::new(Fleet::new(config)?), Upstream::new());
    let workshop = Workshop {
        fleet: fleet.clone(),
        claims,
        settings,
        upstream: upstream.clone(),
        runtime: runtime.handle().clone(),
    };
    let foreman = foreman::start(workshop)?;
    let front = Arc::new(Front::new(fleet.clone(), upstream, exporter));
    tracing::info!("serving http://{}/v1", listener.local_addr()?);

    let outcome = runtime.block_on(async {
        let open = http::serve(listener, move |request| front.clone().answer(request), stop.is_asked()).await;
        tracing::info!("stopping");
        tokio::select! {
            _ = tokio::time::timeout(GRACE, open.shutdown()) => {}
            () = stop.is_asked() => {}
        }
        fleet.close();
        tokio::select! {
            Ok(Ok(outcome)) = tokio::task::spawn_blocking(|| foreman.join()) => outcome,
            () = stop.is_asked() => Err(anyhow::anyhow!("some models may be left, for the next serve to adopt")),
        }
    });
    drop(inside);
    runtime.shutdown_background();
    outcome
}

struct Stop([Signal; 2]);

impl Stop {
    fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn is_asked(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
