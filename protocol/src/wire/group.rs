//! The messages between the members of a consumer group (a durable subscription or group) and its
//! group coordinator, which is the leader of the group's home lane.
//!
//! Any message may be lost. So a member repeats its whole state in each heartbeat, and the group
//! coordinator responds with its own.
//!
//! A *ticket* numbers one delivery of a sample to a member of a shared group. A *serial* numbers the
//! cursors that a holder asks to have saved, so that a repeat is recognised.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Changelog, GroupSpec, Notice, Redriven, Step, Stream, WorkRefusal};
use crate::model::{Gap, Refusal, SkipReason};
use crate::{Cursor, Run, Stamp, SubscriptionId, Timestamp, Track};

const MAX_MEMBER_ID_BYTES: usize = 255;

/// A request from a member or an operator to a group coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupRequest {
    /// The subscription within the client to which the responses go.
    pub id: SubscriptionId,
    /// The name of the durable subscription or group.
    pub name: String,
    /// The sender's id. It is drawn at random, and kept across failovers.
    pub caller: u64,
    /// What the sender asks for.
    pub operation: GroupOperation,
}

impl GroupRequest {
    /// The stream to send the request on. A step may be large, so it avoids the control stream,
    /// where it would delay heartbeats.
    pub fn stream(&self) -> Stream {
        if matches!(self.operation, GroupOperation::Step(_)) {
            Stream::Samples(Step::FLOW.priority)
        } else {
            Stream::Control
        }
    }
}

/// What a [`GroupRequest`] asks for. The responses named here are variants of [`GroupResponse`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupOperation {
    /// Creates the consumer group if need be, and takes it over if it is a durable subscription.
    /// The response is `Snapshot` or `StaleFence`.
    Join {
        /// The definition that the caller expects the group to have.
        spec: GroupSpec,
        /// Where the group begins, if it is new or has expired.
        start: Cursor,
        /// Whether a different definition is to be replaced by `spec`, rather than refused.
        update: bool,
        /// The request changes the group only while the group has this fencing number, so that a
        /// delayed request cannot undo a newer one.
        replaces: u64,
    },
    /// Keeps the caller a member. The response is `Snapshot`.
    Heartbeat(MemberHeartbeat),
    /// Stores a stage's outputs, state and cursor. The response is a `Snapshot` with the step's
    /// serial.
    Step(Box<Step>),
    /// An operator moves the cursor. The response is `Snapshot` or `StaleFence`.
    Seek {
        /// The new cursor.
        to: Cursor,
        /// The fencing number that the group must have, as in `Join`.
        replaces: u64,
        /// What to do with a stage's saved state. With `None`, a stage that has state cannot be
        /// moved back.
        state: Option<SavedState>,
    },
    /// An operator deletes the group. The response is `Deleted` or `StaleFence`.
    Delete {
        /// The fencing number that the group must have, as in `Join`.
        replaces: u64,
    },
    /// An operator gives dead letters back to the group. The response is `Redriven`, once all are
    /// stored.
    Redrive {
        /// Only dead letters that this cursor has passed are given back. So a repeat of the request
        /// does not take those that have failed again meanwhile.
        through: Cursor,
        /// Only dead letters that pass this filter are given back.
        filter: Option<String>,
    },
}

/// What a seek does with the state that a stage has saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SavedState {
    /// The stage keeps its state, so inputs that are read again count twice.
    Keep,
    /// The stage starts again with no state and no keys.
    Reset,
}

/// A member's heartbeat, with everything that the group coordinator needs to know of that member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemberHeartbeat {
    /// The [generation](GroupSnapshot::generation) of the group that the member joined.
    pub generation: u64,
    /// Rises with each heartbeat, so that a late heartbeat is ignored.
    pub sequence: u64,
    /// Sent only by the holder of a durable subscription or standby group.
    pub holder: Option<HolderReport>,
    /// Rises with each failover, after which work that was on its way must be sent again.
    pub connection_epoch: u32,
    /// How many samples a member of a shared group takes at once.
    pub max_in_flight: u32,
    /// The highest ticket that the member has heard of. A new group coordinator numbers its `Work` above it.
    pub ticket: u64,
    /// Outcomes that the group coordinator has not confirmed with `Settled`. Each heartbeat carries the new
    /// ones, and now and then a heartbeat repeats them all.
    pub outcomes: Vec<WorkOutcome>,
    /// The tickets of unfinished samples of which the application has said that it is still working,
    /// each with how often it has said so. A higher count restarts the sample's ack timeout.
    pub still_working: Vec<(u64, u64)>,
    /// The sequence number of the last `Losses` that the member got.
    pub last_losses_seen: u64,
    /// Whether the member is shutting down, and should be given nothing more.
    pub is_leaving: bool,
    /// Sent only by a member of a standby group.
    pub wishes: StandbyWishes,
}

