//! `tidings graph list`: one line for each graph.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use tidings_graph::documents::GraphStatus;
use tidings_stage::read_documents;

use crate::connection::{with_admin_client, with_request_timeout};
use crate::failure::Outcome;
use crate::output::{ListFormat, note, or_dash, show_age};

/// List the graphs, and how each stands
#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    format: ListFormat,
}

impl List {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        with_admin_client(context, async |client| {
            let documents = with_request_timeout(read_documents(client)).await?;
            let statuses = documents.statuses();
            let is_shown =
                |problem| statuses.iter().any(|status| status.problems.contains(problem));
            for problem in documents.problems().values().filter(|problem| !is_shown(problem)) {
                note(problem);
            }
            let header =
                ["NAME", "STATE", "OPERATORS", "AGENTS", "IN/S", "OUT/S", "LAG", "PROBLEM"];
            Ok(self.format.print(&statuses, header, row, |status| status)?)
        })
        .await
    }
}

fn row(status: &GraphStatus) -> [String; 8] {
    let operators = || status.operators.iter();
    let placed = BTreeSet::from_iter(operators().flat_map(|it| &it.copies).map(|copy| &copy.agent));
    let agents = status.agents.iter().filter(|agent| placed.contains(&agent.name)).count();
    let lag = operators().filter_map(|operator| operator.lag_seconds).reduce(f64::max);
    [
        status.name.clone(),
        status.state.to_string(),
        format!("{}/{}", operators().filter(|it| it.is_running).count(), status.operators.len()),
        agents.to_string(),
        format!("{:.1}", status.sources.iter().fold(0.0, |sum, source| sum + source.rate)),
        format!("{:.1}", status.sinks.iter().fold(0.0, |sum, sink| sum + sink.rate)),
        or_dash(lag.and_then(|lag| Duration::try_from_secs_f64(lag).ok()).map(show_age)),
        or_dash(status.problems.first()),
    ]
}
