//! The messages between a gateway and the leader of an MQTT session's home lane. The gateway speaks
//! for the session's *holder*, which is the MQTT connection that has the session.
//!
//! A request may be lost. A holder has one request outstanding at a time, and repeats it unchanged
//! until the response comes.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::FlowSequences;
use crate::{Cursor, Flow, LaneId, PublisherId, Timestamp};

/// The publisher id under which the MQTT session of `client` publishes. It cannot collide with a
/// native publisher's id, because no native publisher's name holds a NUL.
pub fn mqtt_session_publisher(client: &str) -> PublisherId {
    PublisherId::named(&format!("\0{client}"))
}

/// The home lane of the MQTT session of `client`, which is also its publisher's lane.
pub fn mqtt_session_lane(client: &str, lanes: u8) -> LaneId {
    mqtt_session_publisher(client).home(lanes)
}

/// A request about one MQTT session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MqttSessionRequest {
    /// The MQTT client id.
    pub client: String,
    /// Drawn at random for each MQTT connection. It also fences the session's publisher.
    pub holder: u64,
    /// The lane's time at which the session passed to this holder. Until the session is open, the time
    /// from the `Conflict` response instead. A leader whose lane has not reached this time has been deposed.
    pub opened: Timestamp,
    /// What the holder asks for.
    pub operation: MqttSessionOperation,
}

/// What an [`MqttSessionRequest`] asks for. The responses named here are variants of
/// [`MqttSessionResponse`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MqttSessionOperation {
    /// Takes the session for a new connection. The response is `Opened`, `Refused`, `Denied` or
    /// `Gone`.
    Open {
        /// The request works only against this holder, so that a delayed request can neither
        /// displace a newer holder nor take the session a second time. `None` only asks who the
        /// holder is, and gets `Conflict`.
        replaces: Option<u64>,
        /// MQTT's clean start: whether to discard the session's earlier state.
        is_clean: bool,
        /// How long the session lasts after the connection ends.
        expiry: Duration,
        /// What to publish if the connection ends without dropping its will.
        will: Option<Box<Will>>,
        /// The user that the connection signed in as.
        user: crate::access::Ownership,
        /// Whether the user may end a session that belongs to another user.
        may_take_over: bool,
    },
    /// Saves the session's state. The response is `Saved` or `Gone`.
    Save(MqttSessionUpdate),
    /// Asks whether the holder still has the session. The response is `Saved` or `Gone`.
    Check,
    /// Cancels the will at once, when a `Close` that would cancel it is queued behind the outstanding
    /// request. Otherwise the client's next connection might arrive first, and cause the will to be
    /// published. This request is not repeated.
    DropWill,
    /// An administrator ends the session that the request's holder has or last had. There is no
    /// response.
    Delete,
    /// The connection has ended. The response is `Gone`.
    Close {
        /// The final state to save, if any is unsaved.
        last: Option<MqttSessionUpdate>,
        /// How long the session lasts from now.
        expiry: Duration,
        /// Whether the will is still to be published.
        keeps_will: bool,
    },
}

/// An MQTT will: a sample that the lane publishes for a connection that has been lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Will {
    /// How long after the connection ends the will is published.
    pub delay: Duration,
    /// The QoS that the sample offers.
    pub flow: Flow,
    /// The sample as one encoded record.
    pub sample: Bytes,
}

/// The state that a holder saves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MqttSessionUpdate {
    /// Counts the updates of each holder, from 1.
    pub serial: u64,
    /// The packet ids of stored QoS 2 samples that the client has since released with PUBREL.
    pub released: Vec<u16>,
    /// `None` if the subscriptions have not changed.
    pub subscriptions: Option<MqttSessionSubscriptions>,
    /// How far delivery has come.
    pub progress: MqttSessionProgress,
}

/// An MQTT session's subscriptions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MqttSessionSubscriptions {
    /// The patterns for which the lane keeps history.
    pub patterns: Vec<String>,
    /// The subscriptions in full, in the gateway's own format. The lane stores these bytes unread.
    pub encoded: Bytes,
}

/// How far delivery to an MQTT session has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MqttSessionProgress {
    /// What the client has acknowledged. The lane keeps the history after this cursor.
    pub cursor: Option<Box<Cursor>>,
    /// The deliveries in flight, in the gateway's own format. The lane stores these bytes unread.
    pub deliveries: Bytes,
}

/// A message from the leader of an MQTT session's home lane to a holder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MqttSessionResponse {
    /// The holder now has the session.
    Opened(Box<OpenedMqttSession>),
    /// The present holder, or 0 if there is no session, and the lane's time at which that was so.
    Conflict(u64, Timestamp),
    /// The session cannot be opened, for this reason.
    Refused(String),
    /// The session belongs to another user.
    Denied,
    /// The serial of the last update that was saved.
    Saved(u64),
    /// The holder no longer has the session. This response also comes unasked.
    Gone,
}

/// The state that a new holder takes over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenedMqttSession {
    /// The lane's time at which the session passed to the holder.
    pub opened: Timestamp,
    /// MQTT's session present flag: whether earlier state was kept.
    pub is_resumed: bool,
    /// The subscriptions that were last saved.
    pub subscriptions: MqttSessionSubscriptions,
    /// The progress that was last saved.
    pub progress: MqttSessionProgress,
    /// Where the sequence numbers of the session's publisher continue.
    pub flows: Vec<FlowSequences>,
    /// The packet ids of stored QoS 2 samples that the client has yet to release.
    pub packet_ids: Vec<u16>,
}
