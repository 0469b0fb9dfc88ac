//! The HTTP server on the socket thread: its routes, and the middleware that every request passes.
//!
//! The acceptor gives it connections. A handler only reads its request, opens a socket to the gateway's
//! core for it, and turns what the core responds into an HTTP response.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Request, State, WebSocketUpgrade};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tidings_client_core::Error;
use tidings_protocol::Limits;
use tidings_protocol::access::LoginAttempt;
use tidings_protocol::memory::MemoryBudget;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;

use super::connection_info::ConnectionInfo;
use super::errors::error_response;
use super::login::Login;
use super::origin_guard::OriginGuard;
use super::router_state::RouterState;
use super::socket_handle::EventSender;
use super::uploads::Uploads;
use super::websocket::upgrade_to_mqtt;
use super::{dashboard, keyed_routes};
use crate::{HttpRequest, Rejection};

const ROUTES_HELP: &str = "there are only the dashboard at /, POST /v1/publish/TOPIC, /v1/transaction and /v1/token, GET /v1/subscribe, /v1/kv/BUCKET, /v1/schedules, /v1/overview, /metrics and /ready, GET, PUT and DELETE /v1/kv/BUCKET/KEY, GET and DELETE /v1/schedules/NAME, and the WebSocket /mqtt";
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 128 << 10;

/// Serves the HTTP and HTTPS listeners.
pub struct HttpServer {
    routes: Router,
    state: Arc<RouterState>,
}

impl HttpServer {
    pub fn new(
        events: Arc<EventSender>,
        guard: OriginGuard,
        limits: &Limits,
        memory: &MemoryBudget,
    ) -> Self {
        let state = Arc::new(RouterState {
            events,
            guard,
            limits: *limits,
            uploads: Uploads::new(limits, memory),
        });
        let routes = Router::new()
            .merge(keyed_routes::routes())
            .route("/v1/subscribe", get(subscribe))
            .route(
                "/mqtt",
                get(async || error_response(StatusCode::BAD_REQUEST, "MQTT needs a WebSocket")),
            )
            .route("/ready", get(ready))
            .route("/metrics", get(metrics))
            .route("/v1/overview", get(overview))
            .route("/v1/token", post(token))
            .merge(dashboard::routes())
            .method_not_allowed_fallback(async || {
                error_response(StatusCode::METHOD_NOT_ALLOWED, ROUTES_HELP)
            })
            .fallback(async || error_response(StatusCode::NOT_FOUND, ROUTES_HELP));
        let routes = routes.layer(middleware::from_fn_with_state(state.clone(), guard_and_upgrade));
        Self { routes: routes.with_state(state.clone()), state }
    }

    /// Serves one connection, which arrived at the address `local`, until it closes or is upgraded.
    pub async fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: Box<LoginAttempt>,
        local: SocketAddr,
        permit: OwnedSemaphorePermit,
    ) {
        let (stream, meter) = self.state.uploads.meter(stream);
        let routes = TowerToHyperService::new(self.routes.clone());
        let connection = ConnectionInfo { login, local, meter, permit: permit.into() };
        let service = hyper::service::service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(connection.clone());
            hyper::service::Service::call(&routes, request)
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES);
        if let Err(error) =
            builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await
        {
            tracing::debug!("an HTTP connection failed: {error}");
        }
    }
}

