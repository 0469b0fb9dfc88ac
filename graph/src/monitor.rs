//! The rate monitor, which says which of a plan's input configurations should be in force.
//!
//! A source that runs at one of its planned rates is measured above that rate half of the time. So a
//! rate counts as exceeded only by more samples than the source's own jitter explains. A large rise
//! shows at the next measurement, and a small one once it has lasted.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::plan::Configuration;

/// The least time, in seconds, for which a source must be calm before the monitor goes down.
const HOLD_SECONDS: f64 = 3.0;
/// How far back the monitor looks, in seconds and in measurements. It forgets older ones.
const HISTORY_SECONDS: f64 = 60.0;
const HISTORY_LENGTH: usize = 1024;
/// How many standard deviations above a rate make the monitor leave it, and how few let it come back.
const DEVIATIONS_UP: f64 = 4.0;
const DEVIATIONS_DOWN: f64 = 1.5;
/// The share by which a rate may be exceeded for good, since clocks and pacing are not exact.
const TOLERANCE: f64 = 0.02;
/// Over about how many measurements a source's jitter is averaged.
const JITTER_MEASUREMENTS: f64 = 256.0;

/// The nearest configuration whose rates are all at least `rates`, or the highest if there is none.
/// A source that `rates` leaves out is idle.
pub fn nearest_configuration(
    configurations: &[Configuration],
    rates: &BTreeMap<String, f64>,
) -> usize {
    let distance = |configuration: &Configuration| {
        let mut squares = 0.0;
        for (source, planned) in &configuration.rates {
            let spare = planned - rates.get(source).copied().unwrap_or(0.0);
            if spare < 0.0 {
                return None;
            }
            squares += spare * spare;
        }
        Some(squares)
    };
    let covering = configurations.iter().enumerate();
    let covering = covering.filter_map(|(index, at)| Some((index, distance(at)?)));
    let nearest = covering.min_by(|a, b| a.1.total_cmp(&b.1));
    nearest.map_or(configurations.len().saturating_sub(1), |(index, _)| index)
}

/// Turns measurements of the sources into the configuration that should be in force.
#[derive(Clone, Debug)]
pub struct RateMonitor {
    /// The plan's configurations, with only their rates.
    configurations: Vec<Configuration>,
    sources: BTreeMap<String, SourceLevel>,
    current: usize,
}

impl RateMonitor {
    /// A monitor that starts in the highest configuration, in which no host can be overloaded.
    pub fn new(configurations: &[Configuration]) -> Self {
        Self::starting_in(configurations, usize::MAX)
    }

    /// A monitor that starts in a given configuration, or in the highest if there is no such.
    pub fn starting_in(configurations: &[Configuration], current: usize) -> Self {
        let current = current.min(configurations.len().saturating_sub(1));
        let mut sources = BTreeMap::new();
        for (name, &rate) in configurations.get(current).into_iter().flat_map(|at| &at.rates) {
            let rates = configurations.iter().filter_map(|at| at.rates.get(name).copied());
            sources.insert(name.clone(), SourceLevel::new(rates.collect(), rate));
        }
        let rates_of =
            |at: &Configuration| Configuration { rates: at.rates.clone(), ..Default::default() };
        Self { configurations: configurations.iter().map(rates_of).collect(), sources, current }
    }

    /// The index of the configuration that should be in force.
    pub fn configuration(&self) -> usize {
        self.current
    }

    /// Takes each source's samples per second over the `span` since the last call, and returns the
    /// configuration if it has changed. A source that `rates` leaves out was not measured, and stays
    /// at its level. Spans from 100 ms to 1 s work best.
    pub fn handle_rates(&mut self, span: Duration, rates: &BTreeMap<String, f64>) -> Option<usize> {
        let seconds = span.as_secs_f64();
        let mut has_changed = false;
        for (name, source) in &mut self.sources {
            if let Some(rate) = rates.get(name).filter(|rate| rate.is_finite() && seconds > 0.0) {
                has_changed |= source.handle(Span { seconds, samples: rate.max(0.0) * seconds });
            }
        }
        if !has_changed {
            return None;
        }
        let levels = self.sources.iter().map(|(name, source)| (name.clone(), source.rate()));
        let next = nearest_configuration(&self.configurations, &levels.collect());
        (std::mem::replace(&mut self.current, next) != next).then_some(next)
    }
}

/// The samples that a source had in some time.
#[derive(Clone, Copy, Debug, Default)]
struct Span {
    seconds: f64,
    samples: f64,
}

/// The lowest of one source's planned rates that covers its measurements.
#[derive(Clone, Debug)]
struct SourceLevel {
    /// The planned rates, lowest first, and then infinity.
    rates: Vec<f64>,
    level: usize,
    /// The measurements, newest first.
    history: VecDeque<Span>,
    seconds_since_rise: f64,
    /// How long the source must be calm to go down: at least as long as its rise took to show, or a
    /// rate just above a planned one would go up and down for ever.
    hold_seconds: f64,
    /// The variance of a count over its mean: 0 for a paced source, and 1 for random arrivals.
    jitter: f64,
    jitter_measurements: f64,
}

