//! Turns failures into HTTP responses, for the HTTP server's handlers and extractors.

use axum::Json;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tidings_client_core::{Conflict, Error};
use tidings_protocol::Stamp;
use tidings_protocol::keyed::split_key_topic;

use crate::Rejection;

/// A response whose body is `{"error": problem}`.
pub fn error_response(status: StatusCode, problem: impl ToString) -> Response {
    (status, Json(json!({ "error": problem.to_string() }))).into_response()
}

/// The `ETag` header for a stamp or revision, or no header.
pub fn etag(stamp: Option<Stamp>) -> HeaderMap {
    let value = |stamp| format!("\"{stamp}\"").try_into().expect("a stamp is plain text");
    stamp.map(|stamp| (header::ETAG, value(stamp))).into_iter().collect()
}

/// Status 412 with what the condition found, or status 409 with the stamp that the id first got.
fn conflict_response(conflict: &Conflict) -> Response {
    let mut body = json!({ "error": conflict.to_string() });
    let (status, stamp) = match conflict {
        Conflict::Condition { topic, current } => {
            if let Some((_, key)) = split_key_topic(topic) {
                body["key"] = key.into();
                body["revision"] = current.map(|stamp| stamp.to_string()).into();
            } else {
                body["topic"] = topic.as_str().into();
            }
            (StatusCode::PRECONDITION_FAILED, *current)
        }
        Conflict::Id { first } => (StatusCode::CONFLICT, Some(*first)),
        _ => (StatusCode::CONFLICT, None),
    };
    body["stamp"] = stamp.map(|stamp| stamp.to_string()).into();
    (status, etag(stamp), Json(body)).into_response()
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        match self {
            Self::Unauthorized(reason) => (
                [(header::WWW_AUTHENTICATE, r#"Bearer realm="Tidings""#)],
                error_response(StatusCode::UNAUTHORIZED, reason),
            )
                .into_response(),
            Self::Busy(reason) => (
                [(header::RETRY_AFTER, "1")],
                error_response(StatusCode::TOO_MANY_REQUESTS, reason),
            )
                .into_response(),
            Self::NotFound(reason) => error_response(StatusCode::NOT_FOUND, reason),
            Self::Error(Error::Conflict(conflict)) => conflict_response(&conflict),
            Self::Error(error @ Error::Denied(_)) => error_response(StatusCode::FORBIDDEN, error),
            Self::Error(error @ Error::Invalid(_)) => {
                error_response(StatusCode::BAD_REQUEST, error)
            }
            Self::Error(error @ Error::Refused(_)) => {
                error_response(StatusCode::UNPROCESSABLE_ENTITY, error)
            }
            Self::Error(error @ Error::OutcomeUnknown(_)) => {
                error_response(StatusCode::GATEWAY_TIMEOUT, error)
            }
            Self::Error(error) => error_response(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}
