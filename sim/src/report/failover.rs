//! Measures how long each outage of a node held up each subscriber, and where the time went.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Run;
use crate::history::{Purpose, RunRecord, SubscriptionLog};
use crate::scenario::{FaultKind, Scenario};
use crate::timeline::{ClusterEvent, Leadership};

/// The lengths of failovers, with one entry for each outage and subscriber. Detection, election and resume
/// add up to the failover, and are known only if a survivor suspected the node before delivery resumed.
#[derive(Debug, Default)]
pub struct FailoverTimes {
    /// From the outage until the subscriber had samples that were published after it began.
    pub failover: Vec<Duration>,
    /// From the outage until a surviving node suspected a failed node.
    pub detection: Vec<Duration>,
    /// From detection until the failed nodes' lanes all had new leaders.
    pub election: Vec<Duration>,
    /// From the election until the samples arrived.
    pub resume: Vec<Duration>,
    /// The time until a subscriber had a new broker, for those subscribers that moved.
    pub reconnect: Vec<Duration>,
    /// How often delivery never resumed, or a client's own fault would have been taken for the
    /// failover.
    pub unmeasured: u64,
}

/// A fault that took nodes away from the rest of the cluster.
struct Outage {
    began_at: Duration,
    ended_at: Duration,
    nodes: Vec<usize>,
}

impl FailoverTimes {
    /// Measures each of the run's outages, for each subscriber that was confirmed before it began.
    pub fn add(&mut self, run: &Run, scenario: &Scenario) {
        let outages = outages(run, scenario);
        for outage in &outages {
            let began_at = outage.began_at;
            let mut starts = outages.iter().map(|other| other.began_at);
            let next_outage_at = starts.find(|&at| at > began_at).unwrap_or(Duration::MAX);
            // A run on real processes does not see inside the cluster.
            let is_simulated = run.trace_hash.is_some();
            let milestones = is_simulated.then(|| milestones(run, began_at, &outage.nodes));
            let is_listening = |subscription: &&SubscriptionLog| {
                matches!(subscription.purpose, Purpose::Subscriber)
                    && subscription.confirmed_at.is_some_and(|at| at < began_at)
            };
            for subscription in run.history.subscriptions.iter().filter(is_listening) {
                if let Some(&moved_at) = subscription
                    .failovers
                    .iter()
                    .find(|&at| (began_at..next_outage_at).contains(at))
                {
                    self.reconnect.push(moved_at - began_at);
                }
                match resumed_at(&run.history, subscription, began_at) {
                    Some(resumed)
                        if !stops_a_client(scenario, began_at, resumed.max(outage.ended_at)) =>
                    {
                        self.add_failover(began_at, milestones, resumed);
                    }
                    _ => self.unmeasured += 1,
                }
            }
        }
    }

    /// Records one failover, and its phases if the outage was detected before delivery resumed.
    /// `milestones` has the times of detection and of the last election, if the run was simulated.
    fn add_failover(
        &mut self,
        began_at: Duration,
        milestones: Option<(Duration, Duration)>,
        resumed: Duration,
    ) {
        self.failover.push(resumed - began_at);
        if let Some((detected, elected)) = milestones
            && detected <= resumed
        {
            let elected = elected.clamp(detected, resumed);
            self.detection.push(detected - began_at);
            self.election.push(elected - detected);
            self.resume.push(resumed - elected);
        }
    }
}

/// The run's outages of nodes, in the order in which they began.
fn outages(run: &Run, scenario: &Scenario) -> Vec<Outage> {
    let mut outages = Vec::new();
    for &(began_at, event) in &run.timeline.events {
        let ClusterEvent::FaultBegan { fault } = event else { continue };
        let fault = &scenario.faults[fault];
        let nodes = scenario.nodes_named(&fault.targets);
        if fault.kind.is_outage() && !nodes.is_empty() {
            outages.push(Outage { began_at, ended_at: fault.ends(scenario), nodes });
        }
    }
    outages
}

/// Whether a fault may have crashed or frozen a client at some time from `from` to `to`.
fn stops_a_client(scenario: &Scenario, from: Duration, to: Duration) -> bool {
    scenario.faults.iter().any(|fault| {
        matches!(fault.kind, FaultKind::Crash | FaultKind::Freeze)
            && !fault.targets.iter().all(|name| scenario.is_node_name(name))
            && fault.at.0 <= to
            && fault.ends(scenario) >= from
    })
}

/// When the subscriber had a new sample from every publisher that it ever hears from again. A sample is new
/// if it was published after the outage began, and so cannot have been on its way already. `None` if no new
/// sample ever came.
fn resumed_at(
    history: &RunRecord,
    subscription: &SubscriptionLog,
    began_at: Duration,
) -> Option<Duration> {
    let mut firsts = BTreeMap::new();
    for (delivery, id) in subscription.samples() {
        let sample = &history.published[id];
        if sample.at >= began_at {
            firsts.entry(sample.publisher).or_insert(delivery.at);
        }
    }
    firsts.into_values().max()
}

/// When a survivor first suspected a failed node, and when the failed nodes' lanes all had new
/// leaders. Either is `Duration::MAX` if it never happened.
fn milestones(run: &Run, began_at: Duration, failed_nodes: &[usize]) -> (Duration, Duration) {
    let detected = run.timeline.events.iter().find_map(|&(at, what)| match what {
        ClusterEvent::Suspected { node, by, .. }
            if failed_nodes.contains(&node) && !failed_nodes.contains(&by) =>
        {
            Some(at).filter(|&at| at >= began_at)
        }
        _ => None,
    });
    let leaderships = run.timeline.leaderships(Duration::MAX);
    let orphaned = leaderships
        .iter()
        .filter(|old| failed_nodes.contains(&old.node) && (old.from..=old.to).contains(&began_at));
    let succession = |old: &Leadership| {
        let next = leaderships.iter().find(|new| new.lane == old.lane && new.from > began_at);
        next.map_or(Duration::MAX, |new| new.from)
    };
    (detected.unwrap_or(Duration::MAX), orphaned.map(succession).max().unwrap_or(began_at))
}
