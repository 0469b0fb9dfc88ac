//! Turns the core's reply to a publish, a keyed write or a read into an HTTP response.

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::errors::etag;
use super::socket_handle::SocketHandle;
use crate::{ContentHead, Reply};

/// Any user who may write a key chooses its bytes and its media type, and they are served from the
/// dashboard's origin. So a browser must save a value rather than show it, give it no origin and no
/// script if it does show it, and let no other site embed it.
const VALUE_HEADERS: [(&str, &str); 3] = [
    ("content-disposition", "attachment"),
    ("content-security-policy", "sandbox; default-src 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
];

/// Waits for the core's reply to the request on `handle`.
pub async fn response_of(handle: SocketHandle) -> Response {
    match handle.response().await {
        Ok(Reply::Ok) => handle.into_body().into_response(),
        Ok(Reply::Published(stamp)) => {
            Json(json!({ "stamp": stamp.map(|stamp| stamp.to_string()) })).into_response()
        }
        Ok(Reply::Written(stamp, body)) => (etag(stamp), Json(body)).into_response(),
        Ok(Reply::NoContent(stamp)) => (StatusCode::NO_CONTENT, etag(stamp)).into_response(),
        Ok(Reply::NotModified(revision)) => {
            (StatusCode::NOT_MODIFIED, etag(Some(revision))).into_response()
        }
        Ok(Reply::Content(head)) => content_response(head, handle.into_body()),
        Err(rejection) => rejection.into_response(),
    }
}

fn content_response(head: ContentHead, body: Body) -> Response {
    let mut headers: HeaderMap = etag(head.revision);
    // An attribute may hold text that no header can.
    let media_type = head.media_type.and_then(|text| HeaderValue::try_from(text).ok());
    let media_type = media_type.unwrap_or(HeaderValue::from_static("application/octet-stream"));
    headers.insert(header::CONTENT_TYPE, media_type);
    headers.insert(header::CONTENT_LENGTH, head.bytes.into());
    if let Some(expires) = head.expires {
        let expires = expires.to_string().try_into().expect("a time is plain text");
        headers.insert("tidings-expires", expires);
    }
    if head.revision.is_some() {
        for (name, value) in VALUE_HEADERS {
            headers.insert(name, HeaderValue::from_static(value));
        }
    }
    (headers, body).into_response()
}
