//! Workloads for `tidings run`: how soon a standby or a fallback takes over, how fast a stage is,
//! and how it keeps an SLA.

use std::collections::BTreeSet;
use std::io::{BufRead, Write};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tidings_client::{Event, Reliability, Subscription};
use tidings_node::runtime::STOP_WITH_STDIN;
use tokio::time::interval;

use super::SIZE;
use super::latency::longest_gap_ms;
use crate::peers::child_processes::ChildProcesses;
use crate::peers::systems::{Publisher, Tidings};

/// The latency that the scaling workload's stage is told to stay under, by adding workers.
pub const SLA: Duration = Duration::from_millis(1500);
/// The `--stall-timeout` of the stage in the fallback workload.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(500);
const INTERVAL: Duration = Duration::from_millis(10);
const PASSED_THROUGH: u32 = 500_000;
const SLA_INPUTS: u32 = 6000;
const KILL_AT_INPUT: u32 = 4200;

/// One output of the stage.
pub struct Arrival {
    pub at: Instant,
    /// Whether the main program made the output, rather than a fallback. It is checked only in a paced run,
    /// and is otherwise true.
    is_main: bool,
    /// What the program appended to its input.
    suffix: String,
}

/// A cluster with running copies of one stage, which reads `in` and writes `out`.
struct StageRig {
    copies: ChildProcesses,
    system: Tidings,
    outputs: Option<Subscription>,
}

impl StageRig {
    /// Starts the copies one after another, so the first is the active one. `arguments` are added
    /// to each `tidings run`.
    async fn start(copies: usize, arguments: Vec<String>) -> Result<Self> {
        let system = Tidings::start(3, Reliability::ExactlyOnce).await?;
        let mut started = ChildProcesses::new()?;
        let client = system.connect().await?;
        let context = system.cluster().write_context()?;
        for standbys in 0..copies as u32 {
            let mut command = std::process::Command::new(system.cluster().program());
            command.env("TIDINGS_CONTEXT", &context).env(STOP_WITH_STDIN, "1");
            started.start(
                command.args(["run", "bench", "--in", "in", "--out", "out"]).args(&arguments),
            )?;
            let has_joined = async || {
                let mut stages = client
                    .overview()
                    .await?
                    .nodes
                    .into_iter()
                    .flat_map(|node| node.vitals)
                    .flat_map(|vitals| vitals.stages);
                stages
                    .find(|stage| stage.active.is_some() && stage.standbys == standbys)
                    .context("a copy has not joined")
            };
            started.retry_until_ready(has_joined).await?;
        }
        Ok(Self { outputs: Some(client.subscribe("out").await?), copies: started, system })
    }

    /// Publishes `count` inputs, one each `INTERVAL` if `is_paced` and otherwise at full speed. Returns
    /// when each input was sent, and the outputs. Fails unless every input yields one output, in order.
    /// `before` is called ahead of each input with that input's number, the latest output's suffix, and the
    /// copies.
    async fn feed(
        &mut self,
        count: u32,
        is_paced: bool,
        mut before: impl FnMut(u32, &str, &ChildProcesses) -> Result<()>,
    ) -> Result<(Vec<Instant>, Vec<Arrival>)> {
        let mut outputs = self.outputs.take().context("it is fed once")?;
        let (set_latest, latest) = tokio::sync::watch::channel(String::new());
        let reading = tokio::spawn(async move {
            let mut all = Vec::new();
            while all.len() < count as usize {
                let Event::Sample(sample) =
                    outputs.next().await.context("the outputs have ended")??
                else {
                    continue;
                };
                let (number, suffix) = str::from_utf8(sample.payload())?
                    .split_at_checked(SIZE)
                    .context("an output is cut short")?;
                ensure!(
                    number.parse() == Ok(all.len()),
                    "output {number} came when {} was due",
                    all.len()
                );
                let is_main = !is_paced || sample.attributes().text("tidings-path") == Some("main");
                set_latest.send_replace(suffix.to_owned());
                all.push(Arrival { at: Instant::now(), is_main, suffix: suffix.to_owned() });
            }
            Ok(all)
        });
        let mut publisher = self.system.writer(self.system.connect().await?);
        let mut ticks = interval(INTERVAL);
        let mut sent = Vec::new();
        for number in 0..count {
            sent.push(if is_paced { ticks.tick().await.into() } else { Instant::now() });
            before(number, &latest.borrow().clone(), &self.copies)?;
            publisher.send_on("in", format!("{number:0SIZE$}").as_bytes()).await?;
            publisher.settle(4000).await?;
        }
        publisher.settle(0).await?;
        Ok((sent, reading.await??))
    }
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

/// The longest time between two successive outputs, in milliseconds.
fn longest_gap(arrivals: &[Arrival]) -> f64 {
    longest_gap_ms(&Vec::from_iter(arrivals.iter().map(|arrival| arrival.at)))
}

/// The milliseconds without an output, when the active copy gets the signal.
pub async fn takeover(signal: Signal) -> Result<f64> {
    let mut rig = StageRig::start(2, words(["--", "cat"])).await?;
    let signal_active = |number, _: &str, copies: &ChildProcesses| match number {
        50 => copies.signal(0, signal),
        _ => Ok(()),
    };
    let (_, arrivals) = rig.feed(150, true, signal_active).await?;
    Ok(longest_gap(&arrivals))
}

/// Makes the main program run the shell command `fault` for a second. Returns the longest time
/// without an output, and the time from the fault's end until the main program is used again, both
/// in milliseconds.
pub async fn fallback(fault: &str) -> Result<[f64; 2]> {
    let timeout = format!("{STALL_TIMEOUT:?}");
    let program = format!("while read n; do if [ -e broken ]; then {fault}; fi; echo $n; done");
    let mut rig = StageRig::start(
        1,
        words(["--stall-timeout", &timeout, "--fallback", "cat", "--", "sh", "-c", &program]),
    )
    .await?;
    let change = |number, _: &str, copies: &ChildProcesses| match number {
        50 => Ok(std::fs::write(copies.path("broken"), "")?),
        150 => Ok(std::fs::remove_file(copies.path("broken"))?),
        _ => Ok(()),
    };
    let (sent, arrivals) = rig.feed(400, true, change).await?;
    let back = arrivals
        .iter()
        .rposition(|arrival| !arrival.is_main)
        .and_then(|last| arrivals.get(last + 1));
    Ok([
        longest_gap(&arrivals),
        (back.context("the paths did not take turns")?.at - sent[150]).as_secs_f64() * 1e3,
    ])
}

/// Samples a second through `cat`, from the first publish to the last output.
pub async fn pass_through() -> Result<f64> {
    let (sent, arrivals) = StageRig::start(1, words(["--", "cat"]))
        .await?
        .feed(PASSED_THROUGH, false, |_, _, _| Ok(()))
        .await?;
    Ok(f64::from(PASSED_THROUGH) / (arrivals[arrivals.len() - 1].at - sent[0]).as_secs_f64())
}

/// What the scaling workload saw. All times are in seconds, from the first input.
pub struct ScalingRun {
    /// One for each output, in order.
    pub points: Vec<OutputPoint>,
    /// When a worker was killed.
    pub killed_at: f64,
}

/// One output of the scaling workload.
pub struct OutputPoint {
    /// When the output arrived.
    pub at: f64,
    pub latency: f64,
    /// How many different workers made the last 25 outputs.
    pub workers: usize,
}

/// A stretch in which latency was over the SLA. It ends once the SLA has held for a second.
pub struct Breach {
    pub began: f64,
    pub lasted: f64,
    pub worst_latency: f64,
}

impl ScalingRun {
    pub fn last(&self) -> &OutputPoint {
        self.points.last().expect("every input has an output")
    }

