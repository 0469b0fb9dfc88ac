//! `tidings subscriptions redrive`: gives dead letters back to their group or stage.

use std::time::Duration;

use serde_json::json;
use tidings_client::{Client, Redriven};

use crate::failure::{Failure, Outcome, Status};
use crate::output::{note, print_json};

/// This is longer than other requests may take, since a redrive stores every dead letter again.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Redrives the dead letters of `name` that pass `filter`, and says how many were given back and how many
/// could not be. `groups` is that name alone, or those of a stage's partitions.
pub async fn redrive(
    client: &Client,
    name: &str,
    groups: &[String],
    filter: Option<&str>,
    as_json: bool,
) -> Outcome {
    let mut redriven = Redriven::default();
    for group in groups {
        let Ok(of_group) = tokio::time::timeout(TIMEOUT, client.redrive(group, filter)).await
        else {
            return Err(Failure::new(
                Status::Unreachable,
                "the redrive has not ended in time; run it again, which gives no dead letter back twice",
            ));
        };
        let of_group = of_group?;
        redriven.count += of_group.count;
        redriven.removed += of_group.removed;
        redriven.out_of_scope += of_group.out_of_scope;
    }
    if redriven.removed > 0 {
        note(format_args!(
            "warning: dead letters that history had removed before any redrive: {}; `tidings history set '$dead/#'` keeps them longer",
            redriven.removed
        ));
    }
    if redriven.out_of_scope > 0 {
        note(format_args!(
            "warning: dead letters that stay, since the patterns and filter of {name:?} do not select them now: {}",
            redriven.out_of_scope
        ));
    }
    if as_json {
        return Ok(print_json(&json!({
            "count": redriven.count,
            "removed": redriven.removed,
            "out_of_scope": redriven.out_of_scope,
        }))?);
    }
    note(format_args!("dead letters given back to {name:?}: {}", redriven.count));
    Ok(())
}
