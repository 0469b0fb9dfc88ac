//! `cluster status` and `cluster health`: one node asks all the others, and each shows by a barrier
//! in every group that it holds what was committed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_broker::Outlet;
use tidings_coordinator::Coordinator;
use tidings_protocol::status::{ClusterStatus, GroupStatus, NodeStatus};
use tidings_protocol::wire::{Answer, LinkId, QuestionId, Refusal, Stream};
use tidings_protocol::{Founding, Moment, NodeId};

use crate::groups::{Barriers, Groups};
use crate::message::PeerMessage;
use crate::outside::Outside;
use crate::upkeep::Upkeep;
use crate::{Group, NodeConfig};

/// Further surveys are refused while this many are open on a node.
const MOST_SURVEYS: usize = 64;

/// One node's account of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    clients: u32,
    subscriptions: u64,
    stored_bytes: u64,
    suspects: Vec<NodeId>,
    /// For each group, the leader that it follows and whether it has caught up.
    groups: Vec<(Option<NodeId>, bool)>,
    /// Each follows the node's name in a sentence.
    problems: Vec<String>,
    warnings: Vec<String>,
}

/// A report that waits for its barriers.
#[derive(Debug)]
struct Examination {
    asker: NodeId,
    id: u64,
    rounds: Barriers,
    /// The chore that looks for fresh damage.
    chore: u64,
    until: Moment,
}

/// A client's question that waits for reports.
#[derive(Debug)]
struct Survey {
    asker: (LinkId, QuestionId),
    awaited: BTreeSet<NodeId>,
    reports: BTreeMap<NodeId, Report>,
    until: Moment,
}

/// The parts of a node that a survey looks at.
pub struct Examined<'a> {
    pub groups: &'a mut Groups,
    pub upkeep: &'a mut Upkeep,
    pub clients: u32,
}

#[derive(Debug)]
pub struct Surveys {
    me: NodeId,
    founding: Founding,
    patience: Duration,
    last_id: u64,
    surveys: BTreeMap<u64, Survey>,
    /// Bounded by the surveys that each node may have open.
    examinations: Vec<Examination>,
}

impl Surveys {
    pub fn new(config: &NodeConfig) -> Self {
        Self {
            me: config.me,
            founding: config.founding.clone(),
            patience: config.timing.election_timeout() / 2,
            last_id: config.boot >> 1,
            surveys: BTreeMap::new(),
            examinations: Vec::new(),
        }
    }

    pub fn begin(
        &mut self,
        asker: (LinkId, QuestionId),
        node: Examined<'_>,
        out: &mut Outside,
    ) -> Result<(), Refusal> {
        if self.surveys.len() >= MOST_SURVEYS {
            return Err(Refusal::Refused(format!("{MOST_SURVEYS} surveys are in progress")));
        }
        self.last_id += 1;
        let mut awaited: BTreeSet<_> = out.peers.trusted().collect();
        for &peer in &awaited {
            out.send(peer, Stream::Control, PeerMessage::Survey { id: self.last_id });
        }
        awaited.insert(self.me);
        let (reports, until) = (BTreeMap::new(), out.now() + 2 * self.patience);
        self.surveys.insert(self.last_id, Survey { asker, awaited, reports, until });
        self.examine(self.me, self.last_id, node, out.now());
        Ok(())
    }

    pub fn examine(&mut self, asker: NodeId, id: u64, node: Examined<'_>, now: Moment) {
        let (rounds, chore) = (node.groups.barriers(|_| true), node.upkeep.want_scrub());
        self.examinations.push(Examination {
            asker,
            id,
            rounds,
            chore,
            until: now + self.patience,
        });
    }

    pub fn handle_report(&mut self, from: NodeId, id: u64, report: Report) {
        if let Some(survey) = self.surveys.get_mut(&id) {
            survey.awaited.remove(&from);
            survey.reports.insert(from, report);
        }
    }

    pub fn deadline(&self) -> Moment {
        let examinations = self.examinations.iter().map(|examination| examination.until);
        examinations.chain(self.surveys.values().map(|s| s.until)).fold(Moment::NEVER, Moment::min)
    }

