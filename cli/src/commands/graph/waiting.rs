//! Waits for the agents to carry out what a command has stored.

use std::time::{Duration, Instant};

use tidings_client::Client;
use tidings_graph::documents::{Documents, GraphState, GraphStatus, Phase};
use tidings_stage::{assist_controller, read_documents};

use crate::config::values;
use crate::failure::{Failure, Outcome, Status};
use crate::output::{note, show_duration};

const POLL_EVERY: Duration = Duration::from_millis(50);
/// A copy that has failed for this long is not about to start.
const FAILURE_PATIENCE: Duration = Duration::from_secs(2);
/// How long a command waits for removed edges to empty, once the new graph runs.
const DRAIN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args, Clone, Copy)]
pub struct Waiting {
    /// How long to wait for the agents
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    timeout: Duration,
}

impl Waiting {
    /// Reads the documents until `check` gives a value. `what` completes the message at a timeout, as
    /// `does not run` does in: the graph "g" does not run after 60s.
    pub async fn until<T>(
        self,
        client: &Client,
        graph: &str,
        what: &str,
        mut check: impl FnMut(&Documents) -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let mut problems = Vec::new();
        let polling = async {
            loop {
                let documents = read_documents(client).await?;
                if let Some(value) = check(&documents)? {
                    return Ok(value);
                }
                problems =
                    documents.status(graph).map(|status| status.problems).unwrap_or_default();
                assist_controller(client, &documents, graph).await?;
                tokio::time::sleep(POLL_EVERY).await;
            }
        };
        let outcome = tokio::time::timeout(self.timeout, polling).await;
        outcome.unwrap_or_else(|_| {
            let causes = String::from_iter(problems.iter().map(|problem| format!("; {problem}")));
            let timeout = show_duration(self.timeout);
            let message = format!(
                "the graph {graph:?} {what} after {timeout}, but the agents go on trying{causes}"
            );
            Err(Failure::new(Status::Unreachable, message))
        })
    }

    /// Waits until a reset or a change of edges has its cut, from which the new graph reads its sources.
    pub async fn until_cut(self, client: &Client, graph: &str) -> Outcome<GraphStatus> {
        let check = |documents: &Documents| {
            let phase = documents.specs().get(graph).map(|spec| &spec.phase);
            let has_cut =
                !matches!(phase, Some(Phase::Stopping { .. } | Phase::Clearing { since: None }));
            status_of(documents, graph).map(|status| has_cut.then_some(status))
        };
        self.until(client, graph, "has not begun to change", check).await
    }

    /// Waits until all replicas run. Fails early if an agent cannot run one.
    pub async fn until_running(self, client: &Client, graph: &str) -> Outcome<GraphStatus> {
        let (mut failing_since, mut running_since) = (None, None);
        let check = |documents: &Documents| {
            let status = status_of(documents, graph)?;
            if status.is_running {
                let has_waited = running_since.get_or_insert_with(Instant::now).elapsed()
                    > DRAIN_PATIENCE.min(self.timeout / 2);
                return Ok((status.state != GraphState::Changing || has_waited).then_some(status));
            }
            let mut copies = status.operators.iter().flat_map(|operator| &operator.copies);
            let is_failing = copies.any(|copy| copy.error.is_some());
            failing_since = is_failing.then(|| failing_since.unwrap_or_else(Instant::now));
            if failing_since.is_some_and(|since| since.elapsed() > FAILURE_PATIENCE) {
                let problems = status.problems.join("; ");
                let message =
                    format!("the graph {graph:?} is stored, but does not run: {problems}");
                return Err(Failure::new(Status::Refused, message));
            }
            Ok(None)
        };
        let status = self.until(client, graph, "does not run", check).await?;
        for problem in &status.problems {
            note(problem);
        }
        Ok(status)
    }
}

fn status_of(documents: &Documents, graph: &str) -> Outcome<GraphStatus> {
    let deleted =
        || Failure::new(Status::Refused, format!("the graph {graph:?} was deleted meanwhile"));
    documents.status(graph).ok_or_else(deleted)
}
