//! A connection's hold on its MQTT session: the requests that it makes of the session's home lane.
//!
//! A request may be lost. So the connection has one outstanding at a time, and this module repeats that
//! one until the lane's leader responds.
//!
//! Opening takes two rounds: the first learns which connection holds the session, and the second asks to
//! replace just that holder, so that a delayed request cannot displace a newer connection.

use std::time::Duration;

use tidings_protocol::wire::{
    MqttSessionOperation, MqttSessionRequest, MqttSessionResponse, MqttSessionUpdate,
};
use tidings_protocol::{Moment, Timestamp};

use crate::Request;
use crate::context::EndpointContext;

/// How long a request waits for its response before it is sent again. A lost request is usually repeated
/// sooner, when the broker says that the route to the leader has changed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The request that awaits a response from the home lane.
#[derive(Debug)]
struct Outstanding {
    operation: Box<MqttSessionOperation>,
    /// When the request is next sent.
    send_at: Moment,
}

/// The client side of the protocol that opens, saves and closes one MQTT session.
#[derive(Debug)]
pub struct SessionRequests {
    client_id: Box<str>,
    /// The random number by which the lane tells this connection from the session's other holders.
    holder: u64,
    /// The lane's time when the session passed to this connection, or when the lane named its holder.
    opened_at: Timestamp,
    outstanding: Option<Outstanding>,
    /// The serial of this connection's last save.
    last_serial: u64,
}

impl SessionRequests {
    pub fn new(client_id: String, cx: &mut EndpointContext<'_>) -> Self {
        Self {
            client_id: client_id.into(),
            holder: cx.shared.random.u64(1..),
            opened_at: Timestamp::START,
            outstanding: None,
            last_serial: 0,
        }
    }

    pub fn client_id(&self) -> &str {
        &self.client_id
    }

    /// The random number by which the home lane tells this connection from the session's others.
    pub fn holder(&self) -> u64 {
        self.holder
    }

    /// Makes `operation` the outstanding request, which [`send_if_due`](Self::send_if_due) then sends.
    pub fn start(&mut self, operation: MqttSessionOperation) {
        debug_assert!(self.can_start(), "one request is outstanding at a time");
        self.outstanding = Some(Outstanding { operation: operation.into(), send_at: Moment(0) });
    }

    /// Whether another request may start. An outstanding `Check`, which only asks whether this connection
    /// still holds the session, gives way to any other request.
    pub fn can_start(&self) -> bool {
        matches!(self.operation(), None | Some(MqttSessionOperation::Check))
    }

    /// Whether opening is still in its first round, so that the connection cannot have been given the
    /// session and has nothing to close.
    pub fn has_only_asked_for_holder(&self) -> bool {
        matches!(self.operation(), Some(MqttSessionOperation::Open { replaces: None, .. }))
    }

    fn operation(&self) -> Option<&MqttSessionOperation> {
        Some(&self.outstanding.as_ref()?.operation)
    }

    /// Numbers the next save, so that the lane's response can be matched to it.
    pub fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Handles a change of the route to the lane's leader, at which messages may have been lost. The
    /// outstanding request is sent again. With none, a `Check` asks whether the session is still this
    /// connection's, in case the notice of a takeover was lost.
    pub fn handle_route_change(&mut self) {
        match &mut self.outstanding {
            Some(outstanding) => outstanding.send_at = Moment(0),
            None if self.opened_at > Timestamp::START => self.start(MqttSessionOperation::Check),
            None => {}
        }
    }

    /// Takes a response from the lane, and returns it if the connection must act on it. A duplicate
    /// response to a repeated request is dropped.
    pub fn handle_response(
        &mut self,
        response: MqttSessionResponse,
    ) -> Option<MqttSessionResponse> {
        if matches!(response, MqttSessionResponse::Gone) {
            self.outstanding = None;
            return Some(response);
        }
        let Outstanding { operation, send_at } = self.outstanding.as_mut()?;
        match (&response, &mut **operation) {
            (
                &MqttSessionResponse::Conflict(holder, time),
                MqttSessionOperation::Open { replaces: replaces @ None, .. },
            ) => {
                // Now that the holder is known, ask again to replace just that holder.
                *replaces = Some(holder);
                *send_at = Moment(0);
                self.opened_at = time;
                return None;
            }
            (MqttSessionResponse::Saved(_), MqttSessionOperation::Check) => {
                self.outstanding = None;
                return None;
            }
            (MqttSessionResponse::Opened(session), MqttSessionOperation::Open { .. }) => {
                self.opened_at = session.opened;
            }
            (
                MqttSessionResponse::Saved(saved),
                MqttSessionOperation::Save(MqttSessionUpdate { serial, .. }),
            ) if saved == serial => {}
            (
                MqttSessionResponse::Refused(_) | MqttSessionResponse::Denied,
                MqttSessionOperation::Open { .. },
            ) => {}
            _ => return None,
        }
        self.outstanding = None;
        Some(response)
    }

    /// Sends or repeats the outstanding request if that is due. Returns when it is next due.
    pub fn send_if_due(&mut self, cx: &mut EndpointContext<'_>) -> Moment {
        let Some(outstanding) = &mut self.outstanding else { return Moment::NEVER };
        if cx.now() < outstanding.send_at {
            return outstanding.send_at;
        }
        let retry_at = cx.now() + RETRY_INTERVAL;
        outstanding.send_at = retry_at;
        let operation = MqttSessionOperation::clone(&outstanding.operation);
        self.send_once(operation, cx);
        retry_at
    }

    /// Sends `operation` now, without retrying it or replacing the outstanding request.
    pub fn send_once(&self, operation: MqttSessionOperation, cx: &mut EndpointContext<'_>) {
        cx.request(Request::MqttSession(Box::new(MqttSessionRequest {
            client: self.client_id.to_string(),
            holder: self.holder,
            opened: self.opened_at,
            operation,
        })));
    }
}
