//! One agent's copy of one operator: a stage that is started again whenever it fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidings_client::{Attributes, Client, Error, Timestamp};
use tidings_graph::Wiring;
use tidings_graph::documents::{CopyReport, Documents, Spec, Task, spec_key};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::bucket::{REQUEST_TIMEOUT, bucket};
use crate::cpu_gate::CpuGate;
use crate::live::{Assignment, Control, Measurements, Role, Source, run_controlled};
use crate::operator_plan::operator_plan;
use crate::operators::Repository;
use crate::plan::{Log, Plan};
use crate::samples::EDGE_PREFIX;

/// The pause before a stage is started again, which doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A stage that has run this long since a failure has got over it.
const RECOVERY: Duration = Duration::from_secs(10);
/// Changes fence stages in the normal course, so only this many fences in a row are an error.
const MAX_FENCES: u32 = 5;

/// What all the copies on an agent share.
pub struct AgentContext {
    pub client: Client,
    /// The agent's name.
    pub name: String,
    pub repository: Repository,
    pub gate: CpuGate,
    pub log: Log,
}

/// A stage's last failure and message.
#[derive(Default)]
struct StageMessages {
    failure: Option<(Instant, Error)>,
    last_message: Option<String>,
}

pub struct OperatorCopy {
    identity: String,
    wiring: Wiring,
    control: Control,
    is_assigned: bool,
    /// Whether the spec still has the operator as this copy runs it.
    is_current: bool,
    is_stopping: watch::Sender<bool>,
    messages: watch::Sender<StageMessages>,
    /// The one task that runs the stage. It is empty once that has ended.
    running: JoinSet<()>,
}

impl OperatorCopy {
    pub fn start(
        context: &Arc<AgentContext>,
        spec: &Spec,
        task: &Task<'_>,
        assignments: BTreeMap<u32, Assignment>,
    ) -> Self {
        let (messages, is_stopping) =
            (watch::Sender::<StageMessages>::default(), watch::Sender::new(false));
        let log = {
            let (log, messages) = (context.log.clone(), messages.clone());
            let stage = task.graph.stage_name(&task.operator.name);
            Log::new(move |message| {
                if !message.is_empty() {
                    log(&format!("{stage}: {message}"));
                    messages.send_modify(|messages| {
                        messages.last_message = Some(format!("{message:.300}"))
                    });
                }
            })
        };
        let (wiring, control) =
            (Wiring::of(&task.graph, &task.operator), Control::new(assignments));
        let restarter = Restarter {
            client: context.client.clone(),
            graph: spec.graph.name.clone(),
            operator: task.operator.name.clone(),
            identity: task.identity.clone(),
            plan: stage_plan(context, spec, task, log.clone()),
            filter: wiring.filter.clone(),
            since: task.since,
            control: control.clone(),
            is_stopping: is_stopping.subscribe(),
            messages: messages.clone(),
            log,
        };
        let mut running = JoinSet::new();
        running.spawn(restarter.run());
        let identity = task.identity.clone();
        Self {
            identity,
            wiring,
            control,
            is_assigned: true,
            is_current: true,
            is_stopping,
            messages,
            running,
        }
    }

    /// Stops the copy unless it runs what `task` says.
    pub fn stop_unless(&mut self, task: Option<&Task<'_>>) {
        if task.is_none_or(|task| task.identity != self.identity) {
            self.is_current = false;
            self.stop();
        }
    }

    /// Gives the copy its partitions. With none, it ends once it has handed over those that it holds.
    pub fn assign(&mut self, assignments: BTreeMap<u32, Assignment>) {
        self.is_assigned = !assignments.is_empty();
        self.control.assign(assignments);
    }

    /// Has the copy store its last steps and leave its groups.
    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
        self.control.stop();
    }

    /// Stops a copy that has handed everything over, and returns whether the copy has ended.
    pub fn poll_end(&mut self) -> bool {
        if !self.is_assigned && self.control.measurements().total().role == Role::Absent {
            self.stop();
        }
        self.running.try_join_next();
        self.running.is_empty()
    }

    pub fn measurements(&self) -> (Measurements, &Wiring) {
        (self.control.measurements(), &self.wiring)
    }

    /// Adds how the copy stands to its measured `report`.
    pub fn describe(&self, report: &mut CopyReport, now: Instant) {
        let has_joined = self.control.measurements().total().role > Role::Loading;
        // A stage whose program breaks the protocol joins again each time, so that failure shows for longer.
        let is_over = |(at, error): &mut (Instant, Error)| {
            has_joined && (!matches!(error, Error::Failed(_)) || now - *at > RECOVERY)
        };
        self.messages.send_modify(|messages| drop(messages.failure.take_if(is_over)));
        let messages = self.messages.borrow();
        (report.is_present, report.is_current) = (true, self.is_current);
        report.error = messages.failure.as_ref().map(|(_, error)| error.to_string());
        report.last_message = messages.last_message.clone();
    }
}

