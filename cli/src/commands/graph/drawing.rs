//! Draws a graph's status as text.
//!
//! The nodes come one below another, each after all that feed it. A line runs down the left margin
//! from each node that sends, and an arrow leaves that line above each node that it feeds.

use std::collections::BTreeMap;

use tidings_graph::documents::{CopyStatus, EdgeStatus, GraphStatus, OperatorStatus, Role};

use crate::output::escape;

/// The whole drawing, with no line break at its end. Text from the cluster is escaped.
pub fn draw(status: &GraphStatus) -> String {
    let mut lines = heading(status);
    lines.extend(nodes(status).into_lines());
    if !status.retiring.is_empty() {
        let names = status.retiring.join(", ");
        lines.extend([String::new(), format!("removed, and finishing their inputs: {names}")]);
    }
    if !status.problems.is_empty() {
        lines.push(String::new());
        lines.extend(status.problems.iter().map(|problem| format!("problem: {problem}")));
    }
    Vec::from_iter(lines.iter().map(|line| escape(line.trim_end()))).join("\n")
}

fn heading(status: &GraphStatus) -> Vec<String> {
    let mut lines = vec![format!("the graph {} is {}", status.name, status.state)];
    if let Some(configuration) = &status.configuration {
        let rates = configuration.rates.iter().filter(|(_, rate)| **rate > 0.0);
        let rates = rates.map(|(source, rate)| format!(", {source} up to {rate}/s"));
        let (number, count) = (configuration.index.saturating_add(1), configuration.count);
        lines.push(format!("configuration {number} of {count}{}", String::from_iter(rates)));
    }
    if let (Some(promised), Some(planned)) = (status.promised_completeness, status.completeness) {
        lines.push(format!("completeness {planned:.2}, promised {promised}"));
    }
    lines
}

fn nodes(status: &GraphStatus) -> Canvas<'_> {
    let edges_into = |name: &str, is_sink: bool| {
        Vec::from_iter(status.edges.iter().filter(|it| it.to == name && it.is_to_sink == is_sink))
    };
    let mut canvas = Canvas::new(&status.edges);
    for source in &status.sources {
        let (name, topics) = (&source.name, source.topics.join(" "));
        canvas.begin_node(&[]);
        canvas.title(Some(name), format!("source {name}: {topics}, {:.1}/s", source.rate));
    }
    for operator in &status.operators {
        canvas.begin_node(&edges_into(&operator.name, false));
        canvas.title(Some(&operator.name), operator_title(operator));
        canvas.detail(&measurements(operator));
        for copy in &operator.copies {
            canvas.detail(&copy_line(copy, operator, status));
        }
    }
    for sink in &status.sinks {
        let (name, topic, priority) = (&sink.name, &sink.topic, sink.priority);
        canvas.begin_node(&edges_into(name, true));
        canvas.title(None, format!("sink {name}: {topic}, priority {priority}"));
    }
    canvas
}

fn operator_title(operator: &OperatorStatus) -> String {
    let OperatorStatus { name, priority, replicas, partitions, .. } = operator;
    let uses = operator.uses.as_ref().map_or("built in".into(), |uses| format!("uses {uses}"));
    let mut parts = vec![format!("operator {name}: {uses}"), format!("priority {priority}")];
    parts.push(format!("{replicas} {}", if *replicas == 1 { "replica" } else { "replicas" }));
    if *partitions > 1 {
        parts.push(format!("{partitions} partitions"));
    }
    if !operator.is_running {
        parts.push("NOT RUNNING".into());
    }
    parts.join(", ")
}

fn measurements(operator: &OperatorStatus) -> String {
    let figure = |name, measured: Option<f64>, declared: Option<f64>, spell: fn(f64) -> String| {
        let measured = measured.map_or_else(|| "not measured".into(), spell);
        let declared = declared.map(|it| format!(" (declared {})", spell(it))).unwrap_or_default();
        format!("{name} {measured}{declared}")
    };
    let (ratio, totals) = (|ratio| format!("{ratio:.2}"), operator.totals);
    let mut parts = vec![
        figure("cost", operator.measured_cost, operator.declared_cost, show_seconds),
        figure("selectivity", operator.measured_selectivity, operator.declared_selectivity, ratio),
    ];
    parts.extend(counts([
        (operator.queued as u64, "queued"),
        (totals.capped, "capped"),
        (totals.dead_letters, "sent to dead letters"),
    ]));
    parts.join(", ")
}

