//! Which broker the client uses (the primary), which it keeps on standby, and when it moves.
//!
//! `Core` passes every link event through [`Failover`] first, and sends its own traffic only on the
//! primary's link. There is at most one connection to each address, or two if the addresses are fixed.
//! The primary is always one whose broker has welcomed the client.
//!
//! A broker "suspects" another when its failure detector thinks that the other has failed. The
//! "ranking" is the coordinator's list of brokers for this client, best first. The first of them is the
//! "assigned" broker, which a client with no primary waits a short time for. A client with fixed
//! addresses cannot tell which of them leads to which broker, so it ignores the ranking.

use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::access::Secret;
use tidings_protocol::wire::{LinkId, Links, Stream, ToBroker, ToClient, Welcome};
use tidings_protocol::{Address, BrokerInfo, Moment, NodeId, Timestamp};

use super::addresses::AddressBook;
use super::broker_connection::BrokerConnection;
use super::config::Config;
use super::rejection::RejectionTracker;
use crate::error::Error;

/// The time between dialling one address and the next, while none has responded.
const DIAL_STAGGER: Duration = Duration::from_millis(100);
/// How long the client waits for its assigned broker while another is already connected.
const ASSIGNED_BROKER_TIMEOUT: Duration = Duration::from_millis(500);
/// The limit of an address's backoff, unless the primary has very many clients.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A client that has lost its standby waits before it dials another, for a random 25% to 100% of this
/// multiplied by the primary's number of clients. Otherwise all of a dead broker's clients would dial
/// at once, and their handshakes would hold up the brokers that are left.
const REDIAL_DELAY_PER_CLIENT: Duration = Duration::from_millis(4);
/// Being called this much later than the deadline means that the client itself was stalled.
const CLIENT_STALL_THRESHOLD: Duration = Duration::from_millis(20);

/// The client has left its primary, or has found a new one after leaving.
#[derive(Clone, Debug, Default)]
pub struct BrokerChange {
    /// The name of the broker that was left. It is empty for the first connection.
    pub from: String,
    /// Why that broker was left.
    pub reason: String,
}

/// One entry of the coordinator's ranking.
#[derive(Debug)]
struct RankedBroker {
    id: NodeId,
    address: Address,
    is_in_client_zone: bool,
}

/// Which broker should be the standby. It is drawn at random, so that a dead broker's clients
/// spread over the others.
#[derive(Debug, PartialEq)]
enum StandbyChoice {
    /// The draw is still to be made, as after a change of primary or the loss of a standby.
    Undrawn,
    /// The broker at this address was drawn.
    Drawn(Address),
    /// The primary has asked the client to move to this broker. The client moves once it is connected
    /// and serving.
    MoveTarget(Address),
    /// Any broker will do, because the one that was drawn has failed or there was none to draw.
    Any,
}

impl StandbyChoice {
    fn address(&self) -> Option<&Address> {
        match self {
            Self::Drawn(address) | Self::MoveTarget(address) => Some(address),
            Self::Undrawn | Self::Any => None,
        }
    }
}

/// The client's connections to brokers, and the choice among them.
#[derive(Debug)]
pub struct Failover {
    config: Config,
    random: fastrand::Rng,
    addresses: AddressBook,
    rejection: RejectionTracker,
    connections: Vec<BrokerConnection>,
    primary: Option<LinkId>,
    /// The welcome of the primary, or of the last one.
    welcome: Option<Welcome>,
    /// The roots to trust, in PEM, as any broker last told them.
    authorities: Option<Arc<str>>,
    /// The broker that the coordinator or the user chose, and when to stop waiting for it.
    assigned: Option<(Address, Moment)>,
    /// The earliest time for the next dial.
    dial_at: Moment,
    ranking: Vec<RankedBroker>,
    standby_choice: StandbyChoice,
    /// Whether there was a standby in the last turn, by which its loss is noticed.
    had_standby: bool,
    /// The earliest time to dial a replacement for a lost standby.
    redial_standby_at: Moment,
    /// The latest estimate of cluster time, and the client's own clock when that estimate was made.
    clock: Option<(Timestamp, Moment)>,
    /// Whether any broker has said that it knows the cluster time.
    can_learn_time: bool,
    last_change: BrokerChange,
    has_unreported_change: bool,
    deadline: Moment,
}

