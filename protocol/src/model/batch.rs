//! Batches of samples, as publishers send them, and runs, the parts of them that subscribers get.
//!
//! A client encodes a sample once, and those same bytes are what lanes store and subscribers
//! receive.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_filter::{FilterInput, SampleView};

use crate::{Flow, Limits, PublisherId, Record, Records, Stamp, Timestamp};

/// Consecutive samples of one flow. A batch never changes once it is sent, so a lane recognises a
/// resend by its first sequence number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// The publisher that numbered the samples.
    pub publisher: PublisherId,
    /// The QoS that every sample in the batch offers.
    pub flow: Flow,
    /// The number of the first sample within its flow, from 1.
    pub sequence: u64,
    /// The number of records in `body`, including `Record::WITHDRAWN` placeholders.
    pub count: u32,
    /// The cluster time of the first sample's publish call, from which lifespans count.
    pub origin: Timestamp,
    /// The encoded records. They travel after the frame's header, so that they are not copied.
    #[serde(skip)]
    pub body: Bytes,
}

impl Batch {
    /// A batch takes no further sample once its body is this long.
    pub const FULL_BYTES: usize = 64 << 10;

    /// How long a lane remembers the batches of an unnamed publisher that has stopped sending.
    pub const DEDUPLICATION_WINDOW: Duration = Duration::from_secs(24 * 3600);

    /// A batch takes no further sample once it is this old, so its origin is close to the time at
    /// which each of its samples was published.
    pub const MAX_LINGER: Duration = Duration::from_millis(5);

    /// The most samples that a batch may hold.
    pub const MAX_SAMPLES: u32 = 1 << 14;

    /// Iterates over the records in the body.
    pub fn records(&self) -> Records<'_> {
        Records(&self.body)
    }

    /// Presents one of the batch's records to filters.
    pub fn filter_input<'a>(&'a self, record: Record<'a>) -> FilterInput<'a> {
        let Record { topic, attributes, payload, .. } = record;
        let priority = self.flow.priority.level();
        let publisher = &self.publisher;
        FilterInput::new(SampleView { topic, priority, publisher, attributes, payload })
    }

    /// The sequence number at which the flow's next batch starts.
    pub fn next_sequence(&self) -> u64 {
        self.sequence + u64::from(self.count)
    }

    /// Checks a batch that a client sent.
    ///
    /// The outer error is a malformed batch, which no library sends. The inner error is the reason
    /// why this broker refuses a sample. For a valid batch, the `bool` is true if any sample writes
    /// a retained value.
    pub fn check(&self, limits: &Limits) -> Result<Result<bool, String>, &'static str> {
        self.check_up_to(Self::FULL_BYTES, limits)
    }

    /// Like [`check`](Self::check), with `full_bytes` in the place of [`Self::FULL_BYTES`].
    pub(crate) fn check_up_to(
        &self,
        full_bytes: usize,
        limits: &Limits,
    ) -> Result<Result<bool, String>, &'static str> {
        if !(1..=Self::MAX_SAMPLES).contains(&self.count) || !(1..1 << 62).contains(&self.sequence)
        {
            return Err("a batch is misnumbered");
        }
        let Flow { reliability, order, priority } = self.flow;
        let mut validity =
            Flow::new(reliability, Some(order), priority).map(drop).map_err(|e| e.to_string());
        let mut records = self.records();
        let mut retains = false;
        for _ in 0..self.count {
            if self.body.len() - records.0.len() >= full_bytes {
                return Err("a batch is overfull");
            }
            let (record, _) = records.next().ok_or("a batch holds a malformed sample")?;
            if validity.is_ok() && record != Record::WITHDRAWN {
                validity = record.check(limits);
                retains |= record.retention.may_be_current();
            }
        }
        if !records.0.is_empty() {
            return Err("a batch holds more samples than it counts");
        }
        Ok(validity.map(|()| retains))
    }
}

/// The samples of one batch that one subscription receives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// The batch's header unchanged, with only the subscription's samples in its body. So `batch.count`
    /// is still that of the whole batch.
    pub batch: Batch,
    /// The stamp of the whole batch's first sample. The others follow a nanosecond apart.
    /// Best-effort samples have none.
    pub stamp: Option<Stamp>,
    /// The index in the whole batch of each of the run's samples. `None` if the run is the whole batch.
    pub indexes: Option<Vec<u32>>,
}

impl Run {
    /// The number of samples in the run.
    pub fn len(&self) -> u32 {
        self.indexes.as_ref().map_or(self.batch.count, |picked| picked.len() as u32)
    }

    /// Whether the run holds no sample.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The offset in the whole batch of the run's `nth` sample.
    pub fn offset(&self, nth: u32) -> u32 {
        self.indexes.as_ref().map_or(nth, |picked| picked[nth as usize])
    }

    /// The stamp of the run's `nth` sample. `None` for best-effort samples.
    pub fn stamp_of(&self, nth: u32) -> Option<Stamp> {
        self.stamp.map(|first| Stamp::new(first.time().plus(self.offset(nth)), first.lane()))
    }

    /// The bytes that the run takes from its subscription's flow-control window: about the memory that
    /// the run occupies, with 256 bytes for its header.
    pub fn cost(&self) -> u32 {
        (256 + self.batch.body.len() + 4 * self.indexes.as_ref().map_or(0, Vec::len)) as u32
    }
}
