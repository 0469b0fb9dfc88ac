//! `tidings cluster finalize`: ends an upgrade, by raising the cluster's feature level.

use serde_json::json;
use tidings_client::Client;

use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome, Status};
use crate::output::{note, print, print_json};

/// The flags of `cluster finalize`.
#[derive(clap::Args)]
#[command(
    after_help = "Until then, the features of a new release are off, and any node can go back to the release before. \
                  Afterwards none can."
)]
pub struct Finalize {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Finalize {
    pub async fn run(self, client: &Client) -> Outcome {
        let before = with_request_timeout(client.status()).await?;
        let previous = before.feature_level;
        let level = with_request_timeout(client.finalize()).await?;
        let (upgraded, behind): (Vec<_>, Vec<_>) = before
            .nodes
            .iter()
            .partition(|node| node.feature_levels.is_some_and(|levels| levels.newest > level));
        if !upgraded.is_empty() && !behind.is_empty() {
            let names = Vec::from_iter(behind.iter().map(|node| node.name.as_str())).join(", ");
            let problem =
                format!("the feature level cannot rise above {level} before an upgrade of {names}");
            if level == previous {
                return Err(Failure::new(Status::Refused, problem));
            }
            note(format_args!("warning: {problem}"));
        }
        if self.json {
            print_json(&json!({ "feature_level": level, "previous_feature_level": previous }))?;
        } else if level > previous {
            print(format_args!("the cluster is now at feature level {level}"))?;
        } else {
            print(format_args!("the cluster is at feature level {level} already"))?;
        }
        Ok(())
    }
}
