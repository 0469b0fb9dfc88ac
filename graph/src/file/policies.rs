//! Reads the options and policies of an operator or an edge, and refuses those that cannot go together.

use std::time::Duration;

use tidings_protocol::spelling;

use super::table::Table;
use super::tree::Node;
use super::values::{self, choice, period, whole};
use crate::limits;
use crate::model::Edge;
use crate::options::{
    Consistency, Delivery, Options, Protocol, Queue, QueueOrder, TimeWindow, WhenFull,
};

/// How often `snapshot` stores state, unless `snapshot-every` says otherwise.
const SNAPSHOT_EVERY: Duration = Duration::from_secs(1);
/// A stateless operator with an SLA can spread over this many agents, unless it gives `partitions`.
const PARTITIONS_FOR_SLA: u32 = 4;
/// The size of a queue that gives none.
const QUEUE_SIZE: u32 = 1000;

pub(super) const PROTOCOLS: &[(&str, Protocol)] =
    &[("lines", Protocol::Lines), ("json", Protocol::Json)];
const CONSISTENCIES: &[(&str, Consistency)] = &[
    ("strong", Consistency::Strong),
    ("snapshot", Consistency::Snapshot(SNAPSHOT_EVERY)),
    ("lazy", Consistency::Lazy),
];
const ORDERS: &[(&str, QueueOrder)] =
    &[("fifo", QueueOrder::Fifo), ("lifo", QueueOrder::Lifo), ("priority", QueueOrder::Priority)];
const WHEN_FULL: &[(&str, WhenFull)] = &[
    ("block", WhenFull::Block),
    ("drop-oldest", WhenFull::DropOldest),
    ("drop-newest", WhenFull::DropNewest),
];
const DELIVERIES: &[(&str, Delivery)] = &[
    ("exactly-once", Delivery::ExactlyOnce),
    ("at-least-once", Delivery::AtLeastOnce),
    ("at-most-once", Delivery::AtMostOnce),
    ("best-effort", Delivery::BestEffort),
];

/// Reads an edge's policies, and leaves its origin empty.
pub(super) fn read_edge_policies(table: &mut Table<'_>) -> Edge {
    if table.has("fallback") && !table.has("deadline") {
        table.complain(
            "fallback",
            "fallback is for samples that miss a deadline; add deadline = \"…\"",
        );
    }
    Edge {
        from: String::new(),
        delivery: table.get("delivery", choice(DELIVERIES)).unwrap_or_default(),
        deadline: table.get("deadline", period),
        fallback: table.get("fallback", values::topic),
    }
}

pub(super) fn read_options(table: &mut Table<'_>) -> Options {
    let mistakes = table.report().count();
    let defaults = Options::default();
    let mut options = Options {
        protocol: table.get("protocol", choice(PROTOCOLS)),
        filter: table.get("filter", values::filter),
        key: table.get("key", values::field),
        partitions: table.get("partitions", whole(1..=limits::PARTITIONS)).unwrap_or(1),
        join: table.get("join", values::boolean).unwrap_or(false),
        window: table.get("window", whole(1..=limits::INPUTS)),
        time_window: (table.get("tumble", period).map(TimeWindow::Tumble))
            .or(table.get("slide", slide))
            .or(table.get("session", period).map(TimeWindow::Session)),
        time: table.get("time", values::field),
        lateness: table.get("lateness", values::duration).unwrap_or_default(),
        max_ahead: table.get("max-ahead", values::duration).unwrap_or(defaults.max_ahead),
        checkpoint_every: table.get("checkpoint-every", values::duration),
        stall_timeout: table.get("stall-timeout", period).unwrap_or(defaults.stall_timeout),
        max_attempts: table
            .get("max-attempts", whole(1..=u32::MAX))
            .unwrap_or(defaults.max_attempts),
        sla: table.get("sla", period),
        max_workers: table.get("max-workers", whole(1..=limits::WORKERS)).unwrap_or(1),
        processing_cap: table.get("processing-cap", period),
        default_output: table
            .node("default")
            .map(|node| values::text(node).unwrap_or_else(|_| node.to_json())),
        consistency: table
            .get("consistency", choice(CONSISTENCIES))
            .unwrap_or(defaults.consistency),
        queue: read_queue(table),
    };
    if let (Some(every), Consistency::Snapshot(_)) =
        (table.get("snapshot-every", period), options.consistency)
    {
        options.consistency = Consistency::Snapshot(every);
    }
    // A value that is wrong counts as absent, which would make others seem to conflict.
    if table.report().count() == mistakes {
        for (applies, key, problem) in conflicts(&options, table) {
            if applies {
                table.complain(key, problem);
            }
        }
    }
    if options.sla.is_some() && !options.is_stateful() && !table.has("partitions") {
        options.partitions = PARTITIONS_FOR_SLA;
    }
    options
}

