//! serve's HTTP routes: those that it answers itself, and a fallback that passes all others to the proxy.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{Request, State};
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};
use tower_http::timeout::RequestBodyTimeoutLayer;

use super::access::{self, Right};
use super::metrics::ServeMetrics;
use super::model_table::ModelTable;
use super::operate::{self, Action};
use super::proxy::Proxy;
use super::rejection::Rejection;
use super::reload::Reloader;
use super::upstream::Upstream;
use crate::telemetry::http::CLIENT_TIMEOUT;
use crate::telemetry::metrics::Exporter;

pub const RELOAD: &str = "/cuwake/reload";
const UPSTREAM: &str = "/cuwake/upstream/";
/// The page runs only its own files, and no other may frame its buttons.
const PAGE_POLICY: &str = "default-src 'self'; frame-ancestors 'none'";

/// What the handlers share.
struct Shared {
    table: Arc<ModelTable>,
    proxy: Proxy,
    metrics: Arc<ServeMetrics>,
    exporter: Arc<Exporter>,
    reloader: Arc<Reloader>,
    /// Work that needs a thread takes its turn, so that many callers cost no more threads than one.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// When serve started, in seconds since 1970.
    started: u64,
}

/// A request extension: the URI as the client sent it, if `trim_trailing_slashes` has changed it.
#[derive(Clone)]
struct UntrimmedUri(Uri);

pub fn router(reloader: Arc<Reloader>, upstream: Upstream, exporter: Exporter) -> Router {
    let (table, metrics) = (reloader.table.clone(), reloader.metrics.clone());
    let shared = Arc::new(Shared {
        proxy: Proxy::new(table.clone(), upstream, metrics.clone()),
        table: table.clone(),
        metrics,
        exporter: Arc::new(exporter),
        reloader,
        turn: Arc::default(),
        started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
    });
    let needs = |right| middleware::from_fn_with_state((table.clone(), right), guard);
    // The wildcards, because a model's name may hold slashes.
    let operating = Action::ALL.into_iter().fold(Router::new(), |routes, (action, word)| {
        routes.route(&format!("/cuwake/{word}/{{*name}}"), post(move |shared, uri| act(shared, uri, action)))
    });
    let operating = operating
        .route(RELOAD, post(reload))
        .route(&format!("{UPSTREAM}{{*rest}}"), any(pass_on))
        .layer(needs(Right::Operate));
    let using = Router::new()
        .route("/v1/models", any(list_models))
        .route("/v1/models/{*name}", any(show_model))
        .route(access::STATUS, get(status))
        .fallback(proxy)
        .layer(needs(Right::Use));
    let file = |kind, text| {
        get(move || async move { ([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, PAGE_POLICY)], text) })
    };
    let routes = Router::new()
        .route("/health", any(health))
        .route("/healthz", any(health))
        .route("/health_generate", any(health))
        .route("/ping", any(health))
        .route("/ready", any(ready))
        .route("/metrics", any(scrape))
        .route("/cuwake", file("text/html; charset=utf-8", include_str!("page/index.html")))
        .route("/cuwake/page.js", file("text/javascript", include_str!("page/page.js")))
        .route("/cuwake/page.css", file("text/css", include_str!("page/page.css")))
        .merge(operating)
        .merge(using)
        .with_state(shared);
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| {
            access::is_known_origin(origin, &table.config())
        }))
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([RETRY_AFTER])
        .max_age(Duration::from_secs(600));
    // A router's layers run after it has matched the path, so changing the path takes a second router.
    Router::new()
        .fallback_service(routes)
        .layer(RequestBodyTimeoutLayer::new(CLIENT_TIMEOUT))
        .layer(middleware::map_request(trim_trailing_slashes))
        .layer(cors)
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

fn untrimmed(mut request: Request) -> Request {
    if let Some(UntrimmedUri(uri)) = request.extensions_mut().remove() {
        *request.uri_mut() = uri;
    }
    request
}

async fn guard(
    State((table, right)): State<(Arc<ModelTable>, Right)>,
    mut request: Request,
    next: Next,
) -> Response {
    let Err(rejection) = access::check(&mut request, right, &table.config()) else {
        return next.run(request).await;
    };
    let response = rejection.into_response();
    Proxy::log_refusal(&request, response.status());
    response
}

