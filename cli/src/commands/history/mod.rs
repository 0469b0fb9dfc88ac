//! `tidings history`: sets, lists and removes retention policies, and purges history.

mod preview;

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;
use tidings_client::{Client, Policy, Timestamp};

use self::preview::preview;
use crate::config::values;
use crate::connection::with_request_timeout;
use crate::failure::Outcome;
use crate::input::Confirmation;
use crate::output::{ListFormat, note, or_dash, show_duration};

/// Say how long samples are kept. With no policy it is 24 hours, or until durable subscriptions and
/// groups have them
#[derive(clap::Subcommand)]
pub enum History {
    /// Set the whole policy for a pattern, at once for what is stored too; it asks first if that removes anything. Of several that match a topic, the most specific applies. --dedup is set apart from the rest, and neither changes the other
    #[command(group(clap::ArgGroup::new("rule").required(true).multiple(true)))]
    Set {
        pattern: String,
        /// Keep samples this long, whoever awaits them
        #[arg(long, group = "rule", value_name = "DURATION", value_parser = values::duration)]
        keep: Option<Duration>,
        /// Keep the newest that fit in this, all its topics together
        #[arg(long, group = "rule", value_name = "SIZE")]
        max_bytes: Option<ByteSize>,
        /// Keep the newest N of each topic
        #[arg(long, group = "rule", value_name = "N")]
        last: Option<u32>,
        /// Keep them for ever, even at the storage limit
        #[arg(long, group = "rule")]
        all: bool,
        /// Keep them until durable subscriptions and groups have acknowledged them, and a minute at least
        #[arg(long, group = "rule")]
        until_acked: bool,
        /// Remember the ids of samples this long, so that a repeat is not stored [default: 10m]
        #[arg(long, group = "rule", value_name = "DURATION", value_parser = values::duration)]
        dedup: Option<Duration>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Show the policies, the most specific first
    List {
        #[command(flatten)]
        format: ListFormat,
    },
    /// Remove the policy for a pattern
    Unset {
        pattern: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Remove the history of a pattern for good, whoever awaits it. Retained values, keys and pending schedules stay
    Purge {
        pattern: String,
        /// Only what was stored before this time, date in UTC, or duration ago
        #[arg(long, value_name = "TIME", value_parser = values::time)]
        before: Option<values::When>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

impl History {
    pub async fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Set { pattern, keep, max_bytes, last, all, until_acked, dedup, confirmation } => {
                let mut policy = Policy::new(pattern);
                policy.keep = keep;
                policy.max_bytes = max_bytes.map(|size| size.0);
                policy.last = last;
                policy.all = all;
                policy.until_acked = until_acked;
                policy.dedup = dedup;
                set(client, policy, &confirmation).await
            }
            Self::Unset { pattern, confirmation } => {
                change(client, Policy::new(pattern), &confirmation).await
            }
            Self::Purge { pattern, before, confirmation } => {
                confirmation.obtain(format_args!("remove the history of {pattern:?} for good"))?;
                let before = values::resolve_optional(before, client).await?;
                with_request_timeout(client.purge(pattern, before.map(Timestamp::previous))).await
            }
            Self::List { format } => {
                let policies = with_request_timeout(client.policies()).await?;
                Ok(format.print(
                    &policies,
                    ["PATTERN", "KEEP", "MAX BYTES", "LAST", "DEDUP"],
                    row,
                    describe,
                )?)
            }
        }
    }
}

/// Sets how long samples are kept, how long ids are remembered, or both. Whichever of the two `policy` leaves
/// out stays as its pattern has it.
async fn set(client: &Client, mut policy: Policy, confirmation: &Confirmation) -> Outcome {
    let policies = with_request_timeout(client.policies()).await?;
    let Some(mut old) = policies.into_iter().find(|old| old.pattern == policy.pattern) else {
        return change(client, policy, confirmation).await;
    };
    policy.dedup = policy.dedup.or(old.dedup);
    old.dedup = policy.dedup;
    if !policy.sets_retention() {
        return change(client, old, confirmation).await;
    }
    let is_replacing = old.sets_retention() && old != policy;
    change(client, policy, confirmation).await?;
    if is_replacing {
        note("it replaces the whole of that pattern's earlier policy for keeping samples");
    }
    Ok(())
}

/// Sets a policy. A policy with no rule removes the one that its pattern has. Asks for confirmation first
/// if the change would remove samples.
async fn change(client: &Client, policy: Policy, confirmation: &Confirmation) -> Outcome {
    if !confirmation.is_given()
        && let Some(loss) = preview(client, &policy).await?
    {
        confirmation.obtain(loss)?;
    }
    with_request_timeout(client.set_policy(policy)).await
}

/// A policy's cells in the table of `history list`.
fn row(policy: &Policy) -> [String; 5] {
    let keep = match policy.keep {
        Some(keep) => show_duration(keep),
        None if policy.all => "all".into(),
        None if policy.until_acked => "until acked".into(),
        None => "-".into(),
    };
    [
        policy.pattern.clone(),
        keep,
        or_dash(policy.max_bytes.map(ByteSize)),
        or_dash(policy.last),
        or_dash(policy.dedup.map(show_duration)),
    ]
}

/// A policy as JSON, for `history list --json`.
fn describe(policy: &Policy) -> serde_json::Value {
    json!({
        "pattern": policy.pattern,
        "keep": policy.keep.map(show_duration),
        "max_bytes": policy.max_bytes,
        "last": policy.last,
        "all": policy.all,
        "until_acked": policy.until_acked,
        "dedup": policy.dedup.map(show_duration),
    })
}
