//! A client's requests that have one answer each. Any of them may be asked twice.

use serde::{Deserialize, Serialize};

use crate::status::ClusterStatus;
use crate::{Advert, Flow, LaneId, PublisherId, QosRule};

/// A question within its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuestionId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Answered by `Status`.
    Survey,
    /// Answered by `Done` once it is committed.
    SetRule(QosRule),
    /// It stands until it is retracted. Answered by `Listeners`, after any mismatches.
    Advertise(Advert),
    /// Whether any subscription's patterns match a topic. Answered by `Listeners`.
    Probe { topic: String },
    /// Answered by `Claimed` or `HeldBy`.
    Claim(NameClaim),
}

/// Takes a publisher's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameClaim {
    pub lane: LaneId,
    pub publisher: PublisherId,
    pub holder: u64,
    /// It works only against this holder, 0 for none, so that a claim which was held up on its way
    /// cannot take the name back from a newer one.
    pub replaces: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Status(ClusterStatus),
    Done,
    Listeners(bool),
    /// How many numbers each of the name's flows has used.
    Claimed(Vec<(Flow, u64)>),
    /// The holder that a claim must replace.
    HeldBy(u64),
}
