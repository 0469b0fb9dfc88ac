//! The parameters of operators and composites, and the `{name}` placeholders that their values fill.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits;

/// Values by the names of their parameters.
pub type Values = BTreeMap<String, ParameterValue>;

/// The value of a parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ParameterValue {
    /// `true` or `false`.
    Boolean(bool),
    /// A whole number.
    Integer(i64),
    /// Any other finite number.
    Number(f64),
    /// Text.
    Text(String),
}

impl fmt::Display for ParameterValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

/// Which values a parameter takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ParameterType {
    /// Text. A number or a boolean is taken as its spelling.
    String,
    /// A whole number.
    Integer,
    /// Any number.
    Number,
    /// `true` or `false`.
    Boolean,
}

/// A parameter as it is declared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// Which values the parameter takes.
    #[serde(rename = "type")]
    pub kind: ParameterType,
    /// The value if the graph gives none.
    pub default: Option<ParameterValue>,
    /// Whether the graph must give a value.
    pub required: bool,
    /// The only values that are allowed. Empty if all are.
    pub choices: Vec<ParameterValue>,
    /// The environment variable in which the program gets the value.
    pub env: Option<String>,
}

impl Parameter {
    /// Checks a value. The error goes on from "the parameter NAME".
    pub(crate) fn check(&self, value: &ParameterValue) -> Result<(), String> {
        use ParameterValue::{Boolean, Integer, Number};
        let wanted = match (self.kind, value) {
            (ParameterType::String, _)
            | (ParameterType::Integer, Integer(_))
            | (ParameterType::Number, Integer(_) | Number(_))
            | (ParameterType::Boolean, Boolean(_)) => None,
            (ParameterType::Integer, _) => Some("a whole number"),
            (ParameterType::Number, _) => Some("a number"),
            (ParameterType::Boolean, _) => Some("true or false"),
        };
        let text = value.to_string();
        if let Some(wanted) = wanted {
            return Err(format!("must be {wanted}, with no quotes, and not {text:.60?}"));
        }
        if text.len() > limits::VALUE_BYTES {
            return Err(format!("may have at most {} bytes", limits::VALUE_BYTES));
        }
        if text.contains('\0') {
            return Err("cannot hold a NUL character".into());
        }
        let choices = Vec::from_iter(self.choices.iter().map(ToString::to_string));
        if !choices.is_empty() && !choices.contains(&text) {
            return Err(format!("must be one of {}, and not {text:.60?}", choices.join(", ")));
        }
        Ok(())
    }
}

/// A part of a text with placeholders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Piece<'a> {
    Text(&'a str),
    /// The name of a parameter.
    Placeholder(&'a str),
}

/// Splits `text` at each `{name}` of a declared parameter. `{{name}}` stands for `{name}`. All other
/// braces are text, as is a shell's `${name}`, so scripts, JSON and `{field}` need no escaping.
pub(crate) fn pieces<'a>(text: &'a str, is_declared: impl Fn(&str) -> bool) -> Vec<Piece<'a>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for (open, _) in text.match_indices('{') {
        let inside = &text[open + 1..];
        let length = inside.find(['{', '}']).filter(|&at| inside[at..].starts_with('}'));
        let Some(name) = length.map(|length| &inside[..length]).filter(|name| is_declared(name))
        else {
            continue;
        };
        let (before, end) = (&text[start..open], open + name.len() + 2);
        if let Some(before) = before.strip_suffix('{').filter(|_| text[end..].starts_with('}')) {
            pieces.extend([Piece::Text(before), Piece::Text(&text[open..end])]);
            start = end + 1;
        } else if !before.ends_with('$') {
            pieces.extend([Piece::Text(before), Piece::Placeholder(name)]);
            start = end;
        }
    }
    pieces.push(Piece::Text(&text[start..]));
    pieces.retain(|piece| *piece != Piece::Text(""));
    pieces
}

/// Joins pieces, with a value for each placeholder. The error is a parameter that has no value.
pub(crate) fn fill<'a>(pieces: &[Piece<'a>], values: &Values) -> Result<String, &'a str> {
    let mut filled = String::new();
    for piece in pieces {
        match *piece {
            Piece::Text(text) => filled.push_str(text),
            Piece::Placeholder(name) => filled.push_str(&values.get(name).ok_or(name)?.to_string()),
        }
    }
    Ok(filled)
}

/// Says that `name` is no known `what`, and names the nearest known one, or else lists them.
pub(crate) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    const MOST_LISTED: usize = 30;
    let known = Vec::from_iter(known);
    let name = String::from_iter(name.chars().take(limits::NAME_BYTES));
    let plain = name.to_lowercase().replace('_', "-");
    let distance = |other: &str| {
        let other = other.to_lowercase().replace('_', "-");
        let is_part =
            plain.len().min(other.len()) >= 3 && (other.contains(&plain) || plain.contains(&other));
        let edits = strsim::damerau_levenshtein(&plain, &other);
        (is_part || edits <= plain.len().div_ceil(3)).then_some(edits)
    };
    let nearest = known.iter().filter_map(|other| Some((distance(other)?, other))).min();
    let advice = match nearest {
        Some((_, nearest)) => format!("did you mean {nearest:?}?"),
        None if known.is_empty() => "there are none".into(),
        None if known.len() > MOST_LISTED => {
            format!("expected one of: {}, …", known[..MOST_LISTED].join(", "))
        }
        None => format!("expected one of: {}", known.join(", ")),
    };
    format!("unknown {what} {name:?}; {advice}")
}

/// Checks `given` against `declared`, and adds the defaults. Each error comes with the name of the
/// parameter that it is about.
pub(crate) fn complete(
    declared: &BTreeMap<String, Parameter>,
    given: &Values,
) -> Result<Values, Vec<(String, String)>> {
    let (mut values, mut problems) = (Values::new(), Vec::new());
    for name in given.keys().filter(|name| !declared.contains_key(*name)) {
        let known = declared.keys().map(String::as_str);
        problems.push((name.clone(), unknown("parameter", name, known)));
    }
    for (name, parameter) in declared {
        let problem = match given.get(name).or(parameter.default.as_ref()) {
            Some(value) => {
                values.insert(name.clone(), value.clone());
                parameter.check(value).err()
            }
            None => parameter
                .required
                .then(|| format!("is required; give it as in parameters = {{ {name} = … }}")),
        };
        if let Some(problem) = problem {
            problems.push((name.clone(), format!("the parameter {name:?} {problem}")));
        }
    }
    if problems.is_empty() { Ok(values) } else { Err(problems) }
}
