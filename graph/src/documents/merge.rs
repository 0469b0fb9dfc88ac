//! Merges one graph's documents into its status.

use std::collections::{BTreeMap, BTreeSet};

use super::deployment::Deployment;
use super::lease::Lease;
use super::report::{CopyReport, Flow, Report, Role, Work};
use super::spec::{Phase, Spec};
use super::status::{
    AgentStatus, ConfigurationStatus, CopyStatus, EdgeStatus, GraphState, GraphStatus,
    OperatorStatus, SinkStatus, SourceStatus,
};
use crate::model::{Operator, Sink, Source};

/// A copy whose inputs have waited this long with no worker has a program that keeps failing.
const PROGRAM_PATIENCE_SECONDS: f64 = 1.0;

/// The documents of one graph.
pub struct Merge<'a> {
    pub spec: &'a Spec,
    /// The revision of the spec.
    pub revision: String,
    pub deployment: Option<&'a Deployment>,
    pub leases: &'a BTreeMap<String, Lease>,
    /// The reports of the live agents, by agent.
    pub reports: BTreeMap<&'a str, &'a Report>,
}

impl Merge<'_> {
    /// The status, whose problems begin with those given.
    pub fn status(&self, mut problems: Vec<String>) -> GraphStatus {
        let graph = &self.spec.graph;
        let operators = Vec::from_iter(graph.operators.iter().map(|it| self.operator(it)));
        let edges = self.edges(&operators);
        problems.extend(self.problems());
        let is_running = matches!(self.spec.phase, Phase::Running | Phase::Draining { .. })
            && operators.iter().all(|it| it.is_running && self.have_replicas_joined(it));
        let state = match self.spec.phase {
            Phase::Deleting => GraphState::Deleting,
            _ if self.spec.is_changing() => GraphState::Changing,
            _ if !problems.is_empty() => GraphState::Degraded,
            _ if is_running => GraphState::Running,
            _ => GraphState::Starting,
        };
        // Dead letters need a look, but the graph runs as it should.
        for operator in operators.iter().filter(|operator| operator.totals.dead_letters > 0) {
            let OperatorStatus { name, stage, totals, .. } = operator;
            let count = totals.dead_letters;
            problems.push(format!("{name:?} has made dead letters on $dead/{stage}: {count}"));
        }
        GraphStatus {
            name: graph.name.clone(),
            state,
            is_running,
            applied: self.spec.applied.to_string(),
            promised_completeness: graph.completeness,
            completeness: self.deployment.map(|it| it.replicas.completeness),
            planned_cores: self.deployment.map(|it| it.replicas.cost),
            configuration: self.deployment.and_then(configuration),
            sources: graph.sources.iter().map(|source| self.source(source, &edges)).collect(),
            sinks: graph.sinks.iter().map(|it| sink(it, &edges)).collect(),
            operators,
            edges,
            retiring: self.spec.removed_operators().map(|it| it.name.clone()).collect(),
            agents: self.leases.iter().map(|(name, lease)| self.agent(name, lease)).collect(),
            problems,
        }
    }

    /// Each agent's report on an operator, even if it no longer runs it.
    fn copies<'b>(&'b self, operator: &'b str) -> impl Iterator<Item = (&'b str, &'b CopyReport)> {
        let all = self.reports.iter();
        all.filter_map(move |(agent, report)| Some((*agent, report.operators.get(operator)?)))
    }

    /// The agent's copy, if it runs the operator as the spec now has it.
    fn current_copy(&self, operator: &str, agent: &str) -> Option<&CopyReport> {
        let report = self.reports.get(agent).filter(|it| it.spec_revision == self.revision)?;
        report.operators.get(operator).filter(|copy| copy.is_current)
    }

    fn have_replicas_joined(&self, operator: &OperatorStatus) -> bool {
        operator.copies.iter().filter(|copy| copy.replica.is_some()).all(|copy| {
            self.current_copy(&operator.name, &copy.agent).is_some()
                && copy.partitions.values().all(|role| *role > Role::Loading)
        })
    }

    fn operator(&self, operator: &Operator) -> OperatorStatus {
        let name = &operator.name;
        let mut status = OperatorStatus {
            name: name.clone(),
            uses: operator.uses.clone(),
            stage: self.spec.graph.stage_name(name),
            priority: operator.priority.level(),
            replicas: operator.replicas,
            partitions: operator.options.partitions,
            declared_cost: operator.cost.map(|cost| cost.as_secs_f64()),
            declared_selectivity: operator.selectivity,
            ..OperatorStatus::default()
        };
        let mut agents = self.deployment.map(|it| it.agents_of(name)).unwrap_or_default();
        let (mut work, mut held) = (Work::default(), BTreeSet::new());
        for (agent, copy) in self.copies(name) {
            status.totals.add(&copy.totals);
            status.input_rate += copy.inputs.values().map(|flow| flow.rate).sum::<f64>();
            status.output_rate += copy.output_rate;
            status.cores += copy.cores;
            work.add(&copy.work);
            if copy.is_present {
                agents.insert(agent);
            }
            for (partition, _) in copy.roles.iter().filter(|(_, role)| **role == Role::Active) {
                status.lag_seconds = Some(copy.lag_seconds.max(status.lag_seconds.unwrap_or(0.0)));
                if self.current_copy(name, agent).is_some() {
                    held.insert(*partition);
                }
            }
            if copy.roles.values().any(|role| *role == Role::Active) {
                status.queued = status.queued.saturating_add(copy.queued);
            }
        }
        let planned_with = || self.deployment?.estimates.get(name).copied();
        let estimate = work.estimate().or_else(planned_with);
        status.measured_cost = estimate.map(|it| it.cost);
        status.measured_selectivity = estimate.map(|it| it.selectivity);
        status.is_running = (0..status.partitions).all(|partition| held.contains(&partition));
        status.copies = agents.into_iter().map(|agent| self.copy(operator, agent)).collect();
        status.copies.sort_by_key(|copy| copy.replica.unwrap_or(usize::MAX));
        status
    }

    fn copy(&self, operator: &Operator, agent: &str) -> CopyStatus {
        let name = &operator.name;
        let mut status = CopyStatus { agent: agent.to_owned(), ..CopyStatus::default() };
        if let Some(deployment) = self.deployment {
            status.replica = deployment.replicas.replica_on(name, agent);
            status.is_on = deployment.is_on(name, agent);
            let placed = deployment.partitions_on(name, operator.options.partitions, agent);
            status.partitions.extend(placed.into_iter().map(|it| (it, Role::Absent)));
        }
        if let Some(copy) = self.reports.get(agent).and_then(|report| report.operators.get(name)) {
            status.partitions.extend(&copy.roles);
            status.role = copy.roles.values().copied().max().unwrap_or_default();
            (status.workers, status.cores) = (copy.workers, copy.cores);
            status.error = self.current_copy(name, agent).and_then(|copy| copy.error.clone());
            status.last_message = copy.last_message.clone();
        }
        status
    }

    fn edges(&self, operators: &[OperatorStatus]) -> Vec<EdgeStatus> {
        let edge = |from: &str, to: &str, flows: Vec<&Flow>| {
            let mut sum = Flow::default();
            for flow in flows {
                sum.add(flow);
            }
            let (from, to, Flow { count, rate, expired }) = (from.to_owned(), to.to_owned(), sum);
            EdgeStatus { from, to, count, rate, expired, ..EdgeStatus::default() }
        };
        let mut edges = Vec::new();
        for (operator, status) in self.spec.graph.operators.iter().zip(operators) {
            for from in operator.inputs.iter().map(|input| &input.from) {
                let flows = self.copies(&operator.name).filter_map(|(_, it)| it.inputs.get(from));
                edges.push(EdgeStatus {
                    lag_seconds: status.lag_seconds,
                    shed: status.totals.shed,
                    late: status.totals.late,
                    ..edge(from, &operator.name, flows.collect())
                });
            }
        }
        for sink in &self.spec.graph.sinks {
            for from in sink.inputs.iter().map(|input| &input.from) {
                let flows = self.copies(from).filter_map(|(_, copy)| copy.sinks.get(&sink.name));
                edges.push(EdgeStatus {
                    is_to_sink: true,
                    ..edge(from, &sink.name, flows.collect())
                });
            }
        }
        edges
    }

    fn source(&self, source: &Source, edges: &[EdgeStatus]) -> SourceStatus {
        let monitored = self.reports.values().find_map(|it| it.source_rates.get(&source.name));
        let own_edges = edges.iter().filter(|edge| edge.from == source.name);
        let busiest = own_edges.map(|edge| edge.rate).fold(0.0, f64::max);
        let rate = monitored.copied().unwrap_or(busiest);
        SourceStatus { name: source.name.clone(), topics: source.topics.clone(), rate }
    }

    fn agent(&self, name: &str, lease: &Lease) -> AgentStatus {
        let copies = self.reports.get(name).into_iter().flat_map(|it| it.operators.values());
        AgentStatus {
            name: name.to_owned(),
            host: lease.host.clone(),
            cpus: lease.cpus,
            cores: copies.fold(0.0, |sum, copy| sum + copy.cores),
            zone: lease.zone.clone(),
            labels: lease.labels.clone(),
            is_controller: lease.is_controller,
            is_leaving: lease.is_leaving,
        }
    }

    fn problems(&self) -> Vec<String> {
        if self.leases.is_empty() {
            return vec!["no agent is running; start one with `tidings agent`".into()];
        }
        let mut problems = Vec::from_iter(self.reports.values().flat_map(|it| it.problem.clone()));
        if self.spec.phase == Phase::Deleting {
            return problems;
        }
        problems.extend(self.deployment.into_iter().flat_map(|it| it.shortages.clone()));
        let mut gone = BTreeSet::new();
        for operator in self.spec.graph.operators.iter().chain(self.spec.removed_operators()) {
            let name = &operator.name;
            let agents = self.deployment.into_iter().flat_map(|it| it.agents_of(name));
            gone.extend(agents.filter(|agent| !self.leases.contains_key(*agent)));
            for agent in self.reports.keys() {
                let Some(copy) = self.current_copy(name, agent) else { continue };
                let has_no_program = operator.uses.is_some()
                    && copy.workers == 0
                    && copy.lag_seconds > PROGRAM_PATIENCE_SECONDS;
                let failure = copy.last_message.as_ref().filter(|_| has_no_program);
                if let Some(error) = copy.error.as_ref().or(failure) {
                    problems.push(format!("{name:?} has failed on the agent {agent:?}: {error}"));
                }
            }
        }
        problems.extend(gone.into_iter().map(|agent| format!("the agent {agent:?} is gone")));
        problems
    }
}

fn configuration(deployment: &Deployment) -> Option<ConfigurationStatus> {
    let (index, all) = (deployment.configuration, &deployment.replicas.configurations);
    Some(ConfigurationStatus { index, count: all.len(), rates: all.get(index)?.rates.clone() })
}

fn sink(sink: &Sink, edges: &[EdgeStatus]) -> SinkStatus {
    let own_edges = || edges.iter().filter(|edge| edge.is_to_sink && edge.to == sink.name);
    SinkStatus {
        name: sink.name.clone(),
        topic: sink.topic.clone(),
        priority: sink.priority.level(),
        rate: own_edges().fold(0.0, |sum, edge| sum + edge.rate),
        count: own_edges().fold(0, |sum, edge| edge.count.saturating_add(sum)),
    }
}
