//! Tries placements, solves the most promising one, and says what is short.

use super::demand::{Demand, MAX_CONFIGURATIONS};
use super::flow::Flow;
use super::outcome::{NoPlan, Overload, ReplicaPlan, Shortage};
use super::packing::{Choice, excess};
use super::placer::{Draft, Order, Placer};
use super::problem::{Layout, Problem};
use super::request::{Host, PlanRequest};
use super::solver::{ROUNDING, Solution, all_on, solve};
use super::verify::{tidy, verified_plan};

/// The most placements in a random order that are tried.
const SHUFFLES: u64 = 16;

/// Places a graph's replicas, and chooses those that are active in each input configuration.
///
/// The plan overloads no host, has at least the graph's completeness, and costs as little as the
/// search could make it. What runs already stays where it is if that allows such a plan.
///
/// # Errors
///
/// [`NoPlan`] says what is short, and has a plan that comes as near as it can.
pub fn plan_replicas(request: &PlanRequest<'_>) -> Result<ReplicaPlan, Box<NoPlan>> {
    let PlanRequest { graph, hosts, .. } = request;
    let demand = Demand::of(graph);
    let free = Vec::from_iter(hosts.iter().map(Host::free_cpus));
    let placer = Placer::new(graph, hosts, &demand.peak().loads);
    let survivors = request.running.map(|running| placer.survivors(running)).unwrap_or_default();
    let first = placer.place(&survivors, Order::Heaviest);
    let with_all_on = all_on(&Problem::new(&demand, &free, &first)).gain;
    let planner = Planner { request, demand: &demand, free: &free, placer, with_all_on };

    let (allowed, mut work) = (request.work_limit.0, 0);
    if survivors.iter().all(Vec::is_empty) {
        let best = planner.best_placement(vec![first], false, allowed, &mut work);
        return planner.conclude(&best, &best);
    }
    let kept = planner.attempt(first, allowed, &mut work);
    if planner.is_enough(&kept) {
        return planner.conclude(&kept, &kept);
    }
    let relieved = planner.placer.relieve(&kept.layout, &mut work);
    let moved = planner.best_placement(Vec::from_iter(relieved), true, allowed / 2, &mut work);
    // Moving operators interrupts them, which is not worth it for a plan that is still not enough.
    let is_worth_moving =
        planner.is_enough(&moved) || moved.solution.overload < 0.8 * kept.solution.overload;
    let best = if planner.is_better(&moved, &kept) { &moved } else { &kept };
    planner.conclude(if is_worth_moving { &moved } else { &kept }, best)
}

/// A placement and its solution.
struct Attempt {
    layout: Layout,
    solution: Solution,
}

struct Planner<'a> {
    request: &'a PlanRequest<'a>,
    demand: &'a Demand,
    free: &'a [f64],
    placer: Placer<'a>,
    /// The completeness with all replicas always on, which is the same for every placement.
    with_all_on: f64,
}

