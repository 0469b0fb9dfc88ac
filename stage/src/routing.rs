//! Makes finished outputs: results for each destination, dead letters, late inputs and reports of
//! progress, each with its topic, attributes and QoS.

use std::cell::OnceCell;

use serde_json::Value;
use tidings_client::{Attributes, Error, Priority, Timestamp};
use tidings_filter::parse_payload;

use crate::fields::Key;
use crate::outcome::{Answer, Fate, Outcome, Verdict};
use crate::plan::{Plan, Protocol, path_name};
use crate::policies::Destination;
use crate::samples::{
    Input, KEY_ATTRIBUTE, Output, OutputKind, PARTITION_ATTRIBUTE, PATH_ATTRIBUTE,
    PROGRESS_ATTRIBUTE, SOURCE_ATTRIBUTE, WINDOW_END_ATTRIBUTE, WINDOW_START_ATTRIBUTE,
    attribute_bytes, without,
};
use crate::time::Time;

/// The most outputs for one input, with all destinations. It leaves half of a step for others.
const MAX_ROUTED_OUTPUTS: usize = 8192;
/// What the attribute of the path says for the default output of a processing cap.
const DEFAULT_PATH: &str = "default";

/// What the outputs of a job take from its input, window or timer.
#[derive(Debug, Default)]
pub struct Origin {
    /// The attributes that each output gets.
    pub attributes: Attributes,
    pub priority: Priority,
    pub expiry: Option<Timestamp>,
    pub key: Option<Key>,
    /// The input's payload, if a destination has a field that may have to come from there.
    pub payload: Vec<u8>,
    /// The time of the input or timer, or the end of the window. A relative timer counts from here.
    pub time: Option<Time>,
    pub is_timer: bool,
}

impl Origin {
    /// The origin of an input's outputs. They inherit its attributes under `lines`, and otherwise none.
    pub fn of_input(input: &Input, plan: &Plan) -> Self {
        let details = &input.details;
        let inherits = plan.protocol == Protocol::Lines || !plan.has_program();
        Self {
            attributes: if inherits { details.attributes.clone() } else { Attributes::default() },
            priority: details.priority,
            expiry: details.expiry,
            payload: if plan.has_templates() { input.payload.clone() } else { Vec::new() },
            ..Self::default()
        }
    }

    /// Labels the outputs with their key, if the stage has one.
    pub fn set_key(&mut self, key: &Key, plan: &Plan) {
        if plan.key.is_some() {
            self.attributes.insert(KEY_ATTRIBUTE, &**key);
            self.key = Some(key.clone());
        }
    }

    /// Labels the outputs with their window.
    pub fn set_window(&mut self, start: Time, end: Time) {
        self.attributes.insert(WINDOW_START_ATTRIBUTE, start.to_string());
        self.attributes.insert(WINDOW_END_ATTRIBUTE, end.to_string());
        self.time = Some(end);
    }

    /// About how much memory the origin takes.
    pub fn bytes(&self) -> usize {
        attribute_bytes(&self.attributes) + self.payload.len()
    }
}

/// One result of a program, before it is given its destinations.
#[derive(Debug, Default)]
pub struct Draft {
    /// A topic that the program has named, in place of the destinations.
    pub topic: Option<String>,
    pub payload: Vec<u8>,
    pub attributes: Attributes,
}

/// Checks that the cluster would take an output with this topic and these attributes, with room
/// left for those that the stage adds last. With no cluster, any output passes.
pub fn check_output(topic: &str, attributes: &Attributes, plan: &Plan) -> Result<(), Error> {
    let Some(client) = &plan.client else { return Ok(()) };
    let mut attributes = attributes.clone();
    // No path has a longer name than this.
    attributes.insert(PATH_ATTRIBUTE, path_name(plan.paths.len()));
    if plan.destinations.iter().any(|destination| destination.is_edge) {
        attributes.insert(SOURCE_ATTRIBUTE, Timestamp::END.to_string());
    }
    client.check_output(topic, &attributes)
}

/// Checks that an output has room for these attributes. The error is the reason on a dead letter.
pub fn check_room(attributes: &Attributes, plan: &Plan) -> Result<(), String> {
    if attributes.iter().next().is_some()
        && let Some(topic) = plan.first_plain_topic()
        && let Err(Error::Refused(limit)) = check_output(topic, attributes, plan)
    {
        return Err(format!("its attributes leave no room for the stage's: {limit}"));
    }
    Ok(())
}

