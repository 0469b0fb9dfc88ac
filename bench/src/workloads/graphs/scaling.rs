//! A stateless operator with an SLA, whose load outgrows its agent's processor and then falls again.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::agents::{Agents, PROGRAM, holders};
use super::plan::GraphsPlan;
use super::traffic::{INPUT_TOPIC, SinkAudit, Traffic, sink_topic};
use crate::local_cluster::Testbed;
use crate::measure::{Distribution, milliseconds};
use crate::workloads::operator::OperatorProgram;

const AGENTS: usize = 2;
const SINK: &str = "done";
/// One agent can do 25 such inputs a second.
const COST: Duration = Duration::from_millis(40);
const LOW_PER_SECOND: u32 = 10;
const HIGH_PER_SECOND: u32 = 36;
const SLA: Duration = Duration::from_secs(1);
/// The seconds of low load, of high load, and of low load again.
const PHASES: [u64; 3] = [10, 40, 20];
const QUICK_PHASES: [u64; 3] = [1, 4, 1];

/// What happened as the load rose and fell. A time is `None` if the event did not happen.
#[derive(Debug, Serialize)]
pub struct Scaling {
    sla_ms: f64,
    /// From the rise of the load until a second agent held a partition.
    spread_after_ms: Option<f64>,
    /// From the rise until the last output that missed the SLA, or 0 if none did. It is `None` unless the
    /// inputs of the high load's second half all met the SLA.
    met_sla_after_ms: Option<f64>,
    /// From the fall of the load until one agent held all partitions again.
    gathered_after_ms: Option<f64>,
    p99_ms: Latencies,
    /// The inputs whose outputs took longer than the SLA.
    over_sla: usize,
    /// Each change in the number of agents that hold partitions.
    moves: Vec<Move>,
    audits: Vec<SinkAudit>,
}

/// From publishing an input to the arrival of its output, by when the input was published.
#[derive(Debug, Serialize)]
struct Latencies {
    /// Under the low load.
    before: Option<f64>,
    /// Under the high load, until the operator had spread and met its SLA.
    during: Option<f64>,
    /// Under the rest of the high load.
    after: Option<f64>,
    /// Under the low load again.
    fallen: Option<f64>,
}

#[derive(Debug, Serialize)]
struct Move {
    /// Since the first input.
    at_ms: f64,
    agents: usize,
}

impl Scaling {
    pub async fn measure(
        testbed: &Testbed,
        plan: &GraphsPlan,
        progress: &impl Fn(&str),
    ) -> Result<Self> {
        let phases = if plan.is_quick { QUICK_PHASES } else { PHASES };
        progress(&format!(
            "raising an operator's load from {LOW_PER_SECOND} to {HIGH_PER_SECOND} inputs a second \
             for {} s",
            phases[1]
        ));
        let cluster = testbed.start_three().await?;
        let program = OperatorProgram::Sleep(COST);
        let mut agents = Agents::run_graph(&cluster, AGENTS, program, &graph_file()).await?;
        let traffic = Traffic::connect(&cluster, &[SINK], None, plan.payload_bytes).await?;
        let load = async {
            let mut times = [Instant::now(); 4];
            for (phase, rate) in
                [LOW_PER_SECOND, HIGH_PER_SECOND, LOW_PER_SECOND].iter().enumerate()
            {
                traffic.send_steadily(*rate, Duration::from_secs(phases[phase])).await?;
                times[phase + 1] = Instant::now();
            }
            Ok(times)
        };
        let mut moves: Vec<(Instant, usize)> = Vec::new();
        let work = agents.observe_during(load, |status| {
            let count = status.operators.iter().flat_map(holders).count();
            if status.is_running && moves.last().is_none_or(|&(_, last)| last != count) {
                moves.push((Instant::now(), count));
            }
        });
        let (times, audits) = traffic.audit_during(work).await?;
        let outputs = traffic.arrivals(SINK).into_iter();
        let trips = Vec::from_iter(outputs.map(|(number, at)| traffic.sent_at(number)..at));
        Ok(Self::of(times, &trips, &moves, audits))
    }

