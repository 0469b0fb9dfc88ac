//! The plots of a report, as SVG.

use std::error::Error;
use std::time::Duration;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::aggregate::{ScenarioReport, latencies};
use super::summary::{Percentiles, Summary};
use crate::timeline::ClusterEvent;

const WIDTH: u32 = 920;
const LABEL_WIDTH: u32 = 150;
/// How many equal spans a plot's time axis is divided into.
const BUCKETS: usize = 100;
pub const FONT: (&str, u32) = ("sans-serif", 15);
pub const GRID: RGBColor = RGBColor(230, 230, 230);
const FAULT: RGBColor = RGBColor(90, 90, 90);
/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 9] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(240, 228, 66),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 153),
];

/// The colour of a node or a line. Colours repeat after the ninth.
pub fn colour(number: usize) -> RGBColor {
    COLOURS[number % COLOURS.len()]
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// The result of drawing on an area.
type Drawn = Result<(), Box<dyn Error>>;
/// A line's name and its points.
type Series = (&'static str, Vec<(f64, f64)>);

/// Runs `draw` on a white canvas of the given height, and returns the SVG text.
pub fn svg(height: u32, draw: impl FnOnce(&Area<'_>) -> Drawn) -> String {
    let mut text = String::new();
    let area = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE)
        .map_err(Into::into)
        .and_then(|()| draw(&area))
        .expect("drawing into a string does not fail");
    drop(area);
    text
}

/// The label for a tick on an axis of categories. Ticks between two categories have none.
fn label_at(labels: &[String], position: f64) -> String {
    match labels.get(position as usize) {
        Some(label) if position.fract() == 0.0 => label.clone(),
        _ => String::new(),
    }
}

/// Formats a tick's value with at most three decimals.
pub fn format_tick(number: &f64) -> String {
    ((number * 1e3).round() / 1e3).to_string()
}

/// Where the time axis ends: at the end of the publishing, or at the last delivery if that is
/// later.
fn end_of(report: &ScenarioReport) -> Duration {
    latencies(&report.plotted_run).map(|(at, _)| at).fold(report.scenario.duration.0, Duration::max)
}

/// Plots a row for each fault, one for each lane in the colours of its leaders, and one of
/// suspicions.
pub fn timeline(report: &ScenarioReport) -> String {
    let scenario = &report.scenario;
    let end = end_of(report);
    let leaderships = report.plotted_run.timeline.leaderships(end);
    let mut rows: Vec<String> =
        scenario.faults.iter().map(|fault| format!("{:.20}", fault.to_string())).collect();
    let first_lane = rows.len();
    if !leaderships.is_empty() {
        rows.extend((0..scenario.node.lanes).map(|lane| format!("lane {lane}")));
        rows.push("suspicions".into());
    }
    // Rows count down from the top.
    let top = rows.len().max(1) as f64 - 1.0;
    let bar = |row: usize, from: Duration, to: Duration, colour: RGBColor| {
        let y = top - row as f64;
        let to = to.max(from + end / 400).min(end);
        Rectangle::new(
            [(from.min(end).as_secs_f64(), y + 0.35), (to.as_secs_f64(), y - 0.35)],
            colour.filled(),
        )
    };
    let faults = scenario.faults.iter().enumerate();
    let faults = faults.map(|(row, fault)| bar(row, fault.at.0, fault.ends(scenario), FAULT));
    let leaders = leaderships.iter().filter(|span| !span.to.is_zero());
    let leaders =
        leaders.map(|span| bar(first_lane + span.lane, span.from, span.to, colour(span.node)));
    let suspicions =
        report.plotted_run.timeline.events.iter().filter_map(|&(at, what)| match what {
            ClusterEvent::Suspected { node, .. } => Some(bar(rows.len() - 1, at, at, colour(node))),
            _ => None,
        });
    svg(70 + 24 * rows.len() as u32, |area| {
        let mut chart = frame(area).build_cartesian_2d(0.0..end.as_secs_f64(), -0.5..top + 0.5)?;
        let label =
            |y: &f64| if y.fract() == 0.0 { label_at(&rows, top - y) } else { String::new() };
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style(FONT)
            .x_desc("seconds");
        mesh.y_labels(rows.len() + 1)
            .y_label_formatter(&label)
            .x_label_formatter(&format_tick)
            .draw()?;
        chart.draw_series(faults.chain(leaders).chain(suspicions))?;
        Ok(())
    })
}

/// A chart with the margins that all plots share, so that their time axes line up.
fn frame<'a, 'b>(area: &'a Area<'b>) -> ChartBuilder<'a, 'a, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(10).margin_right(30).x_label_area_size(45).y_label_area_size(LABEL_WIDTH);
    builder
}

/// Plots how many samples were published and delivered per second.
pub fn rate(report: &ScenarioReport) -> String {
    let end = end_of(report);
    let run = &report.plotted_run;
    let per_second = |times: &mut dyn Iterator<Item = Duration>| {
        let counts = buckets(end, times.map(|at| (at, at)));
        counts.map(|(x, all)| (x, all.len() as f64 * BUCKETS as f64 / end.as_secs_f64())).collect()
    };
    let published = per_second(&mut run.history.published.iter().map(|sample| sample.at));
    let delivered = per_second(&mut latencies(run).map(|(at, _)| at));
    let series = [("delivered", delivered), ("published", published)];
    svg(260, |area| lines(area, &series, Axis::Seconds(end), "samples a second", false))
}

/// Plots the median and the worst latency over time.
pub fn latency(report: &ScenarioReport) -> String {
    let end = end_of(report);
    let figures = buckets(end, latencies(&report.plotted_run))
        .filter_map(|(x, all)| Some((x, Percentiles::of(all)?)));
    let (median, worst) = figures.map(|(x, ms)| ((x, ms.p50), (x, ms.max))).unzip();
    svg(260, |area| {
        lines(
            area,
            &[("worst", worst), ("median", median)],
            Axis::Seconds(end),
            "latency, ms",
            true,
        )
    })
}

/// Sorts pairs of a time and a value into equal spans of time. Yields each span's middle in
/// seconds, with its values.
fn buckets(
    end: Duration,
    values: impl Iterator<Item = (Duration, Duration)>,
) -> impl Iterator<Item = (f64, Vec<Duration>)> {
    let mut buckets = vec![Vec::new(); BUCKETS];
    let width = end.as_secs_f64() / BUCKETS as f64;
    for (at, value) in values {
        let bucket = ((at.as_secs_f64() / width) as usize).min(BUCKETS - 1);
        buckets[bucket].push(value);
    }
    buckets.into_iter().enumerate().map(move |(n, bucket)| ((n as f64 + 0.5) * width, bucket))
}

/// An SVG plot of failover against each variant, and of the heartbeat load too if that varies.
pub fn sweep_plot(reports: &[ScenarioReport]) -> String {
    let labels: Vec<String> =
        reports.iter().map(|report| report.summary.variant.clone().unwrap_or_default()).collect();
    let points = |figure: fn(&Summary) -> Option<f64>| -> Vec<(f64, f64)> {
        reports
            .iter()
            .enumerate()
            .filter_map(|(n, report)| Some((n as f64, figure(&report.summary)?)))
            .collect()
    };
    let times = [
        ("failover, p99", points(|summary| Some(summary.failover_ms?.p99))),
        ("failover, median", points(|summary| Some(summary.failover_ms?.p50))),
        ("reconnection, median", points(|summary| Some(summary.reconnect_ms?.p50))),
    ];
    let load = points(|summary| summary.heartbeats_per_node_per_second);
    let load_varies = load.iter().any(|(_, rate)| (rate / load[0].1 - 1.0).abs() > 0.25);
    svg(if load_varies { 560 } else { 320 }, |area| {
        let (upper, lower) = area.split_vertically(320);
        lines(&upper, &times, Axis::Variants(&labels), "ms", true)?;
        if load_varies {
            lines(
                &lower,
                &[("heartbeats", load)],
                Axis::Variants(&labels),
                "heartbeats/s from a node",
                true,
            )?;
        }
        Ok(())
    })
}

/// What the horizontal axis shows: time up to an end, or the labels of variants.
#[derive(Clone, Copy)]
enum Axis<'a> {
    Seconds(Duration),
    Variants(&'a [String]),
}

/// Splits a line's points wherever a span of time has no point, so that no line is drawn through an outage.
fn stretches<'a>(
    points: &'a [(f64, f64)],
    axis: Axis<'_>,
) -> impl Iterator<Item = &'a [(f64, f64)]> + use<'a> {
    let max_step = match axis {
        Axis::Seconds(end) => 1.5 * end.as_secs_f64() / BUCKETS as f64,
        Axis::Variants(_) => f64::INFINITY,
    };
    points.chunk_by(move |one, next| next.0 - one.0 <= max_step)
}

