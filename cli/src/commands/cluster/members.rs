//! `tidings cluster drain`, `resume` and `remove`: the commands that change a member's state.

use std::time::{Duration, Instant};

use serde_json::json;
use tidings_client::status::{ClusterStatus, MemberState, NodeStatus};
use tidings_client::{Client, Context};
use tidings_protocol::REPLICAS;

use crate::config::values;
use crate::connection::{Connection, with_request_timeout};
use crate::failure::{Failure, Outcome, Status};
use crate::output::{note, print_json};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A command that has waited this long says what it is waiting for.
const QUIET_TIME: Duration = Duration::from_secs(3);

/// How a broker's denial ends if the node that signed the credential has been removed.
const ISSUER_REMOVED: &str = "a node that is no longer a member";

/// The last status that a command got while it waited for a change.
struct LastStatus {
    status: ClusterStatus,
    /// False if the change has voided the command's own credential, so that the status is from before it.
    is_current: bool,
}

/// The arguments that `cluster drain`, `resume` and `remove` share.
#[derive(clap::Args)]
pub struct NodeChange {
    pub node: String,
    /// Stop waiting after this long; the change goes on
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl NodeChange {
    fn find<'a>(&self, status: &'a ClusterStatus) -> Option<&'a NodeStatus> {
        status.nodes.iter().find(|node| node.name == self.node)
    }

    /// Asks the coordinator to put the node into `state`, and waits for that to be carried out.
    /// `pending` says what is still to be done, or `None` once nothing is. Returns the last status.
    async fn apply(
        &self,
        context: Context,
        state: MemberState,
        pending: impl Fn(&ClusterStatus, &NodeStatus) -> Option<String>,
    ) -> Outcome<LastStatus> {
        let client = Connection::default().open(context, self.timeout).await?;
        let outcome = async {
            let mut status = with_request_timeout(client.status()).await?;
            if self.find(&status).is_none() {
                let names =
                    Vec::from_iter(status.nodes.iter().map(|node| node.name.as_str())).join(", ");
                return Err(Failure::invalid(format!(
                    "there is no node {:?}, only {names}",
                    self.node
                )));
            }
            let change = with_request_timeout(async {
                match state {
                    MemberState::Drained => client.drain_node(&self.node).await,
                    MemberState::Leaving => client.remove_node(&self.node).await,
                    _ => client.resume_node(&self.node).await,
                }
            });
            let late = "the coordinator has not answered, and may still make the change";
            let carry_out = async {
                tokio::time::timeout(self.timeout.unwrap_or(Duration::MAX), change)
                    .await
                    .map_err(|_| Failure::new(Status::Unreachable, late))??;
                self.wait(&client, state, pending, &mut status).await
            };
            match carry_out.await {
                Ok(()) => Ok(LastStatus { status, is_current: true }),
                Err(failure)
                    if state == MemberState::Leaving && self.shows_removal(&failure, &status) =>
                {
                    Ok(LastStatus { status, is_current: false })
                }
                Err(failure) => Err(failure),
            }
        };
        let outcome = outcome.await;
        client.close().await;
        outcome
    }

    /// Whether `failure` shows that the node has been removed: the node that signed the command's credential
    /// is gone, and in the `last` status no other node was leaving.
    fn shows_removal(&self, failure: &Failure, last: &ClusterStatus) -> bool {
        let is_other_leaver =
            |node: &NodeStatus| node.state == MemberState::Leaving && node.name != self.node;
        failure.status == Status::Refused
            && failure.message.contains(ISSUER_REMOVED)
            && !last.nodes.iter().any(is_other_leaver)
    }

    /// Polls until `pending` gives `None`, or a node that is leaving has gone. Each response replaces `status`.
    async fn wait(
        &self,
        client: &Client,
        state: MemberState,
        pending: impl Fn(&ClusterStatus, &NodeStatus) -> Option<String>,
        status: &mut ClusterStatus,
    ) -> Outcome {
        let started = Instant::now();
        let mut last_noted = None;
        loop {
            *status = with_request_timeout(client.status()).await?;
            let awaited = match self.find(status) {
                None if state == MemberState::Leaving => None,
                Some(node) if node.state == state => pending(status, node),
                // The broker that responded may be a moment behind the coordinator.
                _ if started.elapsed() < QUIET_TIME => {
                    Some("the change has not reached every node".into())
                }
                _ => {
                    return Err(Failure::failed(format!(
                        "someone else has changed the state of {}",
                        self.node
                    )));
                }
            };
            let Some(awaited) = awaited else { return Ok(()) };
            if self.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                return Err(Failure::new(
                    Status::Unreachable,
                    format!("the change goes on, but {awaited}"),
                ));
            }
            if started.elapsed() >= QUIET_TIME && last_noted.as_ref() != Some(&awaited) {
                note(format_args!("waiting: {awaited}"));
                last_noted = Some(awaited);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Prints the outcome: `state` in JSON, or else the node's name followed by `sentence`.
    fn report(&self, state: &str, sentence: &str, last: &LastStatus) -> Outcome {
        if self.json {
            return Ok(print_json(&json!({
                "node": self.node,
                "state": state,
                "failures_tolerated": last.is_current.then_some(last.status.failures_tolerated),
            }))?);
        }
        note(format_args!("{} {sentence}", self.node));
        Ok(())
    }

    /// Moves the node's clients and leaderships to other nodes, and waits until it is idle.
    pub async fn drain(self, context: Context) -> Outcome {
        let last = self.apply(context, MemberState::Drained, remaining_work).await?;
        self.report("drained", "is drained, and may be stopped", &last)
    }

    /// Puts a drained node back into service, without waiting for it to be up.
    pub async fn resume(self, context: Context) -> Outcome {
        let last = self.apply(context, MemberState::Active, |_, _| None).await?;
        let is_up = self.find(&last.status).is_some_and(|node| node.up);
        self.report(
            "active",
            if is_up { "is back at work" } else { "will be back at work once it is up" },
            &last,
        )
    }

    /// Takes the node out of the cluster, and waits until it is no longer a member. Warns if a Raft group
    /// is left with fewer than three replicas.
    pub async fn remove(self, context: Context) -> Outcome {
        let pending = |status: &ClusterStatus, _: &NodeStatus| Some(status.problems.join("; "));
        let last = self.apply(context, MemberState::Leaving, pending).await?;
        let mut groups = last.status.lanes.iter().chain([&last.status.coordinator]);
        let has_few_replicas = if last.is_current {
            groups.any(|group| group.replicas.len() < REPLICAS)
        } else {
            ["broker", "coordinator"].into_iter().any(|role| {
                let others = last.status.nodes.iter().filter(|node| node.name != self.node);
                others.filter(|node| node.roles.iter().any(|own| own == role)).count() < REPLICAS
            })
        };
        if has_few_replicas {
            note(
                "warning: with fewer than three replicas, the cluster cannot survive a node's failure",
            );
        }
        self.report("removed", "has been removed", &last)?;
        if !last.is_current {
            note(format_args!(
                "this context's credential came from {}, and no longer works; use another node's context.toml",
                self.node
            ));
        }
        Ok(())
    }
}

/// What a node that is being drained still does for the cluster, or `None` once it is idle.
fn remaining_work(status: &ClusterStatus, node: &NodeStatus) -> Option<String> {
    if node.clients > 0 {
        return Some(format!("{} still has clients", node.name));
    }
    let mut groups = status.lanes.iter().chain([&status.coordinator]);
    if groups.any(|group| group.leader.as_ref().is_none_or(|leader| *leader == node.name)) {
        return Some("a lane or the coordinator has no other leader yet".into());
    }
    let follower = status.nodes.iter().find(|other| other.fed_by.as_ref() == Some(&node.name))?;
    Some(format!("{} still feeds {}", node.name, follower.name))
}
