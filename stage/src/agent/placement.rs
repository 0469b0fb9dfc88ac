//! Gathers the planner's inputs from the documents, and turns its result into a deployment. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_graph::documents::{Deployment, Documents, Estimate, Phase, Spec, Work, spec_key};
use tidings_graph::{
    Graph, Host, Operator, Placement, PlanRequest, SWITCHING_SHARE, WorkLimit, plan_replicas,
};

/// A measured cost and selectivity are used after `ENOUGH_INPUTS` inputs, or after `FEW_INPUTS` that took
/// `ENOUGH_SECONDS` in all.
const ENOUGH_INPUTS: f64 = 20.0;
const FEW_INPUTS: f64 = 3.0;
const ENOUGH_SECONDS: f64 = 2.0;
/// A figure is replaced only once it is off by this share, and a cost by this many seconds too.
const DRIFT: f64 = 0.25;
const COST_NOISE: f64 = 20e-6;

/// Whether the controller spreads the operator's partitions to keep its SLA.
pub fn is_scalable(operator: &Operator) -> bool {
    let options = &operator.options;
    options.sla.is_some() && options.partitions > 1 && !options.is_stateful()
}

/// All that a graph's deployment follows from.
#[derive(Clone, Debug)]
pub struct PlanInputs {
    /// The graph, with the estimates in place of the figures that it lacks.
    graph: Graph,
    hosts: Vec<Host>,
    estimates: BTreeMap<String, Estimate>,
    /// The agent of each removed operator, if any can run it.
    retiring: BTreeMap<String, Option<String>>,
    /// Why an agent cannot run an operator, for those operators that no agent can.
    causes: Vec<String>,
    before: Option<Deployment>,
}

impl PlanInputs {
    /// `spec` need not be the one among the documents yet.
    pub fn new(documents: &Documents, spec: &Spec) -> Self {
        let before = documents.deployment(&spec.graph.name);
        let estimates = estimates(documents, &spec.graph);
        let mut graph = spec.graph.clone();
        for operator in &mut graph.operators {
            if let Some(Estimate { cost, selectivity }) = estimates.get(&operator.name) {
                operator.cost = operator.cost.or(Duration::try_from_secs_f64(*cost).ok());
                operator.selectivity = operator.selectivity.or(Some(selectivity.max(0.0)));
            }
        }
        let place = |operator: &Operator| {
            let had = before.map(|it| it.agents_of(&operator.name)).unwrap_or_default();
            let able = documents.leases().iter().filter(|(_, lease)| lease.can_take(operator));
            let agent = able.map(|(name, _)| name).min_by_key(|name| !had.contains(name.as_str()));
            (operator.name.clone(), agent.cloned())
        };
        let discards = matches!(spec.phase, Phase::Stopping { discards: true, .. });
        Self {
            hosts: hosts(documents, &graph),
            retiring: spec.removed_operators().filter(|_| !discards).map(place).collect(),
            causes: graph.operators.iter().filter_map(|it| cause(documents, it)).take(3).collect(),
            before: before.cloned(),
            graph,
            estimates,
        }
    }

