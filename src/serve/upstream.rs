//! The HTTP client that sends requests to the model servers, and streams their responses back.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::response::Response;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::health::Failure;
use super::instance::Instance;
use super::model_table::{ModelTable, RequestGuard};
use super::request_body::BufferedRequest;

/// How long an idle connection is kept. It is below uvicorn's 5 s, so that none is reused just as the server closes it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// From when a dying server closes one socket until it has closed them all.
const TIME_TO_CLOSE: Duration = Duration::from_millis(20);
/// Of an answer that serve reads itself.
const MOST_BYTES: usize = 1 << 20;
/// A model for embeddings only reads tokens.
const VLLM_TOKENS: [&str; 2] = ["vllm:generation_tokens_total", "vllm:prompt_tokens_total"];
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone)]
pub struct Upstream(Client<HttpConnector, Full<Bytes>>);

/// A response whose head and first body frame have arrived. Nothing goes to the client before that, so the request
/// can still be sent again if the model dies.
pub struct StartedResponse {
    pub response: hyper::Response<Incoming>,
    first: Option<Frame<Bytes>>,
}

pub struct NoResponse {
    /// False if the model cannot have seen the request.
    pub was_sent: bool,
    pub cause: anyhow::Error,
}

fn url(authority: &str, path: &str) -> Result<Uri, hyper::http::Error> {
    Uri::builder().scheme("http").authority(authority).path_and_query(path).build()
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let names = listed.flat_map(|list| list.split(',')).chain(HOP_BY_HOP);
    let names: Vec<HeaderName> = names.filter_map(|name| name.trim().parse().ok()).collect();
    names.iter().for_each(|name| _ = headers.remove(name));
}

impl Upstream {
    pub fn new() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut builder = Client::builder(TokioExecutor::new());
        Self(builder.pool_timer(TokioTimer::new()).pool_idle_timeout(KEEP_ALIVE).build(connector))
    }

    pub async fn check_health(&self, instance: &Instance, path: &str) -> Result<(), Failure> {
        let failure = |is_silent, what: String| Failure {
            cause: format!("http://{}{path} {what}", instance.authority),
            is_silent,
        };
        let ask = async { anyhow::Ok(self.0.get(url(&instance.authority, path)?).await?.status()) };
        match tokio::time::timeout(HEALTH_TIMEOUT, ask).await {
            Ok(Ok(status)) if status.is_success() => Ok(()),
            Ok(Ok(status)) => Err(failure(false, format!("answers {status}"))),
            Ok(Err(error)) => Err(failure(false, format!("does not answer: {error:#}"))),
            Err(_) => Err(failure(true, format!("does not answer within {HEALTH_TIMEOUT:?}"))),
        }
    }

    /// The status and the body of a short answer.
    pub async fn call(
        &self,
        request: Request<Full<Bytes>>,
        limit: Duration,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let call = async {
            let (head, body) = self.0.request(request).await?.into_parts();
            let body = Limited::new(body, MOST_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
            Ok((head.status, body.to_bytes()))
        };
        tokio::time::timeout(limit, call).await?
    }

    async fn get(
        &self,
        instance: &Instance,
        path: &str,
        key: Option<&HeaderValue>,
    ) -> Option<(StatusCode, Bytes)> {
        let mut request = Request::get(url(&instance.authority, path).ok()?).body(Full::default()).ok()?;
        request.headers_mut().extend(key.map(|key| (header::AUTHORIZATION, key.clone())));
        self.call(request, HEALTH_TIMEOUT).await.ok()
    }

    /// How many tokens vLLM has read and made. SGLang counts them only when a request ends.
    pub async fn count_tokens(&self, instance: &Instance) -> Option<u64> {
        let (_, metrics) = self.get(instance, "/metrics", None).await?;
        let counters = str::from_utf8(&metrics)
            .ok()?
            .lines()
            .filter(|line| VLLM_TOKENS.iter().any(|name| line.starts_with(name)));
        counters
            .filter_map(|line| Some(line.rsplit(' ').next()?.parse::<f64>().ok()? as u64))
            .reduce(u64::wrapping_add)
    }

    /// Notes what the server's `/v1/models` lists. Not every server has one, and some show it only with a client's `key`.
    pub async fn learn_models(
        &self,
        table: &ModelTable,
        model: usize,
        instance: &Instance,
        key: Option<&HeaderValue>,
    ) {
        #[derive(Deserialize)]
        struct List {
            data: Vec<Map<String, Value>>,
        }
        let Some((status, body)) = self.get(instance, "/v1/models", key).await else { return };
        instance
            .hides_its_list
            .store([StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status), Relaxed);
        if let (true, Ok(List { data })) = (status.is_success(), serde_json::from_slice(&body)) {
            table.states()[model].learn(data);
        }
    }

    pub async fn send(
        &self,
        instance: &Instance,
        buffered: &BufferedRequest,
    ) -> Result<StartedResponse, NoResponse> {
        let no_response = |was_sent, cause| NoResponse { was_sent, cause };
        let mut request = Request::new(Full::new(buffered.body.clone()));
        let path = buffered.head.uri.path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            url(&instance.authority, path).map_err(|error| no_response(false, error.into()))?;
        *request.method_mut() = buffered.head.method.clone();
        *request.headers_mut() = buffered.head.headers.clone();
        strip_hop_by_hop(request.headers_mut());
        // hyper sets the length from the buffered body. A chunked request may have stated a wrong one.
        request.headers_mut().remove(header::CONTENT_LENGTH);
        // Another host may route by it.
        if instance.is_external() {
            request.headers_mut().remove(header::HOST);
        }

        let mut response =
            self.0.request(request).await.map_err(|error| no_response(!error.is_connect(), error.into()))?;
        let first = response.frame().await.transpose().map_err(|error| no_response(true, error.into()))?;
        Ok(StartedResponse { response, first })
    }
}