fn copy_line(copy: &CopyStatus, operator: &OperatorStatus, status: &GraphStatus) -> String {
    let agent = status.agents.iter().find(|agent| agent.name == copy.agent);
    let host = agent.map_or("gone".into(), |agent| format!("host {}", agent.host));
    let replica = match copy.replica {
        Some(index) => format!("replica {index}"),
        None => "handing over".into(),
    };
    let mut by_role = BTreeMap::<Role, Vec<String>>::new();
    for (partition, role) in &copy.partitions {
        by_role.entry(*role).or_default().push(partition.to_string());
    }
    let mut parts = vec![role_name(copy.role).to_owned()];
    if operator.partitions > 1 && !by_role.is_empty() {
        let spell =
            |(role, all): (Role, Vec<_>)| format!("{} for {}", role_name(role), all.join(" "));
        parts = by_role.into_iter().rev().map(spell).collect();
    }
    if copy.replica.is_some() && !copy.is_on {
        parts.push("switched off".into());
    }
    format!("{replica} on {} ({host}): {}, {:.2} cores", copy.agent, parts.join(", "), copy.cores)
}

fn role_name(role: Role) -> &'static str {
    match role {
        Role::Absent => "absent",
        Role::Loading => "loading",
        Role::Cold => "cold standby",
        Role::Hot => "hot standby",
        Role::Active => "active",
    }
}

fn edge_label(edge: &EdgeStatus) -> String {
    let mut parts = vec![format!("from {}: {:.1}/s", edge.from, edge.rate)];
    parts.extend(edge.lag_seconds.map(|lag| format!("lag {}", show_seconds(lag))));
    parts.push(format!("{} in all", edge.count));
    parts.extend(counts([
        (edge.shed, "shed"),
        (edge.expired, "past the deadline"),
        (edge.late, "late"),
    ]));
    parts.join(", ")
}

/// Spells the counts that are not zero.
fn counts(all: [(u64, &str); 3]) -> impl Iterator<Item = String> {
    all.into_iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"))
}

fn show_seconds(seconds: f64) -> String {
    match seconds {
        0.0 => "0ms".into(),
        ..0.01 => format!("{:.2}ms", seconds * 1e3),
        ..1.0 => format!("{:.0}ms", seconds * 1e3),
        _ => format!("{seconds:.1}s"),
    }
}

/// One line of the drawing.
struct Row {
    margin: Vec<char>,
    /// What fills the margin up to the widest one, and what then leads to the text.
    filler: (char, &'static str),
    text: String,
}

/// The rows so far, and the lines that run on below them.
struct Canvas<'a> {
    rows: Vec<Row>,
    /// The sender whose line is in each column of the margin.
    columns: Vec<Option<&'a str>>,
    /// How many of each sender's edges are yet to be drawn.
    edges_left: BTreeMap<&'a str, usize>,
}

impl<'a> Canvas<'a> {
    fn new(edges: &'a [EdgeStatus]) -> Self {
        let mut edges_left = BTreeMap::new();
        for edge in edges {
            *edges_left.entry(edge.from.as_str()).or_default() += 1;
        }
        Self { rows: Vec::new(), columns: Vec::new(), edges_left }
    }

    /// A margin in which a horizontal line leaves a column, by the corner that is given with it.
    fn margin(&self, turn: Option<(usize, char)>) -> Vec<char> {
        let mark = |(column, sender): (usize, &Option<_>)| match (turn, sender) {
            (Some((at, corner)), _) if column == at => corner,
            (Some((at, _)), None) if column > at => '─',
            (_, Some(_)) => '│',
            (_, None) => ' ',
        };
        self.columns.iter().enumerate().map(mark).collect()
    }