/// The plan of the task's stage, whose program comes from the agent's own folder and nowhere else.
fn stage_plan(
    context: &AgentContext,
    spec: &Spec,
    task: &Task<'_>,
    log: Log,
) -> Result<Plan, String> {
    let mut plan = operator_plan(&task.graph, &task.operator, &context.repository, log)?;
    for (edge, span) in plan.edges.iter_mut().zip(&task.spans) {
        (edge.since, edge.until) = *span;
    }
    let (graph, name) = (&task.graph, &task.operator.name);
    for (from, time) in spec.ended_inputs(name) {
        let topic = graph.edge_topic(from, name);
        if let Some(upstream) = plan.upstreams.iter_mut().find(|it| it.topic == topic) {
            upstream.ended_at = Some(time);
        }
    }
    plan.inherits_held_inputs = spec.input_holders.contains(name);
    plan.max_line_bytes = context.client.payload_limit() / 2;
    plan.client = Some(context.client.clone());
    plan.cpu_gate = Some(context.gate.clone());
    Ok(plan)
}

/// Keeps one stage running until it is told to stop.
struct Restarter {
    client: Client,
    graph: String,
    operator: String,
    identity: String,
    /// The stage's plan, or why the agent cannot run the operator.
    plan: Result<Plan, String>,
    filter: Option<String>,
    since: Timestamp,
    control: Control,
    is_stopping: watch::Receiver<bool>,
    messages: watch::Sender<StageMessages>,
    log: Log,
}

impl Restarter {
    async fn run(self) {
        let (mut failures, mut last_logged) = (0, String::new());
        loop {
            let began = Instant::now();
            let outcome = tokio::select! {
                biased;
                () = self.stopped() => return,
                plan = self.prepare() => plan,
            };
            let outcome = match outcome {
                Ok(plan) => self.run_stage(plan).await,
                Err(error) => Err(error),
            };
            let Err(error) = outcome else { return };
            failures = if began.elapsed() > RECOVERY { 1 } else { failures + 1 };
            if !matches!(error, Error::Fenced(_)) || failures >= MAX_FENCES {
                if last_logged != error.to_string() {
                    last_logged = error.to_string();
                    (self.log)(&last_logged);
                }
                self.messages
                    .send_modify(|messages| messages.failure = Some((Instant::now(), error)));
            }
            let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(failures - 1));
            tokio::select! {
                () = self.stopped() => return,
                () = tokio::time::sleep(pause.min(LONGEST_PAUSE)) => {}
            }
        }
    }

    async fn stopped(&self) {
        self.is_stopping.clone().wait_for(|is_stopping| *is_stopping).await.ok();
    }

    /// The plan, once the bucket itself has confirmed the task. An agent's view may be old, and joining
    /// with that would undo a change of the stage's subscription, or make a deleted stage anew.
    async fn prepare(&self) -> Result<Plan, Error> {
        let plan = self.plan.clone().map_err(Error::Refused)?;
        let fixed_topics = plan.destinations.iter().filter_map(|it| it.topic.as_plain());
        for topic in fixed_topics.chain(plan.edges.iter().filter_map(|it| it.fallback.as_deref())) {
            self.client.check_output(topic, &Attributes::default())?;
        }
        for destination in plan.destinations.iter().filter(|it| it.topic.as_plain().is_none()) {
            self.client.check_publishes_some(&destination.topic.pattern())?;
        }
        // The stage's cursor would pass over the samples that the user may not read.
        for source in plan.patterns.iter().filter(|pattern| !pattern.starts_with(EDGE_PREFIX)) {
            self.client.check_reads_all(source)?;
        }
        let (key, mut documents) = (spec_key(&self.graph), Documents::default());
        if let Some(entry) = bucket(&self.client).get(&key).timeout(REQUEST_TIMEOUT).await? {
            documents.insert(&key, &entry.value, entry.revision);
        }
        let task = documents.specs().get(&self.graph).and_then(|spec| spec.task(&self.operator));
        if task.is_some_and(|task| task.identity == self.identity) {
            return Ok(plan);
        }
        Err(Error::Fenced("the graph's spec has changed".into()))
    }

    /// The stage has a task of its own, so that a panic is one operator's failure.
    async fn run_stage(&self, plan: Plan) -> Result<(), Error> {
        let (client, control) = (self.client.clone(), self.control.clone());
        // The empty text suppresses the message that a stage prints when it resumes and ignores `since`.
        let since = Some((self.since, String::new()));
        let source = Source { filter: self.filter.clone(), since, update: true };
        let mut stage = JoinSet::new();
        stage.spawn(async move { run_controlled(&client, plan, source, &control).await });
        let ended = stage.join_next().await.expect("the task was just spawned");
        ended.unwrap_or_else(|panic| Err(Error::Failed(panic.to_string())))
    }
}
