//! The entries of a lane's log. On disk an entry is a header in postcard, followed by the bodies of
//! its batches in the bytes that their clients encoded.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::wire::Outcome;
use tidings_protocol::{Batch, LaneId, Order, PublisherId, Record, Stamp, Timestamp, Track};
use tidings_replication::{EntrySummary, StorageError};

use super::consumer_groups::GroupChange;
use super::keyed_entry::{Cause, KeyedEntry};
use super::keys;
use super::mqtt_sessions::MqttSessionChange;
use super::range_tombstone::RangeTombstone;
use super::stored::StoredBatch;

/// One entry of a lane's Raft log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Later than every stamp before it in the lane. A stored batch's first sample has this time.
    pub time: Timestamp,
    /// What the entry stores or changes.
    pub content: Content,
}

/// What an entry stores or changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// An empty entry, which shows readers that no earlier stamp is still to come.
    Mark,
    /// Passes a named publisher to a holder, which fences the previous holder.
    Claim {
        /// The id that is derived from the publisher's name.
        publisher: PublisherId,
        /// The new holder. 0 deletes the publisher.
        holder: u64,
    },
    /// A client's batch, with the leader's decision on it.
    Publish {
        /// The publisher epoch. It rises with each broker that the publisher moves to.
        epoch: u32,
        /// The publisher has the outcomes of this flow's batches below this sequence number.
        settled_below: u64,
        /// The packet ids of an MQTT session's QoS 2 samples in the batch.
        packet_ids: Vec<u16>,
        /// The samples. The log keeps the body only if the verdict is `Stored`.
        batch: Batch,
        /// Decided before the entry is proposed, so readers need no state to interpret it.
        verdict: Verdict,
    },
    /// Removes history.
    RangeTombstone(RangeTombstone),
    /// Changes a durable subscription or group.
    Group {
        /// The name of the durable subscription or group.
        name: String,
        /// What happens to it.
        change: Box<GroupChange>,
        /// A dead letter, a step's outputs or keys, or the end of a changelog, stored atomically with
        /// the change.
        samples: Option<Batch>,
    },
    /// Changes an MQTT session.
    MqttSession {
        /// The MQTT client id.
        client: String,
        /// What happens to the MQTT session.
        change: Box<MqttSessionChange>,
        /// The will that the change publishes, stored atomically with it.
        will: Option<Batch>,
    },
    /// What compaction kept of a batch. This variant is never proposed.
    Kept(Batch),
    /// Written by repair in place of everything from the entry's time through this time. This
    /// variant is never proposed.
    Lost(Timestamp),
    /// Records how a named publisher is shown to operators.
    Label {
        /// The id that is derived from the publisher's name.
        publisher: PublisherId,
        /// The name as text.
        name: String,
        /// The user who first claimed the name.
        owner: String,
    },
    /// This term's leader was elected without hearing from every voter. See `lane/truncation.rs`.
    MissedVoters,
    /// Like `Group`, for a step whose outputs are of several flows.
    MultiBatch {
        /// The group's name and its change. `None` once compaction has rewritten the entry.
        group_change: Option<(String, Box<GroupChange>)>,
        /// The batches, in stamp order.
        parts: Vec<Part>,
    },
    /// Keyed writes, the expiry of keys, or the firing of schedules.
    Keyed {
        /// The decisions, and what they change besides the samples.
        keyed: Box<KeyedEntry>,
        /// The batches, in stamp order.
        parts: Vec<Part>,
    },
}

/// One of several batches in an entry. Their bodies follow the header in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// Nanoseconds from the entry's time to the batch's first stamp.
    offset: u32,
    body_bytes: usize,
    batch: Batch,
}

impl Part {
    /// A batch whose first stamp is `offset` nanoseconds after its entry's time.
    pub fn new(offset: u32, batch: Batch) -> Self {
        Self { offset, body_bytes: batch.body.len(), batch }
    }
}

impl Content {
    /// For a client's batch that this entry stores, or whose keyed writes it decides, the batch's header.
    pub(crate) fn accepted_batch(&self) -> Option<&Batch> {
        match self {
            Self::Publish { batch, verdict: Verdict::Stored, .. } => Some(batch),
            Self::Keyed { keyed, .. } => match &keyed.cause {
                Cause::Client { batch, .. } => Some(batch),
                Cause::Expiry | Cause::Schedules { .. } => None,
            },
            _ => None,
        }
    }

