//! Reads the sources, operators and sinks of one file, before their edges are followed.

use std::collections::BTreeMap;

use tidings_protocol::{Limits, Priority};

use super::mistake::Place;
use super::policies::{read_edge_policies, read_options};
use super::table::Table;
use super::tree::{Content, Node};
use super::values;
use crate::limits;
use crate::model::{Edge, Operator, Rate, Sink, Source};

/// How far from 1 the shares of a source's rates may add up, so that thirds can be written as 0.333.
const SHARE_TOLERANCE: f64 = 0.0015;
/// The highest rate, and the highest selectivity.
const LARGEST_NUMBER: f64 = 1e9;

/// An edge, and where it is written.
#[derive(Clone)]
pub(super) struct Link {
    pub edge: Edge,
    /// The source of a composite that the edge feeds.
    pub to: Option<String>,
    pub place: Place,
}

/// A source, an operator or a sink, with its edges as they are written.
pub(super) struct Part<'a, T> {
    pub value: T,
    pub links: Vec<Link>,
    pub node: &'a Node,
}

/// The parts of one file, in their order there.
pub(super) struct Parts<'a> {
    pub sources: Vec<Part<'a, Source>>,
    pub operators: Vec<Part<'a, Operator>>,
    pub sinks: Vec<Part<'a, Sink>>,
}

impl<'a> Parts<'a> {
    /// Reads the parts. Those of a composite need no topics.
    pub fn read(file: &mut Table<'a>, is_composite: bool) -> Self {
        let most = limits::SOURCES_OR_SINKS;
        let parts = Self {
            sources: read_all(file, "source", most, |table| read_source(table, is_composite)),
            operators: read_all(file, "operator", limits::OPERATORS, read_operator),
            sinks: read_all(file, "sink", most, |table| read_sink(table, is_composite)),
        };
        for operator in &parts.operators {
            let name = &operator.value.name;
            if parts.sources.iter().any(|source| source.value.name == *name) {
                let problem =
                    format!("{name:?} names a source and an operator; rename one of them");
                file.report().add(&operator.node.place, problem);
            }
        }
        parts
    }
}

/// A part's table, and its name.
struct Named<'a, 'b> {
    name: String,
    table: &'b mut Table<'a>,
}

fn read_all<'a, T>(
    file: &mut Table<'a>,
    kind: &'static str,
    most: usize,
    read: impl Fn(Named<'a, '_>) -> T,
) -> Vec<Part<'a, T>> {
    let entries = file.entries(kind);
    if let Some((_, node)) = entries.get(most) {
        file.report()
            .add(&node.place, format!("a graph may have at most {most} {kind}s; split it"));
    }
    let mut parts = Vec::new();
    for (name, node) in entries.iter().take(most) {
        file.parsed(kind, node, |_| values::check_name(name));
        if let Some(mut table) = Table::open(format!("the {kind} {name:?}"), node, file.report()) {
            let links = if kind == "source" { Vec::new() } else { read_links(&mut table) };
            let value = read(Named { name: name.clone(), table: &mut table });
            table.finish();
            parts.push(Part { value, links, node });
        }
    }
    parts
}

