//! Sends a request to the model that it names, and sends it again if the model dies before it answers.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

use super::access::MayBeForeign;
use super::instance::{Instance, ObservedState};
use super::json_fields;
use super::metrics::ServeMetrics;
use super::model_table::{ModelTable, RequestGuard, RequestKind, Wait};
use super::named_model::NamedModel;
use super::rejection::Rejection;
use super::request_body::{BodyReader, BufferedRequest};
use super::responses::{self, Responses};
use super::upstream::{NoResponse, StartedResponse, Upstream};

/// How often one request may reach its model. The second time it is alone, so a second death is its doing.
const MAX_SENDS: u32 = 2;
/// The same, but counting the tries that failed to connect too.
const MAX_TRIES: u32 = 10;
/// A dying model may close its connections this long before its processes are seen to have exited.
const TIME_TO_DIE: Duration = Duration::from_secs(1);

pub struct Proxy {
    table: Arc<ModelTable>,
    upstream: Upstream,
    metrics: Arc<ServeMetrics>,
    body_reader: BodyReader,
    responses: Responses,
}

/// A request's line in the log. It is written when this is dropped, so a client that hangs up gets one too.
struct LogLine {
    request: String,
    model: String,
    status: Option<u16>,
    wait: Wait,
}

impl LogLine {
    fn of(request: &Request) -> Self {
        let request = format!("{:.20} {:.200}", request.method().as_str(), request.uri().path());
        Self {
            request: request.escape_default().to_string(),
            model: String::new(),
            status: None,
            wait: Wait::default(),
        }
    }
}

impl Drop for LogLine {
    fn drop(&mut self) {
        let Self { request, model, status, wait } = self;
        let status = status.map_or("gone".to_owned(), |status| status.to_string());
        let (seconds, reason) = (wait.time().as_secs_f64(), wait.reason.unwrap_or("none"));
        tracing::info!("{request} model={model} status={status} wait={seconds:.3}s reason={reason}");
    }
}

impl Proxy {
    pub fn new(table: Arc<ModelTable>, upstream: Upstream, metrics: Arc<ServeMetrics>) -> Self {
        Self { table, upstream, metrics, body_reader: BodyReader::default(), responses: Responses::default() }
    }

    pub fn log_refusal(request: &Request, status: StatusCode) {
        LogLine::of(request).status = Some(status.as_u16());
    }

    /// With a `model`, the request goes there unchanged, whatever it names, and wakes it.
    pub async fn answer(&self, request: Request, model: Option<usize>) -> Response {
        let mut line = LogLine::of(&request);
        let response = self.read_and_forward(request, model, &mut line).await.into_response();
        self.metrics.count_request(&line.model, response.status());
        line.status = Some(response.status().as_u16());
        response
    }

    async fn read_and_forward(
        &self,
        request: Request,
        model: Option<usize>,
        line: &mut LogLine,
    ) -> Result<Response, Rejection> {
        let buffered = self.body_reader.read(request, &self.table.config()).await?;
        let is_probe = model.is_none()
            && match buffered.head.method {
                Method::GET => !buffered.head.uri.path().starts_with("/v1/"),
                Method::HEAD => true,
                _ => false,
            };
        let is_probe = is_probe || buffered.head.extensions.get::<MayBeForeign>().is_some();
        let (model, named) = match model {
            Some(model) => (model, None),
            None => self.find_model(&buffered).await?,
        };
        line.model = self.table.states()[model].model.name.clone();
        let kind = if is_probe { RequestKind::Probe } else { RequestKind::Normal };
        self.forward(model, buffered, named, kind, line).await
    }

    async fn find_model(&self, request: &BufferedRequest) -> Result<(usize, Option<NamedModel>), Rejection> {
        let unreadable = match NamedModel::find(request).await {
            Ok(Some(named)) => {
                let model =
                    self.table.index_of(&named.name).ok_or_else(|| Rejection::no_such_model(&named.name))?;
                return Ok((model, Some(named)));
            }
            unnamed => unnamed.err(),
        };
        let field = |key| Some(json_fields::string_at(&request.body, key).ok()??.1);
        let response = Responses::id_in(request.head.uri.path())
            .map(str::to_owned)
            .or_else(|| field("previous_response_id"));
        let model = (self.table.only_model())
            .or_else(|| self.responses.model_of(&response?))
            .or_else(|| self.table.index_of(&field("lora_name")?));
        model.map(|model| (model, None)).ok_or_else(|| {
            Rejection::malformed(match unreadable {
                Some(why) => format!("cannot read the request's model: {why}"),
                None => "name a `model`, in the body or the query".to_owned(),
            })
        })
    }

    async fn forward(
        &self,
        model: usize,
        mut buffered: BufferedRequest,
        mut named: Option<NamedModel>,
        mut kind: RequestKind,
        line: &mut LogLine,
    ) -> Result<Response, Rejection> {
        let (is_probe, mut sends, mut tries) = (kind == RequestKind::Probe, 0, 0);
        loop {
            let (guard, instance) =
                self.table.admit(model, kind, buffered.body.len() as u64, &mut line.wait).await?;
            if let Some(key) =
                buffered.head.headers.get(AUTHORIZATION).filter(|_| instance.hides_its_list.load(SeqCst))
            {
                self.upstream.learn_models(&self.table, model, &instance, Some(key)).await;
            }
            // Only now are its server's names known.
            if let Some(named) = named.take()
                && let Some(name) = { self.table.states()[model].replacement_for(&named.name) }
            {
                named.replace(&mut buffered, &name);
            }
            let NoResponse { was_sent, cause } = match self.upstream.send(&instance, &buffered).await {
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
                Ok(started) => {
                    self.learn_from(&started, &buffered, model, &instance, &guard).await;
                    let has_worked =
                        started.response.status().is_success() && buffered.head.method == Method::POST;
                    return Ok(started.relay(guard, instance, has_worked));
                }
                Err(no_response) => no_response,
            };
            guard.report_failure();
            (sends, tries) = (sends + u32::from(was_sent), tries + 1);
            kind = if sends > 0 { RequestKind::Suspect } else { RequestKind::Retry };
            let name = &line.model;
            if was_sent && instance.is_told_to_stop.load(SeqCst) {
                return Err(Rejection::failed(format!("{name} was told to stop before it had answered")));
            }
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

    /// Before the client has the answer, so that its next request finds what this one made.
    async fn learn_from(
        &self,
        started: &StartedResponse,
        request: &BufferedRequest,
        model: usize,
        instance: &Instance,
        guard: &RequestGuard,
    ) {
        let (status, path) = (started.response.status(), request.head.uri.path().trim_end_matches('/'));
        if status.is_server_error() {
            guard.doubt_health();
        } else if status.is_success() && path == responses::PATH {
            self.responses.remember(started.first_bytes(), model);
        } else if status.is_success() && path.ends_with("load_lora_adapter") {
            let key = request.head.headers.get(AUTHORIZATION);
            self.upstream.learn_models(&self.table, model, instance, key).await;
        }
    }
}

/// Whether the model is dead within `TIME_TO_DIE`. Only then is it safe to send a request again: the model restarts
/// with no state, so the request cannot take effect twice.
async fn dies(instance: &Arc<Instance>, guard: &RequestGuard) -> bool {
    let since = Instant::now();
    loop {
        let is_last_check = since.elapsed() > TIME_TO_DIE;
        if instance.clone().is_dead().await {
            // Reports again, because the supervisor may have checked while the model was still alive.
            guard.report_failure();
            return true;
        } else if is_last_check {
            return false;
        }
        tokio::time::sleep(TIME_TO_DIE / 10).await;
    }
}
