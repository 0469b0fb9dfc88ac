//! Makes a persistent session's keyed writes at QoS 2 exactly-once across connections.
//!
//! The session's lane records the packet id of an ordinary sample in the sample's own entry. A keyed write
//! goes to another lane, so the two cannot be stored together. Instead each such message is given a random
//! id, which the session saves under the packet id *before* the write is sent. A resend on a later
//! connection gets the same id, so its lane takes it for a duplicate, and does not judge its condition again.
//!
//! A lane forgets ids after a while. So the session also saves that a write is stored, after which a resend
//! needs no write at all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a session saves about one QoS 2 message that is a keyed write. The order of the variants is a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SavedWrite {
    /// The write has this id, and may have been sent.
    Begun(u128),
    Stored,
}

/// The keyed writes that the client has not released, by packet id, which also bounds their number.
pub type SavedWrites = BTreeMap<u16, SavedWrite>;

/// Whether the session's lane has every id that has been drawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Durability {
    #[default]
    Saved,
    /// No save that has begun holds them all.
    Unsaved,
    Saving,
}

#[derive(Debug, Default)]
pub struct WriteIds {
    writes: SavedWrites,
    durability: Durability,
    /// Whether there is a change that should be saved soon, though nothing waits for that.
    has_progressed: bool,
}

impl WriteIds {
    pub fn restore(writes: SavedWrites) -> Self {
        Self { writes, ..Self::default() }
    }

    pub fn saved(&self) -> &SavedWrites {
        &self.writes
    }

    /// The packet ids whose writes are known to be stored.
    pub fn stored(&self) -> impl Iterator<Item = u16> {
        let stored = self.writes.iter().filter(|(_, write)| **write == SavedWrite::Stored);
        stored.map(|(&packet_id, _)| packet_id)
    }

    /// The id for the write of the message with `packet_id`: the one that an earlier connection gave it, or
    /// else a new one. After a new one, no write may be sent until the ids [are saved](Self::are_saved).
    pub fn id_for(&mut self, packet_id: u16, random: &mut fastrand::Rng) -> String {
        debug_assert!(!self.is_saving(), "no packet is read while ids are being saved");
        let number = match self.writes.get(&packet_id) {
            Some(&SavedWrite::Begun(number)) => number,
            _ => {
                let number = random.u128(..);
                self.writes.insert(packet_id, SavedWrite::Begun(number));
                self.durability = Durability::Unsaved;
                number
            }
        };
        format!("mqtt:{number:032x}")
    }

    pub fn mark_stored(&mut self, packet_id: u16) {
        self.writes.insert(packet_id, SavedWrite::Stored);
        self.has_progressed = true;
    }

    /// Forgets the write of a message that is released or refused, and returns whether there was one. If so,
    /// the client must not be allowed to reuse the packet id before the next save.
    pub fn forget(&mut self, packet_id: u16) -> bool {
        self.writes.remove(&packet_id).is_some()
    }

    pub fn take_has_progressed(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    pub fn are_saved(&self) -> bool {
        self.durability == Durability::Saved
    }

    /// Whether writes wait for a save that has not begun.
    pub fn needs_save(&self) -> bool {
        self.durability == Durability::Unsaved
    }

    /// Whether writes wait for the save that is under way. No packet may be taken meanwhile, or a steady
    /// stream of new ids would hold the writes back for ever.
    pub fn is_saving(&self) -> bool {
        self.durability == Durability::Saving
    }

    pub fn handle_save_started(&mut self) {
        if self.needs_save() {
            self.durability = Durability::Saving;
        }
    }

    pub fn handle_saved(&mut self) {
        if self.is_saving() {
            self.durability = Durability::Saved;
        }
    }
}