    pub fn has_hosts(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// Whether the present deployment was made for this graph, these agents and these estimates.
    pub fn is_plan_current(&self) -> bool {
        self.before.as_ref().is_some_and(|before| before.basis == self.basis())
    }

    /// Other graphs' loads are left out, so that graphs which fit do not make each other move.
    fn basis(&self) -> String {
        let hosts = self.hosts.iter().map(|host| Host { load: 0.0, ..host.clone() });
        Deployment::basis_of(&(&self.graph, Vec::from_iter(hosts), &self.retiring))
    }

    /// If something is short, a hash of all that could change the plan.
    pub fn retry_digest(&self) -> Option<String> {
        let is_short = self.before.as_ref().is_some_and(|before| !before.shortages.is_empty());
        is_short.then(|| Deployment::basis_of(&(self.basis(), &self.hosts)))
    }

    /// Plans, which may take seconds. The graph stays where it is as far as that fits, or where `wanted`
    /// has it. If it does not fit, the deployment is the best that can be done, and says what is short.
    pub fn plan(&self, wanted: Option<&Placement>, work_limit: WorkLimit) -> Deployment {
        let before = self.before.as_ref();
        let request = PlanRequest {
            running: wanted.or(before.map(|it| &it.replicas.placement)),
            switching_share: SWITCHING_SHARE,
            work_limit,
            ..PlanRequest::new(&self.graph, &self.hosts)
        };
        let (replicas, mut shortages) = match plan_replicas(&request) {
            Ok(plan) => (plan, Vec::new()),
            Err(no_plan) => {
                let shortages = self.causes.iter().cloned().chain([no_plan.to_string()]).collect();
                (no_plan.best_effort, shortages)
            }
        };
        for (name, _) in self.retiring.iter().filter(|(_, agent)| agent.is_none()) {
            shortages.push(format!(
                "no agent can run the removed operator {name:?} to finish its inputs; start one, or \
                 drop them with `graph apply --discard`"
            ));
        }
        let in_force = before.and_then(|it| it.replicas.configurations.get(it.configuration));
        let mut configurations = replicas.configurations.iter();
        let same = configurations.position(|it| in_force.is_some_and(|old| old.rates == it.rates));
        let retiring = self.retiring.clone().into_iter();
        Deployment {
            configuration: same.unwrap_or(replicas.configurations.len().saturating_sub(1)),
            retiring: retiring.filter_map(|(name, agent)| Some((name, agent?))).collect(),
            estimates: self.estimates.clone(),
            basis: self.basis(),
            replicas,
            shortages,
        }
    }
}

/// The agents that take work, each with the room that other graphs leave.
fn hosts(documents: &Documents, graph: &Graph) -> Vec<Host> {
    let others = documents.graph_names().into_iter().filter(|name| *name != graph.name);
    let others = Vec::from_iter(others.filter_map(|name| documents.deployment(name)));
    let staying = documents.leases().iter().filter(|(_, lease)| !lease.is_leaving);
    Vec::from_iter(staying.map(|(name, lease)| {
        let undefined = graph.operators.iter().filter(|it| lease.check_defines(it).is_err());
        Host {
            load: others.iter().fold(0.0, |sum, other| sum + other.replicas.peak_load(name)),
            zone: lease.zone.clone(),
            labels: lease.labels.clone(),
            cannot_run: undefined.map(|operator| operator.name.clone()).collect(),
            ..Host::new(name, lease.cpus)
        }
    }))
}

/// Why no agent's folder will do for the operator. `None` if some agent's will.
fn cause(documents: &Documents, operator: &Operator) -> Option<String> {
    let (name, uses) = (&operator.name, operator.uses.as_ref()?);
    let mut cause = format!(
        "no agent defines {uses:?}, which the operator {name:?} uses (an agent reads its folder when it starts)"
    );
    for (agent, lease) in
        documents.leases().iter().filter(|(_, it)| it.operators.contains_key(uses))
    {
        let problem = lease.check_defines(operator).err()?;
        cause = format!("the agent {agent:?} refuses the operator {name:?}: {problem}");
    }
    Some(cause)
}

/// The measured figures of the operators for which the file leaves one out. They count only while the
/// operator has the same program and values.
fn estimates(documents: &Documents, graph: &Graph) -> BTreeMap<String, Estimate> {
    let applied = documents.specs().get(&graph.name).map(|spec| &spec.graph);
    let revision = documents.revision(&spec_key(&graph.name)).map(|it| it.to_string());
    let mut estimates = BTreeMap::new();
    for operator in
        graph.operators.iter().filter(|it| it.cost.is_none() || it.selectivity.is_none())
    {
        let name = &operator.name;
        let is_same =
            |old: &Operator| (&old.uses, &old.parameters) == (&operator.uses, &operator.parameters);
        if !applied.and_then(|graph| graph.operator(name)).is_some_and(is_same) {
            continue;
        }
        let mut work = Work::default();
        for (_, report) in documents.reports(&graph.name) {
            if Some(&report.spec_revision) == revision.as_ref()
                && let Some(copy) = report.operators.get(name).filter(|copy| copy.is_current)
            {
                work.add(&copy.work);
            }
        }
        let is_enough = work.inputs >= ENOUGH_INPUTS
            || (work.inputs >= FEW_INPUTS && work.seconds >= ENOUGH_SECONDS);
        let old = documents.deployment(&graph.name).and_then(|it| it.estimates.get(name).copied());
        let new = work.estimate().filter(|_| is_enough);
        let is_news = |new: &Estimate| old.is_none_or(|old| has_drifted(old, *new));
        if let Some(estimate) = new.filter(is_news).or(old) {
            estimates.insert(name.clone(), estimate);
        }
    }
    estimates
}

fn has_drifted(old: Estimate, new: Estimate) -> bool {
    let is_off =
        |old: f64, new: f64, noise: f64| (old - new).abs() > noise.max(DRIFT * old.min(new));
    is_off(old.cost, new.cost, COST_NOISE) || is_off(old.selectivity, new.selectivity, 0.0)
}

#[cfg(test)]
mod tests {
    use tidings_graph::documents::{CopyReport, Lease, Report, plan_key, report_key};

