//! serve's HTTP routes: those that it answers itself, and a fallback that passes all others to the proxy.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Json, Router};
use serde_json::{Value, json};
use tower_http::limit::RequestBodyLimitLayer;
use tower_http::timeout::RequestBodyTimeoutLayer;

use super::metrics::ServeMetrics;
use super::model_table::ModelTable;
use super::proxy::Proxy;
use super::rejection::Rejection;
use super::request_body;
use super::upstream::Upstream;
use crate::telemetry::http::CLIENT_TIMEOUT;
use crate::telemetry::metrics::Exporter;

/// What the handlers share.
struct Shared {
    table: Arc<ModelTable>,
    proxy: Proxy,
    metrics: Arc<ServeMetrics>,
    exporter: Arc<Exporter>,
    /// When serve started, in seconds since 1970.
    started: u64,
}

/// A request extension: the URI as the client sent it, if `trim_trailing_slashes` has changed it.
#[derive(Clone)]
struct UntrimmedUri(Uri);

/// A response extension that marks each response from the proxy, with the request's model if that is known.
#[derive(Clone)]
struct Proxied(Option<usize>);

pub fn router(
    table: Arc<ModelTable>,
    upstream: Upstream,
    metrics: Arc<ServeMetrics>,
    exporter: Exporter,
) -> Router {
    let max_body = usize::try_from(table.config.max_body).unwrap_or(usize::MAX);
    let shared = Arc::new(Shared {
        proxy: Proxy::new(table.clone(), upstream),
        table,
        metrics,
        exporter: Arc::new(exporter),
        started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
    });
    // A layer wraps only what was added before it, so these apply to proxied requests alone. The last runs first.
    let routes = Router::new()
        .fallback(proxy)
        .layer(RequestBodyTimeoutLayer::new(CLIENT_TIMEOUT))
        .layer(RequestBodyLimitLayer::new(max_body))
        .layer(middleware::map_request(request_body::prepare))
        .layer(middleware::from_fn_with_state(shared.clone(), finish_proxied))
        .route("/health", any(health))
        .route("/healthz", any(health))
        .route("/health_generate", any(health))
        .route("/ping", any(health))
        .route("/ready", any(ready))
        .route("/metrics", any(scrape))
        .route("/v1/models", any(list_models))
        // A wildcard, because a model's name may hold slashes.
        .route("/v1/models/{*name}", any(show_model))
        .with_state(shared);
    // A router's layers run after it has matched the path, so changing the path takes a second router.
    Router::new().fallback_service(routes).layer(middleware::map_request(trim_trailing_slashes))
}

/// Lets `/health/` match `/health`. tower-http's `NormalizePath` would also change the paths that the models get.
async fn trim_trailing_slashes(mut request: Request) -> Request {
    let path = request.uri().path();
    if path.ends_with('/')
        && let Ok(trimmed) = path.trim_end_matches('/').parse()
    {
        let untrimmed = std::mem::replace(request.uri_mut(), trimmed);
        request.extensions_mut().insert(UntrimmedUri(untrimmed));
    }
    request
}

async fn proxy(State(shared): State<Arc<Shared>>, mut request: Request) -> Response {
    if let Some(UntrimmedUri(uri)) = request.extensions_mut().remove() {
        *request.uri_mut() = uri;
    }
    let (model, mut response) = shared.proxy.answer(request).await;
    response.extensions_mut().insert(Proxied(model));
    response
}

/// Counts each request for a model, and replaces the body limit's plain-text 413 with an OpenAI error.
async fn finish_proxied(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    let (model, response) = match response.extensions_mut().remove() {
        Some(Proxied(model)) => (model, response),
        // Only the body limit answers without calling the proxy. It does so if Content-Length is too large.
        None => (None, Rejection::too_large(shared.table.config.max_body).into_response()),
    };
    shared.metrics.count_request(model, response.status());
    response
}

async fn health(State(shared): State<Arc<Shared>>) -> Json<Value> {
    Json(shared.health())
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, Json<Value>) {
    let health = shared.health();
    (if health["ready"] == true { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}

async fn scrape(State(shared): State<Arc<Shared>>) -> Response {
    shared.exporter.clone().answer(shared.metrics.sheet(&shared.table)).await
}

async fn list_models(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let names = shared.table.config.models.iter().flat_map(|model| model.names());
    let entries: Vec<_> = names.filter_map(|name| shared.model_entry(name)).collect();
    Json(json!({ "object": "list", "data": entries }))
}

async fn show_model(State(shared): State<Arc<Shared>>, uri: Uri) -> Result<Json<Value>, Rejection> {
    // axum's `Path` would answer a name that is not UTF-8 with a plain-text 400, where clients expect OpenAI's 404.
    let name = percent_encoding::percent_decode_str(&uri.path()["/v1/models/".len()..]).decode_utf8_lossy();
    shared.model_entry(&name).map(Json).ok_or_else(|| Rejection::no_such_model(&name))
}

impl Shared {
    /// serve is ready once every model's first start has ended, and at least one model is up.
    fn health(&self) -> Value {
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
        json!({ "ready": is_ready, "models": models.collect::<Vec<_>>() })
    }

    fn model_entry(&self, name: &str) -> Option<Value> {
        let state = self.table.states()[self.table.config.index_of(name)?].view.stage.word();
        Some(
            json!({ "id": name, "object": "model", "created": self.started, "owned_by": "cuwake", "state": state }),
        )
    }
}