impl Planner<'_> {
    /// The completeness that the solver aims at, or `None` if all replicas are always on.
    fn target(&self) -> Option<f64> {
        Some((self.request.graph.completeness? / self.steady_share()).min(self.with_all_on))
    }

    /// The share of the time for which the right configuration is in force.
    fn steady_share(&self) -> f64 {
        let can_switch = self.demand.cases.len() > 1;
        if can_switch { (1.0 - self.request.switching_share).clamp(ROUNDING, 1.0) } else { 1.0 }
    }

    /// The completeness that is left if, while the wrong configuration is in force, only the operators
    /// go on that are protected in all configurations.
    fn assured(&self, attempt: &Attempt) -> f64 {
        let Attempt { layout, solution } = attempt;
        let always = Vec::from_iter(layout.iter().enumerate().map(|(operator, replicas)| {
            let is_all_on = solution.choices.iter().all(|choices| choices[operator] == Choice::All);
            [f64::from(is_all_on && replicas.len() > 1)]
        }));
        let (mut flow, Demand { nodes, cases, .. }) = (Flow::default(), self.demand);
        let least: f64 = cases.iter().map(|case| flow.processed(nodes, &case.feeds, &always)).sum();
        solution.gain - (1.0 - self.steady_share()) * (solution.gain - least)
    }

    fn attempt(&self, layout: Layout, allowed: u64, work: &mut u64) -> Attempt {
        let problem = Problem::new(self.demand, self.free, &layout);
        let solution = match self.target() {
            Some(target) => solve(&problem, target, allowed, work),
            None => all_on(&problem),
        };
        Attempt { layout, solution }
    }

    /// Whether no other placement could leave less to be short.
    fn is_enough(&self, attempt: &Attempt) -> bool {
        let wanted = self.request.graph.completeness.unwrap_or(0.0).min(self.with_all_on);
        attempt.solution.overload == 0.0 && self.assured(attempt) >= wanted - 2.0 * ROUNDING
    }

    fn is_better(&self, attempt: &Attempt, other: &Attempt) -> bool {
        let target = self.target().unwrap_or(0.0) - 2.0 * ROUNDING;
        let [one, other] = [attempt, other].map(|Attempt { solution, .. }| {
            [solution.overload, (target - solution.gain).max(0.0), solution.cost]
        });
        let mut pairs = one.into_iter().zip(other);
        pairs.find(|(a, b)| (a - b).abs() > ROUNDING).is_some_and(|(a, b)| a < b)
    }

    /// Compares `given` and fresh placements by their greedy plans, and searches on the best. With
    /// `takes_first`, the first that is enough is the best.
    fn best_placement(
        &self,
        given: Vec<Layout>,
        takes_first: bool,
        allowed: u64,
        work: &mut u64,
    ) -> Attempt {
        let start = *work;
        let orders = [Order::Heaviest, Order::Upstream].into_iter();
        let orders = orders.chain((0..SHUFFLES).map(Order::Shuffled));
        let mut layouts =
            given.into_iter().chain(orders.map(|order| self.placer.place(&Draft::new(), order)));
        let (mut tried, mut best, mut relieved) = (Vec::new(), None::<Attempt>, None);
        loop {
            let is_relieved = relieved.is_some();
            let Some(layout) = relieved.take().or_else(|| layouts.next()) else { break };
            if tried.contains(&layout) {
                continue;
            }
            tried.push(layout.clone());
            let problem = Problem::new(self.demand, self.free, &layout);
            // If all replicas fit at the peak, no host limits the plan.
            let is_roomy = problem.packing(self.demand.peak(), problem.all_on()).fits();
            let attempt = self.attempt(layout, 0, work);
            if attempt.solution.overload > 0.0 && !is_relieved {
                relieved = self.placer.relieve(&attempt.layout, work);
            }
            let is_final = is_roomy || takes_first && self.is_enough(&attempt);
            if is_final || best.as_ref().is_none_or(|best| self.is_better(&attempt, best)) {
                best = Some(attempt);
            }
            if is_final || tried.len() > 1 && relieved.is_none() && *work - start > allowed / 4 {
                break;
            }
        }
        let greedy = best.expect("a placement was tried");
        let left = allowed.saturating_sub(*work - start);
        let mut searched = self.attempt(greedy.layout.clone(), left, work);
        // The knapsack rounds differently with more work, which may rarely cost a little.
        if self.is_better(&greedy, &searched) {
            let Solution { least_cost, most_gain, .. } = searched.solution;
            let least_cost = least_cost.min(greedy.solution.cost);
            searched.solution = Solution { least_cost, most_gain, ..greedy.solution };
        }
        searched
    }

    /// `chosen` is what should run, and `best` is what came nearest to the graph's needs.
    fn conclude(&self, chosen: &Attempt, best: &Attempt) -> Result<ReplicaPlan, Box<NoPlan>> {
        let graph = self.request.graph;
        let plan = verified_plan(self.request, self.demand, &chosen.layout, &chosen.solution);
        let mut shortages = self.missing_hosts(&chosen.layout);
        let Solution { overload, gain, most_gain, .. } = best.solution;
        let assured = self.assured(best);
        let found = if self.demand.has_inputs { tidy(assured) } else { 1.0 };
        let is_proven = overload == 0.0 && most_gain <= assured + ROUNDING;
        if overload > 0.0 {
            shortages.push(self.missing_processors(best));
        }
        if let Some(wanted) = graph.completeness {
            if self.demand.is_only_peak {
                shortages.push(Shortage::Configurations { limit: MAX_CONFIGURATIONS });
            }
            if shortages.is_empty() && found < wanted - 3.0 * ROUNDING {
                let single =
                    graph.operators.iter().filter(|at| at.replicas < 2 && at.uses.is_some());
                shortages.push(Shortage::Completeness {
                    wanted,
                    best: found,
                    lost_to_switching: tidy(gain - assured),
                    at_most: if is_proven { found } else { most_gain },
                    with_all_on: tidy(self.with_all_on),
                    unreplicated: single.map(|operator| operator.name.clone()).collect(),
                });
            }
        }
        if shortages.is_empty() {
            return Ok(plan);
        }
        let best_completeness = (overload == 0.0).then_some(found);
        Err(Box::new(NoPlan { shortages, best_completeness, is_proven, best_effort: plan }))
    }

    fn missing_hosts(&self, layout: &Layout) -> Vec<Shortage> {
        let PlanRequest { graph, hosts, .. } = self.request;
        let operators = graph.operators.iter().zip(layout);
        let short =
            operators.filter(|(operator, placed)| placed.len() < operator.replicas as usize);
        Vec::from_iter(short.map(|(operator, placed)| Shortage::Hosts {
            operator: operator.name.clone(),
            uses: operator.uses.clone(),
            labels: operator.labels.clone(),
            needed: operator.replicas as usize,
            hosts: hosts.len(),
            labelled: hosts.iter().filter(|host| host.has_labels_of(operator)).count(),
            able: placed.len(),
        }))
    }

    fn missing_processors(&self, attempt: &Attempt) -> Shortage {
        let problem = Problem::new(self.demand, self.free, &attempt.layout);
        let at_peak = attempt.solution.choices.last().expect("there is a peak").clone();
        let packing = problem.packing(self.demand.peak(), at_peak);
        let mut overloads = Vec::new();
        for ((host, &needed), &free) in self.request.hosts.iter().zip(packing.used()).zip(self.free)
        {
            if excess(needed, free) > 0.0 {
                overloads.push(Overload { host: host.name.clone(), needed, free });
            }
        }
        let has_replicas = attempt.layout.iter().any(|replicas| replicas.len() > 1);
        Shortage::Processors {
            all_replicas: has_replicas && self.request.graph.completeness.is_none(),
            needed: packing.used().iter().sum(),
            free: self.free.iter().sum(),
            overloads,
        }
    }
}