impl SourceLevel {
    fn new(mut rates: Vec<f64>, current: f64) -> Self {
        rates.push(f64::INFINITY);
        rates.sort_by(f64::total_cmp);
        rates.dedup();
        Self {
            level: rates.partition_point(|&rate| rate < current),
            rates,
            history: VecDeque::new(),
            seconds_since_rise: 0.0,
            hold_seconds: HOLD_SECONDS,
            jitter: 1.0,
            jitter_measurements: 1.0,
        }
    }

    fn rate(&self) -> f64 {
        self.rates[self.level]
    }

    /// Takes a measurement, and returns whether the level has changed.
    fn handle(&mut self, span: Span) -> bool {
        self.history.push_front(span);
        let recent = self.latest_spans().take_while(|span| span.seconds < HISTORY_SECONDS).count();
        self.history.truncate((recent + 1).min(HISTORY_LENGTH));
        self.seconds_since_rise += span.seconds;
        let before = self.level;
        while let Some(seconds) = self.exceeded_for(self.rate(), f64::INFINITY) {
            self.level += 1;
            self.hold_seconds = seconds.max(HOLD_SECONDS);
        }
        if self.level > before {
            self.seconds_since_rise = 0.0;
        } else if self.seconds_since_rise >= self.hold_seconds {
            self.go_down();
        }
        self.measure_jitter();
        self.level != before
    }

    /// The last measurement, the last two together, and so on.
    fn latest_spans(&self) -> impl Iterator<Item = Span> {
        self.history.iter().scan(Span::default(), |sum, span| {
            sum.seconds += span.seconds;
            sum.samples += span.samples;
            Some(*sum)
        })
    }

    fn exceeds(&self, span: Span, rate: f64, deviations: f64) -> bool {
        let expected = rate * span.seconds;
        // A span may catch one sample more than its length holds, and small counts have long tails.
        let rounding = 1.0 + self.jitter * deviations / 2.0;
        let excess = span.samples - expected * (1.0 + TOLERANCE) - rounding;
        excess > 0.0 && excess > deviations * (self.jitter * expected).sqrt()
    }

    /// The length of the shortest latest span, up to `most_seconds`, that is clearly above `rate`.
    fn exceeded_for(&self, rate: f64, most_seconds: f64) -> Option<f64> {
        let mut spans = self.latest_spans().take_while(|span| span.seconds <= most_seconds);
        spans.find(|&span| self.exceeds(span, rate, DEVIATIONS_UP)).map(|span| span.seconds)
    }

    fn go_down(&mut self) {
        let calm = (0..self.level).find_map(|level| Some((level, self.calm_measurements(level)?)));
        if let Some((level, length)) = calm {
            self.level = level;
            self.hold_seconds = HOLD_SECONDS;
            self.history.truncate(length);
        }
    }

    /// How many of the last measurements show that a level's rate covers the source, if they do.
    fn calm_measurements(&self, level: usize) -> Option<usize> {
        let (rate, next) = (self.rates[level], self.rates[level + 1]);
        // With few samples, both rates may explain a count. Then the monitor looks further back.
        let tells_them_apart = |span: Span| {
            let deviation = (self.jitter * rate * span.seconds).sqrt();
            (next - rate) * span.seconds >= (DEVIATIONS_UP + DEVIATIONS_DOWN) * deviation
        };
        let is_enough = |span: Span| span.seconds >= self.hold_seconds && tells_them_apart(span);
        let length =
            self.latest_spans().position(is_enough).map_or(self.history.len(), |at| at + 1);
        let span = self.latest_spans().take(length).last()?;
        let is_calm = span.samples <= span.seconds * (rate + next) / 2.0
            && !self.exceeds(span, rate, DEVIATIONS_DOWN)
            && self.exceeded_for(rate, span.seconds).is_none();
        is_calm.then_some(length)
    }

