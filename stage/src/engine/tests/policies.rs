//! The policies that act on workers, with shell scripts as the programs.

use std::time::Duration;

use tidings_client::{Error, Priority};

use crate::cpu_gate::CpuGate;
use crate::engine::Engine;
use crate::keyed::Keys;
use crate::measurements::Counts;
use crate::offline::run_offline;
use crate::plan::{Log, Plan, Protocol};
use crate::policies::{Consistency, Destination, ProcessingCap};
use crate::samples::{Input, Output, StepContents};
use crate::template::TopicTemplate;

const ECHO: &str = "while read -r line; do echo \"$line\"; done";

fn plan_for(script: &str) -> Plan {
    let command = vec!["/bin/sh".into(), "-c".into(), script.into()];
    let destinations = vec![Destination::new(TopicTemplate::plain("out"))];
    Plan { destinations, ..Plan::new("s", command, Log::new(|_| {})) }
}

async fn run(plan: Plan, payloads: &[&str]) -> (Vec<Output>, Counts) {
    let (mut payloads, mut outputs) = (payloads.iter(), Vec::new());
    let next = async || Ok::<_, Error>(payloads.next().map(|&payload| Input::new("in", payload)));
    let on_output = |output| {
        outputs.push(output);
        Ok(())
    };
    let counts = run_offline(plan, next, on_output).await.unwrap();
    (outputs, counts)
}

fn payloads(outputs: &[Output]) -> Vec<&str> {
    outputs.iter().map(|output| str::from_utf8(&output.payload).unwrap()).collect()
}

/// Gives the engine one more turn of its loop.
async fn turn(engine: &mut Engine) -> Option<StepContents> {
    engine.advance().unwrap();
    if let Some(report) = engine.wait().await {
        engine.handle(report).await;
    }
    engine.take_step()
}

async fn next_step(engine: &mut Engine) -> StepContents {
    loop {
        if let Some(step) = turn(engine).await {
            return step;
        }
    }
}

#[tokio::test]
async fn an_input_over_the_cap_yields_the_default_though_a_slow_start_does_not() {
    let script = "/bin/sleep 0.7; while read -r line; do [ $line = slow ] && /bin/sleep 60; echo $line; done";
    let cap = ProcessingCap { limit: Duration::from_millis(500), default: Some("late".into()) };
    let (outputs, counts) =
        run(Plan { cap: Some(cap), ..plan_for(script) }, &["1", "slow", "2"]).await;
    assert_eq!((payloads(&outputs), counts.capped), (vec!["1", "late", "2"], 1));
    assert_eq!(outputs[1].attributes.text("tidings-path"), Some("default"));
}

#[tokio::test]
async fn each_destination_gets_each_output_with_its_own_topic_and_qos() {
    let sink = Destination::new(TopicTemplate::parse("by/{zone}/{id}").unwrap());
    let sink = Destination { retain: true, priority: Some(Priority::HIGHEST), ..sink };
    let mut plan = plan_for(r#"while read -r line; do echo '{"zone": "a/b"}'; done"#);
    plan.destinations.push(sink);
    let (outputs, counts) = run(plan, &[r#"{"id": 7, "zone": "c"}"#, "{}"]).await;
    let routes = outputs.iter().map(|it| (it.topic.as_str(), it.retain, it.priority.level()));
    let wanted = [("out", false, 4), ("by/a%2Fb/7", true, 9), ("$dead/s", false, 4)];
    assert_eq!(Vec::from_iter(routes), wanted);
    assert_eq!((counts.inputs, counts.outputs, counts.outputs_by_destination), (2, 1, vec![1, 1]));
}

#[tokio::test]
async fn a_stage_with_no_program_passes_its_inputs_on() {
    let (outputs, _) = run(Plan { paths: vec![Vec::new()], ..plan_for("") }, &["a\nb", ""]).await;
    assert_eq!(payloads(&outputs), ["a\nb", ""]);
}

#[tokio::test]
async fn no_job_is_given_out_until_the_gate_grants_a_turn_and_an_idle_worker_gives_it_back() {
    let gate = CpuGate::new(1.0);
    let taken = gate.turn(Priority::NORMAL).await;
    let mut engine = Engine::new(Plan { cpu_gate: Some(gate.clone()), ..plan_for(ECHO) });
    engine.begin(None, Keys::default()).unwrap();
    engine.push(Input::new("in", "1")).unwrap();
    while engine.load().gate_wait < Duration::from_millis(100) {
        assert!(turn(&mut engine).await.is_none());
    }
    drop(taken);
    assert_eq!(payloads(&next_step(&mut engine).await.outputs), ["1"]);
    engine.advance().unwrap();
    tokio::time::timeout(Duration::from_secs(30), gate.turn(Priority::LOWEST)).await.unwrap();
}

#[tokio::test]
async fn a_lazy_program_has_its_outputs_stored_before_its_next_checkpoint() {
    let hour = Duration::from_secs(3600);
    let script = r#"n=0; while read -r line; do case $line in
        *checkpoint*) echo $n ;; *) n=$((n + 1)); echo "[$n]" ;; esac; done"#;
    let mut engine = Engine::new(Plan {
        protocol: Protocol::Json,
        checkpoint_every: Some(hour),
        consistency: Consistency::Lazy(hour),
        ..plan_for(script)
    });
    engine.begin(None, Keys::default()).unwrap();
    for count in ["1", "2", "3"] {
        engine.push(Input::new("in", "x")).unwrap();
        let step = next_step(&mut engine).await;
        assert_eq!((payloads(&step.outputs), step.state), (vec![count], None));
    }
    let state = String::from_utf8(engine.flush_step().unwrap().state.unwrap()).unwrap();
    assert!(state.ends_with(r#""program":[1]}"#), "{state}");
}
