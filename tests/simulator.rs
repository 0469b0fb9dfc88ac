//! `tidings sim`, as an operator runs it.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::rig::{Process, ProcessOutput, tidings_command};

fn sim(home: &TempDir, arguments: &[&str]) -> ProcessOutput {
    let mut command = tidings_command(home.path(), &["sim"]);
    command.args(arguments).current_dir(home.path());
    Process::start(command).wait()
}

fn json(home: &TempDir, arguments: &[&str]) -> Value {
    serde_json::from_str(&sim(home, &[arguments, &["--json"]].concat()).succeeded()).unwrap()
}

#[test]
fn a_seed_gives_the_same_trace_in_separate_processes_and_another_seed_another() {
    let home = TempDir::new().unwrap();
    let hash = |seed| {
        json(&home, &["run", "rolling-restart", "--runs", "1", "--seed", seed])["trace_hash"].take()
    };
    let first = hash("7");
    assert!(first.is_string());
    assert_eq!(first, hash("7"));
    assert_ne!(first, hash("8"));
}

#[test]
fn a_scenario_takes_the_operators_own_node_config_and_its_expectations_set_the_status() {
    let home = TempDir::new().unwrap();
    let scenario = sim(&home, &["show", "broker-crash"]).succeeded();
    fs::write(home.path().join("mine.toml"), format!("node-config = 'node.toml'\n{scenario}"))
        .unwrap();
    fs::write(home.path().join("node.toml"), "name = 'a'\n[failover]\nsuspect-after = '700ms'")
        .unwrap();
    sim(&home, &["run", "mine.toml", "--runs", "1", "--report", "r.html"])
        .exited_with(1, "did not hold");
    assert!(
        fs::read_to_string(home.path().join("r.html")).unwrap().contains("the median failover")
    );

    let sweep = json(
        &home,
        &["run", "mine.toml", "--runs", "1", "--sweep", "node.failover.suspect-after=100ms,300ms"],
    );
    let detection = |n: usize| sweep["variants"][n]["detection_ms"]["p50"].as_f64().unwrap();
    assert!((150.0..250.0).contains(&(detection(1) - detection(0))), "{sweep}");
}

#[test]
fn a_sweep_compares_a_network_that_blocks_udp_with_one_that_does_not() {
    let home = TempDir::new().unwrap();
    let arguments =
        ["run", "udp-blocked", "--runs", "1", "--sweep", "network.udp-blocked=false,true"];
    let sweep = json(&home, &arguments);
    let [by_udp, by_tcp] = [0, 1].map(|n| &sweep["variants"][n]);
    assert!(by_udp["passed"] == true && by_tcp["passed"] == true, "{sweep}");
    assert_ne!(by_udp["trace_hash"], by_tcp["trace_hash"]);
}

#[test]
fn live_runs_the_same_checkers_on_real_processes_and_refuses_what_it_cannot_inject() {
    let home = TempDir::new().unwrap();
    sim(&home, &["live", "power-loss"]).exited_with(2, "cannot inject \"power-loss n1 n2 n3\"");
    let scenario = "duration = '2s'\n[[publisher]]\npriorities = [0, 9]\n[[subscriber]]\nworkers = 4\n\
        [[fault]]\nat = '200ms'\nkind = 'crash'\ntargets = ['n1']\nfor = '500ms'\n\
        [[fault]]\nat = '1s'\nkind = 'freeze'\ntargets = ['n2']";
    fs::write(home.path().join("live.toml"), scenario).unwrap();
    let summary = json(&home, &["live", "live.toml"]);
    assert!(summary["passed"] == true && summary["acknowledged"].as_u64() > Some(0), "{summary}");
    assert_eq!(summary["acknowledged"], summary["published"]);
    assert_eq!(json(&home, &["live", "total-order", "--runs", "1"])["passed"], true);
}
