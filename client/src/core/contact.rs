//! One link to a broker, and the pings that show whether it still answers.

use std::net::SocketAddr;
use std::time::Duration;

use tidings_protocol::wire::{LinkId, Links, Stream, ToBroker, Welcome};
use tidings_protocol::{Moment, NodeId};

use super::Config;

/// How soon a client notices that its broker has failed.
///
/// Brokers exchange fast heartbeats, and the standby broker passes on its suspicions, so the client
/// itself can be slow and cheap. Each timeout is lengthened by the measured round trip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// Between pings to each connected broker. The default is 2 s.
    pub keep_alive: Duration,
    /// The broker is pinged early once acknowledgements have stalled this long: 200 ms.
    pub stall: Duration,
    /// A broker is left if it takes this long to answer a ping: 1 s.
    pub ping_timeout: Duration,
    /// The same, while the standby broker suspects it: 50 ms.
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

/// Why a broker is being watched more closely than its keep-alive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Worry {
    /// Acknowledgements have been awaited since then.
    pub waiting_since: Option<Moment>,
    /// The standby has suspected it since then.
    pub suspected_since: Option<Moment>,
    /// No broker has yet told the cluster's time.
    pub needs_time: bool,
}

#[derive(Debug)]
pub struct Contact {
    pub link: LinkId,
    pub address: SocketAddr,
    /// Its standing is kept current.
    pub welcome: Option<Welcome>,
    pub worry: Worry,
    /// When the ping or hello that is unanswered was sent.
    asked: Option<Moment>,
    answered: Moment,
    /// The last frame of any kind, since a pong may queue behind a great deal else.
    heard: Moment,
    pub round_trip: Option<Duration>,
}

impl Contact {
    pub fn dial(address: SocketAddr, now: Moment, links: &mut Links) -> Self {
        let (link, worry) = (links.dial(address), Worry::default());
        let (welcome, asked, round_trip) = (None, None, None);
        Self { link, address, welcome, worry, asked, answered: now, heard: now, round_trip }
    }

    /// The handshake is the first measure of the round trip.
    pub fn greet(&mut self, config: &Config, now: Moment, links: &mut Links) {
        self.round_trip = Some(now - self.answered);
        self.ask(
            ToBroker::Hello { zone: config.zone.clone(), broker: config.broker.clone() },
            now,
            links,
        );
    }

    fn ask(&mut self, question: ToBroker, now: Moment, links: &mut Links) {
        links.send(self.link, Stream::Control, question);
        self.asked = Some(now);
    }

    pub fn note_frame(&mut self, now: Moment) {
        self.heard = now;
    }

    /// Returns about how long the answer was on its way, unless it was too slow to tell.
    pub fn note_answer(&mut self, now: Moment) -> Option<Duration> {
        let taken = now - self.asked.take()?;
        let usual = self.round_trip.unwrap_or(taken);
        (self.answered, self.round_trip) =
            (now, Some(taken.min(2 * usual + Duration::from_millis(1))));
        (taken <= 2 * usual + Duration::from_millis(20)).then_some(taken / 2)
    }

    /// This client was itself not running for that long.
    pub fn discount(&mut self, stalled: Duration, now: Moment) {
        self.heard = (self.heard + stalled).min(now);
        self.worry.suspected_since = self.worry.suspected_since.map(|_| now);
    }

    pub fn node(&self) -> Option<NodeId> {
        self.welcome.as_ref().map(|welcome| welcome.node)
    }

    pub fn is_serving(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.standing.serving)
    }

    pub fn is_closed(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.standing.is_closed)
    }

    /// How many clients its broker has.
    pub fn crowd_if_serving(&self) -> Option<u32> {
        self.welcome.as_ref().filter(|_| self.is_serving()).map(|welcome| welcome.standing.crowd)
    }

    pub fn knows_time(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.standing.knows_time)
    }

    /// Only the word of a broker that is in touch with a majority counts.
    pub fn suspects(&self, other: &Self) -> bool {
        let suspects = self.welcome.iter().flat_map(|welcome| &welcome.standing.suspects);
        self.is_serving() && suspects.into_iter().any(|&id| Some(id) == other.node())
    }

    pub fn deadline(&self, timing: &Timing) -> Moment {
        let Worry { waiting_since, suspected_since, needs_time } = self.worry;
        let slack = 2 * self.round_trip.unwrap_or_default();
        if let Some(asked) = self.asked {
            let silent_since = asked.max(self.heard);
            let early =
                suspected_since.map(|since| since.max(silent_since) + timing.suspect_timeout);
            return early.unwrap_or(Moment::NEVER).min(silent_since + timing.ping_timeout) + slack;
        }
        if self.welcome.is_none() {
            return Moment::NEVER;
        }
        if needs_time && self.knows_time() {
            return self.answered;
        }
        let stalled = waiting_since.map(|since| since.max(self.heard) + timing.stall);
        let suspected = suspected_since
            .map(|since| if since > self.answered { since } else { self.answered + timing.stall });
        [stalled, suspected]
            .into_iter()
            .flatten()
            .fold(self.answered + timing.keep_alive, Moment::min)
    }

    pub fn advance(&mut self, timing: &Timing, now: Moment, links: &mut Links) {
        match (now >= self.deadline(timing), self.asked) {
            (true, Some(_)) => links.close(self.link, "it stopped answering"),
            (true, None) => self.ask(ToBroker::Ping, now, links),
            (false, _) => {}
        }
    }
}
