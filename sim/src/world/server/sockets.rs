//! A node's MQTT and HTTP sockets, as simulated links with one stream. The server calls this to
//! translate between network events and the gateway's socket events.
//!
//! The gateway's core gets HTTP requests already parsed. So a request crosses the simulated network
//! as JSON, and its response as one line of JSON, which the bytes of an event stream follow.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tidings_client_core::Error;
use tidings_gateway::{HttpRequest, Rejection, Reply, SocketAction, SocketEvent, SocketId};
use tidings_node::Node;
use tidings_protocol::access::LoginAttempt;
use tidings_protocol::wire::{Identity, LinkId, NetAction, NetEvent, Stream};
use tidings_protocol::{Stamp, Transport};

use crate::world::network::{HTTP_LINK, MQTT_LINK, first_address_of, is_accepted_from};

/// An HTTP request, as it crosses the simulated network.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Post {
        topic: String,
        payload: String,
        retain: bool,
    },
    /// Opens an event stream after `last_event_id`, or else at the start of history.
    Stream {
        patterns: Vec<String>,
        last_event_id: Option<String>,
    },
}

impl From<Request> for HttpRequest {
    fn from(request: Request) -> Self {
        match request {
            Request::Post { topic, payload, retain } => {
                let query = vec![("retain".into(), retain.to_string())];
                Self::Publish {
                    topic,
                    query,
                    content_type: None,
                    headers: Default::default(),
                    payload: payload.into(),
                    lease: None,
                }
            }
            Request::Stream { patterns, last_event_id } => {
                let patterns = patterns.into_iter().map(|pattern| ("pattern".into(), pattern));
                let query = patterns.chain([("since".into(), "start".into())]).collect();
                Self::Subscribe { query, last_event_id }
            }
        }
    }
}

/// What a response's status tells a client.
#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    /// The request succeeded. A post that was stored has its stamp.
    Done(Option<Stamp>),
    /// The request had no effect, and may succeed later.
    TryAgain(String),
    /// The post may or may not have been stored.
    Unknown(String),
    Refused(String),
}

impl From<Result<Reply, Rejection>> for Response {
    fn from(result: Result<Reply, Rejection>) -> Self {
        match result {
            Ok(reply) => Self::Done(reply.stamp()),
            Err(
                Rejection::Busy(why)
                | Rejection::Error(Error::Unreachable(why) | Error::Failed(why)),
            ) => Self::TryAgain(why),
            Err(Rejection::Error(Error::OutcomeUnknown(why))) => Self::Unknown(why),
            Err(Rejection::Unauthorized(why) | Rejection::NotFound(why)) => Self::Refused(why),
            Err(Rejection::Error(error)) => Self::Refused(error.to_string()),
        }
    }
}

/// Gives a network event to the node: as it is on a native link, and otherwise as a socket event.
pub fn deliver(node: &mut Node, event: NetEvent) {
    let (NetEvent::Opened { link, .. }
    | NetEvent::Received { link, .. }
    | NetEvent::Written { link, .. }
    | NetEvent::Closed { link, .. }) = event;
    if !is_accepted_from(link, MQTT_LINK | HTTP_LINK) {
        node.handle_net(event);
        return;
    }
    let socket = SocketId(link.into());
    let is_http = is_accepted_from(link, HTTP_LINK);
    match event {
        // The gateway hears of an HTTP socket only together with its request.
        NetEvent::Opened { .. } if is_http => {}
        NetEvent::Received { chunks, .. } if is_http => {
            let request: Request =
                serde_json::from_slice(&chunks.concat()).expect("a request is written whole");
            let login = anonymous_login(first_address_of(0));
            let request = Some(Box::new(request.into()));
            node.handle_socket(SocketEvent::Opened { socket, login, request });
        }
        NetEvent::Opened { address, .. } => node.handle_socket(mqtt_socket_opened(socket, address)),
        NetEvent::Received { chunks, .. } => {
            node.handle_socket(SocketEvent::Received { socket, bytes: chunks.concat()[..].into() })
        }
        NetEvent::Written { .. } => {}
        NetEvent::Closed { .. } => node.handle_socket(SocketEvent::Closed { socket }),
    }
}

/// The node's next action on a link or a socket. A socket takes every write at once, and is never paused.
pub fn poll_action(node: &mut Node) -> Option<NetAction> {
    if let Some(action) = node.poll_net() {
        return Some(action);
    }
    loop {
        let (socket, action) = node.poll_socket()?;
        let link = LinkId::from(socket.0);
        let bytes = match action {
            SocketAction::Write(bytes) => {
                node.handle_socket(SocketEvent::Written { socket, bytes: bytes.len() });
                bytes
            }
            SocketAction::Respond(result) => {
                let json = serde_json::to_string(&Response::from(result))
                    .expect("a response's keys are text");
                (json + "\n").into()
            }
            SocketAction::Close => return Some(NetAction::Close { link, reason: String::new() }),
            SocketAction::Pause(_) => continue,
        };
        return Some(NetAction::Write { link, stream: Stream::Control, chunks: vec![bytes] });
    }
}

/// The event for a new MQTT connection with no credential.
pub fn mqtt_socket_opened(socket: SocketId, address: SocketAddr) -> SocketEvent {
    SocketEvent::Opened { socket, login: anonymous_login(address), request: None }
}

fn anonymous_login(address: SocketAddr) -> Box<LoginAttempt> {
    LoginAttempt {
        identity: Identity::Unauthenticated,
        secret: None,
        address,
        transport: Transport::Tcp,
        listener: None,
    }
    .into()
}
