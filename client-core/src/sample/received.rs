//! A sample inside the core: decoded from a broker's batch, and then delivered with its cursor.
//!
//! Inboxes and group workers make these. Both types share the batch's memory and copy no payload.

use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::wire::{Backoff, Retry, SkipReason, redriven_record};
use tidings_protocol::{
    AckTracker, Cursor, Flow, Order, Priority, PublisherId, Record, Records, Reliability,
    Requested, Run, Stamp, Timestamp, Track,
};

use crate::error::Error;

/// One sample that a broker has sent to a subscription.
#[derive(Clone, Debug)]
pub struct ReceivedSample {
    /// The sample's record, as its publisher encoded it.
    pub encoded: Bytes,
    /// The payload's length. Keeping it and `can_expire` spares most samples a second decoding.
    payload_bytes: usize,
    /// Whether the sample has a lifespan.
    pub can_expire: bool,
    /// The publisher that sent the sample.
    pub publisher: PublisherId,
    /// The sample's number in its publisher's flow.
    pub sequence: u64,
    /// The cluster time at which the publisher began the sample's batch.
    pub origin: Timestamp,
    /// The QoS that the publisher offered.
    pub offered: Flow,
    /// The priority that the sample was published with.
    pub priority: Priority,
    /// The weaker of the offered and the requested reliability.
    pub reliability: Reliability,
    /// The weaker of the offered and the requested order.
    pub order: Order,
    /// The track of the subscription's cursor that the sample belongs to.
    pub track: Track,
    /// `None` for a sample that was published best-effort.
    pub stamp: Option<Stamp>,
}

impl ReceivedSample {
    /// Decodes sample number `index` of `run`, which starts at byte `offset` of the batch's body,
    /// for a subscription that requested `qos`.
    pub(crate) fn decode(
        run: &Run,
        index: u32,
        offset: usize,
        qos: &Requested,
    ) -> Result<Self, Error> {
        let batch = &run.batch;
        let malformed = || Error::Failed("the broker sent a malformed sample".into());
        let (record, encoded) = Records(&batch.body[offset..]).next().ok_or_else(malformed)?;
        Ok(Self {
            encoded: batch.body.slice(offset..offset + encoded.len()),
            payload_bytes: record.payload.len(),
            can_expire: record.expires_after_us.is_some(),
            publisher: batch.publisher,
            sequence: batch.sequence.saturating_add(run.offset(index).into()),
            origin: batch.origin,
            offered: batch.flow,
            priority: batch.flow.priority,
            reliability: batch.flow.reliability.min(qos.reliability()),
            order: batch.flow.order.min(qos.order()),
            track: Track::of(batch.flow, qos.order()),
            stamp: run.stamp_of(index),
        })
    }

    /// Why the sample is too old to deliver at cluster time `time`, if it is.
    pub(crate) fn skip_reason(&self, qos: &Requested, time: Timestamp) -> Option<SkipReason> {
        if qos.freshness.is_some_and(|freshness| time - self.origin > freshness) {
            Some(SkipReason::Stale)
        } else if self.record().has_expired(self.origin, time) {
            Some(SkipReason::Expired)
        } else {
            None
        }
    }

    /// Decodes the sample's topic, attributes and payload.
    pub fn record(&self) -> Record<'_> {
        Records(&self.encoded).next().expect("the record was decoded once").0
    }

    /// The payload, found without decoding the record.
    pub fn payload(&self) -> &[u8] {
        &self.encoded[self.encoded.len() - self.payload_bytes..]
    }

    /// Lets the cursor pass the sample though the application never gets it.
    pub(crate) fn mark_skipped(&self, acks: &mut AckTracker) {
        if let Some(stamp) = self.stamp {
            acks.acknowledge(stamp, self.track);
        }
    }
}

