//! What the node tells a log about its group: the sizes of its files, and how to index its commands.

use bytes::Bytes;
use tidings_protocol::{Timestamp, TrackSet};

use super::record::RecordFormat;
use crate::members::is_membership;

/// The sizes at which a log acts. Tests shrink these, to reach with a few samples what takes
/// gigabytes in production.
#[derive(Clone, Copy, Debug)]
pub struct LogSizes {
    /// A segment is sealed, and the next begun, once it is this long.
    pub segment_bytes: u64,
    /// A block, the unit of indexing and of reading, ends once it is this long.
    pub block_bytes: usize,
    /// How much of the applied log stays in memory, for followers and readers that lag a little.
    pub cache_bytes: usize,
    /// How much log a restart replays, unless the state machine's state is large.
    pub checkpoint_bytes: usize,
}

impl Default for LogSizes {
    fn default() -> Self {
        Self {
            segment_bytes: 32 << 20,
            block_bytes: 256 << 10,
            cache_bytes: 4 << 20,
            checkpoint_bytes: 8 << 20,
        }
    }
}

/// What the log needs to know of a command to find it again.
#[derive(Clone, Copy, Debug)]
pub struct EntrySummary {
    /// The lowest stamp in the entry. Stamps rise along the log.
    pub first_time: Timestamp,
    /// The highest stamp in the entry.
    pub last_time: Timestamp,
    /// The tracks in which a subscription may find the entry's samples.
    pub tracks: TrackSet,
}

/// The settings that all of a group's segments share.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Mixed into record checksums. It is the same on every replica of a group, and differs between groups.
    pub salt: u32,
    /// The sizes of segments, blocks and the cache, and the distance between checkpoints.
    pub sizes: LogSizes,
    /// Summarizes a command, and appends its keys: the hashes, such as of topics, by which a scan may ask
    /// for the command. Gives `None` for data that has no stamp.
    pub summarize: fn(&Bytes, &mut Vec<u32>) -> Option<EntrySummary>,
    /// Makes the command that a repair writes in place of entries that are damaged on every replica. The
    /// arguments are the first and last time of the lost span, which readers then get as a gap.
    pub loss_entry: fn(Timestamp, Timestamp) -> Bytes,
}

impl Layout {
    pub(crate) fn record_format(&self) -> RecordFormat {
        RecordFormat { salt: self.salt }
    }

    /// Summarizes a command, and appends its keys to `keys`. `None` for data that has no stamp, such as a
    /// membership entry.
    pub(crate) fn summary(&self, data: &Bytes, keys: &mut Vec<u32>) -> Option<EntrySummary> {
        if is_membership(data) { None } else { (self.summarize)(data, keys) }
    }
}
