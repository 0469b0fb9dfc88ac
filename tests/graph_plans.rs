//! `graph plan`, which needs no cluster.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::{Process, ProcessOutput, tidings_command};

const PIPELINE: &str = r#"
[source.feed]
topics = ["quakes/#"]
rates = [{ per-second = 4, share = 0.8 }, { per-second = 8, share = 0.2 }]
[operator.energy]
use = "energy"
in = ["feed"]
cost = "100ms"
selectivity = 1.0
replicas = 2
[operator.rank]
use = "rank"
in = ["energy"]
cost = "100ms"
replicas = 2
[sink.out]
in = ["rank"]
topic = "energy"
"#;

fn plan(completeness: f64, flags: &str) -> ProcessOutput {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("quakes.toml");
    std::fs::write(&file, format!("completeness = {completeness}{PIPELINE}")).unwrap();
    let mut arguments = vec!["graph", "plan", file.to_str().unwrap()];
    arguments.extend(flags.split(' '));
    Process::start(tidings_command(folder.path(), &arguments)).wait()
}

#[test]
fn a_plan_has_its_cost_and_the_active_replicas_and_load_of_each_configuration() {
    let json = plan(0.6, "--hosts 2 --cpus 1 --json").succeeded();
    let json: Value = serde_json::from_str(&json).unwrap();
    assert!((json["completeness"].as_f64().unwrap() - 2.0 / 3.0).abs() < 1e-9, "{json}");
    let figures = ["cost", "static_cost", "lower_bound", "gap"].map(|key| json[key].as_f64());
    assert_eq!(figures, [1.6, 1.92, 1.6, 0.0].map(Some));
    let (low, peak) = (&json["configurations"][0], &json["configurations"][1]);
    assert_eq!(low["active"], json!({ "energy": [0, 1], "rank": [0, 1] }));
    assert_eq!(peak["active"], json!({ "energy": [0], "rank": [0] }));
    assert_eq!(peak["host_load"], json!({ "host-1": 0.8, "host-2": 0.8 }));

    let text = plan(0.6, "--hosts 2 --cpus 1").succeeded();
    assert!(text.contains("1.600 cores (1.920 with all replicas always on)"), "{text}");
}

#[test]
fn with_no_plan_the_exit_status_is_4_and_the_best_completeness_is_given() {
    let output = plan(0.7, "--hosts 2 --cpus 1 --json");
    let json: Value = serde_json::from_str(&output.stdout).unwrap();
    assert!((json["best_completeness"].as_f64().unwrap() - 2.0 / 3.0).abs() < 1e-9, "{json}");
    assert_eq!(json["proven"], true);
    output.exited_with(4, "the best is 0.6666, which is proven");
    plan(0.6, "--hosts 2 --cpus 0.5").exited_with(4, "needs 1.6 cores and 1 are free");
    plan(0.6, "--hosts 1 --cpus 8").exited_with(4, "needs 2 hosts");
    plan(0.6, "--hosts 2 --cpus nan").exited_with(2, "expected a number of cores");
}
