//! Turns the measurements of an operator's successive copies on one agent into its report.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use tidings_graph::Wiring;
use tidings_graph::documents::{CopyReport, Flow, Totals, Work};

use crate::live::{Measurements, PartitionMeasurements, Role};

/// Rates are averages over this long.
const RATE_SPAN: Duration = Duration::from_secs(2);
/// Work is halved once it has both this many inputs and this many seconds, so that a change shows.
const WORK_INPUTS: f64 = 400.0;
const WORK_SECONDS: f64 = 10.0;

#[derive(Default)]
pub struct Meter {
    report: CopyReport,
    /// What the present copy had measured at the last reading.
    last: PartitionMeasurements,
    /// The time that the workers of all copies have been busy.
    busy: Duration,
    /// The readings of the last [`RATE_SPAN`], oldest first, each with its `busy`.
    readings: VecDeque<(Instant, CopyReport, Duration)>,
}

impl Meter {
    /// Prepares for a new copy, whose measurements begin at zero and whose program may differ.
    pub fn begin(&mut self) {
        self.last = PartitionMeasurements::default();
        self.report.work = Work::default();
    }

    /// Adds what the present copy has done since the last call. `wiring` names its edges.
    pub fn add(&mut self, measurements: &Measurements, wiring: &Wiring) {
        let (total, report) = (measurements.total(), &mut self.report);
        let (new, old) = (&total.counts, &self.last.counts);
        let rise = |new: &[u64], old: &[u64], index: usize| {
            new.get(index).unwrap_or(&0) - old.get(index).unwrap_or(&0)
        };
        let mut expired = 0;
        for (index, inlet) in wiring.inlets.iter().enumerate() {
            let flow = report.inputs.entry(inlet.edge.from.clone()).or_default();
            let missed = rise(&new.expired_by_edge, &old.expired_by_edge, index);
            flow.count += rise(&new.inputs_by_edge, &old.inputs_by_edge, index);
            flow.expired += missed;
            expired += missed;
        }
        for (index, outlet) in wiring.outlets.iter().enumerate().filter(|(_, it)| it.is_sink) {
            report.sinks.entry(outlet.to.clone()).or_default().count +=
                rise(&new.outputs_by_destination, &old.outputs_by_destination, index);
        }
        let done = Totals {
            inputs: new.inputs - old.inputs,
            outputs: new.outputs - old.outputs,
            shed: new.shed - old.shed,
            late: new.late - old.late,
            capped: new.capped - old.capped,
            dead_letters: new.dead_letters - old.dead_letters,
        };
        report.totals.add(&done);
        let busy = total.busy.saturating_sub(self.last.busy);
        self.busy += busy + total.standby_busy.saturating_sub(self.last.standby_busy);
        let inputs = done.inputs.saturating_sub(done.shed + expired) as f64;
        let work = &mut report.work;
        work.add(&Work { inputs, outputs: done.outputs as f64, seconds: busy.as_secs_f64() });
        if work.inputs > WORK_INPUTS && work.seconds > WORK_SECONDS {
            let Work { inputs, outputs, seconds } = *work;
            *work = Work { inputs: inputs / 2.0, outputs: outputs / 2.0, seconds: seconds / 2.0 };
        }
        let joined = measurements.partitions.iter().filter(|(_, it)| it.role != Role::Absent);
        report.roles = joined.map(|(partition, it)| (*partition, it.role)).collect();
        report.lag_seconds = total.lag.as_secs_f64();
        (report.queued, report.held, report.workers) = (total.queued, total.held, total.workers);
        self.last = total;
    }

    /// Notes that the copy has ended. Its counts remain.
    pub fn end(&mut self) {
        let report = &mut self.report;
        report.roles.clear();
        (report.lag_seconds, report.queued, report.held, report.workers) = (0.0, 0, 0, 0);
    }

    /// The counts so far, with the recent rates.
    pub fn read(&mut self, now: Instant) -> CopyReport {
        while self.readings.get(1).is_some_and(|(at, ..)| now - *at >= RATE_SPAN) {
            self.readings.pop_front();
        }
        let mut report = self.report.clone();
        if let Some((at, earlier, busy)) = self.readings.front().filter(|(at, ..)| *at < now) {
            let seconds = (now - *at).as_secs_f64();
            set_rates(&mut report.inputs, &earlier.inputs, seconds);
            set_rates(&mut report.sinks, &earlier.sinks, seconds);
            report.output_rate = (report.totals.outputs - earlier.totals.outputs) as f64 / seconds;
            report.cores = (self.busy - *busy).as_secs_f64() / seconds;
        }
        self.readings.push_back((now, self.report.clone(), self.busy));
        report
    }
}

fn set_rates(flows: &mut BTreeMap<String, Flow>, earlier: &BTreeMap<String, Flow>, seconds: f64) {
    for (name, flow) in flows {
        flow.rate = (flow.count - earlier.get(name).map_or(0, |it| it.count)) as f64 / seconds;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::examples::graph;
    use crate::measurements::Counts;

    #[test]
    fn counts_go_on_across_copies_and_rates_are_recent() {
        let graph = graph("g", &["a"]);
        let wiring = Wiring::of(&graph, &graph.operators[0]);
        let measured = |inputs| {
            let counts = Counts { inputs, inputs_by_edge: vec![inputs], ..Counts::default() };
            let busy = Duration::from_millis(10 * inputs);
            let partition = PartitionMeasurements { counts, busy, ..Default::default() };
            Measurements { partitions: [(0, partition)].into() }
        };
        let (mut meter, start) = (Meter::default(), Instant::now());
        meter.add(&measured(1000), &wiring);
        meter.read(start);
        meter.end();
        meter.begin();
        meter.add(&measured(100), &wiring);
        let report = meter.read(start + RATE_SPAN);
        assert_eq!(report.inputs["in"], Flow { count: 1100, rate: 50.0, expired: 0 });
        assert_eq!((report.cores, report.work.estimate().unwrap().cost), (0.5, 0.01));
    }
}