impl Failover {
    pub fn new(config: Config, now: Moment) -> Self {
        let mut random = fastrand::Rng::with_seed(config.seed as u64);
        Self {
            addresses: AddressBook::new(
                config.addresses.clone(),
                config.fixed_addresses,
                &mut random,
            ),
            config,
            random,
            rejection: RejectionTracker::new(),
            connections: Vec::new(),
            primary: None,
            welcome: None,
            authorities: None,
            assigned: None,
            dial_at: now,
            ranking: Vec::new(),
            standby_choice: StandbyChoice::Any,
            had_standby: false,
            redial_standby_at: now,
            clock: None,
            can_learn_time: false,
            last_change: BrokerChange::default(),
            has_unreported_change: false,
            deadline: now,
        }
    }

    pub fn client_id(&self) -> String {
        self.config.client_id()
    }

    /// Replaces the password or token that later connections sign in with.
    pub fn set_secret(&mut self, secret: Option<Secret>) {
        self.config.secret = secret;
    }

    /// The link to the broker in use. `None` between brokers.
    pub fn primary(&self) -> Option<LinkId> {
        self.primary
    }

    /// The welcome of the primary, or of the last one. `None` until there has been a primary.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.welcome.as_ref()
    }

    pub fn authorities(&self) -> Option<&Arc<str>> {
        self.authorities.as_ref()
    }

    pub fn has_standby(&self) -> bool {
        self.primary.is_some() && self.standby().is_some()
    }

    /// Cluster time, estimated from the brokers' responses. `None` until a broker has told it.
    pub fn time(&self, now: Moment) -> Option<Timestamp> {
        self.clock.map(|(time, then)| time + (now - then))
    }

    /// Whether a broker knows the cluster time, and the client has yet to learn it.
    pub fn awaits_time(&self) -> bool {
        self.clock.is_none() && self.can_learn_time
    }

    /// The round trip to the primary, or zero if there is no primary.
    pub fn round_trip(&self) -> Duration {
        self.primary_connection().and_then(BrokerConnection::round_trip).unwrap_or_default()
    }

    /// Why no broker lets the client sign in, if that is why it has no primary.
    pub fn rejection(&self) -> Option<&Error> {
        self.rejection.error()
    }

    /// Each known address with its last failure, for an error message.
    pub fn describe_failures(&self) -> String {
        self.addresses.describe_failures()
    }

    /// Reports, once, that the primary has been lost or replaced since the last call.
    pub fn take_change(&mut self) -> Option<BrokerChange> {
        std::mem::take(&mut self.has_unreported_change).then(|| self.last_change.clone())
    }

    pub fn deadline(&self) -> Moment {
        self.deadline
    }

    fn primary_connection(&self) -> Option<&BrokerConnection> {
        self.connections.iter().find(|connection| Some(connection.link()) == self.primary)
    }

    fn connection_to(&self, address: &Address) -> Option<&BrokerConnection> {
        self.connections.iter().find(|connection| connection.address() == address)
    }

    /// The connection to fail over to: any serving broker other than the primary, and by preference the
    /// broker of `standby_choice`.
    fn standby(&self) -> Option<&BrokerConnection> {
        self.connections
            .iter()
            .filter(|connection| Some(connection.link()) != self.primary && connection.is_serving())
            .min_by_key(|connection| Some(connection.address()) != self.standby_choice.address())
    }

    /// The address at which `broker` is connected, or else the one that it advertises. `None` if it is not
    /// connected and the addresses are fixed.
    fn address_of(&self, broker: &BrokerInfo) -> Option<Address> {
        let connection = self.connections.iter().find(|other| other.node() == Some(broker.id));
        let advertised = (!self.config.fixed_addresses).then_some(&broker.address);
        connection.map(BrokerConnection::address).or(advertised).cloned()
    }

    pub fn handle_opened(&mut self, link: LinkId, now: Moment, links: &mut Links) {
        if let Some(connection) = self.connections.iter_mut().find(|other| other.link() == link) {
            connection.send_hello(&self.config, now, links);
        }
    }

    /// Forgets a closed connection, and delays the next dial of its address. If it was the primary, the
    /// loss is kept for `take_change` to report.
    pub fn handle_closed(&mut self, link: LinkId, reason: String, now: Moment) {
        let Some(index) = self.connections.iter().position(|other| other.link() == link) else {
            return;
        };
        let connection = self.connections.remove(index);
        let address = connection.address();
        let client_count = self.welcome.as_ref().map_or(0, |welcome| welcome.status.client_count);
        let max_backoff = MAX_BACKOFF.max(REDIAL_DELAY_PER_CLIENT * client_count / 4);
        self.addresses.note_failure(address, &reason, max_backoff, now, &mut self.random);
        self.dial_at = now;
        if self.standby_choice.address() == Some(address) {
            self.standby_choice = StandbyChoice::Any;
        }
        if self.primary == Some(link) {
            let from = self.welcome.as_ref().map(|welcome| welcome.name.clone());
            self.primary = None;
            self.last_change = BrokerChange { from: from.unwrap_or_default(), reason };
            self.has_unreported_change = true;
        }
    }

    /// Handles a message that is about the connection. Any other message is returned to the caller
    /// if it came from the primary, and is otherwise dropped.
    pub fn handle_message(
        &mut self,
        link: LinkId,
        message: ToClient,
        now: Moment,
    ) -> Option<ToClient> {
        let is_primary = self.primary == Some(link);
        let connection = self.connections.iter_mut().find(|other| other.link() == link)?;
        connection.note_frame(now);
        match message {
            ToClient::Welcome(welcome) => {
                let time = welcome.time;
                let brokers = welcome.brokers.clone();
                self.config.cluster.get_or_insert(welcome.cluster);
                self.authorities = Some(welcome.authorities.clone());
                if let Some(age) = connection.handle_welcome(*welcome, now) {
                    self.clock = Some((time + age, now));
                }
                self.addresses.note_success(connection.address());
                self.handle_ranking(&brokers);
                if self.primary.is_none() && self.assigned.is_none() {
                    let until = now + ASSIGNED_BROKER_TIMEOUT;
                    self.assigned = self.ranking.first().map(|best| (best.address.clone(), until));
                }
                self.dial_at = now;
            }
            ToClient::Pong { client_count, time } => {
                if let Some(age) = connection.handle_response(now) {
                    self.clock = Some((time + age, now));
                }
                connection.welcome_mut()?.status.client_count = client_count;
            }
            ToClient::BrokerStatus(status) => connection.welcome_mut()?.status = status,
            ToClient::Rules(rules) if !is_primary => connection.welcome_mut()?.rules = rules,
            ToClient::Grant(grant) => {
                if is_primary && let Some(welcome) = &mut self.welcome {
                    welcome.grant = grant.clone();
                }
                connection.welcome_mut()?.grant = grant;
            }
            ToClient::Brokers(brokers) => {
                self.handle_ranking(&brokers);
                if is_primary && let Some(welcome) = &mut self.welcome {
                    welcome.brokers = brokers;
                }
            }
            ToClient::Authorities(roots) => self.authorities = Some(roots),
            ToClient::Move(broker) if is_primary => {
                let address = self.address_of(&broker)?;
                self.addresses.prefer(std::slice::from_ref(&address));
                self.standby_choice = StandbyChoice::MoveTarget(address);
            }
            other => return is_primary.then_some(other),
        }
        None
    }

    /// Stores the coordinator's ranking of the brokers, and makes it the order in which to dial.
    fn handle_ranking(&mut self, brokers: &[BrokerInfo]) {
        if self.config.fixed_addresses {
            return;
        }
        let entry = |broker: &BrokerInfo| {
            Some(RankedBroker {
                id: broker.id,
                address: self.address_of(broker)?,
                is_in_client_zone: broker.zone.is_some() && broker.zone == self.config.zone,
            })
        };
        self.ranking = brokers.iter().filter_map(entry).collect();
        let addresses: Vec<_> = self.ranking.iter().map(|broker| broker.address.clone()).collect();
        self.addresses.prefer(&addresses);
    }

    /// Leaves, chooses, dials and pings brokers as is due. `waiting_since` is when the publisher's
    /// outcomes last made progress, if any are awaited.
    pub fn advance(&mut self, waiting_since: Option<Moment>, now: Moment, links: &mut Links) {
        let late = now - self.deadline;
        if late > CLIENT_STALL_THRESHOLD {
            for connection in &mut self.connections {
                connection.discount_client_stall(late, now);
            }
        }
        self.check_primary(waiting_since, now, links);
        if self.primary.is_none() {
            self.choose_primary(now, links);
        }
        if self.connections.iter().any(|connection| connection.welcome().is_some()) {
            self.rejection.clear();
        } else {
            self.rejection.update(&self.addresses, self.welcome.is_some(), now);
        }
        self.close_spare_connections(now, links);

        self.deadline = self.dial_if_due(now, links).min(self.rejection.deadline(now));
        if let Some((_, until)) = self.assigned
            && until > now
        {
            self.deadline = self.deadline.min(until);
        }
        let primary_node = self.primary_connection().and_then(BrokerConnection::node);
        let timing = &self.config.timing;
        for connection in &mut self.connections {
            if let Some(node) = primary_node {
                connection.stand_by_for(node, links);
            }
            self.can_learn_time |= connection.knows_time();
            connection.advance(self.primary, self.clock.is_none(), timing, now, links);
            self.deadline = self.deadline.min(connection.deadline(timing));
        }
    }

    /// Leaves the primary if a standby is ready and there is a reason to move. Otherwise tells each
    /// connection what should make it ping early: the other broker's suspicion, or a publisher that has
    /// waited for outcomes since `waiting_since`.
    fn check_primary(&mut self, waiting_since: Option<Moment>, now: Moment, links: &mut Links) {
        let Some(primary) = self.primary_connection() else { return };
        let primary_link = primary.link();
        let mut suspected_links = [None, None];
        if let Some(standby) = self.standby() {
            if let Some(reason) = self.reason_to_move(primary, standby) {
                links.close(primary_link, reason);
                self.handle_closed(primary_link, reason.to_owned(), now);
                return;
            }
            suspected_links = [
                standby.suspects(primary).then_some(primary_link),
                primary.suspects(standby).then_some(standby.link()),
            ];
        }
        for connection in &mut self.connections {
            let link = connection.link();
            connection.set_suspected(suspected_links.contains(&Some(link)), now);
            let since = if link == primary_link { waiting_since } else { None };
            connection.set_awaiting_outcomes(since);
        }
    }

    /// Why the client should move from a primary that still responds to `standby`, if it should.
    fn reason_to_move(
        &self,
        primary: &BrokerConnection,
        standby: &BrokerConnection,
    ) -> Option<&'static str> {
        if primary.is_closed_to_clients() {
            Some("it is stopping, drained or being removed")
        } else if !primary.is_serving() {
            Some("it could not follow the majority")
        } else if matches!(&self.standby_choice, StandbyChoice::MoveTarget(to) if to == standby.address())
        {
            Some("it has more than its share of clients, or a broker in the client's zone is back")
        } else {
            None
        }
    }

    /// Makes the assigned broker the primary, or waits for it if it has not yet welcomed the client. If
    /// no broker is assigned, or that wait has timed out, takes the standby or else any broker that has
    /// welcomed the client.
    fn choose_primary(&mut self, now: Moment, links: &mut Links) {
        let is_welcomed = |connection: &&BrokerConnection| connection.welcome().is_some();
        let mut choice = self.standby().or(self.connections.iter().find(is_welcomed));
        if let Some((ref address, until)) = self.assigned {
            if let Some(assigned) = self.connection_to(address).filter(is_welcomed) {
                choice = Some(assigned);
            } else if now < until {
                return;
            }
        }
        let Some(connection) = choice else { return };
        debug_assert!(connection.welcome().is_some(), "a primary has welcomed the client");
        let link = connection.link();
        links.send(link, Stream::Control, ToBroker::Attach);
        if self.welcome.is_some() {
            // After a failover, the ranking in the standby's welcome may be old.
            links.send(link, Stream::Control, ToBroker::Locate);
        }
        self.welcome = connection.welcome().cloned();
        self.primary = Some(link);
        self.assigned = None;
        self.config.broker = None;
        self.addresses.forget_duplicates();
        self.has_unreported_change = true;
        self.standby_choice = StandbyChoice::Undrawn;
    }

    /// Whether the client lacks a primary, a standby, or an alternative to a primary that is not
    /// serving.
    fn needs_another_connection(&self) -> bool {
        let Some(primary) = self.primary_connection() else { return true };
        self.standby().is_none() && (self.config.standby || !primary.is_serving())
    }

    /// Closes the connections that are neither the primary, the standby, nor needed to find one.
    fn close_spare_connections(&mut self, now: Moment, links: &mut Links) {
        let Some(primary) = self.primary_connection() else { return };
        let (primary_link, primary_node) = (primary.link(), primary.node());
        let primary_address = primary.address().clone();
        let has_enough = !self.needs_another_connection();
        let standby_link =
            if self.config.standby { self.standby().map(BrokerConnection::link) } else { None };
        let chosen_address = self.standby_choice.address().cloned();
        self.connections.retain(|connection| {
            if connection.link() == primary_link {
                return true;
            }
            // Two addresses may lead to the same broker, and a broker cannot be its own standby.
            // A broker that is not serving is no more use, if it takes up the primary's address.
            let blocks_address = *connection.address() == primary_address
                && connection.welcome().is_some()
                && !connection.is_serving();
            let is_duplicate = connection.node() == primary_node || blocks_address;
            if is_duplicate {
                self.addresses.note_duplicate(connection.address(), now, &mut self.random);
            }
            let is_chosen = Some(connection.address()) == chosen_address.as_ref();
            let is_awaited = is_chosen && connection.welcome().is_none();
            let is_spare = has_enough && !is_awaited && Some(connection.link()) != standby_link;
            if !is_duplicate && !is_spare {
                return true;
            }
            if is_chosen {
                self.standby_choice = StandbyChoice::Any;
            }
            links.close(connection.link(), "the client needs it no longer");
            false
        });
    }

    /// Dials if another connection is needed and no backoff or delay forbids it. Returns when to call
    /// again, or `NEVER` if there is nothing more to dial.
    fn dial_if_due(&mut self, now: Moment, links: &mut Links) -> Moment {
        let serving_primary = self.primary_connection().filter(|primary| primary.is_serving());
        let client_count = serving_primary.map(BrokerConnection::client_count);
        let has_standby = self.has_standby();
        if self.had_standby && !has_standby {
            let max_delay = REDIAL_DELAY_PER_CLIENT * client_count.unwrap_or(0);
            self.redial_standby_at = now + max_delay.mul_f64(0.25 + 0.75 * self.random.f64());
            self.standby_choice = StandbyChoice::Undrawn;
        }
        if has_standby && !self.had_standby {
            self.addresses.forget_duplicates();
        }
        self.had_standby = has_standby;
        let is_asked_to_move = matches!(self.standby_choice, StandbyChoice::MoveTarget(_));
        if client_count.is_some() && now < self.redial_standby_at && !is_asked_to_move {
            return self.redial_standby_at;
        }
        self.dial_chosen_standby(now, links);
        while self.needs_another_connection() {
            let connection_count = |address: &Address| {
                self.connections.iter().filter(|other| other.address() == address).count()
            };
            let assigned = self.assigned.as_ref().map(|(address, _)| address);
            let has_serving_primary = client_count.is_some();
            let Some((address, retry_at)) =
                self.addresses.next_to_dial(connection_count, assigned, has_serving_primary, now)
            else {
                break;
            };
            let due_at = retry_at.max(self.dial_at);
            if now < due_at {
                return due_at;
            }
            self.dial(address, now, links);
        }
        Moment::NEVER
    }

    /// Draws a standby if none is chosen, and dials the chosen one. The draw is among the brokers
    /// that the primary does not suspect, and only those in the client's zone if there are any.
    fn dial_chosen_standby(&mut self, now: Moment, links: &mut Links) {
        let Some(primary) = self.primary_connection().and_then(BrokerConnection::welcome) else {
            return;
        };
        if self.standby_choice == StandbyChoice::Undrawn && self.config.standby {
            let suspects = &primary.status.suspects;
            let mut candidates: Vec<_> = self
                .ranking
                .iter()
                .filter(|broker| broker.id != primary.node && !suspects.contains(&broker.id))
                .collect();
            if candidates.iter().any(|broker| broker.is_in_client_zone) {
                candidates.retain(|broker| broker.is_in_client_zone);
            }
            self.standby_choice = match self.random.choice(candidates) {
                Some(broker) => StandbyChoice::Drawn(broker.address.clone()),
                None => StandbyChoice::Any,
            };
        }
        if let Some(address) = self.standby_choice.address()
            && self.connection_to(address).is_none()
        {
            self.dial(address.clone(), now, links);
        }
    }

    fn dial(&mut self, address: Address, now: Moment, links: &mut Links) {
        debug_assert!(
            self.config.fixed_addresses || self.connection_to(&address).is_none(),
            "one connection for each address"
        );
        self.connections.push(BrokerConnection::dial(address, now, links));
        self.dial_at = now + DIAL_STAGGER;
    }
}
