//! The replicated state of the consumer groups (durable subscriptions and groups) whose names hash
//! to a lane. The group coordinator proposes the changes, and every replica applies them.
//!
//! A *caller* is a client's subscription or request, known by a number that the client draws at
//! random. To *pin* history is to keep it from being removed.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::access::Grant;
use tidings_protocol::wire::{
    Activity, GroupKind, GroupOperation, GroupRequest, GroupSpec, Refusal,
};
use tidings_protocol::{Cursor, Stamp, Timestamp};

use super::failure::Failure;

/// A durable subscription or group, as its home lane has committed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsumerGroup {
    /// Who made the group, in the form of
    /// [`Ownership::owner`](tidings_protocol::access::Ownership::owner).
    pub owner: String,
    /// For each lane, the time after which the group has asked for samples since it was made or
    /// last moved by a seek.
    pub began: Vec<Timestamp>,
    /// What the group reads, and how it shares that among members.
    pub spec: GroupSpec,
    /// What has been acknowledged. History after this cursor is pinned.
    pub cursor: Cursor,
    /// The fencing number at which the group was made, or last updated or moved by a seek. Messages
    /// to and from members carry it.
    pub generation: u64,
    /// The current fencing number. A save or step under any other is rejected.
    pub fence: u64,
    /// The caller number of the client to which the fencing number was issued.
    pub holder: u64,
    /// The serial number of the last cursor or step that was saved. Each holder numbers its own,
    /// and this is 0 until its first.
    pub saved_serial: u64,
    /// The time of the last entry that made, saved or passed on the group. Expiry counts from it.
    pub last_used: Timestamp,
    /// An expired group pins nothing, and stays only so that a member who returns can be told.
    pub is_expired: bool,
    /// If the holder's join brought the group back after it had expired, the start and end of the
    /// span of time that it missed.
    pub missed_span: Option<(Timestamp, Timestamp)>,
    /// How many dead letters the group has stored.
    pub dead_letters: u64,
    /// The failed attempts that format 1 saved for a shared group. The group's next save moves them to
    /// the lane's table of retries.
    pub attempts: Vec<(Stamp, u32)>,
    /// For a stage, what its steps have saved.
    pub step_state: StepState,
}

/// What the steps of a stage have saved besides its cursor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepState {
    /// How many output samples all steps have stored.
    pub outputs: u64,
    /// The stage's own state, from the last step that carried any.
    pub state: Option<Bytes>,
    /// The stage's counters for operators, from the last step that carried any.
    pub activity: Option<Activity>,
}

impl ConsumerGroup {
    /// A group that is not yet committed. Its generation, fencing number and time of last use are set
    /// when its entry is applied.
    pub(crate) fn new(owner: &str, spec: GroupSpec, cursor: Cursor, holder: u64) -> Self {
        Self {
            owner: owner.to_owned(),
            began: cursor.position.floors(),
            spec,
            cursor,
            generation: 0,
            fence: 0,
            holder,
            saved_serial: 0,
            last_used: Timestamp::default(),
            is_expired: false,
            missed_span: None,
            dead_letters: 0,
            attempts: Vec::new(),
            step_state: StepState::default(),
        }
    }

    /// Checks that the user may make this request of the group. Every request is checked, since a
    /// heartbeat alone makes its sender a member. The spec in a join is checked by the client's
    /// broker.
    pub fn authorize(&self, request: &GroupRequest, grant: &Grant) -> Result<(), Refusal> {
        grant.check_name(&request.name, &self.owner, self.last_used)?;
        match (&request.operation, &self.spec.kind) {
            (GroupOperation::Heartbeat(_), GroupKind::Shared(_)) => {
                grant.check_scope(&self.spec.scope, true)
            }
            _ => Ok(()),
        }
    }

    /// A copy of the group with `holder` as its new holder, ready to be proposed. What belonged to
    /// the old holder is reset: its serial number and its missed span.
    pub fn passed_to(&self, holder: u64) -> Self {
        Self { holder, saved_serial: 0, missed_span: None, is_expired: false, ..self.clone() }
    }
}

