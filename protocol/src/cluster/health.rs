//! The one model of a cluster's health.
//!
//! Each node lists the [`Condition`]s that it sees. `cluster health`, `top`, the dashboard, `/ready`, the metrics and
//! the alerts all read those lists, so they never disagree.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How healthy a cluster is, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// The summary, which follows from the most severe condition.
    pub state: HealthState,
    /// What is wrong, the most severe first.
    pub conditions: Vec<Condition>,
}

/// A cluster's health in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum HealthState {
    /// Every node has answered, and none has more than a warning.
    Healthy,
    /// Nothing is known to be wrong, but a node has not answered.
    #[default]
    Unknown,
    /// The cluster works, but something needs attention.
    Degraded,
    /// The cluster cannot store samples.
    Down,
}

/// Something that an operator should know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    /// What is wrong.
    pub kind: ConditionKind,
    /// How severe conditions of this kind are.
    pub severity: Severity,
    /// The node that the condition is about. `None` if it is about the whole cluster.
    pub node: Option<String>,
    /// A sentence that describes the condition to an operator.
    pub message: String,
}

/// How severe a condition is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Severity {
    /// The cluster is still healthy.
    Warning,
    /// The health of some part cannot be determined.
    Unknown,
    /// The cluster is not healthy.
    Problem,
    /// The cluster cannot store samples.
    Outage,
}

/// Defines [`ConditionKind`] from a list of its variants, each with its [`Severity`].
macro_rules! condition_kinds {
    ($($(#[doc = $doc:literal])+ $kind:ident: $severity:ident,)+) => {
        /// The kinds of [`Condition`], the most severe first.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum ConditionKind {
            $($(#[doc = $doc])+ $kind,)+
        }

        impl ConditionKind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),+];

            fn severity(self) -> Severity {
                match self {
                    $(Self::$kind => Severity::$severity,)+
                }
            }
        }
    };
}

condition_kinds! {
    /// The node hears too few of the stores for anything to be committed.
    MajorityLost: Outage,
    /// A lane has no leader.
    LaneHasNoLeader: Outage,
    /// Publishes are refused for want of room.
    PublishesRefused: Outage,
    /// The coordinator has no leader.
    CoordinatorHasNoLeader: Problem,
    /// A member's heartbeats do not come.
    NodeDown: Problem,
    /// A member answers with a certificate that is refused, or refuses ours.
    LinkRefused: Problem,
    /// The cluster is built to survive a node's failure, and now would not.
    RedundancyLost: Problem,
    /// The node cannot show that its replicas have what was committed a few seconds ago.
    ReplicaLagging: Problem,
    /// One of the node's replicas is damaged, or is being fetched again.
    ReplicaDamaged: Problem,
    /// The node's disk is full, or the node is at `history.limit`.
    StorageFull: Problem,
    /// A member whose heartbeats come did not answer in time.
    NoAnswer: Unknown,
    /// Publishers wait for eviction, or samples have lately been evicted.
    Evicting: Warning,
    /// A durable subscription, group or MQTT session holds a quarter or more of the room for history.
    LargeBacklog: Warning,
    /// A lane has nine tenths or more of `limits.keys`, `limits.ids` or `limits.schedules`.
    NearLimit: Warning,
    /// A schedule is well past its due time, and has not fired.
    SchedulesOverdue: Warning,
    /// A schedule has lately become a dead letter, since its user may no longer publish its sample.
    SchedulesDenied: Warning,
    /// Acknowledged samples may have been lost with the end of a log.
    HistoryLost: Warning,
    /// The node's clock differs from the others', or cluster time from all of them.
    ClockSkew: Warning,
    /// History, durable subscriptions and groups are expiring late. After downtime or a jump of the
    /// clocks, the clock that measures their age catches up with cluster time only gradually.
    AgeingLags: Warning,
    /// The node holds more than half of `limits.memory` for clients.
    MemoryShort: Warning,
    /// A member cannot be dialled at the address that it advertises.
    BadAddress: Warning,
    /// The node has not yet checked all its history for damage since it started.
    Checking: Warning,
}

