//! What to simulate, as written in a TOML file. `docs/simulator.md` describes each key.
//!
//! The types here are plain data whose field names are the file's keys. The rest of the simulator
//! assumes that a [`Scenario`] is valid, as those from [`Scenario::parse`] and `explore` are.

mod actions;
mod built_in;
mod clients;
mod cluster;
mod definition;
mod fault_kind;
mod gateways;
mod keyed;
mod parse;
mod settings;
mod span;
mod stages;
mod validate;
mod variant;

pub use self::actions::{Action, ActionKind};
pub use self::built_in::BUILT_IN;
pub use self::clients::{ClientSettings, Membership, Publisher, Subscriber};
pub use self::cluster::{Link, Machine, Network, NodeSettings};
pub use self::definition::{Expectations, Fault, Scenario};
pub use self::fault_kind::FaultKind;
pub use self::gateways::{HttpClient, MqttClientSpec, MqttVersion};
pub use self::keyed::{KEYED_PATTERNS, KeyedClient, Workload};
pub use self::settings::{Policy, QosRule};
pub use self::span::Span;
pub use self::stages::KeyedStage;
pub(crate) use self::validate::{has_valid_membership, is_valid};
pub use self::variant::Variant;
