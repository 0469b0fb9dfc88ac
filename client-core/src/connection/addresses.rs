//! The broker addresses that a client knows, in order of preference, each with its own backoff.
//!
//! `Failover` asks here which address to dial next, and reports how each attempt ended.

use std::net::SocketAddr;
use std::time::Duration;

use tidings_protocol::Moment;

/// The delay before a failed address is dialled again. It is jittered, and doubles with each failure.
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// Only this many of the best-ranked addresses are kept, besides the configured ones.
const MAX_ADDRESSES: usize = 24;

/// A broker's address, and when it may next be dialled.
#[derive(Debug)]
struct KnownAddress {
    address: SocketAddr,
    retry_at: Moment,
    backoff: Duration,
    /// Why the last connection to the address ended, unless a welcome has come since.
    failure: Option<String>,
}

/// The coordinator's last ranking of the brokers, followed by every other known address.
#[derive(Debug)]
pub struct AddressBook {
    known: Vec<KnownAddress>,
    configured: Vec<SocketAddr>,
}

impl AddressBook {
    /// Starts with the configured addresses in random order, so that clients do not all dial one broker first.
    pub fn new(mut configured: Vec<SocketAddr>, random: &mut fastrand::Rng) -> Self {
        random.shuffle(&mut configured);
        let mut book = Self { known: Vec::new(), configured: configured.clone() };
        book.prefer(&configured);
        book
    }

    /// Puts the `ranked` addresses first, in that order, and adds those that are new.
    pub fn prefer(&mut self, ranked: &[SocketAddr]) {
        for &address in ranked {
            if self.known.iter().all(|known| known.address != address) {
                self.known.push(KnownAddress {
                    address,
                    retry_at: Moment(0),
                    backoff: FIRST_BACKOFF,
                    failure: None,
                });
            }
        }
        self.known.sort_by_key(|known| {
            ranked.iter().position(|&address| address == known.address).unwrap_or(usize::MAX)
        });
        let mut rank = 0;
        self.known.retain(|known| {
            rank += 1;
            rank <= MAX_ADDRESSES || self.configured.contains(&known.address)
        });
    }

    pub fn remove(&mut self, address: SocketAddr) {
        self.known.retain(|known| known.address != address);
    }

    fn find_mut(&mut self, address: SocketAddr) -> Option<&mut KnownAddress> {
        self.known.iter_mut().find(|known| known.address == address)
    }

    /// Delays the next dial of `address`, and doubles its backoff up to `max_backoff`.
    pub fn note_failure(
        &mut self,
        address: SocketAddr,
        reason: &str,
        max_backoff: Duration,
        now: Moment,
        random: &mut fastrand::Rng,
    ) {
        if let Some(known) = self.find_mut(address) {
            known.retry_at = now + known.backoff.mul_f64(0.5 + random.f64());
            known.backoff = (2 * known.backoff).min(max_backoff);
            known.failure = Some(reason.to_owned());
        }
    }

    /// Resets the backoff of an address whose broker has welcomed the client.
    pub fn note_success(&mut self, address: SocketAddr) {
        if let Some(known) = self.find_mut(address) {
            known.backoff = FIRST_BACKOFF;
            known.failure = None;
        }
    }

    /// The unconnected address whose backoff ends first, and when that backoff ends. Among addresses
    /// that are due together, the broker `assigned` to this client goes first, and then the best
    /// ranked.
    pub fn next_to_dial(
        &self,
        is_connected: impl Fn(SocketAddr) -> bool,
        assigned: Option<SocketAddr>,
        now: Moment,
    ) -> Option<(SocketAddr, Moment)> {
        self.known
            .iter()
            .filter(|known| !is_connected(known.address))
            .min_by_key(|known| (known.retry_at.max(now), Some(known.address) != assigned))
            .map(|known| (known.address, known.retry_at))
    }

    /// The reason of each address whose last attempt failed.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.known.iter().filter_map(|known| known.failure.as_deref())
    }

    pub fn have_all_failed(&self) -> bool {
        self.known.iter().all(|known| known.failure.is_some())
    }

    /// Each address with its last failure, for an error message.
    pub fn describe_failures(&self) -> String {
        let describe = |known: &KnownAddress| {
            format!("{}: {}", known.address, known.failure.as_deref().unwrap_or("no answer"))
        };
        self.known.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}
