//! `tidings kv put` and `tidings kv delete`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tidings_client::{Conflict, Error, Stamp, Value};

use super::json::describe_change;
use super::target::OneKey;
use crate::config::values;
use crate::connection::Connection;
use crate::failure::Outcome;
use crate::input::{open_input, read_payload};
use crate::output::{DataOutput, note, print};

/// The flags that a put and a delete share.
#[derive(clap::Args)]
struct WriteFlags {
    /// Only if the key has this revision; otherwise exit 4
    #[arg(long, value_name = "REV", value_parser = values::revision)]
    if_revision: Option<Stamp>,
    /// Make this change once, however often it is sent
    #[arg(long, allow_negative_numbers = true)]
    id: Option<String>,
    /// How long to wait for a broker, and for the acknowledgement [default: 5s and 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Print the key and the new revision as JSON, or else the error and the current revision
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

/// Set a key, and print its new revision
#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    target: OneKey,
    /// The value, which may be empty [default: the file, or standard input]
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Read this file
    #[arg(long, conflicts_with = "value")]
    file: Option<PathBuf>,
    /// Only if there is no such key; otherwise exit 4
    #[arg(long, conflicts_with = "if_revision")]
    if_absent: bool,
    /// Have the key expire after this long, unless it is put again
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    ttl: Option<Duration>,
    /// An attribute, which the filters of watchers can test; may be repeated
    #[arg(short, long = "attribute", value_name = "NAME=VALUE", value_parser = values::attribute)]
    attributes: Vec<(String, Value)>,
    #[command(flatten)]
    flags: WriteFlags,
}

impl Put {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let Self { target, flags, .. } = &self;
        target.check()?;
        values::check_distinct(&self.attributes)?;
        let input = open_input(self.value.as_deref(), self.file.as_deref())?;
        let written = flags.connection.with_client(context, flags.timeout, async |client| {
            let value = read_payload(input, client.payload_limit()).await?;
            let bucket = client.bucket(&target.bucket)?;
            let mut put = bucket.put(&target.key, &value);
            if let Some(revision) = flags.if_revision {
                put = put.if_revision(revision);
            }
            if self.if_absent {
                put = put.if_absent();
            }
            if let Some(ttl) = self.ttl {
                put = put.ttl(ttl);
            }
            if let Some(id) = &flags.id {
                put = put.id(id);
            }
            if let Some(timeout) = flags.timeout {
                put = put.timeout(timeout);
            }
            for (name, value) in &self.attributes {
                put = put.attribute(name, value.clone());
            }
            Ok(put.await)
        });
        let written = written.await?;
        if flags.json {
            return print_outcome(&target.key, written.map(Some));
        }
        Ok(print(written?)?)
    }
}

/// Delete a key. Exits 0 if there was none, too
#[derive(clap::Args)]
pub struct Delete {
    #[command(flatten)]
    target: OneKey,
    #[command(flatten)]
    flags: WriteFlags,
}

impl Delete {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let Self { target, flags } = &self;
        target.check()?;
        let written = flags.connection.with_client(context, flags.timeout, async |client| {
            let bucket = client.bucket(&target.bucket)?;
            let mut delete = bucket.delete(&target.key);
            if let Some(revision) = flags.if_revision {
                delete = delete.if_revision(revision);
            }
            if let Some(id) = &flags.id {
                delete = delete.id(id);
            }
            if let Some(timeout) = flags.timeout {
                delete = delete.timeout(timeout);
            }
            Ok(delete.await)
        });
        let written = written.await?;
        if flags.json {
            return print_outcome(&target.key, written);
        }
        match written? {
            Some(revision) => note(format_args!("deleted as {revision}")),
            None => note(format_args!("{}, so nothing was deleted", target.absence())),
        }
        Ok(())
    }
}

/// Prints the outcome of a write as JSON, and passes its error on.
fn print_outcome(key: &str, written: Result<Option<Stamp>, Error>) -> Outcome {
    let object = match &written {
        Ok(revision) => describe_change(key, *revision),
        Err(error @ Error::Conflict(Conflict::Condition { current, .. })) => {
            let current = current.map(|revision| revision.to_string());
            json!({ "key": key, "error": error.to_string(), "current": current })
        }
        Err(error) => json!({ "key": key, "error": error.to_string() }),
    };
    let mut output = DataOutput::new();
    let printed = output.json_line(&object).and_then(|()| output.flush());
    written?;
    Ok(printed?)
}
