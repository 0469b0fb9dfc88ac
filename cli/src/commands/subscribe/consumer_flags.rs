//! The flags with which `sub` has the cluster keep its cursor, in a durable subscription or group.

use std::time::Duration;

use tidings_client::Subscribe;
use tidings_protocol::wire::{Backoff, Refusal, SharedGroupOptions};

use crate::config::values;

/// The flags of `sub` for durable subscriptions, shared groups and standby groups.
#[derive(clap::Args)]
#[command(next_help_heading = "Durable subscriptions and groups", group(clap::ArgGroup::new("name").conflicts_with("cursor")))]
pub struct ConsumerFlags {
    /// Go on where this name last stopped, and take it from whoever holds it. A start such as
    /// --since applies only if the name is new
    #[arg(long, group = "name", value_name = "NAME")]
    durable: Option<String>,
    /// Share the samples with the other members of this group
    #[arg(long, group = "name", value_name = "NAME")]
    pub group: Option<String>,
    /// Samples with the same value of this go to one member, in order; a name as in a filter
    #[arg(long, value_name = "FIELD")]
    key: Option<String>,
    /// After this many, a sample moves to $dead/GROUP [default: 5]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// How long a member may take over one sample [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    ack_timeout: Option<Duration>,
    /// How long a sample waits after each failure; the last repeats, and 0 retries at once
    /// [default: 1s,5s,15s,40s]
    #[arg(long, value_name = "DURATION,...", value_parser = backoff)]
    backoff: Option<Backoff>,
    /// Receive only while this is the group's one active member
    #[arg(long, group = "name", value_name = "NAME")]
    standby: Option<String>,
    /// Receive while on standby too; --json, -v and --exec mark those samples
    #[arg(long)]
    hot: bool,
    /// Change the name's patterns, filter, order or group options, which is otherwise refused
    #[arg(long, requires = "name")]
    update: bool,
}

/// Parses the value of `--backoff`: durations with commas between them.
fn backoff(text: &str) -> Result<Backoff, String> {
    let step = |text: &str| match text.trim() {
        "0" => Ok(Duration::ZERO),
        text => values::duration(text),
    };
    let steps: Vec<_> = text.split(',').map(step).collect::<Result<_, _>>()?;
    Backoff::new(steps).map_err(Refusal::into_reason)
}

impl ConsumerFlags {
    /// The name of the durable subscription or group, whichever flag gave it.
    pub fn name(&self) -> Option<&str> {
        self.durable.as_deref().or(self.group.as_deref()).or(self.standby.as_deref())
    }

    /// Whether the cluster keeps the cursor.
    pub fn is_durable(&self) -> bool {
        self.name().is_some()
    }

    /// How long this subscriber may take over a sample before its group hands the sample to another
    /// member. Outside a shared group there is no limit.
    pub fn ack_timeout(&self) -> Duration {
        if self.group.is_some() {
            self.ack_timeout.unwrap_or(SharedGroupOptions::DEFAULT_ACK_TIMEOUT)
        } else {
            Duration::MAX
        }
    }

    /// Refuses a flag whose companion is missing. clap's `requires` cannot do that, since it is
    /// waived when the required flag conflicts with one that is given.
    pub fn check(&self) -> Result<(), &'static str> {
        let has_group_flag = self.key.is_some()
            || self.max_attempts.is_some()
            || self.ack_timeout.is_some()
            || self.backoff.is_some();
        if has_group_flag && self.group.is_none() {
            return Err("--key, --max-attempts, --ack-timeout and --backoff need --group");
        }
        if self.hot && self.standby.is_none() {
            return Err("--hot needs --standby");
        }
        Ok(())
    }

    /// Adds the durable subscription or group, and its options, to a subscription request.
    pub fn apply<'a>(&self, mut request: Subscribe<'a>) -> Subscribe<'a> {
        if let Some(durable) = &self.durable {
            request = request.durable(durable);
        }
        if let Some(group) = &self.group {
            request = request.group(group);
        }
        if let Some(key) = &self.key {
            request = request.key(key);
        }
        if let Some(max_attempts) = self.max_attempts {
            request = request.max_attempts(max_attempts);
        }
        if let Some(ack_timeout) = self.ack_timeout {
            request = request.ack_timeout(ack_timeout);
        }
        if let Some(backoff) = &self.backoff {
            request = request.backoff(backoff.steps().iter().copied());
        }
        if let Some(standby) = &self.standby {
            request = request.standby(standby);
        }
        if self.hot {
            request = request.hot();
        }
        if self.update {
            request = request.update();
        }
        request
    }
}
