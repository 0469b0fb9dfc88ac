//! The copies that one agent runs, which it keeps in line with the specs and the plans.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tidings_client::{Stamp, Timestamp};
use tidings_graph::Operator;
use tidings_graph::documents::{Deployment, Documents, Report, Spec, plan_key, spec_key};

use super::copy::{AgentContext, OperatorCopy};
use super::meter::Meter;
use super::placement::is_scalable;
use super::reports::{Note, Reports};
use crate::live::Assignment;

/// Preferences in a partition's standby group. Replicas that are on are equal, so the active one stays
/// active. An operator that spreads prefers its first replica, whose partitions the scaler moves.
const FIRST_ON: u8 = 3;
const ON: u8 = 2;
const OFF: u8 = 1;

pub struct Workload {
    context: Arc<AgentContext>,
    instance: String,
    graphs: BTreeMap<String, GraphCopies>,
}

/// The agent's part of one graph.
#[derive(Default)]
struct GraphCopies {
    /// The revisions of the spec and the plan that the copies are in line with. `None` if they may not be.
    seen: Option<(Option<Stamp>, Option<Stamp>)>,
    spec_revision: String,
    /// The epoch to which the meters' counts belong.
    epoch: Timestamp,
    copies: BTreeMap<String, OperatorCopy>,
    meters: BTreeMap<String, Meter>,
}

