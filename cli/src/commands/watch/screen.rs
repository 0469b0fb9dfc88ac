//! What `tidings top` draws.
//!
//! An overview is one report on the whole cluster. It has the `vitals`, or metrics, of each node that
//! responded, and the health conditions, which are the problems and warnings that the nodes see.

use std::collections::VecDeque;
use std::time::Duration;

use bytesize::ByteSize;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, RenderDirection, Row, Sparkline, Table};
use tidings_client::Timestamp;
use tidings_client::status::{ConditionKind, HealthState, MemberState, Severity};
use tidings_client::vitals::{ClusterEvent, EventKind, NodeOverview, Overview, Vitals};

use super::lanes::leader_view;
use super::{keyed_lanes, stages};
use crate::output::{escape, or_dash, show_age, show_time};

/// How many seconds of rates are kept, which is more than any terminal has columns for.
const SECONDS_KEPT: usize = 600;
const CONDITIONS_SHOWN: usize = 3;

/// The latest overview of the cluster, and the recent rates.
pub struct Screen {
    overview: Overview,
    /// The samples published and delivered in each second, the latest first.
    rates: VecDeque<[u64; 2]>,
    /// Why the last refresh failed, if it did. The figures are then old.
    pub stale_reason: Option<String>,
}

/// A titled rule above one part of the screen.
fn section(title: impl Into<String>) -> Block<'static> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Color::DarkGray)
        .title(Line::from(title.into() + " ").bold().fg(Color::Reset))
}

/// Splits an area into a left and a right half.
fn halves(area: Rect) -> [Rect; 2] {
    Layout::horizontal([Fill(1); 2]).spacing(2).areas(area)
}

/// The time of day in UTC, as `HH:MM:SS`.
fn clock(time: Timestamp) -> String {
    show_time(time)[11..19].to_owned()
}

/// A table with a colour for each row. Each column is as wide as its widest cell, up to 40.
fn table<const N: usize>(
    header: [&'static str; N],
    rows: Vec<([String; N], Color)>,
) -> Table<'static> {
    let rows = Vec::from_iter(
        rows.into_iter()
            .map(|(cells, colour)| (cells.map(|cell| Line::from(escape(&cell))), colour)),
    );
    let width = |column: usize| {
        rows.iter().map(|(cells, _)| cells[column].width()).fold(header[column].len(), usize::max)
    };
    let widths = Vec::from_iter((0..N).map(|column| Length(width(column).min(40) as u16)));
    Table::new(rows.into_iter().map(|(cells, colour)| Row::new(cells).fg(colour)), widths)
        .header(Row::new(header).dim())
        .column_spacing(2)
}

impl Screen {
    pub fn new(overview: Overview) -> Self {
        let mut screen =
            Self { overview: Overview::default(), rates: VecDeque::new(), stale_reason: None };
        screen.update(overview);
        screen
    }

    /// Takes a new overview. This is called once a second.
    pub fn update(&mut self, overview: Overview) {
        self.overview = overview;
        self.stale_reason = None;
        let sum = |[published, delivered]: [u64; 2], node: &Vitals| {
            [published + node.recent.published, delivered + node.recent.delivered]
        };
        self.rates.push_front(self.vitals().fold([0, 0], sum));
        self.rates.truncate(SECONDS_KEPT);
    }

    /// The metrics of each node that responded.
    fn vitals(&self) -> impl Iterator<Item = &Vitals> {
        self.overview.nodes.iter().filter_map(|node| node.vitals.as_ref())
    }

    /// How many lanes the cluster has, or 0 if no node responded.
    fn lanes(&self) -> usize {
        self.vitals().map(|vitals| vitals.lanes.len()).max().unwrap_or(0)
    }

    /// Draws the whole screen. From the top: health, nodes, rates, lanes beside lagging subscribers, any
    /// keys and schedules, any stages, and events. No table gets more rows than a third of the height.
    pub fn draw(&self, frame: &mut Frame<'_>) {
        let third = usize::from(frame.area().height / 3);
        let rows = |count: usize| Length(count.min(third) as u16 + 2);
        let stages = stages::all(&self.overview);
        let keyed_rows = keyed_lanes::rows(&self.overview);
        let parts = [
            Length(1 + self.conditions().count() as u16),
            rows(self.overview.nodes.len()),
            Length(4),
            rows(self.lanes()),
            if keyed_rows.is_empty() { Length(0) } else { rows(keyed_rows.len()) },
            if stages.is_empty() { Length(0) } else { rows(stages.len()) },
            Fill(1),
        ];
        let [head, nodes, rates, middle, keyed, below, events] =
            Layout::vertical(parts).areas(frame.area());

        let lines = [self.headline()].into_iter().chain(self.conditions());
        frame.render_widget(Paragraph::new(Vec::from_iter(lines)), head);
        frame.render_widget(self.nodes().block(section("Nodes")), nodes);
        self.draw_rates(frame, rates);
        frame.render_widget(self.lane_table().block(section("Lanes")), halves(middle)[0]);
        self.draw_laggards(frame, halves(middle)[1]);
        let keyed_rows = keyed_rows.into_iter().map(|row| (row, Color::Reset)).collect();
        let title = "Keys, ids and schedules, with their shares of the limits";
        frame.render_widget(table(keyed_lanes::HEADER, keyed_rows).block(section(title)), keyed);
        let row = |stage: stages::Stage| {
            (stage.row(), if stage.is_active() { Color::Reset } else { Color::Red })
        };
        frame.render_widget(
            table(stages::HEADER, stages.into_iter().map(row).collect()).block(section("Stages")),
            below,
        );
        self.draw_events(frame, events);
    }

