//! Each key's state, timers, join and window by count, against models that take one input at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::rig::{Rig, SECOND, done_inputs, input_at, keyed_plan};
use crate::plan::{Plan, Protocol};
use crate::policies::Consistency;
use crate::samples::OutputKind;
use crate::time::Time;

fn seconds_of(time: &Value) -> i64 {
    (time.as_str().unwrap().parse::<Time>().unwrap().0 / i128::from(SECOND)) as i64
}

/// A program that adds up the `n` of each key. An input may set timers, clear the state or fail. A timer
/// at a multiple of 3 seconds sets another, and one at a multiple of 11 fails.
fn add_up(request: &Value) -> Option<Value> {
    let (key, sum) = (&request["key"], request["state"].as_i64().unwrap_or(0));
    if request["request"] == "timer" {
        let time = seconds_of(&request["time"]);
        let mut answer = json!({ "outputs": [["timer", key, time, sum]], "state": sum + 100 });
        if time % 3 == 0 {
            answer["timers"] = json!([time + 2]);
        }
        return (time % 11 != 0).then_some(answer);
    }
    let input: Value = serde_json::from_str(request["payload"].as_str().unwrap()).unwrap();
    let n = input["n"].as_i64().unwrap();
    let state = if n == 0 { Value::Null } else { json!(sum + n) };
    let answer =
        json!({ "outputs": [["input", key, sum]], "state": state, "timers": input["timers"] });
    (n != 9).then_some(answer)
}

/// The states and timers of a stage that does one thing at a time.
#[derive(Default)]
struct Model {
    states: BTreeMap<String, Value>,
    timers: BTreeSet<(i64, String)>,
    results: Vec<String>,
    dead_letters: u64,
}

impl Model {
    fn call(&mut self, key: &str, mut request: Value) {
        request["key"] = key.into();
        request["state"] = self.states.get(key).cloned().unwrap_or_default();
        let Some(answer) = add_up(&request) else {
            self.dead_letters += 1;
            return;
        };
        self.results.push(answer["outputs"][0].to_string());
        self.states.insert(key.into(), answer["state"].clone());
        if let Some(timers) = answer["timers"].as_array() {
            self.timers.retain(|(_, other)| other != key);
            self.timers.extend(timers.iter().map(|time| (time.as_i64().unwrap(), key.into())));
        }
    }

    fn fire_through(&mut self, through: i64) {
        while let Some((time, key)) =
            self.timers.first().filter(|first| first.0 <= through).cloned()
        {
            self.timers.pop_first();
            self.call(&key, json!({ "request": "timer", "time": time.to_string() }));
        }
    }
}

#[test]
fn states_and_timers_equal_the_model_in_any_order_of_answers_wherever_the_stage_stops() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let (by_stamp, keys, lateness) = (rng.bool(), rng.u8(1..8), rng.i64(0..3));
        let mut time = 20;
        let inputs = Vec::from_iter((0..rng.usize(1..120)).map(|_| {
            time += rng.i64(0..3);
            let time = if by_stamp { time } else { time - rng.i64(0..6) };
            let timers = Vec::from_iter((0..rng.u8(..3)).map(|_| time + rng.i64(-4..15)));
            let timers = rng.bool().then_some(timers);
            json!({ "k": rng.u8(..keys), "t": time, "n": rng.u8(..10), "timers": timers })
        }));
        let mut model = Model::default();
        let mut due = i64::MIN;
        for input in &inputs {
            due = due.max(input["t"].as_i64().unwrap() - lateness);
            model.fire_through(due);
            model.call(&input["k"].to_string(), json!({ "payload": input.to_string() }));
            model.fire_through(due);
        }
        model.fire_through(model.timers.last().map_or(due, |last| last.0));

        let mut rig = Rig::new(Plan {
            time_field: (!by_stamp).then(|| "t".into()),
            lateness: Duration::from_secs(lateness as u64),
            ..keyed_plan()
        });
        let input = |number: usize| {
            input_at(inputs[number]["t"].as_u64().unwrap() * SECOND, "in/a", &inputs[number])
        };
        rig.run(inputs.len(), input, done_inputs, &add_up, &mut rng);
        rig.end(&add_up);
        assert_eq!(rig.stored.results(), model.results, "seed {seed}");
        assert_eq!(rig.stored.counts.dead_letters, model.dead_letters, "seed {seed}");
        let with_state = model.states.iter().filter(|(_, state)| !state.is_null());
        let kept = with_state.map(|(key, _)| key).chain(model.timers.iter().map(|(_, key)| key));
        let names = BTreeSet::from_iter(kept.map(|key| format!("s/{key}")));
        assert!(rig.stored.keys.keys().eq(&names), "seed {seed}");
    }
}

