//! The results, as a table in Markdown and as a plot.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::peers::measurement::Measurement;
use crate::peers::rows::Row;
use crate::peers::workloads::stages::{SLA, ScalingRun};

/// A row with the median measurement of each side: first Tidings, then what it is compared with.
pub type Results = (Row, [Measurement; 2]);

pub const HEADER: &str = "| Work | Tidings | Against | Its figure | Ratio | Target | Servers' µs | Clients' µs | Peak MiB |\n| --- | --- | --- | --- | --- | --- | --- | --- | --- |";

/// Spells a value to three significant figures, with `k` or `M` for a large one.
pub fn three_figures(value: f64) -> String {
    let (value, suffix) = match value {
        1e6.. => (value / 1e6, "M"),
        1e4.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    format!("{value:.*}{suffix}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

/// One row of the Markdown table under [`HEADER`].
pub fn line((row, results): &Results) -> String {
    let both = |field: fn(&Measurement) -> Option<f64>| {
        Vec::from_iter(results.iter().filter_map(field).map(three_figures)).join(", ")
    };
    let targets = [
        row.min_ratio.map(|least| least.to_string()),
        row.max_value.map(|max_value| format!("< {max_value}{}", row.unit)),
    ];
    let target = Vec::from_iter(targets.into_iter().flatten()).join(", ")
        + if row.is_met(results) { "" } else { " **missed**" };
    let [ours, theirs] = results.map(|side| three_figures(side.value) + row.unit);
    let costs = [
        both(|side| side.server_us),
        both(|side| side.client_us),
        both(|side| Some(side.peak_bytes? / 1_048_576.0)),
    ];
    format!(
        "| {} | {ours} | {} | {theirs} | {} | {target} | {} |",
        row.work,
        row.against,
        three_figures(row.ratio(results)),
        costs.join(" | ")
    )
}

/// Draws each row's ratio as a bar on a logarithmic scale.
pub fn plot(all: &[Results], file: &Path) -> Result<()> {
    let rows = Vec::from_iter(all.iter().map(|(row, results)| (row, row.ratio(results))));
    let area = SVGBackend::new(file, (940, 70 + 28 * rows.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(12)
        .x_label_area_size(44)
        .margin_left(440)
        .margin_right(30)
        .build_cartesian_2d((0.1..100.0).log_scale(), rows.len() as f64 - 0.5..-0.5)?;
    let font = ("sans-serif", 16).into_font();
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(WHITE)
        .label_style(font.clone())
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .x_desc("How many times better Tidings is. Red is a loss, and a mark the target")
        .draw()?;
    for (index, &(row, ratio)) in rows.iter().enumerate() {
        let y = index as f64;
        let colour = if ratio >= 1.0 { RGBColor(28, 100, 209) } else { RGBColor(198, 47, 54) };
        let style = |side| TextStyle::from(font.clone()).pos(Pos::new(side, VPos::Center));
        chart.draw_series([Rectangle::new(
            [(1.0, y - 0.3), (ratio.clamp(0.1, 100.0), y + 0.3)],
            colour.filled(),
        )])?;
        chart.draw_series(row.min_ratio.map(|least| {
            PathElement::new([(least, y - 0.42), (least, y + 0.42)], BLACK.stroke_width(2))
        }))?;
        chart.draw_series([Text::new(
            three_figures(ratio),
            (1.08 * ratio.max(row.min_ratio.unwrap_or(0.0)).clamp(1.0, 70.0), y),
            style(HPos::Left),
        )])?;
        area.draw(&Text::new(
            format!("{}, beside {}", row.work, row.against),
            chart.backend_coord(&(0.1, y)),
            style(HPos::Right),
        ))?;
    }
    Ok(area.present()?)
}

/// Draws the latency and the number of workers over time.
pub fn plot_scaling(scaling_run: &ScalingRun, file: &Path) -> Result<()> {
    let area = SVGBackend::new(file, (860, 400)).into_drawing_area();
    let font = ("sans-serif", 16).into_font();
    area.fill(&WHITE)?;
    let (upper, lower) = area.split_vertically(240);
    let end = scaling_run.last().at;
    let sla = SLA.as_secs_f64();
    let points = || scaling_run.points.iter().step_by(10);
    let latencies = Vec::from_iter(points().map(|point| (point.at, point.latency)));
    let workers = Vec::from_iter(points().map(|point| (point.at, point.workers as f64)));
    for (area, series, title, marks) in
        [(upper, latencies, "latency, s", Some(sla)), (lower, workers, "lately answering", None)]
    {
        let top = 1.2 * series.iter().map(|point| point.1).fold(sla, f64::max);
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .x_label_area_size(24)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        chart
            .configure_mesh()
            .light_line_style(WHITE)
            .y_labels(5)
            .label_style(font.clone())
            .x_label_formatter(&|at| format!("{at} s"))
            .y_desc(title)
            .draw()?;
        chart.draw_series(LineSeries::new(series, RGBColor(28, 100, 209).stroke_width(2)))?;
        chart.draw_series(LineSeries::new(
            [(scaling_run.killed_at, 0.0), (scaling_run.killed_at, top)],
            BLACK,
        ))?;
        if let Some(sla) = marks {
            chart.draw_series(LineSeries::new([(0.0, sla), (end, sla)], RED))?;
            chart.draw_series([
                Text::new("SLA", (0.5, 1.1 * sla), font.clone()),
                Text::new(
                    "a worker is killed",
                    (scaling_run.killed_at + 0.4, 0.98 * top),
                    font.clone(),
                ),
            ])?;
        }
    }
    Ok(area.present()?)
}