    /// Draws the published and the delivered rate side by side, with the latest second on the right.
    fn draw_rates(&self, frame: &mut Frame<'_>, area: Rect) {
        let charts = [("Published", Color::Blue), ("Delivered", Color::Green)];
        for (index, (area, (name, colour))) in halves(area).into_iter().zip(charts).enumerate() {
            let data =
                Vec::from_iter(self.rates.iter().take(area.width.into()).map(|rates| rates[index]));
            let peak = data.iter().max().unwrap_or(&0);
            let title = format!("{name} {}/s, peak {peak}", self.rates[0][index]);
            let chart = Sparkline::default().data(data).direction(RenderDirection::RightToLeft);
            frame.render_widget(chart.fg(colour).block(section(title)), area);
        }
    }

    /// The gravest health conditions, or none if the figures are old.
    fn conditions(&self) -> impl Iterator<Item = Line<'static>> {
        let shown = if self.stale_reason.is_none() { CONDITIONS_SHOWN } else { 0 };
        self.overview.health.conditions.iter().take(shown).map(|condition| {
            let colour =
                if condition.severity >= Severity::Problem { Color::Red } else { Color::Yellow };
            Line::from(escape(&condition.message)).fg(colour)
        })
    }

    /// Whether every node has responded, and every durable subscription and group has been measured
    /// by its lane's leader.
    fn knows_every_lag(&self) -> bool {
        self.overview
            .nodes
            .iter()
            .all(|node| node.vitals.as_ref().is_none_or(|vitals| vitals.lags_known))
            && !self.overview.health.has(ConditionKind::NoAnswer)
            && (0..self.lanes()).all(|lane| leader_view(&self.overview, lane).is_some())
            && !self.overview.health.has(ConditionKind::MajorityLost)
    }

    /// The top line: the cluster's health and how many nodes are up, or why the figures are old.
    fn headline(&self) -> Line<'static> {
        let up = self.vitals().count();
        let all = self.overview.nodes.len();
        let time = clock(self.overview.time);
        if let Some(stale_reason) = &self.stale_reason {
            return Line::from(escape(&format!(
                "unknown: {stale_reason}; these figures are from {time} UTC"
            )))
            .red()
            .bold();
        }
        let state = self.overview.health.state;
        let colour = match state {
            HealthState::Healthy => Color::Green,
            HealthState::Unknown => Color::Yellow,
            _ => Color::Red,
        };
        let summary = format!("{state}: {up} of {all} nodes up").bold().fg(colour);
        Line::from_iter([
            summary,
            escape(&format!("  {time} UTC, from {}", self.overview.reported_by)).into(),
            "  q to leave".dim(),
        ])
    }

    /// The table of nodes. Those that are down come first, so that a small terminal shows them.
    fn nodes(&self) -> Table<'static> {
        let health = &self.overview.health;
        let has = |node: &NodeOverview, kind| {
            health
                .conditions
                .iter()
                .any(|one| one.kind == kind && one.node.as_ref() == Some(&node.name))
        };
        let row = |node: &NodeOverview| {
            let (state, colour) = match (&node.vitals, node.state) {
                (None, _)
                    if has(node, ConditionKind::NoAnswer)
                        || health.has(ConditionKind::MajorityLost) =>
                {
                    ("unknown", Color::Yellow)
                }
                (None, _) => ("down", Color::Red),
                _ if health.has(ConditionKind::MajorityLost) => ("cut off", Color::Red),
                _ if has(node, ConditionKind::StorageFull) => ("full", Color::Red),
                _ if has(node, ConditionKind::ReplicaLagging) => ("lagging", Color::Yellow),
                (_, MemberState::Drained) => ("drained", Color::Yellow),
                (_, MemberState::Leaving) => ("leaving", Color::Yellow),
                _ => ("up", Color::Reset),
            };
            let milliseconds = |ms: Option<f64>| or_dash(ms.map(|ms| format!("{ms:.1}")));
            let figures = node.vitals.as_ref().map(|v| {
                [
                    v.clients.to_string(),
                    v.subscriptions.to_string(),
                    v.recent.published.to_string(),
                    v.recent.delivered.to_string(),
                    milliseconds(v.recent.latency_p50_ms),
                    milliseconds(v.recent.latency_p99_ms),
                    ByteSize(v.stored_bytes).to_string(),
                ]
            });
            let mut cells = [node.name.clone(), state.to_owned()]
                .into_iter()
                .chain(figures.into_iter().flatten());
            (std::array::from_fn(|_| or_dash(cells.next())), colour)
        };
        let mut nodes = Vec::from_iter(&self.overview.nodes);
        nodes.sort_by_key(|node| node.vitals.is_some());
        table(
            ["NODE", "STATE", "CLIENTS", "SUBS", "IN/S", "OUT/S", "P50 MS", "P99 MS", "STORED"],
            nodes.into_iter().map(row).collect(),
        )
    }

    fn lane_table(&self) -> Table<'static> {
        let row = |number: usize| match leader_view(&self.overview, number) {
            Some(lane) => (
                [
                    number.to_string(),
                    or_dash(lane.leader.as_ref()),
                    lane.stored_per_second.to_string(),
                    ByteSize(lane.stored_bytes).to_string(),
                ],
                Color::Reset,
            ),
            None => ([number.to_string(), "none".into(), "-".into(), "-".into()], Color::Red),
        };
        table(["LANE", "LEADER", "IN/S", "STORED"], (0..self.lanes()).map(row).collect())
    }

    /// Draws the subscribers that are behind, the furthest first. With none, it says "none" only if every
    /// lag is known.
    fn draw_laggards(&self, frame: &mut Frame<'_>, area: Rect) {
        let mut all = Vec::from_iter(self.vitals().flat_map(|vitals| &vitals.laggards));
        let block = section("Lagging subscribers");
        if all.is_empty() {
            let text = if self.knows_every_lag() { "none" } else { "unknown" };
            frame.render_widget(Paragraph::new(text.dim()).block(block), area);
            return;
        }
        all.sort_by(|a, b| b.lag_seconds.total_cmp(&a.lag_seconds));
        let rows = all.into_iter().map(|one| {
            let name = format!("{}{}", if one.client { "client " } else { "" }, one.name);
            (
                [show_age(Duration::try_from_secs_f64(one.lag_seconds).unwrap_or_default()), name],
                Color::Yellow,
            )
        });
        frame.render_widget(table(["BEHIND", "SUBSCRIBER"], rows.collect()).block(block), area);
    }

    fn draw_events(&self, frame: &mut Frame<'_>, area: Rect) {
        let line = |event: &ClusterEvent| {
            let colour = match event.kind {
                EventKind::Down | EventKind::Gap => Color::Red,
                EventKind::Up => Color::Green,
                _ => Color::Reset,
            };
            let is_today = show_time(event.time)[..10] == show_time(self.overview.time)[..10];
            let when =
                if is_today { clock(event.time) } else { show_time(event.time)[..10].to_owned() };
            let who = event.user.as_ref().map(|user| format!(" (by {user})")).unwrap_or_default();
            Line::from_iter([
                (when + "  ").dim(),
                escape(&format!("{}{who}", event.message)).fg(colour),
            ])
        };
        let lines = Vec::from_iter(self.overview.events.iter().rev().map(line));
        frame.render_widget(Paragraph::new(lines).block(section("Events, the latest first")), area);
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use tidings_protocol::reports::{cluster_event, node_overview};
    use tidings_protocol::{Member, NodeId};

    use super::*;

    #[test]
    fn a_dead_node_shows_and_text_stays_text_at_any_size() {
        let mut overview = Overview::default();
        let member = |n| Member::new(NodeId(n), format!("n{n}"), ([127, 0, 0, 1], 7400).into());
        overview.nodes =
            (1..=20).map(|n| node_overview(&member(n), (n < 20).then(Vitals::default))).collect();
        overview.events =
            vec![cluster_event(overview.time, EventKind::Action, "n1".into(), "\u{1b}[2J")];
        let screen = Screen::new(overview);
        let drawn = |width, height| {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            terminal.draw(|frame| screen.draw(frame)).unwrap();
            terminal.backend().to_string()
        };
        for text in ["19 of 20 nodes up", "n20   down", r"\u{1b}[2J"] {
            assert!(drawn(80, 24).contains(text), "{}", drawn(80, 24));
        }
        assert!(drawn(8, 2).contains("unknown") || drawn(8, 2).contains("Nodes"));
    }
}
