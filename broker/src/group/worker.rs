//! What a shared group's dispatcher has given to one member, and what that member has acknowledged.
//!
//! Each assignment has a *ticket*, a number that rises through the group's life, by which the
//! member reports its outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::wire::SharedGroupOptions;
use tidings_protocol::{Cursor, Moment, Stamp, Track};

use super::failures::Failures;

/// A member that holds this much gets no more.
const MAX_HELD_BYTES: usize = 4 << 20;
/// The most unsaved acknowledgements, and the most unsaved refusals, that are tracked for a member. It
/// repeats any others.
const MAX_UNSAVED_ACKS: usize = 2 * SharedGroupOptions::MAX_IN_FLIGHT as usize;

/// One sample that a member holds.
#[derive(Debug)]
pub struct Assignment {
    pub stamp: Stamp,
    pub bytes: usize,
    /// The start of the acknowledgement timeout: when the sample was given out, or when the member
    /// last finished something that was given out before it, or said that it is still working.
    pub since: Moment,
    /// How often the member has said that it is still working on the sample.
    pub working_reports: u64,
    /// In a best-effort group, a sample is sent only once the saved cursor has passed it.
    pub is_sent: bool,
}

/// One member of a shared group.
#[derive(Debug, Default)]
pub struct Worker {
    /// How many samples the member takes at once.
    capacity: usize,
    /// By ticket.
    held: BTreeMap<u64, Assignment>,
    held_bytes: usize,
    min_valid_ticket: u64,
    /// After a timeout the member gets no work until this time, by which it can show whether it is
    /// stuck.
    paused_until: Moment,
    /// The member's acknowledgements that the saved cursor has not passed, by ticket.
    unsaved_acks: BTreeMap<u64, (Stamp, Track)>,
    /// The member's refusals that are not yet saved, by ticket.
    unsaved_refusals: BTreeMap<u64, Stamp>,
}

impl Worker {
    /// A member that holds nothing yet. Any ticket below `min_valid_ticket` is from before it joined this
    /// dispatcher, and no longer counts.
    pub fn new(min_valid_ticket: u64) -> Self {
        Self { min_valid_ticket, ..Self::default() }
    }

    /// The member's lowest valid ticket: its work with lower tickets has been taken back.
    pub fn min_valid_ticket(&self) -> u64 {
        self.min_valid_ticket
    }

    pub fn set_capacity(&mut self, samples: u32) {
        self.capacity = samples.min(SharedGroupOptions::MAX_IN_FLIGHT) as usize;
    }

    /// Whether the member asks for work at all.
    pub fn takes_work(&self) -> bool {
        self.capacity > 0
    }

    pub fn is_paused(&self, now: Moment) -> bool {
        now < self.paused_until
    }

    pub fn pause_until(&mut self, time: Moment) {
        self.paused_until = time;
    }

    pub fn has_room(&self) -> bool {
        self.held.len() < self.capacity && self.held_bytes < MAX_HELD_BYTES
    }

    pub fn held_count(&self) -> usize {
        self.held.len()
    }

    pub fn assign(&mut self, ticket: u64, assignment: Assignment) {
        self.held_bytes += assignment.bytes;
        self.held.insert(ticket, assignment);
    }

    /// Ends an assignment whose outcome has come, and returns its stamp. `None` if the member no
    /// longer holds it.
    pub fn complete(&mut self, ticket: u64) -> Option<Stamp> {
        let assignment = self.held.remove(&ticket)?;
        self.held_bytes -= assignment.bytes;
        Some(assignment.stamp)
    }

    /// Takes back the oldest assignment if its ticket is `last_ticket` or lower, and returns its
    /// stamp.
    pub fn void_oldest(&mut self, last_ticket: u64) -> Option<Stamp> {
        let ticket = *self.held.keys().next().filter(|&&ticket| ticket <= last_ticket)?;
        self.min_valid_ticket = ticket + 1;
        self.complete(ticket)
    }

    /// Restarts the timeouts of the assignments from this ticket on, which may be queued behind work
    /// that has made progress.
    pub fn restart_timeouts(&mut self, first_ticket: u64, now: Moment) {
        for (_, assignment) in self.held.range_mut(first_ticket..) {
            assignment.since = now;
        }
    }

    /// Notes that the member has said `reports` times that it is still working under this ticket.
    /// Returns whether that is news.
    pub fn note_still_working(&mut self, ticket: u64, reports: u64) -> bool {
        match self.held.get_mut(&ticket) {
            Some(held) if reports > held.working_reports => {
                held.working_reports = reports;
                true
            }
            _ => false,
        }
    }

    /// The highest ticket whose assignment has timed out, along with all before it. `None` if the
    /// oldest has not.
    pub fn last_overdue(&self, timeout: Duration, now: Moment) -> Option<u64> {
        let overdue = self.held.iter().take_while(|(_, held)| now >= held.since + timeout);
        overdue.last().map(|(&ticket, _)| ticket)
    }

    /// The tickets and stamps of the assignments that have been sent.
    pub fn sent(&self) -> impl Iterator<Item = (u64, Stamp)> {
        self.held
            .iter()
            .filter(|(_, held)| held.is_sent)
            .map(|(&ticket, held)| (ticket, held.stamp))
    }

    /// Offers the ticket and stamp of each unsent assignment to `try_send`, which returns whether
    /// it sent it.
    pub fn send_unsent(&mut self, mut try_send: impl FnMut(u64, Stamp) -> bool) {
        for (&ticket, held) in &mut self.held {
            if !held.is_sent {
                held.is_sent = try_send(ticket, held.stamp);
            }
        }
    }

    /// Remembers an acknowledgement until it is saved. Returns false if too many are remembered
    /// already.
    pub fn record_ack(&mut self, ticket: u64, stamp: Stamp, track: Track) -> bool {
        let has_room = self.unsaved_acks.len() < MAX_UNSAVED_ACKS;
        if has_room {
            self.unsaved_acks.insert(ticket, (stamp, track));
        }
        has_room
    }

    /// Remembers a refusal until it is saved, unless too many are remembered already.
    pub fn record_refusal(&mut self, ticket: u64, stamp: Stamp) {
        if self.unsaved_refusals.len() < MAX_UNSAVED_ACKS {
            self.unsaved_refusals.insert(ticket, stamp);
        }
    }

    /// Takes the tickets of the acknowledgements that the `saved` cursor has passed, and of the
    /// refusals that `failures` has saved.
    pub fn take_saved_outcomes(&mut self, saved: &Cursor, failures: &Failures) -> Vec<u64> {
        let mut tickets = Vec::new();
        self.unsaved_refusals.retain(|&ticket, &mut stamp| {
            let is_saved = failures.is_saved(stamp);
            if is_saved {
                tickets.push(ticket);
            }
            !is_saved
        });
        self.unsaved_acks.retain(|&ticket, &mut (stamp, track)| {
            let is_saved = saved.is_done(stamp, track);
            if is_saved {
                tickets.push(ticket);
            }
            !is_saved
        });
        tickets
    }
}
