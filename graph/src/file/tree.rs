//! A TOML file as a tree in which every value knows its line.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::mistake::{Place, Report};
use crate::limits;
use crate::parameter::{ParameterValue, Piece, Values, fill, pieces};

/// A value, and where it is written.
#[derive(Clone, Debug)]
pub(super) struct Node {
    pub place: Place,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Scalar(ParameterValue),
    List(Vec<Node>),
    /// The entries, in the order of the file.
    Table(Vec<(String, Node)>),
}

impl Node {
    /// Parses a whole file.
    pub fn parse(path: &Path, bytes: &[u8], report: &Report) -> Option<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let breaks = bytes.iter().enumerate().filter(|(_, byte)| **byte == b'\n');
        let lines = LineIndex {
            file: path.display().to_string().into(),
            breaks: breaks.map(|(at, _)| at).collect(),
        };
        let parsed = text_of(bytes).and_then(|text| {
            let root = DeTable::parse(text).map_err(|error| {
                let at = error.span().map_or(0, |span| span.start);
                (at, syntax_error(error.message(), text, at))
            })?;
            lines.table(root.into_inner())
        });
        match parsed {
            Ok(content) => Some(Self { place: lines.place(0), content }),
            Err((at, problem)) => {
                report.add(&lines.place(at), problem);
                None
            }
        }
    }

    /// The value of a key, if this is a table.
    pub fn child(&self, key: &str) -> Option<&Self> {
        let Content::Table(entries) = &self.content else { return None };
        entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Whether this is a table with the key.
    pub fn has(&self, key: &str) -> bool {
        self.child(key).is_some()
    }

    /// The line of a key or, if it is absent, of this value.
    pub fn place_of(&self, key: &str) -> Place {
        self.child(key).unwrap_or(self).place.clone()
    }

    /// The items of a list. Any other value is a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.content {
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// Fills the placeholders of the `declared` parameters in every string. A string that is one
    /// placeholder alone takes its value's type. `room` is how many bytes the values may still add.
    pub fn fill(
        &mut self,
        declared: &BTreeSet<String>,
        values: &Values,
        room: &mut usize,
        report: &Report,
    ) {
        match &mut self.content {
            Content::List(items) => {
                for item in items {
                    item.fill(declared, values, room, report);
                }
            }
            Content::Table(entries) => {
                // A key whose whole value is an optional parameter with no value counts as absent.
                entries.retain(|(_, node)| {
                    node.sole_placeholder(declared).is_none_or(|name| values.contains_key(name))
                });
                for (_, node) in entries {
                    node.fill(declared, values, room, report);
                }
            }
            Content::Scalar(ParameterValue::Text(text)) => {
                match filled(&pieces(text, |name| declared.contains(name)), values, room) {
                    Ok(value) => self.content = Content::Scalar(value),
                    Err(problem) => report.add(&self.place, problem),
                }
            }
            Content::Scalar(_) => {}
        }
    }

    fn sole_placeholder(&self, declared: &BTreeSet<String>) -> Option<&str> {
        let Content::Scalar(ParameterValue::Text(text)) = &self.content else { return None };
        text.strip_prefix('{')?.strip_suffix('}').filter(|name| declared.contains(*name))
    }

    /// The value written as JSON, with the keys of tables in their order.
    pub fn to_json(&self) -> String {
        match &self.content {
            Content::Scalar(value) => serde_json::json!(value).to_string(),
            Content::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(Self::to_json)).join(","))
            }
            Content::Table(entries) => {
                let members = entries
                    .iter()
                    .map(|(key, node)| format!("{}:{}", serde_json::json!(key), node.to_json()));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            }
        }
    }
}

