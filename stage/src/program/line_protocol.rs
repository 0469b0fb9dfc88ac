//! The lines that a program reads and writes, under the `lines` and `json` protocols.
//!
//! The program answers each line with one line. An error about an answer is a clause that completes
//! a message which begins "the program". An error about an input is the reason on its dead letter.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tidings_client::Attributes;
use tidings_protocol::spelling;

use crate::outcome::{Answer, Verdict};
use crate::plan::{Plan, Protocol};
use crate::routing::{self, Draft, Origin, check_output};
use crate::samples::{Input, OUTPUT_OVERHEAD_BYTES, attribute_bytes};
use crate::time::Time;

/// The line that asks a program for its state.
pub const CHECKPOINT_REQUEST: &[u8] = br#"{"request":"checkpoint"}"#;
/// How much of a bad line an error message quotes.
const QUOTED_CHARACTERS: usize = 60;
const MAX_OUTPUTS_PER_INPUT: usize = 4096;
const MAX_ATTRIBUTES_PER_OUTPUT: usize = 128;
const MAX_TIMERS_PER_KEY: usize = 1024;

/// The line that has a program replace its state with an earlier checkpoint.
pub fn restore_request(state: &RawValue) -> Vec<u8> {
    format!(r#"{{"request":"restore","state":{state}}}"#).into()
}

/// The line that gives an input to a program. The `row` of a join or window takes the payload's
/// place.
pub fn encode_input(
    input: &Input,
    row: Option<&str>,
    protocol: Protocol,
) -> Result<Vec<u8>, String> {
    let payload = row.map_or(&input.payload[..], str::as_bytes);
    match protocol {
        Protocol::Lines => encode_bare_payload(payload),
        Protocol::Json => Ok(encode_json_input(input, payload)),
    }
}

/// An input's line under the `lines` protocol: the payload without its final line break. Other line
/// breaks become spaces if the payload is JSON, and are otherwise an error.
fn encode_bare_payload(payload: &[u8]) -> Result<Vec<u8>, String> {
    let line = match payload.strip_suffix(b"\n") {
        Some(line) => line.strip_suffix(b"\r").unwrap_or(line),
        None => payload,
    };
    if !line.iter().any(|byte| b"\r\n".contains(byte)) {
        Ok(line.to_vec())
    } else if serde_json::from_slice::<&RawValue>(line).is_ok() {
        Ok(payload_as_json(line)?.get().into())
    } else {
        Err("it has a line break, and so needs --protocol json".into())
    }
}

/// An input's line under the `json` protocol: an object with its topic, payload and other details.
/// A payload that is not UTF-8 goes in Base64.
fn encode_json_input(input: &Input, payload: &[u8]) -> Vec<u8> {
    let mut object = json!({ "topic": input.topic, "stamp": null, "attributes": {} });
    match str::from_utf8(payload) {
        Ok(text) => object["payload"] = text.into(),
        Err(_) => object["payload_base64"] = STANDARD.encode(payload).into(),
    }
    let details = &input.details;
    object["stamp"] = json!(details.stamp.map(|stamp| stamp.to_string()));
    object["attributes"] =
        details.attributes.iter().map(|(name, value)| (name, Value::from(value))).collect();
    if let Some((publisher, sequence)) = details.publisher {
        object["publisher"] = json!(publisher.to_string());
        object["sequence"] = json!(sequence);
        object["priority"] = json!(details.priority);
    }
    object.to_string().into()
}

/// Adds `members`, which are JSON without the braces, to the end of the object that `line` holds.
pub fn add_members(line: &mut Vec<u8>, members: &str) {
    let brace = line.pop();
    debug_assert_eq!(brace, Some(b'}'), "the line is an object");
    line.push(b',');
    line.extend_from_slice(members.as_bytes());
    line.push(b'}');
}

/// A payload as JSON on one line. If it is JSON already, its line breaks become spaces. Any other
/// text becomes a JSON string.
pub fn payload_as_json(payload: &[u8]) -> Result<Box<RawValue>, String> {
    let text = str::from_utf8(payload)
        .map_err(|_| "it is not UTF-8, and so cannot be joined or windowed")?;
    let json = serde_json::from_str::<&RawValue>(text)
        .and_then(|json| RawValue::from_string(json.get().replace(['\n', '\r'], " ")));
    json.or_else(|_| to_raw_value(text)).map_err(|error| error.to_string())
}

/// The verdict that a program of `path` gives with its answer to a job. Under `lines`, any line is a valid
/// answer. A valid answer makes a dead letter if its outputs can be given no topic.
pub fn parse_answer(
    line: &[u8],
    origin: &Origin,
    path: &str,
    plan: &Plan,
) -> Result<Verdict, String> {
    if plan.protocol == Protocol::Lines {
        let payload = (!line.is_empty()).then(|| line.to_vec());
        return Ok(routing::verdict_for(payload, origin, path, plan));
    }
    let Written { drafts, state, timers } = parse_json_answer(line, origin, plan)?;
    Ok(match routing::route(drafts, origin, path, plan) {
        Ok(answer) => Verdict::Answered(Answer { state, timers, ..answer }),
        Err(reason) => Verdict::DeadLetter(reason, 1),
    })
}

/// Checks that a line would be a valid answer to a job.
pub fn check_answer(line: &[u8], plan: &Plan) -> Result<(), String> {
    match plan.protocol {
        Protocol::Lines => Ok(()),
        Protocol::Json => parse_json_answer(line, &Origin::default(), plan).map(drop),
    }
}

/// What an answer under the `json` protocol says.
struct Written {
    drafts: Vec<Draft>,
    state: Option<Option<String>>,
    timers: Option<Vec<Time>>,
}

/// An answer that the program wrote as an object.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonAnswer<'a> {
    #[serde(borrow, default)]
    outputs: Vec<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    state: Option<&'a RawValue>,
    timers: Option<Vec<Value>>,
}

