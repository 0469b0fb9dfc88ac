//! `tidings kv get` and `tidings kv list`.

use std::path::PathBuf;
use std::time::Duration;

use super::json::describe_entry;
use super::target::{MatchingKeys, OneKey};
use crate::config::values;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome};
use crate::output::DataOutput;

/// Print a key's value and a newline. Exits 2 if there is no such key
#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    target: OneKey,
    /// Leave out the newline, as for a value that is a file
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    /// How long to wait for a broker, and for the value [default: 5s and 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Print the key, the value and the revision as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Get {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        self.target.check()?;
        let entry = self.connection.with_client(context, self.timeout, async |client| {
            let bucket = client.bucket(&self.target.bucket)?;
            let mut get = bucket.get(&self.target.key);
            if let Some(timeout) = self.timeout {
                get = get.timeout(timeout);
            }
            Ok(get.await?)
        });
        let entry = entry.await?.ok_or_else(|| Failure::invalid(self.target.absence()))?;
        let mut output = DataOutput::new();
        if self.json {
            output.json_line(&describe_entry(&entry))?;
        } else if self.raw {
            output.write(&entry.value)?;
        } else {
            output.line(&entry.value)?;
        }
        Ok(output.flush()?)
    }
}

/// Print the keys in order, one on each line
#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    target: MatchingKeys,
    /// Print a JSON object on each line, with the key's value and revision
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl List {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        self.target.check()?;
        let listed = self.connection.with_client(context, None, async |client| {
            let bucket = client.bucket(&self.target.bucket)?;
            let mut output = DataOutput::new();
            if self.json {
                let mut entries = bucket.list(&self.target.pattern).await?;
                while let Some(entry) = entries.next().await {
                    output.json_line(&describe_entry(&entry?))?;
                }
            } else {
                let mut keys = bucket.keys(&self.target.pattern).await?;
                while let Some(key) = keys.next().await {
                    output.line(key?)?;
                }
            }
            Ok(output.flush()?)
        });
        listed.await
    }
}
