//! Metrics and traces of targets, and the HTTP server that the metrics share with `serve`.

pub mod http;
pub mod metrics;
pub mod trace;
