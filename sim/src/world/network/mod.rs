//! The simulated network: connections like those of QUIC and TCP, over paths that faults can slow or cut.

mod addressing;
mod connections;
mod identities;
mod paths;

pub use self::addressing::{
    Addresses, HTTP_LINK, MQTT_LINK, first_address_of, is_accepted_from, name_of,
};
pub use self::connections::Network;
pub use self::identities::{claim_of, founder_id, join_secret_of, key_of};
pub use self::paths::HostFaults;
