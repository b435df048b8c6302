//! Buffers a request's body within the budget that all requests share, and finds the model that it names.

use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, EXPECT, TRANSFER_ENCODING};
use axum::http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError};
use hyper::body::Frame;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_http::timeout::TimeoutError;

use super::config::Config;
use super::rejection::Rejection;

/// How long the rest of a rejected body is read and discarded.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

pub struct BodyReader {
    max_body: u64,
    max_buffered: u64,
    /// One permit for each byte that may still be buffered.
    budget: Arc<Semaphore>,
}

/// A request with its whole body. It is kept until the response begins, so that it can be sent again.
pub struct BufferedRequest {
    pub head: Parts,
    pub body: Bytes,
    _permits: Option<OwnedSemaphorePermit>,
}

/// A body that is still read and discarded for a while if it is dropped before its end. Closing the connection on a
/// client that is still sending could keep it from ever seeing the error response.
struct DiscardOnDrop {
    body: Body,
    client_is_sending: bool,
}

/// Must run before the body limit, which drops a body that is too large.
pub async fn prepare(mut request: Request) -> Request {
    // A chunked body's Content-Length means nothing, but the body limit would enforce it.
    if request.headers().contains_key(TRANSFER_ENCODING) {
        request.headers_mut().remove(CONTENT_LENGTH);
    }
    // With `Expect: 100-continue` the client sends nothing until the first read, which tells it to go ahead.
    let client_is_sending = !request.headers().contains_key(EXPECT);
    request.map(|body| Body::new(DiscardOnDrop { body, client_is_sending }))
}

impl HttpBody for DiscardOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        self.client_is_sending = true;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.client_is_sending = matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }
}

impl Drop for DiscardOnDrop {
    fn drop(&mut self) {
        if self.client_is_sending {
            let mut rest = std::mem::take(&mut self.body);
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            tokio::spawn(async { tokio::time::timeout(DISCARD_TIMEOUT, discard).await });
        }
    }
}

impl BodyReader {
    pub fn new(config: &Config) -> Self {
        let max_buffered = config.max_buffered();
        Self {
            max_body: config.max_body,
            max_buffered,
            budget: Arc::new(Semaphore::new(max_buffered as usize)),
        }
    }

    pub async fn read(&self, request: Request) -> Result<BufferedRequest, Rejection> {
        let (head, mut rest) = request.into_parts();
        let (mut body, mut permits) = (Vec::new(), None::<OwnedSemaphorePermit>);
        while let Some(frame) = rest.frame().await {
            let frame = frame.map_err(|error| self.rejection_for(&error))?;
            let Some(bytes) = frame.data_ref() else { continue };
            let more = self.budget.clone().try_acquire_many_owned(bytes.len() as u32);
            let more = more.map_err(|_| Rejection::buffers_full(self.max_buffered))?;
            match &mut permits {
                Some(permits) => permits.merge(more),
                None => permits = Some(more),
            }
            body.extend_from_slice(bytes);
        }
        Ok(BufferedRequest { head, body: body.into(), _permits: permits })
    }

    /// The router's body limit and stall timeout both show up here, as errors from the body.
    fn rejection_for(&self, error: &(dyn Error + 'static)) -> Rejection {
        let causes = || std::iter::successors(Some(error), |&error| error.source());
        if causes().any(|cause| cause.is::<LengthLimitError>()) {
            Rejection::too_large(self.max_body)
        } else if causes().any(|cause| cause.is::<TimeoutError>()) {
            Rejection::too_slow()
        } else {
            Rejection::malformed(format!("cannot read the request: {error}"))
        }
    }
}

impl BufferedRequest {
    /// The model's name, from a JSON body, a multipart form or the query.
    pub async fn model(&self) -> Result<Option<String>, Rejection> {
        #[derive(Deserialize)]
        struct Named {
            model: Option<String>,
        }
        let content_type = self.head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let in_body = match multer::parse_boundary(content_type.unwrap_or_default()) {
            _ if self.body.is_empty() => Ok(None),
            Ok(boundary) => self.model_in_form(boundary).await.map_err(|error| error.to_string()),
            Err(_) => serde_json::from_slice(&self.body)
                .map(|Named { model }| model)
                .map_err(|error| error.to_string()),
        };
        let in_query = || {
            let mut pairs = form_urlencoded::parse(self.head.uri.query()?.as_bytes());
            pairs.find(|(key, _)| key == "model").map(|(_, name)| name.into_owned())
        };
        match in_body {
            Ok(name) => Ok(name.filter(|name| !name.is_empty()).or_else(in_query)),
            Err(why) => in_query()
                .map(Some)
                .ok_or_else(|| Rejection::malformed(format!("cannot read the request's model: {why}"))),
        }
    }

    async fn model_in_form(&self, boundary: String) -> multer::Result<Option<String>> {
        let mut form = multer::Multipart::new(
            futures_util::stream::iter([Ok::<_, Infallible>(self.body.clone())]),
            boundary,
        );
        while let Some(field) = form.next_field().await? {
            if field.name() == Some("model") {
                return field.text().await.map(Some);
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use tower_http::timeout::TimeoutBody;

    use super::*;

    fn reader(max_buffered: u64) -> BodyReader {
        BodyReader { max_body: 100, max_buffered, budget: Arc::new(Semaphore::new(max_buffered as usize)) }
    }

    async fn status_of(reader: &BodyReader, body: Body) -> u16 {
        reader.read(Request::new(body)).await.map(drop).into_response().status().as_u16()
    }

    #[tokio::test]
    async fn a_stalled_body_is_a_408() {
        let stalled = Body::from_stream(futures_util::stream::pending::<Result<Bytes, Infallible>>());
        let body = Body::new(TimeoutBody::new(Duration::from_millis(1), stalled));
        assert_eq!(status_of(&reader(10), body).await, 408);
    }

    #[tokio::test]
    async fn requests_share_one_budget_until_they_are_dropped() {
        let reader = reader(10);
        let first = reader.read(Request::new("123456".into())).await.unwrap();
        assert_eq!(status_of(&reader, "123456".into()).await, 429);
        drop(first);
        assert_eq!(status_of(&reader, "123456".into()).await, 200);
    }
}
