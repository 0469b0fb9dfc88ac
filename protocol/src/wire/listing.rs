//! The rows with which operators list durable subscriptions and groups, named publishers and MQTT
//! sessions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::GroupSpec;
use crate::vitals::Activity;
use crate::{Cursor, PublisherId, Timestamp};

/// A durable subscription or group, as it is listed for an operator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupRecord {
    /// The name that members join the group by.
    pub name: String,
    /// The user that made the group, in the form of
    /// [`Ownership::owner`](crate::access::Ownership::owner).
    pub owner: String,
    /// Whether the owner signed in with a scoped token, or as an identity provider's user with a template.
    #[serde(default)]
    pub has_scoped_owner: bool,
    /// For each lane, the time after which the group has asked for samples, since it was made or
    /// last moved by a seek.
    pub began: Vec<Timestamp>,
    /// The group's kind, scope and order.
    pub spec: GroupSpec,
    /// The last cursor that was saved.
    pub cursor: Cursor,
    /// The group's present fencing number.
    pub fence: u64,
    /// When a member last used the group, in cluster time.
    pub last_used: Timestamp,
    /// Whether the group has gone unused for so long that history is no longer kept for it.
    pub is_expired: bool,
    /// How many dead letters the group has produced.
    pub dead_letters: u64,
    /// How many of those dead letters have been given back to the group.
    pub redriven: u64,
    /// How many samples have failed in a shared group, and are not yet done or dead letters.
    pub retrying: u64,
    /// What the holder last reported, if the group is a stage.
    pub activity: Option<Activity>,
}

/// A named publisher, as it is listed for an operator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublisherRecord {
    /// The id that is derived from the name.
    pub publisher: PublisherId,
    /// The publisher's name and its user. Data of format 1 has neither until the name is next used.
    pub label: Option<(String, String)>,
    /// The random id of the client that last claimed the name.
    pub holder: u64,
    /// How many sequence numbers the publisher's flows have used in all.
    pub used: u64,
    /// When the name was last used, in cluster time.
    pub last_used: Timestamp,
}

/// A persistent MQTT session, as it is listed for an operator. See `MqttSessionInfo` in the client
/// library.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MqttSessionRecord {
    /// The MQTT client id.
    pub client: String,
    /// The user that owns the session.
    pub owner: String,
    /// The session's subscriptions, as its client wrote them.
    pub subscriptions: Vec<String>,
    /// The patterns that the session reads by itself, and not through a shared subscription.
    pub patterns: Vec<String>,
    /// Whether a content filter narrows any of those patterns.
    pub has_filter: bool,
    /// The cursor as it was last saved. `None` if the session has no patterns.
    pub cursor: Option<Cursor>,
    /// Whether a connection holds the session now.
    pub is_connected: bool,
    /// When the client last connected or disconnected.
    pub since: Timestamp,
    /// How long the session lasts after its client disconnects.
    pub expiry: Duration,
}
