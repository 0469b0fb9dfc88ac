//! What a keyed stage asks its program, and the dead letters of the windows and timers that it gives
//! up on.

use std::time::Instant;

use serde_json::{Value, json};

use super::timeline::Task;
use super::windows::Window;
use crate::fields::Key;
use crate::outcome::Outcome;
use crate::plan::{Plan, Protocol};
use crate::program::line_protocol::{add_members, encode_input, payload_as_json};
use crate::routing::{self, Origin};
use crate::samples::{Details, Input, OUTPUT_OVERHEAD_BYTES};
use crate::time::Time;

/// The most bytes of a window's dead letters that are one outcome, unless one alone has more.
const MAX_DEAD_LETTER_BYTES: usize = 128 << 10;

/// What a call is for. It is given back with the verdict.
#[derive(Clone, Debug, PartialEq)]
pub enum Ticket {
    /// The task of the slot with this number.
    Slot(u64),
    /// A key's first timer.
    Timer(Key),
}

/// One request that the program may be sent now.
#[derive(Debug)]
pub struct Call {
    pub ticket: Ticket,
    /// The line to send, or the reason for which it is a dead letter without that.
    pub line: Result<Vec<u8>, String>,
    pub origin: Origin,
}

impl Call {
    /// The call for a slot's task. `state` is the state of its key.
    pub fn for_task(number: u64, task: &Task, state: Option<&str>, plan: &Plan) -> Self {
        let (line, mut origin) = match task {
            Task::Input { input, time, row, .. } => {
                let origin = Origin { time: Some(*time), ..Origin::of_input(input, plan) };
                let line = routing::check_room(&origin.attributes, plan)
                    .and_then(|()| encode_input(input, row.as_deref(), plan.protocol));
                (line, origin)
            }
            Task::Window(_) if task.bytes() > plan.max_window_bytes() => {
                let reason = format!(
                    "its window has over {} bytes: make windows shorter, or raise the setting limits.payload-bytes",
                    plan.max_window_bytes()
                );
                (Err(reason), Origin::default())
            }
            Task::Window(window) => (window_line(window, plan), window_origin(window, plan)),
        };
        origin.set_key(task.key(), plan);
        let line = line.map(|line| with_key(line, &origin, state, plan));
        Self { ticket: Ticket::Slot(number), line, origin }
    }

    /// The call for the timer of `key` at `time`.
    pub fn for_timer(key: &Key, time: Time, state: Option<&str>, plan: &Plan) -> Self {
        let mut origin = Origin { time: Some(time), is_timer: true, ..Origin::default() };
        origin.set_key(key, plan);
        let line = with_key(br#"{"request":"timer"}"#.to_vec(), &origin, state, plan);
        Self { ticket: Ticket::Timer(key.clone()), line: Ok(line), origin }
    }
}

/// Adds the key, its state and the time to a line of the `json` protocol.
fn with_key(mut line: Vec<u8>, origin: &Origin, state: Option<&str>, plan: &Plan) -> Vec<u8> {
    if let (Protocol::Json, Some(key), Some(time)) = (plan.protocol, &origin.key, origin.time) {
        let (key, state) = (Value::from(&**key), state.unwrap_or("null"));
        add_members(&mut line, &format!(r#""key":{key},"state":{state},"time":"{time}""#));
    }
    line
}

/// A window's payloads as a JSON list. Under `json`, that is the payload of an object which has the
/// window's bounds and the topic of its last input.
fn window_line(window: &Window, plan: &Plan) -> Result<Vec<u8>, String> {
    let mut list = String::from("[");
    for input in &window.inputs {
        list += payload_as_json(input.payload.as_bytes())?.get();
        list.push(',');
    }
    list.pop();
    list.push(']');
    if plan.protocol == Protocol::Lines {
        return Ok(list.into());
    }
    let last = window.inputs.last().expect("a window has an input");
    let mut object = json!({
        "attributes": {},
        "stamp": last.stamp.map(|stamp| stamp.to_string()),
        "topic": last.topic,
        "window": { "start": window.start.to_string(), "end": window.end.to_string() },
    });
    object["payload"] = list.into();
    Ok(object.to_string().into())
}

/// A window's outputs have the highest priority among its inputs. A topic's field may come from the
/// last of them.
fn window_origin(window: &Window, plan: &Plan) -> Origin {
    let priority = window.inputs.iter().map(|input| input.priority).max().unwrap_or_default();
    let mut origin = Origin { priority, ..Origin::default() };
    if let Some(last) = window.inputs.last().filter(|_| plan.has_templates()) {
        origin.payload = last.payload.clone().into();
    }
    origin.set_window(window.start, window.end);
    origin
}

/// Adds dead letters for the inputs of `window` from the index `first` on, as many as surely fit in a
/// step. Returns the index of the first input that is left.
pub fn add_dead_window(
    outcome: &mut Outcome,
    window: &Window,
    first: usize,
    (reason, attempts): (&str, u32),
    plan: &Plan,
    now: Instant,
) -> usize {
    let mut labels = Origin::default();
    labels.set_key(&window.key, plan);
    labels.set_window(window.start, window.end);
    let max_bytes = MAX_DEAD_LETTER_BYTES.min(plan.max_line_bytes / 4);
    let (mut next, mut bytes) = (first, 0);
    while let Some(stored) = window.inputs.get(next).filter(|_| bytes < max_bytes) {
        let mut attributes = stored.attributes.clone();
        for (name, value) in labels.attributes.iter() {
            attributes.insert(name, value.clone());
        }
        let details = Details {
            attributes,
            stamp: stored.stamp,
            priority: stored.priority,
            ..Details::default()
        };
        let (topic, payload) = (stored.topic.clone(), stored.payload.clone().into());
        let input = Input { topic, payload, details, time: now, sample: None };
        bytes += input.bytes() + reason.len() + 4 * OUTPUT_OVERHEAD_BYTES;
        routing::add_dead_letter(outcome, input, reason, attempts, plan);
        next += 1;
    }
    outcome.note = (first == 0).then(|| {
        let of_key = plan.key.as_ref().map_or(String::new(), |_| format!(" of {:?}", window.key));
        format!(
            "the {} inputs of the window{of_key} from {} to {} go to {}: {reason}",
            window.inputs.len(),
            window.start,
            window.end,
            plan.dead_topic()
        )
    });
    next
}

/// Adds the dead letter of a timer, which is its request without the state.
pub fn add_dead_timer(
    outcome: &mut Outcome,
    (time, key): &(Time, Key),
    (reason, attempts): (&str, u32),
    plan: &Plan,
    now: Instant,
) {
    let mut labels = Origin::default();
    labels.set_key(key, plan);
    let request = json!({ "request": "timer", "key": &**key, "time": time.to_string() });
    let input = Input {
        topic: String::new(),
        payload: request.to_string().into(),
        details: Details { attributes: labels.attributes, ..Details::default() },
        time: now,
        sample: None,
    };
    routing::add_dead_letter(outcome, input, reason, attempts, plan);
    let dead_topic = plan.dead_topic();
    outcome.note = Some(format!("the timer of {key:?} at {time} goes to {dead_topic}: {reason}"));
}
