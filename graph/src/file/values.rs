//! Parsers for the values of keys. Each error says what the value should be.

use std::ops::RangeInclusive;
use std::time::Duration;

use tidings_filter::{Filter, KeyField};
use tidings_protocol::topic::{Pattern, check_topic};
use tidings_protocol::{Limits, spelling};

use super::tree::{Content, Node};
use crate::limits;
use crate::parameter::ParameterValue;

/// The start of a value as it is written, for a message.
fn shown(node: &Node) -> String {
    format!("{:.60}", node.to_json())
}

pub(super) fn scalar(node: &Node) -> Result<ParameterValue, String> {
    match &node.content {
        Content::Scalar(value) => Ok(value.clone()),
        _ => Err(format!("expected text, a number or a boolean, found {}", shown(node))),
    }
}

pub(super) fn text(node: &Node) -> Result<String, String> {
    match &node.content {
        Content::Scalar(ParameterValue::Text(text)) => Ok(text.clone()),
        _ => Err(format!("expected text in quotes, found {}", shown(node))),
    }
}

pub(super) fn boolean(node: &Node) -> Result<bool, String> {
    match node.content {
        Content::Scalar(ParameterValue::Boolean(value)) => Ok(value),
        _ => Err(format!("expected true or false with no quotes, found {}", shown(node))),
    }
}

pub(super) fn whole(range: RangeInclusive<u32>) -> impl Fn(&Node) -> Result<u32, String> {
    move |node| {
        let number = match node.content {
            Content::Scalar(ParameterValue::Integer(number)) => u32::try_from(number).ok(),
            _ => None,
        };
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = (range.start(), range.end());
            format!(
                "expected a whole number from {least} to {most} with no quotes, found {}",
                shown(node)
            )
        })
    }
}

pub(super) fn number(range: RangeInclusive<f64>) -> impl Fn(&Node) -> Result<f64, String> {
    move |node| {
        let number = match node.content {
            Content::Scalar(ParameterValue::Integer(number)) => Some(number as f64),
            Content::Scalar(ParameterValue::Number(number)) => Some(number),
            _ => None,
        };
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = (range.start(), range.end());
            format!(
                "expected a number from {least} to {most} with no quotes, found {}",
                shown(node)
            )
        })
    }
}

/// A duration, which may be zero.
pub(super) fn duration(node: &Node) -> Result<Duration, String> {
    let text = text(node).map_err(|_| {
        format!("expected a duration with its unit, such as \"250ms\", found {}", shown(node))
    })?;
    spelling::duration(text.trim()).map_err(|problem| format!("{}: {problem}", shown(node)))
}

/// A duration above zero.
pub(super) fn period(node: &Node) -> Result<Duration, String> {
    let period = duration(node)?;
    if period.is_zero() { Err("it must be above zero".into()) } else { Ok(period) }
}

/// One of some words, each with its meaning.
pub(super) fn choice<T: Copy>(
    choices: &'static [(&'static str, T)],
) -> impl Fn(&Node) -> Result<T, String> {
    move |node| {
        let word = text(node).unwrap_or_default();
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word));
        chosen.map(|(_, meaning)| *meaning).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ");
            format!("expected one of {names}, found {}", shown(node))
        })
    }
}

/// Checks the name of a graph, of one of its parts, of a definition or of a parameter.
pub(super) fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    if (1..=limits::NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    let limit = limits::NAME_BYTES;
    Err(format!(
        "{:?} is not a name; use letters, digits, '-' and '_', and at most {limit} bytes",
        format!("{name:.80}")
    ))
}

pub(super) fn name(node: &Node) -> Result<String, String> {
    let name = text(node)?;
    check_name(&name).map(|()| name)
}

/// The name of a definition or a composite. Being a name, it cannot lead out of a folder.
pub(super) fn file_name(node: &Node) -> Result<String, String> {
    name(node).map_err(|problem| match text(node) {
        Ok(text) if text.contains(['/', '\\', '.', ' ']) => format!(
            "{} is a path or a command; write NAME, for the file NAME.toml in the operators folder \
             or beside this file",
            shown(node)
        ),
        _ => problem,
    })
}

// Only the cluster knows its limits, so topics and filters are held to the highest that it can have.

pub(super) fn pattern(node: &Node) -> Result<Pattern, String> {
    Pattern::parse(&text(node)?, &Limits::CEILING)
        .map_err(|problem| format!("{}: {problem}", shown(node)))
}

pub(super) fn filter(node: &Node) -> Result<String, String> {
    let text = text(node)?;
    Filter::parse(&text, &Limits::CEILING).map_err(|problem| problem.to_string())?;
    Ok(text)
}

/// The name of an attribute or of a field in the payload.
pub(super) fn field(node: &Node) -> Result<String, String> {
    let text = text(node)?;
    KeyField::parse(&text, &Limits::CEILING).map_err(|problem| {
        format!("{problem}; a field looks like city, geo.city or `odd name`, in backticks")
    })?;
    Ok(text)
}

/// A topic to publish on.
pub(super) fn topic(node: &Node) -> Result<String, String> {
    let topic = text(node)?;
    check_topic(&topic, &Limits::CEILING)
        .map_err(|problem| format!("{}: {problem}", shown(node)))?;
    if topic.starts_with("$graphs/") {
        return Err("the topics under $graphs are the edges of graphs; choose another".into());
    }
    Ok(topic)
}

/// A topic that may hold `{field}`.
pub(super) fn topic_template(node: &Node) -> Result<String, String> {
    let template = topic(node)?;
    match pattern_of_template(&template) {
        Some(_) => Ok(template),
        None => Err(format!(
            "{}: a field is written as in totals/{{customer}}, and a brace itself as {{{{ or }}}}",
            shown(node)
        )),
    }
}

/// A pattern for every topic that a template can give. `None` if a brace is astray.
pub(super) fn pattern_of_template(template: &str) -> Option<String> {
    let (mut marked, mut rest) = (String::new(), template);
    while let Some(at) = rest.find(['{', '}']) {
        marked.push_str(&rest[..at]);
        let (brace, after) = rest[at..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            marked.push_str(brace);
            rest = after;
        } else {
            let (field, after) = after.split_once('}')?;
            if brace == "}" || field.is_empty() || field.contains('{') {
                return None;
            }
            marked.push('+');
            rest = after;
        }
    }
    marked.push_str(rest);
    let levels = marked.split('/').map(|level| if level.contains('+') { "+" } else { level });
    Some(Vec::from_iter(levels).join("/"))
}
