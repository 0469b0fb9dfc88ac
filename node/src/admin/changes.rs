//! Checks an operator's change to the settings or the members, and proposes it to the coordinator
//! together with its entry for the event log. The request router calls it. It holds no state.

use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::{ConfigRequest, check_enough_replicas_remain, check_majority};
use tidings_protocol::wire::{
    ControlResponse, LinkId, MembershipChange, Refusal, RequestId, check_label,
};
use tidings_protocol::{MemberState, Setting, Settings, Timestamp};

use super::event_recorder::action_event;
use crate::base::{Replicas, Requester};
use crate::node_io::NodeIo;

/// How far another broker's idea of cluster time may be ahead of this broker's.
const MAX_PURGE_LEAD: Duration = Duration::from_secs(1);

/// Proposes a change on behalf of `user`. The coordinator's decision comes later, as one of its
/// outputs. An error is the reason for which the coordinator refused at once.
pub fn propose(
    (link, id): Requester,
    change: ConfigRequest,
    user: &str,
    replicas: &mut Replicas,
    io: &NodeIo,
) -> Result<(), String> {
    let event = action_event(user, describe(&change), io);
    replicas.coordinator.configure(link, id, change, Some(event))
}

/// Checks that a purge which ends at `through` can be taken now. If the coordinator remembers many
/// purges, this also has it forget those that every lane has carried out.
pub fn prepare_purge(
    through: Timestamp,
    replicas: &mut Replicas,
    io: &NodeIo,
) -> Result<(), Refusal> {
    // The client chose `through`, by asking `ControlRequest::Now`. If this node chose it, a delayed copy
    // of the request could remove samples that were published after the purge had been confirmed.
    if through - io.time().max(replicas.broker.latest_lane_time()) > MAX_PURGE_LEAD {
        return Err(Refusal::Failed("the purge ends in this broker's future; try again".into()));
    }
    let tombstones = || replicas.broker.lanes().iter().map(|lane| &lane.state().range_tombstones);
    if !tombstones().all(|of_lane| of_lane.has_room_for_purge()) {
        return Err(Refusal::Failed(
            "many purges have yet to leave every store's files; try again once all stores are up"
                .into(),
        ));
    }
    let purges = &replicas.coordinator.settings().purges;
    if purges.len() >= Settings::MAX_PATTERNS / 4 {
        let finished = purges
            .iter()
            .filter(|&(pattern, &end)| tombstones().all(|of_lane| of_lane.has_purged(pattern, end)))
            .map(|(pattern, &end)| (pattern.clone(), end));
        let forget = ConfigRequest::Setting(Setting::PurgesCompleted(finished.collect()));
        let proposed = replicas.coordinator.configure(LinkId::Own, RequestId(0), forget, None);
        proposed.map_err(Refusal::Refused)?;
    }
    Ok(())
}

/// Proposes a change to the members, unless it would endanger the cluster. An error is the reason
/// for a refusal.
pub fn change_membership(
    requester: Requester,
    change: MembershipChange,
    user: &str,
    replicas: &mut Replicas,
    io: &mut NodeIo,
) -> Result<(), String> {
    if let MembershipChange::SetState { name, state, expected_changes: after } = &change {
        check_label("name", Some(name))?;
        // The request says how many changes of this member's state the client knows of, so that a stale
        // copy has no effect. If there have been more, the client is told the count and asks again.
        if let Some(registry) = replicas.coordinator.registry()
            && let Some(member) = io.map().member_named(name)
            && registry.state_change_count(member.id) > *after
        {
            let count = registry.state_change_count(member.id);
            io.respond(requester, Ok(ControlResponse::Conflict(count)));
            return Ok(());
        }
        check_enough_nodes_remain(name, *state, io)?;
    }
    if !io.knows_time() {
        return Err("this node is not in touch with enough others".into());
    }
    propose(
        requester,
        ConfigRequest::Membership(change, io.clock.median_wall()),
        user,
        replicas,
        io,
    )
}

/// Refuses to drain or remove a member that the others cannot do without. This is checked here because
/// the coordinator's log cannot tell which nodes are up.
fn check_enough_nodes_remain(name: &str, state: MemberState, io: &NodeIo) -> Result<(), String> {
    let map = io.map();
    let Some(member) = map.member_named(name).filter(|member| member.state != state) else {
        return Ok(());
    };
    let is_up = |id| io.mesh.liveness().is_up(id);
    match state {
        MemberState::Drained => check_majority(map, member.id, |id| is_up(id) && map.is_active(id)),
        MemberState::Leaving => check_enough_replicas_remain(map, member.id, is_up),
        _ => Ok(()),
    }
}

/// The event log's text for a change. It shows no secret.
fn describe(change: &ConfigRequest) -> String {
    match change {
        ConfigRequest::Setting(setting) => describe_setting(setting),
        ConfigRequest::Membership(MembershipChange::Invite { .. }, _) => "invited a node".into(),
        ConfigRequest::Membership(MembershipChange::SetState { name, state, .. }, _) => match state
        {
            MemberState::Drained => format!("drained {name}"),
            MemberState::Leaving => format!("removed {name}"),
            _ => format!("resumed {name}"),
        },
        ConfigRequest::Membership(MembershipChange::Admit(_), _) | ConfigRequest::RecordEvent => {
            "admitted a node".into()
        }
    }
}

fn describe_setting(setting: &Setting) -> String {
    match setting {
        Setting::Rule(rule) if rule.is_empty() => {
            format!("removed the QoS rule for {:?}", rule.pattern)
        }
        Setting::Rule(rule) => rule.to_string(),
        Setting::Policy(policy) => format!("changed the history policy of {:?}", policy.pattern),
        Setting::Channel(channel) => format!("created the channel {:?}", channel.name),
        Setting::DeleteChannel(name) => format!("deleted the channel {name:?}"),
        Setting::Purge(pattern, through) => format!("purged {pattern:?} through {through}"),
        Setting::User(name, change) => format!("user {name:?}: {change}"),
        Setting::PurgesCompleted(finished) => format!("finished {} purges", finished.len()),
    }
}
