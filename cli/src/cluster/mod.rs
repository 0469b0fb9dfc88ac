//! `tidings cluster`

mod events;
mod members;
mod table;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;
use tidings_client::Context;
use tidings_client::status::ClusterStatus;

use self::events::Events;
use self::members::{Change, Invite};
use self::table::{show, tolerance};
use crate::confirmation::Confirmation;
use crate::connection::{Connection, load_context};
use crate::failure::{Failure, Outcome, Status};
use crate::terminal::{note, print, print_json};
use crate::values;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(5);

/// Look at a cluster, and add, drain or remove its nodes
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
    /// Exit 0 only if every node is up and has caught up; of three or more, one may then be stopped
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
    /// Show failovers, gaps and administrators' actions, oldest first
    Events(Events),
    /// Print a token with which one node can join
    Invite(Invite),
    /// Move a node's clients and leaderships to others, so that it can be stopped
    #[command(
        after_help = "It keeps its replicas, and stays drained across restarts until it is resumed."
    )]
    Drain(Change),
    /// Put a drained node back to work, whether or not it is up
    Resume(Change),
    /// Move a node's clients and replicas to others, and take it out of the cluster for good
    #[command(
        after_help = "A node that is running stops by itself. One that is down is removed too."
    )]
    Remove {
        #[command(flatten)]
        change: Change,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

impl Cluster {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let context = load_context(context)?;
        match self {
            Self::Events(events) => events.run(context).await,
            Self::Invite(invite) => invite.run(context).await,
            Self::Drain(change) => change.drain(context).await,
            Self::Resume(change) => change.resume(context).await,
            Self::Remove { change, confirmation } => {
                confirmation
                    .obtain(format_args!("take {} out of the cluster for good", change.node))?;
                change.remove(context).await
            }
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
