//! The cursor: a record of exactly which samples a subscriber has executed, and its form as text.
//!
//! Applications and lanes both save cursors. A cursor only moves forward, except when the cluster
//! is rebuilt and a new [`Epoch`] begins.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::format::{Format, FormatError};
use crate::{ClusterId, Epoch, LaneId, Order, Position, Stamp, Timestamp, Track};

const CURSOR: Format = Format { magic: b"", version: 1 };
/// Starts a cursor's text, so that the text never starts with `-` and is not taken for a stamp.
const PREFIX: &str = "tc";

/// A range of one track that was done out of order: later than `after`, and through `through`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DoneRange {
    track: (LaneId, Track),
    after: Timestamp,
    through: Timestamp,
}

/// What a subscriber has executed. Applications get it as a [`CursorToken`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cursor {
    /// The cluster that issued it.
    pub cluster: ClusterId,
    /// The time through which each track is done.
    pub position: Position,
    /// The ranges beyond `position` that are done, sorted. No two ranges touch.
    pub(super) done_early: Vec<DoneRange>,
    /// The order that was requested, which decides what the tracks hold.
    pub order: Order,
    /// The highest stamp executed. For causal order, a client that resumes from this cursor counts as
    /// having seen that stamp.
    pub causal_past: Option<Stamp>,
    /// The start of the epoch in which the cursor was made.
    pub epoch: Timestamp,
}

impl Cursor {
    /// The version of its text form.
    pub const VERSION: u8 = CURSOR.version;

    /// A cursor of the first epoch, with nothing done beyond `position`.
    pub fn new(cluster: ClusterId, position: Position, order: Order) -> Self {
        Self {
            cluster,
            position,
            done_early: Vec::new(),
            order,
            causal_past: None,
            epoch: Timestamp::START,
        }
    }

    /// Whether the cursor is well formed, and is for a cluster with this many lanes.
    pub fn fits(&self, lanes: u8) -> bool {
        let ranges = &self.done_early;
        let is_ordered = ranges.is_sorted_by(|a, b| (a.track, a.through) <= (b.track, b.after))
            && ranges.iter().all(|range| range.after <= range.through);
        let mut lanes_used =
            ranges.iter().map(|range| range.track.0).chain(self.causal_past.map(Stamp::lane));
        is_ordered && self.position.lanes() == lanes && lanes_used.all(|lane| lane.0 < lanes)
    }

    /// Adapts the cursor to a cluster that may have been rebuilt since the cursor was made. `epochs` lists
    /// the rebuilds, oldest first. Returns the start and end of the span in which samples may have been
    /// lost, or `None` if there has been no rebuild since.
    pub fn adapt_to_epochs(&mut self, epochs: &[Epoch]) -> Option<(Timestamp, Timestamp)> {
        let began = epochs.last().map_or(Timestamp::START, |epoch| epoch.began);
        let own_epoch = std::mem::replace(&mut self.epoch, began);
        // A cursor from an epoch that this cluster never had counts as from the first epoch.
        let known = epochs.iter().position(|epoch| epoch.began == own_epoch);
        let next = epochs.get(known.map_or(0, |known| known + 1))?;
        // The old cluster may have run on, and given out times that the rebuilt cluster now uses.
        self.position.rewind_to(next.began);
        self.done_early.retain(|range| range.through <= next.began);
        self.causal_past = self.causal_past.filter(|past| past.time() <= next.began);
        Some((next.intact_through, began))
    }

    /// Marks a track's times later than `after`, and through `through`, as done.
    pub fn finish(
        &mut self,
        lane: LaneId,
        track: Track,
        mut after: Timestamp,
        mut through: Timestamp,
    ) {
        let key = (lane, track);
        let ranges = &mut self.done_early;
        // Absorb the ranges that touch or overlap the new range.
        let start = ranges.partition_point(|old| (old.track, old.through) < (key, after));
        let end = ranges.partition_point(|old| (old.track, old.after) <= (key, through)).max(start);
        for old in &ranges[start..end] {
            after = after.min(old.after);
            through = through.max(old.through);
        }
        if after <= self.position[lane][track] {
            ranges.drain(start..end);
            self.position.raise(lane, track, through);
        } else {
            // A range that only grows is replaced in place, so the later ranges are not moved.
            ranges.splice(start..end, [DoneRange { track: key, after, through }]);
        }
    }

    /// How many separate ranges are done beyond the position. The cursor's size follows this.
    pub fn range_count(&self) -> usize {
        self.done_early.len()
    }

    /// A copy with at most `max` ranges. Samples in the other ranges count as not done.
    pub fn with_max_ranges(&self, max: usize) -> Self {
        self.with_ranges(self.done_early.iter().take(max).copied().collect())
    }

    /// A copy without the ranges that `earlier` has too. [Merging](Self::merge) it into `earlier`
    /// gives this cursor, so a large cursor can be saved by its changes.
    pub fn changes_since(&self, earlier: &Self) -> Self {
        let mut old = earlier.done_early.iter().peekable();
        let mut changed = Vec::new();
        for range in &self.done_early {
            let is_before = |old: &&DoneRange| (old.track, old.after) < (range.track, range.after);
            while old.next_if(is_before).is_some() {}
            if old.peek() != Some(&range) || self.epoch != earlier.epoch {
                changed.push(*range);
            }
        }
        self.with_ranges(changed)
    }

