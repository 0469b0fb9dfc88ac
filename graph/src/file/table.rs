//! Reads the keys of one table, and reports those that are wrong, missing or unknown.

use std::fmt::Display;

use super::mistake::{Place, Report};
use super::tree::{Content, Node};
use super::values;
use crate::parameter::unknown;

/// A table whose keys are being read. [`finish`](Self::finish) reports those that nobody asked for.
pub(super) struct Table<'a> {
    /// What the table describes, such as `the operator "energy"`.
    subject: String,
    place: &'a Place,
    entries: &'a [(String, Node)],
    known: Vec<&'static str>,
    /// The keys that have been reported with advice of their own.
    refused: Vec<&'static str>,
    /// Each required key that is absent, with an example of its value.
    missing: Vec<(&'static str, &'static str)>,
    report: &'a Report,
}

impl<'a> Table<'a> {
    /// Opens `node`, or reports that it is no table.
    pub fn open(subject: impl Into<String>, node: &'a Node, report: &'a Report) -> Option<Self> {
        let subject = subject.into();
        let Content::Table(entries) = &node.content else {
            let advice = "write its header with single brackets, or its keys in braces";
            report.add(&node.place, format!("{subject} must be a table; {advice}"));
            return None;
        };
        let (known, refused, missing) = Default::default();
        Some(Self { subject, place: &node.place, entries, known, refused, missing, report })
    }

    pub fn subject(&self) -> &str {
        &self.subject
    }

    pub fn report(&self) -> &'a Report {
        self.report
    }

    fn find(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Whether the key is written, be its value right or wrong.
    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    /// The line of a key or, if it is absent, of the table.
    pub fn place_of(&self, key: &str) -> &'a Place {
        self.find(key).map_or(self.place, |node| &node.place)
    }

    /// Reports a mistake on the line of a key.
    pub fn complain(&self, key: &str, problem: impl Display) {
        self.report.add(self.place_of(key), format!("{}: {problem}", self.subject));
    }

    /// The value of a key, as it is written.
    pub fn node(&mut self, key: &'static str) -> Option<&'a Node> {
        self.known.push(key);
        self.find(key)
    }

    /// The value of a key. `None` if it is absent, or is wrong and has been reported.
    pub fn get<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&Node) -> Result<T, String>,
    ) -> Option<T> {
        let node = self.node(key)?;
        self.parsed(key, node, parse)
    }

    /// The items of a list. A wrong one is reported on its own line, and left out.
    pub fn list<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&Node) -> Result<T, String>,
    ) -> Vec<T> {
        let items = self.node(key).map_or(&[][..], Node::items);
        items.iter().filter_map(|item| self.parsed(key, item, &parse)).collect()
    }

    /// Parses a value that belongs to `key`, and reports it if it is wrong.
    pub fn parsed<T>(
        &self,
        key: &str,
        node: &Node,
        parse: impl FnOnce(&Node) -> Result<T, String>,
    ) -> Option<T> {
        match parse(node) {
            Ok(value) => Some(value),
            Err(problem) => {
                self.report.add(&node.place, format!("{}: bad {key}: {problem}", self.subject));
                None
            }
        }
    }

    /// The entries of a table whose keys are the user's own names.
    pub fn entries(&mut self, key: &'static str) -> &'a [(String, Node)] {
        let Some(node) = self.node(key) else { return &[] };
        if let Content::Table(entries) = &node.content {
            return entries;
        }
        let advice = format!("write it as [{key}.NAME] or as {key} = {{ NAME = … }}");
        self.complain(key, format!("{key} must be a table of names; {advice}"));
        &[]
    }

    /// Notes that a key must be there, and must not be an empty list.
    pub fn require(&mut self, key: &'static str, example: &'static str) {
        if self.find(key).is_none_or(|node| node.items().is_empty()) {
            self.missing.push((key, example));
        }
    }

    /// Reports a key that users may expect here, with what to do in its place.
    pub fn refuse(&mut self, key: &'static str, advice: &str) {
        if self.has(key) {
            self.refused.push(key);
            self.complain(key, format!("unknown key {key:?}; {advice}"));
        }
    }

    /// Reports the unknown keys. Missing keys are reported only if there are none, since an unknown key
    /// is most often a missing one misspelled.
    pub fn finish(mut self) {
        self.get("description", values::text);
        let mut has_unknown_keys = false;
        for (key, node) in self.entries {
            if !self.known.contains(&key.as_str()) && !self.refused.contains(&key.as_str()) {
                has_unknown_keys = true;
                let problem = unknown("key", key, self.known.iter().copied());
                self.report.add(&node.place, format!("{}: {problem}", self.subject));
            }
        }
        if !has_unknown_keys {
            for (key, example) in &self.missing {
                self.complain(key, format!("{key} is missing or empty; write {key} = {example}"));
            }
        }
    }
}
