//! Parses the JSON body of `POST /v1/transaction`, which is also how HTTP sends an atomic batch.
//!
//! Lists and attributes are first kept as raw text, and measured, so that a large body of tiny items is
//! refused before they take many times its memory.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tidings_client_core::Error;
use tidings_protocol::keyed::{Action, Condition, MAX_KEYED_ITEMS, NewSample, Write, key_topic};
use tidings_protocol::{
    Attributes, Flow, Limits, Order, Priority, Reliability, Stamp, Value, encode_attributes,
    spelling,
};

use super::post_options::check_lifespan;

/// The most conditions, and the most actions, in one request. They are parsed within one of the node's turns.
const MAX_ITEMS: usize = MAX_KEYED_ITEMS;
/// JSON with escapes and spaces takes at most this many times what encoded attributes take.
const MAX_JSON_EXPANSION: usize = 8;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Body<'a> {
    bucket: Option<String>,
    #[serde(borrow)]
    conditions: Option<&'a RawValue>,
    #[serde(borrow)]
    actions: &'a RawValue,
}

/// The fields whose presence tells the kind of a condition or an action.
#[derive(Deserialize)]
struct Kind {
    key: Option<IgnoredAny>,
    topic: Option<IgnoredAny>,
    put: Option<IgnoredAny>,
    delete: Option<IgnoredAny>,
    publish: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyCondition {
    key: String,
    /// The field must be there, since `null` asks that the key is absent.
    #[serde(deserialize_with = "Option::deserialize")]
    revision: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TopicCondition {
    topic: String,
    #[serde(deserialize_with = "Option::deserialize")]
    stamp: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Put<'a> {
    put: String,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
    #[serde(borrow)]
    attributes: Option<&'a RawValue>,
    ttl: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Delete {
    delete: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Publish<'a> {
    publish: String,
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    payload_base64: Option<String>,
    #[serde(borrow)]
    attributes: Option<&'a RawValue>,
    #[serde(default)]
    reliability: Reliability,
    order: Option<Order>,
    #[serde(default)]
    priority: Priority,
    lifespan: Option<String>,
    #[serde(default)]
    retain: bool,
}

/// The write that a body describes, as yet without an id.
pub fn parse(json: &[u8], limits: &Limits) -> Result<Write<'static>, Error> {
    let body: Body<'_> = serde_json::from_slice(json).map_err(|error| {
        invalid(format!(
            r#"bad transaction: {:.200}; it looks like {{"bucket": "b", "conditions": [{{"key": "k", "revision": null}}], "actions": [{{"put": "k", "value": "v"}}]}}"#,
            error.to_string()
        ))
    })?;
    let bucket = body.bucket.as_deref();
    let conditions = match body.conditions {
        Some(list) => parse_list("conditions", list, |item| parse_condition(item, bucket))?,
        None => Vec::new(),
    };
    let actions = parse_list("actions", body.actions, |item| parse_action(item, bucket, limits))?;
    Ok(Write { ids: Vec::new(), conditions, actions })
}

fn invalid(problem: impl ToString) -> Error {
    Error::Invalid(problem.to_string())
}

fn from_json<'a, T: Deserialize<'a>>(json: &'a RawValue) -> Result<T, Error> {
    serde_json::from_str(json.get()).map_err(|error| {
        // The position counts from the start of this part, and so would mislead.
        let problem = error.to_string();
        invalid(format!("{:.200}", problem.rsplit_once(" at line ").map_or(&*problem, |cut| cut.0)))
    })
}

/// Parses each item of the list in the field `name`. An error says which item is wrong.
fn parse_list<T>(
    name: &str,
    list: &RawValue,
    parse_item: impl Fn(&RawValue) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let counted = from_json::<Vec<IgnoredAny>>(list);
    if counted.map_err(|error| invalid(format!("bad {name}: {error}")))?.len() > MAX_ITEMS {
        let problem = format!("a transaction over HTTP may have {MAX_ITEMS} {name}; split it");
        return Err(Error::Refused(problem));
    }
    let mut parsed = Vec::new();
    for (index, item) in from_json::<Vec<&RawValue>>(list)?.into_iter().enumerate() {
        parsed.push(parse_item(item).map_err(|error| match error {
            Error::Refused(problem) => Error::Refused(format!("{name}[{index}]: {problem}")),
            error => invalid(format!("bad {name}[{index}]: {error}")),
        })?);
    }
    Ok(parsed)
}