    /// Adds an empty row, and an arrow for each edge into the next node.
    fn begin_node(&mut self, edges: &[&'a EdgeStatus]) {
        self.detail("");
        for edge in edges {
            let left = self.edges_left.entry(&edge.from).or_default();
            *left = left.saturating_sub(1);
            let is_last = *left == 0;
            let column = self.columns.iter().position(|sender| *sender == Some(&edge.from));
            let margin = self.margin(column.map(|at| (at, if is_last { '╰' } else { '├' })));
            self.rows.push(Row { margin, filler: ('─', "─▶ "), text: edge_label(edge) });
            if is_last && let Some(column) = column {
                self.columns[column] = None;
            }
        }
    }

    /// Adds a node's first row. Its line begins there, if it is a sender.
    fn title(&mut self, sender: Option<&'a str>, text: String) {
        let Some(sender) = sender.filter(|name| self.edges_left.contains_key(name)) else {
            return self.rows.push(Row { margin: self.margin(None), filler: (' ', " ■ "), text });
        };
        let column = self.columns.iter().position(Option::is_none).unwrap_or(self.columns.len());
        self.columns.resize(self.columns.len().max(column + 1), None);
        self.columns[column] = Some(sender);
        let margin = self.margin(Some((column, '╭')));
        self.rows.push(Row { margin, filler: ('─', "─● "), text });
    }

    fn detail(&mut self, text: &str) {
        let (margin, text) = (self.margin(None), text.to_owned());
        self.rows.push(Row { margin, filler: (' ', "     "), text });
    }

    fn into_lines(self) -> impl Iterator<Item = String> {
        let width = self.columns.len();
        self.rows.into_iter().map(move |Row { mut margin, filler: (filler, lead), text }| {
            margin.resize(width, filler);
            format!("{}{lead}{text}", String::from_iter(margin))
        })
    }
}

#[cfg(test)]
mod tests {
    use tidings_graph::documents::{GraphState, SinkStatus, SourceStatus};

    use super::*;

    #[test]
    fn branches_part_and_meet_and_text_stays_text() {
        let edge = |from: &str, to: &str, is_to_sink| {
            let (from, to) = (from.into(), to.into());
            EdgeStatus { from, to, is_to_sink, rate: 4.0, count: 9, ..EdgeStatus::default() }
        };
        let operator = |name: &str| OperatorStatus {
            name: name.into(),
            replicas: 1,
            is_running: true,
            measured_cost: Some(0.025),
            measured_selectivity: Some(0.5),
            ..OperatorStatus::default()
        };
        let status = GraphStatus {
            name: "g".into(),
            state: GraphState::Degraded,
            sources: vec![SourceStatus { name: "in".into(), topics: vec!["a".into()], rate: 4.0 }],
            operators: vec![operator("x"), operator("y")],
            sinks: vec![SinkStatus { name: "x".into(), topic: "b".into(), ..Default::default() }],
            edges: vec![
                EdgeStatus { lag_seconds: Some(1.5), shed: 3, ..edge("in", "x", false) },
                edge("in", "y", false),
                edge("x", "x", true),
                edge("y", "x", true),
            ],
            problems: vec!["\u{1b}[2J".into()],
            ..GraphStatus::default()
        };
        let expected = r"the graph g is degraded

╭──● source in: a, 4.0/s
│
├──▶ from in: 4.0/s, lag 1.5s, 9 in all, 3 shed
│╭─● operator x: built in, priority 0, 1 replica
││     cost 25ms, selectivity 0.50
││
╰│─▶ from in: 4.0/s, 9 in all
╭│─● operator y: built in, priority 0, 1 replica
││     cost 25ms, selectivity 0.50
││
│╰─▶ from x: 4.0/s, 9 in all
╰──▶ from y: 4.0/s, 9 in all
   ■ sink x: b, priority 0

problem: \u{1b}[2J";
        assert_eq!(draw(&status), expected);
    }
}
