//! Tests of the documents: how specs change, and what is merged from them.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::{LaneId, Stamp, Timestamp};

use super::*;
use crate::{
    Configuration, Definition, Edge, Graph, Operator, Parameter, ParameterType, Source, TimeWindow,
};

/// A chain of pass-throughs after the source `in`.
fn chain(names: &[&str]) -> Graph {
    let source = Source { name: "in".into(), topics: vec!["in/#".into()], ..Source::default() };
    let origins = ["in"].iter().chain(names);
    let link = |(from, to): (&&str, &&str)| Operator::new(*to, None, vec![Edge::new(*from)]);
    let operators = origins.zip(names).map(link).collect();
    Graph { name: "g".into(), sources: vec![source], operators, ..Graph::default() }
}

/// A graph that was applied at the time 10, and has run since the cut at 20.
fn running(graph: Graph) -> Spec {
    Spec::stopped(&Spec::first(graph, None, Timestamp(10)), Timestamp(20))
}

fn apply(old: &Spec, graph: Graph) -> Result<Spec, String> {
    Spec::apply(old, graph, ApplyOptions::default(), Timestamp(30))
}

fn put(documents: &mut Documents, key: &str, value: &impl serde::Serialize) {
    documents.insert(key, &serde_json::to_vec(value).unwrap(), revision());
}

fn revision() -> Stamp {
    Stamp::new(Timestamp(1), LaneId::all(1).next().unwrap())
}

#[test]
fn an_operator_with_windows_is_removed_only_by_discarding_them() {
    let mut graph = chain(&["a", "b"]);
    graph.operators[1].options.time_window = Some(TimeWindow::Tumble(Duration::from_secs(60)));
    let old = running(graph);
    let refusal = apply(&old, chain(&["a"])).unwrap_err();
    assert!(refusal.contains("\"b\" would drop the inputs in its open windows"), "{refusal}");
    let discarding = ApplyOptions { discards: true, ..ApplyOptions::default() };
    let new = Spec::apply(&old, chain(&["a"]), discarding, Timestamp(30)).unwrap();
    assert_eq!(new.graph, chain(&["a"]));
}

#[test]
fn only_the_operator_that_changed_gets_another_identity() {
    let old = running(chain(&["a", "b"]));
    assert_eq!(apply(&old, chain(&["a", "b"])), Ok(old.clone()));
    let mut graph = chain(&["a", "b"]);
    graph.operators[0].replicas = 2;
    graph.operators[1].options.max_attempts = 9;
    let new = apply(&old, graph).unwrap();
    let restarts = |name| old.task(name).unwrap().identity != new.task(name).unwrap().identity;
    assert_eq!([restarts("a"), restarts("b"), new.is_changing()], [false, true, false]);
}

#[test]
fn a_removed_operator_takes_its_source_up_to_the_cut_and_its_successor_from_there() {
    let old = running(chain(&["a", "b", "c"]));
    let stopping = apply(&old, chain(&["b", "c"])).unwrap();
    assert_eq!(["a", "b", "c"].map(|name| stopping.runs(name)), [false, false, true]);
    let draining = Spec::stopped(&stopping, Timestamp(40));
    assert_eq!(draining.task("a").unwrap().spans, [(None, Some(Timestamp(39)))]);
    let spans = [(Some(Timestamp(40)), None), (Some(Timestamp(20)), None)];
    assert_eq!(draining.task("b").unwrap().spans, spans);
    assert!(apply(&draining, chain(&["c"])).unwrap_err().contains("--discard"));
    let done = Spec::drained(&draining);
    assert_eq!((done.task("a"), Vec::from_iter(&done.obsolete)), (None, vec![&"a".to_owned()]));
    assert_eq!(done.task("b").unwrap().spans, spans[..1]);
    for spec in [&stopping, &draining, &done] {
        assert_eq!(spec.task("c").unwrap().identity, old.task("c").unwrap().identity);
    }
}

