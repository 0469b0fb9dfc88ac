//! Tests of the planner, and the graphs that they share.

mod brute_force;
mod placement;

use std::time::Duration;

use super::{Host, NoPlan, PlanRequest, ReplicaPlan, plan_replicas};
use crate::model::{Edge, Graph, Operator, Rate, Source};

fn source(name: &str, rates: &[(f64, f64)]) -> Source {
    let rates = rates.iter().map(|&(per_second, share)| Rate { per_second, share }).collect();
    Source { name: name.into(), rates, ..Source::default() }
}

fn operator(name: &str, from: &[&str], cost_ms: u64, replicas: u32) -> Operator {
    let inputs = from.iter().copied().map(Edge::new).collect();
    let cost = Some(Duration::from_millis(cost_ms));
    Operator { cost, replicas, ..Operator::new(name, Some("work".into()), inputs) }
}

/// Two operators in a row, whose replicas overload two hosts of one core at the peak.
fn pipeline(completeness: Option<f64>) -> Graph {
    Graph {
        completeness,
        sources: vec![source("feed", &[(4.0, 0.8), (8.0, 0.2)])],
        operators: vec![operator("a", &["feed"], 100, 2), operator("b", &["a"], 100, 2)],
        ..Graph::default()
    }
}

fn plan(graph: &Graph, hosts: &[Host]) -> Result<ReplicaPlan, Box<NoPlan>> {
    plan_replicas(&PlanRequest::new(graph, hosts))
}

fn is_near(a: f64, b: f64) -> bool {
    (a - b).abs() < 1e-7
}

#[test]
fn replicas_of_the_published_pipeline_are_switched_off_at_the_peak() {
    let plan = plan(&pipeline(Some(0.6)), &Host::alike(2, 1.0)).unwrap();
    assert!(is_near(plan.completeness, 2.0 / 3.0), "{plan:?}");
    assert!(is_near(plan.cost, 1.6) && is_near(plan.static_cost, 1.92), "{plan:?}");
    assert_eq!((plan.gap, plan.lower_bound), (0.0, plan.cost));
    let [low, peak] = &plan.configurations[..] else { panic!("{plan:?}") };
    assert!(low.active.values().all(|replicas| replicas.len() == 2));
    assert!(peak.active.values().all(|replicas| replicas.len() == 1));
    assert!(peak.host_load.values().all(|&load| is_near(load, 0.8)));
}

#[test]
fn a_refusal_says_what_is_short() {
    let refusal = |graph: &Graph, hosts: &[Host]| plan(graph, hosts).unwrap_err().to_string();
    let mut labelled = pipeline(Some(0.6));
    labelled.operators[1].labels.insert("gpu".into(), "yes".into());
    let mut single = pipeline(Some(0.6));
    single.operators[1].replicas = 1;
    let mut lacking = Host::alike(2, 1.0);
    lacking[0].cannot_run.insert("a".into());
    let mut varied = pipeline(Some(0.1));
    varied.sources.extend((0..8).map(|n| source(&format!("s{n}"), &[(1.0, 0.5), (2.0, 0.5)])));
    let two = Host::alike(2, 1.0);
    for (said, expected) in [
        (refusal(&pipeline(Some(0.7)), &two), "the best is 0.6666, which is proven"),
        (
            refusal(&pipeline(None), &two),
            "all replicas on, the graph needs 3.2 cores and 2 are free",
        ),
        (refusal(&pipeline(Some(0.0)), &Host::alike(4, 0.5)), "would need 0.8 and has 0.5"),
        (
            refusal(&pipeline(None), &Host::alike(1, 9.0)),
            "2 hosts for its replicas, but there is 1",
        ),
        (refusal(&pipeline(Some(0.5)), &[]), "but there are 0"),
        (refusal(&labelled, &two), "labels gpu=yes, which 0 of 2 have"),
        (refusal(&single, &Host::alike(2, 9.0)), "give 2 replicas to b"),
        (refusal(&pipeline(Some(0.6)), &lacking), "1 of 2 can run \"work\""),
        (refusal(&varied, &two), "more than 256 combinations"),
    ] {
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn the_completeness_must_hold_after_the_allowance_for_switching() {
    let planned = |graph: &Graph, cpus| {
        let hosts = Host::alike(2, cpus);
        plan_replicas(&PlanRequest { switching_share: 0.05, ..PlanRequest::new(graph, &hosts) })
    };
    let mut graph = pipeline(Some(0.66));
    assert!(planned(&graph, 2.0).unwrap().completeness >= 0.66 / 0.95);
    let refusal = planned(&graph, 1.0).unwrap_err().to_string();
    assert!(refusal.contains("0.6333, since agents allow 0.0333 for the time"), "{refusal}");
    assert_eq!(planned(&pipeline(Some(1.0)), 2.0).unwrap().completeness, 1.0);

    graph.sources = vec![source("feed", &[(4.0, 1.0)])];
    graph.completeness = Some(0.5);
    assert_eq!(planned(&graph, 1.0).unwrap().completeness, 0.5);
}

#[test]
fn a_graph_with_no_figures_has_all_replicas_on_and_says_what_was_assumed() {
    let mut graph = pipeline(Some(0.9));
    graph.sources[0].rates.clear();
    graph.operators[0].cost = None;
    let plan = plan(&graph, &Host::alike(2, 1.0)).unwrap();
    assert_eq!((plan.completeness, plan.cost), (1.0, 0.0));
    assert!(plan.configurations[0].active.values().all(|replicas| replicas.len() == 2));
    assert_eq!(plan.assumptions.len(), 3, "{:?}", plan.assumptions);
}

#[test]
fn figures_beyond_all_reason_are_refused_like_others() {
    let mut graph = pipeline(Some(0.5));
    graph.sources[0].rates[1].per_second = 1e300;
    for operator in &mut graph.operators {
        operator.selectivity = Some(1e300);
    }
    let refusal = plan(&graph, &Host::alike(2, 1.0)).unwrap_err();
    assert!(refusal.to_string().starts_with("processors are short"), "{refusal}");
}