fn read_links(table: &mut Table<'_>) -> Vec<Link> {
    table.require("in", r#"["NAME"], with the sources and operators that feed it"#);
    let items = table.node("in").map_or(&[][..], Node::items);
    if items.len() > limits::EDGES {
        table.complain("in", format!("it may have at most {} inputs", limits::EDGES));
    }
    let read = |item: &Node| {
        let place = item.place.clone();
        if !matches!(item.content, Content::Table(_)) {
            let from = table.parsed("in", item, values::text)?;
            return Some(Link { edge: Edge::new(from), to: None, place });
        }
        let subject = format!("an input of {}", table.subject());
        let mut table = Table::open(subject, item, table.report())?;
        table.require("from", r#""NAME""#);
        let (from, to) = (table.get("from", values::text), table.get("to", values::text));
        let edge = read_edge_policies(&mut table);
        table.finish();
        Some(Link { edge: Edge { from: from?, ..edge }, to, place })
    };
    items.iter().take(limits::EDGES).filter_map(read).collect()
}

fn read_source(Named { name, table }: Named<'_, '_>, is_composite: bool) -> Source {
    if !is_composite {
        table.require("topics", r##"["orders/#"]"##);
    }
    table.refuse("since", "give `tidings graph apply` the flag --since");
    let topics = table.list("topics", |node| Ok(values::pattern(node)?.as_str().to_owned()));
    if let Err(problem) = Limits::default().check_patterns(topics.len()) {
        table.complain("topics", problem);
    }
    Source { name, topics, filter: table.get("filter", values::filter), rates: read_rates(table) }
}

fn read_rates(table: &mut Table<'_>) -> Vec<Rate> {
    let items = table.node("rates").map_or(&[][..], Node::items);
    if items.len() > limits::RATES {
        table.complain("rates", format!("it may have at most {} rates", limits::RATES));
        return Vec::new();
    }
    let sole_share = (items.len() == 1).then_some(1.0);
    let read = |item: &Node| {
        let per_second = values::number(0.0..=LARGEST_NUMBER);
        if let (Content::Scalar(_), Some(share)) = (&item.content, sole_share) {
            return Some(Rate { per_second: table.parsed("rates", item, per_second)?, share });
        }
        let mut table =
            Table::open(format!("a rate of {}", table.subject()), item, table.report())?;
        table.require("per-second", "100");
        if sole_share.is_none() {
            table.require("share", "0.5");
        }
        let per_second = table.get("per-second", per_second);
        let share = table.get("share", values::number(0.0..=1.0)).or(sole_share);
        table.finish();
        Some(Rate { per_second: per_second?, share: share? })
    };
    let mut rates = Vec::from_iter(items.iter().filter_map(read));
    let sum: f64 = rates.iter().map(|rate| rate.share).sum();
    if (sum - 1.0).abs() <= SHARE_TOLERANCE {
        let divisor = if (sum - 1.0).abs() > 1e-9 { sum } else { 1.0 };
        for rate in &mut rates {
            rate.share /= divisor;
        }
    } else if !rates.is_empty() && rates.len() == items.len() {
        let sum = (sum * 1e6).round() / 1e6;
        table.complain("rates", format!("the shares add up to {sum}; make them add up to 1"));
    }
    rates.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
    rates
}

fn read_operator(Named { name, table }: Named<'_, '_>) -> Operator {
    const IN_THE_FOLDER: &str = "a graph never gives a command; define it in NAME.toml of the operators folder, and write use = \"NAME\"";
    const ON_A_SINK: &str = "a [sink.NAME] that the operator feeds has topic, retain and priority";
    table.require("use", r#""NAME", for NAME.toml in the operators folder"#);
    for (key, advice) in [
        ("command", IN_THE_FOLDER),
        ("fallback", IN_THE_FOLDER),
        ("fallbacks", IN_THE_FOLDER),
        ("out", ON_A_SINK),
        ("retain", ON_A_SINK),
        ("priority", ON_A_SINK),
        ("since", "give `tidings graph apply` the flag --since"),
        ("hot", "write replicas = 2, which keeps a hot copy"),
        ("delivery", r#"it belongs to an edge: in = [{ from = "NAME", delivery = "…" }]"#),
        ("deadline", r#"it belongs to an edge: in = [{ from = "NAME", deadline = "…" }]"#),
    ] {
        table.refuse(key, advice);
    }
    let mut operator = Operator::new(name, table.get("use", values::file_name), Vec::new());
    operator.parameters = read_map(table, "parameters", values::scalar);
    operator.labels = read_map(table, "labels", |node| Ok(values::scalar(node)?.to_string()));
    operator.cost = table.get("cost", values::duration);
    operator.selectivity = table.get("selectivity", values::number(0.0..=LARGEST_NUMBER));
    operator.replicas = table.get("replicas", values::whole(1..=limits::REPLICAS)).unwrap_or(1);
    operator.options = read_options(table);
    operator
}

fn read_map<T>(
    table: &mut Table<'_>,
    key: &'static str,
    parse: impl Fn(&Node) -> Result<T, String>,
) -> BTreeMap<String, T> {
    let entries = table.entries(key).iter();
    entries
        .filter_map(|(name, node)| Some((name.clone(), table.parsed(key, node, &parse)?)))
        .collect()
}

fn read_sink(Named { name, table }: Named<'_, '_>, is_composite: bool) -> Sink {
    if !is_composite {
        table.require("topic", r#""totals/{customer}""#);
    }
    let priority = |node: &Node| {
        Priority::try_from(values::whole(0..=9)(node)? as u8).map_err(|error| error.to_string())
    };
    Sink {
        name,
        inputs: Vec::new(),
        topic: table.get("topic", values::topic_template).unwrap_or_default(),
        retain: table.get("retain", values::boolean).unwrap_or(false),
        priority: table.get("priority", priority).unwrap_or_default(),
    }
}
