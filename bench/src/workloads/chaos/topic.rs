//! The topics of a chaos run, and the delivery guarantee that a reader has on each.

use serde::Serialize;
use tidings_client::Order;

/// The order that each of the native publishers offers.
pub const PUBLISHERS: [Order; 4] = [Order::Publisher, Order::Causal, Order::Total, Order::Total];
/// How many `tidings run` processes copy the native publishers' topics.
pub const STAGES: usize = 8;
/// How many keys the keyed stage's inputs go round.
pub const COUNTED_KEYS: u64 = 50;

/// What a reader is guaranteed of a topic's samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Guarantee {
    OnceInOrder,
    Once,
    AtLeastOnce,
    AtMostOnce,
}

/// A topic of a chaos run. Each has one source of numbered samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// The topic of the native publisher with this index.
    Input(usize),
    /// The topic on which the stage with this index copies an input.
    Output(usize),
    /// The topic whose retained value several clients take turns to write.
    Retained,
    /// The topic of the MQTT client that publishes and subscribes at this QoS.
    Mqtt(u8),
    /// The topic that is published by POST, and read as an event stream.
    Http,
    /// The topic on which several clients publish each sample, with the same id.
    Ids,
    /// The topic on which each transaction that adds to a counter publishes the count that it found.
    Outbox,
    /// The topic of the schedules that fire once, unless they are cancelled.
    Scheduled,
    /// The topic of the keyed stage's inputs.
    Counted,
    /// The topic on which the keyed stage gives each input back, with its key's total.
    Totals,
}

impl Topic {
    pub fn all() -> impl Iterator<Item = Self> {
        let native = (0..PUBLISHERS.len()).map(Self::Input).chain((0..STAGES).map(Self::Output));
        let others = [Self::Retained, Self::Http, Self::Ids, Self::Outbox, Self::Scheduled];
        native.chain((0..=2).map(Self::Mqtt)).chain(others).chain([Self::Counted, Self::Totals])
    }

    pub fn name(self) -> String {
        match self {
            Self::Input(publisher) => format!("chaos/in/{publisher}"),
            Self::Output(stage) => format!("chaos/out/{stage}"),
            Self::Retained => "chaos/retained".into(),
            Self::Mqtt(qos) => format!("chaos/mqtt/{qos}"),
            Self::Http => "chaos/http".into(),
            Self::Ids => "chaos/ids".into(),
            Self::Outbox => "chaos/outbox".into(),
            Self::Scheduled => "chaos/scheduled".into(),
            Self::Counted => "chaos/counted".into(),
            Self::Totals => "chaos/totals".into(),
        }
    }

    /// The topic whose sample numbers this topic carries: for a stage's output its input, and
    /// otherwise itself.
    pub fn source(self) -> Self {
        match self {
            Self::Output(stage) => Self::Input(stage % PUBLISHERS.len()),
            Self::Totals => Self::Counted,
            _ => self,
        }
    }

    /// What a plain subscriber of this topic is guaranteed.
    pub fn guarantee(self) -> Guarantee {
        match self {
            Self::Input(_) | Self::Output(_) | Self::Counted | Self::Mqtt(2) => {
                Guarantee::OnceInOrder
            }
            // Order is kept within a key, and not across partitions.
            Self::Totals => Guarantee::Once,
            // These topics have several publishers, but one lane decides on all of their samples.
            Self::Ids | Self::Outbox => Guarantee::OnceInOrder,
            // Schedules fire in the order of their due times, in several lanes.
            Self::Scheduled => Guarantee::Once,
            // These topics have several publishers, so there is no order.
            Self::Retained | Self::Http => Guarantee::Once,
            Self::Mqtt(1) => Guarantee::AtLeastOnce,
            Self::Mqtt(_) => Guarantee::AtMostOnce,
        }
    }
}
