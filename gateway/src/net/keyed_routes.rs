//! The HTTP routes that store samples, keys and schedules, and those that read keys and schedules.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::Response;
use axum::routing::{get, post};
use bytes::Bytes;
use tidings_client_core::Error;
use tidings_protocol::memory::Lease;

use super::errors::error_response;
use super::login::Login;
use super::replies::response_of;
use super::router_state::RouterState;
use crate::{HttpRequest, KeyedHeaders, ReadRoute, Rejection, WriteRoute};

type KeyPath = Path<(String, String)>;

pub fn routes() -> Router<Arc<RouterState>> {
    let key = get(async |Path((bucket, key)): KeyPath, call: Call| {
        call.read(ReadRoute::Key(bucket, key)).await
    })
    .put(async |Path((bucket, key)): KeyPath, call: Call, request: Request| {
        call.write(WriteRoute::Put(bucket, key), request).await
    })
    .delete(async |Path((bucket, key)): KeyPath, call: Call, request: Request| {
        call.write(WriteRoute::Delete(bucket, key), request).await
    });
    let keys = get(async |Path(bucket): Path<String>, call: Call| {
        call.read(ReadRoute::Keys(bucket)).await
    });
    let schedule = get(async |Path(name): Path<String>, call: Call| {
        call.read(ReadRoute::Schedule(name)).await
    })
    .delete(async |Path(name): Path<String>, call: Call, request: Request| {
        call.write(WriteRoute::CancelSchedule(name), request).await
    });
    let transaction = post(async |call: Call, request: Request| {
        call.write(WriteRoute::Transaction, request).await
    });
    let publish = post(async |Path(topic): Path<String>, call: Call, request: Request| {
        call.publish(topic, request).await
    });
    Router::new()
        .route("/v1/publish/{*topic}", publish)
        .route("/v1/kv/{bucket}", keys)
        .route("/v1/kv/{bucket}/{*key}", key)
        .route("/v1/graphs", get(async |call: Call| call.read(ReadRoute::Graphs).await))
        .route("/v1/transaction", transaction)
        .route("/v1/schedules", get(async |call: Call| call.read(ReadRoute::Schedules).await))
        .route("/v1/schedules/{*name}", schedule)
}

/// An axum extractor of what all these routes take from a request's head.
struct Call {
    state: Arc<RouterState>,
    login: Login,
    headers: KeyedHeaders,
}

impl FromRequestParts<Arc<RouterState>> for Call {
    type Rejection = Rejection;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<RouterState>,
    ) -> Result<Self, Rejection> {
        let login = Login::from_request_parts(parts, state).await?;
        Ok(Self { state: state.clone(), login, headers: keyed_headers(&parts.headers)? })
    }
}

impl Call {
    async fn read(self, route: ReadRoute) -> Response {
        let Self { state, login: Login(login, query), headers } = self;
        let request = HttpRequest::Read { route, query, headers };
        response_of(state.events.open(login, Some(request.into())).await).await
    }

    async fn publish(self, topic: String, request: Request) -> Response {
        let Self { state, login: Login(login, query), headers } = self;
        let (content_type, payload, lease) = match read_upload(&state, request).await {
            Ok(upload) => upload,
            Err(response) => return response,
        };
        let request = HttpRequest::Publish { topic, query, content_type, headers, payload, lease };
        response_of(state.events.open(login, Some(request.into())).await).await
    }

    async fn write(self, route: WriteRoute, request: Request) -> Response {
        let Self { state, login: Login(login, query), headers } = self;
        let (content_type, payload, lease) = match read_upload(&state, request).await {
            Ok(upload) => upload,
            Err(response) => return response,
        };
        let request = HttpRequest::Write { route, query, content_type, headers, payload, lease };
        response_of(state.events.open(login, Some(request.into())).await).await
    }
}

/// Reads a request's `Content-Type` and its whole body, within the memory budget.
async fn read_upload(
    state: &RouterState,
    request: Request,
) -> Result<(Option<String>, Bytes, Option<Lease>), Response> {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let content_type = content_type.map(|value| String::from_utf8_lossy(value.as_bytes()).into());
    match state.uploads.read_body(request.into_body()).await {
        Ok((payload, lease)) => Ok((content_type, payload, Some(lease))),
        Err((status, problem)) => Err(error_response(status, problem)),
    }
}

fn keyed_headers(headers: &HeaderMap) -> Result<KeyedHeaders, Error> {
    // A client that sends this header relies on it, so its request is refused rather than carried out.
    if headers.contains_key(header::IF_UNMODIFIED_SINCE) {
        return Err(Error::Invalid(
            "If-Unmodified-Since is not supported, so nothing was done; use If-Match".into(),
        ));
    }
    if headers.get_all("idempotency-key").iter().count() > 1 {
        return Err(Error::Invalid("Idempotency-Key is given more than once".into()));
    }
    let joined = |name: &str| {
        let mut values = Vec::new();
        for value in headers.get_all(name) {
            let text = str::from_utf8(value.as_bytes());
            values.push(text.map_err(|_| Error::Invalid(format!("{name} is not UTF-8 text")))?);
        }
        Ok::<_, Error>((!values.is_empty()).then(|| values.join(",")))
    };
    Ok(KeyedHeaders {
        idempotency_key: joined("Idempotency-Key")?,
        if_match: joined("If-Match")?,
        if_none_match: joined("If-None-Match")?,
    })
}
