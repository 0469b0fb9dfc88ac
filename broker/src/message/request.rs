//! Clients' requests on their way to a lane's leader, each with the route back to its client.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_protocol::keyed::{ReadAccess, ReadId, ReadQuery, ReadResponse};
use tidings_protocol::wire::{
    LinkId, MqttSessionRequest, Outcome, Publish, PublisherClaim, RequestId, ToClient,
};
use tidings_protocol::{Batch, NodeId};

use crate::log::{ConnectionAddress, Route};

/// A well-formed reliable batch on its way to its lane's leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutedPublish {
    /// The client's broker and link, to which the response goes.
    pub route: Route,
    pub publish: Publish,
    /// Why the publisher's broker refuses the batch. The leader ignores this for a resend, which
    /// gets its first outcome.
    pub refusal: Option<String>,
    /// `None` if the batch holds records. For a batch of keyed writes, how long each write's ids are to be
    /// remembered. The writes past the end of the list have the default.
    pub dedup_windows: Option<Vec<Duration>>,
}

impl RoutedPublish {
    /// The approximate memory that the request occupies.
    pub fn memory_bytes(&self) -> usize {
        256 + self.publish.batch.body.len()
    }

    /// The response that tells the publisher that the batch was not taken, and must be sent again.
    pub fn resend_response(&self) -> ToClient {
        ToClient::Resend { attempt: Some(self.publish.attempt_id()) }
    }
}

/// The response that tells a publisher what became of its batch.
pub fn outcome_of(batch: &Batch, outcome: Outcome) -> ToClient {
    let Batch { publisher, flow, sequence, .. } = *batch;
    ToClient::Outcome { publisher, flow, sequence, outcome }
}

/// A request to take or delete a publisher's name, on its way to its lane's leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutedClaim {
    pub route: Route,
    pub id: RequestId,
    pub claim: PublisherClaim,
    /// The client's user, who owns the name if it is new.
    pub user: String,
}

/// A gateway's request about an MQTT session, on its way to the leader of the session's lane.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutedSessionRequest {
    pub connection: ConnectionAddress,
    pub request: MqttSessionRequest,
}

/// A read of a key or a schedule, on its way to a replica of its lane.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutedRead {
    pub connection: ConnectionAddress,
    pub id: ReadId,
    /// Already checked by the client's broker.
    pub query: ReadQuery,
    pub access: ReadAccess,
}

impl RoutedRead {
    /// The client's broker and link.
    pub fn reader(&self) -> (NodeId, LinkId) {
        (self.connection.route.broker, self.connection.route.link)
    }
}

/// The response to a read, on its way to its client. The address names a run of the client's broker, so
/// that a value cannot reach another client that has the link's number after a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadReply {
    pub connection: ConnectionAddress,
    pub id: ReadId,
    pub response: ReadResponse,
}
