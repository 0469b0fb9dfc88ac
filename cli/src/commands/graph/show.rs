//! `tidings graph show`: draws one graph with its measurements, once or every second.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use tidings_client::Client;
use tidings_graph::documents::GraphStatus;
use tidings_stage::read_documents;

use super::drawing::draw;
use crate::connection::{with_admin_client, with_request_timeout};
use crate::failure::{Failure, Outcome, Status};
use crate::output::{note, print, print_json};

const REFRESH_EVERY: Duration = Duration::from_secs(1);
/// Moves a terminal's cursor to the top, and erases all below it.
const CLEAR_SCREEN: &str = "\u{1b}[H\u{1b}[J";

/// Draw a graph, with each edge's rate and lag, and each operator's replicas, cost and selectivity
#[derive(clap::Args)]
pub struct Show {
    /// The graph's name
    name: String,
    /// Print one JSON object instead
    #[arg(long)]
    json: bool,
    /// Show the graph again every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
}

impl Show {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        with_admin_client(context, async |client| {
            self.print(&self.read(client).await?)?;
            if self.watch { self.keep_showing(client).await } else { Ok(()) }
        })
        .await
    }

    /// Goes on through an outage of the cluster, and ends with any other error.
    async fn keep_showing(&self, client: &Client) -> Outcome {
        loop {
            tokio::time::sleep(REFRESH_EVERY).await;
            match self.read(client).await {
                Ok(status) => self.print(&status)?,
                Err(failure) if failure.status == Status::Unreachable => {
                    note("the cluster does not answer, so these figures are old; trying again");
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    async fn read(&self, client: &Client) -> Outcome<GraphStatus> {
        let name = &self.name;
        with_request_timeout(read_documents(client)).await?.status(name).ok_or_else(|| {
            Failure::invalid(format!(
                "there is no graph {name:?}; `tidings graph list` shows those that there are"
            ))
        })
    }

    fn print(&self, status: &GraphStatus) -> io::Result<()> {
        if self.json {
            return print_json(status);
        }
        let drawing = draw(status);
        match (self.watch, io::stdout().is_terminal()) {
            (true, true) => print(format_args!("{CLEAR_SCREEN}{drawing}")),
            (true, false) => print(format_args!("{drawing}\n")),
            (false, _) => print(drawing),
        }
    }
}