    /// The batches that the content stores, each with the nanoseconds from its entry's time to its first
    /// sample's.
    pub(crate) fn batches(&self) -> impl Iterator<Item = (u32, &Batch)> {
        let (single, parts) = match self {
            Self::Publish { batch, verdict: Verdict::Stored, .. } | Self::Kept(batch) => {
                (Some(batch), &[][..])
            }
            Self::Group { samples: batch, .. } | Self::MqttSession { will: batch, .. } => {
                (batch.as_ref(), &[][..])
            }
            Self::MultiBatch { parts, .. } | Self::Keyed { parts, .. } => (None, &parts[..]),
            _ => (None, &[][..]),
        };
        let parts = parts.iter().map(|part| (part.offset, &part.batch));
        single.map(|batch| (0, batch)).into_iter().chain(parts)
    }

    /// The content that changes a consumer group and stores `batches` atomically with the change.
    pub(crate) fn for_group(name: String, change: GroupChange, mut batches: Vec<Batch>) -> Self {
        let change = Box::new(change);
        if batches.len() <= 1 {
            return Self::Group { name, change, samples: batches.pop() };
        }
        let mut parts = Vec::with_capacity(batches.len());
        let mut offset = 0;
        for batch in batches {
            let count = batch.count;
            parts.push(Part::new(offset, batch));
            offset += count;
        }
        Self::MultiBatch { group_change: Some((name, change)), parts }
    }

    /// The name of the consumer group that this content changes, and the change.
    pub(crate) fn group_change(&self) -> Option<(&str, &GroupChange)> {
        match self {
            Self::Group { name, change, .. }
            | Self::MultiBatch { group_change: Some((name, change)), .. } => Some((name, change)),
            _ => None,
        }
    }

    /// For a stage's step, the highest stamp among its inputs, above which the outputs must be
    /// stamped. `None` for any other content.
    pub(crate) fn causal_past(&self) -> Option<Stamp> {
        match self.group_change()? {
            (_, GroupChange::Step { cursor, .. }) => cursor.causal_past,
            _ => None,
        }
    }
}

/// The leader's decision on a batch.
///
/// The last two variants go through the log although they store nothing, because a deposed leader
/// with stale state could reach them wrongly. Committing proves that the leader is current.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Stored,
    /// The batch is not stored, for this reason.
    Refused(String),
    /// The lane no longer knows where the publisher's flow stands.
    FlowUnknown,
    /// The publisher's name has passed to another holder.
    Superseded,
}

impl Verdict {
    /// Whether a batch with this verdict uses up its sequence numbers, so that the flow's next
    /// batch is numbered after it.
    pub fn uses_sequence_numbers(&self) -> bool {
        matches!(self, Self::Stored | Self::Refused(_))
    }

    /// What to tell the publisher, if the batch's entry has this `time`.
    pub fn outcome(&self, time: Timestamp) -> Outcome {
        match self {
            Self::Stored => Outcome::Stored(time),
            Self::Refused(reason) => Outcome::Refused(reason.clone()),
            Self::FlowUnknown => Outcome::PublisherExpired,
            Self::Superseded => Outcome::Superseded,
        }
    }
}

impl Entry {
    /// The bytes to append to the log.
    pub fn encode(&self) -> Bytes {
        let mut bytes = encode(self);
        bytes.reserve_exact(self.batches().map(|(_, batch)| batch.body.len()).sum());
        for (_, batch) in self.batches() {
            bytes.extend_from_slice(&batch.body);
        }
        bytes.into()
    }

    /// The inverse of [`encode`](Self::encode). Batch bodies share the memory of `bytes`.
    pub fn decode(bytes: &Bytes) -> Result<Self, StorageError> {
        let (mut entry, body): (Self, _) =
            postcard::take_from_bytes(bytes).map_err(|_| StorageError::damaged("an entry"))?;
        let mut body = bytes.slice(bytes.len() - body.len()..);
        match &mut entry.content {
            Content::Publish { batch, .. }
            | Content::Group { samples: Some(batch), .. }
            | Content::MqttSession { will: Some(batch), .. }
            | Content::Kept(batch) => batch.body = body,
            Content::MultiBatch { parts, .. } | Content::Keyed { parts, .. } => {
                for part in parts {
                    if part.body_bytes > body.len() {
                        return Err(StorageError::damaged("an entry"));
                    }
                    part.batch.body = body.split_to(part.body_bytes);
                }
            }
            _ => {}
        }
        if entry.batches().any(|(_, batch)| batch.count == 0) {
            return Err(StorageError::damaged("an entry"));
        }
        Ok(entry)
    }

    /// The time of an encoded entry, which is read without decoding the rest.
    pub(crate) fn time_of(bytes: &[u8]) -> Option<Timestamp> {
        postcard::from_bytes(bytes).ok()
    }