    /// The stretches in which latency was over the SLA, in order of time.
    pub fn breaches(&self) -> Vec<Breach> {
        let late =
            Vec::from_iter(self.points.iter().filter(|point| point.latency > SLA.as_secs_f64()));
        let breach = |points: &[&OutputPoint]| Breach {
            began: points[0].at,
            lasted: points[points.len() - 1].at - points[0].at,
            worst_latency: points.iter().map(|point| point.latency).fold(0.0, f64::max),
        };
        late.chunk_by(|earlier, later| later.at - earlier.at < 1.0).map(breach).collect()
    }
}

/// A minute of 100 inputs a second, through [`work`]. One worker is killed on the way.
pub async fn scaling() -> Result<ScalingRun> {
    let program = std::env::current_exe()?.display().to_string();
    let sla = format!("{}ms", SLA.as_millis());
    let since = SystemTime::UNIX_EPOCH.elapsed()?.as_millis().to_string();
    let mut rig = StageRig::start(
        1,
        words(["--sla", &sla, "--max-workers", "8", "--", &program, "--work-since", &since]),
    )
    .await?;

    let kill = |number, pid: &str, _: &ChildProcesses| match number {
        KILL_AT_INPUT => Ok(kill_process(
            Pid::from_raw(pid.parse()?).context("no worker has answered")?,
            Signal::KILL,
        )?),
        _ => Ok(()),
    };
    let (sent, arrivals) = rig.feed(SLA_INPUTS, true, kill).await?;
    let point = |n: usize| {
        let recent = &arrivals[n.saturating_sub(24)..=n];
        OutputPoint {
            at: (arrivals[n].at - sent[0]).as_secs_f64(),
            latency: (arrivals[n].at - sent[n]).as_secs_f64(),
            workers: BTreeSet::from_iter(recent.iter().map(|arrival| &arrival.suffix)).len(),
        }
    };
    Ok(ScalingRun {
        points: (0..arrivals.len()).map(point).collect(),
        killed_at: (INTERVAL * KILL_AT_INPUT).as_secs_f64(),
    })
}

/// The worker of [`scaling`]. It sleeps for each line: 5 ms at first, and 0.8 ms more for each
/// second after `since_ms`, a Unix time. It appends its process id to each line.
pub fn work(since_ms: u64) -> Result<()> {
    let since = SystemTime::UNIX_EPOCH + Duration::from_millis(since_ms);
    for line in std::io::stdin().lock().lines() {
        std::thread::sleep(Duration::from_millis(5) + since.elapsed()?.mul_f64(0.0008));
        writeln!(std::io::stdout(), "{}{}", line?, std::process::id())?;
    }
    Ok(())
}