    /// `trips` has the time from each input to its output, and `moves` each new number of agents.
    fn of(
        [started, rose, fell, ended]: [Instant; 4],
        trips: &[Range<Instant>],
        moves: &[(Instant, usize)],
        audits: Vec<SinkAudit>,
    ) -> Self {
        let spread = moves.iter().find(|&&(at, agents)| at >= rose && agents > 1).map(|it| it.0);
        let gathered = moves.last().filter(|&&(at, agents)| at >= fell && agents == 1);
        let slow = Vec::from_iter(trips.iter().filter(|trip| trip.end - trip.start > SLA));
        let slow_at_peak = || slow.iter().filter(|trip| (rose..fell).contains(&trip.start));
        let has_met = slow_at_peak().all(|trip| trip.start < rose + (fell - rose) / 2);
        let met = has_met.then(|| slow_at_peak().map(|trip| trip.end).max().unwrap_or(rose));
        let settled = spread.zip(met).map_or(fell, |(spread, met)| spread.max(met).min(fell));
        let p99 = |sent: Range<Instant>| {
            let within = trips.iter().filter(|trip| sent.contains(&trip.start));
            let latencies = Distribution::of(within.map(|trip| trip.end - trip.start))?;
            Some(milliseconds(latencies.percentile(99)))
        };
        let since_start = |&(at, agents): &(Instant, usize)| Move {
            at_ms: milliseconds(at.saturating_duration_since(started)),
            agents,
        };
        Self {
            sla_ms: milliseconds(SLA),
            spread_after_ms: spread.map(|at| milliseconds(at - rose)),
            met_sla_after_ms: met.map(|at| milliseconds(at - rose)),
            gathered_after_ms: gathered.map(|&(at, _)| milliseconds(at - fell)),
            p99_ms: Latencies {
                before: p99(started..rose),
                during: p99(rose..settled),
                after: p99(settled..fell),
                fallen: p99(fell..ended),
            },
            over_sla: slow.len(),
            moves: moves.iter().map(since_start).collect(),
            audits,
        }
    }

    pub fn missed_targets(&self) -> Vec<String> {
        let mut missed = Vec::new();
        for (time, what) in [
            (self.spread_after_ms, "spread to a second agent"),
            (self.met_sla_after_ms, "meet its SLA throughout the second half of the high load"),
            (self.gathered_after_ms, "come back to one agent when the load fell"),
        ] {
            if time.is_none() {
                missed.push(format!("the operator did not {what}"));
            }
        }
        missed
    }

    pub fn rows(&self) -> Vec<[String; 2]> {
        let Latencies { before, during, after, fallen } = self.p99_ms;
        let measures = [
            ("the operator spreads, from the rise of its load", self.spread_after_ms),
            (&format!("it meets its SLA of {SLA:?} again, from the rise"), self.met_sla_after_ms),
            ("it is back on one agent, from the fall", self.gathered_after_ms),
            ("p99 latency before the rise", before),
            ("p99 latency until it has spread and meets its SLA", during),
            ("p99 latency for the rest of the high load", after),
            ("p99 latency after the fall", fallen),
        ];
        let text = |ms: Option<f64>| ms.map_or("-".into(), |ms| format!("{ms} ms"));
        measures.map(|(measure, ms)| [measure.to_owned(), text(ms)]).into()
    }

    pub fn audits(&self) -> &[SinkAudit] {
        &self.audits
    }
}

/// The file gives no rates, so nothing is planned for the high load.
fn graph_file() -> String {
    let topic = sink_topic(SINK);
    format!(
        "[source.feed]\ntopics = '{INPUT_TOPIC}'\n\
         [operator.work]\nuse = '{PROGRAM}'\nin = 'feed'\nsla = '{SLA:?}'\n\
         [sink.{SINK}]\nin = 'work'\ntopic = '{topic}'\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run whose load is high from 10 s to 50 s. It has an input each second, and those at the `slow`
    /// seconds take 2 s.
    fn run(slow: Range<u64>, moves: &[(u64, usize)]) -> Scaling {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let trip = |sent| at(sent)..at(sent + if slow.contains(&sent) { 2 } else { 0 });
        let moves = Vec::from_iter(moves.iter().map(|&(second, agents)| (at(second), agents)));
        Scaling::of([0, 10, 50, 70].map(at), &Vec::from_iter((0..70).map(trip)), &moves, Vec::new())
    }

    #[test]
    fn the_sla_is_met_again_when_the_last_slow_output_has_come() {
        let run = run(12..16, &[(0, 1), (13, 2), (57, 1)]);
        let times = [run.spread_after_ms, run.met_sla_after_ms, run.gathered_after_ms];
        assert_eq!(times, [3000.0, 7000.0, 7000.0].map(Some));
        assert_eq!([run.p99_ms.during, run.p99_ms.after], [2000.0, 0.0].map(Some));
        assert_eq!(run.missed_targets(), [""; 0]);
    }

    #[test]
    fn an_operator_that_stays_slow_or_stays_spread_misses_a_target() {
        assert_eq!(run(12..50, &[(0, 1)]).missed_targets().len(), 3);
        assert_eq!(run(12..16, &[(0, 1), (13, 2)]).missed_targets().len(), 1);
    }
}
