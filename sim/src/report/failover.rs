//! How long each outage of a node held up each subscriber, and where the time went.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Run;
use crate::history::{History, Purpose, Reading};
use crate::scenario::{Fault, Kind, Scenario};
use crate::timeline::Happening;

/// One entry for each outage and subscriber. The three parts add up to the failover, and are
/// known only where a survivor suspected the node before delivery resumed.
#[derive(Debug, Default)]
pub struct Spans {
    pub failover: Vec<Duration>,
    pub detection: Vec<Duration>,
    pub election: Vec<Duration>,
    pub resume: Vec<Duration>,
    /// Only for the subscribers that moved.
    pub reconnect: Vec<Duration>,
    /// Where delivery never resumed, or a client's own fault would be taken for the failover.
    pub unmeasured: u64,
}

impl Spans {
    pub fn add(&mut self, run: &Run, scenario: &Scenario) {
        let outage = |&(at, what): &(Duration, Happening)| {
            let Happening::Struck { fault } = what else { return None };
            let fault = &scenario.faults[fault];
            Some((at, fault.ends(scenario), scenario.nodes_named(&fault.targets)))
                .filter(|(.., nodes)| fault.kind.is_outage() && !nodes.is_empty())
        };
        let outages: Vec<_> = run.timeline.happenings.iter().filter_map(outage).collect();
        let stops_clients = |fault: &&Fault| {
            let is_node = |name: &String| scenario.node_names().any(|node| node == *name);
            matches!(fault.kind, Kind::Crash | Kind::Freeze) && !fault.targets.iter().all(is_node)
        };
        for (struck, healed, victims) in &outages {
            let next =
                outages.iter().map(|&(at, ..)| at).find(|at| at > struck).unwrap_or(Duration::MAX);
            let milestones = run.trace_hash.map(|_| milestones(run, *struck, victims));
            let is_listening = |reading: &&Reading| {
                matches!(reading.purpose, Purpose::Subscriber)
                    && reading.confirmed_at.is_some_and(|at| at < *struck)
            };
            for reading in run.history.readings.iter().filter(is_listening) {
                let moved = reading.moves.iter().find(|&at| (*struck..next).contains(at));
                self.reconnect.extend(moved.map(|&at| at - *struck));
                let is_clean = |resumed: &Duration| {
                    let overlaps = |fault: &Fault| {
                        fault.at.0 <= *resumed.max(healed) && fault.ends(scenario) >= *struck
                    };
                    !scenario.faults.iter().filter(stops_clients).any(overlaps)
                };
                let Some(resumed) = resumed_at(&run.history, reading, *struck).filter(is_clean)
                else {
                    self.unmeasured += 1;
                    continue;
                };
                self.failover.push(resumed - *struck);
                if let Some((detected, elected)) = milestones.filter(|&(at, _)| at <= resumed) {
                    let elected = elected.clamp(detected, resumed);
                    self.detection.push(detected - *struck);
                    self.election.push(elected - detected);
                    self.resume.push(resumed - elected);
                }
            }
        }
    }
}

/// When the subscriber had heard again from every publisher that it ever hears again: a sample
/// published after the fault, which cannot have been on its way already.
fn resumed_at(history: &History, reading: &Reading, struck: Duration) -> Option<Duration> {
    let mut firsts = BTreeMap::new();
    for delivery in &reading.deliveries {
        if let Some(sample) =
            delivery.id.map(|id| &history.published[id]).filter(|sample| sample.at >= struck)
        {
            firsts.entry(sample.publisher).or_insert(delivery.at);
        }
    }
    firsts.into_values().max()
}

/// When a survivor first suspected a victim, and when the victims' lanes all had leaders again.
fn milestones(run: &Run, struck: Duration, victims: &[usize]) -> (Duration, Duration) {
    let detected = run.timeline.happenings.iter().find_map(|&(at, what)| match what {
        Happening::Suspected { node, by, .. }
            if victims.contains(&node) && !victims.contains(&by) =>
        {
            Some(at).filter(|&at| at >= struck)
        }
        _ => None,
    });
    let reigns = run.timeline.reigns(Duration::MAX);
    let orphaned = reigns
        .iter()
        .filter(|(_, node, from, to)| victims.contains(node) && (from..=to).contains(&&struck));
    let succession = |&(lane, ..): &(usize, usize, Duration, Duration)| {
        reigns
            .iter()
            .find(|reign| reign.0 == lane && reign.2 > struck)
            .map_or(Duration::MAX, |reign| reign.2)
    };
    (detected.unwrap_or(Duration::MAX), orphaned.map(succession).max().unwrap_or(struck))
}