fn even_if_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(from).map(Some)
}

/// Parses an answer under the `json` protocol. The error quotes it, and says what an answer looks like.
fn parse_json_answer(line: &[u8], origin: &Origin, plan: &Plan) -> Result<Written, String> {
    parse_written(line, origin, plan).map_err(|problem| {
        let line = quote(line);
        let or_object = match plan.has_key_state() {
            true => r#", or an object such as {"outputs": [], "state": 1, "timers": ["+10s"]}"#,
            false => "",
        };
        format!(
            r#"wrote {line}: {problem:.300}. An answer is a list on one line, such as [{{"payload": "…"}}] or []{or_object}; print anything else to standard error"#
        )
    })
}

/// Parses a list of outputs, or in a keyed stage an object that has one, and checks the limits.
fn parse_written(line: &[u8], origin: &Origin, plan: &Plan) -> Result<Written, String> {
    let answer = if plan.is_keyed() && line.trim_ascii_start().starts_with(b"{") {
        serde_json::from_slice(line)
    } else {
        serde_json::from_slice(line).map(|outputs| JsonAnswer { outputs, ..JsonAnswer::default() })
    };
    let JsonAnswer { outputs, state, timers } = answer.map_err(|error| error.to_string())?;
    if outputs.len() > MAX_OUTPUTS_PER_INPUT {
        return Err(format!("an input may have {MAX_OUTPUTS_PER_INPUT} outputs"));
    }
    let drafts: Vec<_> =
        outputs.into_iter().map(|item| parse_json_output(item, plan)).collect::<Result<_, _>>()?;
    let bytes = drafts.iter().map(|Draft { topic, payload, attributes }| {
        let topic = topic.as_deref().or(plan.first_plain_topic()).unwrap_or("");
        OUTPUT_OVERHEAD_BYTES + topic.len() + payload.len() + attribute_bytes(attributes)
    });
    if bytes.sum::<usize>() > plan.max_line_bytes {
        return Err(format!("an input's outputs may have {} bytes", plan.max_line_bytes));
    }
    let state = state.map(|state| Some(state.get()).filter(|&json| json != "null"));
    let has_timers = timers.as_ref().is_some_and(|timers| !timers.is_empty());
    if plan.key.is_none() && (state.flatten().is_some() || has_timers) {
        return Err("a state and timers need --key".into());
    }
    if state.flatten().is_some_and(|json| json.len() > plan.max_state_bytes()) {
        return Err(format!("a key's state may have {} bytes", plan.max_state_bytes()));
    }
    let state = state.map(|state| state.map(|json| json.replace('\r', " ")));
    let timers = timers.map(|timers| parse_timers(&timers, origin)).transpose()?;
    Ok(Written { drafts, state, timers })
}

