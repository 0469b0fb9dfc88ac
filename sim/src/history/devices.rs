//! What MQTT clients did and saw. Its times count from the start of the warm-up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::scenario::Device;

/// A payload: a device's place, and then the number of its message or of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Note {
    Message(usize, usize),
    Will(usize, usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Sending {
    pub at: Duration,
    /// Whether the broker took it, once it has said.
    pub is_stored: Option<bool>,
    /// How many PUBLISH packets carried it, and when the last of them left.
    pub transmissions: u32,
    pub last_at: Duration,
}

/// A message as a subscriber got it.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub note: Note,
    /// The number of the connection on which it came.
    pub visit: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Visit {
    pub was_accepted: bool,
    pub said_goodbye: bool,
    pub ended_at: Option<Duration>,
    pub began_at: Duration,
}

#[derive(Debug, Default)]
pub struct DeviceLog {
    pub plan: Device,
    pub subscribed_at: Option<Duration>,
    pub sent: Vec<Sending>,
    pub received: Vec<Receipt>,
    pub visits: Vec<Visit>,
    /// What a broker did that the standard forbids.
    pub complaints: Vec<String>,
}
