//! Writes an agent's reports to the bucket.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tidings_client::{Client, Error};
use tidings_graph::documents::{Report, report_key};
use tokio::sync::watch;

use super::bucket::{REQUEST_TIMEOUT, bucket};
use crate::plan::Log;

const TTL: Duration = Duration::from_secs(15);
/// How often a report is written if nothing in it changes, and if only its figures do.
const REFRESH_EVERY: Duration = Duration::from_secs(5);
const FIGURES_EVERY: Duration = Duration::from_millis(500);

/// An agent's reports, by graph.
pub type Reports = BTreeMap<String, Report>;

/// What the controller adds to its own agent's reports, by graph.
pub type Notes = watch::Sender<BTreeMap<String, Note>>;

#[derive(Clone, Debug, Default)]
pub struct Note {
    pub source_rates: BTreeMap<String, f64>,
    /// Why the graph could not be planned, or its plan not stored.
    pub placement_problem: Option<String>,
    /// What holds up a change of the graph.
    pub change_problem: Option<String>,
    /// What keeps the rate monitor from working.
    pub monitor_problem: Option<String>,
}

/// Writes the latest reports, until the user is denied.
pub async fn write_reports(
    client: Client,
    agent: String,
    mut reports: watch::Receiver<Reports>,
    log: Log,
) -> Error {
    let mut written = BTreeMap::new();
    let mut is_failing = false;
    while reports.changed().await.is_ok() {
        let latest = reports.borrow_and_update().clone();
        match write_changes(&client, &agent, latest, &mut written).await {
            Ok(()) => is_failing = false,
            Err(error @ Error::Denied(_)) => return error,
            Err(_) if is_failing => {}
            Err(error) => {
                is_failing = true;
                log(&format!("cannot write its status: {error}"));
            }
        }
    }
    Error::Failed("the agent has stopped".into())
}

async fn write_changes(
    client: &Client,
    agent: &str,
    latest: Reports,
    written: &mut BTreeMap<String, (Instant, Report)>,
) -> Result<(), Error> {
    let (bucket, now) = (bucket(client), Instant::now());
    for graph in Vec::from_iter(written.keys().filter(|it| !latest.contains_key(*it)).cloned()) {
        written.remove(&graph);
        bucket.delete(report_key(&graph, agent)).timeout(REQUEST_TIMEOUT).await?;
    }
    let mut pending = Vec::new();
    for (graph, report) in latest {
        if written.get(&graph).is_none_or(|(at, last)| is_due(last, &report, now - *at)) {
            written.remove(&graph);
            let put = bucket.put_json(report_key(&graph, agent), &report)?;
            pending.push((put.ttl(TTL).timeout(REQUEST_TIMEOUT).send().await?, graph, report));
        }
    }
    for (receipt, graph, report) in pending {
        receipt.await?;
        written.insert(graph, (now, report));
    }
    Ok(())
}

/// Whether a report is worth writing, `age` after the last. Others wait for roles and errors.
fn is_due(last: &Report, report: &Report, age: Duration) -> bool {
    let has_same_roles = last.operators.len() == report.operators.len()
        && last.operators.values().zip(report.operators.values()).all(|(old, new)| {
            (old.is_present, old.is_current, &old.roles, &old.error)
                == (new.is_present, new.is_current, &new.roles, &new.error)
        });
    age >= REFRESH_EVERY
        || (age >= FIGURES_EVERY && last != report)
        || last.spec_revision != report.spec_revision
        || !has_same_roles
}
