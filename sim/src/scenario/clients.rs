//! A scenario's tables for the publishers and subscribers that use the native protocol.
//!
//! A table is a TOML table of the scenario file. "Consumer group" means a durable subscription, a shared or
//! standby group, or a stage.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tidings_client_core::Timing;
use tidings_protocol::{Order, Priority, Reliability, Requested};

use super::span::Span;

/// Writes a size as an exact number of bytes. `ByteSize` by itself would round it.
fn serialize_as_bytes<S: serde::Serializer>(
    size: &ByteSize,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(size.0)
}

/// The `[client]` table: how every native client detects a failed broker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ClientSettings {
    /// Whether a client keeps a standby link to a second broker.
    pub standby: bool,
    /// How often a client pings its broker.
    pub keep_alive: Span,
    /// How long acknowledgements may stall before a client pings early.
    pub stall: Span,
    /// How long a client waits for the response to a ping.
    pub ping_timeout: Span,
    /// How long a client waits for its broker once the standby broker suspects that broker.
    pub suspect_timeout: Span,
}

impl Default for ClientSettings {
    fn default() -> Self {
        let Timing { keep_alive, stall, ping_timeout, suspect_timeout, .. } = Timing::default();
        let [keep_alive, stall, ping_timeout, suspect_timeout] =
            [keep_alive, stall, ping_timeout, suspect_timeout].map(Span);
        Self { standby: true, keep_alive, stall, ping_timeout, suspect_timeout }
    }
}

impl ClientSettings {
    /// These settings in the client core's form, with defaults for the rest.
    pub fn timing(&self) -> Timing {
        let mut timing = Timing::default();
        timing.keep_alive = self.keep_alive.0;
        timing.stall = self.stall.0;
        timing.ping_timeout = self.ping_timeout.0;
        timing.suspect_timeout = self.suspect_timeout.0;
        timing
    }
}

/// A `[[publisher]]` table, which describes `count` identical clients.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Publisher {
    /// How many clients the table stands for.
    pub count: usize,
    /// The zone that the clients are in.
    pub zone: Option<String>,
    /// The node that the clients ask for, such as `n1`. With `None` the cluster assigns one.
    pub broker: Option<String>,
    /// Samples per second from each client.
    pub rate: f64,
    /// How many samples are published at the same instant.
    pub burst: u32,
    /// The size to which each payload is padded.
    #[serde(serialize_with = "serialize_as_bytes")]
    pub size: ByteSize,
    /// Each sample's topic is drawn from these.
    pub topics: Vec<String>,
    /// Each sample's priority is drawn from these.
    pub priorities: Vec<Priority>,
    /// The reliability of each publish call.
    pub reliability: Reliability,
    /// The order that each publish call offers. `None` is the strongest that the reliability
    /// allows.
    pub order: Option<Order>,
    /// The age at which a sample expires. With `None` it never does.
    pub lifespan: Option<Span>,
    /// How long the client waits for a sample's outcome before it gives up.
    pub timeout: Span,
    /// If set, the client advertises its topics with this period.
    pub period: Option<Span>,
    /// The publisher name to claim. The only publisher with a name numbers its samples, and after a
    /// crash retries those whose outcome is in doubt.
    pub name: Option<String>,
    /// Whether the samples are retained.
    pub retain: bool,
    /// The percentage of the samples that clear their topic's retained value.
    pub clears: u8,
    /// If set, the table's clients sign in as one user, limited to this many samples per second.
    pub quota: Option<u32>,
    /// A subscription on the same client. What the client publishes then depends causally on what it has
    /// received.
    pub subscription: Option<Subscriber>,
}

impl Default for Publisher {
    fn default() -> Self {
        Self {
            count: 1,
            zone: None,
            broker: None,
            rate: 100.0,
            burst: 1,
            size: ByteSize(128),
            topics: vec!["samples".into()],
            priorities: vec![Priority::NORMAL],
            reliability: Reliability::default(),
            order: None,
            lifespan: None,
            timeout: Span::millis(30_000),
            period: None,
            name: None,
            retain: false,
            clears: 0,
            quota: None,
            subscription: None,
        }
    }
}

