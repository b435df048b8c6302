//! The routes: those that serve answers itself, and the way of every other request to its model.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};

use super::fleet::{Errand, Fleet, Ticket};
use super::instance::{Instance, Sighting};
use super::intake::{Intake, Whole};
use super::rejection::Rejection;
use super::upstream::{Unanswered, Upstream};
use crate::telemetry::http::{self, Response};
use crate::telemetry::metrics::Exporter;

/// A request may be what kills its model, so it is sent only this often.
const MOST_SENDS: u32 = 3;
const MOST_TRIES: u32 = 10;
/// A model that is dying may close its connections this long before it is seen to be dead.
const TIME_TO_DIE: Duration = Duration::from_secs(1);

pub struct Front {
    fleet: Arc<Fleet>,
    upstream: Upstream,
    exporter: Arc<Exporter>,
    intake: Intake,
    started: u64,
}

impl Front {
    pub fn new(fleet: Arc<Fleet>, upstream: Upstream, exporter: Exporter) -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { intake: Intake::new(&fleet.config), fleet, upstream, exporter: Arc::new(exporter), started }
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response {
        match request.uri().path().trim_end_matches('/') {
            "/health" | "/health_generate" | "/healthz" | "/ping" => self.health(false),
            "/ready" => self.health(true),
            "/metrics" => self.exporter.clone().answer(self.fleet.series.sheet(&self.fleet)).await,
            "/v1/models" => {
                let names = self.fleet.config.models.iter().flat_map(|model| model.names());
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
                    Ok((model, whole)) => (Some(model), self.forward(model, whole).await),
                    Err(rejection) => (None, Err(rejection)),
                };
                let response = answered.unwrap_or_else(Rejection::into_response);
                self.fleet.series.count_request(model, response.status());
                response
            }
        }
    }

    /// Ready is when each model has had its first start, and one can be served.
    fn health(&self, asks_if_ready: bool) -> Response {
        let seats = self.fleet.seats();
        let is_ready =
            seats.iter().all(|seat| seat.was_tried) && seats.iter().any(|seat| seat.view.stage.is_up());
        let models = self.fleet.config.models.iter().zip(&*seats).map(|(model, seat)| {
            json!({
                "name": model.name,
                "state": seat.view.stage.word(),
                "pid": seat.instance.as_ref().map(|instance| instance.session),
                "in_flight": seat.view.in_flight,
                "waiting": seat.queue_depth(),
                "error": seat.trouble,
            })
        });
        let status =
            if asks_if_ready && !is_ready { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
        http::json(status, &json!({ "ready": is_ready, "models": models.collect::<Vec<_>>() }))
    }

    fn entry(&self, name: &str) -> Option<Value> {
        let state = self.fleet.seats()[self.fleet.config.index_of(name)?].view.stage.word();
        Some(
            json!({ "id": name, "object": "model", "created": self.started, "owned_by": "cuwake", "state": state }),
        )
    }

    async fn route(&self, request: Request<Incoming>) -> Result<(usize, Whole), Rejection> {
        let (whole, config) = (self.intake.read(request).await?, &self.fleet.config);
        let model = match whole.model().await {
            Ok(Some(name)) => config.index_of(&name).ok_or_else(|| Rejection::no_such_model(&name))?,
            _ if config.models.len() == 1 => 0,
            Err(rejection) => return Err(rejection),
            Ok(None) => {
                return Err(Rejection::malformed("name a `model`, in the body or the query".to_owned()));
            }
        };
        Ok((model, whole))
    }

    async fn forward(&self, model: usize, whole: Whole) -> Result<Response, Rejection> {
        let is_probe = match whole.head.method {
            Method::GET => !whole.head.uri.path().starts_with("/v1/"),
            Method::HEAD => true,
            _ => false,
        };
        let (mut errand, mut sends, mut tries) = (if is_probe { Errand::Probe } else { Errand::Work }, 0, 0);
        loop {
            let (ticket, instance) = self.fleet.admit(model, errand).await?;
            let Unanswered { was_sent, cause } = match self.upstream.send(instance.port, &whole).await {
                // vLLM answers so for a moment after its engine has died.
                Ok(begun)
                    if begun.response.status().is_server_error()
                        && matches!(instance.sight(), Sighting::Dead(_)) =>
                {
                    Unanswered {
                        was_sent: true,
                        cause: anyhow::anyhow!("it died, and answered {}", begun.response.status()),
                    }
                }
                Ok(begun) => return Ok(begun.relay(ticket)),
                Err(unanswered) => unanswered,
            };
            ticket.suspect();
            (errand, sends, tries) = (Errand::Retry, sends + u32::from(was_sent), tries + 1);
            let name = &self.fleet.config.models[model].name;
            if is_probe || sends == MOST_SENDS || tries == MOST_TRIES {
                return Err(Rejection::failed(format!("{name} gave no answer in {tries} tries: {cause:#}")));
            }
            if was_sent && !dies(&instance, &ticket).await {
                return Err(Rejection::failed(format!(
                    "{name} gave no answer, but lives and may have acted on the request, so it is not sent again: {cause:#}"
                )));
            }
        }
    }
}

/// Whether the model is dead within `TIME_TO_DIE`. It then starts afresh, so a request cannot take effect twice.
async fn dies(instance: &Arc<Instance>, ticket: &Ticket) -> bool {
    let since = Instant::now();
    loop {
        let (instance, is_last_look) = (instance.clone(), since.elapsed() > TIME_TO_DIE);
        if let Ok(Sighting::Dead(_)) = tokio::task::spawn_blocking(move || instance.examine()).await {
            // The foreman may have looked too early.
            ticket.suspect();
            return true;
        } else if is_last_look {
            return false;
        }
        tokio::time::sleep(TIME_TO_DIE / 10).await;
    }
}
