//! The queue's orders, what it sheds, and deadlines.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::rig::{Rig, input_at, keyed_plan};
use crate::plan::{Plan, Protocol};
use crate::policies::{InputEdge, Queue, QueueOrder, WhenFull};
use crate::samples::OutputKind;

fn echo(request: &Value) -> Option<Value> {
    Some(request.clone())
}

fn plain_plan() -> Plan {
    Plan { key: None, protocol: Protocol::Lines, ..keyed_plan() }
}

#[test]
fn a_queue_gives_and_sheds_what_the_model_does_and_one_that_reorders_survives_any_stop() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let order = [QueueOrder::Fifo, QueueOrder::Lifo, QueueOrder::Priority][rng.usize(..3)];
        let when_full =
            [WhenFull::Wait, WhenFull::DropOldest, WhenFull::DropNewest][rng.usize(..3)];
        let size = rng.usize(1..6);
        let mut rig =
            Rig::new(Plan { queue: Some(Queue { size, order, when_full }), ..plain_plan() });
        // Each waiting input's number, and its priority if the queue goes by that.
        let mut waiting: Vec<(u32, u8)> = Vec::new();
        let (mut wanted, mut shed) = (Vec::new(), 0);
        for number in 0..100 {
            assert_eq!(rig.has_room(), when_full != WhenFull::Wait || waiting.len() < size);
            if rig.has_room() && rng.u8(..3) > 0 {
                let priority = rng.u8(..3);
                let mut input = input_at(1, "in/a", &json!(number));
                input.details.priority = priority.try_into().unwrap();
                rig.push(input);
                waiting.push((number, if order == QueueOrder::Priority { priority } else { 0 }));
                if waiting.len() > size {
                    let lowest = waiting.iter().map(|input| input.1).min().unwrap();
                    let mut places = (0..waiting.len()).filter(|&at| waiting[at].1 == lowest);
                    let is_oldest = when_full == WhenFull::DropOldest;
                    let victim = if is_oldest { places.next() } else { places.next_back() };
                    waiting.remove(victim.unwrap());
                    shed += 1;
                }
            } else if let Some(highest) = waiting.iter().map(|input| input.1).max() {
                let first = waiting.iter().position(|input| input.1 == highest).unwrap();
                let next = if order == QueueOrder::Lifo { waiting.len() - 1 } else { first };
                wanted.push(waiting.remove(next).0.to_string());
                assert!(rig.send(), "seed {seed}");
                rig.answer(0, &echo);
            }
            while rig.store() {}
            if order != QueueOrder::Fifo && rng.u8(..5) == 0 {
                rig.restart();
            }
        }
        assert_eq!((rig.stored.results(), rig.stored.counts.shed), (wanted, shed), "seed {seed}");
        rig.settle(&echo);
        assert!(rig.stored.keys.is_empty(), "seed {seed}");
    }
}

#[test]
fn an_input_that_misses_its_deadline_while_it_waits_is_rerouted_or_dropped_and_counted() {
    let edge = |from: &str, fallback: Option<&str>| InputEdge {
        from: from.into(),
        patterns: vec![format!("in/{from}")],
        deadline: Some(Duration::from_secs(60)),
        fallback: fallback.map(Into::into),
        ..InputEdge::default()
    };
    let mut rig =
        Rig::new(Plan { edges: vec![edge("a", Some("slow")), edge("b", None)], ..plain_plan() });
    for (number, topic) in ["in/a", "in/a", "in/b", "in/b"].into_iter().enumerate() {
        rig.push(input_at(1, topic, &json!(number)));
    }
    assert!(rig.send());
    rig.now += Duration::from_secs(120);
    rig.settle(&echo);
    assert_eq!([rig.stored.results(), rig.stored.payloads(OutputKind::Expired)], [["0"], ["1"]]);
    let counts = &rig.stored.counts;
    assert_eq!([&counts.inputs_by_edge, &counts.expired_by_edge], [&[2, 2], &[1, 2]]);
    assert_eq!(rig.stored.outputs[1].topic, "slow");
}
