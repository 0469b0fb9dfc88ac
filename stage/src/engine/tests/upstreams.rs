//! Time across operators: partitions that lag behind each other, and their reports of progress.

use std::collections::VecDeque;

use fastrand::Rng;
use serde_json::{Value, json};
use tidings_client::Timestamp;

use super::rig::{Rig, input_at, keyed_plan};
use super::windows::{describe, described, draw, model, payload};
use crate::plan::Plan;
use crate::policies::{Consistency, Destination, Upstream};
use crate::samples::{Input, Output, OutputKind};
use crate::template::TopicTemplate;

const EDGE: &str = "$graphs/g/a/b";

fn pass_on(request: &Value) -> Option<Value> {
    Some(json!([request["payload"]]))
}

/// What one of three partitions publishes on the edge for these inputs. It reports after a random few.
fn sender(partition: u32, inputs: &[Value], rng: &mut Rng) -> VecDeque<Output> {
    let edge = Destination::new(TopicTemplate::plain(EDGE));
    let destinations = vec![Destination { is_edge: true, reports_progress: true, ..edge }];
    let mut rig = Rig::new(Plan { destinations, partitions: 3, partition, ..keyed_plan() });
    for (index, input) in inputs.iter().enumerate() {
        rig.push(input_at(index as u64 + 1, "in/a", input));
        if index + 1 == inputs.len() || rng.u8(..10) == 0 {
            rig.pipeline().push_mark(Timestamp(index as u64 + 1));
            rig.settle(&pass_on);
        }
    }
    rig.stored.outputs.into()
}

#[test]
fn senders_that_lag_behind_each_other_change_no_window_and_make_nothing_late() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (plan, lateness, events) = draw(&mut rng);
        let (windows, late) = model(&events, plan.time_window.unwrap(), lateness);
        let inputs = Vec::from_iter((0..events.len()).map(|number| payload(&events, number)));
        let mut senders =
            Vec::from_iter((0..3).map(|partition| sender(partition, &inputs, &mut rng)));
        let mut rig = Rig::new(Plan {
            patterns: vec![EDGE.into()],
            upstreams: vec![Upstream { topic: EDGE.into(), partitions: 3, ended_at: None }],
            consistency: Consistency::Strong,
            ..plan
        });
        let mut reports = Vec::new();
        while senders.iter().any(|sender| !sender.is_empty()) {
            let sender = &mut senders[rng.usize(..3)];
            for output in sender.drain(..rng.usize(..40).min(sender.len())) {
                if output.kind == OutputKind::Progress {
                    reports.push(output.clone());
                }
                rig.push(Input::from_output(output));
            }
            rig.settle(&describe);
            if rng.u8(..4) == 0 {
                rig.restart();
            }
        }
        // A sender goes on reporting, which a new holder needs.
        for report in reports {
            rig.push(Input::from_output(report));
        }
        rig.end(&describe);
        assert_eq!(rig.stored.results(), described(&windows), "seed {seed}");
        assert_eq!(rig.stored.counts.late, late.len() as u64, "seed {seed}");
        assert!(rig.stored.keys.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_window_never_follows_a_report_that_covers_its_source_stamp() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (plan, _, events) = draw(&mut rng);
        let edge = Destination::new(TopicTemplate::plain(EDGE));
        let mut rig = Rig::new(Plan {
            destinations: vec![Destination { is_edge: true, reports_progress: true, ..edge }],
            time_field: plan.time_field.clone().filter(|_| rng.bool()),
            ..plan
        });
        for number in 0..events.len() {
            let source = (number as u64 + 1) * 500_000_000;
            rig.push(input_at(source, "in/a", &payload(&events, number)));
            rig.pipeline().push_mark(Timestamp(source + rng.u64(..500_000_000)));
            rig.settle(&describe);
        }
        rig.end(&describe);
        let mut reported = None;
        for input in rig.stored.outputs.into_iter().map(Input::from_output) {
            match input.progress() {
                Some((_, through)) => reported = Some(through),
                None => {
                    assert!(input.topic != EDGE || input.details.source > reported, "seed {seed}")
                }
            }
        }
        assert!(reported.is_some());
    }
}