fn kind_of(item: &RawValue) -> Result<Kind, Error> {
    if !item.get().starts_with('{') {
        return Err(invalid("it must be an object"));
    }
    from_json(item)
}

fn topic_of(bucket: Option<&str>, key: &str) -> Result<String, Error> {
    let bucket = bucket.ok_or_else(|| invalid(r#"a transaction with keys needs a "bucket""#))?;
    Ok(key_topic(bucket, key)?)
}

fn parse_condition(item: &RawValue, bucket: Option<&str>) -> Result<Condition<'static>, Error> {
    let kind = kind_of(item)?;
    let (topic, stamp) = if kind.key.is_some() {
        let KeyCondition { key, revision } = from_json(item)?;
        (topic_of(bucket, &key)?, revision)
    } else if kind.topic.is_some() {
        let TopicCondition { topic, stamp } = from_json(item)?;
        (topic, stamp)
    } else {
        return Err(invalid(r#"a condition has a "key" and "revision", or a "topic" and "stamp""#));
    };
    let expected = stamp.map(|text| text.parse::<Stamp>()).transpose().map_err(invalid)?;
    Ok(Condition { topic: topic.into(), expected })
}

fn parse_action(
    item: &RawValue,
    bucket: Option<&str>,
    limits: &Limits,
) -> Result<Action<'static>, Error> {
    let kind = kind_of(item)?;
    if kind.put.is_some() {
        let put: Put<'_> = from_json(item)?;
        Ok(Action::Put {
            topic: topic_of(bucket, &put.put)?.into(),
            attributes: parse_attributes(put.attributes, limits)?.into(),
            value: parse_bytes("value", put.value, put.value_base64)?.into(),
            ttl: parse_duration(put.ttl)?,
        })
    } else if kind.delete.is_some() {
        let Delete { delete: key } = from_json(item)?;
        Ok(Action::Delete(topic_of(bucket, &key)?.into()))
    } else if kind.publish.is_some() {
        let sample: Publish<'_> = from_json(item)?;
        let lifespan = parse_duration(sample.lifespan)?;
        check_lifespan(lifespan)?;
        Ok(Action::Publish(NewSample {
            topic: sample.publish.into(),
            attributes: parse_attributes(sample.attributes, limits)?.into(),
            payload: parse_bytes("payload", sample.payload, sample.payload_base64)?.into(),
            flow: Flow::new(sample.reliability, sample.order, sample.priority)?,
            expires_after_us: lifespan.map(|span| span.as_micros().try_into().unwrap_or(u64::MAX)),
            is_retained: sample.retain,
        }))
    } else {
        Err(invalid(r#"an action has one of "put", "delete" and "publish""#))
    }
}

fn parse_duration(text: Option<String>) -> Result<Option<Duration>, Error> {
    text.map(|text| spelling::duration(&text)).transpose().map_err(invalid)
}

/// The bytes of a value or a payload. A JSON string stands for its text, and any other JSON for itself.
fn parse_bytes(
    name: &str,
    json: Option<&RawValue>,
    base64: Option<String>,
) -> Result<Vec<u8>, Error> {
    match (json, base64) {
        (Some(json), None) if json.get().starts_with('"') => {
            from_json(json).map(String::into_bytes)
        }
        (Some(json), None) => Ok(json.get().into()),
        (None, Some(text)) => BASE64_STANDARD
            .decode(text)
            .map_err(|error| invalid(format!("{name}_base64 is not Base64: {error}"))),
        _ => Err(invalid(format!(r#"give one of "{name}" and "{name}_base64""#))),
    }
}

/// Encodes an object of attributes.
fn parse_attributes(json: Option<&RawValue>, limits: &Limits) -> Result<Vec<u8>, Error> {
    let Some(json) = json else { return Ok(Vec::new()) };
    limits.check_attribute_bytes(json.get().len() / MAX_JSON_EXPANSION)?;
    let mut attributes = Attributes::default();
    for (name, json) in from_json::<BTreeMap<String, &RawValue>>(json)? {
        let value = (from_json(json).map(Value::Text))
            .or_else(|_| from_json(json).map(Value::Integer))
            .or_else(|_| from_json(json).map(Value::Float))
            .or_else(|_| from_json(json).map(Value::Boolean));
        let problem = |_| invalid(format!("the attribute {name:?} is no text, number or boolean"));
        let value = value.map_err(problem)?;
        attributes.insert(name, value);
    }
    Ok(encode_attributes(&attributes, limits)?)
}
