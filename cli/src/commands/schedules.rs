//! `tidings schedules`: lists and cancels pending schedules.

use std::path::PathBuf;

use serde_json::json;
use tidings_client::{Client, Error, Schedule};
use tidings_protocol::keyed::check_schedule_name;

use crate::connection::Connection;
use crate::failure::{Failure, Outcome};
use crate::output::{DataOutput, note, or_dash, print_table, show_time};

/// A longer list is printed as several tables, so that it is never all in memory.
const MAX_TABLE_ROWS: usize = 10_000;

/// List and cancel what `pub --delay`, `--deliver-at` and `--cron` have scheduled
#[derive(clap::Subcommand)]
pub enum Schedules {
    /// Show the pending ones by name: your own, or for an administrator or a monitor everyone's
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Keep one from firing. Exits 0 if that was in time, and 2 if none of that name is pending
    Cancel {
        /// The name that `pub --schedule` gave, or that `pub` printed
        name: String,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Schedules {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        match self {
            Self::List { json: true, connection } => {
                connection.with_client(context, None, print_array).await
            }
            Self::List { json: false, connection } => {
                connection.with_client(context, None, print_tables).await
            }
            Self::Cancel { name, connection } => {
                check_schedule_name(&name).map_err(Error::from)?;
                connection
                    .with_client(context, None, async |client| cancel(client, &name).await)
                    .await
            }
        }
    }
}

async fn cancel(client: &Client, name: &str) -> Outcome {
    if !client.cancel_schedule(name).await? {
        return Err(Failure::invalid(format!(
            "no schedule {name:?} is pending: it has fired, was cancelled, or never existed"
        )));
    }
    note(format_args!("cancelled {name:?} in time"));
    Ok(())
}

async fn print_tables(client: &Client) -> Outcome {
    let header = ["NAME", "TOPIC", "DUE", "CRON", "TIME ZONE", "USER"];
    let mut schedules = client.schedules().await?;
    let mut rows = Vec::new();
    while let Some(schedule) = schedules.next().await {
        if rows.len() == MAX_TABLE_ROWS {
            print_table(header, rows.drain(..))?;
        }
        let Schedule { name, topic, due, cron, time_zone, user, .. } = schedule?;
        rows.push([name, topic, show_time(due), or_dash(cron), or_dash(time_zone), user]);
    }
    Ok(print_table(header, rows)?)
}

async fn print_array(client: &Client) -> Outcome {
    let mut schedules = client.schedules().await?;
    let mut output = DataOutput::new();
    let mut separator = "";
    output.write("[")?;
    while let Some(schedule) = schedules.next().await {
        output.write(format!("{separator}{}", describe(&schedule?)))?;
        separator = ",";
    }
    output.line("]")?;
    Ok(output.flush()?)
}

/// A schedule as JSON, for `schedules list --json`.
fn describe(one: &Schedule) -> serde_json::Value {
    json!({
        "name": one.name,
        "topic": one.topic,
        "due": one.due.to_string(),
        "cron": one.cron,
        "time_zone": one.time_zone,
        "user": one.user,
        "priority": one.priority,
        "payload_bytes": one.payload_bytes,
    })
}
