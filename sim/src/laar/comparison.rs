//! Sums up the trials of many graphs.

use std::fmt;

use serde::Serialize;

use super::trial::{Measured, Strategy, Trial};

/// What each strategy did on all graphs.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// How many graphs were drawn.
    pub graphs: usize,
    /// A summary for each of [`Strategy::ALL`].
    pub strategies: Vec<StrategySummary>,
    /// The graphs on which a measured completeness was below its promise.
    pub seeds_below_promise: Vec<u64>,
}

/// What one strategy did on the graphs for which it had a plan. With no such graph it has no ranges.
#[derive(Clone, Debug, Serialize)]
pub struct StrategySummary {
    /// The strategy's name.
    pub strategy: String,
    /// For how many graphs the planner found no plan.
    pub without_plan: usize,
    /// See [`Measured::processor_time`].
    pub processor_time: Option<Range>,
    /// See [`Measured::output_at_peaks`].
    pub output_at_peaks: Option<Range>,
    /// See [`Measured::completeness`].
    pub completeness: Option<Range>,
}

/// One figure over several graphs.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Range {
    /// The lowest.
    pub min: f64,
    /// The mean.
    pub mean: f64,
    /// The highest.
    pub max: f64,
}

impl Range {
    fn of(results: &[Measured], figure: fn(&Measured) -> f64) -> Option<Self> {
        let figures = || results.iter().map(figure);
        let mean = figures().sum::<f64>() / results.len() as f64;
        Some(Self { min: figures().reduce(f64::min)?, mean, max: figures().reduce(f64::max)? })
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3} ({:.3} to {:.3})", self.mean, self.min, self.max)
    }
}

impl Comparison {
    /// The headings of [`Self::rows`].
    pub const COLUMNS: [&str; 6] =
        ["STRATEGY", "GRAPHS", "NO PLAN", "PROCESSOR TIME", "OUTPUT AT PEAKS", "COMPLETENESS"];

    /// Sums up trials.
    pub fn of(trials: &[Trial]) -> Self {
        let summary = |(index, strategy): (usize, &Strategy)| {
            let results = Vec::from_iter(trials.iter().filter_map(|trial| trial.results[index]));
            StrategySummary {
                strategy: strategy.to_string(),
                without_plan: trials.len() - results.len(),
                processor_time: Range::of(&results, |result| result.processor_time),
                output_at_peaks: Range::of(&results, |result| result.output_at_peaks),
                completeness: Range::of(&results, |result| result.completeness),
            }
        };
        let breaks_promise = |trial: &&Trial| {
            let pairs = trial.results.iter().zip(Strategy::ALL);
            let mut pairs = pairs.filter_map(|(result, strategy)| result.zip(strategy.promise()));
            pairs.any(|(result, promise)| result.completeness < promise)
        };
        Self {
            graphs: trials.len(),
            strategies: Strategy::ALL.iter().enumerate().map(summary).collect(),
            seeds_below_promise: trials.iter().filter(breaks_promise).map(|at| at.seed).collect(),
        }
    }

    /// A row of a table for each strategy.
    pub fn rows(&self) -> impl Iterator<Item = [String; 6]> {
        let shown = |range: Option<Range>| range.map_or("-".to_owned(), |range| range.to_string());
        self.strategies.iter().map(move |summary| {
            [
                summary.strategy.clone(),
                (self.graphs - summary.without_plan).to_string(),
                summary.without_plan.to_string(),
                shown(summary.processor_time),
                shown(summary.output_at_peaks),
                shown(summary.completeness),
            ]
        })
    }
}
