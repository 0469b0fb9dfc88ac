//! What a member has learnt from its coordinator's snapshots besides its role: the newest fencing number,
//! its rank, and where the group's keys are.
//!
//! Snapshots may arrive out of order, so each is judged by its fencing number.

use tidings_protocol::Timestamp;
use tidings_protocol::wire::{Changelog, GroupSnapshot};

use crate::event::{Event, EventQueue};

/// What a follower of the group's keys needs to know of its member.
#[derive(Clone, Copy, Debug)]
pub struct StoredKeys<'a> {
    /// `None` while no step has stored a key.
    pub changelog: Option<&'a Changelog>,
    /// If the member is the holder, its fencing number, and the time of the last marker that earlier
    /// holders stored.
    pub takeover: Option<(u64, Option<Timestamp>)>,
}

/// A member's knowledge of its group.
#[derive(Debug, Default)]
pub struct KnownGroup {
    /// The highest fencing number in any snapshot.
    fence: u64,
    /// The group's changelog, from the first snapshot under `fence` that had one. Its `last_marker` may be
    /// out of date.
    changelog: Option<Changelog>,
    /// The time of the last marker when the member last became the holder.
    marker_at_takeover: Option<Timestamp>,
    rank: Option<(u32, u32)>,
}

impl KnownGroup {
    /// Whether the snapshot is from before a change of holder that the member knows of.
    pub fn is_outdated(&self, snapshot: &GroupSnapshot) -> bool {
        snapshot.fence < self.fence
    }

    /// Takes a snapshot that is not outdated, and queues an event if the member's rank has changed.
    pub fn handle_snapshot(&mut self, snapshot: &GroupSnapshot, events: &mut EventQueue) {
        if snapshot.fence > self.fence || self.changelog.is_none() {
            self.changelog.clone_from(&snapshot.changelog);
        }
        self.fence = snapshot.fence;
        if let Some((rank, count)) = snapshot.rank
            && self.rank.replace((rank, count)) != Some((rank, count))
        {
            events.push(Event::Ranked { rank, count });
        }
    }

    /// Notes that this snapshot has made the member the holder.
    pub fn note_takeover(&mut self, snapshot: &GroupSnapshot) {
        self.marker_at_takeover = snapshot.changelog.as_ref().map(|stored| stored.last_marker);
    }

    /// `held_fence` is the member's fencing number, if it is the holder.
    pub fn stored_keys(&self, held_fence: Option<u64>) -> StoredKeys<'_> {
        StoredKeys {
            changelog: self.changelog.as_ref(),
            takeover: held_fence.map(|fence| (fence, self.marker_at_takeover)),
        }
    }
}
