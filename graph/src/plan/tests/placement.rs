//! Tests of where replicas and partitions go.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use super::{operator, pipeline, plan, source};
use crate::model::{Graph, Operator};
use crate::plan::{Host, Placement, PlanRequest, WorkLimit, plan_replicas};

/// Operators that all read one sample a second, so that a cost of 1,000 ms is a core.
fn side_by_side(operators: Vec<Operator>) -> Graph {
    Graph { sources: vec![source("feed", &[(1.0, 1.0)])], operators, ..Graph::default() }
}

fn replanned(graph: &Graph, hosts: &[Host], running: &Placement) -> Placement {
    let request = PlanRequest { running: Some(running), ..PlanRequest::new(graph, hosts) };
    plan_replicas(&request).unwrap_or_else(|no_plan| no_plan.best_effort).placement
}

#[test]
fn replicas_get_different_hosts_and_zones_whatever_ran_before() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let mut hosts = Host::alike(random.usize(1..8), 1.0);
        for host in &mut hosts {
            host.zone = random.choice([None, Some("east"), Some("west")]).unwrap().map(Into::into);
        }
        let mut only = operator("a", &["feed"], random.u64(0..3000), random.u32(1..5));
        only.options.partitions = random.u32(1..5);
        let mut any_hosts = || (0..3).map(|_| format!("host-{}", random.u8(1..9))).collect();
        let running = Placement::from([("a".into(), vec![any_hosts(), any_hosts(), any_hosts()])]);
        let graph = side_by_side(vec![only.clone()]);
        let request = PlanRequest {
            running: Some(&running),
            work_limit: WorkLimit::QUICK,
            ..PlanRequest::new(&graph, &hosts)
        };
        let plan = plan_replicas(&request).unwrap_or_else(|no_plan| no_plan.best_effort);
        let replicas = &plan.placement["a"];
        assert_eq!(replicas.len(), hosts.len().min(only.replicas as usize), "seed {seed}");
        let all_zones = BTreeSet::from_iter(hosts.iter().map(|host| &host.zone));
        for partition in 0..only.options.partitions as usize {
            let has_it = |host: &&Host| replicas.iter().any(|names| names[partition] == host.name);
            let zones = Vec::from_iter(hosts.iter().filter(has_it).map(|host| &host.zone));
            assert_eq!(zones.len(), replicas.len(), "seed {seed}");
            let zones = BTreeSet::from_iter(zones);
            assert_eq!(zones.len(), replicas.len().min(all_zones.len()), "seed {seed}");
        }
    }
}

#[test]
fn a_new_host_moves_nothing_and_a_death_moves_only_what_was_there() {
    let operators = (0..6).map(|index| operator(&format!("o{index}"), &["feed"], 100, 2));
    let (graph, hosts) = (side_by_side(operators.collect()), Host::alike(5, 1.0));
    let before = plan(&graph, &hosts[..4]).unwrap().placement;
    assert_eq!(replanned(&graph, &hosts, &before), before);
    let after = replanned(&graph, &hosts[1..], &before);
    for (name, replicas) in &before {
        assert_eq!(after[name].len(), 2);
        for replica in replicas {
            assert_eq!(
                after[name].contains(replica),
                replica[0] != "host-1",
                "{before:?} {after:?}"
            );
        }
    }
}

#[test]
fn the_last_host_keeps_one_replica_of_each_operator() {
    let (graph, hosts) = (pipeline(Some(0.6)), Host::alike(2, 1.0));
    let before = plan(&graph, &hosts).unwrap().placement;
    let after = replanned(&graph, &hosts[1..], &before);
    assert_eq!(Vec::from_iter(after.into_values()), [[["host-2"]], [["host-2"]]]);
}

#[test]
fn an_overloaded_host_gives_up_no_more_than_it_must() {
    let operators = (0..4).map(|index| operator(&format!("o{index}"), &["feed"], 300, 1));
    let (graph, hosts) = (side_by_side(operators.collect()), Host::alike(3, 1.0));
    let before = plan(&graph, &hosts[..1]).unwrap_err().best_effort.placement;
    let after = replanned(&graph, &hosts, &before);
    assert_eq!(after.iter().filter(|&(name, hosts)| before[name] != *hosts).count(), 1);
}

#[test]
fn a_tight_fit_is_found_where_the_heaviest_first_would_overload() {
    let costs = [300, 300, 200, 200, 200].into_iter().enumerate();
    let operators = costs.map(|(index, cost)| operator(&format!("o{index}"), &["feed"], cost, 1));
    let plan = plan(&side_by_side(operators.collect()), &Host::alike(2, 0.6)).unwrap();
    assert_eq!(plan.placement["o0"], plan.placement["o1"]);
}

#[test]
fn labels_and_the_load_of_other_graphs_decide_the_host() {
    let mut hosts = Host::alike(3, 1.0);
    hosts[1].load = 0.6;
    for host in &mut hosts[1..] {
        host.labels.insert("gpu".into(), "yes".into());
    }
    let labels = hosts[1].labels.clone();
    let graph = side_by_side(vec![Operator { labels, ..operator("a", &["feed"], 500, 1) }]);
    assert_eq!(plan(&graph, &hosts).unwrap().placement["a"], [["host-3"]]);
    assert!(plan(&graph, &hosts[..2]).is_err());
}

#[test]
fn keyed_partitions_spread_and_stateless_ones_stay_together_while_they_fit() {
    let hosts_used = |cost_ms, key: Option<&str>| {
        let mut only = operator("a", &["feed"], cost_ms, 1);
        (only.options.partitions, only.options.key) = (4, key.map(Into::into));
        only.options.sla = Some(Duration::from_secs(1));
        let plan = plan(&side_by_side(vec![only]), &Host::alike(4, 1.0)).unwrap();
        BTreeSet::from_iter(&plan.placement["a"][0]).len()
    };
    assert_eq!([hosts_used(0, Some("id")), hosts_used(800, Some("id"))], [4, 4]);
    assert_eq!([hosts_used(0, None), hosts_used(800, None), hosts_used(1600, None)], [1, 1, 2]);
}
