//! Publish and subscribe on a Tidings broker network.
//!
//! A [`Client`] finds a broker, keeps another on standby, and moves to it when the first fails. The
//! application sees no gap and no repeat.
//!
//! ```no_run
//! use tidings_client::{Client, Context, Event, Priority};
//!
//! # async fn example() -> Result<(), tidings_client::Error> {
//! let client = Client::connect(Context::load()?).await?;
//! let mut alerts = client.subscribe("quakes/#").filter("mag >= 4.5").await?;
//!
//! client.publish("quakes/ak").payload(r#"{"mag": 5.1}"#).priority(Priority::HIGHEST).await?;
//!
//! while let Some(event) = alerts.next().await {
//!     if let Event::Sample(sample) = event? {
//!         println!("{}: {} bytes", sample.topic(), sample.payload().len());
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | publish, with any QoS | [`Client::publish`], [`Publish::send`], [`Client::advertise`] |
//! | subscribe, replay or resume | [`Client::subscribe`], [`Sample::cursor`], [`Subscribe::durable`] |
//! | share work | [`Subscribe::group`], [`Subscribe::standby`], [`Step`] |
//! | keep a stage's state by key | [`Step::set_key`], [`KeyedState`], [`Subscribe::preference`], [`partition_of`] |
//! | publish once, on a condition, or atomically | [`Publish::id`], [`Publish::if_last`], [`Client::transaction`] |
//! | publish later, or repeatedly | [`Publish::delay`], [`Publish::cron`], [`Client::cancel_schedule`] |
//! | keep keys and values | [`Client::bucket`], [`Put::if_revision`], [`Put::ttl`], [`Bucket::watch`] |
//! | ask and answer | [`Publish::request`], [`Client::reply`] |
//! | operate a cluster | [`Client::status`], [`Client::set_policy`], [`Client::add_user`], [`Client::explain`] |
//!
//! What these pages show keeps working in later releases.

mod admin;
mod client;
mod connect;
mod context;
mod driver;
mod explain;
mod keyed;
mod publish;
mod subscribe;
mod tls;

pub use admin::{
    Backup, Clients, MqttSessionInfo, PublisherInfo, Rotation, SeekTo, SubscriptionInfo,
    SubscriptionKind, invitation_id,
};
pub use bytes::Bytes;
pub use client::Client;
pub use connect::Connect;
pub use context::Context;
pub use explain::{Explanation, Sought, Subscriber, Verdict};
pub use keyed::{
    Bucket, Committed, Delete, Entries, Entry, Get, Keys, Put, Schedule, Schedules, Transaction,
    Watch, WatchEvent, WatchOptions,
};
pub use publish::{Advertise, Advertisement, Publish, Receipt};
pub use subscribe::{KeyedState, OutputQos, Step, Subscribe, Subscription, matches};
pub use tidings_client_core::{After, Conflict, Error, Event, KeyChanges, Sample, Timing, Written};
pub use tidings_protocol::access::{Protocol, Quota, Quotas, Rights, Role, User, topic_level};
pub use tidings_protocol::wire::{
    Gap, GapReason, Invitation, PartitionName, Redriven, SavedState, SkipReason,
};
pub use tidings_protocol::{
    Address, Attributes, Channel, ClusterId, CursorError, CursorToken as Cursor, FeatureLevels,
    IssuingAuthority, LaneId, Mismatch, Order, Policy, Priority, PublisherId, QosError, QosRule,
    Reliability, Shortfall, Stamp, StampError, Timestamp, Transport, TransportChoice, Value,
    partition_of, status, vitals,
};
