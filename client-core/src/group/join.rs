//! A member's first request to its group coordinator: a join, a seek, a redrive or a deletion.
//!
//! The request names the fencing number that it expects the group to have, so that a copy which was
//! held up on its way cannot undo a newer change. The first try names 0, and the coordinator
//! responds with the number to name if that is wrong.

use tidings_protocol::wire::{
    GroupKind, GroupOperation, GroupSpec, SharedGroupOptions, Until, check_name,
};
use tidings_protocol::{Cursor, Order, Reliability};

use crate::error::Error;
use crate::subscribe::{GroupIntent, Membership, Request};

/// The first request, which a `GroupMember` repeats until the coordinator accepts or refuses it.
#[derive(Debug)]
pub struct JoinAttempt {
    /// Where a new group starts, where a seek goes, or where a redrive ends. `None` for a deletion.
    start: Option<Cursor>,
    expected_fence: u64,
}

impl JoinAttempt {
    pub fn new(start: Option<Cursor>) -> Self {
        Self { start, expected_fence: 0 }
    }

    /// True unless the coordinator has said that the group exists with some fencing number.
    pub fn expects_new_group(&self) -> bool {
        self.expected_fence == 0
    }

    /// Sets the fencing number that the next try will name. Returns whether that differs from the last
    /// try's.
    pub fn expect_fence(&mut self, fence: u64) -> bool {
        std::mem::replace(&mut self.expected_fence, fence) != fence
    }

    /// The operation to send for `intent`, with the options of `request`.
    pub fn operation(&self, intent: &GroupIntent, request: &Request) -> GroupOperation {
        let replaces = self.expected_fence;
        match (self.start.clone(), intent) {
            (Some(start), GroupIntent::Join { kind, update, .. }) => {
                let spec = GroupSpec {
                    kind: kind.clone(),
                    scope: request.scope.clone(),
                    order: request.qos.order(),
                };
                GroupOperation::Join { spec, start, update: *update, replaces }
            }
            (Some(to), &GroupIntent::Seek(state)) => GroupOperation::Seek { to, replaces, state },
            (Some(through), GroupIntent::Redrive(filter)) => {
                GroupOperation::Redrive { through, filter: filter.clone() }
            }
            (_, &GroupIntent::Delete(Some(replaces))) => GroupOperation::Delete { replaces },
            _ => GroupOperation::Delete { replaces },
        }
    }
}

/// Checks the group's name, and that the request's options suit the kind of group.
pub fn check_membership(membership: &Membership, request: &Request) -> Result<(), Error> {
    check_name("a durable subscription or group", &membership.name)?;
    match &membership.intent {
        GroupIntent::Join { kind: GroupKind::Shared(options), .. } => {
            check_shared_group(options, request)
        }
        _ => Ok(()),
    }
}

/// Refuses the options that a shared group cannot honour, such as those that need one reader to see
/// every sample.
fn check_shared_group(options: &SharedGroupOptions, request: &Request) -> Result<(), Error> {
    let qos = &request.qos;
    let max_capacity = SharedGroupOptions::MAX_IN_FLIGHT as usize;
    let problem = if qos.conflates() || qos.deadline.is_some() || qos.latency_budget.is_some() {
        "a member of a shared group sees only some samples, so it cannot have min-interval, latest-only, a deadline or a latency budget".into()
    } else if qos.reliability == Some(Reliability::ExactlyOnce) {
        "a shared group gives a sample to another member when one fails, so it is at least once"
            .into()
    } else if request.until != Until::Forever {
        "a shared group has no end, so a member cannot have until".into()
    } else if options.key.is_none() && qos.order > Some(Order::None) {
        "a shared group keeps order only among the samples of one key, so name a key".into()
    } else if request.max_unacked.is_some_and(|count| count > max_capacity) {
        format!("a member of a shared group may hold {max_capacity} samples at most")
    } else {
        return Ok(());
    };
    Err(Error::Refused(problem))
}
