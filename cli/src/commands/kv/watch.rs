//! `tidings kv watch`: prints the present values of keys, and then each change.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tidings_client::{Client, Event, WatchEvent};
use tidings_protocol::Limits;
use tidings_protocol::wire::Scope;
use tokio::time::Instant;

use super::json::{describe_change, describe_entry};
use super::target::MatchingKeys;
use crate::config::values;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome, Status, unless_over_limit};
use crate::output::{DataOutput, note};

/// Print the present values and then each change, as `put KEY VALUE`, `deleted KEY` or `expired KEY`
#[derive(clap::Args)]
pub struct Watch {
    #[command(flatten)]
    target: MatchingKeys,
    /// Take only values of which this is true, such as "rpm > 40". Deletions and expiries always pass
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Leave out the present values
    #[arg(long)]
    changes_only: bool,
    /// Exit after this many values and changes
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit with status 3 after this long
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Print each as a JSON object, whose `event` is put, deleted, expired, or an event of `sub`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Watch {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        self.target.check()?;
        let (patterns, filter) = (vec!["#".into()], self.filter.clone());
        let scope = Scope { patterns, filter, channel: None, params: Default::default() };
        unless_over_limit(scope.validate(&Limits::CEILING))?;
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        let watched = self.connection.with_client(context, self.timeout, async |client| {
            let mut output = DataOutput::new();
            let mut count = 0;
            let copy = self.copy(client, &mut output, &mut count);
            let copied = match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline, copy).await,
                None => Ok(copy.await),
            };
            output.flush()?;
            copied.map_err(|_| {
                let problem = format!("the timeout ran out with {count} printed");
                Failure::new(Status::Unreachable, problem)
            })?
        });
        watched.await
    }

    /// Prints events until `count`, which it keeps up to date, reaches `--count`.
    async fn copy(&self, client: &Client, output: &mut DataOutput, count: &mut u64) -> Outcome {
        let MatchingKeys { bucket: name, pattern } = &self.target;
        let bucket = client.bucket(name)?;
        let mut request = bucket.watch(pattern);
        if let Some(filter) = &self.filter {
            request = request.filter(filter);
        }
        if self.changes_only {
            request = request.changes_only();
        }
        let mut watch = request.await?;
        note(format_args!("watching {pattern} in the bucket {name} (client {})", client.id()));
        while self.count != Some(*count) {
            // The output is flushed only when no event is ready.
            let event = tokio::select! {
                biased;
                event = watch.next() => event,
                () = std::future::ready(()) => {
                    output.flush()?;
                    watch.next().await
                }
            };
            let Some(event) = event.transpose()? else { break };
            *count += u64::from(!matches!(event, WatchEvent::Other(_)));
            self.print(&event, output)?;
        }
        Ok(())
    }

    fn print(&self, event: &WatchEvent, output: &mut DataOutput) -> io::Result<()> {
        let (kind, key, revision) = match event {
            WatchEvent::Put(entry) => ("put", &entry.key, entry.revision),
            WatchEvent::Deleted { key, revision, .. } => ("deleted", key, *revision),
            WatchEvent::Expired { key, revision, .. } => ("expired", key, *revision),
            WatchEvent::Other(Event::Subscribed) => return Ok(()),
            WatchEvent::Other(event) if self.json => return output.json_line(event),
            WatchEvent::Other(event) => {
                output.flush()?;
                note(event);
                return Ok(());
            }
            _ => unreachable!("the command is built with the library, and knows all its events"),
        };
        let mut object = match event {
            WatchEvent::Put(entry) if self.json => describe_entry(entry),
            _ if self.json => describe_change(key, Some(revision)),
            WatchEvent::Put(entry) => {
                output.write(format!("{kind} {key} "))?;
                return output.line(&entry.value);
            }
            _ => return output.line(format!("{kind} {key}")),
        };
        object["event"] = kind.into();
        output.json_line(&object)
    }
}
