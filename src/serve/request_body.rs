//! Reads a request whole, within the limits, and finds the model that it names.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, EXPECT};
use hyper::http::request::Parts;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::config::Config;
use super::rejection::Rejection;
use crate::telemetry::http::CLIENT_TIMEOUT;

/// How long the rest of a rejected body is read and dropped. A client that is cut off may never see the answer.
const LINGER: Duration = Duration::from_secs(5);

pub struct BodyReader {
    max_body: u64,
    max_buffered: u64,
    /// A permit for each byte.
    room: Arc<Semaphore>,
}

/// It is kept until the answer begins, so that it can be sent again.
pub struct BufferedRequest {
    pub head: Parts,
    pub body: Bytes,
    _room: Option<OwnedSemaphorePermit>,
}

impl BodyReader {
    pub fn new(config: &Config) -> Self {
        let max_buffered = config.max_buffered();
        Self {
            max_body: config.max_body,
            max_buffered,
            room: Arc::new(Semaphore::new(max_buffered as usize)),
        }
    }

    pub async fn read(&self, request: hyper::Request<Incoming>) -> Result<BufferedRequest, Rejection> {
        let (head, mut rest) = request.into_parts();
        let is_too_large = rest.size_hint().lower() > self.max_body;
        let read = if is_too_large {
            Err(Rejection::too_large(self.max_body))
        } else {
            self.collect(&mut rest).await
        };
        // Reading would tell a client that asks first to go ahead.
        if read.is_err() && !(is_too_large && head.headers.contains_key(EXPECT)) {
            tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = rest.frame().await {} }));
        }
        read.map(|(body, _room)| BufferedRequest { head, body, _room })
    }

    async fn collect(&self, rest: &mut Incoming) -> Result<(Bytes, Option<OwnedSemaphorePermit>), Rejection> {
        let (mut body, mut room) = (Vec::new(), None::<OwnedSemaphorePermit>);
        while let Some(frame) =
            timeout(CLIENT_TIMEOUT, rest.frame()).await.map_err(|_| Rejection::too_slow())?
        {
            let frame =
                frame.map_err(|error| Rejection::malformed(format!("cannot read the request: {error}")))?;
            let Some(bytes) = frame.data_ref() else { continue };
            if (body.len() + bytes.len()) as u64 > self.max_body {
                return Err(Rejection::too_large(self.max_body));
            }
            let more = self.room.clone().try_acquire_many_owned(bytes.len() as u32);
            let more = more.map_err(|_| Rejection::buffers_full(self.max_buffered))?;
            match &mut room {
                Some(room) => room.merge(more),
                None => room = Some(more),
            }
            body.extend_from_slice(bytes);
        }
        Ok((body.into(), room))
    }
}

impl BufferedRequest {
    /// From a JSON body, a form's field or the query.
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
