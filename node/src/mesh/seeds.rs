//! The addresses from `serve --peer`, at which a node looks for members that are not where its map says.
//! Whichever member answers there gets the link, and the map is then brought up to date as usual.

use std::time::Duration;

use tidings_protocol::wire::{LinkId, Links};
use tidings_protocol::{Address, Moment};

const REDIAL_PAUSE: Duration = Duration::from_millis(500);

struct Seed {
    address: Address,
    /// The link that is being dialled or is open.
    link: Option<LinkId>,
    dial_at: Moment,
    /// Why the last link closed. A reason is logged only when it changes.
    last_reason: String,
}

/// The given addresses, each with at most one link.
pub struct Seeds(Vec<Seed>);

impl Seeds {
    pub fn new(addresses: &[Address], now: Moment) -> Self {
        let seed = |address: &Address| Seed {
            address: address.clone(),
            link: None,
            dial_at: now,
            last_reason: String::new(),
        };
        Self(addresses.iter().map(seed).collect())
    }

    /// Whether `link` was dialled to one of these addresses.
    pub fn owns(&self, link: LinkId) -> bool {
        self.0.iter().any(|seed| seed.link == Some(link))
    }

    /// Dials each address that is due. There is no deadline, since heartbeats give turns often enough.
    pub fn dial_due(&mut self, now: Moment, links: &mut Links) {
        for seed in self.0.iter_mut().filter(|seed| seed.link.is_none() && now >= seed.dial_at) {
            seed.link = Some(links.dial(seed.address.clone()));
        }
    }

    pub fn handle_closed(&mut self, link: LinkId, reason: &str, now: Moment) {
        let Some(seed) = self.0.iter_mut().find(|seed| seed.link == Some(link)) else { return };
        seed.link = None;
        seed.dial_at = now + REDIAL_PAUSE;
        if seed.last_reason != reason {
            tracing::info!(
                "no link to the peer at {}: {}",
                seed.address,
                reason.replace(char::is_control, " ")
            );
            seed.last_reason = reason.to_owned();
        }
    }
}