/// Draws a line chart, whose vertical axis is in `unit` and is logarithmic if `is_log`.
fn lines(area: &Area<'_>, series: &[Series], axis: Axis<'_>, unit: &str, is_log: bool) -> Drawn {
    let scale = |y: f64| if is_log { y.max(0.01).log10() } else { y };
    let all = || series.iter().flat_map(|(_, points)| points).map(|&(_, y)| scale(y));
    let low = all().reduce(f64::min).unwrap_or(0.0);
    let high = all().reduce(f64::max).unwrap_or(0.0);
    let heights = if is_log { low.floor()..high.floor() + 1.0 } else { 0.0..1.1 * high.max(1.0) };
    let y_labels = if is_log { (heights.end - heights.start) as usize + 1 } else { 6 };
    let (span, x_labels, title) = match axis {
        Axis::Seconds(end) => (0.0..end.as_secs_f64(), 10, "seconds"),
        Axis::Variants(labels) => (-0.5..labels.len() as f64 - 0.5, labels.len() + 1, ""),
    };
    let x_label = |x: &f64| match axis {
        Axis::Seconds(_) => format_tick(x),
        Axis::Variants(labels) => label_at(labels, *x),
    };
    let y_label = |y: &f64| format_tick(&if is_log { 10f64.powf(*y) } else { *y });
    let mut chart = frame(area).build_cartesian_2d(span, heights)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(GRID).label_style(FONT).x_desc(title).y_desc(unit);
    mesh.x_labels(x_labels)
        .y_labels(y_labels)
        .x_label_formatter(&x_label)
        .y_label_formatter(&y_label)
        .draw()?;
    for ((name, points), colour) in series.iter().zip((0..).map(colour)) {
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
        for (index, stretch) in stretches(points, axis).enumerate() {
            let line = LineSeries::new(
                stretch.iter().map(|&(x, y)| (x, scale(y))),
                colour.filled().stroke_width(2),
            );
            let dot = if matches!(axis, Axis::Variants(_)) {
                4
            } else {
                2 * u32::from(stretch.len() == 1)
            };
            let drawn = chart.draw_series(line.point_size(dot))?;
            if index == 0 {
                drawn.label(*name).legend(key);
            }
        }
    }
    if series.len() == 1 {
        return Ok(());
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(FONT)
        .background_style(WHITE.mix(0.8))
        .draw()?)
}
