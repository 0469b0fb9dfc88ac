//! Turns a solution into a plan, whose figures it computes afresh from their definitions and checks.

use std::collections::{BTreeMap, BTreeSet};

use super::demand::Demand;
use super::outcome::{Configuration, ReplicaPlan};
use super::packing::Choice;
use super::problem::Layout;
use super::request::PlanRequest;
use super::solver::Solution;

/// By what share two ways of computing a figure may differ.
const ROUNDING: f64 = 1e-6;

/// The plan that a solution stands for. Panics if the solution is not what it claims to be.
pub fn verified_plan(
    request: &PlanRequest<'_>,
    demand: &Demand,
    layout: &Layout,
    solution: &Solution,
) -> ReplicaPlan {
    let PlanRequest { graph, hosts, .. } = request;
    let mut plan = ReplicaPlan { assumptions: demand.assumptions(graph), ..ReplicaPlan::default() };
    for (operator, replicas) in graph.operators.iter().zip(layout) {
        let mut taken = BTreeSet::new();
        for host in replicas.iter().flat_map(BTreeSet::from_iter) {
            assert!(taken.insert(host), "two replicas of {} share a host", operator.name);
            assert!(hosts[*host].can_run(operator), "a host cannot run {}", operator.name);
        }
        let names = |of: &Vec<usize>| of.iter().map(|&host| hosts[host].name.clone()).collect();
        if !replicas.is_empty() {
            plan.placement.insert(operator.name.clone(), replicas.iter().map(names).collect());
        }
    }
    let mut cost_of_one_each = 0.0;
    for (case, choices) in demand.cases.iter().zip(&solution.choices) {
        let (mut active, mut used) = (BTreeMap::new(), vec![0.0; hosts.len()]);
        let mut outputs = vec![0.0; layout.len()];
        for (operator, replicas) in layout.iter().enumerate().filter(|(_, of)| !of.is_empty()) {
            let on = match choices[operator] {
                Choice::All => Vec::from_iter(0..replicas.len()),
                Choice::One(replica) => vec![replica as usize],
            };
            let load = case.loads[operator];
            for partitions in on.iter().map(|&replica| &replicas[replica]) {
                for &host in partitions {
                    used[host] += load / partitions.len() as f64;
                }
            }
            cost_of_one_each += case.probability * load;
            plan.cost += case.probability * load * on.len() as f64;
            plan.static_cost += case.probability * load * replicas.len() as f64;
            if on.len() == replicas.len() && on.len() > 1 {
                let node = &demand.nodes[operator];
                let from_upstream = node.upstream.iter().map(|&from| outputs[from]);
                let inputs = case.feeds[operator] + from_upstream.sum::<f64>();
                plan.completeness += node.weight * inputs;
                outputs[operator] = node.selectivity * inputs;
            }
            active.insert(graph.operators[operator].name.clone(), on);
        }
        for (host, used) in hosts.iter().zip(&used) {
            let fits = *used <= (host.free_cpus() + ROUNDING) * (1.0 + ROUNDING);
            assert!(fits || solution.overload > 0.0, "the plan overloads {}", host.name);
        }
        let sources = graph.sources.iter().map(|source| source.name.clone());
        plan.configurations.push(Configuration {
            rates: sources.zip(case.rates.iter().copied()).collect(),
            probability: case.probability,
            active,
            host_load: hosts.iter().map(|host| host.name.clone()).zip(used).collect(),
        });
    }
    let agree = |a: f64, b: f64| (a - b).abs() <= ROUNDING * (1.0 + a.abs());
    assert!(agree(plan.completeness, solution.gain), "the plan's completeness is miscounted");
    assert!(agree(plan.cost, cost_of_one_each + solution.cost), "the plan's cost is miscounted");
    plan.completeness = if demand.has_inputs { tidy(plan.completeness).min(1.0) } else { 1.0 };
    let unproven = solution.cost - solution.least_cost;
    plan.lower_bound = plan.cost - unproven;
    plan.gap = if unproven > 0.0 { unproven / plan.cost } else { 0.0 };
    plan
}

/// A completeness without its rounding errors, so that 0.6 does not show as 0.5999999999999999.
pub fn tidy(completeness: f64) -> f64 {
    (completeness * 1e12).round() / 1e12 + 0.0
}