#[test]
fn another_key_needs_a_reset_after_which_old_samples_on_edges_do_not_count() {
    let old = running(chain(&["a", "b"]));
    let mut graph = chain(&["a", "b"]);
    graph.operators[1].options.key = Some("id".into());
    graph.operators[1].inputs.push(Edge::new("in"));
    assert!(apply(&old, graph.clone()).unwrap_err().contains("another key; apply it with --reset"));
    let options = ApplyOptions { since: Some(Timestamp::START), resets: true, discards: false };
    let clearing = Spec::apply(&old, graph, options, Timestamp(30)).unwrap();
    assert_eq!((clearing.obsolete.len(), clearing.runs("a")), (2, false));
    let spec = Spec::stopped(&clearing, Timestamp(40));
    let task = spec.task("b").unwrap();
    assert_eq!(task.since, Timestamp::START);
    assert_eq!(task.spans, [(Some(Timestamp(40)), None), (None, None)]);
}

#[test]
fn a_status_sums_the_live_agents_copies_and_names_an_agent_that_is_gone() {
    let mut documents = Documents::default();
    let mut graph = chain(&["a"]);
    graph.operators[0].options.partitions = 2;
    put(&mut documents, "spec/g", &running(graph));
    let mut deployment = Deployment::default();
    deployment.replicas.placement.insert("a".into(), vec![vec!["x".into(), "y".into()]]);
    let active = BTreeMap::from([("a".into(), vec![0])]);
    deployment.replicas.configurations.push(Configuration { active, ..Default::default() });
    put(&mut documents, "plan/g", &deployment);
    for (partition, agent) in [(0, "x"), (1, "y")] {
        put(&mut documents, &lease_key(agent), &Lease { cpus: 1.0, ..Lease::default() });
        let copy = CopyReport {
            is_present: true,
            is_current: true,
            roles: [(partition, Role::Active)].into(),
            inputs: [("in".into(), Flow { count: 10, rate: 2.0, expired: 1 })].into(),
            totals: Totals { shed: 3, ..Totals::default() },
            work: Work { inputs: 10.0, outputs: 5.0, seconds: 1.0 },
            ..CopyReport::default()
        };
        let (spec_revision, operators) = (revision().to_string(), [("a".into(), copy)].into());
        let report = Report { spec_revision, operators, ..Report::default() };
        put(&mut documents, &report_key("g", agent), &report);
    }
    let status = documents.status("g").unwrap();
    let (operator, edge) = (&status.operators[0], &status.edges[0]);
    assert_eq!((status.state, operator.copies.len()), (GraphState::Running, 2));
    assert_eq!((operator.measured_cost, operator.measured_selectivity), (Some(0.1), Some(0.5)));
    assert_eq!((edge.rate, edge.count, edge.expired, edge.shed), (4.0, 20, 2, 6));
    documents.remove("agent/y");
    let status = documents.status("g").unwrap();
    assert_eq!((status.state, status.is_running), (GraphState::Degraded, false));
    assert_eq!(status.problems, ["the agent \"y\" is gone"]);
}

#[test]
fn a_bad_spec_is_a_problem_of_its_own_graph_only() {
    let mut documents = Documents::default();
    let mut cyclic = Graph { name: "cyclic".into(), ..chain(&["a", "b"]) };
    cyclic.operators[0].inputs.push(Edge::new("b"));
    put(&mut documents, "spec/cyclic", &running(cyclic));
    put(&mut documents, "spec/g", &running(chain(&["a"])));
    put(&mut documents, "spec/misnamed", &running(chain(&["a"])));
    put(&mut documents, "spec/text", &"text");
    let is_invalid = |status: &GraphStatus| status.state == GraphState::Invalid;
    assert_eq!(
        Vec::from_iter(documents.statuses().iter().map(is_invalid)),
        [true, false, true, true]
    );
    assert_eq!(documents.problems().len(), 3);
}

#[test]
fn a_lease_shows_no_environment_and_no_fixed_argument() {
    let command = ["tool", "--token=secret", r#"{"token":"secret"}"#, "{field}"];
    let command = command.map(String::from).into();
    let kind = ParameterType::String;
    let field = Parameter { kind, default: None, required: true, choices: Vec::new(), env: None };
    let parameters = [("field".into(), field)].into();
    let env = [("TOKEN".into(), "secret".into())].into();
    let outline = Lease::outline(&Definition { command, env, parameters, ..Definition::default() });
    assert_eq!((outline.command, outline.env), (vec!["{field}".into()], BTreeMap::new()));
}
