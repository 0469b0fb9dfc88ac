//! `tidings qos`

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tidings_client::{Client, Priority, QosRule, Reliability};

use crate::connection::{Connection, load_context};
use crate::failure::{Failure, Outcome, Status};
use crate::terminal::{print_json, print_table};
use crate::values;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Set the QoS of publishers that cannot be changed
#[derive(clap::Subcommand)]
#[command(
    after_help = "Example:\n  tidings qos set 'alarms/#' --priority 9 --reliability exactly-once"
)]
pub enum Qos {
    /// Replace what samples on these topics offer. Of several rules, the latest wins
    #[command(group(clap::ArgGroup::new("property").required(true).multiple(true)))]
    Set {
        pattern: String,
        /// best-effort, at-least-once or exactly-once
        #[arg(long, group = "property")]
        reliability: Option<Reliability>,
        /// From 0 to 9; 9 goes first
        #[arg(long, group = "property", allow_negative_numbers = true)]
        priority: Option<Priority>,
        /// Deliver nothing once it is this old
        #[arg(long, group = "property", value_name = "DURATION", value_parser = values::duration)]
        lifespan: Option<Duration>,
    },
    /// Show the rules, oldest first
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove the rule for a pattern
    Unset { pattern: String },
}

impl Qos {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let client = Connection::default().open(load_context(context)?, None).await?;
        let done = tokio::time::timeout(TIMEOUT, self.perform(&client)).await;
        client.close().await;
        done.map_err(|_| {
            Failure::new(
                Status::Unreachable,
                "the coordinator did not answer; a change may still take effect",
            )
        })?
    }

    async fn perform(self, client: &Client) -> Outcome {
        match self {
            Self::Set { pattern, reliability, priority, lifespan } => {
                let mut rule = QosRule::new(pattern);
                (rule.reliability, rule.priority, rule.lifespan) =
                    (reliability, priority, lifespan);
                Ok(client.set_qos_rule(rule).await?)
            }
            Self::Unset { pattern } => Ok(client.set_qos_rule(QosRule::new(pattern)).await?),
            Self::List { json } => Ok(list(&client.qos_rules(), json)?),
        }
    }
}

fn list(rules: &[QosRule], as_json: bool) -> std::io::Result<()> {
    let lifespan =
        |rule: &QosRule| rule.lifespan.map(|span| humantime::format_duration(span).to_string());
    let object = |rule: &QosRule| json!({ "pattern": rule.pattern, "reliability": rule.reliability, "priority": rule.priority, "lifespan": lifespan(rule) });
    let row = |rule: &QosRule| {
        let (reliability, priority) =
            (rule.reliability.map(|r| r.to_string()), rule.priority.map(|p| p.to_string()));
        [Some(rule.pattern.clone()), reliability, priority, lifespan(rule)]
            .map(|cell| cell.unwrap_or("-".into()))
    };
    match as_json {
        true => print_json(&Vec::from_iter(rules.iter().map(object))),
        false => {
            print_table(["PATTERN", "RELIABILITY", "PRIORITY", "LIFESPAN"], rules.iter().map(row))
        }
    }
}