    /// Adds all that `changes` has done. Changes from another epoch replace the cursor.
    pub fn merge(&mut self, changes: &Self) {
        if self.epoch != changes.epoch {
            self.clone_from(changes);
            return;
        }
        for (lane, track) in changes.position.tracks() {
            self.finish(lane, track, Timestamp::START, changes.position[lane][track]);
        }
        for &DoneRange { track: (lane, track), after, through } in &changes.done_early {
            self.finish(lane, track, after, through);
        }
        self.causal_past = self.causal_past.max(changes.causal_past);
    }

    fn with_ranges(&self, done_early: Vec<DoneRange>) -> Self {
        Self { position: self.position.clone(), done_early, ..*self }
    }

    /// Whether the sample with this stamp, in this track, has been executed.
    pub fn is_done(&self, stamp: Stamp, track: Track) -> bool {
        let sought = ((stamp.lane(), track), stamp.time());
        let next = self.done_early.partition_point(|range| (range.track, range.through) < sought);
        stamp.time() <= self.position[stamp.lane()][track]
            || self.done_early.get(next).is_some_and(|range| (range.track, range.after) < sought)
    }

    /// The last execution timestamp: the stamp through which everything is done. Replay after it
    /// loses nothing, though it may repeat samples that the whole cursor would not.
    pub fn executed_through(&self) -> Stamp {
        self.position.finished_through()
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(CURSOR.seal(self)))
    }
}

/// What a subscriber has executed, as an opaque token. A subscription that starts after it gets
/// exactly the samples that were not yet done.
///
/// Save it with `to_string` and read it back with `parse`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CursorToken(Cursor);

impl CursorToken {
    /// The last execution timestamp: the stamp through which everything is done. Replay after it
    /// loses nothing, though it may repeat samples that the whole cursor would not.
    pub fn executed_through(&self) -> Stamp {
        self.0.executed_through()
    }
}

impl From<Cursor> for CursorToken {
    fn from(cursor: Cursor) -> Self {
        Self(cursor)
    }
}

impl From<CursorToken> for Cursor {
    fn from(token: CursorToken) -> Self {
        token.0
    }
}

impl fmt::Display for CursorToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for CursorToken {
    type Err = CursorError;

    fn from_str(text: &str) -> Result<Self, CursorError> {
        text.parse().map(Self)
    }
}

/// Text that is not a cursor which this release can read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a usable cursor: {0}")]
pub struct CursorError(String);

impl FromStr for Cursor {
    type Err = CursorError;

    fn from_str(text: &str) -> Result<Self, CursorError> {
        let token = text.trim().strip_prefix(PREFIX);
        let token =
            token.ok_or_else(|| CursorError(format!("it does not start with '{PREFIX}'")))?;
        let bytes = URL_SAFE_NO_PAD.decode(token).map_err(|_| FormatError::Damaged);
        bytes.and_then(|bytes| CURSOR.open(&bytes)).map_err(|error| CursorError(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cursor() -> Cursor {
        let mut position = Position::from_floors([Timestamp(70), Timestamp(50), Timestamp(50)]);
        position.raise(LaneId(1), Track::ORDERED, Timestamp(90));
        let mut cursor = Cursor::new(ClusterId(7), position, Order::Total);
        cursor.finish(LaneId(0), Track::ORDERED, Timestamp(79), Timestamp(80));
        cursor
    }

    #[test]
    fn a_cursor_reads_back_from_a_line_of_text() {
        assert_eq!(format!("{}\r\n", cursor()).parse(), Ok(cursor()));
    }

    #[test]
    fn the_last_execution_timestamp_is_the_lowest_floor() {
        assert_eq!(cursor().executed_through(), Stamp::new(Timestamp(50), LaneId(1)));
    }

    #[test]
    fn a_cursor_with_many_ranges_is_saved_by_the_few_that_changed() {
        let finish = |cursor: &mut Cursor, after, through| {
            cursor.finish(LaneId(0), Track::ORDERED, Timestamp(after), Timestamp(through))
        };
        let mut saved = cursor();
        for after in (100..10_000).step_by(10) {
            finish(&mut saved, after, after + 9);
        }
        let mut later = saved.clone();
        for (after, through) in [(70, 100), (509, 510), (20_000, 20_001)] {
            finish(&mut later, after, through);
        }
        let changes = later.changes_since(&saved);
        saved.merge(&changes);
        assert_eq!((changes.range_count(), saved), (2, later));
    }

    #[test]
    fn a_truncated_cursor_is_refused() {
        let text = cursor().to_string();
        assert!((0..text.len()).all(|length| text[..length].parse::<Cursor>().is_err()));
    }

    #[test]
    fn a_cursor_from_a_later_release_names_its_version() {
        let later = Format { version: 2, ..CURSOR }.seal(&cursor());
        let error = format!("tc{}", URL_SAFE_NO_PAD.encode(later)).parse::<Cursor>().unwrap_err();
        assert!(error.to_string().contains("format version 2"), "{error}");
    }
}