fn filled(
    pieces: &[Piece<'_>],
    values: &Values,
    room: &mut usize,
) -> Result<ParameterValue, String> {
    for piece in pieces {
        if let Piece::Placeholder(name) = piece
            && let Some(value) = values.get(*name)
        {
            *room = room.checked_sub(value.to_string().len()).ok_or_else(|| {
                format!("parameters may add at most {} bytes to a file", limits::FILE_BYTES)
            })?;
            if pieces.len() == 1 {
                return Ok(value.clone());
            }
        }
    }
    fill(pieces, values).map(ParameterValue::Text).map_err(|name| {
        format!("the parameter {name:?} has no value here; give it a default, or make it required")
    })
}

/// The offset of a mistake in its file, and the message.
type Problem = (usize, String);

fn text_of(bytes: &[u8]) -> Result<&str, Problem> {
    if bytes.len() > limits::FILE_BYTES {
        let limit = limits::FILE_BYTES;
        return Err((
            0,
            format!("a file may have at most {limit} bytes; split it into composites"),
        ));
    }
    if let Some(at) = bytes.iter().position(|&byte| byte == 0) {
        return Err((
            at,
            "the file holds a NUL byte, so it may be UTF-16; save it as UTF-8".into(),
        ));
    }
    str::from_utf8(bytes)
        .map_err(|error| (error.valid_up_to(), "the file is not UTF-8; save it as UTF-8".into()))
}

/// Adds to the TOML parser's message what the line most likely needs.
fn syntax_error(message: &str, text: &str, at: usize) -> String {
    let start = text.as_bytes()[..at.min(text.len())].iter().rposition(|&byte| byte == b'\n');
    let line = text[start.map_or(0, |at| at + 1)..].lines().next().unwrap_or_default();
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_start());
    let advice = if line.contains(['“', '”', '‘', '’']) {
        "; replace the curly quotes by straight ones"
    } else if line.contains('\u{a0}') {
        "; replace the non-breaking space by a plain one"
    } else if line.contains('\r') {
        "; save the file with LF or CRLF at the ends of lines"
    } else if message.contains("duplicate") {
        "; remove or rename one of the two"
    } else if value.starts_with(|c: char| c.is_ascii_digit()) {
        "; a number looks like 0.5, and a duration like \"10s\", with the quotes"
    } else {
        ""
    };
    let shown = String::from_iter(line.trim().chars().take(80));
    format!("this is not TOML: {message}, in `{shown}`{advice}")
}

/// Turns offsets into lines.
struct LineIndex {
    file: Rc<str>,
    /// The offset of each line break.
    breaks: Vec<usize>,
}

impl LineIndex {
    fn place(&self, offset: usize) -> Place {
        Place { file: self.file.clone(), line: 1 + self.breaks.partition_point(|&at| at < offset) }
    }

    fn table(&self, table: DeTable<'_>) -> Result<Content, Problem> {
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| key.span().start);
        let nodes = entries.into_iter().map(|(key, value)| {
            let node = self.node(key.span().start, value)?;
            Ok((key.into_inner().into_owned(), node))
        });
        nodes.collect::<Result<_, _>>().map(Content::Table)
    }

    fn node(&self, at: usize, value: Spanned<DeValue<'_>>) -> Result<Node, Problem> {
        let out_of_range = || (at, "this number is too large, or is no number".to_owned());
        let content = match value.into_inner() {
            DeValue::String(text) => Content::Scalar(ParameterValue::Text(text.into_owned())),
            DeValue::Datetime(time) => Content::Scalar(ParameterValue::Text(time.to_string())),
            DeValue::Boolean(value) => Content::Scalar(ParameterValue::Boolean(value)),
            DeValue::Integer(number) => {
                let number = i64::from_str_radix(number.as_str(), number.radix());
                Content::Scalar(ParameterValue::Integer(number.map_err(|_| out_of_range())?))
            }
            DeValue::Float(number) => {
                let number = number.as_str().parse().ok().filter(|number: &f64| number.is_finite());
                Content::Scalar(ParameterValue::Number(number.ok_or_else(out_of_range)?))
            }
            DeValue::Array(items) => {
                let nodes = items.into_iter().map(|item| self.node(item.span().start, item));
                Content::List(nodes.collect::<Result<_, _>>()?)
            }
            DeValue::Table(table) => self.table(table)?,
        };
        Ok(Node { place: self.place(at), content })
    }
}