/// The role in which the application received a sample, which decides how it is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberRole {
    /// A subscriber that keeps its own cursor.
    Plain,
    /// The holder of a durable subscription, or a standby group's active member.
    Holder {
        /// The fencing number under which it holds the subscription.
        fence: u64,
    },
    /// A standby that receives too. Its acknowledgements are not saved.
    HotStandby,
    /// A member of a shared group.
    Worker {
        /// The group coordinator's number for this assignment of the sample.
        ticket: u64,
        /// Which attempt at the sample this is, from 1.
        attempt: u32,
    },
}

/// A sample as it leaves the core, with what is needed to work out the cursor after it.
#[derive(Clone, Debug)]
pub struct Delivered {
    sample: ReceivedSample,
    /// What had been executed when the sample was delivered.
    cursor_before: Arc<Cursor>,
    /// Whether every earlier sample of its track had been executed by then.
    is_next_in_track: bool,
    /// Whether the sample is a dead letter that has been given back to a standby group.
    pub is_redriven: bool,
    /// The role in which the application receives the sample.
    pub role: MemberRole,
}

impl std::ops::Deref for Delivered {
    type Target = ReceivedSample;

    fn deref(&self) -> &ReceivedSample {
        &self.sample
    }
}

impl Delivered {
    pub(crate) fn new(sample: ReceivedSample, acks: &AckTracker) -> Self {
        let is_next_in_track =
            sample.stamp.is_some_and(|stamp| acks.is_oldest_open(stamp, sample.track));
        let cursor_before = acks.executed().clone();
        Self {
            sample,
            cursor_before,
            is_next_in_track,
            is_redriven: false,
            role: MemberRole::Plain,
        }
    }

    /// A delivery to a member of a shared group, which knows the group's cursor only as it was when
    /// the member joined.
    pub(crate) fn in_shared_group(
        sample: ReceivedSample,
        cursor_at_join: Arc<Cursor>,
        role: MemberRole,
    ) -> Self {
        let cursor_before = cursor_at_join;
        Self { sample, cursor_before, is_next_in_track: false, is_redriven: false, role }
    }

    /// If the sample is a redriven copy, turns it into the sample that it gives back.
    pub(crate) fn unwrap_redriven(&mut self) {
        let Some(original) = redriven_record(&self.record()) else { return };
        let start = self.encoded.len() - original.len();
        self.sample.encoded = self.encoded.slice(start..);
        self.sample.payload_bytes = self.record().payload.len();
        self.is_redriven = true;
    }

    /// Checks that the sample can be refused, and that its group can honour `retry`.
    pub(crate) fn check_refusal(&self, retry: Retry) -> Result<(), Error> {
        let problem = if !matches!(self.role, MemberRole::Worker { .. }) {
            "only a member of a shared group can refuse a sample or give it up"
        } else if retry != Retry::Backoff && self.reliability == Reliability::BestEffort {
            "the sample or its group is best-effort, so it is neither tried again nor made a dead letter"
        } else if matches!(retry, Retry::After(delay) if delay > Backoff::MAX_DELAY) {
            "a retry may be put off for 7 days at most; for longer, schedule a new sample"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem.into()))
    }

    /// The ticket under which a shared group times the sample. Fails if it has no ack timeout.
    pub(crate) fn timed_ticket(&self) -> Result<u64, Error> {
        let problem = match self.role {
            MemberRole::Worker { ticket, .. } if self.stamp.is_some() => return Ok(ticket),
            MemberRole::Worker { .. } => "a best-effort sample has no ack timeout to restart",
            _ => "only a sample of a shared group has an ack timeout to restart",
        };
        Err(Error::Invalid(problem.into()))
    }

    /// The cursor as it will be once this sample is done. If no earlier sample of its track was
    /// unfinished, it covers the track up to this sample. Otherwise only this sample is added.
    pub fn cursor(&self) -> Cursor {
        let mut cursor = Cursor::clone(&self.cursor_before);
        if let Some(stamp) = self.stamp {
            cursor.causal_past = cursor.causal_past.max(self.stamp);
            let after =
                if self.is_next_in_track { Timestamp::START } else { stamp.time().previous() };
            cursor.finish(stamp.lane(), self.track, after, stamp.time());
        }
        cursor
    }
}
