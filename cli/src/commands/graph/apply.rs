//! `tidings graph apply`: has the agents run a graph, or change the one that they run.

use std::path::PathBuf;

use serde_json::json;
use tidings_client::Client;
use tidings_graph::Graph;
use tidings_graph::documents::{ApplyOptions, GraphState, GraphStatus};
use tidings_stage::{Applied, apply_graph};

use super::file::GraphFile;
use super::waiting::Waiting;
use crate::config::values;
use crate::connection::with_admin_client;
use crate::failure::Outcome;
use crate::output::{escape, note, print, print_json};

/// Run a graph on the agents, or change it. Exits 4, and changes nothing, if they cannot carry it
#[derive(clap::Args)]
pub struct Apply {
    #[command(flatten)]
    file: GraphFile,
    /// New operators begin with the history of their sources
    #[arg(long, value_name = "start|TIME", value_parser = values::since)]
    since: Option<values::When>,
    /// Clear the state of all operators, as another key, window or number of partitions needs
    #[arg(long)]
    reset: bool,
    /// Drop the inputs on removed edges and topics, and in the open windows of removed operators
    #[arg(long)]
    discard: bool,
    /// Do not wait until the operators run
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    waiting: Waiting,
    /// Print what has changed, and the graph's status, as JSON
    #[arg(long)]
    json: bool,
}

impl Apply {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let graph = self.file.load()?;
        with_admin_client(context, async |client| self.apply(client, &graph).await).await
    }

    async fn apply(&self, client: &Client, graph: &Graph) -> Outcome {
        let since = values::resolve_optional(self.since, client).await?;
        let options = ApplyOptions { since, resets: self.reset, discards: self.discard };
        let applied = apply_graph(client, graph, options).await?;
        if since.is_some() && !self.reset && applied.changes.added.is_empty() {
            note(format_args!(
                "--since is for new operators, and these go on where they were; to read history again, \
                 run `tidings graph reset {} --since …`",
                graph.name
            ));
        }
        if !applied.is_unchanged {
            for assumption in &applied.deployment.replicas.assumptions {
                note(assumption);
            }
        }
        let status = if self.no_wait {
            self.waiting.until_cut(client, &graph.name).await?
        } else {
            self.waiting.until_running(client, &graph.name).await?
        };
        self.print(&applied, &status)
    }

    fn print(&self, applied: &Applied, status: &GraphStatus) -> Outcome {
        let Applied { is_new, is_unchanged, changes, deployment } = applied;
        let result = match (is_new, is_unchanged) {
            (true, _) => "created",
            (_, true) => "unchanged",
            _ => "changed",
        };
        if self.json {
            let name = &status.name;
            return Ok(print_json(&json!({
                "name": name, "result": result, "operators": changes, "status": status,
            }))?);
        }
        for (what, operators) in [("starts", &changes.added), ("restarts", &changes.changed)] {
            for operator in operators {
                let agents = Vec::from_iter(deployment.agents_of(operator)).join(", ");
                print(escape(&format!("{operator} {what} on {agents}")))?;
            }
        }
        for operator in &changes.removed {
            print(escape(&format!("{operator} is removed, with any state that it has")))?;
        }
        let state = match status.state {
            GraphState::Changing if status.is_running => "is emptying its removed edges".into(),
            GraphState::Changing => "starting".into(),
            state => state.to_string(),
        };
        Ok(print(escape(&format!("the graph {} is {result}, and {state}", status.name)))?)
    }
}
