//! `POST /v1/publish/TOPIC`. All of a node's POSTs share one publisher, and so share its batches.
//!
//! A request gets its response once its sample has an outcome, or has timed out.
//!
//! The publisher's outbox is the client library's queue of samples that have no outcome yet. A ticket is
//! the handle through which one sample's outcome is read.

use std::collections::VecDeque;
use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use tidings_client_core::{Draft, Error, Outbox, Ticket};
use tidings_protocol::memory::Lease;
use tidings_protocol::wire::ToClient;
use tidings_protocol::{
    Attributes, Flow, LaneId, Limits, Moment, PublisherId, Retention, Stamp, spelling,
};

use super::query::Query;
use super::readiness::check_takes_clients;
use crate::context::EndpointContext;
use crate::{Rejection, SocketId};

/// How long a request waits for its sample's outcome.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);
/// Further samples of a priority are refused while this much of it has no outcome. The largest payload fits.
const OUTBOX_BYTES: usize = Limits::CEILING.payload_bytes + (32 << 20);
/// Larger payloads are stored one at a time, so that a small one never waits behind more than one.
const MAX_SMALL_PAYLOAD_BYTES: usize = 64 << 10;
/// While large payloads queue up, each is followed by a pause as long as storing it took, up to this. Other
/// clients' samples then wait behind at most one large payload on links and disks.
const MAX_PAUSE: Duration = Duration::from_millis(200);

/// A valid POST whose sample is not yet in the outbox.
struct Post {
    socket: SocketId,
    topic: String,
    payload: Bytes,
    options: PostOptions,
    times_out_at: Moment,
    /// The memory lease for the payload.
    lease: Option<Lease>,
}

impl Post {
    fn is_large(&self) -> bool {
        self.payload.len() > MAX_SMALL_PAYLOAD_BYTES
    }

    /// The POST's sample, in the form that the QoS rules and the outbox take.
    fn draft(&self) -> Draft<'_> {
        Draft {
            topic: &self.topic,
            attributes: &self.options.attributes,
            payload: &self.payload,
            flow: self.options.flow,
            lifespan: self.options.lifespan,
            retention: self.options.retention,
            sequence: None,
        }
    }
}

/// What a POST's query and `Content-Type` say about its sample.
struct PostOptions {
    attributes: Attributes,
    flow: Flow,
    lifespan: Option<Duration>,
    retention: Retention,
}

impl PostOptions {
    fn parse(query: &[(String, String)], content_type: Option<String>) -> Result<Self, Rejection> {
        let mut query = Query::new(query);
        let flow = Flow::new(
            query.take_one("reliability", FromStr::from_str)?.unwrap_or_default(),
            query.take_one("order", FromStr::from_str)?,
            query.take_one("priority", FromStr::from_str)?.unwrap_or_default(),
        )?;
        let lifespan = query.take_one("lifespan", spelling::duration)?;
        let retain = query.take_one("retain", |text| {
            if text.is_empty() { Ok(true) } else { text.to_lowercase().parse() }
        })?;
        let mut attributes = Attributes::default();
        if let Some(content_type) = content_type {
            attributes.insert(Attributes::CONTENT_TYPE, content_type);
        }
        for (name, value) in query.take_named_values("attribute")? {
            attributes.insert(name, value);
        }
        query.reject_unknown("attribute, lifespan, order, priority, reliability and retain")?;
        if lifespan == Some(Duration::ZERO) {
            return Err(Error::Refused("a lifespan must be above zero".into()).into());
        }
        let retention = if retain == Some(true) { Retention::Retained } else { Retention::None };
        Ok(Self { attributes, flow, lifespan, retention })
    }
}

/// A POST whose sample is in the outbox.
struct SentPost {
    socket: SocketId,
    ticket: Ticket,
    times_out_at: Moment,
    is_large: bool,
    _lease: Option<Lease>,
}

/// The one publisher through which a node publishes every POST.
pub struct HttpPublisher {
    id: PublisherId,
    /// `None` until the node gets its first HTTP request.
    outbox: Option<Outbox>,
    /// The outbox's buffer bounds this list.
    sent: Vec<SentPost>,
    /// Large POSTs that wait to be sent, oldest first. The memory budget bounds this queue.
    large_queue: VecDeque<Post>,
    /// When the large sample that has no outcome yet was sent.
    large_sent_at: Option<Moment>,
    /// No large sample is sent before this time.
    paused_until: Moment,
    /// When the first POST times out or the pause ends.
    next_timer: Moment,
    /// Whether a POST or a broker message has come since the last `advance`.
    is_dirty: bool,
}

impl HttpPublisher {
    pub fn new(id: PublisherId) -> Self {
        Self {
            id,
            outbox: None,
            sent: Vec::new(),
            large_queue: VecDeque::new(),
            large_sent_at: None,
            paused_until: Moment(0),
            next_timer: Moment::NEVER,
            is_dirty: false,
        }
    }

    /// Creates the outbox on first use, writing to the lane that `suggest_lane` gives. Call it before
    /// [`publish`](Self::publish).
    pub fn ensure_outbox(&mut self, suggest_lane: &mut dyn FnMut() -> LaneId, now: Moment) {
        if self.outbox.is_none() {
            let outbox = self.outbox.insert(Outbox::new(self.id, 0, OUTBOX_BYTES, now));
            outbox.join_broker(suggest_lane(), now);
        }
    }