    /// Every record that the entry stores, with its time and the bytes that encode it.
    pub(crate) fn records(&self) -> impl Iterator<Item = (Timestamp, Record<'_>, &[u8])> {
        self.batches().flat_map(|(first, batch)| {
            let indexed = batch.records().zip(0..);
            indexed.map(move |((record, encoded), index)| (first.plus(index), record, encoded))
        })
    }

    /// The batches that the entry stores, each with the time of its first sample.
    pub(crate) fn batches(&self) -> impl Iterator<Item = (Timestamp, &Batch)> {
        self.content.batches().map(|(offset, batch)| (self.time.plus(offset), batch))
    }

    /// How many samples the entry stores.
    pub fn count(&self) -> u32 {
        self.batches().map(|(_, batch)| batch.count).sum()
    }

    /// Joins the entries that compaction made from the batches of one entry. `None` if there are
    /// none.
    pub(crate) fn join_kept(mut kept: Vec<Self>) -> Option<Self> {
        if kept.len() <= 1 {
            return kept.pop();
        }
        let first = kept[0].time;
        let part = |(time, batch): (Timestamp, &Batch)| {
            Part::new((time.0 - first.0) as u32, batch.clone())
        };
        let parts = kept.iter().flat_map(Self::batches).map(part).collect();
        Some(Self { time: first, content: Content::MultiBatch { group_change: None, parts } })
    }

    /// A [`Content::Kept`] entry for the samples of `stored` from time `first` through `last`,
    /// which `body` encodes.
    pub fn from_kept_range(
        stored: &StoredBatch,
        (first, last): (Timestamp, Timestamp),
        body: Bytes,
    ) -> Self {
        let sequence = stored.batch.sequence + (first.0 - stored.stamp.time().0);
        let count = (last.0 - first.0) as u32 + 1;
        Self {
            time: first,
            content: Content::Kept(Batch { sequence, count, body, ..stored.batch }),
        }
    }

    /// A [`Content::Kept`] entry for some samples of `stored`. Placeholders fill the holes, so the
    /// samples keep their stamps and sequence numbers. `None` if `samples` is empty.
    pub fn from_kept_samples(
        stored: &StoredBatch,
        samples: &[(Timestamp, Record<'_>)],
    ) -> Option<Self> {
        let first = samples.first()?.0;
        let last = samples.last()?.0;
        let mut body = Vec::new();
        let mut next = first;
        for (time, record) in samples {
            for _ in next.0..time.0 {
                Record::WITHDRAWN.append_to(&mut body);
            }
            record.append_to(&mut body);
            next = time.plus(1);
        }
        Some(Self::from_kept_range(stored, (first, last), body.into()))
    }

    /// For a [`Content::Lost`] entry, the first and last times of the lost span.
    pub fn lost_span(&self) -> Option<(Timestamp, Timestamp)> {
        if let Content::Lost(to) = self.content { Some((self.time, to)) } else { None }
    }

    /// The last time that the entry covers: that of its last sample, the end of its lost span, or
    /// else its own time. The next entry must be later.
    pub fn last_time(&self) -> Timestamp {
        let own =
            self.batches().last().map_or(self.time, |(time, batch)| time.plus(batch.count - 1));
        self.lost_span().map_or(own, |(_, to)| to)
    }

    /// The batches that the entry stores, stamped as samples of `lane`.
    pub fn stored(&self, lane: LaneId) -> impl Iterator<Item = StoredBatch> {
        self.batches().map(move |(time, batch)| StoredBatch {
            stamp: Stamp::new(time, lane),
            batch: batch.clone(),
        })
    }
}

/// Tells a lane's log how to index an encoded entry: by its span of time and its tracks. Also
/// appends the entry's keys for the block's Bloom filter to `keys`. An entry that records a loss is
/// indexed so that every reader sees it. `None` if the entry cannot be decoded.
pub fn summarize(bytes: &Bytes, keys: &mut Vec<u32>) -> Option<EntrySummary> {
    let entry = Entry::decode(bytes).ok()?;
    let tracks = if entry.lost_span().is_some() {
        keys.extend([keys::ANY, keys::RETAINED]);
        Track::all().collect()
    } else {
        for (_, batch) in entry.batches() {
            keys::add_keys(batch, keys);
        }
        let tracks_of = |(_, batch): (_, &Batch)| {
            [Order::Publisher, Order::Total].map(|order| Track::of(batch.flow, order))
        };
        entry.batches().flat_map(tracks_of).collect()
    };
    Some(EntrySummary { first_time: entry.time, last_time: entry.last_time(), tracks })
}

/// Encodes the entry that stands for a span of which no replica has an intact copy.
pub fn encode_lost_span(from: Timestamp, to: Timestamp) -> Bytes {
    Entry { time: from, content: Content::Lost(to) }.encode()
}
