//! The requests by which an operator inspects nodes and clients, and by which `tidings explain`
//! reads history.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::access::Grant;
use crate::model::{Gap, GapReason, Scope};
use crate::topic::Pattern;
use crate::vitals::{ClientInfo, Vitals};
use crate::{Batch, Cursor, LaneId, Limits, Requested, Stamp, Timestamp};

/// What an operator asks the nodes to report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inspection {
    /// Every node's metrics. The response is `Overview`.
    Vitals,
    /// An `Overview` with the metrics of only the node that is asked.
    OwnVitals,
    /// The clients of every node. The response is `NodeReports`.
    Clients {
        /// Limits the list to this user's clients.
        user: Option<String>,
    },
    /// One client's subscriptions, which its broker asks the client for. The response is
    /// `NodeReports`.
    Client {
        /// The id by which operators know the client.
        id: String,
        /// The topic or pattern that the operator is interested in.
        topic: String,
    },
}

/// One node's response to an [`Inspection`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeReport {
    /// The node's metrics.
    Vitals(Box<Vitals>),
    /// Some of the node's clients, and how many more were left out.
    Clients(Vec<ClientInfo>, u32),
    /// The client, its subscriptions, and its grant. The subscriptions are `None` if the client did not respond.
    Client(ClientInfo, Option<Vec<SubscriptionReport>>, Box<Grant>),
    /// The node has no such client.
    Nothing,
}

/// A client's report on one of its subscriptions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SubscriptionReport {
    /// A membership of the durable subscription or group of this name, whose home lane has the
    /// details.
    Group(String),
    /// A subscription of which only the client has the details.
    Plain(Box<SubscriptionProgress>),
}

/// What a subscription asks for, and how far it has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionProgress {
    /// Which samples the subscription wants.
    pub scope: Scope,
    /// The QoS that the subscription requests.
    pub qos: Requested,
    /// For each lane, the time after which the subscription has asked for samples. Empty if that is
    /// not known.
    pub began: Vec<Timestamp>,
    /// What the subscription has executed. `None` until the subscription is confirmed.
    pub cursor: Option<Cursor>,
}

impl SubscriptionReport {
    /// The most reports in one message.
    pub const MAX: usize = 64;

    /// Picks up to [`MAX`](Self::MAX) reports to send: those that may overlap `topic`, which may be
    /// a pattern, or if there are none then the others.
    pub fn select(all: impl Iterator<Item = Self>, topic: &str) -> Vec<Self> {
        let sought = Pattern::parse(topic, &Limits::CEILING).ok();
        let mut related = Vec::new();
        let mut unrelated = Vec::new();
        for report in all {
            let list =
                if report.may_overlap(sought.as_ref()) { &mut related } else { &mut unrelated };
            if list.len() < Self::MAX {
                list.push(report);
            }
        }
        if related.is_empty() { unrelated } else { related }
    }

    /// Whether the subscription may get samples on topics of `sought`, which is `None` if the operator's
    /// pattern was invalid. Always true of a durable subscription, group or channel, whose patterns are not
    /// in the report.
    fn may_overlap(&self, sought: Option<&Pattern>) -> bool {
        let Self::Plain(progress) = self else { return true };
        if progress.scope.channel.is_some() {
            return true;
        }
        let Some(sought) = sought else { return false };
        let overlaps = |text: &String| {
            Pattern::parse(text, &Limits::CEILING).is_ok_and(|pattern| pattern.overlaps(sought))
        };
        progress.scope.patterns.iter().any(overlaps)
    }
}

/// Asks for one page of a lane, including samples that subscribers would no longer get.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TraceRequest {
    /// The lane to read.
    pub lane: LaneId,
    /// The page starts after this time.
    pub after: Timestamp,
    /// A topic or pattern. `None` asks for just the sample that is stamped next after `after`.
    pub topic: Option<String>,
}

/// The response to a [`TraceRequest`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TracePage {
    /// The matching samples, in stamp order.
    pub samples: Vec<TracedSample>,
    /// The spans in which matching samples may have been removed.
    pub gaps: Vec<Gap>,
    /// The `after` of the next page. `None` if the lane has no more.
    pub next: Option<Timestamp>,
}

/// What a group has saved about one sample, besides its cursor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupSampleState {
    /// How many attempts at the sample have failed. It is 0 again once the sample is done.
    pub failed_attempts: u32,
    /// When the next attempt is due, if one is to be made and its time is known.
    pub retry_due: Option<Timestamp>,
    /// If the sample is one of the group's dead letters, whether it has been given back.
    pub is_redriven: bool,
}

/// One stored sample, and whether it has been removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracedSample {
    /// When and where the sample was stored.
    pub stamp: Stamp,
    /// The header of the sample's batch, without the body.
    pub batch: Batch,
    /// The sample as one encoded record.
    pub record: Bytes,
    /// Why subscribers no longer get the sample, if it has been removed but not yet compacted away.
    pub removal: Option<GapReason>,
}
