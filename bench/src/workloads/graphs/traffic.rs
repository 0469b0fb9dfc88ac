//! Publishes numbered inputs, and audits that each sink gives one output for each.
//!
//! All tasks share one thread, and no borrow of a `RefCell` outlasts a call.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use serde::Serialize;
use tidings_client::{Client, Event, Receipt, Sample, Subscription};
use tokio::time::sleep;

use crate::local_cluster::LocalCluster;
use crate::measure::{Audit, Findings, Pace, scattered_name};
use crate::workloads::operator::{KEY_ATTRIBUTE, has_exact_total};

/// The topic of the inputs.
pub const INPUT_TOPIC: &str = "in";
/// The publisher waits while this many inputs have no outcome.
const MAX_IN_FLIGHT: usize = 32_768;
/// Outputs that are missing after this long without any are taken to be lost.
const SILENCE: Duration = Duration::from_secs(30);
/// How long a repeat of the last outputs has to show.
const LINGER: Duration = Duration::from_millis(300);
const POLL_EVERY: Duration = Duration::from_millis(20);

/// The topic of the sink with this name.
pub fn sink_topic(sink: &str) -> String {
    format!("out/{sink}")
}

/// The verdict on one sink's outputs.
#[derive(Debug, Serialize)]
pub struct SinkAudit {
    topic: String,
    #[serde(flatten)]
    findings: Findings,
    /// Outputs of a counting operator whose totals were not exact.
    wrong_totals: u64,
    /// Whether each input had exactly one output, with the right total. Partitions may reorder outputs, and
    /// exact totals show the order within each key.
    pub holds: bool,
}

impl SinkAudit {
    /// How many outputs the sink owed.
    pub fn expected(&self) -> u64 {
        self.findings.published
    }
}

impl fmt::Display for SinkAudit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic, findings, wrong_totals, .. } = self;
        write!(f, "the outputs on {topic} were not exact: {findings}, {wrong_totals} wrong totals")
    }
}

#[derive(Default)]
struct Sink {
    audit: Audit,
    wrong_totals: u64,
    /// The number and the time of each output, in order of arrival.
    arrivals: Vec<(usize, Instant)>,
}

/// The inputs and outputs of one graph or stage.
pub struct Traffic {
    client: Client,
    payload_bytes: usize,
    /// How many keys the inputs go round. With any, the outputs must have totals.
    keys: Option<u64>,
    /// When each input was published, by its number.
    sent: RefCell<Vec<Instant>>,
    /// The inputs with no outcome yet, of which there are at most `MAX_IN_FLIGHT`.
    receipts: RefCell<VecDeque<Receipt>>,
    /// By topic.
    sinks: RefCell<BTreeMap<String, Sink>>,
}

impl Traffic {
    /// Connects to the cluster. Outputs are received only within [`Self::audit_during`].
    pub async fn connect(
        cluster: &LocalCluster,
        sinks: &[&str],
        keys: Option<u64>,
        payload_bytes: usize,
    ) -> Result<Self> {
        let sinks = sinks.iter().map(|sink| (sink_topic(sink), Sink::default())).collect();
        Ok(Self {
            client: Client::connect(cluster.context.clone()).await?,
            payload_bytes,
            keys,
            sent: RefCell::default(),
            receipts: RefCell::default(),
            sinks: RefCell::new(sinks),
        })
    }

