//! A stage's keys, as a step carries them and as its group's home lane stores them.
//!
//! The lane keeps them in a *changelog*: one retained sample for each key, under a
//! [marker topic](MarkerTopic). The batch of each step with keys ends with a *marker*, a retained sample
//! on the marker topic itself, so a reader that has reached a marker has whole steps. A reset, an expiry or
//! a deletion clears the marker, which frees every key.

use std::sync::LazyLock;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::access::MarkerTopic;
use crate::format::encode;
use crate::model::Refusal;
use crate::{
    Attributes, Batch, Flow, Limits, Order, Priority, PublisherId, Record, Records, Reliability,
    Retention, Timestamp,
};

/// The characters that are written as `%XX` in a key's topic level.
const ESCAPED: [char; 5] = ['%', '/', '+', '#', '\0'];
/// The most bytes in a key's record besides its topic and value.
const RECORD_OVERHEAD_BYTES: usize = 32;

/// The encoded attributes that tell an empty value from a removal.
static EMPTY_VALUE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut attributes = Attributes::default();
    attributes.insert(Attributes::EMPTY_VALUE, true);
    encode(&attributes)
});

/// A group's changelog, as its home lane has committed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changelog {
    /// The topic of the markers, under which the keys are.
    pub marker_topic: String,
    /// The time of the entry that stored the first keys.
    pub began: Timestamp,
    /// The time in the latest marker's stamp.
    pub last_marker: Timestamp,
}

/// What one sample of a changelog says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangelogRecord<'a> {
    /// A key and its new value, or `None` for a removal.
    Key(String, Option<&'a [u8]>),
    /// A step ends here, which was stored under this fencing number.
    Marker(u64),
    /// The keys have been freed.
    End,
}

impl Changelog {
    /// The flow of every changelog, so that a follower reads one track.
    pub const FLOW: Flow = Flow {
        reliability: Reliability::ExactlyOnce,
        order: Order::Publisher,
        priority: Priority::NORMAL,
    };

    /// The pattern to which a follower subscribes.
    pub fn pattern(&self) -> String {
        format!("{}/#", self.marker_topic)
    }

    /// The batch that frees the keys.
    pub fn end_batch(&self, origin: Timestamp) -> Batch {
        let mut body = Vec::new();
        retained(&self.marker_topic, &[]).append_to(&mut body);
        batch_of(&self.marker_topic, 1, origin, body)
    }

    /// Reads a sample of a changelog. `None` if it is of none, or is malformed.
    pub fn read<'a>(record: &Record<'a>) -> Option<ChangelogRecord<'a>> {
        let (_, level) = MarkerTopic::split(record.topic)?;
        let value = (!record.is_clear()).then_some(record.payload);
        Some(match (level, value) {
            ("", Some(fence)) => {
                ChangelogRecord::Marker(u64::from_le_bytes(fence.try_into().ok()?))
            }
            ("", None) => ChangelogRecord::End,
            _ => ChangelogRecord::Key(key_in(level)?, value),
        })
    }
}

/// The keys that one step changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangedKeys {
    count: u32,
    /// The records as they will be stored, but with only a slash and the escaped key in each topic.
    records: Bytes,
}

impl ChangedKeys {
    /// The most bytes in a key.
    pub const MAX_KEY_BYTES: usize = 4096;
    /// The most keys and outputs in a step that has keys. The marker takes an entry's last place.
    pub const MAX_RECORDS: u32 = Batch::MAX_SAMPLES - 1;

    /// Encodes each key with its new value, or `None` for a removal.
    pub fn encode<'a>(changes: impl IntoIterator<Item = (&'a str, Option<&'a [u8]>)>) -> Self {
        let mut count = 0_u32;
        let mut records = Vec::new();
        let mut level = String::new();
        for (key, value) in changes {
            write_level(key, &mut level);
            let mut record = retained(&level, value.unwrap_or_default());
            if value.is_some_and(<[u8]>::is_empty) {
                record.attributes = &EMPTY_VALUE;
            }
            record.append_to(&mut records);
            count = count.saturating_add(1);
        }
        Self { count, records: records.into() }
    }

    /// How many changes there are.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The most bytes that a key with a value of this size adds to a step of `group`.
    pub fn stored_bytes(group: &str, key: &str, value_bytes: usize) -> usize {
        let level_bytes = 1 + key.len() + 2 * key.matches(ESCAPED).count();
        RECORD_OVERHEAD_BYTES + prefix_bytes(group) + level_bytes + value_bytes
    }

    /// The most bytes that the changes take in the entry of a step of `group`, without the marker.
    pub(super) fn total_stored_bytes(&self, group: &str) -> usize {
        self.records.len() + self.count as usize * prefix_bytes(group)
    }

    /// Checks the encoding, and the size of each key and value.
    pub(super) fn validate(&self, limits: &Limits) -> Result<(), Refusal> {
        let malformed = || Refusal::Invalid("a step has a malformed key".into());
        let mut records = Records(&self.records);
        for _ in 0..self.count {
            let (record, _) = records.next().ok_or_else(malformed)?;
            let key_bytes = key_bytes_in(record.topic).ok_or_else(malformed)?;
            if key_bytes > Self::MAX_KEY_BYTES {
                return Err(Refusal::Invalid(format!(
                    "a key has {key_bytes} bytes, and may have {}; use a shorter key, such as a hash",
                    Self::MAX_KEY_BYTES
                )));
            }
            limits.check_payload(record.payload.len())?;
            let has_valid_attributes = record.attributes.is_empty()
                || (record.payload.is_empty() && record.attributes == &EMPTY_VALUE[..]);
            let plain = Record { attributes: &[], ..record };
            if !has_valid_attributes || plain != retained(record.topic, record.payload) {
                return Err(malformed());
            }
        }
        if records.0.is_empty() { Ok(()) } else { Err(malformed()) }
    }

    /// The batch that stores the changes under `marker_topic`, and ends with the marker of a step under
    /// `fence`.
    pub fn to_batch(&self, marker_topic: &str, fence: u64, origin: Timestamp) -> Batch {
        let capacity = self.records.len() + (self.count as usize + 2) * (marker_topic.len() + 1);
        let mut body = Vec::with_capacity(capacity);
        let mut topic = marker_topic.to_owned();
        for (record, _) in Records(&self.records) {
            topic.truncate(marker_topic.len());
            topic.push_str(record.topic);
            Record { topic: &topic, ..record }.append_to(&mut body);
        }
        retained(marker_topic, &fence.to_le_bytes()).append_to(&mut body);
        batch_of(marker_topic, self.count + 1, origin, body)
    }
}

