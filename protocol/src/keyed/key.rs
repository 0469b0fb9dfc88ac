//! How a key of a bucket is stored: as a retained sample on the topic `$kv/BUCKET/KEY`.

use std::time::Duration;

use crate::access::BUCKET_PREFIX;
use crate::model::{Refusal, check_name};
use crate::topic::Pattern;
use crate::{Attributes, Limits, Value};

/// The most bytes in a key. Every node that stores a bucket keeps its keys in memory.
pub const MAX_KEY_BYTES: usize = 1024;
/// On a put with a TTL, the milliseconds from its stamp until the key expires.
pub const TTL_ATTRIBUTE: &str = "tidings-ttl-ms";
/// On the sample that removes a key, `deleted` or `expired`.
pub const REMOVED_ATTRIBUTE: &str = "tidings-removed";

/// The topic of a key. The error says what is wrong with the bucket's name or the key.
pub fn key_topic(bucket: &str, key: &str) -> Result<String, Refusal> {
    check_key(bucket, key)?;
    Ok([BUCKET_PREFIX, bucket, "/", key].concat())
}

/// The pattern of the topics of a bucket's keys that match `keys`, such as `pump/#`.
pub fn key_pattern(bucket: &str, keys: &str) -> Result<Pattern, Refusal> {
    check_name("a bucket", bucket)?;
    let parse = |text: &str| {
        Pattern::parse(text, &Limits::CEILING)
            .map_err(|error| Refusal::Invalid(format!("bad pattern {keys:?}: {error}")))
    };
    parse(keys)?;
    parse(&[BUCKET_PREFIX, bucket, "/", keys].concat())
}

/// The bucket and the key that a topic stands for. `None` for any other topic.
pub fn split_key_topic(topic: &str) -> Option<(&str, &str)> {
    topic.strip_prefix(BUCKET_PREFIX)?.split_once('/')
}

/// Checks that `topic` is one that [`key_topic`] gives.
pub(super) fn check_key_topic(topic: &str) -> Result<(), Refusal> {
    let (bucket, key) = split_key_topic(topic).unwrap_or_default();
    check_key(bucket, key)
}

fn check_key(bucket: &str, key: &str) -> Result<(), Refusal> {
    check_name("a bucket", bucket)?;
    let is_forbidden = |c: char| c.is_control() || matches!(c, '+' | '#');
    if (1..=MAX_KEY_BYTES).contains(&key.len()) && !key.contains(is_forbidden) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "a key is from 1 to {MAX_KEY_BYTES} bytes, with no '+', '#' or control character"
    )))
}

/// What a sample on a key's topic says has happened to the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyChange {
    /// The payload is the key's new value.
    Put {
        /// How long after the sample's stamp the key expires.
        ttl: Option<Duration>,
    },
    /// A client has deleted the key.
    Deleted,
    /// The key's TTL has run out.
    Expired,
}

impl KeyChange {
    /// The attributes that only [`mark`](Self::mark) may set.
    pub(super) const ATTRIBUTES: [&str; 3] =
        [TTL_ATTRIBUTE, REMOVED_ATTRIBUTE, Attributes::EMPTY_VALUE];

    /// Reads the change from a sample's attributes.
    pub fn of(attributes: &Attributes) -> Self {
        match (attributes.text(REMOVED_ATTRIBUTE), attributes.get(TTL_ATTRIBUTE)) {
            (Some("expired"), _) => Self::Expired,
            (Some(_), _) => Self::Deleted,
            (None, Some(&Value::Integer(ms))) => {
                Self::Put { ttl: Some(Duration::from_millis(ms.unsigned_abs())) }
            }
            (None, _) => Self::Put { ttl: None },
        }
    }

    /// Records the change in the attributes of a sample that has this `payload`. A TTL is rounded up
    /// to a millisecond.
    pub fn mark(self, attributes: &mut Attributes, payload: &[u8]) {
        match self {
            Self::Deleted => drop(attributes.insert(REMOVED_ATTRIBUTE, "deleted")),
            Self::Expired => drop(attributes.insert(REMOVED_ATTRIBUTE, "expired")),
            Self::Put { ttl } => {
                if let Some(ttl) = ttl {
                    let ms = i64::try_from(ttl.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX);
                    attributes.insert(TTL_ATTRIBUTE, ms);
                }
                if payload.is_empty() {
                    attributes.insert(Attributes::EMPTY_VALUE, true);
                }
            }
        }
    }
}
