//! The plot of cost against completeness.

use plotters::prelude::*;

use super::trial::{Strategy, Trial};
use crate::report::plots::{FONT, GRID, colour, format_tick, svg};

/// An SVG plot with a dot for each graph and strategy, and a line at each promise.
pub fn cost_plot(trials: &[Trial]) -> String {
    const COSTS: std::ops::Range<f64> = 0.95..2.05;
    svg(440, |area| {
        let mut frame = ChartBuilder::on(area);
        frame.margin(15).x_label_area_size(45).y_label_area_size(60);
        let mut chart = frame.build_cartesian_2d(-0.02..1.02, COSTS)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID).label_style(FONT);
        mesh.x_desc("completeness, measured under the pessimistic failure (lines: the promises)");
        mesh.y_desc("processor time, relative to no replicas");
        mesh.x_label_formatter(&format_tick).y_label_formatter(&format_tick).draw()?;
        for (index, strategy) in Strategy::ALL.into_iter().enumerate() {
            let colour = colour(index);
            let line =
                |promise| PathElement::new([(promise, COSTS.start), (promise, COSTS.end)], colour);
            chart.draw_series(strategy.promise().map(line))?;
            let results = trials.iter().filter_map(|trial| trial.results[index]);
            let places = results.map(|result| (result.completeness, result.processor_time));
            chart
                .draw_series(places.map(|place| Circle::new(place, 3, colour.mix(0.6).filled())))?
                .label(strategy.to_string())
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, colour.filled()));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(FONT);
        legend.background_style(WHITE).border_style(GRID).draw()?;
        Ok(())
    })
}
