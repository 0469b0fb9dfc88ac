//! Decides on the requests that create, join, update, move or delete a consumer group. These are
//! pure functions of the lane's applied state.
//!
//! A request's `replaces` is the fencing number that its client last saw. Its *caller* is the
//! random number by which that client names itself.

use std::mem::discriminant;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{
    GroupKind, GroupOperation, GroupRequest, GroupResponse, GroupSpec, Refusal, SavedState,
};
use tidings_protocol::{Cursor, LaneId, Limits, Order, Position};

use super::context::{Caller, GroupContext};
use crate::log::{ConsumerGroup, ConsumerGroups, GroupChange};
use crate::position_check::check_not_future;

/// The most that one range of a cursor takes when it is encoded.
const MAX_RANGE_BYTES: usize = 22;

/// What the coordinator does about an admin request.
pub enum Decision {
    /// Commit the change, and then decide on the request again.
    Propose(GroupChange),
    /// The group is already as the caller wants it, so the caller gets its snapshot.
    Granted,
    Respond(GroupResponse),
}

/// Decides on a join, a seek or a deletion.
pub fn decide(
    request: &GroupRequest,
    from: &Caller,
    groups: &ConsumerGroups,
    context: &GroupContext<'_>,
) -> Decision {
    let caller = request.caller;
    let name = &request.name;
    match (&request.operation, groups.all.get(name)) {
        (
            GroupOperation::Heartbeat(_) | GroupOperation::Step(_) | GroupOperation::Redrive { .. },
            _,
        ) => {
            unreachable!("heartbeats, steps and redrives are no admin requests")
        }
        (GroupOperation::Join { spec, start, .. }, None) => {
            let owner = from.grant.ownership().owner();
            let new = ConsumerGroup::new(&owner, spec.clone(), start.clone(), caller).into();
            match context.limits.check_names(groups.all.len() + 1) {
                Ok(()) if from.route.link.is_of_gateway() => {
                    Decision::Propose(GroupChange::PutForMqtt(new))
                }
                Ok(()) => Decision::Propose(GroupChange::Put(new)),
                Err(limit) => refuse(limit.into()),
            }
        }
        // The caller has seen the group under a fencing number, so this repeats a deletion that
        // worked.
        (GroupOperation::Delete { replaces: 1.. }, None) => {
            Decision::Respond(GroupResponse::Deleted)
        }
        // The same holds if the name has since been given to a new group, which must stay.
        (&GroupOperation::Delete { replaces: seen @ 1.. }, Some(_))
            if context.origins().is_newer_than(name, seen) =>
        {
            Decision::Respond(GroupResponse::Deleted)
        }
        (_, None) => refuse(no_such_group(name)),
        (GroupOperation::Join { spec, start, .. }, Some(expired)) if expired.is_expired => {
            let missed_from = expired.cursor.executed_through().time();
            let new = ConsumerGroup {
                missed_span: Some((missed_from, start.executed_through().time().max(missed_from))),
                dead_letters: expired.dead_letters,
                ..ConsumerGroup::new(&expired.owner, spec.clone(), start.clone(), caller)
            };
            Decision::Propose(GroupChange::Put(new.into()))
        }
        (GroupOperation::Join { spec, update, replaces, .. }, Some(group)) => {
            join_existing(request, spec, *update, *replaces, group, context.limits)
        }
        (GroupOperation::Seek { .. }, Some(group))
            if group.holder == caller
                || context.origins().was_moved_by(name, caller)
                || Bug::IdleSeek.is_planted() =>
        {
            Decision::Granted
        }
        (GroupOperation::Seek { to, replaces, state }, Some(group)) => {
            match seek(name, group.passed_to(caller), to, *state, context) {
                Ok(new) => propose_if_current(GroupChange::Put(new.into()), *replaces, group),
                Err(refusal) => refuse(refusal),
            }
        }
        (GroupOperation::Delete { replaces }, Some(group)) => {
            propose_if_current(GroupChange::Remove, *replaces, group)
        }
    }
}

pub fn no_such_group(name: &str) -> Refusal {
    Refusal::Invalid(format!("there is no durable subscription or group {name:?}"))
}

fn refuse(refusal: Refusal) -> Decision {
    Decision::Respond(GroupResponse::Ended(refusal))
}

/// Proposes the change only if the request names the group's present fencing number, so that a
/// request which was held up cannot undo a newer one.
fn propose_if_current(change: GroupChange, replaces: u64, group: &ConsumerGroup) -> Decision {
    if replaces == group.fence {
        Decision::Propose(change)
    } else {
        Decision::Respond(GroupResponse::StaleFence(group.fence))
    }
}

