//! Places in history.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::format::{Format, FormatError};
use crate::{ClusterId, Epoch, LaneId, Order, PerTrack, Stamp, Timestamp, Track, TrackSet};

const CURSOR: Format = Format { magic: b"", version: 1 };
/// Keeps a cursor from starting with `-`, and tells it from a stamp.
const PREFIX: &str = "tc";

/// For each track of each lane, the time through which it is finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Short", try_from = "Short")]
pub struct Position(Vec<PerTrack<Timestamp>>, Option<Selection>);

type Short = (Vec<Steps>, Option<Selection>);

/// Which of each topic's samples a subscription begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pick {
    Last(u32),
    Retained,
}

/// Through `as_of` in each lane, only the samples that were picked as of then are wanted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub pick: Pick,
    pub as_of: Vec<Timestamp>,
}

/// One lane of a [`Position`] in short: from the floor upwards, how many nanoseconds higher the
/// next tracks stand.
type Steps = Vec<(u64, TrackSet)>;

impl Position {
    /// Every track of each lane stands at that lane's floor.
    pub fn from_floors(floors: impl IntoIterator<Item = Timestamp>) -> Self {
        Self(floors.into_iter().map(|floor| PerTrack([floor; 11])).collect(), None)
    }

    /// Before all that a selection picks.
    pub fn selecting(selection: Selection) -> Self {
        Self(vec![PerTrack::default(); selection.as_of.len()], Some(selection))
    }

    /// `None` once every track is past it.
    pub fn selection(&self) -> Option<&Selection> {
        let is_ahead = |(lane, &as_of): (LaneId, &Timestamp)| self.floor(lane) < as_of;
        self.1
            .as_ref()
            .filter(|selection| LaneId::all(self.lanes()).zip(&selection.as_of).any(is_ahead))
    }

    /// Just after `stamp` in the order of all stamps.
    pub fn after(stamp: Stamp, lanes: u8) -> Self {
        Self::from_floors(LaneId::all(lanes).map(|lane| match lane <= stamp.lane() {
            true => stamp.time(),
            false => stamp.time().previous(),
        }))
    }

    pub fn lanes(&self) -> u8 {
        self.0.len() as u8
    }

    pub fn floors(&self) -> Vec<Timestamp> {
        LaneId::all(self.lanes()).map(|lane| self.floor(lane)).collect()
    }

    /// The time through which every track of `lane` is finished.
    pub fn floor(&self, lane: LaneId) -> Timestamp {
        self[lane].0.into_iter().min().expect("a lane has tracks")
    }

    /// The stamp through which every track is finished.
    pub fn through(&self) -> Stamp {
        let floors = LaneId::all(self.lanes()).map(|lane| Stamp::new(self.floor(lane), lane));
        floors.min().expect("a position has a lane")
    }

    /// Moves one track forward to `time`, unless it is past it.
    pub fn raise(&mut self, lane: LaneId, track: Track, time: Timestamp) {
        self[lane][track] = time.max(self[lane][track]);
    }

    /// Every track, with its lane.
    pub fn tracks(&self) -> impl Iterator<Item = (LaneId, Track)> + use<> {
        LaneId::all(self.lanes()).flat_map(|lane| Track::all().map(move |track| (lane, track)))
    }
}

impl Index<LaneId> for Position {
    type Output = PerTrack<Timestamp>;

    fn index(&self, lane: LaneId) -> &Self::Output {
        &self.0[lane.index()]
    }
}

impl IndexMut<LaneId> for Position {
    fn index_mut(&mut self, lane: LaneId) -> &mut Self::Output {
        &mut self.0[lane.index()]
    }
}

impl From<Position> for Short {
    fn from(position: Position) -> Self {
        let steps = |tracks: PerTrack<Timestamp>| {
            let mut times = tracks.0.to_vec();
            times.sort_unstable();
            times.dedup();
            let below = [Timestamp::START].into_iter().chain(times.clone());
            let step = |(time, below): (Timestamp, Timestamp)| {
                (time.0 - below.0, tracks.those(|&track| track == time))
            };
            times.into_iter().zip(below).map(step).collect()
        };
        let selection = position.selection().cloned();
        (position.0.into_iter().map(steps).collect(), selection)
    }
}

impl TryFrom<Short> for Position {
    type Error = &'static str;

    fn try_from((lanes, selection): Short) -> Result<Self, Self::Error> {
        if selection.as_ref().is_some_and(|selection| selection.as_of.len() != lanes.len()) {
            return Err("a selection has a time for each lane");
        }
        if !(1..=u8::MAX.into()).contains(&lanes.len()) {
            return Err("a position has from 1 to 255 lanes");
        }
        let tracks = |steps: Steps| {
            let (mut tracks, mut time) = (PerTrack::default(), 0u64);
            for (rise, risen) in steps {
                time = time.saturating_add(rise);
                risen.iter().for_each(|track| tracks[track] = Timestamp(time));
            }
            tracks
        };
        Ok(Self(lanes.into_iter().map(tracks).collect(), selection))
    }
}

