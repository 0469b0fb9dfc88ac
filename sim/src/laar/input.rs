//! What a source sends in each tick, and what the rate monitor makes of it.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tidings_graph::{Configuration, RateMonitor, Source};

/// The step of simulated time.
pub const TICK_SECONDS: f64 = 0.1;
/// A cycle of 300 s has one peak, as in the published experiment.
const CYCLE_TICKS: usize = 3000;
const CYCLES: usize = 2;
/// After the last arrival, the queues get this long to empty.
const DRAIN_TICKS: usize = 100;
/// How often the monitor gets a measurement.
const MEASURE_TICKS: usize = 5;
/// How long the monitor's decision takes to reach the hosts.
const DECISION_TICKS: usize = 3;

/// One tick of a run.
#[derive(Clone, Copy, Debug)]
pub struct Tick {
    /// The samples from the source.
    pub arrivals: f64,
    pub is_peak: bool,
    /// The configuration that the hosts have been told.
    pub configuration: usize,
}

/// Random arrivals at a source's low and high rates, each for its share of the time.
pub fn ticks(source: &Source, configurations: &[Configuration], random: &mut Rng) -> Vec<Tick> {
    let peak_ticks = (source.rates[1].share * CYCLE_TICKS as f64).round() as usize;
    let calm_ticks = CYCLE_TICKS - peak_ticks;
    let mut ticks = Vec::new();
    for _ in 0..CYCLES {
        let start = random.usize(calm_ticks / 4..calm_ticks * 3 / 4);
        for tick in 0..CYCLE_TICKS {
            let is_peak = (start..start + peak_ticks).contains(&tick);
            let mean = source.rates[usize::from(is_peak)].per_second * TICK_SECONDS;
            ticks.push(Tick { arrivals: poisson(mean, random), is_peak, configuration: 0 });
        }
    }
    ticks.extend([Tick { arrivals: 0.0, is_peak: false, configuration: 0 }; DRAIN_TICKS]);

    let mut monitor = RateMonitor::new(configurations);
    let span = Duration::from_secs_f64(MEASURE_TICKS as f64 * TICK_SECONDS);
    let mut told = vec![monitor.configuration(); MEASURE_TICKS + DECISION_TICKS];
    for measured in ticks.chunks(MEASURE_TICKS) {
        let rate = measured.iter().map(|tick| tick.arrivals).sum::<f64>() / span.as_secs_f64();
        monitor.handle_rates(span, &BTreeMap::from([(source.name.clone(), rate)]));
        told.extend([monitor.configuration(); MEASURE_TICKS]);
    }
    for (tick, configuration) in ticks.iter_mut().zip(told) {
        tick.configuration = configuration;
    }
    ticks
}

/// How many random arrivals fall in a span that holds `mean` of them on average.
fn poisson(mean: f64, random: &mut Rng) -> f64 {
    let (mut count, mut product, end) = (0.0, random.f64(), (-mean).exp());
    while product > end {
        count += 1.0;
        product *= random.f64();
    }
    count
}