    pub fn advance(&mut self, mut node: Examined<'_>, out: &mut Outside) {
        for examination in std::mem::take(&mut self.examinations) {
            let Examination { asker, id, until, .. } = examination;
            if out.now() < until
                && !(node.groups.has_reached(&examination.rounds)
                    && node.upkeep.finished >= examination.chore)
            {
                self.examinations.push(examination);
                continue;
            }
            let report = node.report(&examination.rounds, out);
            if asker == self.me {
                self.handle_report(asker, id, report);
            } else {
                out.send(asker, Stream::Control, PeerMessage::Report { id, report });
            }
        }
        for (id, survey) in std::mem::take(&mut self.surveys) {
            if survey.awaited.is_empty() || out.now() >= survey.until {
                let status = self.summarize(&survey.reports, &node.groups.coordinator);
                out.answer(survey.asker, Ok(Answer::Status(status)));
            } else {
                self.surveys.insert(id, survey);
            }
        }
    }

    fn summarize(
        &self,
        reports: &BTreeMap<NodeId, Report>,
        coordinator: &Coordinator,
    ) -> ClusterStatus {
        let founding = &self.founding;
        let mut status = ClusterStatus::new(founding.cluster.to_string(), founding.name(self.me));
        for member in &founding.members {
            let (mut node, name) =
                (NodeStatus::down(member.name.clone(), member.address), &member.name);
            let registered = coordinator.broker(member.id);
            if let Some(broker) = registered {
                (node.zone, node.release) = (broker.zone.clone(), Some(broker.release.clone()));
            }
            if let Some(report) = reports.get(&member.id) {
                (node.up, node.clients) = (true, report.clients);
                (node.subscriptions, node.stored_bytes) =
                    (report.subscriptions, report.stored_bytes);
                for &other in report.suspects.iter().filter(|other| reports.contains_key(other)) {
                    status.problems.push(format!("{name} does not hear {}", founding.name(other)));
                }
                status
                    .problems
                    .extend(report.problems.iter().map(|problem| format!("{name} {problem}")));
                status
                    .warnings
                    .extend(report.warnings.iter().map(|warning| format!("{name} {warning}")));
                if registered.is_none() {
                    status.problems.push(format!("{name} has not registered with the coordinator"));
                }
            } else {
                status.problems.push(format!("{name} is down or out of reach"));
            }
            status.nodes.push(node);
        }
        let groups = Group::all(founding.lanes);
        status.lanes =
            groups.map(|group| self.judge(group, reports, &mut status.problems)).collect();
        let fewest = status.lanes.iter().map(|group| group.caught_up.len()).min().unwrap_or(0);
        status.failures_tolerated = fewest.saturating_sub(founding.members.len() / 2 + 1) as u32;
        status.coordinator = status.lanes.remove(0);
        status
    }

    fn judge(
        &self,
        group: Group,
        reports: &BTreeMap<NodeId, Report>,
        problems: &mut Vec<String>,
    ) -> GroupStatus {
        let title = group.title();
        let (mut status, mut lagging) = (GroupStatus::default(), Vec::new());
        for (&id, report) in reports {
            match report.groups.get(group.index()) {
                Some(&(Some(leader), true)) => {
                    status.leader = Some(self.founding.name(leader));
                    status.caught_up.push(self.founding.name(id));
                }
                _ => lagging.push(self.founding.name(id)),
            }
        }
        if status.leader.is_none() {
            problems.push(format!("{title} has no leader"));
        } else if !lagging.is_empty() {
            problems.push(format!("{title} has not caught up on {}", lagging.join(", ")));
        }
        status
    }
}

impl Examined<'_> {
    fn report(&mut self, wanted: &Barriers, out: &Outside) -> Report {
        let caught_up: Vec<_> = self.groups.reached(wanted).collect();
        let (problems, warnings) = self.upkeep.news(self.groups, out.time());
        Report {
            clients: self.clients,
            subscriptions: self.groups.broker.subscriptions() as u64,
            stored_bytes: self.groups.replicas().map(|replica| replica.stored_bytes()).sum(),
            suspects: out.peers.suspects().collect(),
            groups: self.groups.replicas().map(|replica| replica.leader()).zip(caught_up).collect(),
            problems,
            warnings,
        }
    }
}
