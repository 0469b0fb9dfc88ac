//! One sample, as it is encoded in the body of a batch. The encoding is both the wire format and
//! the format on disk.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::planted::Bug;
use crate::topic::check_topic;
use crate::{Attributes, Limits, Timestamp, decode_attributes};

/// Whether a sample is, or was, its topic's current (retained) value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retention {
    /// The sample was not published as retained.
    #[default]
    None,
    /// The sample is the current value unless a later sample is retained. An empty payload clears
    /// the value.
    Retained,
    /// Like `Retained`, but the sample is no part of history: its subscribers got it best-effort,
    /// or a policy has since removed it.
    OnlyCurrent,
    /// The sample was retained, and compaction has seen a later value.
    Replaced,
}

impl Retention {
    /// Whether the sample may still be its topic's current value.
    pub fn may_be_current(self) -> bool {
        matches!(self, Self::Retained | Self::OnlyCurrent)
    }
}

/// One sample within a batch, borrowed from the batch's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record<'a> {
    /// Empty only in [`Record::WITHDRAWN`].
    pub topic: &'a str,
    /// The attributes, as `encode_attributes` gives them.
    #[serde(with = "serde_bytes")]
    pub attributes: &'a [u8],
    /// Microseconds from `Batch::origin`, the batch's publish time, until the sample's lifespan ends.
    /// `None` is for ever.
    pub expires_after_us: Option<u64>,
    /// Whether the sample is its topic's retained value.
    pub retention: Retention,
    /// The application's bytes.
    #[serde(with = "serde_bytes")]
    pub payload: &'a [u8],
}

impl Record<'_> {
    /// A placeholder that uses up the sequence number of a sample which was withdrawn before it was
    /// sent, or compacted away.
    pub const WITHDRAWN: Record<'static> = Record {
        topic: "",
        attributes: &[],
        expires_after_us: None,
        retention: Retention::None,
        payload: &[],
    };

    /// Whether the record is the [`WITHDRAWN`](Self::WITHDRAWN) placeholder.
    pub fn is_withdrawn(&self) -> bool {
        self.topic.is_empty()
    }

    /// Encodes the record at the end of a batch's body.
    pub fn append_to(&self, body: &mut Vec<u8>) {
        postcard::to_io(self, body).expect("a vector takes any write");
    }

    /// Whether subscribers get the sample, live or in a replay.
    pub fn is_history(&self) -> bool {
        !self.is_withdrawn() && self.retention != Retention::OnlyCurrent
    }

    /// A hash of the sample's content and its sequence number, by which a named publisher checks that a
    /// repeat equals the original. Lanes store sums of these hashes, so the formula must never change.
    pub fn digest(&self, sequence: u64) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        let head = [sequence, self.topic.len() as u64, self.attributes.len() as u64];
        hasher.update(head.map(u64::to_le_bytes).as_flattened());
        for part in [self.topic.as_bytes(), self.attributes, self.payload] {
            hasher.update(part);
        }
        hasher.finalize()
    }

    /// When the sample's lifespan ends, given `origin`, its batch's publish time. [`Timestamp::END`]
    /// if it never does.
    pub fn expiry(&self, origin: Timestamp) -> Timestamp {
        self.expires_after_us.map_or(Timestamp::END, |after| origin + Duration::from_micros(after))
    }

    /// Whether the sample's lifespan has ended at cluster time `now`.
    pub fn has_expired(&self, origin: Timestamp, now: Timestamp) -> bool {
        self.expires_after_us.is_some_and(|after| origin + Duration::from_micros(after) <= now)
            && !Bug::NoExpiry.is_planted()
    }

    /// Whether the sample, if it is retained, clears its topic's value. An empty payload does that,
    /// unless it is marked as an empty value.
    pub fn is_clear(&self) -> bool {
        let is_empty_value = || {
            decode_attributes(self.attributes)
                .is_some_and(|attributes| attributes.get(Attributes::EMPTY_VALUE).is_some())
        };
        self.payload.is_empty() && !is_empty_value()
    }

    /// Checks the topic, and the sizes of the payload and the attributes.
    pub(crate) fn check(&self, limits: &Limits) -> Result<(), String> {
        check_topic(self.topic, limits).map_err(|error| format!("bad topic: {error}"))?;
        limits.check_payload(self.payload.len()).map_err(|error| error.to_string())?;
        if !self.attributes.is_empty() {
            limits.check_attribute_bytes(self.attributes.len()).map_err(|e| e.to_string())?;
            let attributes = decode_attributes(self.attributes).ok_or("malformed attributes")?;
            limits.check_attributes(attributes.iter().count()).map_err(|e| e.to_string())?;
        }
        Ok(())
    }
}

impl<'a> Record<'a> {
    /// Decodes the record at the front of `rest`, and advances past it. `None` if it is malformed.
    ///
    /// This reads postcard's format by hand, because every node and client decodes every sample and
    /// serde takes several times as long.
    #[inline]
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let topic = str::from_utf8(take_bytes(rest)?).ok()?;
        let attributes = take_bytes(rest)?;
        let expires_after_us = match rest.split_off_first()? {
            0 => None,
            1 => Some(take_varint(rest)?),
            _ => return None,
        };
        let kinds =
            [Retention::None, Retention::Retained, Retention::OnlyCurrent, Retention::Replaced];
        let retention = *kinds.get(usize::from(*rest.split_off_first()?))?;
        Some(Self { topic, attributes, expires_after_us, retention, payload: take_bytes(rest)? })
    }
}

/// Decodes a length and that many bytes from the front of `rest`.
#[inline]
fn take_bytes<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_varint(rest)?.try_into().ok()?;
    rest.split_off(..length)
}

/// Decodes a postcard varint from the front of `rest`, with fast paths for one and two bytes.
#[inline]
fn take_varint(rest: &mut &[u8]) -> Option<u64> {
    let number;
    (number, *rest) = match **rest {
        [low @ ..0x80, ..] => (low.into(), &rest[1..]),
        [low, high @ ..0x80, ..] => (u64::from(low & 0x7F) | u64::from(high) << 7, &rest[2..]),
        _ => postcard::take_from_bytes(rest).ok()?,
    };
    Some(number)
}

/// Iterates over a batch's body, giving each record with the bytes that encode it. Iteration stops
/// at malformed bytes, and the field holds the bytes that are not yet read.
#[derive(Clone, Debug)]
pub struct Records<'a>(pub &'a [u8]);

impl<'a> Iterator for Records<'a> {
    type Item = (Record<'a>, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let mut rest = self.0;
        let record = Record::take(&mut rest)?;
        let encoded = &self.0[..self.0.len() - rest.len()];
        self.0 = rest;
        Some((record, encoded))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(9), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_record_reads_back_as_it_was_written_and_not_at_all_if_it_is_truncated(
            topic in ".{0,80}",
            size in prop::sample::select(&[0, 127, 128, 16_383, 16_384]),
            expires_after_us: Option<u64>,
            retention in prop::sample::select(&[Retention::None, Retention::Retained, Retention::OnlyCurrent, Retention::Replaced]),
            cut: prop::sample::Index,
        ) {
            let payload = &vec![7; size];
            let mut body = Vec::new();
            let record = Record { topic: &topic, attributes: topic.as_bytes(), expires_after_us, retention, payload };
            record.append_to(&mut body);
            prop_assert_eq!(Records(&body).next(), Some((record, &body[..])));
            prop_assert_eq!(Records(&body[..cut.index(body.len())]).next(), None);
        }
    }
}
