//! `cuwake metrics`.

use std::net::SocketAddr;

use super::output;
use crate::os::program;
use crate::telemetry::metrics::{self, Exporter};

pub fn metrics(listen: Option<SocketAddr>, store: Option<&str>) -> anyhow::Result<()> {
    let exporter = Exporter::new(store, program::settings()?)?;
    match listen {
        Some(address) => metrics::serve(exporter, address),
        None => output::line(metrics::once(&exporter)?.trim_end()),
    }
}
