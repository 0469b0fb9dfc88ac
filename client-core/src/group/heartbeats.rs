//! When a group member next speaks to its coordinator, and what each heartbeat says of the member.
//!
//! A `GroupMember` owns the [`Heartbeats`]. Its join request is repeated on the same schedule.

use std::time::Duration;

use tidings_protocol::Moment;
use tidings_protocol::wire::{GroupSnapshot, MemberHeartbeat, StandbyWishes};

/// A request that awaits a response is repeated after this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A due time that is always in the past.
const AT_ONCE: Moment = Moment(0);

/// The schedule of a member's requests, and how far it has come in leaving its group.
#[derive(Debug)]
pub struct Heartbeats {
    /// The fields of a heartbeat that do not depend on the member's role.
    template: MemberHeartbeat,
    interval: Duration,
    /// When the next regular request is due.
    due_at: Moment,
    has_left: bool,
}

impl Heartbeats {
    pub fn new() -> Self {
        Self {
            template: MemberHeartbeat::default(),
            interval: RETRY_INTERVAL,
            due_at: AT_ONCE,
            has_left: false,
        }
    }

    pub fn due_at(&self) -> Moment {
        self.due_at
    }

    pub fn is_due_at_once(&self) -> bool {
        self.due_at == AT_ONCE
    }

    /// Makes the next request due immediately. It sends nothing itself.
    pub fn make_due_now(&mut self) {
        self.due_at = AT_ONCE;
    }

    /// Numbers the next heartbeat. The caller adds the fields of the member's role.
    pub fn next_heartbeat(&mut self) -> MemberHeartbeat {
        self.template.sequence += 1;
        self.template.clone()
    }

    /// Schedules the next request after one has been sent. It comes sooner if the member
    /// `awaits_response` or is leaving.
    pub fn note_sent(&mut self, awaits_response: bool, now: Moment) {
        let is_urgent = awaits_response || self.is_leaving();
        let next_at =
            now + if is_urgent { self.interval.min(RETRY_INTERVAL) } else { self.interval };
        // An early heartbeat carries only what is new. It must not delay the regular one, which repeats
        // everything that is unconfirmed.
        self.due_at = if now >= self.due_at { next_at } else { self.due_at.min(next_at) };
    }

    pub fn wishes(&self) -> &StandbyWishes {
        &self.template.wishes
    }

    /// Changes what heartbeats ask of a standby group's coordinator. If that is news, one is due at once.
    pub fn change_wishes(&mut self, change: impl FnOnce(&mut StandbyWishes)) {
        let before = self.template.wishes.clone();
        change(&mut self.template.wishes);
        if self.template.wishes != before {
            self.make_due_now();
        }
    }

    /// Has the next heartbeat report a failover, so that samples in flight are assigned again.
    pub fn note_failover(&mut self) {
        self.template.connection_epoch += 1;
        self.make_due_now();
    }

    /// Begins heartbeats once the member has joined. They name the group's generation, which changes
    /// when the group is created, redefined or moved by a seek.
    pub fn note_joined(&mut self, snapshot: &GroupSnapshot) {
        self.template.generation = snapshot.generation;
        self.interval = snapshot.heartbeat_interval;
        self.make_due_now();
    }

    /// Whether a snapshot is of the generation of the group that the member joined.
    pub fn is_same_generation(&self, snapshot: &GroupSnapshot) -> bool {
        snapshot.generation == self.template.generation
    }

    /// Takes the heartbeat interval from the coordinator's response. A response that comes after the
    /// member has said that it is leaving counts as the confirmation that it has left.
    pub fn note_response(&mut self, snapshot: &GroupSnapshot) {
        self.interval = snapshot.heartbeat_interval;
        // Leaving makes a heartbeat due at once, so a later due time shows that it has been sent.
        self.has_left = self.is_leaving() && !self.is_due_at_once();
    }

    /// Has every heartbeat from now on say that the member is leaving.
    pub fn begin_leaving(&mut self) {
        self.template.is_leaving = true;
        self.make_due_now();
    }

    pub fn is_leaving(&self) -> bool {
        self.template.is_leaving
    }

    /// Whether the coordinator has responded since the member said that it is leaving.
    pub fn has_left(&self) -> bool {
        self.has_left
    }
}
