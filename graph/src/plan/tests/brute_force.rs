//! Compares the planner with trying every set of active replicas, straight from the definitions.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{is_near, operator, source};
use crate::model::{Edge, Graph};
use crate::plan::{
    Configuration, Host, Placement, PlanRequest, ReplicaPlan, WorkLimit, plan_replicas,
};

fn random_graph(random: &mut Rng, operators: usize) -> (Graph, Vec<Host>) {
    let mut graph = Graph { completeness: Some(random.f64() * 0.9), ..Graph::default() };
    for index in 0..random.usize(1..=2) {
        let (low, share) = (1.0 + 4.0 * random.f64(), 0.1 + 0.8 * random.f64());
        let rates = [(low, share), (low * (1.2 + random.f64()), 1.0 - share)];
        graph.sources.push(source(&format!("s{index}"), &rates));
    }
    let mut names = Vec::from_iter(graph.sources.iter().map(|source| source.name.clone()));
    let host_count = random.usize(2..=4);
    for index in 0..operators {
        let replicas = [1, 2, 2, 2, 2, 2, 2, 3][random.usize(..8)].min(host_count as u32);
        let cost = if random.u8(..12) == 0 { 0 } else { random.u64(10..100) };
        let mut new = operator(&format!("o{index}"), &[], cost, replicas);
        let mut from = [random.usize(..names.len()), random.usize(..names.len())].to_vec();
        from.dedup();
        new.inputs = from.iter().map(|&from| Edge::new(&names[from])).collect();
        new.selectivity = Some(if random.u8(..20) == 0 { 0.0 } else { 0.5 + random.f64() });
        new.options.partitions = if random.u8(..6) == 0 { 3 } else { 1 };
        names.push(new.name.clone());
        graph.operators.push(new);
    }
    let peak = graph.sources.iter().map(|at| (at.name.clone(), at.rates[1].per_second)).collect();
    let inputs = inputs(&graph, &peak, &vec![true; operators]);
    let loads =
        graph.operators.iter().zip(inputs).map(|(at, n)| at.cost.unwrap().as_secs_f64() * n);
    let even_share = loads.sum::<f64>() / host_count as f64;
    let mut hosts = Host::alike(host_count, 0.0);
    for host in &mut hosts {
        host.load = random.f64();
        host.cpus = host.load + even_share * (1.0 + 1.5 * random.f64());
    }
    (graph, hosts)
}

/// The inputs that each operator processes if only some go on.
fn inputs(graph: &Graph, rates: &BTreeMap<String, f64>, goes_on: &[bool]) -> Vec<f64> {
    let (mut outputs, mut processed) = (rates.clone(), Vec::new());
    for (operator, &goes_on) in graph.operators.iter().zip(goes_on) {
        let inputs = operator.inputs.iter().map(|edge| outputs[&edge.from]).sum::<f64>();
        let inputs = if goes_on { inputs } else { 0.0 };
        outputs.insert(operator.name.clone(), inputs * operator.selectivity.unwrap());
        processed.push(inputs);
    }
    processed
}

/// One configuration's expected processed inputs under failure and its expected cost, if no host is
/// overloaded. `active` has a bit for each replica of each operator.
fn judge(
    (graph, hosts, placement): (&Graph, &[Host], &Placement),
    at: &Configuration,
    all_inputs: &[f64],
    active: &[u32],
) -> Option<(f64, f64)> {
    let (mut used, mut goes_on) = (vec![0.0; hosts.len()], Vec::new());
    for ((operator, inputs), active) in graph.operators.iter().zip(all_inputs).zip(active) {
        for (replica, partitions) in placement[&operator.name].iter().enumerate() {
            for name in partitions.iter().filter(|_| (active >> replica) & 1 == 1) {
                let host = hosts.iter().position(|host| host.name == *name).unwrap();
                used[host] +=
                    operator.cost.unwrap().as_secs_f64() * inputs / partitions.len() as f64;
            }
        }
        goes_on.push(operator.replicas > 1 && active.count_ones() == operator.replicas);
    }
    hosts.iter().zip(&used).all(|(host, used)| host.load + used <= host.cpus + 1e-9).then(|| {
        let processed = inputs(graph, &at.rates, &goes_on).iter().sum::<f64>();
        (at.probability * processed, at.probability * used.iter().sum::<f64>())
    })
}

