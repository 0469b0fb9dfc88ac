//! `tidings cluster`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use serde_json::json;
use tidings_client::Context;
use tidings_client::status::{ClusterStatus, GroupStatus, NodeStatus};

use crate::connection::{Connection, load_context};
use crate::failure::{Failure, Outcome, Status};
use crate::terminal::{escape, note, or_dash, print, print_json, print_table};
use crate::values;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(5);

/// Look at a cluster
#[derive(clap::Subcommand)]
pub enum Cluster {
    /// Show the nodes, and who leads each lane
    Status {
        #[command(flatten)]
        connection: Connection,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Exit 0 only if every node is up and has caught up, so that one may be stopped
    Health {
        #[command(flatten)]
        connection: Connection,
        /// Keep trying this long, even while nodes are unreachable
        #[arg(long, value_name = "DURATION", value_parser = values::duration)]
        wait: Option<Duration>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

impl Cluster {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let context = load_context(context)?;
        match self {
            Self::Status { connection, json } => {
                let status = survey(&connection, &context, SURVEY_TIMEOUT).await?;
                if json { Ok(print_json(&status)?) } else { show(&status) }
            }
            Self::Health { connection, wait, json } => {
                let verdict = await_health(&connection, &context, wait).await;
                if json {
                    let problems = match &verdict {
                        Ok(status) => status.problems.clone(),
                        Err(failure) => vec![failure.message.clone()],
                    };
                    print_json(
                        &json!({ "healthy": problems.is_empty(), "problems": problems, "warnings": verdict.as_ref().map_or(&[][..], |status| &status.warnings) }),
                    )?;
                }
                let status = verdict?;
                status
                    .warnings
                    .iter()
                    .filter(|_| !json)
                    .for_each(|warning| note(format_args!("warning: {warning}")));
                if !status.problems.is_empty() {
                    return Err(Failure::failed(format!(
                        "not healthy: {}",
                        status.problems.join("; ")
                    )));
                }
                if !json {
                    print(format_args!("healthy: {}", tolerance(&status)))?;
                }
                Ok(())
            }
        }
    }
}

/// Connects, asks every node how it stands, and disconnects.
pub async fn survey(
    connection: &Connection,
    context: &Context,
    timeout: Duration,
) -> Outcome<ClusterStatus> {
    let client = connection.open(context.clone(), Some(timeout)).await?;
    let status = tokio::time::timeout(SURVEY_TIMEOUT, client.status()).await;
    client.close().await;
    Ok(status.map_err(|_| Failure::new(Status::Unreachable, "the broker did not answer"))??)
}

async fn await_health(
    connection: &Connection,
    context: &Context,
    wait: Option<Duration>,
) -> Outcome<ClusterStatus> {
    let Some(wait) = wait else { return survey(connection, context, SURVEY_TIMEOUT).await };
    let deadline = Instant::now() + wait;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let verdict = survey(connection, context, left.max(Duration::from_secs(1))).await;
        let may_pass = match &verdict {
            Ok(status) => !status.problems.is_empty(),
            Err(failure) => failure.status == Status::Unreachable,
        };
        if !may_pass || Instant::now() >= deadline {
            return verdict;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn tolerance(status: &ClusterStatus) -> String {
    let (up, all) = (status.nodes.iter().filter(|node| node.up).count(), status.nodes.len());
    match status.failures_tolerated {
        0 => format!("{up} of {all} nodes up; the cluster cannot survive a node's failure"),
        more => format!("{up} of {all} nodes up; {more} may fail"),
    }
}

fn show(status: &ClusterStatus) -> Outcome {
    print(escape(&format!("cluster {}: {}", status.cluster, tolerance(status))) + "\n")?;
    let node_row = |node: &NodeStatus| {
        let if_up = |text: String| or_dash(node.up.then_some(text));
        [
            node.name.clone(),
            if node.up { "up" } else { "down" }.into(),
            node.address.to_string(),
            or_dash(node.zone.clone()),
            if_up(node.clients.to_string()),
            if_up(node.subscriptions.to_string()),
            if_up(ByteSize(node.stored_bytes).to_string()),
            or_dash(node.release.clone()),
        ]
    };
    let header =
        ["NODE", "STATE", "ADDRESS", "ZONE", "CLIENTS", "SUBSCRIPTIONS", "STORED", "RELEASE"];
    print_table(header, status.nodes.iter().map(node_row))?;
    print("")?;
    let group_row = |name, group: &GroupStatus| {
        [name, or_dash(group.leader.clone()), group.caught_up.join(" ")]
    };
    let lanes =
        status.lanes.iter().enumerate().map(|(n, lane)| group_row(format!("lane {n}"), lane));
    let groups = [group_row("coordinator".into(), &status.coordinator)].into_iter().chain(lanes);
    print_table(["GROUP", "LEADER", "CAUGHT UP"], groups)?;
    status
        .warnings
        .iter()
        .try_for_each(|warning| print(format!("warning: {}", escape(warning))))?;
    Ok(status
        .problems
        .iter()
        .try_for_each(|problem| print(format!("problem: {}", escape(problem))))?)
}
