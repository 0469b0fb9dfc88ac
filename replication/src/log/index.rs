//! Where committed entries are: one small summary for each block of a segment.

use serde::{Deserialize, Serialize};
use tidings_protocol::{Timestamp, Track, TrackSet};

use super::files::record_bytes;
use super::{Placed, Summary};

/// Consecutive committed entries that are read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// The first index of the segment that holds it.
    pub segment: u64,
    pub offset: u64,
    pub length: u32,
    pub first_index: u64,
    pub entries: u32,
    /// The highest stamp in the log through this block.
    pub last_time: Timestamp,
    pub tracks: TrackSet,
}

impl Block {
    pub fn indexes(&self) -> std::ops::Range<u64> {
        self.first_index..self.first_index + u64::from(self.entries)
    }
}

/// It grows by one [`Block`] for each block of history, and entries never leave it, because only
/// committed ones enter.
#[derive(Debug, Default)]
pub struct Index {
    pub blocks: Vec<Block>,
}

impl Index {
    pub fn push(&mut self, placed: &Placed, summary: Option<Summary>, block_bytes: usize) {
        let last_time = summary.map_or(self.last_time(), |summary| summary.last_time);
        let has_room = |block: &Block| {
            block.segment == placed.segment && (block.length as usize) < block_bytes
        };
        if !self.blocks.last().is_some_and(has_room) {
            self.blocks.push(Block {
                segment: placed.segment,
                offset: placed.offset,
                length: 0,
                first_index: placed.entry.index,
                entries: 0,
                last_time,
                tracks: TrackSet::default(),
            });
        }
        let block = self.blocks.last_mut().expect("there is a block with room");
        block.length += record_bytes(&placed.entry) as u32;
        block.entries += 1;
        block.last_time = last_time;
        for track in summary.into_iter().flat_map(|summary| summary.tracks.iter()) {
            block.tracks.set(track, true);
        }
    }

    pub fn last_time(&self) -> Timestamp {
        self.blocks.last().map_or(Timestamp::START, |block| block.last_time)
    }

    pub fn holding(&self, index: u64) -> Option<Block> {
        self.blocks.get(self.blocks.partition_point(|block| block.indexes().end <= index)).copied()
    }

    /// The first block that may hold a sample of `track` which is stamped later than `after`.
    pub fn next_with(&self, track: Track, after: Timestamp) -> Option<Block> {
        let later = &self.blocks[self.blocks.partition_point(|block| block.last_time <= after)..];
        later.iter().find(|block| block.tracks.contains(track)).copied()
    }

    pub fn of_segment(&self, segment: u64) -> &[Block] {
        let start = self.blocks.partition_point(|block| block.segment < segment);
        &self.blocks[start..self.blocks.partition_point(|block| block.segment <= segment)]
    }
}
