//! The results, as a table in Markdown and as a plot.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::measure::Measurement;
use crate::rows::Row;

pub type Results = (Row, [Measurement; 2]);

pub const HEADER: &str = "| Work | Tidings | Against | Its figure | Ratio | Target | Servers' µs | Clients' µs | Peak MiB |\n| --- | --- | --- | --- | --- | --- | --- | --- | --- |";

/// To three significant figures.
pub fn round(value: f64) -> String {
    let (value, suffix) = match value {
        1e6.. => (value / 1e6, "M"),
        1e4.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    format!("{value:.*}{suffix}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

pub fn line((row, results): &Results) -> String {
    let both = |field: fn(&Measurement) -> Option<f64>| {
        Vec::from_iter(results.iter().filter_map(field).map(round)).join(", ")
    };
    let targets = [
        row.least_ratio.map(|least| least.to_string()),
        row.most.map(|most| format!("≤ {most}{}", row.unit)),
    ];
    let target = Vec::from_iter(targets.into_iter().flatten()).join(", ")
        + if row.is_met(results) { "" } else { " **missed**" };
    let [ours, theirs] = results.map(|side| round(side.value) + row.unit);
    let costs = [
        both(|side| side.server_us),
        both(|side| side.client_us),
        both(|side| Some(side.peak_bytes? / 1_048_576.0)),
    ];
    format!(
        "| {} | {ours} | {} | {theirs} | {} | {target} | {} |",
        row.work,
        row.against,
        round(row.ratio(results)),
        costs.join(" | ")
    )
}

/// Each ratio that has a target, on a logarithmic scale.
pub fn plot(all: &[Results], file: &Path) -> Result<()> {
    let rows = Vec::from_iter(all.iter().filter_map(|(row, results)| {
        Some((row, row.least_ratio?, row.ratio(results), row.is_met(results)))
    }));
    let area = SVGBackend::new(file, (860, 70 + 28 * rows.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(12)
        .x_label_area_size(44)
        .margin_left(370)
        .build_cartesian_2d((0.3..100.0).log_scale(), rows.len() as f64 - 0.5..-0.5)?;
    let font = ("sans-serif", 16).into_font();
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(WHITE)
        .label_style(font.clone())
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .x_desc("How many times better Tidings is. The mark is the target")
        .draw()?;
    for (place, &(row, least, ratio, is_met)) in rows.iter().enumerate() {
        let (y, colour) =
            (place as f64, if is_met { RGBColor(28, 100, 209) } else { RGBColor(198, 47, 54) });
        let style = |side| TextStyle::from(font.clone()).pos(Pos::new(side, VPos::Center));
        chart.draw_series([Rectangle::new(
            [(1.0, y - 0.3), (ratio.clamp(0.3, 100.0), y + 0.3)],
            colour.filled(),
        )])?;
        chart.draw_series([PathElement::new(
            [(least, y - 0.42), (least, y + 0.42)],
            BLACK.stroke_width(2),
        )])?;
        chart.draw_series([Text::new(
            round(ratio),
            (1.08 * ratio.max(least).clamp(1.0, 70.0), y),
            style(HPos::Left),
        )])?;
        area.draw(&Text::new(
            format!("{}, beside {}", row.work, row.against),
            chart.backend_coord(&(0.3, y)),
            style(HPos::Right),
        ))?;
    }
    Ok(area.present()?)
}
