//! One connection to a broker, and the pings that show whether the broker still responds.
//!
//! `Failover` owns one of these for each broker that it has dialled. At most one hello or ping is
//! unanswered at a time, and the connection closes its link if the response is overdue.

use std::time::Duration;

use tidings_protocol::wire::{Hello, LinkId, Links, Stream, ToBroker, Welcome};
use tidings_protocol::{Address, FeatureLevels, Moment, NodeId};

use super::config::{Config, Timing};

/// A standby is pinged this many times less often than the primary. That is enough, since the primary
/// tells the client when it suspects that the standby has failed.
const STANDBY_KEEP_ALIVE_FACTOR: u32 = 10;
/// The time between pings is at least this, multiplied by the broker's number of clients. So a broker
/// gets at most a thousand pings a second.
const KEEP_ALIVE_PER_CLIENT: Duration = Duration::from_millis(1);
/// The ping timeout grows by this for each client of the broker. If many clients gave up on a
/// broker that is only busy, they would make it and the other brokers busier.
const PING_TIMEOUT_PER_CLIENT: Duration = Duration::from_micros(400);
/// The time in a welcome that seems older than this is not used, and a ping fetches it again. The broker may
/// have held the hello back, and the dial is no measure of the round trip, since it may include a lookup and
/// a fallback to TCP. An estimate that is ahead would end lifespans early.
const MAX_WELCOME_AGE: Duration = Duration::from_millis(10);
/// How long a hello with a password or token may take, since a password may queue to be checked.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to one broker, from the dial until its link closes.
#[derive(Debug)]
pub struct BrokerConnection {
    link: LinkId,
    address: Address,
    /// The broker's response to the hello, with later changes applied. `None` until it comes.
    welcome: Option<Welcome>,
    /// The primary that this broker has been asked to watch for the client, if any.
    standby_for: Option<NodeId>,
    /// When the welcome is overdue, if the hello had a password or token. It replaces the ping timeout
    /// until the welcome comes.
    sign_in_deadline: Option<Moment>,
    /// When the unanswered ping or hello was sent, if there is one.
    ping_sent_at: Option<Moment>,
    /// Whether that ping's timeout has been extended because the client itself was stalled.
    was_timeout_extended: bool,
    /// When the last response to a ping or hello came. At first, when the broker was dialled.
    last_response_at: Moment,
    /// When the last frame of any kind came. It counts as a sign of life, since a pong may queue
    /// behind many samples.
    last_frame_at: Moment,
    round_trip: Option<Duration>,
    /// Since when the publisher has awaited outcomes from this broker with no progress.
    awaiting_outcomes_since: Option<Moment>,
    /// Since when the client's other broker has suspected that this broker has failed.
    suspected_since: Option<Moment>,
    /// True while no broker has told the client the cluster time.
    needs_time: bool,
    /// True while another connection is the primary, so that this connection is pinged less often.
    is_standby: bool,
}

impl BrokerConnection {
    pub fn dial(address: Address, now: Moment, links: &mut Links) -> Self {
        Self {
            link: links.dial(address.clone()),
            address,
            welcome: None,
            standby_for: None,
            sign_in_deadline: None,
            ping_sent_at: None,
            was_timeout_extended: false,
            last_response_at: now,
            last_frame_at: now,
            round_trip: None,
            awaiting_outcomes_since: None,
            suspected_since: None,
            needs_time: false,
            is_standby: true,
        }
    }

    pub fn link(&self) -> LinkId {
        self.link
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// What the broker has said of itself. `None` until it has accepted the hello.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.welcome.as_ref()
    }

    /// The welcome, for applying a change of status, rules or grant that the broker has sent.
    pub fn welcome_mut(&mut self) -> Option<&mut Welcome> {
        self.welcome.as_mut()
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    pub fn node(&self) -> Option<NodeId> {
        self.welcome.as_ref().map(|welcome| welcome.node)
    }

    /// Whether the broker has welcomed the client, and says that it is in touch with a majority and
    /// takes clients.
    pub fn is_serving(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.status.serving)
    }

