//! One dial, from the core's request until a connection has been chosen or every attempt has failed.
//!
//! Each IP address of the host is tried at once by UDP, and by TCP soon after. The first UDP attempt to
//! open is chosen. A TCP attempt that opens shows that the node is up now, though perhaps it was not when
//! UDP began. So UDP gets a fresh attempt and a moment more, and only then is TCP chosen.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tidings_protocol::wire::{LinkId, NO_ANSWER, NetEvent};
use tidings_protocol::{Address, Transport, TransportChoice};

use crate::tcp::{HUNG_UP, TcpLinks};
use crate::transports::Transports;

/// How long UDP is tried alone, and how long after a refusal TCP is tried again.
const TCP_DELAY: Duration = Duration::from_millis(150);
/// How long UDP's fresh attempt has, once TCP has opened.
const UDP_GRACE: Duration = Duration::from_millis(100);
/// Of a name's IPv4 addresses, and likewise of its IPv6 addresses, no more than this are tried.
const MAX_TARGETS_PER_FAMILY: usize = 16;

/// How a dial has ended.
pub enum Outcome {
    /// The connection with this id was chosen. The event is its `Opened`.
    Chosen(LinkId, NetEvent),
    /// Every attempt has failed, for this reason.
    Failed(String),
}

/// The attempts to reach one address. Their ids are the transports' own.
pub struct Dial {
    address: Address,
    choice: TransportChoice,
    attempts: BTreeMap<LinkId, SocketAddr>,
    /// The IP addresses that are yet to be tried by TCP, and when.
    for_tcp: Option<(Vec<SocketAddr>, Instant)>,
    /// A TCP attempt that has opened, its `Opened`, and when it is chosen.
    opened_by_tcp: Option<(LinkId, NetEvent, Instant)>,
    /// Why attempts have failed, each reason once.
    failures: Vec<String>,
}

impl Dial {
    /// Begins the first attempts. `targets` are the IP addresses of `address`.
    pub fn start(
        address: Address,
        mut targets: Vec<SocketAddr>,
        choice: TransportChoice,
        transports: &mut Transports,
        now: Instant,
    ) -> Self {
        targets.sort();
        targets.dedup();
        let mut counts = [0, 0];
        targets.retain(|target| {
            let count = &mut counts[usize::from(target.is_ipv6())];
            *count += 1;
            *count <= MAX_TARGETS_PER_FAMILY
        });
        let mut dial = Self {
            address,
            choice,
            attempts: BTreeMap::new(),
            for_tcp: None,
            opened_by_tcp: None,
            failures: Vec::new(),
        };
        let first = if choice == TransportChoice::Tcp { Transport::Tcp } else { Transport::Udp };
        for &target in &targets {
            dial.attempt(first, target, transports, now);
        }
        if choice == TransportChoice::Auto {
            dial.for_tcp = Some((targets, now + TCP_DELAY));
        }
        dial
    }

    fn attempt(
        &mut self,
        transport: Transport,
        target: SocketAddr,
        transports: &mut Transports,
        now: Instant,
    ) {
        match transports.dial(transport, &self.address, target, now) {
            Ok(id) => _ = self.attempts.insert(id, target),
            Err(error) => self.note_failure(format!(
                "{NO_ANSWER} by {} ({error})",
                transport.to_string().to_uppercase()
            )),
        }
    }

    fn note_failure(&mut self, reason: String) {
        if !self.failures.contains(&reason) {
            self.failures.push(reason);
        }
    }

    /// Whether `id` is one of this dial's attempts.
    pub fn owns(&self, id: LinkId) -> bool {
        self.attempts.contains_key(&id)
    }

    /// Takes an event of one of the attempts.
    pub fn handle(
        &mut self,
        event: NetEvent,
        transports: &mut Transports,
        now: Instant,
    ) -> Option<Outcome> {
        match event {
            NetEvent::Opened { link, transport: Transport::Tcp, .. }
                if self.choice == TransportChoice::Auto =>
            {
                if self.opened_by_tcp.is_none() {
                    self.attempt(Transport::Udp, self.attempts[&link], transports, now);
                    self.opened_by_tcp = Some((link, event, now + UDP_GRACE));
                }
            }
            NetEvent::Opened { link, .. } => {
                return Some(self.choose(link, event, transports, now));
            }
            NetEvent::Closed { link, reason } => {
                let target = self.attempts.remove(&link);
                self.opened_by_tcp.take_if(|(opened, ..)| *opened == link);
                if !reason.starts_with(NO_ANSWER) {
                    // A node that has answered by UDP would say the same by TCP.
                    if let Some((targets, _)) = &mut self.for_tcp {
                        targets.retain(|other| Some(*other) != target);
                    }
                } else if TcpLinks::owns(link)
                    && !self.attempts.keys().all(|&id| TcpLinks::owns(id))
                {
                    // UDP keeps trying by itself, and TCP must too, or a node that restarts is found late.
                    self.for_tcp.get_or_insert((Vec::new(), now + TCP_DELAY)).0.extend(target);
                }
                self.note_failure(reason);
            }
            // The other end sends nothing on a connection before it has been chosen.
            NetEvent::Received { .. } | NetEvent::Written { .. } => {}
        }
        self.advance(transports, now)
    }

    /// When [`advance`](Self::advance) must next be called. The attempts have their own timeouts.
    pub fn deadline(&self) -> Option<Instant> {
        let of_tcp = self.opened_by_tcp.as_ref().map(|&(.., due)| due);
        of_tcp.or(self.for_tcp.as_ref().map(|&(_, due)| due))
    }

    /// Does what is due, and returns the outcome once there is one.
    pub fn advance(&mut self, transports: &mut Transports, now: Instant) -> Option<Outcome> {
        let has_no_attempt = self.attempts.is_empty();
        if let Some((targets, _)) = self.for_tcp.take_if(|(_, due)| *due <= now || has_no_attempt) {
            for target in targets {
                self.attempt(Transport::Tcp, target, transports, now);
            }
        }
        if let Some((link, opened, _)) = self.opened_by_tcp.take_if(|(.., due)| *due <= now) {
            return Some(self.choose(link, opened, transports, now));
        }
        self.attempts.is_empty().then(|| Outcome::Failed(self.reason()))
    }

    fn choose(
        &mut self,
        link: LinkId,
        opened: NetEvent,
        transports: &mut Transports,
        now: Instant,
    ) -> Outcome {
        self.attempts.remove(&link);
        self.cancel("another connection was chosen", transports, now);
        if matches!(opened, NetEvent::Opened { transport: Transport::Tcp, .. }) {
            transports.tcp.choose(link);
        }
        Outcome::Chosen(link, opened)
    }

    /// Closes every attempt.
    pub fn cancel(&mut self, reason: &str, transports: &mut Transports, now: Instant) {
        for id in std::mem::take(&mut self.attempts).into_keys() {
            transports.close(id, reason, now);
        }
    }

    /// Why the dial has failed: what a node said, if any did, or else how each transport went unanswered.
    fn reason(&mut self) -> String {
        if let Some(answer) = self.failures.iter().find(|reason| !reason.starts_with(NO_ANSWER)) {
            return answer.clone();
        }
        self.failures.sort_by_key(|reason| reason.contains("TCP"));
        let cause = if self.failures.iter().any(|reason| reason.contains(HUNG_UP)) {
            "the node may expect a PROXY header, or a load balancer may have no node behind it"
        } else {
            "nothing listens there, or a firewall blocks the port"
        };
        format!("{}: {cause}", self.failures.join(" and "))
    }
}
