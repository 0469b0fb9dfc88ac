//! The broker addresses that a client knows, in order of preference, each with its own backoff.
//!
//! `Failover` asks here which address to dial next, and reports how each attempt ended.

use std::time::Duration;

use tidings_protocol::wire::NO_ANSWER;
use tidings_protocol::{Address, Moment};

/// The delay before a failed address is dialled again. It is jittered, and doubles with each failure.
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// Only this many of the best-ranked addresses are kept, besides the configured ones.
const MAX_ADDRESSES: usize = 24;
/// The delay before an address that led to the primary's own broker is dialled again. It is jittered. While
/// the primary serves, it doubles with each duplicate.
const FIRST_DUPLICATE_BACKOFF: Duration = Duration::from_millis(200);
const MAX_DUPLICATE_BACKOFF: Duration = Duration::from_secs(30);
/// A fixed address may be a load balancer's, so it may lead to both the primary and the standby.
const CONNECTIONS_PER_FIXED_ADDRESS: usize = 2;

/// When to dial an address again whose last connection was a duplicate of the primary.
#[derive(Clone, Copy, Debug)]
struct DuplicateBackoff {
    /// The time if the client has no serving primary.
    urgent_retry_at: Moment,
    /// The time while the primary serves.
    retry_at: Moment,
    delay: Duration,
}

/// A broker's address, and when it may next be dialled.
#[derive(Debug)]
struct KnownAddress {
    address: Address,
    retry_at: Moment,
    backoff: Duration,
    /// Why the last connection to the address ended, unless a welcome has come since.
    failure: Option<String>,
    duplicate: Option<DuplicateBackoff>,
}

impl KnownAddress {
    fn due_at(&self, has_serving_primary: bool) -> Moment {
        match self.duplicate {
            Some(duplicate) if has_serving_primary => self.retry_at.max(duplicate.retry_at),
            Some(duplicate) => self.retry_at.max(duplicate.urgent_retry_at),
            None => self.retry_at,
        }
    }
}

/// The coordinator's last ranking of the brokers, followed by every other known address.
#[derive(Debug)]
pub struct AddressBook {
    known: Vec<KnownAddress>,
    configured: Vec<Address>,
    connections_per_address: usize,
}

impl AddressBook {
    /// Starts with the configured addresses in random order, so that clients do not all dial one broker first.
    pub fn new(mut configured: Vec<Address>, are_fixed: bool, random: &mut fastrand::Rng) -> Self {
        random.shuffle(&mut configured);
        let mut book = Self {
            known: Vec::new(),
            configured: configured.clone(),
            connections_per_address: if are_fixed { CONNECTIONS_PER_FIXED_ADDRESS } else { 1 },
        };
        book.prefer(&configured);
        book
    }

    /// Puts the `ranked` addresses first, in that order, and adds those that are new.
    pub fn prefer(&mut self, ranked: &[Address]) {
        for address in ranked {
            if self.find_mut(address).is_none() {
                self.known.push(KnownAddress {
                    address: address.clone(),
                    retry_at: Moment(0),
                    backoff: FIRST_BACKOFF,
                    failure: None,
                    duplicate: None,
                });
            }
        }
        self.known.sort_by_key(|known| {
            ranked.iter().position(|address| *address == known.address).unwrap_or(usize::MAX)
        });
        let mut rank = 0;
        self.known.retain(|known| {
            rank += 1;
            rank <= MAX_ADDRESSES || self.configured.contains(&known.address)
        });
    }

    /// Records that `address` led to no other broker than the primary. A learnt address is forgotten. A
    /// configured one only backs off, since a name or a load balancer may lead elsewhere next time.
    pub fn note_duplicate(&mut self, address: &Address, now: Moment, random: &mut fastrand::Rng) {
        if !self.configured.contains(address) {
            self.known.retain(|known| known.address != *address);
        } else if let Some(known) = self.find_mut(address) {
            let delay = known.duplicate.map_or(FIRST_DUPLICATE_BACKOFF, |last| {
                (2 * last.delay).min(MAX_DUPLICATE_BACKOFF)
            });
            let jitter = 0.75 + 0.25 * random.f64();
            known.duplicate = Some(DuplicateBackoff {
                urgent_retry_at: now + FIRST_DUPLICATE_BACKOFF.mul_f64(jitter),
                retry_at: now + delay.mul_f64(jitter),
                delay,
            });
        }
    }

    /// Ends the backoff of every address that led to a duplicate.
    pub fn forget_duplicates(&mut self) {
        for known in &mut self.known {
            known.duplicate = None;
        }
    }

    fn find_mut(&mut self, address: &Address) -> Option<&mut KnownAddress> {
        self.known.iter_mut().find(|known| known.address == *address)
    }

    /// Delays the next dial of `address`, and doubles its backoff up to `max_backoff`.
    pub fn note_failure(
        &mut self,
        address: &Address,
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
    pub fn note_success(&mut self, address: &Address) {
        if let Some(known) = self.find_mut(address) {
            known.backoff = FIRST_BACKOFF;
            known.failure = None;
        }
    }

    /// Of the addresses that may have another connection, the one whose backoff ends first, and when that
    /// backoff ends. Among addresses that are due together, an unconnected one goes first, then the broker
    /// `assigned` to this client, and then the best ranked.
    pub fn next_to_dial(
        &self,
        connection_count: impl Fn(&Address) -> usize,
        assigned: Option<&Address>,
        has_serving_primary: bool,
        now: Moment,
    ) -> Option<(Address, Moment)> {
        self.known
            .iter()
            .filter(|known| connection_count(&known.address) < self.connections_per_address)
            .map(|known| (&known.address, known.due_at(has_serving_primary)))
            .min_by_key(|&(address, due_at)| {
                (due_at.max(now), connection_count(address), Some(address) != assigned)
            })
            .map(|(address, due_at)| (address.clone(), due_at))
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
            format!("{}: {}", known.address, known.failure.as_deref().unwrap_or(NO_ANSWER))
        };
        self.known.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment(0);

    fn book(are_fixed: bool) -> (AddressBook, Address, fastrand::Rng) {
        let address: Address = "tidings.example.org:7400".parse().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        (AddressBook::new(vec![address.clone()], are_fixed, &mut random), address, random)
    }

    #[test]
    fn a_configured_duplicate_is_kept_and_is_soon_dialled_once_the_primary_stops_serving() {
        let (mut book, address, mut random) = book(false);
        for _ in 0..20 {
            book.note_duplicate(&address, NOW, &mut random);
        }
        let delay = |is_serving| book.next_to_dial(|_| 0, None, is_serving, NOW).unwrap().1 - NOW;
        assert!((MAX_DUPLICATE_BACKOFF / 2..=MAX_DUPLICATE_BACKOFF).contains(&delay(true)));
        assert!((FIRST_DUPLICATE_BACKOFF / 2..=FIRST_DUPLICATE_BACKOFF).contains(&delay(false)));
    }

    #[test]
    fn only_a_fixed_address_gets_a_second_connection_and_none_gets_a_third() {
        let may_dial = |are_fixed, connections| {
            book(are_fixed).0.next_to_dial(|_| connections, None, true, NOW).is_some()
        };
        assert!(!may_dial(false, 1));
        assert!(may_dial(true, 1));
        assert!(!may_dial(true, 2));
    }
}
