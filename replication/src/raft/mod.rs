//! One member of a Raft group, built on the `raft` crate.
//!
//! [`Replica`] is the only entry point. It routes between two parts, which share the log:
//!
//! - `consensus` drives the `raft` crate through `raw_node`. Its own parts are `membership`, `election`
//!   (with `unanimous_pre_vote`), `read_index` and `held_messages`.
//! - `segment_io` reads history for scans, followers and peers, and runs the `transfer` that fetches a
//!   snapshot or repairs a segment.
//!
//! `message`, `piggyback` and `pull` define what replicas send each other.

mod config;
mod consensus;
mod election;
mod held_messages;
mod membership;
mod message;
mod output;
mod piggyback;
mod pull;
mod raw_node;
mod read_index;
mod replica;
mod segment_io;
mod transfer;
mod unanimous_pre_vote;

pub use self::config::ReplicaConfig;
pub use self::message::RaftMessage;
pub use self::output::{Output, Places};
pub use self::read_index::ReadIndexRound;
pub use self::replica::Replica;
