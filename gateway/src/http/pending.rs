//! Holds each HTTP request from its arrival until the gateway serves it. A socket is held at most once.
//!
//! A request is "admitted" once the node has authenticated its user, or at once if it needs no credential.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidings_protocol::access::Grant;

use crate::{HttpRequest, SocketId};

/// A request that may be served, with its socket and its user's rights.
type Admitted = (SocketId, Box<HttpRequest>, Arc<Grant>);

/// The HTTP requests that wait for authentication, or for the gateway's next turn.
#[derive(Default)]
pub struct PendingRequests {
    /// The node bounds how many requests it authenticates at once, and for how long.
    authenticating: BTreeMap<SocketId, Box<HttpRequest>>,
    /// Admitted requests wait for the next turn, because only a turn knows the time.
    admitted: Vec<Admitted>,
}

impl PendingRequests {
    pub fn is_empty(&self) -> bool {
        self.authenticating.is_empty() && self.admitted.is_empty()
    }

    pub fn has_admitted(&self) -> bool {
        !self.admitted.is_empty()
    }

    pub fn insert_authenticating(&mut self, socket: SocketId, request: Box<HttpRequest>) {
        self.authenticating.insert(socket, request);
    }

    pub fn insert_admitted(
        &mut self,
        socket: SocketId,
        request: Box<HttpRequest>,
        grant: Arc<Grant>,
    ) {
        self.admitted.push((socket, request, grant));
    }

    /// Admits the socket's request, or replaces its grant if it has been admitted already.
    pub fn set_grant(&mut self, socket: SocketId, grant: Arc<Grant>) {
        if let Some(request) = self.authenticating.remove(&socket) {
            self.insert_admitted(socket, request, grant);
        } else if let Some((.., held)) = self.admitted.iter_mut().find(|(id, ..)| *id == socket) {
            *held = grant;
        }
    }

    pub fn remove(&mut self, socket: SocketId) {
        self.authenticating.remove(&socket);
        self.admitted.retain(|(id, ..)| *id != socket);
    }

    /// Drops the request of a socket that has closed, and returns whether one was dropped. A publish or
    /// other write is kept, so that it is carried out even if nobody waits for the response.
    pub fn cancel_unless_write(&mut self, socket: SocketId) -> bool {
        let admitted = self.admitted.iter().find(|(id, ..)| *id == socket);
        let request = self.authenticating.get(&socket).or(admitted.map(|(_, request, _)| request));
        let cancels = request.is_some_and(|held| {
            !matches!(**held, HttpRequest::Publish { .. } | HttpRequest::Write { .. })
        });
        if cancels {
            self.remove(socket);
        }
        cancels
    }

    /// Takes the admitted requests, in the order of their admission.
    pub fn take_admitted(&mut self) -> Vec<Admitted> {
        std::mem::take(&mut self.admitted)
    }
}
