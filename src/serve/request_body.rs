//! Buffers a request's body within the budget that all requests share.

use std::collections::BTreeMap;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use axum::http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Frame;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tower_http::timeout::TimeoutError;

use super::config::Config;
use super::rejection::Rejection;
use crate::abi::units::MIB;

/// How long the rest of a rejected body is read and discarded.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);
/// When the budget is spent, an upload that has taken this long is cut for a new one.
const SLOW_UPLOAD: Duration = Duration::from_secs(2);
/// Bodies up to this size may use a tenth more than the budget, so that large ones cannot shut them out.
const SMALL_BODY: u64 = MIB;

#[derive(Default)]
pub struct BodyReader {
    buffered: Arc<AtomicU64>,
    /// Those that are still arriving and hold memory, oldest first. Dropping the sender cuts one.
    uploads: Mutex<BTreeMap<(Instant, u64), oneshot::Sender<()>>>,
    next_id: AtomicU64,
}

/// A request with its whole body. It is kept until the response begins, so that it can be sent again.
pub struct BufferedRequest {
    pub head: Parts,
    pub body: Bytes,
    _share: Share,
}

/// Of the budget.
struct Share {
    buffered: Arc<AtomicU64>,
    bytes: u64,
}

impl Share {
    fn grow(&mut self, more: u64, budget: u64) -> bool {
        let limit = budget + if self.bytes + more <= SMALL_BODY { budget / 10 } else { 0 };
        let has_grown =
            self.buffered.fetch_update(Relaxed, Relaxed, |all| Some(all + more).filter(|all| *all <= limit));
        has_grown.inspect(|_| self.bytes += more).is_ok()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.buffered.fetch_sub(self.bytes, Relaxed);
    }
}

/// An entry in `BodyReader::uploads`.
struct Upload<'a>(&'a BodyReader, (Instant, u64));

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.0.uploads.lock().remove(&self.1);
    }
}

/// A body that is still read and discarded for a while if it is dropped before its end. Closing the connection on a
/// client that is still sending could keep it from ever seeing the error response.
struct DiscardOnDrop {
    body: Body,
    client_is_sending: bool,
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
    pub async fn read(&self, request: Request, config: &Config) -> Result<BufferedRequest, Rejection> {
        self.read_within(request, config.max_body, config.max_buffered()).await
    }

    async fn read_within(
        &self,
        request: Request,
        max_body: u64,
        budget: u64,
    ) -> Result<BufferedRequest, Rejection> {
        let (head, body) = request.into_parts();
        // With `Expect: 100-continue` the client sends nothing until the first read, which tells it to go ahead.
        let mut rest = DiscardOnDrop { body, client_is_sending: !head.headers.contains_key(EXPECT) };
        // A chunked body's Content-Length means nothing.
        let stated =
            head.headers.get(CONTENT_LENGTH).filter(|_| !head.headers.contains_key(TRANSFER_ENCODING));
        if stated.and_then(|length| length.to_str().ok()?.parse().ok()) > Some(max_body) {
            return Err(Rejection::too_large(max_body));
        }
        let (mut body, mut share) = (Vec::new(), Share { buffered: self.buffered.clone(), bytes: 0 });
        let upload = Upload(self, (Instant::now(), self.next_id.fetch_add(1, Relaxed)));
        let (cut, mut is_cut) = oneshot::channel();
        let mut cut = Some(cut);
        loop {
            let frame = tokio::select! {
                biased;
                _ = &mut is_cut => return Err(Rejection::too_slow("was so slow that its memory went to others")),
                frame = rest.frame() => frame.transpose().map_err(|error| rejection_for(&error))?,
            };
            let Some(frame) = frame else {
                return Ok(BufferedRequest { head, body: body.into(), _share: share });
            };
            let Some(bytes) = frame.data_ref() else { continue };
            if (body.len() + bytes.len()) as u64 > max_body {
                return Err(Rejection::too_large(max_body));
            }
            while !share.grow(bytes.len() as u64, budget) {
                let is_slow = |key: &(Instant, u64)| key.0.elapsed() > SLOW_UPLOAD && *key < upload.1;
                let oldest =
                    self.uploads.lock().first_entry().filter(|it| is_slow(it.key())).map(|it| it.remove());
                drop(oldest.ok_or_else(|| Rejection::buffers_full(budget))?);
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            body.extend_from_slice(bytes);
            self.uploads.lock().extend(cut.take().map(|cut| (upload.1, cut)));
        }
    }
}

/// The router's stall timeout shows up here, as an error from the body.
fn rejection_for(error: &(dyn Error + 'static)) -> Rejection {
    match std::iter::successors(Some(error), |&error| error.source()).any(|cause| cause.is::<TimeoutError>())
    {
        true => Rejection::too_slow("has stalled"),
        false => Rejection::malformed(format!("cannot read the request: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::response::IntoResponse;
    use futures_util::{StreamExt, stream};
    use tower_http::timeout::TimeoutBody;

    use super::*;

    async fn status_of(reader: &BodyReader, body: Body) -> u16 {
        reader.read_within(Request::new(body), 100, 10).await.map(drop).into_response().status().as_u16()
    }

    fn endless(start: &'static str) -> Body {
        Body::from_stream(stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending()))
    }

    #[tokio::test]
    async fn a_stalled_body_is_a_408() {
        let body = Body::new(TimeoutBody::new(Duration::from_millis(1), endless("")));
        assert_eq!(status_of(&BodyReader::default(), body).await, 408);
    }

    #[tokio::test]
    async fn requests_share_one_budget_until_they_are_dropped() {
        let reader = BodyReader::default();
        let first = reader.read_within(Request::new("123456".into()), 100, 10).await.unwrap();
        assert_eq!(status_of(&reader, "123456".into()).await, 429);
        drop(first);
        assert_eq!(status_of(&reader, "123456".into()).await, 200);
    }

    #[tokio::test]
    async fn a_slow_upload_gives_its_memory_up_to_a_new_request() {
        let reader = BodyReader::default();
        let later = async {
            tokio::time::sleep(SLOW_UPLOAD + Duration::from_millis(100)).await;
            status_of(&reader, "123456".into()).await
        };
        assert_eq!(tokio::join!(status_of(&reader, endless("123456")), later), (408, 200));
    }
}