/// Makes the outputs for the results that `path` has given. The error is the reason for which their
/// input is a dead letter, since no other attempt would give them a topic.
pub fn route(
    drafts: Vec<Draft>,
    origin: &Origin,
    path: &str,
    plan: &Plan,
) -> Result<Answer, String> {
    let results = drafts.len() as u32;
    let input = OnceCell::new();
    let mut outputs = Vec::with_capacity(drafts.len());
    let mut bytes = 0;
    for Draft { topic, mut payload, mut attributes } in drafts {
        for (name, value) in origin.attributes.iter() {
            attributes.insert(name, value.clone());
        }
        attributes.insert(PATH_ATTRIBUTE, path);
        // The next operator would take such an output for a report of progress, and drop it.
        if attributes.get(PROGRESS_ATTRIBUTE).is_some() {
            attributes = without(&attributes, PROGRESS_ATTRIBUTE);
        }
        let first = outputs.len();
        if let Some(topic) = topic {
            // The QoS of `--out` holds for every result of a stage on its own.
            let only = if let [only] = &plan.destinations[..] { Some(only) } else { None };
            let output = Output { attributes, ..Output::new(OutputKind::Named, topic, payload) };
            outputs.push(with_qos(output, only.filter(|only| !only.is_edge), origin));
        } else {
            let result = OnceCell::new();
            for (index, destination) in plan.destinations.iter().enumerate() {
                let topic = match destination.topic.as_plain() {
                    Some(topic) => topic.to_owned(),
                    None => fill_topic(destination, &attributes, plan, |field| {
                        let is_key = field == "key" || plan.key.as_deref() == Some(field);
                        field_of(result.get_or_init(|| parse(&payload)), field)
                            .or_else(|| attributes.get(field).map(ToString::to_string))
                            .or_else(|| origin.key.as_deref().filter(|_| is_key).map(Into::into))
                            .or_else(|| {
                                field_of(input.get_or_init(|| parse(&origin.payload)), field)
                            })
                    })?,
                };
                let (payload, attributes) = if index + 1 == plan.destinations.len() {
                    (std::mem::take(&mut payload), std::mem::take(&mut attributes))
                } else {
                    (payload.clone(), attributes.clone())
                };
                let output = Output::new(OutputKind::Result(index), topic, payload);
                outputs.push(with_qos(Output { attributes, ..output }, Some(destination), origin));
            }
        }
        bytes += outputs[first..].iter().map(Output::step_bytes).sum::<usize>();
        // One output alone may be as large as any sample.
        let max_bytes = plan.max_line_bytes + plan.max_line_bytes / 4;
        if outputs.len() > MAX_ROUTED_OUTPUTS || (outputs.len() > 1 && bytes > max_bytes) {
            return Err(format!(
                "its outputs to all destinations together may be {MAX_ROUTED_OUTPUTS}, with {max_bytes} bytes"
            ));
        }
    }
    Ok(Answer { outputs, results, ..Answer::default() })
}

fn with_qos(output: Output, destination: Option<&Destination>, origin: &Origin) -> Output {
    Output {
        priority: destination.and_then(|to| to.priority).unwrap_or(origin.priority),
        expiry: origin.expiry,
        reliability: destination.map_or(output.reliability, |to| to.reliability),
        retain: destination.is_some_and(|to| to.retain),
        ..output
    }
}