impl ConditionKind {
    /// Whether the kind is about the whole cluster. Nodes may see such things differently, so only
    /// the view of the node that polls the others is shown.
    fn is_cluster_wide(self) -> bool {
        use ConditionKind::*;
        matches!(
            self,
            MajorityLost
                | LaneHasNoLeader
                | PublishesRefused
                | CoordinatorHasNoLeader
                | NodeDown
                | RedundancyLost
                | AgeingLags
        )
    }
}

/// A condition about one node. The message is the node's name followed by `predicate`, such as "is down".
pub fn node_condition(kind: ConditionKind, node: &str, predicate: impl fmt::Display) -> Condition {
    Condition {
        node: Some(node.to_owned()),
        ..cluster_condition(kind, format_args!("{node} {predicate}"))
    }
}

/// A condition that is about no single node.
pub fn cluster_condition(kind: ConditionKind, message: impl fmt::Display) -> Condition {
    Condition { kind, severity: kind.severity(), node: None, message: message.to_string() }
}

impl Health {
    /// Whether any condition is of that kind.
    pub fn has(&self, kind: ConditionKind) -> bool {
        self.conditions.iter().any(|condition| condition.kind == kind)
    }
}

/// Merges the members' views. `members` gives each name, with the member's conditions if it
/// responded. `reporter` is the member that polled the others.
pub fn merge_health<'a>(
    reporter: &str,
    members: impl Iterator<Item = (&'a str, Option<&'a [Condition]>)>,
) -> Health {
    let mut conditions = Vec::<Condition>::new();
    let mut silent = Vec::new();
    for (name, seen) in members {
        let Some(seen) = seen else {
            silent.push(name);
            continue;
        };
        for condition in seen {
            if condition.kind.is_cluster_wide() && name != reporter {
                continue;
            }
            // Every store reports the same backlog, with a different size, so keep only the first.
            let is_repeat = |earlier: &Condition| {
                earlier.kind == ConditionKind::LargeBacklog && earlier.kind == condition.kind
            };
            if !conditions.contains(condition) && !conditions.iter().any(is_repeat) {
                conditions.push(condition.clone());
            }
        }
    }
    for name in silent {
        let is_explained = |known: &Condition| {
            known.kind == ConditionKind::NodeDown && known.node.as_deref() == Some(name)
        };
        if !conditions.iter().any(is_explained) {
            conditions.push(node_condition(ConditionKind::NoAnswer, name, "did not answer"));
        }
    }
    conditions.sort_by_key(|condition| condition.kind);
    let state = match conditions.first().map(|most_severe| most_severe.severity) {
        None | Some(Severity::Warning) => HealthState::Healthy,
        Some(Severity::Unknown) => HealthState::Unknown,
        Some(Severity::Problem) => HealthState::Degraded,
        Some(Severity::Outage) => HealthState::Down,
    };
    Health { state, conditions }
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["healthy", "unknown", "degraded", "down"][*self as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_listed_most_severe_first() {
        assert!(ConditionKind::ALL.iter().rev().map(|kind| kind.severity()).is_sorted());
    }

    #[test]
    fn a_silent_member_makes_health_unknown_unless_it_is_known_to_be_down() {
        let state = |own: &[Condition], other| {
            merge_health("a", [("a", Some(own)), ("b", other)].into_iter()).state
        };
        let down = [node_condition(ConditionKind::NodeDown, "b", "is down")];
        let cut_off = [cluster_condition(ConditionKind::MajorityLost, "the majority is lost")];
        assert_eq!(state(&[], Some(&[])), HealthState::Healthy);
        assert_eq!(state(&[], None), HealthState::Unknown);
        assert_eq!(state(&down, None), HealthState::Degraded);
        assert_eq!(state(&cut_off, None), HealthState::Down);
    }
}
