//! The client's broker's side of group requests: it validates each, sends it toward the group's
//! coordinator, and knows which clients await responses.

use std::collections::BTreeMap;

use tidings_protocol::access::Grant;
use tidings_protocol::wire::{
    GroupKind, GroupOperation, GroupRequest, GroupResponse, LinkId, Refusal, SharedGroupOptions,
    Stream, ToClient, check_member_id, check_name, home_lane, parse_interest,
};
use tidings_protocol::{Limits, SubscriptionId};

use super::context::Caller;
use crate::config::StorageStatus;
use crate::io_context::IoContext;
use crate::lane_router::{LaneRouter, MAX_FORWARD_BACKLOG_BYTES};
use crate::message::BrokerMessage;

/// Routes the group requests of this broker's clients.
#[derive(Debug)]
pub struct GroupRouter {
    limits: Limits,
    /// For each link and subscription id, the random number by which the client names itself to the
    /// group's coordinator. The limit on subscriptions bounds them.
    callers: BTreeMap<LinkId, BTreeMap<SubscriptionId, u64>>,
}

impl GroupRouter {
    pub fn new(limits: Limits) -> Self {
        Self { limits, callers: BTreeMap::new() }
    }

    /// Returns the request if this broker's own group coordinator should handle it. Otherwise
    /// returns `None`, having refused the request, forwarded it to the lane's leader, or dropped it
    /// for the client to repeat. A step or a redrive is dropped while storage is being evicted, and a
    /// step also while the link to the leader is backed up.
    pub fn route(
        &mut self,
        from: Caller,
        mut request: GroupRequest,
        storage: &StorageStatus,
        lanes: &LaneRouter,
        io: &mut dyn IoContext,
    ) -> Option<(Caller, GroupRequest)> {
        let link = from.route.link;
        let stream = request.stream();
        let is_step = matches!(request.operation, GroupOperation::Step(_));
        let stores_samples = is_step || matches!(request.operation, GroupOperation::Redrive { .. });
        let refusal = match (self.admit(link, &mut request, lanes.count(), &from.grant), storage) {
            (Err(refusal), _) => Some(refusal),
            (Ok(()), StorageStatus::Full(reason)) if stores_samples => {
                Some(Refusal::Refused(reason.clone()))
            }
            (Ok(()), _) => None,
        };
        if let Some(refusal) = refusal {
            // The client repeats its request, so a denial waits until this node is sure of the
            // user's rights.
            if !(from.grant.may_be_stale && matches!(refusal, Refusal::Failed(_))) {
                let response = ToClient::GroupResponse {
                    id: request.id,
                    caller: request.caller,
                    response: GroupResponse::Ended(refusal),
                };
                io.send_client(link, Stream::Control, response);
            }
            return None;
        }
        if stores_samples && *storage == StorageStatus::Evicting {
            return None;
        }
        let Some(leader) = lanes.remote_leader(home_lane(&request.name, lanes.count())) else {
            return Some((from, request));
        };
        if !is_step || io.peer_backlog(leader, stream) < Some(MAX_FORWARD_BACKLOG_BYTES) {
            let message =
                BrokerMessage::Group { link, request: Box::new(request), grant: from.grant };
            io.send_peer(leader, stream, message);
        }
        None
    }

    /// Validates the request, and records that its caller awaits responses.
    fn admit(
        &mut self,
        link: LinkId,
        request: &mut GroupRequest,
        lane_count: u8,
        grant: &Grant,
    ) -> Result<(), Refusal> {
        validate(request, lane_count, &self.limits, grant)?;
        let callers = self.callers.entry(link).or_default();
        if !callers.contains_key(&request.id) {
            self.limits.check_subscriptions(callers.len() + 1)?;
            grant.check_subscriptions(callers.len() + 1)?;
        }
        callers.insert(request.id, request.caller);
        Ok(())
    }

    /// Whether a response is for a present client. The caller is compared too, because the link's
    /// number may have been another client's before this broker last started.
    pub fn awaits_response(&self, link: LinkId, id: SubscriptionId, caller: u64) -> bool {
        self.callers.get(&link).and_then(|callers| callers.get(&id)) == Some(&caller)
    }

    pub fn handle_unsubscribe(&mut self, link: LinkId, id: SubscriptionId) {
        if let Some(callers) = self.callers.get_mut(&link) {
            callers.remove(&id);
        }
    }

    pub fn handle_lost_client(&mut self, link: LinkId) {
        self.callers.remove(&link);
    }
}

/// Checks all that needs no knowledge of the group. Also puts a join's patterns in the canonical
/// form in which coordinators compare them.
fn validate(
    request: &mut GroupRequest,
    lane_count: u8,
    limits: &Limits,
    grant: &Grant,
) -> Result<(), Refusal> {
    let require = |fits: bool| {
        if fits {
            Ok(())
        } else {
            Err(Refusal::Invalid("the cursor is not of this cluster".into()))
        }
    };
    check_name("a durable subscription or group", &request.name)?;
    match &mut request.operation {
        GroupOperation::Join { spec, start, .. } => {
            require(start.fits(lane_count) && start.order == spec.order)?;
            let (patterns, _) = spec.scope.parse(limits)?;
            spec.scope.patterns =
                patterns.iter().map(|pattern| pattern.as_str().to_owned()).collect();
            grant.check_scope(&spec.scope, matches!(spec.kind, GroupKind::Shared(_)))?;
            if let GroupKind::Shared(options) = &spec.kind {
                options.validate(&request.name, &patterns, limits)?;
            }
        }
        GroupOperation::Heartbeat(heartbeat) => {
            require(heartbeat.holder.iter().all(|report| report.cursor.fits(lane_count)))?;
            require(heartbeat.ticket < 1 << 63)?;
            heartbeat.wishes.member_id.as_deref().map_or(Ok(()), check_member_id)?;
            let longest_list = heartbeat.outcomes.len().max(heartbeat.still_working.len());
            require(longest_list <= 2 * SharedGroupOptions::MAX_IN_FLIGHT as usize)?;
            require(heartbeat.outcomes.iter().all(|outcome| outcome.stamp.lane().0 < lane_count))?;
        }
        GroupOperation::Step(step) => {
            require(step.cursor.fits(lane_count))?;
            for outputs in &step.validate(&request.name, limits)? {
                grant.check_batch(outputs)?;
            }
            if step.keys.count() > 0 {
                grant.check_stores_keys()?;
            }
        }
        GroupOperation::Seek { to, .. } => require(to.fits(lane_count))?,
        GroupOperation::Delete { .. } => {}
        GroupOperation::Redrive { through, filter } => {
            require(through.fits(lane_count))?;
            parse_interest(&["#".into()], filter.as_deref(), limits)?;
        }
    }
    Ok(())
}
