//! The publisher of all the samples and keyed writes that come to a node over HTTP. They share its batches,
//! and a lane remembers the node rather than each request. Any such request is called a POST here.
//!
//! A request gets its response once its sample or write has an outcome, or has timed out.
//!
//! The publisher's outbox is the client library's queue of samples that have no outcome yet. A ticket is
//! the handle through which one sample's outcome is read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidings_client_core::{Draft, Error, KeyedOptions, Outbox, Ticket, WriteOutbox, WriteTicket};
use tidings_protocol::access::Grant;
use tidings_protocol::keyed::{Write, Writes};
use tidings_protocol::memory::Lease;
use tidings_protocol::wire::ToClient;
use tidings_protocol::{LaneId, Limits, Moment, PublisherId};

use super::post_options::PostOptions;
use super::readiness::check_takes_clients;
use super::write_reply::WriteKind;
use crate::context::EndpointContext;
use crate::{Rejection, Reply, SocketId};

/// How long a request waits for its sample's outcome.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);
/// Further samples of a priority are refused while this much of it has no outcome. The largest payload fits.
const OUTBOX_BYTES: usize = Limits::CEILING.payload_bytes + (32 << 20);
/// Larger payloads are stored one at a time, so that a small one never waits behind more than one.
const MAX_SMALL_PAYLOAD_BYTES: usize = 64 << 10;
/// While large payloads queue up, each is followed by a pause as long as storing it took, up to this. Other
/// clients' samples then wait behind at most one large payload on links and disks.
const MAX_PAUSE: Duration = Duration::from_millis(200);

/// A request's body, and the memory lease for it.
pub struct Upload {
    pub payload: Bytes,
    pub lease: Option<Lease>,
}

/// A valid POST that has not been responded to.
struct Post {
    socket: SocketId,
    arrived_at: Moment,
    is_large: bool,
    _lease: Option<Lease>,
}

impl Post {
    /// Fails if the user is over its rate limit.
    fn admit(upload: Upload, cx: &EndpointContext<'_>) -> Result<Self, Rejection> {
        if cx.rate_limited_until().is_some() {
            return Err(Rejection::Busy(cx.grant.rate_limit_message()));
        }
        let is_large = upload.payload.len() > MAX_SMALL_PAYLOAD_BYTES;
        Ok(Self { socket: cx.socket, arrived_at: cx.now(), is_large, _lease: upload.lease })
    }

    fn times_out_at(&self) -> Moment {
        self.arrived_at + PUBLISH_TIMEOUT
    }
}

/// What a large POST is to store, while it waits for its turn.
enum QueuedContent {
    Sample(PostOptions, Bytes),
    /// One encoded write, and the rights of its user.
    Write(Vec<u8>, WriteKind, Arc<Grant>),
}

/// The handle on the outcome of a POST that is in one of the outboxes.
enum PostTicket {
    Sample(Ticket),
    Write(WriteTicket, WriteKind),
}

