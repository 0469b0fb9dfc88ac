//! One row of the list of connected clients.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::rfc3339;
use crate::access::Protocol;
use crate::{Timestamp, Transport};

/// A connection of a client that has signed in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientInfo {
    /// The client's MQTT client id, its publisher's name, or a random number.
    pub id: String,
    /// The user that the client signed in as.
    pub user: String,
    /// How the client is connected.
    pub protocol: Protocol,
    /// What carries the connection.
    pub transport: Transport,
    /// The id of the cluster's authority, if the client's credential lasts only as long as that does.
    pub authority: Option<String>,
    /// The node that the client uses.
    pub broker: String,
    /// Where the client connects from.
    pub address: SocketAddr,
    /// When the client connected to that node.
    #[serde(with = "rfc3339")]
    pub since: Timestamp,
    /// How many subscriptions the client has at that node.
    pub subscriptions: u32,
}
