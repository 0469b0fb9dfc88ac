//! The keys that a block's Bloom filter holds for its samples, so that a scan can skip blocks.
//!
//! A sample adds the hash of its topic and of the topic's first level. A sample that is or was
//! retained also adds the complements of those hashes. The hashes are in index files, so they must
//! not change.

use std::sync::Arc;

use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Batch, Retention};

/// The key of a block that every reader must see, since it records a loss.
pub(crate) const ANY: u32 = 1;
/// The key of a block with a sample that is or was retained.
pub(crate) const RETAINED: u32 = 2;

/// With more patterns than this, nearly every block would be a false positive.
const MAX_PATTERNS: usize = 64;

/// Hashes a topic or a first level with FNV-1a, which is faster than a checksum on text this short.
pub(crate) fn key(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

fn first_level(text: &str) -> &str {
    text.split_once('/').map_or(text, |(first, _)| first)
}

/// Appends the keys of the batch's samples. A topic or first level that is the same as the previous
/// sample's is not added again.
pub(crate) fn add_keys(batch: &Batch, keys: &mut Vec<u32>) {
    let mut last_topic = "";
    let mut last_level = None;
    let mut has_retained = false;
    for (record, _) in batch.records().filter(|(record, _)| !record.is_withdrawn()) {
        if record.retention != Retention::None {
            has_retained = true;
            keys.push(retained_key(key(record.topic)));
            keys.push(retained_key(key(first_level(record.topic))));
        }
        if record.topic != last_topic {
            last_topic = record.topic;
            keys.push(key(record.topic));
            let level = first_level(record.topic);
            if last_level != Some(level) {
                last_level = Some(level);
                keys.push(key(level));
            }
        }
    }
    if has_retained {
        keys.push(RETAINED);
    }
}

/// The key for the retained samples of the topic or first level that has `key`. `ANY` stays as it
/// is, so that a scan for retained values still sees losses.
fn retained_key(key: u32) -> u32 {
    if key == ANY { ANY } else { !key }
}

/// The key of a block that may hold samples of a changelog.
pub(crate) fn changelogs() -> u32 {
    retained_key(key(first_level(STATE_PREFIX)))
}

/// Narrows the result of [`keys_of`] to blocks with samples that are or were retained.
pub fn only_retained(keys: Option<&[u32]>) -> Arc<[u32]> {
    keys.map_or([RETAINED].into(), |keys| keys.iter().copied().map(retained_key).collect())
}

/// The keys for a scan of these patterns: a block that has none of them can be skipped. `None` if
/// no block can be skipped.
pub fn keys_of(patterns: &[Pattern]) -> Option<Arc<[u32]>> {
    if patterns.len() > MAX_PATTERNS {
        return None;
    }
    let key_of = |pattern: &Pattern| match first_level(pattern.as_str()) {
        "+" | "#" => None,
        level => Some(key(if pattern.is_exact() { pattern.as_str() } else { level })),
    };
    patterns.iter().map(key_of).chain([Some(ANY)]).collect()
}
