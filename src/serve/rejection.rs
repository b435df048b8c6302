//! The errors that serve itself answers with, in OpenAI's JSON format.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::abi::units::Bytes;

#[derive(Debug)]
pub struct Rejection {
    status: StatusCode,
    code: &'static str,
    message: String,
    retry_after: Option<Duration>,
}

impl Rejection {
    fn new(status: StatusCode, code: &'static str, message: String) -> Self {
        Self { status, code, message, retry_after: None }
    }

    fn with_retry_after(self, retry_after: Duration) -> Self {
        Self { retry_after: Some(retry_after), ..self }
    }

    pub fn malformed(message: String) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn no_such_model(name: &str) -> Self {
        let name: String = name.chars().take(200).collect();
        Self::new(
            StatusCode::NOT_FOUND,
            "model_not_found",
            format!("there is no model {name:?}; /v1/models lists them"),
        )
    }

    pub fn too_slow(how: &str) -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", format!("the request's body {how}"))
    }

    pub fn unauthorized(message: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message.to_owned())
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message.to_owned())
    }

    pub fn wrong_method(message: &str) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message.to_owned())
    }

    pub fn conflict(message: String) -> Self {
        Self::new(StatusCode::CONFLICT, "conflict", message)
    }

    pub fn too_large(limit: u64) -> Self {
        let message = format!("the request is larger than max_body, which is {}", Bytes(limit));
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub fn queue_full(name: &str, limit: usize) -> Self {
        let message = format!("{limit} requests wait for {name} already, which is max_queue; try again soon");
        Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message).with_retry_after(Duration::ZERO)
    }

    pub fn buffers_full(limit: u64) -> Self {
        let message = format!("the requests that have no answer yet fill {}; try again soon", Bytes(limit));
        Self::new(StatusCode::TOO_MANY_REQUESTS, "buffers_full", message).with_retry_after(Duration::ZERO)
    }

    pub fn failed(message: String) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "model_failed", message)
    }

    pub fn unavailable(message: String, retry_after: Duration) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", message).with_retry_after(retry_after)
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let parameter = (self.status == StatusCode::NOT_FOUND).then_some("model");
        let error = json!({ "message": self.message, "type": kind, "param": parameter, "code": self.code });
        let mut response = (self.status, Json(json!({ "error": error }))).into_response();
        if let Some(time) = self.retry_after {
            response.headers_mut().insert(RETRY_AFTER, (time.as_secs() + 1).into());
        }
        response
    }
}
