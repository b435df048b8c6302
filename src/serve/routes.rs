//! The routes: those that serve answers itself, and the way of every other request to its model.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};

use super::instance::{Instance, ObservedState};
use super::metrics::ServeMetrics;
use super::model_table::{ModelTable, RequestGuard, RequestKind};
use super::rejection::Rejection;
use super::request_body::{BodyReader, BufferedRequest};
use super::upstream::{NoResponse, Upstream};
use crate::telemetry::http::{self, Response};
use crate::telemetry::metrics::Exporter;

/// A request may be what kills its model, so it is sent only this often.
const MAX_SENDS: u32 = 3;
const MAX_TRIES: u32 = 10;
/// A model that is dying may close its connections this long before it is seen to be dead.
const TIME_TO_DIE: Duration = Duration::from_secs(1);

pub struct Routes {
    table: Arc<ModelTable>,
    upstream: Upstream,
    metrics: Arc<ServeMetrics>,
    exporter: Arc<Exporter>,
    body_reader: BodyReader,
    started: u64,
}

impl Routes {
    pub fn new(
        table: Arc<ModelTable>,
        upstream: Upstream,
        metrics: Arc<ServeMetrics>,
        exporter: Exporter,
    ) -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self {
            body_reader: BodyReader::new(&table.config),
            table,
            upstream,
            metrics,
            exporter: Arc::new(exporter),
            started,
        }
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response {
        match request.uri().path().trim_end_matches('/') {
            "/health" | "/health_generate" | "/healthz" | "/ping" => self.health(false),
            "/ready" => self.health(true),
            "/metrics" => self.exporter.clone().answer(self.metrics.sheet(&self.table)).await,
            "/v1/models" => {
                let names = self.table.config.models.iter().flat_map(|model| model.names());
                let entries: Vec<_> = names.filter_map(|name| self.entry(name)).collect();
                http::json(StatusCode::OK, &json!({ "object": "list", "data": entries }))
            }
            path if path.starts_with("/v1/models/") => {
                let name =
                    percent_encoding::percent_decode_str(&path["/v1/models/".len()..]).decode_utf8_lossy();
                match self.entry(&name) {
                    Some(entry) => http::json(StatusCode::OK, &entry),
                    None => Rejection::no_such_model(&name).into_response(),
                }
            }
            _ => {
                let (model, answered) = match self.route(request).await {
                    Ok((model, buffered)) => (Some(model), self.forward(model, buffered).await),
                    Err(rejection) => (None, Err(rejection)),
                };
                let response = answered.unwrap_or_else(Rejection::into_response);
                self.metrics.count_request(model, response.status());
                response
            }
        }
    }

    /// Ready is when each model has had its first start, and one can be served.
    fn health(&self, asks_if_ready: bool) -> Response {
        let states = self.table.states();
        let is_ready = states.iter().all(|state| state.first_start_ended)
            && states.iter().any(|state| state.view.stage.is_up());
        let models = self.table.config.models.iter().zip(&*states).map(|(model, state)| {
            json!({
                "name": model.name,
                "state": state.view.stage.word(),
                "pid": state.instance.as_ref().map(|instance| instance.session),
                "in_flight": state.view.in_flight,
                "waiting": state.queue_depth(),
                "error": state.last_error,
            })
        });
        let status =
            if asks_if_ready && !is_ready { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
        http::json(status, &json!({ "ready": is_ready, "models": models.collect::<Vec<_>>() }))
    }

    fn entry(&self, name: &str) -> Option<Value> {
        let state = self.table.states()[self.table.config.index_of(name)?].view.stage.word();
        Some(
            json!({ "id": name, "object": "model", "created": self.started, "owned_by": "cuwake", "state": state }),
        )
    }

    async fn route(&self, request: Request<Incoming>) -> Result<(usize, BufferedRequest), Rejection> {
        let (buffered, config) = (self.body_reader.read(request).await?, &self.table.config);
        let model = match buffered.model().await {
            Ok(Some(name)) => config.index_of(&name).ok_or_else(|| Rejection::no_such_model(&name))?,
            _ if config.models.len() == 1 => 0,
            Err(rejection) => return Err(rejection),
            Ok(None) => {
                return Err(Rejection::malformed("name a `model`, in the body or the query".to_owned()));
            }
        };
        Ok((model, buffered))
    }

    async fn forward(&self, model: usize, buffered: BufferedRequest) -> Result<Response, Rejection> {
        let is_probe = match buffered.head.method {
            Method::GET => !buffered.head.uri.path().starts_with("/v1/"),
            Method::HEAD => true,
            _ => false,
        };
        let (mut kind, mut sends, mut tries) =
            (if is_probe { RequestKind::Probe } else { RequestKind::Normal }, 0, 0);
        loop {
            let (guard, instance) = self.table.admit(model, kind).await?;
            let NoResponse { was_sent, cause } = match self.upstream.send(instance.port, &buffered).await {
                // vLLM answers so for a moment after its engine has died.
                Ok(started)
                    if started.response.status().is_server_error()
                        && matches!(instance.observe(), ObservedState::Dead(_)) =>
                {
                    NoResponse {
                        was_sent: true,
                        cause: anyhow::anyhow!("it died, and answered {}", started.response.status()),
                    }
                }
                Ok(started) => return Ok(started.relay(guard)),
                Err(no_response) => no_response,
            };
            guard.report_failure();
            (kind, sends, tries) = (RequestKind::Retry, sends + u32::from(was_sent), tries + 1);
            let name = &self.table.config.models[model].name;
            if is_probe || sends == MAX_SENDS || tries == MAX_TRIES {
                return Err(Rejection::failed(format!("{name} gave no answer in {tries} tries: {cause:#}")));
            }
            if was_sent && !dies(&instance, &guard).await {
                return Err(Rejection::failed(format!(
                    "{name} gave no answer, but lives and may have acted on the request, so it is not sent again: {cause:#}"
                )));
            }
        }
    }
}

/// Whether the model is dead within `TIME_TO_DIE`. It then starts afresh, so a request cannot take effect twice.
async fn dies(instance: &Arc<Instance>, guard: &RequestGuard) -> bool {
    let since = Instant::now();
    loop {
        let (instance, is_last_look) = (instance.clone(), since.elapsed() > TIME_TO_DIE);
        if let Ok(ObservedState::Dead(_)) =
            tokio::task::spawn_blocking(move || instance.observe_with_port_check()).await
        {
            // The foreman may have looked too early.
            guard.report_failure();
            return true;
        } else if is_last_look {
            return false;
        }
        tokio::time::sleep(TIME_TO_DIE / 10).await;
    }
}
