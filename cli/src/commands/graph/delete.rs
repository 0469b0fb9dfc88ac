//! `tidings graph delete`: stops a graph, and deletes its stages.

use std::path::PathBuf;

use tidings_graph::documents::{Documents, Phase};
use tidings_stage::delete_graph;

use super::waiting::Waiting;
use crate::connection::with_admin_client;
use crate::failure::Outcome;
use crate::input::Confirmation;
use crate::output::{escape, print};

/// Stop a graph, and delete its operators' state. What it has published stays
#[derive(clap::Args)]
pub struct Delete {
    /// The graph's name
    name: String,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    confirmation: Confirmation,
}

impl Delete {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let name = &self.name;
        self.confirmation.obtain_at_terminal(format_args!("delete {name:?} with its state"))?;
        // The outcome is true once the graph is gone, and false if no agent is left to delete it.
        let outcome = |documents: &Documents| {
            let is_gone = documents.specs().get(name).is_none_or(|it| it.phase != Phase::Deleting);
            Ok((is_gone || documents.leases().is_empty()).then_some(is_gone))
        };
        with_admin_client(context, async |client| {
            loop {
                delete_graph(client, name).await?;
                if self.waiting.until(client, name, "is not deleted", outcome).await? {
                    return Ok(print(format_args!("the graph {} is deleted", escape(name)))?);
                }
            }
        })
        .await
    }
}