/// The rules on keys that go together: whether each is broken, the key to blame, and the message.
fn conflicts(options: &Options, table: &Table<'_>) -> Vec<(bool, &'static str, &'static str)> {
    let Options { sla, checkpoint_every, processing_cap, consistency, .. } = *options;
    let time_windows =
        Vec::from_iter(["tumble", "slide", "session"].into_iter().filter(|key| table.has(key)));
    let (has_key, has_time_window) = (options.key.is_some(), options.time_window.is_some());
    let has_checkpoints = checkpoint_every.is_some();
    let snapshot_every =
        if let Consistency::Snapshot(every) = consistency { Some(every) } else { None };
    vec![
        (
            time_windows.len() > 1,
            time_windows.last().copied().unwrap_or_default(),
            "tumble, slide and session cannot go together; keep one",
        ),
        (
            has_time_window && (options.join || options.window.is_some()),
            if options.join { "join" } else { "window" },
            "join and window cannot go with tumble, slide or session; use two operators",
        ),
        (
            table.has("max-ahead") && !table.has("time"),
            "max-ahead",
            "max-ahead limits event times, so it needs time; add that, or remove max-ahead",
        ),
        (
            !has_time_window && !has_key && (table.has("time") || table.has("lateness")),
            if table.has("time") { "time" } else { "lateness" },
            "time and lateness need tumble, slide or session, or a key with timers; add one",
        ),
        (
            options.partitions > 1 && !has_key && options.is_stateful(),
            "partitions",
            "partitions split the keys, so an operator with state needs a key for them; add one",
        ),
        (
            has_checkpoints && (has_key || has_time_window),
            "checkpoint-every",
            "checkpoint-every cannot go with a key or a window in time; let the program answer with each key's state",
        ),
        (
            has_checkpoints && options.max_workers > 1,
            "max-workers",
            "a program with checkpoints sees every input, so it has one worker; remove max-workers",
        ),
        (
            sla.is_some() && sla <= checkpoint_every,
            "sla",
            "outputs wait for a checkpoint, so make sla longer than checkpoint-every",
        ),
        (
            sla.is_some() && sla <= snapshot_every,
            "sla",
            "outputs wait for a snapshot, so make sla longer than snapshot-every, which is 1s by default",
        ),
        (
            table.has("max-workers") && sla.is_none(),
            "max-workers",
            "workers are added only to keep an SLA; add sla = \"…\"",
        ),
        (
            table.has("default") && processing_cap.is_none(),
            "default",
            "default is the output for an input that takes too long; add processing-cap = \"…\"",
        ),
        (
            processing_cap.is_some_and(|cap| cap >= options.stall_timeout),
            "processing-cap",
            "make processing-cap shorter than stall-timeout, which is 10s by default",
        ),
        (
            table.has("snapshot-every") && snapshot_every.is_none(),
            "snapshot-every",
            "snapshot-every needs consistency = \"snapshot\"",
        ),
        (
            has_time_window && options.queue.is_some_and(|queue| queue.order != QueueOrder::Fifo),
            "queue",
            "a window in time takes its inputs in order, so make the order of its queue \"fifo\"",
        ),
    ]
}

fn slide(node: &Node) -> Result<TimeWindow, String> {
    let text = values::text(node)?;
    let (length, step) =
        text.split_once('/').ok_or("write it as LENGTH/STEP, such as \"1m/10s\"")?;
    let (length, step) = (spelling::duration(length.trim())?, spelling::duration(step.trim())?);
    if step.is_zero() || step > length {
        return Err("in LENGTH/STEP, the step must be above zero and at most the length".into());
    }
    if length > step * limits::OVERLAPPING_WINDOWS {
        let limit = limits::OVERLAPPING_WINDOWS;
        return Err(format!("an input may be in at most {limit} windows; give it a longer step"));
    }
    Ok(TimeWindow::Slide { length, step })
}

fn read_queue(operator: &mut Table<'_>) -> Option<Queue> {
    let node = operator.node("queue")?;
    let mut table =
        Table::open(format!("the queue of {}", operator.subject()), node, operator.report())?;
    let queue = Queue {
        size: table.get("size", whole(1..=limits::INPUTS)).unwrap_or(QUEUE_SIZE),
        order: table.get("order", choice(ORDERS)).unwrap_or(QueueOrder::Fifo),
        when_full: table.get("when-full", choice(WHEN_FULL)).unwrap_or(WhenFull::Block),
    };
    table.finish();
    Some(queue)
}