/// A change to a consumer group. The leader proposes one at a time for each group, so a change
/// applies to exactly the state from which it was decided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupChange {
    /// Creates or replaces the group under a new fencing number. A `generation` of 0 is replaced by
    /// that number.
    Put(Box<ConsumerGroup>),
    /// Saves a holder's cursor. Format 1 also saved a shared group this way, with its `attempts` and
    /// with any dead letter as the entry's sample.
    Save {
        serial: u64,
        cursor: Cursor,
        attempts: Vec<(Stamp, u32)>,
    },
    /// Saves a stage's cursor and state. The entry's samples are the step's outputs, and then one batch
    /// of any keys that it changes.
    Step {
        serial: u64,
        cursor: Cursor,
        state: Option<Bytes>,
        activity: Option<Activity>,
    },
    /// Marks an unused group as expired, and drops its failure counts and its stage's state.
    Expire,
    Remove,
    /// Like `Put`, for a group that an MQTT shared subscription makes. Such a group is removed once
    /// no MQTT session subscribes to it.
    PutForMqtt(Box<ConsumerGroup>),
    /// Like `Put`, for a new definition. The group's retries and redrives go on.
    Update(Box<ConsumerGroup>),
    /// Saves what has changed in a shared group. The entry's samples are dead letters.
    Progress {
        /// To be merged into the saved cursor.
        cursor: Cursor,
        /// `None` for a sample that had failed and is now done.
        failures: Vec<(Stamp, Option<Failure>)>,
    },
    /// Gives dead letters back to the group. The entry's samples are their copies.
    Redrive {
        caller: u64,
        /// To be merged into the cursor of the dead letters that have been given back.
        letters: Cursor,
    },
}

/// The consumer groups of one lane.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConsumerGroups {
    /// By name.
    pub all: BTreeMap<String, ConsumerGroup>,
    /// The last fencing number issued. All groups share the counter, so a name's numbers rise even
    /// if its group is deleted and made again.
    pub last_fence: u64,
}

impl ConsumerGroups {
    /// Applies a change from an entry that has this `time` and stores `sample_count` samples.
    pub(crate) fn apply(
        &mut self,
        name: &str,
        change: &GroupChange,
        time: Timestamp,
        sample_count: u32,
    ) {
        match (change, self.all.get_mut(name)) {
            (
                GroupChange::Put(new) | GroupChange::PutForMqtt(new) | GroupChange::Update(new),
                _,
            ) => {
                self.last_fence += 1;
                let fence = self.last_fence;
                let generation = if new.generation == 0 { fence } else { new.generation };
                let group = ConsumerGroup {
                    fence,
                    generation,
                    last_used: time,
                    ..ConsumerGroup::clone(new)
                };
                self.all.insert(name.to_owned(), group);
            }
            (GroupChange::Save { serial, cursor, attempts }, Some(group)) => {
                group.saved_serial = *serial;
                group.cursor = cursor.clone();
                group.attempts = attempts.clone();
                group.last_used = time;
                group.dead_letters += u64::from(sample_count);
            }
            (GroupChange::Step { serial, cursor, state, activity }, Some(group)) => {
                group.saved_serial = *serial;
                group.cursor = cursor.clone();
                group.last_used = time;
                let old = std::mem::take(&mut group.step_state);
                group.step_state = StepState {
                    outputs: old.outputs + u64::from(sample_count),
                    state: state.clone().or(old.state),
                    activity: activity.clone().or(old.activity),
                };
            }
            (GroupChange::Progress { cursor, .. }, Some(group)) => {
                group.cursor.merge(cursor);
                group.attempts = Vec::new();
                group.last_used = time;
                group.dead_letters += u64::from(sample_count);
            }
            (GroupChange::Redrive { .. }, Some(group)) => group.last_used = time,
            (GroupChange::Expire, Some(group)) => {
                group.is_expired = true;
                group.attempts = Vec::new();
                group.step_state = StepState::default();
            }
            (GroupChange::Remove, _) => drop(self.all.remove(name)),
            // The group is missing only if repair has lost the entry that made it.
            (_, None) => {}
        }
    }
}