    /// Checks a POST and queues its sample. On success a later [`advance`](Self::advance) responds.
    pub fn publish(
        &mut self,
        topic: String,
        query: &[(String, String)],
        content_type: Option<String>,
        payload: Bytes,
        lease: Option<Lease>,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), Rejection> {
        let options = PostOptions::parse(query, content_type)?;
        check_takes_clients(cx)?;
        let times_out_at = cx.now() + PUBLISH_TIMEOUT;
        let mut post = Post { socket: cx.socket, topic, payload, options, times_out_at, lease };
        let mut draft = post.draft();
        cx.apply_rules_and_authorize(&mut draft, |_| {})?;
        let Draft { flow, lifespan, .. } = draft;
        post.options.flow = flow;
        post.options.lifespan = lifespan;
        if cx.rate_limited_until().is_some() {
            return Err(Rejection::Busy(cx.grant.rate_limit_message()));
        }
        if post.is_large() {
            self.large_queue.push_back(post);
        } else {
            self.push_to_outbox(post, cx)?;
        }
        cx.charge_rate_limit();
        self.is_dirty = true;
        Ok(())
    }

    pub fn handle_message(&mut self, message: &ToClient, cx: &EndpointContext<'_>) {
        if let Some(outbox) = &mut self.outbox {
            cx.pass_to_outbox(outbox, message);
        }
        self.is_dirty = true;
    }

    /// When the publisher must next be advanced.
    pub fn deadline(&self) -> Moment {
        let resend_at = self.outbox.as_ref().map_or(Moment::NEVER, Outbox::deadline);
        if self.is_dirty { Moment(0) } else { self.next_timer.min(resend_at) }
    }

    /// Sends the outbox's batches, and responds to each POST that has an outcome or has timed out.
    pub fn advance(&mut self, cx: &mut EndpointContext<'_>) {
        let now = cx.now();
        if now < self.deadline() {
            return;
        }
        self.is_dirty = false;
        let Some(outbox) = &mut self.outbox else { return };
        cx.flush_outbox(outbox);
        self.sent.retain(|post| {
            let outcome = match post.ticket.outcome() {
                Some(outcome) => outcome,
                None if now >= post.times_out_at => Err(give_up(outbox, &post.ticket)),
                None => return true,
            };
            respond(post.socket, outcome, cx);
            false
        });
        self.advance_large_queue(cx);
        let timeouts = self.sent.iter().map(|post| post.times_out_at);
        let queue_timeout = self.large_queue.front().map(|post| post.times_out_at);
        let pause_end = (self.paused_until > now).then_some(self.paused_until);
        self.next_timer =
            timeouts.chain(queue_timeout).chain(pause_end).min().unwrap_or(Moment::NEVER);
    }

    /// Times out the large POSTs that waited too long. Sends the next large POST once the previous one has
    /// its outcome and the pause after that is over.
    fn advance_large_queue(&mut self, cx: &mut EndpointContext<'_>) {
        let now = cx.now();
        let overdue = self.large_queue.partition_point(|post| now >= post.times_out_at);
        for post in self.large_queue.drain(..overdue) {
            let problem = "not stored: it waited too long behind other large samples";
            respond(post.socket, Err(Error::Unreachable(problem.into())), cx);
        }
        if !self.sent.iter().any(|post| post.is_large)
            && let Some(sent_at) = self.large_sent_at.take()
            && !self.large_queue.is_empty()
        {
            self.paused_until = now + (now - sent_at).min(MAX_PAUSE);
        }
        if self.large_sent_at.is_none()
            && now >= self.paused_until
            && let Some(post) = self.large_queue.pop_front()
        {
            debug_assert!(
                self.sent.iter().all(|post| !post.is_large),
                "one large sample at a time"
            );
            self.large_sent_at = Some(now);
            let socket = post.socket;
            if let Err(error) = self.push_to_outbox(post, cx) {
                respond(socket, Err(error), cx);
            }
            self.is_dirty = true;
        }
    }

    /// Hands a POST's sample to the outbox, and keeps the request until the sample has an outcome. Fails if
    /// the outbox is full at that priority, or refuses the sample.
    fn push_to_outbox(&mut self, post: Post, cx: &EndpointContext<'_>) -> Result<(), Error> {
        let priority = post.options.flow.priority;
        let Some(outbox) = self.outbox.as_mut().filter(|outbox| outbox.has_room(priority)) else {
            let problem = "not stored: too many samples wait for their lane";
            return Err(Error::Unreachable(problem.into()));
        };
        let ticket = outbox.push(&post.draft(), cx.limits(), cx.now())?;
        self.sent.push(SentPost {
            socket: post.socket,
            ticket,
            times_out_at: post.times_out_at,
            is_large: post.is_large(),
            _lease: post.lease,
        });
        Ok(())
    }
}

/// Withdraws a timed-out sample if it has not been sent. The error says whether it may yet be stored.
fn give_up(outbox: &mut Outbox, ticket: &Ticket) -> Error {
    if outbox.withdraw(ticket) {
        Error::Unreachable("not stored: its lane took nothing in time".into())
    } else {
        Error::OutcomeUnknown("no acknowledgement came in time".into())
    }
}

fn respond(socket: SocketId, outcome: Result<Option<Stamp>, Error>, cx: &mut EndpointContext<'_>) {
    cx.shared.respond_and_close(socket, outcome.map_err(Into::into));
}