impl Publisher {
    /// The time between two bursts.
    pub fn interval(&self) -> Duration {
        Duration::from_secs_f64(f64::from(self.burst) / self.rate)
    }
}

/// A `[[subscriber]]` table, which describes `count` identical clients and what they request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Subscriber {
    /// How many clients the table stands for.
    pub count: usize,
    /// The zone that the clients are in.
    pub zone: Option<String>,
    /// The node that the clients ask for, such as `n1`. With `None` the cluster assigns one.
    pub broker: Option<String>,
    /// The topic patterns of the subscription.
    pub patterns: Vec<String>,
    /// If not empty, the client signs in as a user that may read its patterns except for these
    /// topics.
    pub denied: Vec<String>,
    /// If set, the subscription has a filter that takes this percentage of samples.
    pub percent: Option<u8>,
    /// How many conditions that are never true come first in the `percent` filter, to make it costly.
    pub idle_terms: u16,
    /// The requested reliability. With `None` any offer will do.
    pub reliability: Option<Reliability>,
    /// The requested order. `None` is the library's default.
    pub order: Option<Order>,
    /// Whether samples that offer less than is requested are withheld.
    pub strict: bool,
    /// The age above which a sample is skipped as stale.
    pub freshness: Option<Span>,
    /// How long a topic may be silent before the subscriber gets an event.
    pub deadline: Option<Span>,
    /// The least time between two deliveries on one topic.
    pub min_interval: Option<Span>,
    /// Whether a waiting sample is replaced by a newer sample of its topic.
    pub latest_only: bool,
    /// The latency within which samples should arrive.
    pub latency_budget: Option<Span>,
    /// The share of samples, from 0 to 1, that must keep the latency budget.
    pub latency_probability: f64,
    /// When the client subscribes.
    pub at: Span,
    /// Whether the subscription begins at the start of history.
    pub since_start: bool,
    /// If set, the subscription begins with this many of each topic's last samples.
    pub last: Option<u32>,
    /// Whether the subscription begins with each topic's retained value.
    pub retained: bool,
    /// The durable subscription or group that the client joins.
    pub member: Option<Membership>,
    /// How many further subscriptions the client has, which match nothing.
    pub idle_subscriptions: u8,
    /// How long the client takes to execute one sample.
    pub work: Span,
    /// How many samples the client holds at once. It finishes them in a random order.
    pub workers: usize,
    /// How many bytes the broker may send ahead of what the client has taken.
    #[serde(serialize_with = "serialize_as_bytes")]
    pub window: ByteSize,
}

impl Default for Subscriber {
    fn default() -> Self {
        Self {
            count: 1,
            zone: None,
            broker: None,
            patterns: vec!["#".into()],
            denied: Vec::new(),
            percent: None,
            idle_terms: 0,
            reliability: None,
            order: None,
            strict: false,
            freshness: None,
            deadline: None,
            min_interval: None,
            latest_only: false,
            latency_budget: None,
            latency_probability: 0.99,
            at: Span::default(),
            since_start: false,
            last: None,
            retained: false,
            member: None,
            idle_subscriptions: 0,
            work: Span::default(),
            workers: 1,
            window: ByteSize::mib(4),
        }
    }
}

impl Subscriber {
    /// The requested QoS, in the protocol's form.
    pub fn qos(&self) -> Requested {
        let Self { reliability, order, strict, latest_only, .. } = *self;
        let [freshness, deadline, min_interval] =
            [self.freshness, self.deadline, self.min_interval].map(|span| span.map(|span| span.0));
        let latency_budget = self.latency_budget.map(|bound| (bound.0, self.latency_probability));
        Requested {
            reliability,
            order,
            strict,
            freshness,
            deadline,
            min_interval,
            latest_only,
            latency_budget,
        }
    }

