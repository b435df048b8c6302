//! Prometheus series for every target on the host, and for a store.

mod processes;
mod sheet;
mod snapshots;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use tokio::sync::Mutex;

pub use self::sheet::Sheet;
use self::snapshots::Snapshots;
use super::http;
use crate::abi::settings::Settings;
use crate::store::Store;
use crate::target::listing;

pub struct Exporter {
    /// One scrape runs at a time, so that many scrapers cost no more than one does. The others wait without a thread.
    turn: Arc<Mutex<()>>,
    settings: Settings,
    snapshots: Option<Arc<Snapshots>>,
}

impl Exporter {
    /// Also reports the store at `location`, or else the one in `CUWAKE_STORE`, if any.
    pub fn new(location: Option<&str>, settings: Settings) -> anyhow::Result<Self> {
        let store = Store::if_named(location)?;
        Ok(Self {
            turn: Arc::default(),
            settings,
            snapshots: store.map(|store| Snapshots::new(store.location)),
        })
    }

    fn fill(&self, sheet: &mut Sheet) -> anyhow::Result<()> {
        processes::describe(listing::with_shim(&self.settings)?, sheet);
        self.snapshots.iter().for_each(|snapshots| snapshots.describe(sheet));
        Ok(())
    }

    /// Answers a scrape with the series in `sheet` and the exporter's own.
    pub async fn answer(self: Arc<Self>, mut sheet: Sheet) -> Response {
        let turn = self.turn.clone().lock_owned().await;
        let render = move || {
            let _turn = turn;
            self.fill(&mut sheet)?;
            sheet.into_text()
        };
        match tokio::task::spawn_blocking(render).await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(text) => ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
            Err(error) => plain_error(StatusCode::INTERNAL_SERVER_ERROR, &format!("{error:#}")),
        }
    }
}

fn plain_error(status: StatusCode, message: &str) -> Response {
    (status, [(CONTENT_TYPE, "text/plain")], format!("{message}\n")).into_response()
}

/// One scrape, which waits for the store's listing.
pub fn once(exporter: &Exporter) -> anyhow::Result<String> {
    let mut sheet = Sheet::default();
    exporter.snapshots.iter().for_each(|snapshots| snapshots.read());
    exporter.fill(&mut sheet)?;
    sheet.into_text()
}

/// Answers scrapes for ever.
pub fn serve(exporter: Exporter, address: SocketAddr) -> anyhow::Result<()> {
    let exporter = Arc::new(exporter);
    exporter.snapshots.iter().for_each(|snapshots| snapshots.read_again_if_old());
    let router = Router::new()
        .route("/metrics", any(move || exporter.answer(Sheet::default())))
        .fallback(async || plain_error(StatusCode::NOT_FOUND, "the metrics are at /metrics"));
    http::runtime()?.block_on(async {
        let listener = http::listen(address)?;
        tracing::info!("serving http://{}/metrics", listener.local_addr()?);
        http::serve(listener, router, std::future::pending()).await;
        Ok(())
    })
}
