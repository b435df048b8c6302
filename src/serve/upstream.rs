//! The HTTP client that sends requests to the model servers, and streams their responses back.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::ensure;
use axum::response::Response;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderName};
use hyper::{Request, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use super::model_table::RequestGuard;
use super::request_body::BufferedRequest;

/// How long an idle connection is kept. It is below uvicorn's 5 s, so that none is reused just as the server closes it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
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

fn local(port: u16, path: &str) -> Result<Uri, hyper::http::Error> {
    Uri::builder().scheme("http").authority(format!("127.0.0.1:{port}")).path_and_query(path).build()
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
        let mut builder = Client::builder(TokioExecutor::new());
        Self(builder.pool_timer(TokioTimer::new()).pool_idle_timeout(KEEP_ALIVE).build(connector))
    }

    pub async fn check_health(&self, port: u16, path: &str) -> anyhow::Result<()> {
        let url = local(port, path)?;
        let ask = async { anyhow::Ok(tokio::time::timeout(HEALTH_TIMEOUT, self.0.get(url.clone())).await??) };
        let status = anyhow::Context::with_context(ask.await, || format!("{url} does not answer"))?.status();
        ensure!(status.is_success(), "{url} answers {status}");
        Ok(())
    }

    pub async fn send(&self, port: u16, buffered: &BufferedRequest) -> Result<StartedResponse, NoResponse> {
        let no_response = |was_sent, cause| NoResponse { was_sent, cause };
        let mut request = Request::new(Full::new(buffered.body.clone()));
        let path = buffered.head.uri.path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = local(port, path).map_err(|error| no_response(false, error.into()))?;
        *request.method_mut() = buffered.head.method.clone();
        *request.headers_mut() = buffered.head.headers.clone();
        strip_hop_by_hop(request.headers_mut());
        // hyper sets the length from the buffered body. A chunked request may have stated a wrong one.
        request.headers_mut().remove(header::CONTENT_LENGTH);

        let mut response =
            self.0.request(request).await.map_err(|error| no_response(!error.is_connect(), error.into()))?;
        let first = response.frame().await.transpose().map_err(|error| no_response(true, error.into()))?;
        Ok(StartedResponse { response, first })
    }
}

impl StartedResponse {
    /// The request counts as in flight until the body ends or the client disconnects.
    pub fn relay(self, guard: RequestGuard) -> Response {
        let Self { response, first } = self;
        let mut response = response.map(|rest| axum::body::Body::new(RelayedBody { first, rest, guard }));
        strip_hop_by_hop(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        response
    }
}

struct RelayedBody {
    first: Option<Frame<Bytes>>,
    rest: Incoming,
    guard: RequestGuard,
}

impl Body for RelayedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    /// An error cuts the client's connection, so that the client cannot take a partial response for a complete one.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = match self.first.take() {
            Some(first) => Some(Ok(first)),
            None => ready!(Pin::new(&mut self.rest).poll_frame(context)),
        };
        if matches!(frame, Some(Err(_))) {
            self.guard.report_failure();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_end_stream()
    }
}