/// axum's `Path` would answer a name that is not UTF-8 with a plain-text 400, where clients expect OpenAI's 404.
fn decoded(name: &str) -> String {
    percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned()
}

async fn proxy(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    shared.proxy.answer(untrimmed(request), None).await
}

/// The longest name that starts the path is the model's, and the rest is for its server.
async fn pass_on(State(shared): State<Arc<Shared>>, request: Request) -> Result<Response, Rejection> {
    let mut request = untrimmed(request);
    let (both, query) = (&request.uri().path()[UPSTREAM.len()..], request.uri().query());
    let ends =
        [both.len()].into_iter().chain(both.rmatch_indices('/').map(|(at, _)| at)).filter(|end| *end < 1024);
    let mut splits =
        ends.filter_map(|end| Some((shared.table.index_of(&decoded(&both[..end]))?, &both[end..])));
    let (model, path) = splits.next().ok_or_else(|| Rejection::no_such_model(both))?;
    let uri = format!(
        "/{}{}",
        path.strip_prefix('/').unwrap_or(path),
        query.map_or(String::new(), |it| format!("?{it}"))
    );
    *request.uri_mut() = uri.parse().map_err(|_| Rejection::malformed("the path is malformed".to_owned()))?;
    Ok(shared.proxy.answer(request, Some(model)).await)
}

async fn act(State(shared): State<Arc<Shared>>, uri: Uri, action: Action) -> Result<Json<Value>, Rejection> {
    let (word, name) = uri.path()["/cuwake/".len()..].split_once('/').unwrap_or_default();
    let model = shared.table.index_of(&decoded(name)).ok_or_else(|| Rejection::no_such_model(name))?;
    shared.table.states()[model].log(format_args!("told to {word}"));
    action.apply(&shared.table, model).await.map(Json)
}

async fn reload(State(shared): State<Arc<Shared>>) -> Result<Json<Value>, Rejection> {
    let changes = shared.in_turn(|shared| shared.reloader.reload()).await?;
    changes.map(|changes| Json(json!(changes))).map_err(|error| Rejection::malformed(format!("{error:#}")))
}

async fn status(State(shared): State<Arc<Shared>>) -> Result<Json<Value>, Rejection> {
    shared.in_turn(|shared| Json(operate::status(&shared.table))).await
}

async fn health(State(shared): State<Arc<Shared>>) -> Json<Value> {
    Json(operate::health(&shared.table))
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, Json<Value>) {
    let health = operate::health(&shared.table);
    (if health["ready"] == true { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}

async fn scrape(State(shared): State<Arc<Shared>>) -> Response {
    shared.exporter.clone().answer(shared.metrics.sheet(&shared.table)).await
}

async fn list_models(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let names = Vec::from_iter(
        shared.table.states().iter().filter(|it| !it.is_removed).flat_map(|it| it.listed_names()),
    );
    let mut seen = std::collections::HashSet::new();
    let entries = names.iter().filter(|name| seen.insert(*name)).filter_map(|name| shared.listing(name));
    Json(json!({ "object": "list", "data": Vec::from_iter(entries) }))
}

async fn show_model(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
) -> Result<Json<Value>, Rejection> {
    if method == Method::DELETE {
        return Err(Rejection::wrong_method("to remove a model, take it out of serve's file and reload"));
    }
    let name = decoded(&uri.path()["/v1/models/".len()..]);
    shared.listing(&name).map(Json).ok_or_else(|| Rejection::no_such_model(&name))
}

impl Shared {
    fn listing(&self, name: &str) -> Option<Value> {
        let model = self.table.index_of(name)?;
        Some(self.table.states()[model].listing(name, self.started))
    }

    async fn in_turn<T: Send + 'static>(self: Arc<Self>, work: fn(&Self) -> T) -> Result<T, Rejection> {
        let turn = self.turn.clone().lock_owned().await;
        let done = tokio::task::spawn_blocking(move || (work(&self), drop(turn)).0).await;
        done.map_err(|_| Rejection::failed("an internal error; please report it".to_owned()))
    }
}
