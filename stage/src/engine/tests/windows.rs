//! Windows in time, against a model that keeps every window as a list and looks at all of them each time.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tidings_client::Timestamp;

use super::rig::{Rig, SECOND, done_inputs, input_at, keyed_plan};
use crate::plan::Plan;
use crate::policies::{Consistency, TimeWindow};
use crate::samples::OutputKind;
use crate::time::Time;

/// An input's key and its time in seconds. Its number is its index.
pub type Event = (u8, i64);

/// A window: its end, its key, its start, and the times and numbers of its inputs.
type Window = (i64, u8, i64, Vec<(i64, usize)>);

/// The closed windows in order, and the numbers of the late inputs.
pub fn model(events: &[Event], kind: TimeWindow, lateness: i64) -> (Vec<Window>, Vec<usize>) {
    let (mut windows, mut late) = (Vec::<Window>::new(), Vec::new());
    let mut closed = i64::MIN;
    for (number, &(key, time)) in events.iter().enumerate() {
        closed = closed.max(time - lateness);
        let mut is_late = true;
        let (size, step) = match kind {
            TimeWindow::Tumble(size) => (size.as_secs() as i64, size.as_secs() as i64),
            TimeWindow::Slide { size, step } => (size.as_secs() as i64, step.as_secs() as i64),
            TimeWindow::Session(gap) => {
                let mut session = (time + gap.as_secs() as i64, key, time, vec![(time, number)]);
                let own_end = session.0;
                let overlaps =
                    |it: &mut Window| it.1 == key && it.0 > closed && it.2 < own_end && it.0 > time;
                for (end, _, start, inputs) in windows.extract_if(.., overlaps) {
                    (session.0, session.2) = (session.0.max(end), session.2.min(start));
                    session.3.extend(inputs);
                }
                if session.0 > closed {
                    windows.push(session)
                } else {
                    late.push(number)
                }
                continue;
            }
        };
        for start in (time - size + 1..=time).filter(|start| start.rem_euclid(step) == 0) {
            if start + size > closed {
                is_late = false;
                match windows.iter_mut().find(|it| (it.1, it.2) == (key, start)) {
                    Some(window) => window.3.push((time, number)),
                    None => windows.push((start + size, key, start, vec![(time, number)])),
                }
            }
        }
        if is_late {
            late.push(number);
        }
    }
    for window in &mut windows {
        window.3.sort_unstable();
    }
    windows.sort();
    (windows, late)
}

/// What [`describe`] answers for these windows.
pub fn described(windows: &[Window]) -> Vec<String> {
    let text = |seconds: i64| Time(i128::from(seconds) * i128::from(SECOND)).to_string();
    let describe = |(end, key, start, inputs): &Window| {
        let numbers = Vec::from_iter(inputs.iter().map(|(_, number)| number));
        json!([key.to_string(), text(*start), text(*end), numbers]).to_string()
    };
    windows.iter().map(describe).collect()
}

fn numbers_in(request: &Value) -> Vec<u64> {
    let inputs: Vec<Value> = serde_json::from_str(request["payload"].as_str().unwrap()).unwrap();
    inputs.iter().map(|input| input["n"].as_u64().unwrap()).collect()
}

/// A program that answers with a window's key, its bounds and the numbers of its inputs.
pub fn describe(request: &Value) -> Option<Value> {
    let window = &request["window"];
    Some(json!([[request["key"], window["start"], window["end"], numbers_in(request)]]))
}

pub fn payload(events: &[Event], number: usize) -> Value {
    json!({ "k": events[number].0, "t": events[number].1, "n": number })
}

/// A stage with random windows in event time, its lateness in seconds, and inputs that are out of order.
pub fn draw(rng: &mut Rng) -> (Plan, i64, Vec<Event>) {
    let (size, lateness) = (rng.u64(1..12), rng.i64(0..8));
    let (step, size) = (Duration::from_secs(rng.u64(1..=size)), Duration::from_secs(size));
    let kinds =
        [TimeWindow::Tumble(size), TimeWindow::Slide { size, step }, TimeWindow::Session(step)];
    let snapshot = Consistency::Snapshot(Duration::from_millis(30));
    let plan = Plan {
        time_window: Some(kinds[rng.usize(..3)]),
        time_field: Some("t".into()),
        lateness: Duration::from_secs(lateness as u64),
        consistency: if rng.u8(..4) == 0 { snapshot } else { Consistency::Strong },
        ..keyed_plan()
    };
    let (keys, disorder) = (rng.u8(1..10), rng.i64(1..25));
    let mut time = -30;
    let events = (0..rng.usize(1..150)).map(|_| {
        time += if rng.u8(..30) == 0 { 40 } else { rng.i64(0..2) };
        (rng.u8(..keys), time - rng.i64(0..disorder))
    });
    (plan, lateness, events.collect())
}