    /// Compares the last two measurements, which a lasting change of the rate disturbs only once.
    fn measure_jitter(&mut self) {
        let (Some(new), Some(old)) = (self.history.front(), self.history.get(1)) else { return };
        let mean_rate = (new.samples + old.samples) / (new.seconds + old.seconds);
        if mean_rate > 0.0 {
            let change = new.samples / new.seconds - old.samples / old.seconds;
            let random_variance = mean_rate * (1.0 / new.seconds + 1.0 / old.seconds);
            let jitter = (change * change / random_variance).min(8.0);
            self.jitter_measurements = (self.jitter_measurements + 1.0).min(JITTER_MEASUREMENTS);
            self.jitter += (jitter - self.jitter) / self.jitter_measurements;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: Duration = Duration::from_millis(250);

    fn rates(of_a: f64, of_b: f64) -> BTreeMap<String, f64> {
        BTreeMap::from([("a".into(), of_a), ("b".into(), of_b)])
    }

    fn configurations(all: &[(f64, f64)]) -> Vec<Configuration> {
        all.iter()
            .map(|&(a, b)| Configuration { rates: rates(a, b), ..Default::default() })
            .collect()
    }

    fn monitor_in_lowest(planned: &[f64]) -> RateMonitor {
        let all = Vec::from_iter(planned.iter().map(|&rate| (rate, 0.0)));
        RateMonitor::starting_in(&configurations(&all), 0)
    }

    /// Feeds a count for each span, and returns each switch with its time in seconds.
    fn switches(monitor: &mut RateMonitor, counts: impl Iterator<Item = f64>) -> Vec<(f64, usize)> {
        let mut switches = Vec::new();
        for (index, count) in counts.enumerate() {
            if let Some(next) = monitor.handle_rates(SPAN, &rates(count * 4.0, 0.0)) {
                switches.push(((index + 1) as f64 / 4.0, next));
            }
        }
        switches
    }

    fn paced(rate: f64, seconds: u32) -> impl Iterator<Item = f64> {
        let sent = move |spans: u32| (rate * f64::from(spans) / 4.0).floor();
        (0..seconds * 4).map(move |span| sent(span + 1) - sent(span))
    }

    fn random(rate: f64, seconds: u32, seed: u64) -> impl Iterator<Item = f64> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut count = move || (0..1000).filter(|_| random.f64() < rate / 4000.0).count() as f64;
        (0..seconds * 4).map(move |_| count())
    }

    #[test]
    fn the_nearest_configuration_covers_every_rate_or_is_the_highest() {
        let all = configurations(&[(4.0, 10.0), (4.0, 20.0), (8.0, 10.0), (8.0, 20.0)]);
        let cases = [(0.0, 0.0, 0), (4.0, 10.0, 0), (1.0, 10.1, 1), (4.1, 3.0, 2), (9.0, 0.0, 3)];
        for (a, b, expected) in cases {
            assert_eq!(nearest_configuration(&all, &rates(a, b)), expected, "{a} and {b}");
        }
    }

    #[test]
    fn a_peak_is_followed_at_once_and_its_end_after_the_hold() {
        let counts = paced(100.0, 10).chain(paced(300.0, 10)).chain(paced(100.0, 10));
        let seen = switches(&mut monitor_in_lowest(&[100.0, 200.0, 300.0]), counts);
        assert_eq!(seen[0], (10.25, 2));
        assert_eq!(seen.last(), Some(&(23.0, 0)));
        assert!(seen.len() <= 3, "{seen:?}");
    }

    #[test]
    fn a_slow_source_is_followed_within_seconds() {
        let counts = paced(4.0, 20).chain(paced(8.0, 20)).chain(paced(4.0, 20));
        let seen = switches(&mut monitor_in_lowest(&[4.0, 8.0]), counts);
        assert!(matches!(seen[..], [(20.0..=21.5, 1), (41.0..=44.0, 0)]), "{seen:?}");
    }

    #[test]
    fn random_arrivals_at_a_planned_rate_hardly_ever_switch() {
        for (low, high) in [(4.0, 8.0), (100.0, 150.0)] {
            let mut monitor = monitor_in_lowest(&[low, high]);
            let calm = switches(&mut monitor, random(low, 600, 1));
            let peak = switches(&mut monitor, random(high, 600, 2));
            assert!(calm.len() <= 2 && peak.len() <= 3, "{calm:?} {peak:?}");
            assert_eq!(monitor.configuration(), 1);
        }
    }

    #[test]
    fn a_rate_just_above_a_planned_one_goes_up_once() {
        for (rate, planned) in [(4.5, [4.0, 8.0]), (105.0, [100.0, 200.0])] {
            let seen = switches(&mut monitor_in_lowest(&planned), paced(rate, 300));
            assert!(matches!(seen[..], [(_, 1)]), "{rate}: {seen:?}");
        }
    }

    #[test]
    fn peaks_with_short_pauses_keep_the_high_configuration() {
        let counts = (0..30).flat_map(|_| paced(200.0, 1).chain(paced(100.0, 2)));
        let seen = switches(&mut monitor_in_lowest(&[100.0, 200.0]), counts);
        assert!(matches!(seen[..], [(_, 1)]), "{seen:?}");
    }

    #[test]
    fn a_source_that_is_not_measured_keeps_its_level() {
        let mut monitor = RateMonitor::new(&configurations(&[(4.0, 0.0), (8.0, 0.0)]));
        for _ in 0..100 {
            assert_eq!(monitor.handle_rates(SPAN, &BTreeMap::new()), None);
            assert_eq!(monitor.handle_rates(SPAN, &rates(f64::NAN, 0.0)), None);
        }
        assert_eq!(monitor.configuration(), 1);
    }
}
