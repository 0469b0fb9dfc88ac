//! `tidings explain`: prints why a subscriber did or did not get some samples.

use clap::ArgGroup;
use serde_json::json;
use tidings_client::{Client, Explanation, Sought, Stamp, Subscriber};

use crate::config::values;
use crate::failure::{Failure, Outcome, Status};
use crate::output::{escape, note, print, print_json};

/// Say why a subscriber did or did not get a sample
#[derive(clap::Args)]
#[command(
    group(ArgGroup::new("sample").required(true)),
    group(ArgGroup::new("subscriber").required(true)),
    after_help = "The answer is one of: never stored, scheduled, no pattern matched, filtered out, denied, expired, evicted, pending, acknowledged."
)]
pub struct Explain {
    /// The sample's stamp, as `pub --json` prints it
    #[arg(group = "sample")]
    stamp: Option<Stamp>,
    /// Or the samples on this topic or pattern, with those that are scheduled for it
    #[arg(long, group = "sample", requires = "since")]
    topic: Option<String>,
    /// From a time, a date in UTC, or a duration ago
    #[arg(long, value_name = "start|TIME", conflicts_with = "stamp", value_parser = values::since)]
    since: Option<values::When>,
    /// At most this many of them
    #[arg(long, value_name = "N", default_value_t = 20, conflicts_with = "stamp", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    count: u16,
    /// A durable subscription or group
    #[arg(long, group = "subscriber", value_name = "NAME")]
    subscription: Option<String>,
    /// Or an id that `tidings clients` shows, or that of an MQTT session
    #[arg(long, group = "subscriber", value_name = "ID")]
    client: Option<String>,
    /// Give up after this long
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = values::duration)]
    timeout: std::time::Duration,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub async fn run(self, client: &Client) -> Outcome {
        let since = values::resolve_optional(self.since, client).await?;
        let by_topic = self.topic.zip(since).map(|(topic, since)| Sought::Topic {
            topic,
            since,
            count: self.count.into(),
        });
        let sought = self.stamp.map(Sought::Stamp).or(by_topic).expect("one is required");
        let subscriber = self
            .subscription
            .map(Subscriber::Name)
            .or(self.client.map(Subscriber::Client))
            .expect("one is required");
        let late = |_| {
            Failure::new(
                Status::Unreachable,
                "the timeout ran out; a lane may have no leader, or --since may be long ago",
            )
        };
        let all = tokio::time::timeout(self.timeout, client.explain(sought, subscriber))
            .await
            .map_err(late)??;
        if self.json {
            print_json(&Vec::from_iter(all.iter().map(describe)))?;
        } else {
            for explanation in &all {
                print(escape(&sentence(explanation)))?;
            }
        }
        if self.stamp.is_none()
            && all.iter().filter(|one| one.stamp.is_some()).count() == usize::from(self.count)
        {
            note("there may be later samples; see --count and --since");
        }
        Ok(())
    }
}

/// An explanation as JSON.
fn describe(one: &Explanation) -> serde_json::Value {
    json!({
        "stamp": one.stamp.map(|stamp| stamp.to_string()),
        "topic": one.topic,
        "verdict": one.verdict,
        "reason": one.reason,
        "term": one.term,
        "schedule": one.schedule,
        "due": one.due.map(|due| due.to_string()),
        "attempts": one.attempts,
    })
}

/// An explanation as one line: the sample's stamp and topic if they are known, the verdict and the reason.
fn sentence(one: &Explanation) -> String {
    let which = [one.stamp.map(|stamp| stamp.to_string()), one.topic.clone()];
    format!(
        "{}  {}: {}",
        Vec::from_iter(which.into_iter().flatten()).join("  "),
        one.verdict,
        one.reason
    )
}
