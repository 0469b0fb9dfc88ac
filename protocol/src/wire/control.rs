//! A client's requests that get one response each, such as queries and administration.
//!
//! A client repeats a request after a failover, so every request must be safe to carry out twice.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    AuthorityReport, ClusterChange, FlowSequences, GroupRecord, Inspection, Invitation,
    MqttSessionRecord, NodeReport, PublisherClaim, PublisherRecord, SubscriptionProgress,
    TracePage, TraceRequest,
};
use crate::access::{Grant, Rights, User};
use crate::described::OrUnknown;
use crate::model::Refusal;
use crate::status::ClusterStatus;
use crate::vitals::{ClusterEvent, Overview};
use crate::{Advert, LaneId, PublisherId, Setting, Settings, Timestamp};

/// Matches a response to its request. It is unique within one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A request that gets one [`ControlResponse`], whose variant is named here, or a refusal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ControlRequest {
    /// Polls every node for the cluster's status. The response is `Status`.
    Status,
    /// Changes a setting. The response is `Done`, once the change is committed.
    Configure(Setting),
    /// Changes the cluster itself. The response is `Done`, once the change is committed.
    ChangeCluster(ClusterChange),
    /// Lists the join tokens that still work. The response is `Invitations`.
    Invitations,
    /// Asks how the cluster's certificate authorities stand. The response is `Authorities`.
    Authorities,
    /// Reads the policies, channels and other settings. The response is `Settings`.
    Settings,
    /// Lists a page of the durable subscriptions and groups. The response is `Groups`.
    Groups {
        /// The page starts at the first name that sorts at or after this.
        from: String,
    },
    /// Fetches one part of a backup. The response is `Backup`.
    Backup(BackupPart),
    /// Declares what will be published, until it is retracted. The response is `HasSubscribers`,
    /// after any mismatches.
    Advertise(Advert),
    /// Asks whether any subscription's patterns match a topic. The response is `HasSubscribers`.
    Probe {
        /// A topic, with no wildcards.
        topic: String,
    },
    /// Takes or deletes a publisher's name. The response is `Claimed` or `Conflict`.
    Claim(PublisherClaim),
    /// Lists a page of the users. The response is `Users`.
    Users {
        /// The page starts at the first name that sorts at or after this.
        from: String,
    },
    /// Issues a certificate or a token. The response is `Credential`.
    Issue {
        /// The user that the credential is for.
        user: String,
        /// How long from now until the credential expires.
        valid_for: Duration,
        /// The key to certify, in DER. With `None`, a token is issued.
        public_key: Option<Vec<u8>>,
        /// For a scoped token, the most that it allows.
        #[serde(default)]
        rights: Option<Box<Rights>>,
    },
    /// Asks what a user may do. The response is `Grant`.
    Grant {
        /// The user's name.
        user: String,
    },
    /// Reads the cluster's event log. The response is `Events`.
    Events {
        /// Earlier events are left out.
        since: Timestamp,
    },
    /// Asks nodes for their metrics or clients. The response is `Overview` or `NodeReports`.
    Inspect(Inspection),
    /// Reads a page of history for `tidings explain`. The response is `Traces`.
    Trace(TraceRequest),
    /// Asks what a group has saved about one sample. The response is `GroupSample`.
    GroupSample {
        /// The group's name.
        name: String,
        /// The stamp of the sample, or of a dead letter.
        stamp: crate::Stamp,
        /// The QoS that the sample offers, by which a cursor finds it.
        flow: crate::Flow,
    },
    /// Reads an MQTT session as its home lane has it. The response is `MqttSession`.
    MqttSession {
        /// The MQTT client id.
        client: String,
    },
    /// Lists a page of the named publishers. The response is `Publishers`.
    Publishers {
        /// The page starts at the first id that sorts at or after this.
        from: PublisherId,
    },
    /// Asks for a cluster time that no acknowledged sample's stamp is later than. The response is
    /// `Now`.
    Now,
    /// Lists a page of the persistent MQTT sessions. The response is `MqttSessions`.
    MqttSessions {
        /// The page starts at the first client id that sorts at or after this.
        from: String,
    },
    /// Deletes an MQTT session.
    EndMqttSession {
        /// The MQTT client id.
        client: String,
    },
    /// Stands for a request that this release could not read, with the reason. It is refused.
    Unknown(String),
}

impl OrUnknown for ControlRequest {
    fn unknown(problem: String) -> Self {
        Self::Unknown(problem)
    }
}

impl OrUnknown for Result<ControlResponse, Refusal> {
    fn unknown(problem: String) -> Self {
        Err(Refusal::Refused(format!(
            "this release cannot read the response ({problem}); use the release that the cluster runs"
        )))
    }
}

/// The part of a backup to send next. The node that began the backup keeps its state for a while
/// after each part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackupPart {
    /// Starts a new backup.
    Begin,
    /// Continues a backup. The client repeats what the node gave as `next`.
    Next {
        /// The node's id for the backup.
        backup: u64,
        /// The lane to read next.
        lane: LaneId,
        /// The part starts after this time in that lane.
        after: Timestamp,
        /// How many bytes of that lane's state have been sent. The state comes before the lane's samples.
        #[serde(default)]
        state_sent: u64,
    },
}

/// The response to a [`ControlRequest`] that succeeded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ControlResponse {
    /// The result of polling every node.
    Status(ClusterStatus),
    /// The change is committed.
    Done,
    /// The join tokens that still work, oldest first.
    Invitations(Vec<Invitation>),
    /// The authorities as the node knows them.
    Authorities(AuthorityReport),
    /// The settings as the node knows them.
    Settings(Settings),
    /// One page, and the name at which the next page starts, if there is one.
    Groups(Vec<GroupRecord>, Option<String>),
    /// One part of a backup file.
    Backup {
        /// The next bytes of the file.
        bytes: Bytes,
        /// About how many bytes the whole file has.
        total_bytes: u64,
        /// The part to ask for next. `None` at the end of the file.
        next: Option<BackupPart>,
    },
    /// Whether any subscription matches the topic or the advertised patterns.
    HasSubscribers(bool),
    /// The claim has succeeded. This says where each of the publisher's flows continues.
    Claimed(Vec<FlowSequences>),
    /// A compare-and-set request failed, and may be repeated with this present value. After `Claim` it is
    /// the name's holder, for `replaces`. After `SetState` it is the count for `expected_changes`.
    Conflict(u64),
    /// One page, and the name at which the next page starts, if there is one.
    Users(Vec<User>, Option<String>),
    /// The certificate in PEM, or the token.
    Credential(String),
    /// What the user may do.
    Grant(Box<Grant>),
    /// The entries of the event log.
    Events(Vec<ClusterEvent>),
    /// The cluster's health and metrics.
    Overview(Box<Overview>),
    /// The reports of the nodes that responded, and the names of the nodes that did not.
    NodeReports(Vec<NodeReport>, Vec<String>),
    /// One page of a lane's history.
    Traces(TracePage),
    /// The sample's failures, and whether it has been redriven.
    GroupSample(super::GroupSampleState),
    /// The user of the MQTT session, and the session's progress. `None` if there is no such
    /// session.
    MqttSession(Option<(String, Box<SubscriptionProgress>)>),
    /// One page, and the id at which the next page starts, if there is one.
    Publishers(Vec<PublisherRecord>, Option<PublisherId>),
    /// A cluster time that is at or after every acknowledged sample's stamp.
    Now(Timestamp),
    /// One page, and the client id at which the next page starts, if there is one.
    MqttSessions(Vec<MqttSessionRecord>, Option<String>),
}