#[test]
fn each_key_has_its_own_join_and_window_wherever_the_stage_stops() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let join = rng.bool();
        let window = (!join || rng.bool()).then(|| rng.usize(1..5));
        let inputs = Vec::from_iter((0..rng.usize(1..80)).map(|number| {
            (["a", "b/1", "b/2"][rng.usize(..3)], json!({ "k": rng.u8(..4), "n": number }))
        }));
        let mut by_key: BTreeMap<String, (BTreeMap<&str, &Value>, Vec<Value>)> = BTreeMap::new();
        let mut wanted = Vec::new();
        for (topic, input) in &inputs {
            let (latest, rows) = by_key.entry(input["k"].to_string()).or_default();
            latest.insert(topic, input);
            if !join || (latest.contains_key("a") && latest.len() > 1) {
                rows.push(if join { json!(latest) } else { input.clone() });
                let last = |length: usize| json!(rows[rows.len().saturating_sub(length)..]);
                wanted.push(window.map_or(rows[rows.len() - 1].clone(), last).to_string());
            }
        }
        let patterns = vec!["a".into(), "b/+".into()];
        let mut rig =
            Rig::new(Plan { patterns, join, window, protocol: Protocol::Lines, ..keyed_plan() });
        let input = |number: usize| input_at(1, inputs[number].0, &inputs[number].1);
        rig.run(inputs.len(), input, done_inputs, &|row| Some(row.clone()), &mut rng);
        assert_eq!(rig.stored.results(), wanted, "seed {seed}");
    }
}

fn push_numbers(rig: &mut Rig, keys: impl Iterator<Item = u32>) {
    for key in keys {
        rig.push(input_at(1, "in/a", &json!({ "k": key, "n": 1 })));
        rig.settle(&add_up);
    }
}

#[test]
fn a_step_stores_only_the_keys_that_have_changed() {
    let mut rig = Rig::new(keyed_plan());
    push_numbers(&mut rig, 0..500);
    push_numbers(&mut rig, 7..8);
    assert_eq!((rig.stored.keys.len(), rig.stored.key_changes), (500, 501));
    assert!(rig.stored.state.unwrap().len() < 500);
}

#[test]
fn a_snapshot_stores_keys_and_outputs_together_at_its_interval() {
    let interval = Duration::from_secs(1);
    let mut rig = Rig::new(Plan { consistency: Consistency::Snapshot(interval), ..keyed_plan() });
    push_numbers(&mut rig, [1; 5].into_iter());
    assert_eq!(rig.stored.steps, 0);
    rig.now += interval;
    rig.settle(&add_up);
    assert_eq!((rig.stored.steps, rig.stored.key_changes, rig.stored.results().len()), (1, 1, 5));
}

#[test]
fn a_lazy_stage_gives_outputs_at_once_and_loses_only_the_state_since_its_interval() {
    let interval = Duration::from_secs(1);
    let mut rig = Rig::new(Plan { consistency: Consistency::Lazy(interval), ..keyed_plan() });
    push_numbers(&mut rig, [1; 3].into_iter());
    assert_eq!((rig.stored.results().len(), rig.stored.key_changes), (3, 0));
    rig.now += interval;
    rig.settle(&add_up);
    push_numbers(&mut rig, [1; 2].into_iter());
    rig.restart();
    push_numbers(&mut rig, 1..2);
    assert_eq!(
        rig.stored.results()[3..],
        [3, 4, 3].map(|sum| json!(["input", "1", sum]).to_string())
    );
}

#[test]
fn an_input_that_would_take_its_keys_window_over_the_limit_is_a_dead_letter_and_leaves_no_trace() {
    let mut rig = Rig::new(Plan { window: Some(3), protocol: Protocol::Lines, ..keyed_plan() });
    for length in [3000, 3000, 1] {
        rig.push(input_at(1, "in/a", &json!({ "k": 1, "x": "x".repeat(length) })));
    }
    rig.settle(&|rows| Some(rows.as_array().unwrap().len().into()));
    assert_eq!(rig.stored.results(), ["1", "2"]);
    assert_eq!(rig.stored.payloads(OutputKind::DeadLetter).len(), 1);
}