/// Fills in a destination's topic, and checks that the stage may publish there.
fn fill_topic(
    destination: &Destination,
    attributes: &Attributes,
    plan: &Plan,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<String, String> {
    let template = &destination.topic;
    let topic = template.fill(value_of).map_err(|field| {
        format!("neither its output nor the input has {field:?}, which the topic {template} needs")
    })?;
    if topic.is_empty() || (plan.client.is_some() && plan.reads(&topic)) {
        return Err(format!("{topic:?} is no topic, or is one of the stage's own inputs"));
    }
    check_output(&topic, attributes, plan)
        .map_err(|error| format!("its output cannot be published: {:.300}", error.to_string()))?;
    Ok(topic)
}

fn parse(payload: &[u8]) -> Value {
    serde_json::from_slice(payload).or_else(|_| parse_payload(payload)).unwrap_or_default()
}

/// The plain value of a member of `json`, or else of a path such as `geo.zone`, as text.
fn field_of(json: &Value, field: &str) -> Option<String> {
    match json.get(field).or_else(|| field.split('.').try_fold(json, Value::get))? {
        Value::Null | Value::Array(_) | Value::Object(_) => None,
        Value::String(text) => Some(text.clone()),
        plain => Some(plain.to_string()),
    }
}

/// The verdict on a job that has `payload` as its one result with no program's help, or no result.
pub fn verdict_for(payload: Option<Vec<u8>>, origin: &Origin, path: &str, plan: &Plan) -> Verdict {
    let drafts = Vec::from_iter(payload.map(|payload| Draft { payload, ..Draft::default() }));
    let answer = route(drafts, origin, path, plan);
    answer.map_or_else(|reason| Verdict::DeadLetter(reason, 1), Verdict::Answered)
}

/// The verdict on a job that has taken longer than the processing cap.
pub fn default_verdict(origin: &Origin, plan: &Plan) -> Verdict {
    let payload = plan.cap.as_ref().and_then(|cap| cap.default.clone());
    let mut verdict = verdict_for(payload, origin, DEFAULT_PATH, plan);
    if let Verdict::Answered(answer) = &mut verdict {
        answer.is_default = true;
    }
    verdict
}

/// Adds an answer's outputs to `outcome`. Those on edges say that `source` caused them.
pub fn add_answer(outcome: &mut Outcome, answer: Answer, source: Option<Timestamp>, plan: &Plan) {
    debug_assert!(outcome.outputs.is_empty(), "an outcome has one answer");
    outcome.outputs = answer.outputs;
    outcome.results = answer.results;
    outcome.is_capped = answer.is_default;
    for output in &mut outcome.outputs {
        if let OutputKind::Result(index) = output.kind
            && plan.destinations[index].is_edge
            && let Some(source) = source
        {
            output.attributes.insert(SOURCE_ATTRIBUTE, source.to_string());
        }
    }
}

/// Adds the outputs or the dead letter of `input` to its outcome.
pub fn add_verdict(outcome: &mut Outcome, input: Input, verdict: Verdict, plan: &Plan) {
    match verdict {
        Verdict::Answered(answer) => add_answer(outcome, answer, input.details.source, plan),
        Verdict::DeadLetter(reason, attempts) => {
            add_dead_letter(outcome, input, &reason, attempts, plan);
        }
    }
}

/// Adds a dead letter for `input` to `outcome`, with the attributes that a shared group adds too.
pub fn add_dead_letter(
    outcome: &mut Outcome,
    input: Input,
    reason: &str,
    attempts: u32,
    plan: &Plan,
) {
    outcome.dead_letters += 1;
    let topic = &input.topic;
    // Stages that read each other's dead letters would otherwise pass one around for ever.
    if topic.starts_with("$dead/") && plan.client.is_some() {
        outcome.note =
            Some(format!("a dead letter failed again, and stays on {topic:?}: {reason}"));
        return;
    }
    let dead_topic = plan.dead_topic();
    outcome.note = Some(format!("an input on {topic:?} goes to {dead_topic}: {reason}"));
    let kind = OutputKind::DeadLetter;
    outcome.outputs.push(set_aside(kind, dead_topic, input, reason, Some(attempts), plan));
}

/// Sends `input` to the stage's topic for late inputs. Windows have closed up to the time `closed`.
pub fn add_late(outcome: &mut Outcome, input: Input, closed: Time, plan: &Plan) {
    outcome.set_fate(Fate::Late);
    // Like a dead letter, a late input is not passed on a second time.
    if input.topic.starts_with("$late/") && plan.client.is_some() {
        outcome.note = Some(format!("a late input is late again, and stays on {:?}", input.topic));
        return;
    }
    let reason = format!("it is late: windows have closed up to {closed}");
    outcome.outputs.push(set_aside(
        OutputKind::Late,
        plan.late_topic(),
        input,
        &reason,
        None,
        plan,
    ));
}

/// Sends an input that has missed its deadline to `fallback`, if there is one.
pub fn add_expired(outcome: &mut Outcome, input: Input, fallback: Option<&str>, plan: &Plan) {
    outcome.set_fate(Fate::Expired);
    if let Some(topic) = fallback {
        let reason = "it missed its deadline";
        outcome.outputs.push(set_aside(
            OutputKind::Expired,
            topic.into(),
            input,
            reason,
            None,
            plan,
        ));
    }
}

/// The copy of an input that goes to `topic` unprocessed, marked with the reason, its topic and its
/// stamp. Its own attributes are kept if they fit beside those.
fn set_aside(
    kind: OutputKind,
    topic: String,
    input: Input,
    reason: &str,
    attempts: Option<u32>,
    plan: &Plan,
) -> Output {
    let Input { topic: own_topic, payload, details, .. } = input;
    let add_to = |mut attributes: Attributes, reason: &str| {
        attributes.insert("tidings-reason", reason);
        if let Some(attempts) = attempts {
            attributes.insert("tidings-attempts", attempts);
        }
        // Who may read a dead letter depends on its original topic. A timer has none.
        if !own_topic.is_empty() {
            attributes.insert("tidings-topic", own_topic.as_str());
        }
        if let Some(stamp) = details.stamp {
            attributes.insert("tidings-stamp", stamp.to_string());
        }
        attributes
    };
    let mut attributes = add_to(details.attributes, reason);
    if plan.client.as_ref().is_some_and(|client| client.check_output(&topic, &attributes).is_err())
    {
        attributes =
            add_to(Attributes::default(), &format!("{reason}; its attributes did not fit"));
    }
    Output { attributes, priority: details.priority, ..Output::new(kind, topic, payload) }
}

/// The reports that tell the operators downstream how far this partition is complete.
pub fn progress_reports(through: Timestamp, plan: &Plan) -> impl Iterator<Item = Output> {
    plan.destinations.iter().filter(|edge| edge.reports_progress).map(move |edge| {
        let mut report = Output::new(OutputKind::Progress, edge.topic.example(""), Vec::new());
        report.attributes.insert(PROGRESS_ATTRIBUTE, through.to_string());
        report.attributes.insert(PARTITION_ATTRIBUTE, plan.partition.to_string());
        report.priority = edge.priority.unwrap_or_default();
        report
    })
}
