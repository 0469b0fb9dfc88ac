//! `tidings graph reset`: starts all the operators of a graph again, with no state.

use std::path::PathBuf;

use tidings_graph::documents::{Documents, GraphState};
use tidings_stage::reset_graph;

use super::waiting::Waiting;
use crate::config::values;
use crate::connection::with_admin_client;
use crate::failure::Outcome;
use crate::input::Confirmation;
use crate::output::{escape, note, print};

/// Clear the state and the edges of all a graph's operators, and go on from now
#[derive(clap::Args)]
pub struct Reset {
    /// The graph's name
    name: String,
    /// Read the sources again from this time
    #[arg(long, value_name = "start|TIME", value_parser = values::since)]
    since: Option<values::When>,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    confirmation: Confirmation,
}

impl Reset {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let name = &self.name;
        self.confirmation.obtain_at_terminal(format_args!("clear the state of {name:?}"))?;
        with_admin_client(context, async |client| {
            reset_graph(client, name, values::resolve_optional(self.since, client).await?).await?;
            let is_settled = |documents: &Documents| {
                Ok(documents.status(name).filter(|status| {
                    status.is_running
                        || status.agents.is_empty()
                        || status.state == GraphState::Degraded
                }))
            };
            let status = self.waiting.until(client, name, "is not reset", is_settled).await?;
            for problem in &status.problems {
                note(problem);
            }
            let done =
                if status.agents.is_empty() { "will be reset before it runs" } else { "is reset" };
            Ok(print(format_args!("the graph {} {done}", escape(name)))?)
        })
        .await
    }
}
