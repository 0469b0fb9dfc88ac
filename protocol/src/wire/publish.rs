//! The messages by which a publisher sends batches, learns their outcomes, and claims a name.
//!
//! To claim a name is to become the one client that may publish under it, which is called its holder.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::keyed::WriteOutcome;
use crate::{Batch, Flow, LaneId, PublisherId, Stamp, Timestamp};

/// One batch, with what its lane needs to fence old senders and to detect duplicates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publish {
    /// The lane that the publisher keeps for life.
    pub lane: LaneId,
    /// Rises with each broker that the publisher moves to, and fences what it sent by earlier
    /// brokers.
    pub publisher_epoch: u32,
    /// Tells apart the successive holders of a publisher's name. It is 0 for an unnamed publisher.
    pub holder: u64,
    /// The highest stamp that was delivered to the client, if the flow offers causal order. The
    /// lane stamps the batch above it.
    pub causal_past: Option<Stamp>,
    /// Rises each time that the publisher starts to resend. `ToClient::Resend` repeats the number, so that
    /// the publisher can ignore a request about an earlier round.
    pub attempt: u32,
    /// The publisher has the outcome of every sample of this flow that is numbered below this.
    pub settled_below: u64,
    /// The packet ids of an MQTT session's QoS 2 samples, which the lane records in the same entry.
    pub packet_ids: Vec<u16>,
    /// The samples.
    pub batch: Batch,
}

impl Publish {
    /// What `ToClient::Resend` quotes to ask for this batch again.
    pub fn attempt_id(&self) -> (PublisherId, u32) {
        (self.batch.publisher, self.attempt)
    }
}

/// What became of a published batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// Synced on a majority. The first sample has this time, and the rest follow a nanosecond apart.
    Stored(Timestamp),
    /// A best-effort batch reached the broker.
    Relayed,
    /// The batch was not stored, for this reason. Its sequence numbers are used up.
    Refused(String),
    /// The batch came from a publisher epoch that the publisher has since left.
    Fenced,
    /// The lane has forgotten the publisher, and cannot tell a resend from a new batch.
    PublisherExpired,
    /// Another holder has claimed the publisher's name.
    Superseded,
    /// A batch of keyed writes is synced on a majority, with this outcome for each write.
    Written(Arc<[WriteOutcome]>),
}

/// A request to take a publisher's name, or to delete it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublisherClaim {
    /// The name's home lane.
    pub lane: LaneId,
    /// The id that is derived from the name.
    pub publisher: PublisherId,
    /// The name as operators see it.
    pub name: String,
    /// The new holder's random id, or 0 to delete the name.
    pub holder: u64,
    /// The claim works only while this is the holder (0 for none), so that a delayed claim cannot
    /// take the name back from a newer holder.
    pub replaces: u64,
}

impl PublisherClaim {
    /// The library truncates `name` to this length. The publisher's id is derived from the whole
    /// name.
    pub const MAX_NAME_BYTES: usize = 1024;
}

/// The sequence numbers that one flow of a named publisher has used, which a new holder continues
/// from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowSequences {
    /// The flow that the numbers belong to.
    pub flow: Flow,
    /// The highest number used, by a stored sample or a refused one.
    pub used: u64,
    /// The used numbers whose samples were not stored.
    pub refused: Vec<Range<u64>>,
    /// Lets the library check that repeated samples equal the originals. These are some of the used
    /// sequence numbers in order, each with the wrapping sum of the
    /// [digests](crate::Record::digest) stored through that number. The difference of two sums is
    /// the sum for the samples between them.
    pub sums: Vec<(u64, u32)>,
}

impl FlowSequences {
    /// The most ranges in `refused`. At this length, the first range may have been merged with
    /// others, and so may include stored numbers.
    pub const MAX_REFUSED: usize = 256;
}