/// The one publisher through which a node publishes every POST.
pub struct HttpPublisher {
    id: PublisherId,
    /// `None` until the node gets its first HTTP request.
    outbox: Option<Outbox>,
    writes: WriteOutbox,
    /// The buffers of the outboxes bound this list.
    sent: Vec<(Post, PostTicket)>,
    /// Large POSTs that wait to be sent, oldest first. The memory budget bounds this queue.
    large_queue: VecDeque<(Post, QueuedContent)>,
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
    /// `id` must be random. The cluster has `lanes` lanes.
    pub fn new(id: PublisherId, lanes: u8) -> Self {
        Self {
            id,
            outbox: None,
            writes: WriteOutbox::new(id, lanes, OUTBOX_BYTES),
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

    /// Checks a sample and queues it, as a keyed write if it has any `keyed` option. On success a later
    /// [`advance`](Self::advance) responds.
    pub fn publish(
        &mut self,
        mut options: PostOptions,
        keyed: &KeyedOptions,
        upload: Upload,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), Rejection> {
        let payload = upload.payload.clone();
        let mut draft = options.draft(&payload);
        if !keyed.is_empty() {
            let write = cx.make_write(keyed, &draft)?;
            return self.write(&write, WriteKind::Publish, upload, cx);
        }
        check_takes_clients(cx)?;
        cx.apply_rules_and_authorize(&mut draft, |_| {})?;
        let post = Post::admit(upload, cx)?;
        if post.is_large {
            let Draft { flow, lifespan, .. } = draft;
            options.flow = flow;
            options.lifespan = lifespan;
            self.large_queue.push_back((post, QueuedContent::Sample(options, payload)));
        } else {
            let ticket = self.push_sample(&draft, cx)?;
            self.sent.push((post, ticket));
        }
        cx.charge_rate_limit(1);
        self.is_dirty = true;
        Ok(())
    }

    /// Like [`publish`](Self::publish), for a keyed write that was made from `upload`.
    pub fn write(
        &mut self,
        write: &Write<'_>,
        kind: WriteKind,
        upload: Upload,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), Rejection> {
        check_takes_clients(cx)?;
        let write = cx.apply_rules_and_check_write(write, |_| {})?;
        let post = Post::admit(upload, cx)?;
        if post.is_large {
            let mut encoded = Vec::new();
            write.append_to(&mut encoded);
            let content = QueuedContent::Write(encoded, kind, cx.grant.clone());
            self.large_queue.push_back((post, content));
        } else {
            let ticket = self.push_write(&write, &cx.grant, &post, cx)?;
            self.sent.push((post, PostTicket::Write(ticket, kind)));
        }
        cx.charge_rate_limit(write.actions.len() as u32);
        self.is_dirty = true;
        Ok(())
    }

    pub fn handle_message(&mut self, message: &ToClient, cx: &EndpointContext<'_>) {
        if let Some(outbox) = &mut self.outbox {
            cx.pass_to_outbox(outbox, message);
        }
        cx.pass_to_writes(&mut self.writes, message);
        self.is_dirty = true;
    }

    /// When the publisher must next be advanced.
    pub fn deadline(&self) -> Moment {
        if self.is_dirty {
            return Moment(0);
        }
        let resend_at = self.outbox.as_ref().map_or(Moment::NEVER, Outbox::deadline);
        self.next_timer.min(resend_at).min(self.writes.deadline())
    }

    /// Sends the outboxes' batches, and responds to each POST that has an outcome or has timed out.
    pub fn advance(&mut self, cx: &mut EndpointContext<'_>) {
        let now = cx.now();
        if now < self.deadline() {
            return;
        }
        self.is_dirty = false;
        let Some(outbox) = &mut self.outbox else { return };
        outbox.causal_past = cx.shared.http_causal_past;
        self.writes.observe(cx.shared.http_causal_past);
        cx.flush_outbox(outbox);
        cx.flush_writes(&mut self.writes);
        self.sent.retain(|(post, ticket)| {
            let response = match take_outcome(ticket, &mut self.writes, cx) {
                Some(response) => response,
                None if now >= post.times_out_at() => {
                    Err(give_up(ticket, outbox, &mut self.writes).into())
                }
                None => return true,
            };
            cx.shared.respond_and_close(post.socket, response);
            false
        });
        self.advance_large_queue(cx);
        let timeouts = self.sent.iter().map(|(post, _)| post.times_out_at());
        let queue_timeout = self.large_queue.front().map(|(post, _)| post.times_out_at());
        let pause_end = (self.paused_until > now).then_some(self.paused_until);
        self.next_timer =
            timeouts.chain(queue_timeout).chain(pause_end).min().unwrap_or(Moment::NEVER);
    }

    /// Times out the large POSTs that waited too long. Sends the next large POST once the previous one has
    /// its outcome and the pause after that is over.
    fn advance_large_queue(&mut self, cx: &mut EndpointContext<'_>) {
        let now = cx.now();
        let overdue = self.large_queue.partition_point(|(post, _)| now >= post.times_out_at());
        for (post, _) in self.large_queue.drain(..overdue) {
            let problem = "not stored: it waited too long behind other large samples";
            cx.shared
                .respond_and_close(post.socket, Err(Error::Unreachable(problem.into()).into()));
        }
        if !self.sent.iter().any(|(post, _)| post.is_large)
            && let Some(sent_at) = self.large_sent_at.take()
            && !self.large_queue.is_empty()
        {
            self.paused_until = now + (now - sent_at).min(MAX_PAUSE);
        }
        if self.large_sent_at.is_none()
            && now >= self.paused_until
            && let Some((post, content)) = self.large_queue.pop_front()
        {
            debug_assert!(
                self.sent.iter().all(|(post, _)| !post.is_large),
                "one large sample at a time"
            );
            self.large_sent_at = Some(now);
            let pushed = match content {
                QueuedContent::Sample(options, payload) => {
                    self.push_sample(&options.draft(&payload), cx)
                }
                QueuedContent::Write(encoded, kind, grant) => {
                    let write = Writes(&encoded).next().expect("the write was encoded here");
                    let pushed = self.push_write(&write, &grant, &post, cx);
                    pushed.map(|ticket| PostTicket::Write(ticket, kind))
                }
            };
            match pushed {
                Ok(ticket) => self.sent.push((post, ticket)),
                Err(error) => cx.shared.respond_and_close(post.socket, Err(error.into())),
            }
            self.is_dirty = true;
        }
    }

    /// Hands a sample to the outbox. Fails if the outbox is full at that priority, or refuses the sample.
    fn push_sample(
        &mut self,
        draft: &Draft<'_>,
        cx: &EndpointContext<'_>,
    ) -> Result<PostTicket, Error> {
        let outbox = self.outbox.as_mut().filter(|outbox| outbox.has_room(draft.flow.priority));
        outbox.ok_or_else(lane_is_full)?.push(draft, cx.limits(), cx.now()).map(PostTicket::Sample)
    }

    /// Hands a write that has been checked to its outbox. Fails if that is full for the write's lane.
    fn push_write(
        &mut self,
        write: &Write<'_>,
        grant: &Grant,
        post: &Post,
        cx: &EndpointContext<'_>,
    ) -> Result<WriteTicket, Error> {
        let pushed = self.writes.push(write, cx.limits(), grant, post.arrived_at, cx.now());
        pushed.ok_or_else(lane_is_full)?
    }
}

fn lane_is_full() -> Error {
    Error::Unreachable("not stored: too many samples wait for their lane".into())
}

/// The response to a POST, once it has an outcome. What is published afterwards is stamped later than a
/// keyed write, and a keyed write later than a sample, whatever their lanes.
fn take_outcome(
    ticket: &PostTicket,
    writes: &mut WriteOutbox,
    cx: &mut EndpointContext<'_>,
) -> Option<Result<Reply, Rejection>> {
    Some(match ticket {
        PostTicket::Sample(ticket) => {
            let outcome = ticket.outcome()?.inspect(|&stamp| writes.observe(stamp));
            outcome.map(Reply::Published).map_err(Into::into)
        }
        PostTicket::Write(ticket, kind) => {
            let outcome = ticket.outcome()?;
            cx.shared.http_causal_past = cx.shared.http_causal_past.max(writes.causal_past());
            outcome.map_err(Into::into).and_then(|written| kind.reply(written, ticket))
        }
    })
}

/// Withdraws a timed-out sample or write if it has not been sent. The error says whether it may yet be stored.
fn give_up(ticket: &PostTicket, outbox: &mut Outbox, writes: &mut WriteOutbox) -> Error {
    let is_withdrawn = match ticket {
        PostTicket::Sample(ticket) => outbox.withdraw(ticket),
        PostTicket::Write(ticket, _) => writes.withdraw(ticket),
    };
    if is_withdrawn {
        Error::Unreachable("not stored: its lane took nothing in time".into())
    } else {
        Error::OutcomeUnknown("no acknowledgement came in time".into())
    }
}