    /// Whether the subscription begins with each topic's last or retained samples.
    pub fn starts_with_selection(&self) -> bool {
        self.last.is_some() || self.retained
    }

    /// Whether the subscriber is a member of a shared group.
    pub fn is_shared(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.group.is_some())
    }

    /// Whether the subscriber's consumer group stores samples of its own: dead letters, or the
    /// outputs of steps. The simulator sends both to the group's `$dead/` topic.
    pub fn has_outputs(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.group.is_some() || member.steps)
    }

    /// The text of the subscription's filter. It tests each payload's `value`, which is from 0 to
    /// 99.
    pub fn filter(&self) -> Option<String> {
        let idle = "value + 1 < 0 OR ".repeat(self.idle_terms.into());
        self.percent.map(|percent| format!("{idle}value < {percent}"))
    }
}

/// A subscriber's `member` key. Exactly one of `durable`, `group` and `standby` is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Membership {
    /// The name of a durable subscription.
    pub durable: Option<String>,
    /// The name of a shared group.
    pub group: Option<String>,
    /// The name of a standby group.
    pub standby: Option<String>,
    /// Whether a standby also receives samples while another member is the holder.
    pub hot: bool,
    /// Whether the member is a stage, whose steps store one numbered output for each sample.
    pub steps: bool,
    /// Whether a shared group uses the topic as its key.
    pub keyed: bool,
    /// How often a shared group tries a sample before it makes a dead letter.
    pub max_attempts: u32,
    /// How long a shared group waits for a member's acknowledgement.
    pub ack_timeout: Span,
    /// The percentage of samples that the member refuses at every attempt. As many other samples are
    /// refused at the first attempt only.
    pub refuses: u8,
    /// How long a sample of a shared group waits after each failure. The last step repeats, and with none
    /// the group retries at once.
    pub backoff: Vec<Span>,
    /// If set, the member asks for this delay in half of its refusals.
    pub own_delay: Option<Span>,
    /// Whether the member gives up at once on a third of the samples that it would refuse at every attempt.
    pub gives_up: bool,
}

impl Default for Membership {
    fn default() -> Self {
        Self {
            durable: None,
            group: None,
            standby: None,
            hot: false,
            steps: false,
            keyed: false,
            max_attempts: 5,
            ack_timeout: Span::millis(30_000),
            refuses: 0,
            backoff: Vec::new(),
            own_delay: None,
            gives_up: false,
        }
    }
}

impl Membership {
    /// The names among `durable`, `group` and `standby` that are set.
    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        [&self.durable, &self.group, &self.standby].into_iter().flatten()
    }

    /// The consumer group's name, whichever kind it is.
    pub fn name(&self) -> &str {
        self.names().next().expect("the scenario was validated")
    }

    /// The least wait after a sample's `nth` failure, counted from 1, unless its member asks for another.
    pub fn backoff_step(&self, nth: u32) -> Duration {
        self.backoff.iter().take(nth as usize).next_back().map_or(Duration::ZERO, |step| step.0)
    }

    /// The delay that the member asks for when it refuses a sample whose payload has this `value`.
    pub fn own_delay(&self, value: u8) -> Option<Duration> {
        self.own_delay.filter(|_| value % 2 == 1).map(|delay| delay.0)
    }

    /// Whether the member gives up at once on a sample whose payload has this `value`.
    pub fn gives_up(&self, value: u8) -> bool {
        self.gives_up && value < self.refuses && value % 3 == 1
    }

    /// How many attempts the member refuses at a sample whose payload has this `value`.
    pub fn refusals(&self, value: u8) -> u32 {
        match value.checked_div(self.refuses) {
            Some(0) => self.max_attempts,
            Some(1) => 1,
            _ => 0,
        }
    }
}
