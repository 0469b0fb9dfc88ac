//! What a client is told before it connects. The library's `Connect` builder fills it in.

use std::time::Duration;

use tidings_protocol::access::Secret;
use tidings_protocol::{Address, ClusterId};

/// The settings of one client.
#[derive(Clone, Debug)]
pub struct Config {
    /// The addresses to dial first. They are never forgotten, whatever others are learnt.
    pub addresses: Vec<Address>,
    /// Whether to dial only `addresses`, and never those that the brokers advertise.
    pub fixed_addresses: bool,
    /// The cluster that brokers must belong to. With `None`, the first broker's welcome decides.
    pub cluster: Option<ClusterId>,
    /// The zone whose brokers the client prefers.
    pub zone: Option<String>,
    /// The name of the broker to use first. `None` leaves the choice to the coordinator.
    pub broker: Option<String>,
    /// The publisher's name. `None` makes an anonymous publisher with a random id.
    pub name: Option<String>,
    /// The password or token to sign in with. `None` if the client has neither.
    pub secret: Option<Secret>,
    /// Whether the client is an operator's tool that reads samples only to inspect or count them. The
    /// cluster's metrics leave such a client out.
    pub is_inspecting: bool,
    /// Whether to keep a second broker connected for failover.
    pub standby: bool,
    /// How soon a failed broker is noticed.
    pub timing: Timing,
    /// How many unacknowledged bytes a publisher may hold at each priority.
    pub buffer_bytes: usize,
    /// The source of the publisher's id and of all jitter.
    pub seed: u128,
}

impl Config {
    /// The id that operators see: the publisher's name, or else a number from the seed.
    pub(crate) fn client_id(&self) -> String {
        self.name.clone().unwrap_or_else(|| format!("{:016x}", (self.seed >> 64) as u64))
    }
}

/// How soon a client notices that its broker has failed.
///
/// Brokers exchange fast heartbeats, and the standby broker passes on its suspicions, so the client
/// itself can be slow and cheap. Each timeout is lengthened by the measured round trip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// The time between pings to the broker in use. The default is 2 s. A broker with many clients
    /// is pinged less often: 1 s for each thousand of them. The standby gets a tenth as many pings.
    pub keep_alive: Duration,
    /// The broker is pinged early once acknowledgements have stalled this long. The default is
    /// 200 ms.
    pub stall: Duration,
    /// The client leaves a broker that takes this long to answer a ping. The default is 1 s. Each
    /// thousand of the broker's clients adds 400 ms.
    pub ping_timeout: Duration,
    /// The ping timeout for a broker that the client's other broker suspects of having failed. The
    /// default is 50 ms.
    pub suspect_timeout: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            keep_alive: Duration::from_secs(2),
            stall: Duration::from_millis(200),
            ping_timeout: Duration::from_secs(1),
            suspect_timeout: Duration::from_millis(50),
        }
    }
}
