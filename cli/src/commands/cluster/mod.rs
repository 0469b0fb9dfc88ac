//! `tidings cluster`: status and health here, and the other subcommands in this folder's files.

mod events;
mod finalize;
mod invitations;
mod members;
mod rotation;
mod table;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;
use tidings_client::status::{ClusterStatus, HealthState};
use tidings_client::{Client, Context};

use self::events::Events;
use self::finalize::Finalize;
use self::invitations::{Invite, Invites};
use self::members::NodeChange;
use self::rotation::RotateAuthority;
use self::table::{show, tolerance};
use crate::config::values;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome, Status};
use crate::input::Confirmation;
use crate::local::context_file::load_context;
use crate::output::{escape, note, print, print_json};

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

/// Look at a cluster, add, drain or remove its nodes, finalize an upgrade, or rotate its authority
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
    /// Exit 0 only if every node is up and has caught up, and say how many may fail
    Health {
        /// Instead, exit 0 only if the cluster would go on working without this node
        #[arg(long, value_name = "NODE")]
        can_stop: Option<String>,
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
    /// Show the tokens that can still be used, or cancel one
    Invites(Invites),
    /// Move a node's clients and leaderships to others, so that it can be stopped
    #[command(
        after_help = "It keeps its replicas, and stays drained across restarts until it is resumed."
    )]
    Drain(NodeChange),
    /// Put a drained node back to work, whether or not it is up
    Resume(NodeChange),
    /// Move a node's clients and replicas to others, and take it out of the cluster for good
    #[command(
        after_help = "A node that is running stops by itself. One that is down is removed too. \
                      The context.toml in its directory stops working, as do the short-lived tokens that it signed."
    )]
    Remove {
        #[command(flatten)]
        change: NodeChange,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// End an upgrade: raise the feature level to the highest that every node knows
    Finalize(Finalize),
    /// Move to a new certificate authority, with no downtime
    RotateAuthority(RotateAuthority),
    /// Store a setting that needs the next feature level
    #[cfg(feature = "next-feature-level")]
    #[command(hide = true)]
    Rehearse,
}

impl Cluster {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let context = load_context(context)?;
        match self {
            Self::Events(events) => events.run(context).await,
            Self::Invite(invite) => {
                with_client(context, async |client| invite.run(client).await).await
            }
            Self::Invites(invites) => {
                with_client(context, async |client| invites.run(client).await).await
            }
            Self::Finalize(finalize) => {
                with_client(context, async |client| finalize.run(client).await).await
            }
            Self::RotateAuthority(rotate) => {
                with_client(context, async |client| rotate.run(client).await).await
            }
            #[cfg(feature = "next-feature-level")]
            Self::Rehearse => {
                let rehearse = async |client: &Client| {
                    crate::connection::with_request_timeout(client.rehearse()).await
                };
                with_client(context, rehearse).await
            }
            Self::Drain(change) => change.drain(context).await,
            Self::Resume(change) => change.resume(context).await,
            Self::Remove { change, confirmation } => {
                confirmation
                    .obtain(format_args!("take {} out of the cluster for good", change.node))?;
                change.remove(context).await
            }
            Self::Status { connection, json } => {
                let status = poll_status(&connection, &context, STATUS_TIMEOUT).await?;
                if json { Ok(print_json(&status)?) } else { show(&status) }
            }
            Self::Health { can_stop, connection, wait, json } => {
                let verdict = await_health(&connection, &context, can_stop.as_deref(), wait).await;
                report_health(verdict, can_stop.as_deref(), json)
            }
        }
    }
}

/// Connects, runs a subcommand, and disconnects.
async fn with_client(context: Context, work: impl AsyncFnOnce(&Client) -> Outcome) -> Outcome {
    let client = Connection::default().open(context, None).await?;
    let done = work(&client).await;
    client.close().await;
    done
}

/// Prints the result of `cluster health`, and fails unless the check passed. `verdict` is the last status
/// or why none could be fetched, and `can_stop` is the node that `--can-stop` names.
fn report_health(
    verdict: Outcome<ClusterStatus>,
    can_stop: Option<&str>,
    as_json: bool,
) -> Outcome {
    if as_json {
        let mut object = match &verdict {
            Ok(status) => json!({
                "healthy": status.problems.is_empty(),
                "state": status.state,
                "failures_tolerated": status.failures_tolerated,
                "problems": status.problems,
                "warnings": status.warnings,
            }),
            Err(failure) => json!({
                "healthy": false,
                "state": HealthState::Unknown,
                "failures_tolerated": null,
                "problems": [failure.message],
                "warnings": [],
            }),
        };
        if can_stop.is_some() {
            object["can_stop"] =
                verdict.as_ref().is_ok_and(|status| passes(status, can_stop)).into();
        }
        print_json(&object)?;
    }
    let status = verdict?;
    if !as_json {
        // The problems do not fail `--can-stop` when the node may stop in spite of them.
        if can_stop.is_some() && passes(&status, can_stop) {
            for problem in &status.problems {
                note(format_args!("warning: {problem}"));
            }
        }
        for warning in &status.warnings {
            note(format_args!("warning: {warning}"));
        }
    }
    let problems = status.problems.join("; ");
    match (can_stop, passes(&status, can_stop)) {
        (_, true) if as_json => Ok(()),
        (None, true) => Ok(print(format_args!("healthy: {}", tolerance(&status)))?),
        (None, false) => Err(Failure::failed(format!("not healthy: {problems}"))),
        (Some(node), true) => Ok(print(escape(&format!("{node} can be stopped")))?),
        (Some(node), false) if problems.is_empty() => {
            Err(Failure::failed(format!("the cluster cannot work without {node}")))
        }
        (Some(node), false) => Err(Failure::failed(format!(
            "the cluster cannot work without {node} just now: {problems}"
        ))),
    }
}

/// Whether the node named by `can_stop` may be stopped, or without one whether the cluster is
/// healthy.
fn passes(status: &ClusterStatus, can_stop: Option<&str>) -> bool {
    match can_stop {
        Some(name) => status.nodes.iter().any(|node| node.name == name && node.can_stop),
        None => status.problems.is_empty(),
    }
}

/// Connects within `timeout`, fetches the status of every node, and disconnects.
async fn poll_status(
    connection: &Connection,
    context: &Context,
    timeout: Duration,
) -> Outcome<ClusterStatus> {
    let client = connection.open(context.clone(), Some(timeout)).await?;
    let status = tokio::time::timeout(STATUS_TIMEOUT, client.status()).await;
    client.close().await;
    Ok(status.map_err(|_| Failure::new(Status::Unreachable, "the broker did not answer"))??)
}

/// Polls until the check passes or `wait` has run out, and returns the last status. Without `wait`
/// it polls once.
async fn await_health(
    connection: &Connection,
    context: &Context,
    can_stop: Option<&str>,
    wait: Option<Duration>,
) -> Outcome<ClusterStatus> {
    let poll = async |timeout| {
        let status = poll_status(connection, context, timeout).await?;
        if let Some(name) = can_stop
            && status.nodes.iter().all(|node| node.name != name)
        {
            return Err(Failure::invalid(format!("there is no node {name:?}")));
        }
        Ok(status)
    };
    let Some(wait) = wait else { return poll(STATUS_TIMEOUT).await };
    let deadline = Instant::now() + wait;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let verdict = poll(left.max(Duration::from_secs(1))).await;
        let should_retry = match &verdict {
            Ok(status) => !passes(status, can_stop),
            Err(failure) => failure.status == Status::Unreachable,
        };
        if !should_retry || Instant::now() >= deadline {
            return verdict;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