/// The completeness and cost of every undominated plan with `plan`'s placement, and of `plan` itself.
fn all_plans(graph: &Graph, hosts: &[Host], plan: &ReplicaPlan) -> (Vec<(f64, f64)>, (f64, f64)) {
    let undominated = |mut all: Vec<(f64, f64)>| {
        all.sort_by(|a, b| a.1.total_cmp(&b.1));
        all.dedup_by(|next, kept| next.0 <= kept.0);
        all
    };
    let (mut sums, mut own, mut without_failure) = (vec![(0.0, 0.0)], (0.0, 0.0), 0.0);
    for at in &plan.configurations {
        let all_inputs = inputs(graph, &at.rates, &vec![true; graph.operators.len()]);
        without_failure += at.probability * all_inputs.iter().sum::<f64>();
        let judge =
            |active: &[u32]| judge((graph, hosts, &plan.placement), at, &all_inputs, active);
        let mut all = vec![Vec::new()];
        for operator in &graph.operators {
            let extend = |before: Vec<u32>| {
                (1..1 << operator.replicas).map(move |active| [&before[..], &[active]].concat())
            };
            all = all.into_iter().flat_map(extend).collect();
        }
        let here = undominated(all.iter().filter_map(|active| judge(active)).collect());
        let pairs = sums.iter().flat_map(|a| here.iter().map(move |b| (a.0 + b.0, a.1 + b.1)));
        sums = undominated(pairs.collect());
        let bits = |name| at.active[name].iter().map(|replica| 1 << replica).sum::<u32>();
        let planned = judge(&Vec::from_iter(graph.operators.iter().map(|at| bits(&at.name))));
        let planned = planned.unwrap_or((f64::NAN, f64::NAN));
        own = (own.0 + planned.0, own.1 + planned.1);
    }
    let as_completeness = |(processed, cost): (f64, f64)| (processed / without_failure, cost);
    (sums.into_iter().map(as_completeness).collect(), as_completeness(own))
}

#[test]
fn the_planner_equals_brute_force_on_small_random_graphs() {
    let (mut planned, mut incomplete, mut overloaded) = (0, 0, 0);
    for seed in 0..1000 {
        if planned == 200 {
            break;
        }
        let (graph, hosts) = random_graph(&mut Rng::with_seed(seed), 2 + seed as usize % 6);
        let request =
            PlanRequest { work_limit: WorkLimit::QUICK, ..PlanRequest::new(&graph, &hosts) };
        let answer = plan_replicas(&request);
        let plan = answer.as_ref().unwrap_or_else(|no_plan| &no_plan.best_effort);
        let (all, own) = all_plans(&graph, &hosts, plan);
        let best = all.iter().find(|plan| plan.0 >= graph.completeness.unwrap());
        match (&answer, best, all.last()) {
            (Ok(_), Some(best), _) => {
                assert!(is_near(plan.cost, best.1), "seed {seed}: {} and {best:?}", plan.cost);
                assert!(
                    is_near(plan.cost, own.1) && is_near(plan.completeness, own.0),
                    "seed {seed}"
                );
                assert!(own.0 >= graph.completeness.unwrap() && plan.gap == 0.0, "seed {seed}");
                planned += 1;
            }
            (Err(no_plan), None, Some(most)) => {
                let found = no_plan.best_completeness.unwrap_or(f64::NAN);
                assert!(is_near(found, most.0) && is_near(found, own.0), "seed {seed}: {most:?}");
                assert!(no_plan.is_proven, "seed {seed}");
                incomplete += 1;
            }
            (Err(no_plan), None, None) => {
                assert_eq!(no_plan.best_completeness, None, "seed {seed}");
                overloaded += 1;
            }
            _ => panic!("seed {seed}: brute force finds {best:?}, and the planner {answer:?}"),
        }
    }
    assert!(
        planned == 200 && incomplete > 10 && overloaded > 0,
        "{planned} {incomplete} {overloaded}"
    );
}

#[test]
fn a_search_that_is_cut_short_is_repeatable_and_its_bound_holds() {
    let mut with_gap = 0;
    for seed in 0..20 {
        let (graph, hosts) = random_graph(&mut Rng::with_seed(seed), 16);
        let request =
            PlanRequest { work_limit: WorkLimit::QUICK, ..PlanRequest::new(&graph, &hosts) };
        let Ok(best) = plan_replicas(&request) else { continue };
        for work in [0, 100_000, 1_000_000] {
            let running = Some(&best.placement);
            let request = PlanRequest { work_limit: WorkLimit(work), running, ..request };
            let answer = plan_replicas(&request);
            assert_eq!(answer, plan_replicas(&request), "seed {seed}");
            if let Some(plan) = answer.ok().filter(|plan| plan.placement == best.placement) {
                assert!(plan.lower_bound <= best.cost + 1e-7, "seed {seed}");
                assert!(best.lower_bound <= plan.cost + 1e-7, "seed {seed}");
                with_gap += usize::from(plan.gap > 0.0);
            }
        }
    }
    assert!(with_gap > 0);
}
