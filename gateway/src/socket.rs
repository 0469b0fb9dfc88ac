//! The messages between the gateway's core and its socket driver, which is `net` or the simulator.

use bytes::{Bytes, BytesMut};
use tidings_client_core::Error;
use tidings_protocol::access::LoginAttempt;
use tidings_protocol::memory::Lease;
use tidings_protocol::{Stamp, Timestamp};

/// Identifies one MQTT connection or one HTTP request. The driver never reuses a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketId(pub u64);

/// An HTTP request that the driver has routed and read whole.
#[derive(Debug)]
pub enum HttpRequest {
    /// `POST /v1/publish/TOPIC`.
    Publish {
        /// The rest of the path, percent-decoded.
        topic: String,
        /// The query parameters in order, without `access_token`.
        query: Vec<(String, String)>,
        /// The `Content-Type` header, which becomes an attribute of the sample.
        content_type: Option<String>,
        /// The sample's id and condition.
        headers: KeyedHeaders,
        /// The request's body.
        payload: Bytes,
        /// The memory lease for the payload, if the driver has counted the payload against the budget.
        lease: Option<Lease>,
    },
    /// Any other request that stores something.
    Write {
        /// What the method and path ask for.
        route: WriteRoute,
        /// The query parameters in order, without `access_token`.
        query: Vec<(String, String)>,
        /// The `Content-Type` header, which becomes an attribute of a key's value.
        content_type: Option<String>,
        /// The write's id and condition.
        headers: KeyedHeaders,
        /// The request's body.
        payload: Bytes,
        /// The memory lease for the payload.
        lease: Option<Lease>,
    },
    /// A request that reads keys or schedules.
    Read {
        /// What the path asks for.
        route: ReadRoute,
        /// The query parameters in order, without `access_token`.
        query: Vec<(String, String)>,
        /// The conditions on a key's revision.
        headers: KeyedHeaders,
    },
    /// `GET /v1/subscribe`, which opens a stream of server-sent events.
    Subscribe {
        /// The query parameters in order, without `access_token`.
        query: Vec<(String, String)>,
        /// The `Last-Event-ID` header: the cursor that a reconnecting browser resumes from.
        last_event_id: Option<String>,
    },
    /// `GET /ready`, the only request that needs no credential.
    Ready,
    /// `GET /metrics`.
    Metrics,
    /// `GET /v1/overview`.
    Overview,
    /// `POST /v1/token`. The dashboard uses it so that it keeps a token and never a password.
    Token,
}

/// The headers that give a request an id or a condition, as the client wrote them.
#[derive(Debug, Default)]
pub struct KeyedHeaders {
    /// `Idempotency-Key`.
    pub idempotency_key: Option<String>,
    /// `If-Match`. The values of a repeated header are joined by commas.
    pub if_match: Option<String>,
    /// `If-None-Match`, likewise.
    pub if_none_match: Option<String>,
}

/// The routes of keyed writes, besides publishing. The parts of a path are percent-decoded.
#[derive(Debug)]
pub enum WriteRoute {
    /// `PUT /v1/kv/BUCKET/KEY`, with the bucket and the key.
    Put(String, String),
    /// `DELETE /v1/kv/BUCKET/KEY`, with the bucket and the key.
    Delete(String, String),
    /// `POST /v1/transaction`.
    Transaction,
    /// `DELETE /v1/schedules/NAME`.
    CancelSchedule(String),
}

/// The routes that read keys, schedules and graphs. The parts of a path are percent-decoded.
#[derive(Debug)]
pub enum ReadRoute {
    /// `GET /v1/kv/BUCKET/KEY`, with the bucket and the key.
    Key(String, String),
    /// `GET /v1/kv/BUCKET`.
    Keys(String),
    /// `GET /v1/schedules/NAME`.
    Schedule(String),
    /// `GET /v1/schedules`.
    Schedules,
    /// `GET /v1/graphs`.
    Graphs,
}

/// What the driver tells the gateway about a socket.
#[derive(Debug)]
pub enum SocketEvent {
    /// A client has connected or has made an HTTP request. This is a socket's first event.
    Opened {
        /// The id that later events and actions use.
        socket: SocketId,
        /// The client's address, listener and any credential that it has shown so far.
        login: Box<LoginAttempt>,
        /// `None` if the socket speaks MQTT.
        request: Option<Box<HttpRequest>>,
    },
    /// Bytes have arrived on an MQTT connection.
    Received {
        /// The socket that was read.
        socket: SocketId,
        /// The next bytes of the stream, which need not end at a packet's end.
        bytes: BytesMut,
    },
    /// Bytes have left, which makes room for more output. The driver may delay this event until they add
    /// up to [`SocketEvent::MAX_UNREPORTED_BYTES`].
    Written {
        /// The socket that was written.
        socket: SocketId,
        /// How many bytes have left since the last such event.
        bytes: usize,
    },
    /// The socket has closed, from either end.
    Closed {
        /// The socket, for which the driver ignores further actions.
        socket: SocketId,
    },
}

impl SocketEvent {
    /// How many written bytes the driver may gather before it must send [`SocketEvent::Written`].
    pub const MAX_UNREPORTED_BYTES: usize = 64 << 10;
}

/// How an HTTP request has succeeded.
#[derive(Debug)]
pub enum Reply {
    /// Status 200. The route decides the headers, and any body follows in writes.
    Ok,
    /// Status 200 for a sample with no id, condition or schedule. It has a stamp if it was stored.
    Published(Option<Stamp>),
    /// Status 200 for a keyed write, with the stamp that becomes the ETag, and the body.
    Written(Option<Stamp>, serde_json::Value),
    /// Status 204, with the stamp of a deletion.
    NoContent(Option<Stamp>),
    /// Status 304: the key still has this revision.
    NotModified(Stamp),
    /// Status 200 for a read. The body follows in writes.
    Content(ContentHead),
}

impl Reply {
    /// The stamp of what the request has stored.
    pub fn stamp(&self) -> Option<Stamp> {
        match *self {
            Self::Published(stamp) | Self::Written(stamp, _) | Self::NoContent(stamp) => stamp,
            Self::Ok | Self::NotModified(_) | Self::Content(_) => None,
        }
    }
}

/// What the headers say about the body of a read.
#[derive(Debug)]
pub struct ContentHead {
    /// The size of the body.
    pub bytes: usize,
    /// The media type. For a key's value it is whatever the value's writer gave.
    pub media_type: Option<String>,
    /// The revision, if the body is a key's value.
    pub revision: Option<Stamp>,
    /// When that key expires, if it has a TTL.
    pub expires: Option<Timestamp>,
}

/// Why an HTTP request was not carried out.
#[derive(Debug)]
pub enum Rejection {
    /// Status 401: the request has no valid credential.
    Unauthorized(String),
    /// Status 429: the user is at a limit, and may try again.
    Busy(String),
    /// Status 404: there is no such key or schedule.
    NotFound(String),
    /// Any other failure. The kind of error decides the status.
    Error(Error),
}

impl<E: Into<Error>> From<E> for Rejection {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

/// What the gateway tells the driver to do with a socket.
#[derive(Debug)]
pub enum SocketAction {
    /// Sends these bytes after those of earlier writes.
    Write(Bytes),
    /// Stops reading the socket if true, and resumes reading if false.
    Pause(bool),
    /// Decides an HTTP response's status, and so comes before any write.
    Respond(Result<Reply, Rejection>),
    /// Closes the socket after the earlier writes. Output that the client does not read soon is dropped.
    Close,
}
