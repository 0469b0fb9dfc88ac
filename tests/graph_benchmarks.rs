//! `tidings bench graphs --quick`: each part runs, audits its outputs, and reports its figures.

use serde_json::{Value, json};

use crate::rig::{Process, tidings_command};

/// The report of one part, from a run that has succeeded.
fn quick_run(part: &str) -> Value {
    let home = tempfile::TempDir::new().unwrap();
    let line = ["bench", "graphs", "--part", part, "--quick", "--json"];
    let output = Process::start(tidings_command(home.path(), &line)).wait().succeeded();
    serde_json::from_str::<Value>(&output).unwrap()[part].take()
}

/// Asserts that a run had this many sinks, and that each gave exactly one right output for each input.
fn assert_exact(run: &Value, sinks: usize) {
    let audits = run["audits"].as_array().unwrap();
    assert_eq!(audits.len(), sinks, "{run}");
    for audit in audits {
        assert!(audit["published"].as_u64() > Some(0), "{audit}");
        assert_eq!(audit["delivered"], audit["published"], "{audit}");
        assert_eq!(["lost", "wrong_totals"].map(|count| audit[count].as_u64()), [Some(0); 2]);
    }
}

#[test]
fn killing_agents_times_both_kinds_of_operator_and_keeps_every_total() {
    let run = quick_run("takeover");
    assert_exact(&run, 4);
    assert_eq!(run["kills"].as_array().unwrap().len(), 2);
    for kind in ["hot", "unreplicated"] {
        assert!(run[kind]["worst_ms"].as_f64() > Some(0.0), "{run}");
    }
}

#[test]
fn a_stage_is_timed_with_few_keys_and_with_many() {
    let run = quick_run("keys");
    for (size, keys) in [("few", 1000), ("many", 3000)] {
        assert_exact(&run[size], 1);
        assert_eq!(run[size]["keys"], keys);
        assert!(run[size]["peak_stage_bytes"].as_u64() > Some(0), "{run}");
    }
    assert!(run["ratio"].is_number(), "{run}");
}

#[test]
fn an_overloaded_operator_starts_on_one_agent_and_loses_nothing() {
    let run = quick_run("scaling");
    assert_exact(&run, 1);
    assert_eq!(run["moves"][0]["agents"], 1, "{run}");
    assert!(run["p99_ms"]["before"].is_number() && run["p99_ms"]["during"].is_number(), "{run}");
}

#[test]
fn five_ways_to_replicate_give_the_same_outputs() {
    let run = quick_run("replicas");
    let variants = run["variants"].as_array().unwrap();
    let promises = variants.iter().map(|variant| &variant["promised_completeness"]);
    assert_eq!(json!(Vec::from_iter(promises)), json!([null, null, 0.5, 0.6, 0.7]));
    for variant in variants {
        assert_exact(variant, 2);
        assert!(variant["cores"].as_f64() > Some(0.0), "{variant}");
    }
    assert_eq!(variants[0]["measured_completeness"], 0.0);
    assert!(variants[1]["measured_completeness"].as_f64() > Some(0.0), "{run}");
}