impl Workload {
    pub fn new(context: AgentContext, instance: String) -> Self {
        Self { context: Arc::new(context), instance, graphs: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.graphs.values().all(|graph| graph.copies.is_empty())
    }

    /// Starts, steers and stops copies as the documents say. A graph whose spec is bad, or whose plan is
    /// missing, goes on as it is.
    pub fn reconcile(&mut self, documents: &Documents) {
        for name in documents.specs().keys() {
            if !self.graphs.contains_key(name) {
                self.graphs.insert(name.clone(), GraphCopies::default());
            }
        }
        self.graphs.retain(|name, graph| {
            let seen = (documents.revision(&spec_key(name)), documents.revision(&plan_key(name)));
            if graph.seen.replace(seen) != Some(seen) {
                match (documents.specs().get(name), seen.0) {
                    (Some(spec), Some(revision)) => {
                        graph.spec_revision = revision.to_string();
                        graph.follow(&self.context, spec, documents.deployment(name));
                    }
                    (_, Some(_)) => {}
                    (_, None) => {
                        for copy in graph.copies.values_mut() {
                            copy.stop_unless(None);
                        }
                    }
                }
            }
            seen.0.is_some() || !graph.copies.is_empty()
        });
    }

    /// Stops the copies that have nobody to hand over to, or with `None` all copies.
    pub fn stop_without_successor(&mut self, documents: Option<&Documents>) {
        for (name, graph) in &self.graphs {
            let deployment = documents.and_then(|documents| documents.deployment(name));
            for (operator, copy) in &graph.copies {
                if deployment.is_none_or(|it| it.agents_of(operator).is_empty()) {
                    copy.stop();
                }
            }
        }
    }

    /// Takes the copies' measurements, and forgets the copies that have ended.
    pub fn measure(&mut self) {
        for graph in self.graphs.values_mut() {
            graph.copies.retain(|operator, copy| {
                let has_ended = copy.poll_end();
                let meter = graph.meters.entry(operator.clone()).or_default();
                let (measurements, wiring) = copy.measurements();
                meter.add(&measurements, wiring);
                if has_ended {
                    meter.end();
                    graph.seen = None;
                }
                !has_ended
            });
        }
    }

    /// A report on each graph that the agent has something to say of. While a graph changes, the
    /// controller waits to hear from every agent.
    pub fn reports(
        &mut self,
        documents: &Documents,
        notes: &BTreeMap<String, Note>,
        now: Instant,
    ) -> Reports {
        let mut reports = Reports::new();
        for (name, graph) in &mut self.graphs {
            let Note { source_rates, placement_problem, change_problem, monitor_problem } =
                notes.get(name).cloned().unwrap_or_default();
            let mut report = Report {
                instance: self.instance.clone(),
                spec_revision: graph.spec_revision.clone(),
                operators: BTreeMap::new(),
                source_rates,
                problem: placement_problem.or(change_problem).or(monitor_problem),
            };
            for (operator, meter) in &mut graph.meters {
                let mut measured = meter.read(now);
                if let Some(copy) = graph.copies.get(operator) {
                    copy.describe(&mut measured, now);
                }
                report.operators.insert(operator.clone(), measured);
            }
            if documents.specs().get(name).is_some_and(Spec::is_changing)
                || !report.operators.is_empty()
                || !report.source_rates.is_empty()
                || report.problem.is_some()
            {
                reports.insert(name.clone(), report);
            }
        }
        reports
    }
}

impl GraphCopies {
    /// A copy that must restart is only stopped here. Its successor starts once it has ended.
    fn follow(
        &mut self,
        context: &Arc<AgentContext>,
        spec: &Spec,
        deployment: Option<&Deployment>,
    ) {
        for (name, copy) in &mut self.copies {
            copy.stop_unless(spec.task(name).as_ref());
        }
        if self.epoch != spec.epoch {
            if !self.copies.is_empty() {
                return;
            }
            self.epoch = spec.epoch;
            self.meters.clear();
        }
        let operators = Vec::from_iter(spec.graph.operators.iter().chain(spec.removed_operators()));
        self.meters.retain(|name, _| {
            self.copies.contains_key(name) || operators.iter().any(|it| it.name == *name)
        });
        let Some(deployment) = deployment else { return };
        for operator in operators {
            let (name, assignments) =
                (&operator.name, assignments(deployment, operator, &context.name));
            if let Some(copy) = self.copies.get_mut(name) {
                copy.assign(assignments);
            } else if !assignments.is_empty()
                && let Some(task) = spec.task(name)
            {
                self.meters.entry(name.clone()).or_default().begin();
                self.copies
                    .insert(name.clone(), OperatorCopy::start(context, spec, &task, assignments));
            }
        }
    }
}

/// What the plan has an agent do for each partition of an operator.
fn assignments(
    deployment: &Deployment,
    operator: &Operator,
    agent: &str,
) -> BTreeMap<u32, Assignment> {
    let (name, plan) = (&operator.name, &deployment.replicas);
    let is_on = deployment.is_on(name, agent);
    let in_force = plan.configurations.get(deployment.configuration);
    let first_on = in_force.and_then(|it| it.active.get(name)?.first().copied());
    let preference = match is_on {
        true if is_scalable(operator) && plan.replica_on(name, agent) == first_on => FIRST_ON,
        true => ON,
        false => OFF,
    };
    let assignment = Assignment { preference, is_hot: is_on && operator.replicas > 1 };
    let partitions = deployment.partitions_on(name, operator.options.partitions, agent);
    partitions.into_iter().map(|partition| (partition, assignment)).collect()
}

#[cfg(test)]
mod tests {
    use tidings_graph::Configuration;

    use super::*;
    use crate::agent::examples::graph;

    #[test]
    fn a_replica_that_is_switched_off_is_cold_and_yields_to_the_one_that_is_on() {
        let operator = Operator { replicas: 2, ..graph("g", &["a"]).operators.remove(0) };
        let mut deployment = Deployment::default();
        deployment.replicas.placement.insert("a".into(), vec![vec!["x".into()], vec!["y".into()]]);
        for active in [vec![0, 1], vec![1]] {
            let active = [("a".into(), active)].into();
            deployment.replicas.configurations.push(Configuration { active, ..Default::default() });
        }
        let of_agents = |deployment: &Deployment| {
            ["x", "y", "z"].map(|agent| assignments(deployment, &operator, agent).remove(&0))
        };
        let on = Some(Assignment { preference: ON, is_hot: true });
        assert_eq!(of_agents(&deployment), [on, on, None]);
        deployment.configuration = 1;
        let off = Some(Assignment { preference: OFF, is_hot: false });
        assert_eq!(of_agents(&deployment), [off, on, None]);
    }
}