    /// True if the broker takes no clients, as when it is stopping or drained.
    pub fn is_closed_to_clients(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.status.is_closed)
    }

    /// How many clients the broker has, or 0 if it has not said.
    pub fn client_count(&self) -> u32 {
        self.welcome.as_ref().map_or(0, |welcome| welcome.status.client_count)
    }

    /// Whether the broker has said that it knows the cluster time.
    pub fn knows_time(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.status.knows_time)
    }

    /// Whether this broker suspects that `other` has failed. Only a serving broker's suspicion
    /// counts, since that broker is in touch with a majority.
    pub fn suspects(&self, other: &Self) -> bool {
        let (Some(welcome), Some(other)) = (&self.welcome, other.node()) else { return false };
        self.is_serving() && welcome.status.suspects.contains(&other)
    }

    /// Signs in once the link has opened. The handshake's time is the first round trip measured.
    pub fn send_hello(&mut self, config: &Config, now: Moment, links: &mut Links) {
        self.round_trip = Some(now - self.last_response_at);
        self.sign_in_deadline = config.secret.is_some().then_some(now + SIGN_IN_TIMEOUT);
        let hello = Hello {
            feature_levels: FeatureLevels::OWN,
            cluster: config.cluster,
            zone: config.zone.clone(),
            broker: config.broker.clone(),
            client: config.client_id(),
            secret: config.secret.clone(),
            is_inspecting: config.is_inspecting,
        };
        self.send_timed(ToBroker::Hello(hello.into()), now, links);
    }

    /// Sends a hello or a ping, and starts the wait for its response.
    fn send_timed(&mut self, message: ToBroker, now: Moment, links: &mut Links) {
        links.send(self.link, Stream::Control, message);
        self.ping_sent_at = Some(now);
        self.was_timeout_extended = false;
    }

    /// Asks this broker to tell the client if it suspects that `primary` has failed. The request is
    /// sent once for each primary, and never to the primary itself.
    pub fn stand_by_for(&mut self, primary: NodeId, links: &mut Links) {
        if self.node().is_some_and(|node| node != primary) && self.standby_for != Some(primary) {
            self.standby_for = Some(primary);
            links.send(self.link, Stream::Control, ToBroker::Watch(primary));
        }
    }

    /// Records that a frame has come from the broker, which counts as a sign of life.
    pub fn note_frame(&mut self, now: Moment) {
        self.last_frame_at = now;
    }

    /// Keeps the broker's welcome. Returns as [`handle_response`](Self::handle_response) does.
    pub fn handle_welcome(&mut self, welcome: Welcome, now: Moment) -> Option<Duration> {
        self.welcome = Some(welcome);
        self.handle_response(now).filter(|&age| age <= MAX_WELCOME_AGE)
    }

    /// Ends the wait for a pong or a welcome, and updates the round trip.
    ///
    /// Returns the estimated age of the cluster time in that response. It is `None` if that time is
    /// of no use: the broker does not know it yet, or the response was unexpected or unusually
    /// slow.
    pub fn handle_response(&mut self, now: Moment) -> Option<Duration> {
        let taken = now - self.ping_sent_at.take()?;
        let usual = self.round_trip.unwrap_or(taken);
        self.last_response_at = now;
        // The estimate can only about double each time, so one slow response stretches the timeouts
        // little.
        self.round_trip = Some(taken.min(2 * usual + Duration::from_millis(1)));
        let was_prompt = taken <= 2 * usual + Duration::from_millis(20);
        (was_prompt && self.knows_time()).then_some(taken / 2)
    }

    /// Extends the timeouts after the client's own process was paused for the time `stalled`, so that
    /// the pause is not mistaken for the broker's silence.
    pub fn discount_client_stall(&mut self, stalled: Duration, now: Moment) {
        self.last_frame_at = (self.last_frame_at + stalled).min(now);
        // One extension is enough to read a response that is already waiting, and a client that is
        // always late must still leave a dead broker.
        if self.ping_sent_at.is_some()
            && self.suspected_since.is_some()
            && !self.was_timeout_extended
        {
            self.was_timeout_extended = true;
            self.suspected_since = Some(now);
        }
    }

    /// Records whether the client's other broker suspects this one, which shortens the timeouts.
    pub fn set_suspected(&mut self, is_suspected: bool, now: Moment) {
        self.suspected_since = is_suspected.then_some(self.suspected_since.unwrap_or(now));
    }

    /// Records since when the publisher has awaited outcomes, so that a stall brings an early ping.
    pub fn set_awaiting_outcomes(&mut self, since: Option<Moment>) {
        self.awaiting_outcomes_since = since;
    }

    /// When the awaited response is overdue, or else when the next ping is due.
    pub fn deadline(&self, timing: &Timing) -> Moment {
        if let (None, Some(deadline)) = (&self.welcome, self.sign_in_deadline) {
            return deadline;
        }
        match self.ping_sent_at {
            Some(sent_at) => self.response_deadline(sent_at, timing),
            None if self.welcome.is_none() => Moment::NEVER,
            None => self.next_ping_at(timing),
        }
    }

    /// When the ping or hello that was sent at `sent_at` is overdue. Any frame from the broker restarts
    /// the wait, and the wait is shorter for a broker that is suspected of having failed.
    fn response_deadline(&self, sent_at: Moment, timing: &Timing) -> Moment {
        let silent_since = sent_at.max(self.last_frame_at);
        let timeout = timing.ping_timeout + PING_TIMEOUT_PER_CLIENT * self.client_count();
        let mut deadline = silent_since + timeout;
        if let Some(since) = self.suspected_since {
            deadline = deadline.min(since.max(silent_since) + timing.suspect_timeout);
        }
        deadline + 2 * self.round_trip.unwrap_or_default()
    }

    /// When the next ping is due. That is after the keep-alive interval, or sooner if the client needs
    /// the cluster time, the publisher's outcomes have stalled, or the broker is suspected of having
    /// failed.
    fn next_ping_at(&self, timing: &Timing) -> Moment {
        if self.needs_time && self.knows_time() {
            return self.last_response_at;
        }
        let factor = if self.is_standby { STANDBY_KEEP_ALIVE_FACTOR } else { 1 };
        let keep_alive =
            (timing.keep_alive * factor).max(KEEP_ALIVE_PER_CLIENT * self.client_count());
        let mut ping_at = self.last_response_at + keep_alive;
        if let Some(since) = self.awaiting_outcomes_since {
            ping_at = ping_at.min(since.max(self.last_frame_at) + timing.stall);
        }
        if let Some(since) = self.suspected_since {
            // A new suspicion is checked at once, and a lasting one at intervals.
            let is_new = since > self.last_response_at;
            let check_at = if is_new { since } else { self.last_response_at + timing.stall };
            ping_at = ping_at.min(check_at);
        }
        ping_at
    }

    /// Sends a ping that is due, or closes the link if a response is overdue. `primary` is the link
    /// in use, and `needs_time` is whether the client has yet to learn the cluster time.
    pub fn advance(
        &mut self,
        primary: Option<LinkId>,
        needs_time: bool,
        timing: &Timing,
        now: Moment,
        links: &mut Links,
    ) {
        self.needs_time = needs_time;
        self.is_standby = primary.is_some_and(|link| link != self.link);
        if now < self.deadline(timing) {
            return;
        }
        if self.ping_sent_at.is_some() {
            links.close(self.link, "it stopped answering");
        } else {
            self.send_timed(ToBroker::Ping, now, links);
        }
    }
}