/// Parses a key's timers, and puts them in order. Each is a time, or a span after the job's own time.
fn parse_timers(written: &[Value], origin: &Origin) -> Result<Vec<Time>, String> {
    if written.len() > MAX_TIMERS_PER_KEY {
        return Err(format!("a key may have {MAX_TIMERS_PER_KEY} timers"));
    }
    let own_time = origin.time.unwrap_or(Time(0));
    let parse = |timer: &Value| match timer.as_str() {
        Some(text) => match text.strip_prefix('+') {
            Some(span) => spelling::duration(span).map(|span| own_time + span),
            None => text.parse(),
        },
        None => timer.to_string().parse(),
    };
    let mut timers = written.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    timers.sort_unstable();
    timers.dedup();
    // Such a timer would fire again at once, for ever.
    if origin.is_timer && timers.first().is_some_and(|&first| first <= own_time) {
        return Err(format!("the timer at {own_time} may set only later timers"));
    }
    Ok(timers)
}

/// An output that the program wrote as an object.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonOutput<'a> {
    topic: Option<String>,
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    payload_base64: Option<String>,
    #[serde(default)]
    attributes: BTreeMap<String, Value>,
}

/// Parses one item of an answer's list. An item that is not an object is just a payload.
fn parse_json_output(item: &RawValue, plan: &Plan) -> Result<Draft, String> {
    if !item.get().starts_with('{') {
        return Ok(Draft { payload: payload_of(item), ..Draft::default() });
    }
    let written: JsonOutput<'_> =
        serde_json::from_str(item.get()).map_err(|error| error.to_string())?;
    let payload = match (written.payload, written.payload_base64) {
        (Some(payload), None) => payload_of(payload),
        (None, Some(text)) => {
            STANDARD.decode(text).map_err(|error| format!("bad payload_base64: {error}"))?
        }
        _ => return Err("an output has one of payload and payload_base64".into()),
    };
    if let Some(topic) = &written.topic {
        // Text without wildcards matches itself exactly if it is a well-formed topic.
        let is_topic = !topic.contains(['+', '#']) && tidings_client::matches(topic, topic);
        if !is_topic || plan.reads(topic) {
            return Err(format!("{topic:?} is no topic, or is one of the stage's own inputs"));
        }
    }
    let attributes = parse_attributes(written.attributes)?;
    if let Some(topic) = written.topic.as_deref().or(plan.first_plain_topic()) {
        check_output(topic, &attributes, plan).map_err(|error| error.to_string())?;
    }
    Ok(Draft { topic: written.topic, payload, attributes })
}

/// A JSON string is published as its text, and any other value as JSON.
fn payload_of(value: &RawValue) -> Vec<u8> {
    let text = serde_json::from_str::<String>(value.get());
    text.unwrap_or_else(|_| value.get().to_owned()).into_bytes()
}

fn parse_attributes(written: BTreeMap<String, Value>) -> Result<Attributes, String> {
    if written.len() > MAX_ATTRIBUTES_PER_OUTPUT {
        return Err(format!("an output may have {MAX_ATTRIBUTES_PER_OUTPUT} attributes"));
    }
    let mut attributes = Attributes::default();
    for (name, value) in written {
        match value {
            Value::Bool(truth) => attributes.insert(name, truth),
            Value::String(text) => attributes.insert(name, text),
            Value::Number(number) => {
                attributes.insert(name, tidings_client::Value::read(&number.to_string()))
            }
            _ => return Err(format!("the attribute {name:?} is not text, a number or a boolean")),
        };
    }
    Ok(attributes)
}

/// The state in a program's answer to a checkpoint request.
pub fn parse_checkpoint(line: &[u8]) -> Result<Box<RawValue>, String> {
    serde_json::from_slice(line).map_err(|error| {
        let line = quote(line);
        format!(
            "answered a checkpoint with {line}: {error}. It should write its state as JSON, on one line"
        )
    })
}

/// The error for a line that answers no request.
pub fn describe_extra_line(line: &[u8]) -> String {
    format!(
        "wrote more lines than it read, and the stray one is {} or an earlier one. It should write one line for each that it reads, and anything else to standard error",
        quote(line)
    )
}

/// The beginning of a line in quotation marks, for an error message.
fn quote(line: &[u8]) -> String {
    let beginning: String = String::from_utf8_lossy(line).chars().take(QUOTED_CHARACTERS).collect();
    format!("{beginning:?}")
}