impl StartedResponse {
    pub fn first_bytes(&self) -> &[u8] {
        self.first.as_ref().and_then(Frame::data_ref).map_or(&[], |bytes| bytes)
    }

    /// The request counts as in flight until the body ends or the client disconnects. `is_work` if it shows that
    /// the model is healthy.
    pub fn relay(self, guard: RequestGuard, instance: Arc<Instance>, is_work: bool) -> Response {
        let Self { response, first } = self;
        let ends_by_closing = response.body().size_hint().exact().is_none()
            && !response.headers().contains_key(header::TRANSFER_ENCODING);
        let has_died = ends_by_closing.then(|| Box::pin(has_died(instance.clone())) as _);
        let worker = is_work.then_some(instance);
        let mut response =
            response.map(|rest| axum::body::Body::new(RelayedBody { first, rest, has_died, guard, worker }));
        strip_hop_by_hop(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        response
    }
}

async fn has_died(instance: Arc<Instance>) -> bool {
    tokio::time::sleep(TIME_TO_CLOSE).await;
    instance.is_dead().await
}

struct RelayedBody {
    first: Option<Frame<Bytes>>,
    rest: Incoming,
    /// For a body that ends where the connection does, which is also how one ends whose server has died.
    has_died: Option<Pin<Box<dyn Future<Output = bool> + Send>>>,
    guard: RequestGuard,
    worker: Option<Arc<Instance>>,
}

impl Body for RelayedBody {
    type Data = Bytes;
    type Error = BoxError;

    /// An error cuts the client's connection, so that the client cannot take a partial response for a complete one.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut frame = match self.first.take() {
            Some(first) => Some(Ok(first)),
            None => ready!(Pin::new(&mut self.rest).poll_frame(context)).map(|frame| Ok(frame?)),
        };
        if let (None, Some(has_died)) = (&frame, &mut self.has_died) {
            frame = ready!(has_died.as_mut().poll(context)).then(|| Err("the model has died".into()));
            self.has_died = None;
        }
        match frame {
            Some(Err(_)) => self.guard.report_failure(),
            _ => _ = self.worker.as_ref().map(|instance| instance.answered.fetch_add(1, Relaxed)),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_end_stream()
    }
}