    /// Receives outputs while `work` publishes, and then until the last have come. Returns the result of
    /// `work`, and the verdict on each sink.
    pub async fn audit_during<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Vec<SinkAudit>)> {
        let outputs = self.client.subscribe(sink_topic("+")).await?;
        let run = async {
            let result = work.await?;
            self.drain().await?;
            sleep(LINGER).await;
            Ok((result, self.audits()))
        };
        tokio::select! {
            outcome = run => outcome,
            Err(error) = self.receive(outputs) => Err(error),
        }
    }

    /// Publishes the next input, without waiting for its acknowledgement.
    pub async fn send(&self) -> Result<()> {
        let number = self.sent_count() as u64;
        self.sent.borrow_mut().push(Instant::now());
        let payload = format!("{number:.<0$}", self.payload_bytes);
        let mut input = self.client.publish(INPUT_TOPIC).payload(&payload);
        if let Some(keys) = self.keys {
            input = input.attribute(KEY_ATTRIBUTE, scattered_name(number % keys));
        }
        let receipt = input.send().await?;
        self.receipts.borrow_mut().push_back(receipt);
        self.settle(MAX_IN_FLIGHT).await
    }

    /// Publishes evenly spaced inputs for `duration`.
    pub async fn send_steadily(&self, per_second: u32, duration: Duration) -> Result<()> {
        let started = Instant::now();
        let mut pace = Pace::new(Duration::from_secs(1) / per_second);
        while started.elapsed() < duration {
            self.send().await?;
            pace.step();
            pace.wait().await;
        }
        Ok(())
    }

    /// Waits until at most `keep` inputs have no outcome, and fails if one was not stored.
    async fn settle(&self, keep: usize) -> Result<()> {
        while self.receipts.borrow().len() > keep {
            let oldest = self.receipts.borrow_mut().pop_front().expect("there are more than none");
            match oldest.outcome() {
                Some(outcome) => outcome?,
                None => oldest.await?,
            };
        }
        Ok(())
    }

    /// Waits until every sink has given as many outputs as there were inputs, or there is silence.
    pub async fn drain(&self) -> Result<()> {
        self.settle(0).await?;
        let owed = || -> usize {
            let sinks = self.sinks.borrow();
            sinks.values().map(|sink| self.sent_count().saturating_sub(sink.arrivals.len())).sum()
        };
        let (mut last_owed, mut heard_at) = (owed(), Instant::now());
        while last_owed > 0 && heard_at.elapsed() < SILENCE {
            sleep(POLL_EVERY).await;
            if owed() < last_owed {
                (last_owed, heard_at) = (owed(), Instant::now());
            }
        }
        Ok(())
    }

    /// Returns only if something is wrong.
    async fn receive(&self, mut outputs: Subscription) -> Result<()> {
        loop {
            if let Event::Sample(sample) = outputs.next().await.context("the outputs ended")?? {
                self.record(&sample)?;
            }
        }
    }

    fn record(&self, output: &Sample) -> Result<()> {
        let text = str::from_utf8(output.payload()).unwrap_or_default();
        let number = text.trim_end_matches('.').parse().ok().filter(|&it| it < self.sent_count());
        let mut sinks = self.sinks.borrow_mut();
        let Some((sink, number)) = sinks.get_mut(output.topic()).zip(number) else {
            bail!("an output arrived on {} that no input accounts for", output.topic());
        };
        sink.audit.record(number);
        sink.arrivals.push((number, Instant::now()));
        let is_wrong = self.keys.is_some_and(|keys| !has_exact_total(output, number as u64, keys));
        sink.wrong_totals += u64::from(is_wrong);
        Ok(())
    }

    /// How many inputs there have been, which is the number of the next.
    pub fn sent_count(&self) -> usize {
        self.sent.borrow().len()
    }

    /// When the input with this number was published.
    pub fn sent_at(&self, number: usize) -> Instant {
        self.sent.borrow()[number]
    }

    /// The number and the time of each of a sink's outputs so far, in order of arrival.
    pub fn arrivals(&self, sink: &str) -> Vec<(usize, Instant)> {
        self.sinks.borrow()[&sink_topic(sink)].arrivals.clone()
    }

    /// Waits until every sink has given the output of the input with this number.
    pub async fn wait_for_outputs(&self, number: usize) -> Result<()> {
        let started = Instant::now();
        loop {
            let lacking = {
                let sinks = self.sinks.borrow();
                sinks.iter().find(|(_, sink)| !sink.audit.has(number)).map(|it| it.0.clone())
            };
            let Some(topic) = lacking else { return Ok(()) };
            if started.elapsed() > SILENCE {
                bail!("an input had no output on {topic} after {SILENCE:?}");
            }
            sleep(POLL_EVERY).await;
        }
    }

    fn audits(&self) -> Vec<SinkAudit> {
        let audit = |(topic, Sink { audit, wrong_totals, .. }): (&String, &Sink)| {
            let findings = audit.findings(self.sent_count() as u64);
            let holds = findings.lost + findings.duplicated + wrong_totals == 0;
            SinkAudit { topic: topic.clone(), findings, wrong_totals: *wrong_totals, holds }
        };
        self.sinks.borrow().iter().map(audit).collect()
    }
}
