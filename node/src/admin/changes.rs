//! Checks an operator's change to the settings or the members, and proposes it to the coordinator
//! together with its entry for the event log. The request router calls it. It holds no state.

use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::{ConfigRequest, check_enough_replicas_remain, check_majority};
use tidings_protocol::wire::{
    ClusterChange, ControlResponse, LinkId, Refusal, RequestId, check_label,
};
use tidings_protocol::{Member, MemberState, Setting, Settings, Timestamp};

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

/// Proposes a change to the cluster itself, unless it would endanger the cluster. An error is the reason
/// for a refusal.
pub fn change_cluster(
    requester: Requester,
    change: ClusterChange,
    user: &str,
    replicas: &mut Replicas,
    io: &mut NodeIo,
) -> Result<(), String> {
    if let ClusterChange::SetState { name, state, expected_changes: after } = &change {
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
    check_change(&change, io)?;
    if !io.knows_time() {
        return Err("this node is not in touch with enough others".into());
    }
    propose(requester, ConfigRequest::Cluster(change, io.clock.median_wall()), user, replicas, io)
}

/// Checks what the coordinator's log cannot, and what must not reach that log.
fn check_change(change: &ClusterChange, io: &NodeIo) -> Result<(), String> {
    match change {
        ClusterChange::Admit { .. } => Err("a node joins by itself, with a token".into()),
        ClusterChange::RevokeAdministrator(name) => check_label("name", Some(name)),
        ClusterChange::CancelInvitation(id) => check_label("token's id", Some(id)),
        // A node that is down may have gone back to the previous release since it last registered.
        &ClusterChange::Finalize(level) if level > io.map().feature_level => {
            let is_down = |member: &&Member| !io.mesh.liveness().is_up(member.id);
            match io.map().members.iter().find(is_down) {
                Some(member) => Err(format!("{} is down; start it or remove it", member.name)),
                None => Ok(()),
            }
        }
        ClusterChange::BeginRotation(next) => {
            tidings_auth::check_authority(next, io.clock.median_wall())
                .map_err(|error| error.to_string())
        }
        _ => Ok(()),
    }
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
        ConfigRequest::Cluster(change, _) => describe_cluster_change(change),
        ConfigRequest::RecordEvent => "recorded an event".into(),
    }
}

fn describe_cluster_change(change: &ClusterChange) -> String {
    match change {
        ClusterChange::Invite { .. } => "invited a node".into(),
        ClusterChange::CancelInvitation(id) => format!("cancelled the join token {id}"),
        ClusterChange::Admit { .. } => "admitted a node".into(),
        ClusterChange::SetState { name, state: MemberState::Drained, .. } => {
            format!("drained {name}")
        }
        ClusterChange::SetState { name, state: MemberState::Leaving, .. } => {
            format!("removed {name}")
        }
        ClusterChange::SetState { name, .. } => format!("resumed {name}"),
        ClusterChange::Finalize(level) => format!("finalized feature level {level}"),
        ClusterChange::RevokeAdministrator(name) => format!("revoked the administrator of {name}"),
        ClusterChange::BeginRotation(next) => {
            format!("began to rotate to the authority {}", next.id())
        }
        ClusterChange::FinishRotation(id) => format!("finished rotating to the authority {id}"),
        ClusterChange::CancelRotation(id) => format!("cancelled rotating to the authority {id}"),
    }
}

fn describe_setting(setting: &Setting) -> String {
    match setting {
        #[cfg(feature = "next-feature-level")]
        Setting::Rehearsal => "rehearsed".into(),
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