/// What a member of a standby group asks of its coordinator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StandbyWishes {
    /// The live member with the highest preference is made the holder, and `None` counts as 0. While
    /// any member has one, a holder that is replaced goes on as a standby.
    pub preference: Option<u8>,
    /// The id by which the member is [ranked](GroupSnapshot::rank).
    pub member_id: Option<String>,
    /// Whether the member needs the saved cursor, to begin reading as a hot standby.
    pub needs_cursor: bool,
}

/// Checks the size of a [member id](StandbyWishes::member_id).
pub fn check_member_id(id: &str) -> Result<(), Refusal> {
    if (1..=MAX_MEMBER_ID_BYTES).contains(&id.len()) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!("a member's id is from 1 to {MAX_MEMBER_ID_BYTES} bytes")))
}

/// A shared group member's acknowledgement or refusal of one sample.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkOutcome {
    /// The sample's stamp.
    pub stamp: Stamp,
    /// The track in which the group read the sample.
    pub track: Track,
    /// The ticket of the `Work` that delivered the sample.
    pub ticket: u64,
    /// The attempt number of that `Work`. By it a new group coordinator, which does not know the
    /// ticket, counts a refusal once.
    pub attempt: u32,
    /// Why the member refuses the sample. `None` acknowledges the sample.
    pub refusal: Option<WorkRefusal>,
}

/// A message from a group coordinator to a member or an operator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupResponse {
    /// The group's committed state.
    Snapshot(Box<GroupSnapshot>),
    /// The request named an outdated fencing number. To change the group, the caller must repeat
    /// the request with this number.
    StaleFence(u64),
    /// The group no longer exists.
    Deleted,
    /// The request is refused, or the caller is no longer a member.
    Ended(Refusal),
    /// One sample for a member of a shared group.
    Work {
        /// A run of just that sample.
        run: Run,
        /// The id of this delivery, which rises across the group. The same ticket may come twice.
        ticket: u64,
        /// Which attempt at the sample this is, from 1.
        attempt: u32,
    },
    /// The outcomes with these tickets are saved, so the member stops repeating them.
    Settled(Vec<u64>),
    /// What a shared group has missed. The message is repeated until some member confirms it.
    Losses {
        /// The number that the member confirms in [`MemberHeartbeat::last_losses_seen`].
        sequence: u64,
        /// The gaps and skipped samples.
        losses: Vec<Loss>,
    },
    /// A notice about the subscription by which a shared group reads.
    Notice(Notice),
    /// The shared group reads no further, because this many samples wait for a retry or behind one.
    Backlogged(u64),
    /// The redrive is complete.
    Redriven(Redriven),
}

/// Samples that a shared group did not get.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    /// A span in which samples may be missing.
    Gap(Gap),
    /// This many samples matched and were skipped.
    Skipped(SkipReason, u64),
}

/// A durable subscription or group as its home lane has committed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupSnapshot {
    /// Changes when the group is created, and when its definition is changed or its cursor is moved
    /// by a seek. Members of an older generation are fenced.
    pub generation: u64,
    /// The fencing number, which rises with each new holder.
    pub fence: u64,
    /// The [`caller`](GroupRequest::caller) that holds the group.
    pub holder: u64,
    /// The serial of the holder's last cursor that was saved.
    pub saved_serial: u64,
    /// The saved cursor. It is sent only to a member that has just joined, has just become the holder
    /// or ceased to be, or has asked for it.
    pub cursor: Option<Cursor>,
    /// The state that a stage's last step saved with that cursor.
    pub state: Option<Bytes>,
    /// The topic that a standby group's member must read besides the group's scope, to get redriven
    /// dead letters. It is sent with the cursor.
    pub redrive_topic: Option<String>,
    /// The start and end of the span that the caller missed because the group had expired.
    pub missed_span: Option<(Timestamp, Timestamp)>,
    /// The caller's work with a lower ticket has been given to other members. This is 0 until a
    /// shared group counts the caller among its members and is itself subscribed.
    pub min_valid_ticket: u64,
    /// How often members must send a heartbeat.
    pub heartbeat_interval: Duration,
    /// Where the keys that steps have stored are. `None` if there have been none since the last reset.
    pub changelog: Option<Changelog>,
    /// For a member with an id, how many of the live members' distinct ids sort before its own, and how
    /// many there are. `None` also while a new coordinator has yet to hear from every member.
    pub rank: Option<(u32, u32)>,
}

/// The holder's cursor, in a heartbeat. The group coordinator saves the cursor at once if its serial is new.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HolderReport {
    /// The fencing number under which the sender is the holder.
    pub fence: u64,
    /// Rises each time the holder asks for its cursor to be saved.
    pub serial: u64,
    /// What the holder has executed.
    pub cursor: Cursor,
}
