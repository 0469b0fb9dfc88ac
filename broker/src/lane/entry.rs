//! What a lane's log holds. An entry is a header in postcard, then the batch's body.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::wire::Outcome;
use tidings_protocol::{Batch, LaneId, Order, PublisherId, Stamp, Timestamp, Track};
use tidings_replication::{StorageError, Summary};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Later than every stamp before it in the lane. A stored batch's first sample has this time.
    pub time: Timestamp,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// Shows readers that nothing earlier is still to come.
    Mark,
    /// A publisher's name passes to a holder.
    Claim {
        publisher: PublisherId,
        holder: u64,
    },
    Publish {
        session: u32,
        settled_below: u64,
        batch: Batch,
        verdict: Verdict,
    },
}

/// The leader's decision on a batch. Only a stored one keeps its body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Stored,
    Refused(String),
    /// It goes through the log because a deposed leader, too, may not know the publisher.
    SessionExpired,
    /// So does this, for the same reason.
    Superseded,
}

impl Verdict {
    /// Whether the batch uses up its numbers.
    pub fn counts(&self) -> bool {
        matches!(self, Self::Stored | Self::Refused(_))
    }

    pub fn outcome(&self, time: Timestamp) -> Outcome {
        match self {
            Self::Stored => Outcome::Stored(time),
            Self::Refused(reason) => Outcome::Refused(reason.clone()),
            Self::SessionExpired => Outcome::SessionExpired,
            Self::Superseded => Outcome::Superseded,
        }
    }
}

/// A committed batch, with the stamp of its first sample.
#[derive(Clone, Debug)]
pub struct Stored {
    pub stamp: Stamp,
    pub batch: Batch,
}

impl Stored {
    pub fn last_time(&self) -> Timestamp {
        self.stamp.time().plus(self.batch.count - 1)
    }
}

impl Entry {
    pub fn encode(&self) -> Bytes {
        let body = self.stored_batch().map_or(&[][..], |batch| &batch.body);
        [&encode(self), body].concat().into()
    }

    pub fn decode(bytes: &Bytes) -> Result<Self, StorageError> {
        let (mut entry, body): (Self, _) =
            postcard::take_from_bytes(bytes).map_err(|_| StorageError::damaged("an entry"))?;
        if let Content::Publish { batch, .. } = &mut entry.content {
            batch.body = bytes.slice(bytes.len() - body.len()..);
        }
        Ok(entry)
    }

    pub fn stored_batch(&self) -> Option<&Batch> {
        match &self.content {
            Content::Publish { batch, verdict: Verdict::Stored, .. } => Some(batch),
            _ => None,
        }
    }

    /// The last time that the entry uses up.
    pub fn last_time(&self) -> Timestamp {
        self.time.plus(self.stored_batch().map_or(0, |batch| batch.count - 1))
    }

    pub fn into_stored(self, lane: LaneId) -> Option<Stored> {
        match self.content {
            Content::Publish { batch, verdict: Verdict::Stored, .. } => {
                Some(Stored { stamp: Stamp::new(self.time, lane), batch })
            }
            _ => None,
        }
    }
}

/// Tells a lane's log how to index an entry.
pub fn summarize(bytes: &[u8]) -> Option<Summary> {
    let (entry, _): (Entry, _) = postcard::take_from_bytes(bytes).ok()?;
    let tracks_of =
        |batch: &Batch| [Order::Publisher, Order::Total].map(|order| Track::of(batch.flow, order));
    Some(Summary {
        last_time: entry.last_time(),
        tracks: entry.stored_batch().into_iter().flat_map(tracks_of).collect(),
    })
}