/// The middleware around every route. It checks the host and origin, responds to CORS preflights, takes
/// WebSocket upgrades, and adds the headers that all responses have.
async fn guard_and_upgrade(
    State(state): State<Arc<RouterState>>,
    Extension(connection): Extension<ConnectionInfo>,
    request: Request,
    next: Next,
) -> Response {
    let origin = match state.guard.check(request.headers(), connection.local) {
        Ok(origin) => origin,
        Err(problem) => return error_response(StatusCode::FORBIDDEN, problem),
    };
    let preflight = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, DELETE"),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            "authorization, content-type, idempotency-key, if-match, if-none-match, last-event-id, x-requested-with",
        ),
    ];
    let headers = request.headers();
    let is_websocket = headers
        .get(header::UPGRADE)
        .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    // A page that asks for a password itself says so, since a Basic challenge makes the browser ask too.
    let is_from_script = headers.contains_key("x-requested-with");
    let mut response = if request.method() == Method::OPTIONS {
        (StatusCode::NO_CONTENT, preflight).into_response()
    } else if is_websocket {
        // Clients' default paths differ, so MQTT is served on any path.
        let (mut parts, _) = request.into_parts();
        match WebSocketUpgrade::from_request_parts(&mut parts, &()).await {
            Ok(upgrade) => upgrade_to_mqtt(
                upgrade,
                state.events.clone(),
                connection,
                state.limits.frame_bytes(),
            ),
            Err(rejection) => rejection.into_response(),
        }
    } else {
        next.run(request).await
    };
    if response.status() == StatusCode::UNAUTHORIZED && !is_from_script {
        let basic = HeaderValue::from_static(r#"Basic realm="Tidings", charset="UTF-8""#);
        response.headers_mut().append(header::WWW_AUTHENTICATE, basic);
    }
    let fixed = [
        (header::VARY, "origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        let exposed = HeaderValue::from_static("etag, retry-after, tidings-expires");
        response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    }
    response
}

fn header_text(headers: &HeaderMap, name: &str) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

/// `GET /v1/subscribe`, whose body is the server-sent events that the core writes.
async fn subscribe(
    State(state): State<Arc<RouterState>>,
    Login(login, query): Login,
    headers: HeaderMap,
) -> Response {
    let last_event_id = header_text(&headers, "last-event-id");
    let is_resumed = last_event_id.is_some();
    let request = HttpRequest::Subscribe { query, last_event_id };
    let handle = state.events.open(login, Some(request.into())).await;
    let content_type = [(header::CONTENT_TYPE, "text/event-stream")];
    match handle.response().await {
        Ok(_) => (content_type, handle.into_body()).into_response(),
        // A browser gives up for good on any status but 200, and tries again when a stream ends.
        Err(
            Rejection::Error(Error::Unreachable(message) | Error::Failed(message))
            | Rejection::Busy(message),
        ) if is_resumed => {
            let data = json!({ "event": "disconnected", "message": message });
            (content_type, format!("event: disconnected\ndata: {data}\n\n")).into_response()
        }
        Err(rejection) => rejection.into_response(),
    }
}

/// `GET /ready`, which needs no credential. Succeeds only if the node takes clients and has caught up.
async fn ready(
    State(state): State<Arc<RouterState>>,
    Extension(connection): Extension<ConnectionInfo>,
) -> Response {
    let handle = state.events.open(connection.login, Some(HttpRequest::Ready.into())).await;
    handle.response().await.map(|_| "ready\n").into_response()
}

/// `GET /metrics`, in Prometheus's text format.
async fn metrics(State(state): State<Arc<RouterState>>, Login(login, _): Login) -> Response {
    control_response(
        &state,
        login,
        HttpRequest::Metrics,
        "text/plain; version=0.0.4; charset=utf-8",
    )
    .await
    .into_response()
}

/// `GET /v1/overview`: the state of every node as JSON, for the dashboard.
async fn overview(State(state): State<Arc<RouterState>>, Login(login, _): Login) -> Response {
    control_response(&state, login, HttpRequest::Overview, "application/json").await.into_response()
}

/// `POST /v1/token`, which issues a token for the administrator who made the request.
async fn token(State(state): State<Arc<RouterState>>, Login(login, _): Login) -> Response {
    control_response(&state, login, HttpRequest::Token, "application/json").await.into_response()
}

/// Passes `request` to the gateway's core, which writes the whole body at once, and responds with that body
/// as `media_type`.
async fn control_response(
    state: &RouterState,
    login: Box<LoginAttempt>,
    request: HttpRequest,
    media_type: &'static str,
) -> Result<impl IntoResponse + use<>, Rejection> {
    let handle = state.events.open(login, Some(request.into())).await;
    handle.response().await?;
    Ok(([(header::CONTENT_TYPE, media_type)], handle.next_write(&mut 0).await.unwrap_or_default()))
}