/// The most bytes that a marker topic of `group` adds to a record, with the growth of the topic's length.
fn prefix_bytes(group: &str) -> usize {
    MarkerTopic::MAX_OVERHEAD_BYTES + group.len() + 1
}

fn retained<'a>(topic: &'a str, payload: &'a [u8]) -> Record<'a> {
    Record { topic, payload, retention: Retention::Retained, ..Record::WITHDRAWN }
}

/// A batch of a changelog. Its sequence numbers mean nothing, since a step's serial detects a resend.
fn batch_of(marker_topic: &str, count: u32, origin: Timestamp, body: Vec<u8>) -> Batch {
    let publisher = PublisherId::named(marker_topic);
    Batch { publisher, flow: Changelog::FLOW, sequence: 1, count, origin, body: body.into() }
}

/// Replaces the text of `level` with a slash and the escaped `key`.
fn write_level(key: &str, level: &mut String) {
    level.clear();
    level.push('/');
    for character in key.chars() {
        if ESCAPED.contains(&character) {
            level.push_str(&format!("%{:02X}", u32::from(character)));
        } else {
            level.push(character);
        }
    }
}

/// The character for which the escape at the start of `text`, after its percent sign, stands.
fn unescape(text: &str) -> Option<char> {
    let codes = ["25", "2F", "2B", "23", "00"];
    codes.iter().position(|code| text.starts_with(code)).map(|index| ESCAPED[index])
}

/// The size of the key in `level`. `None` unless `write_level` could have written that.
fn key_bytes_in(level: &str) -> Option<usize> {
    let escaped = level.strip_prefix('/')?;
    let mut bytes = escaped.len();
    for (index, found) in escaped.match_indices(ESCAPED) {
        unescape(&escaped[index + 1..]).filter(|_| found == "%")?;
        bytes -= 2;
    }
    Some(bytes)
}

/// The reverse of `write_level`.
fn key_in(level: &str) -> Option<String> {
    let mut pieces = level.strip_prefix('/')?.split('%');
    let mut key = pieces.next()?.to_owned();
    for piece in pieces {
        key.push(unescape(piece)?);
        key.push_str(&piece[2..]);
    }
    Some(key)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topic::{Pattern, check_topic};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_key_reads_back_from_a_valid_topic_within_its_stated_size(
            key in "[a-cé%/+#$0-5F\\x00]{0,12}",
            value in prop::option::of(prop::collection::vec(any::<u8>(), 0..3)),
        ) {
            let keys = ChangedKeys::encode([(key.as_str(), value.as_deref())]);
            prop_assert_eq!(keys.validate(&Limits::default()), Ok(()));
            let marker_topic = MarkerTopic::format("g", u64::MAX, "ann#1");
            let batch = keys.to_batch(&marker_topic, 7, Timestamp::START);
            let records = Vec::from_iter(batch.records());
            let read = Vec::from_iter(records.iter().map(|(record, _)| Changelog::read(record)));
            let expected = [ChangelogRecord::Key(key.clone(), value.as_deref()), ChangelogRecord::Marker(7)];
            prop_assert_eq!(read, expected.map(Some));
            let (record, encoded) = records[0];
            prop_assert_eq!(check_topic(record.topic, &Limits::default()), Ok(()));
            let one_level = Pattern::new_unchecked(format!("{marker_topic}/+"));
            prop_assert!(one_level.matches(record.topic));
            prop_assert!(encoded.len() <= keys.total_stored_bytes("g"));
            let stated = ChangedKeys::stored_bytes("g", &key, value.map_or(0, |value| value.len()));
            prop_assert!(keys.total_stored_bytes("g") <= stated);
        }
    }

    #[test]
    fn a_step_cannot_forge_a_marker_or_leave_its_changelog() {
        for topic in ["", "x", "/a/b", "/#", "/%41", "/%2"] {
            let mut records = Vec::new();
            retained(topic, b"1").append_to(&mut records);
            let keys = ChangedKeys { count: 1, records: records.into() };
            assert!(keys.validate(&Limits::default()).is_err(), "{topic:?}");
        }
    }
}
