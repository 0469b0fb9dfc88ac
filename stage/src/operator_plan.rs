//! Turns an operator of a graph into the plan of its stage.

use std::ffi::OsString;
use std::time::Duration;

use tidings_graph as graph;
use tidings_graph::{Delivery, Graph, Inlet, Operator, Outlet, Wiring};

use crate::operators::Repository;
use crate::plan::{Log, Plan, Protocol};
use crate::policies::{
    Consistency, Destination, InputEdge, ProcessingCap, Queue, QueueOrder, TimeWindow, Upstream,
    WhenFull,
};
use crate::template::TopicTemplate;

/// How often a `lazy` operator stores its state.
const LAZY_EVERY: Duration = Duration::from_secs(5);

/// The checked plan of one of the graph's operators, with its program from `repository`.
///
/// The plan's edges and destinations are in the order of the operator's [`Wiring`], which also has the
/// filter of its subscription. A caller with a cluster adds its client, its limits and its gate.
pub fn operator_plan(
    graph: &Graph,
    operator: &Operator,
    repository: &Repository,
    log: Log,
) -> Result<Plan, String> {
    let (options, wiring) = (&operator.options, Wiring::of(graph, operator));
    let mut plan = Plan {
        patterns: wiring.patterns(),
        destinations: wiring.outlets.iter().map(destination).collect::<Result<_, _>>()?,
        edges: wiring.inlets.iter().map(|inlet| input_edge(graph, inlet)).collect(),
        upstreams: wiring
            .inlets
            .iter()
            .filter(|_| wiring.gets_progress)
            .filter_map(upstream)
            .collect(),
        priority: operator.priority,
        key: options.key.clone(),
        partitions: options.partitions,
        join: options.join,
        window: options.window.map(|count| count as usize),
        time_window: options.time_window.map(time_window),
        time_field: options.time.clone(),
        lateness: options.lateness,
        max_ahead: options.max_ahead,
        checkpoint_every: options.checkpoint_every,
        stall_timeout: options.stall_timeout,
        sla: options.sla,
        max_workers: options.max_workers as usize,
        consistency: match options.consistency {
            graph::Consistency::Strong => Consistency::Strong,
            graph::Consistency::Snapshot(every) => Consistency::Snapshot(every),
            graph::Consistency::Lazy => Consistency::Lazy(LAZY_EVERY),
        },
        cap: options.processing_cap.map(|limit| ProcessingCap {
            limit,
            default: options.default_output.clone().map(String::into_bytes),
        }),
        queue: options.queue.map(queue),
        ..Plan::new(graph.stage_name(&operator.name), Vec::new(), log)
    };
    if let Some(name) = &operator.uses {
        let folder = repository.directory();
        let definition = repository.definitions().get(name).ok_or_else(|| {
            format!("the operators folder {} does not define {name:?}", folder.display())
        })?;
        let invocation = definition.invoke(&operator.parameters, options)?;
        let in_folder = |command: Vec<String>| {
            let mut words = Vec::from_iter(command.into_iter().map(OsString::from));
            // Systems differ on whether a relative program is found before or after the change of folder.
            if let Some(program) =
                words.first_mut().filter(|it| it.as_encoded_bytes().contains(&b'/'))
            {
                *program = folder.join(&*program).into();
            }
            words
        };
        plan.paths = invocation.paths.into_iter().map(in_folder).collect();
        plan.directory = Some(folder.to_owned());
        plan.environment = invocation
            .environment
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        plan.protocol = match invocation.protocol {
            graph::Protocol::Lines => Protocol::Lines,
            graph::Protocol::Json => Protocol::Json,
        };
    }
    plan.max_attempts = options.max_attempts.max(plan.paths.len() as u32);
    plan.check()?;
    Ok(plan)
}

fn destination(outlet: &Outlet) -> Result<Destination, String> {
    Ok(Destination {
        retain: outlet.retain,
        priority: outlet.priority,
        reliability: outlet.reliability,
        is_edge: !outlet.is_sink,
        reports_progress: outlet.needs_progress,
        ..Destination::new(TopicTemplate::parse(&outlet.topic)?)
    })
}

fn input_edge(graph: &Graph, Inlet { edge, patterns, .. }: &Inlet) -> InputEdge {
    InputEdge {
        from: edge.from.clone(),
        patterns: patterns.clone(),
        is_at_most_once: edge.delivery == Delivery::AtMostOnce,
        deadline: edge.deadline,
        fallback: edge.fallback.clone(),
        filter: graph.source(&edge.from).and_then(|source| source.filter.clone()),
        ..InputEdge::default()
    }
}

fn upstream(inlet: &Inlet) -> Option<Upstream> {
    Some(Upstream {
        topic: inlet.patterns.first()?.clone(),
        partitions: inlet.upstream_partitions?,
        ended_at: None,
    })
}

fn time_window(window: graph::TimeWindow) -> TimeWindow {
    match window {
        graph::TimeWindow::Tumble(size) => TimeWindow::Tumble(size),
        graph::TimeWindow::Slide { length, step } => TimeWindow::Slide { size: length, step },
        graph::TimeWindow::Session(gap) => TimeWindow::Session(gap),
    }
}

fn queue(queue: graph::Queue) -> Queue {
    Queue {
        size: queue.size as usize,
        order: match queue.order {
            graph::QueueOrder::Fifo => QueueOrder::Fifo,
            graph::QueueOrder::Lifo => QueueOrder::Lifo,
            graph::QueueOrder::Priority => QueueOrder::Priority,
        },
        when_full: match queue.when_full {
            graph::WhenFull::Block => WhenFull::Wait,
            graph::WhenFull::DropOldest => WhenFull::DropOldest,
            graph::WhenFull::DropNewest => WhenFull::DropNewest,
        },
    }
}