    use super::*;
    use crate::agent::examples::{add_agents, add_graph, graph, put, revision};

    /// Plans as the controller does, and stores the result.
    fn place(documents: &mut Documents, spec: &Spec) -> Deployment {
        let deployment = PlanInputs::new(documents, spec).plan(None, WorkLimit::QUICK);
        put(documents, &plan_key(&spec.graph.name), &deployment);
        deployment
    }

    /// A graph whose operators need 0.6 processors each.
    fn heavy(name: &str, operators: &[&str]) -> Graph {
        let mut graph = graph(name, operators);
        for operator in &mut graph.operators {
            operator.cost = Some(Duration::from_millis(60));
        }
        graph
    }

    fn agent_of(deployment: &Deployment, operator: &str) -> String {
        deployment.replicas.placement[operator][0][0].clone()
    }

    #[test]
    fn only_a_dead_agents_operators_move_and_a_joining_agent_moves_nothing() {
        let mut documents = Documents::default();
        add_agents(&mut documents, &["x", "y"]);
        let spec = add_graph(&mut documents, heavy("g", &["a", "b"]));
        let first = place(&mut documents, &spec);
        assert!(PlanInputs::new(&documents, &spec).is_plan_current());
        add_agents(&mut documents, &["z"]);
        assert_eq!(place(&mut documents, &spec).replicas.placement, first.replicas.placement);
        documents.remove(&format!("agent/{}", agent_of(&first, "a")));
        assert!(!PlanInputs::new(&documents, &spec).is_plan_current());
        let next = place(&mut documents, &spec);
        assert_eq!(
            (agent_of(&next, "a"), agent_of(&next, "b")),
            ("z".into(), agent_of(&first, "b"))
        );
    }

    #[test]
    fn what_another_graph_takes_is_short_until_that_graph_goes() {
        let mut documents = Documents::default();
        add_agents(&mut documents, &["x"]);
        put(&mut documents, "agent/y", &Lease { cpus: 8.0, is_leaving: true, ..Lease::default() });
        let first = add_graph(&mut documents, heavy("first", &["a"]));
        place(&mut documents, &first);
        let second = add_graph(&mut documents, heavy("second", &["a"]));
        assert!(place(&mut documents, &second).shortages[0].contains("processors are short"));
        let grounds = PlanInputs::new(&documents, &second).retry_digest();
        documents.remove("spec/first");
        assert_ne!(PlanInputs::new(&documents, &second).retry_digest(), grounds);
        assert_eq!(place(&mut documents, &second).shortages, [""; 0]);
    }

    #[test]
    fn a_measured_cost_stands_in_until_it_drifts_or_the_program_changes() {
        let mut documents = Documents::default();
        add_agents(&mut documents, &["x"]);
        let mut spec = add_graph(&mut documents, graph("g", &["a"]));
        let measure = |documents: &mut Documents, seconds| {
            let work = Work { inputs: 100.0, outputs: 100.0, seconds };
            let copy = CopyReport { is_current: true, work, ..CopyReport::default() };
            let (spec_revision, operators) = (revision().to_string(), [("a".into(), copy)].into());
            put(
                documents,
                &report_key("g", "x"),
                &Report { spec_revision, operators, ..Report::default() },
            );
        };
        measure(&mut documents, 5.0);
        assert!((place(&mut documents, &spec).replicas.cost - 0.5).abs() < 1e-9);
        measure(&mut documents, 5.5);
        assert!(PlanInputs::new(&documents, &spec).is_plan_current());
        measure(&mut documents, 8.0);
        assert!(!PlanInputs::new(&documents, &spec).is_plan_current());
        spec.graph.operators[0].uses = Some("other".into());
        let changed = place(&mut documents, &spec);
        assert!(changed.estimates.is_empty());
        assert!(changed.shortages[0].starts_with("no agent defines \"other\""));
    }
}