#[test]
fn windows_late_inputs_and_dead_letters_equal_the_model_wherever_the_stage_stops() {
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let (plan, lateness, events) = draw(&mut rng);
        let (windows, late) = model(&events, plan.time_window.unwrap(), lateness);
        let poison = rng.usize(..2 * events.len());
        let program = |request: &Value| {
            describe(request).filter(|_| !numbers_in(request).contains(&(poison as u64)))
        };
        let mut rig = Rig::new(plan);
        let input = |number: usize| input_at(number as u64 + 1, "in/a", &payload(&events, number));
        rig.run(events.len(), input, done_inputs, &program, &mut rng);
        rig.end(&program);

        let (dead, good): (Vec<_>, Vec<_>) =
            windows.into_iter().partition(|window| window.3.iter().any(|input| input.1 == poison));
        let payloads = |numbers: Vec<usize>| {
            Vec::from_iter(numbers.into_iter().map(|number| payload(&events, number).to_string()))
        };
        let dead = dead.iter().flat_map(|window| &window.3).map(|input| input.1).collect();
        assert_eq!(rig.stored.results(), described(&good), "seed {seed}");
        assert_eq!(rig.stored.payloads(OutputKind::Late), payloads(late), "seed {seed}");
        assert_eq!(rig.stored.payloads(OutputKind::DeadLetter), payloads(dead), "seed {seed}");
        assert!(rig.stored.keys.is_empty(), "seed {seed}");
    }
}

#[test]
fn partitions_together_give_the_windows_and_late_inputs_of_one() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (plan, lateness, events) = draw(&mut rng);
        let (windows, late) = model(&events, plan.time_window.unwrap(), lateness);
        let (mut results, mut late_count) = (Vec::new(), 0);
        for partition in 0..3 {
            let mut rig = Rig::new(Plan { partitions: 3, partition, ..plan.clone() });
            for number in 0..events.len() {
                rig.push(input_at(number as u64 + 1, "in/a", &payload(&events, number)));
            }
            rig.end(&describe);
            results.extend(rig.stored.results());
            late_count += rig.stored.counts.late;
        }
        let mut wanted = described(&windows);
        results.sort();
        wanted.sort();
        assert_eq!((results, late_count), (wanted, late.len() as u64), "seed {seed}");
    }
}

#[test]
fn very_many_windows_close_at_one_mark_across_steps_exactly_once() {
    let window = Some(TimeWindow::Tumble(Duration::from_secs(60)));
    let mut rig = Rig::new(Plan { time_window: window, max_line_bytes: 4 << 20, ..keyed_plan() });
    for number in 0..20_000 {
        rig.push(input_at(
            number + 1,
            "in/a",
            &json!({ "k": format!("{number:05}"), "n": number }),
        ));
        if !rig.has_room() {
            rig.settle(&describe);
        }
    }
    rig.settle(&describe);
    assert_eq!(rig.stored.key_changes, 20_000, "each input is stored once");
    assert_eq!(rig.pipeline().wanted_mark(), Some(Timestamp(60 * SECOND)));
    rig.pipeline().push_mark(Timestamp(60 * SECOND));
    let steps_before = rig.stored.steps;
    while !rig.stored.keys.is_empty() {
        for _ in 0..1000 {
            if rig.send() {
                rig.answer(0, &describe);
            }
        }
        assert!(rig.store());
        rig.restart();
    }
    let numbers = rig
        .stored
        .results()
        .into_iter()
        .map(|result| serde_json::from_str::<Value>(&result).unwrap()[3][0].as_u64().unwrap());
    assert!(numbers.eq(0..20_000));
    assert!(rig.stored.steps > steps_before + 5);
}

#[test]
fn every_input_of_a_window_over_its_limit_becomes_a_dead_letter() {
    let window = Some(TimeWindow::Session(Duration::from_secs(1)));
    let mut rig = Rig::new(Plan { time_window: window, ..keyed_plan() });
    for number in 0..100 {
        rig.push(input_at(
            number + 1,
            "in/a",
            &json!({ "k": 1, "n": number, "x": "x".repeat(700) }),
        ));
    }
    rig.end(&describe);
    assert_eq!((rig.stored.results().len(), rig.stored.counts.dead_letters), (0, 100));
    let reason = rig.stored.outputs[99].attributes.text("tidings-reason").unwrap();
    assert!(reason.contains("its window has over 65536 bytes"), "{reason}");
}