/// Decides on a join of a group that exists and has not expired. Only an update, or the takeover of
/// a durable subscription, changes the group. A `spec` that differs from the group's is refused
/// unless `may_update`.
fn join_existing(
    request: &GroupRequest,
    spec: &GroupSpec,
    may_update: bool,
    replaces: u64,
    group: &ConsumerGroup,
    limits: &Limits,
) -> Decision {
    let name = &request.name;
    let asked_kind = spec.kind.display_name();
    if discriminant(&spec.kind) != discriminant(&group.spec.kind) {
        let kind = group.spec.kind.display_name();
        return refuse(Refusal::Refused(format!(
            "{name:?} is a {kind}, and cannot be used as a {asked_kind}"
        )));
    }
    if *spec != group.spec {
        if !may_update {
            let difference = first_difference(&group.spec, spec);
            return refuse(Refusal::Refused(format!(
                "the {asked_kind} {name:?} has {difference}; ask to update it, or give the same"
            )));
        }
        let mut new = group.passed_to(request.caller);
        new.spec = spec.clone();
        // The whole cursor goes in one entry, which must fit a frame. Under very low limits, a shared
        // group with very many waiting samples therefore repeats some that were done.
        let max_ranges = limits.frame_bytes() / 2 / MAX_RANGE_BYTES;
        new.cursor = cursor_for_order(spec.order, &group.cursor).with_max_ranges(max_ranges);
        new.generation = 0;
        return propose_if_current(GroupChange::Update(new.into()), replaces, group);
    }
    if spec.kind != GroupKind::Durable || group.holder == request.caller {
        return Decision::Granted;
    }
    propose_if_current(GroupChange::Put(group.passed_to(request.caller).into()), replaces, group)
}

/// The group `name` as a seek to the cursor `to` leaves it. A stage that has state or keys may move
/// backward only if `state` says what becomes of them.
fn seek(
    name: &str,
    mut group: ConsumerGroup,
    to: &Cursor,
    state: Option<SavedState>,
    context: &GroupContext<'_>,
) -> Result<ConsumerGroup, Refusal> {
    let cursor = cursor_for_order(group.spec.order, to);
    let mut is_backward = group.cursor.causal_past.is_some_and(|past| {
        cursor.position.floor(past.lane()) < past.time() && cursor.causal_past < Some(past)
    });
    for (id, lane) in LaneId::all(u8::MAX).zip(context.lanes) {
        let floor = cursor.position.floor(id);
        check_not_future(floor, lane.head(), context.time)?;
        is_backward |= floor < group.cursor.position.floor(id);
    }
    let has_state = group.step_state.state.is_some() || context.changelog(name).is_some();
    match state {
        Some(SavedState::Reset) => group.step_state.state = None,
        None if is_backward && has_state => {
            return Err(Refusal::Refused(
                "it has saved state, in which inputs that are read again would count twice; ask to reset the state or to keep it (--reset-state, --keep-state)".into(),
            ));
        }
        _ => {}
    }
    Ok(ConsumerGroup {
        began: cursor.position.floors(),
        cursor,
        generation: 0,
        attempts: Vec::new(),
        ..group
    })
}

/// Converts a cursor to `order`. Another order has other tracks, so all that carries over of the
/// position is each lane's floor: the time through which every track is done.
fn cursor_for_order(order: Order, cursor: &Cursor) -> Cursor {
    if cursor.order == order {
        return cursor.clone();
    }
    let mut new =
        Cursor::new(cursor.cluster, Position::from_floors(cursor.position.floors()), order);
    new.causal_past = cursor.causal_past;
    new.epoch = cursor.epoch;
    new
}

/// Describes, for an error message, the first part of the `saved` spec in which `asked` differs.
fn first_difference(saved: &GroupSpec, asked: &GroupSpec) -> String {
    let scope = &saved.scope;
    if scope.channel != asked.scope.channel || scope.params != asked.scope.params {
        return match &scope.channel {
            Some(channel) => format!("the channel {channel:?} with {:?}", scope.params),
            None => "no channel".into(),
        };
    }
    if scope.patterns != asked.scope.patterns {
        return format!("the patterns {:?}", scope.patterns);
    }
    if scope.filter != asked.scope.filter {
        return match &scope.filter {
            Some(filter) => format!("the filter {filter:?}"),
            None => "no filter".into(),
        };
    }
    match &saved.kind {
        GroupKind::Shared(options) if saved.order == asked.order => options.to_string(),
        _ => format!("order {}", saved.order),
    }
}