/// The times of one track that are later than `after` and no later than `through`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub track: (LaneId, Track),
    after: Timestamp,
    through: Timestamp,
}

/// What a subscriber has executed, as an opaque token. A subscription that starts after it gets
/// exactly the samples that were not yet done.
///
/// Save it with `to_string` and read it back with `parse`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cursor {
    #[doc(hidden)]
    pub cluster: ClusterId,
    #[doc(hidden)]
    pub position: Position,
    /// What is done beyond `position`, in order. No two touch.
    #[doc(hidden)]
    pub done_early: Vec<Stretch>,
    /// The order that was requested, which decides what the tracks hold.
    #[doc(hidden)]
    pub order: Order,
    /// The highest stamp executed, which is in the causal past of whoever resumes from here.
    #[doc(hidden)]
    pub past: Option<Stamp>,
    /// When the epoch in which it was made began.
    #[doc(hidden)]
    pub epoch: Timestamp,
}

impl Cursor {
    #[doc(hidden)]
    pub const VERSION: u8 = CURSOR.version;

    #[doc(hidden)]
    pub fn new(cluster: ClusterId, position: Position, order: Order) -> Self {
        Self {
            cluster,
            position,
            done_early: Vec::new(),
            order,
            past: None,
            epoch: Timestamp::START,
        }
    }

    /// Whether it is well formed, and names just the lanes of a cluster that has so many.
    #[doc(hidden)]
    pub fn fits(&self, lanes: u8) -> bool {
        let mut named =
            self.done_early.iter().map(|early| early.track.0).chain(self.past.map(Stamp::lane));
        let is_ordered =
            self.done_early.is_sorted_by(|a, b| (a.track, a.through) <= (b.track, b.after))
                && self.done_early.iter().all(|one| one.after <= one.through);
        is_ordered && self.position.lanes() == lanes && named.all(|lane| lane.0 < lanes)
    }

    /// Brings it into the latest epoch. If it is of another, gives the span that may be lost.
    #[doc(hidden)]
    pub fn enter(&mut self, epochs: &[Epoch]) -> Option<(Timestamp, Timestamp)> {
        let began = epochs.last().map_or(Timestamp::START, |epoch| epoch.began);
        let own = std::mem::replace(&mut self.epoch, began);
        // One of an epoch that this cluster never had is treated as if it were of the first.
        let known = epochs.iter().position(|epoch| epoch.began == own);
        let next = epochs.get(known.map_or(0, |known| known + 1))?;
        // The old cluster may have run on, and given out the times that the new one now uses.
        for (lane, track) in self.position.tracks() {
            self.position[lane][track] = self.position[lane][track].min(next.began);
        }
        self.position
            .1
            .iter_mut()
            .flat_map(|selection| &mut selection.as_of)
            .for_each(|as_of| *as_of = next.began.min(*as_of));
        self.done_early.retain(|stretch| stretch.through <= next.began);
        self.past = self.past.filter(|past| past.time() <= next.began);
        Some((next.intact_through, began))
    }

    /// Notes that a track is done later than `after` and through `through`.
    #[doc(hidden)]
    pub fn finish(
        &mut self,
        lane: LaneId,
        track: Track,
        mut after: Timestamp,
        mut through: Timestamp,
    ) {
        let (key, all) = ((lane, track), &mut self.done_early);
        let start = all.partition_point(|old| (old.track, old.through) < (key, after));
        let end = all.partition_point(|old| (old.track, old.after) <= (key, through)).max(start);
        for old in all.drain(start..end) {
            (after, through) = (after.min(old.after), through.max(old.through));
        }
        match after <= self.position[lane][track] {
            true => self.position.raise(lane, track, through),
            false => all.insert(start, Stretch { track: key, after, through }),
        }
    }

    #[doc(hidden)]
    pub fn is_done(&self, stamp: Stamp, track: Track) -> bool {
        let place = ((stamp.lane(), track), stamp.time());
        let next = self.done_early.partition_point(|one| (one.track, one.through) < place);
        stamp.time() <= self.position[stamp.lane()][track]
            || self.done_early.get(next).is_some_and(|one| (one.track, one.after) < place)
    }

    /// The last execution timestamp: the stamp through which everything is done. Replay after it
    /// loses nothing, though it may repeat samples that the whole cursor would not.
    pub fn executed_through(&self) -> Stamp {
        self.position.through()
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(CURSOR.seal(self)))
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
    fn a_cut_cursor_is_refused() {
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
