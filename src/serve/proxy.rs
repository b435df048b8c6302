//! Sends a request to the model that it names, and sends it again if the model dies before it answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::Method;
use axum::response::{IntoResponse, Response};

use super::instance::{Instance, ObservedState};
use super::model_table::{ModelTable, RequestGuard, RequestKind};
use super::rejection::Rejection;
use super::request_body::{BodyReader, BufferedRequest};
use super::upstream::{NoResponse, Upstream};

/// How often one request may reach its model. It is limited because the request may be what kills the model.
const MAX_SENDS: u32 = 3;
/// The same, but counting the tries that failed to connect too.
const MAX_TRIES: u32 = 10;
/// A dying model may close its connections this long before its processes are seen to have exited.
const TIME_TO_DIE: Duration = Duration::from_secs(1);

pub struct Proxy {
    table: Arc<ModelTable>,
    upstream: Upstream,
    body_reader: BodyReader,
}

impl Proxy {
    pub fn new(table: Arc<ModelTable>, upstream: Upstream) -> Self {
        Self { body_reader: BodyReader::new(&table.config), table, upstream }
    }

    /// Returns the response, and the request's model unless the request was rejected before that was known.
    pub async fn answer(&self, request: Request) -> (Option<usize>, Response) {
        match self.read_and_find_model(request).await {
            Ok((model, buffered)) => (Some(model), self.forward(model, buffered).await.into_response()),
            Err(rejection) => (None, rejection.into_response()),
        }
    }

    async fn read_and_find_model(&self, request: Request) -> Result<(usize, BufferedRequest), Rejection> {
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
                // For a moment after its engine has died, vLLM still answers, with a 5xx status.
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

/// Whether the model is dead within `TIME_TO_DIE`. Only then is it safe to send a request again: the model restarts
/// with no state, so the request cannot take effect twice.
async fn dies(instance: &Arc<Instance>, guard: &RequestGuard) -> bool {
    let since = Instant::now();
    loop {
        let (instance, is_last_check) = (instance.clone(), since.elapsed() > TIME_TO_DIE);
        if let Ok(ObservedState::Dead(_)) =
            tokio::task::spawn_blocking(move || instance.observe_with_port_check()).await
        {
            // Reports again, because the supervisor may have checked while the model was still alive.
            guard.report_failure();
            return true;
        } else if is_last_check {
            return false;
        }
        tokio::time::sleep(TIME_TO_DIE / 10).await;
    }
}
