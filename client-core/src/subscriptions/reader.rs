//! One interface over the two kinds of subscription: plain, and member of a group.
//!
//! The client's `Subscriptions` table holds these, and the gateways drive them directly.

use std::collections::BTreeMap;

use tidings_protocol::wire::{SkipReason, SubscriptionReport, ToBroker, ToClient, Welcome};
use tidings_protocol::{Cursor, Moment, SubscriptionId};

use crate::error::Error;
use crate::event::Event;
use crate::group::{GroupMember, MEMBER_ID_BITS};
use crate::subscribe::{Clocks, ConnectionTimes, Inbox, Item, Request};

/// The client's side of one subscription.
#[derive(Debug)]
pub enum SubscriptionReader {
    /// A subscription that keeps its own cursor.
    Plain(Box<Inbox>),
    /// A member of a durable subscription or group, whose cursor the cluster keeps.
    Member(Box<GroupMember>),
}

/// Calls a method that both kinds have.
macro_rules! delegate {
    ($reader:expr, $inner:ident => $call:expr) => {
        match $reader {
            SubscriptionReader::Plain($inner) => $call,
            SubscriptionReader::Member($inner) => $call,
        }
    };
}

impl SubscriptionReader {
    /// Validates a request. `draw_member_id` must give a random number above zero, and is called
    /// only if the request has a membership.
    pub fn new(
        id: SubscriptionId,
        request: Request,
        welcome: &Welcome,
        draw_member_id: impl FnOnce() -> u64,
    ) -> Result<Self, Error> {
        Ok(if request.membership.is_some() {
            Self::Member(GroupMember::new(id, draw_member_id(), request, welcome)?.into())
        } else {
            Self::Plain(Inbox::new(id, request, welcome)?.into())
        })
    }

    /// The id of the reader that a broker's message for `id` belongs to. The two differ for the
    /// inbox of a group member.
    pub fn owner(id: SubscriptionId) -> SubscriptionId {
        SubscriptionId(id.0 & ((1 << MEMBER_ID_BITS) - 1))
    }

    /// The group member, unless the subscription is plain.
    pub fn member(&mut self) -> Option<&mut GroupMember> {
        if let Self::Member(member) = self { Some(member) } else { None }
    }

    /// The cursor of the samples that the application has finished. `None` until the start is known, on
    /// standby, and in a shared group.
    pub fn cursor(&self) -> Option<Cursor> {
        delegate!(self, inner => inner.cursor())
    }

    /// The approximate memory of the samples that have been received and not delivered.
    pub fn queued_bytes(&self) -> usize {
        delegate!(self, inner => inner.queued_bytes())
    }

    /// What an operator's `explain` needs to know of the subscription.
    pub fn report(&self) -> SubscriptionReport {
        match self {
            Self::Plain(inbox) => inbox.report(),
            Self::Member(member) => SubscriptionReport::Group(member.group_name().to_owned()),
        }
    }

    /// How many matching samples have been skipped so far, by reason.
    pub fn skipped(&self) -> BTreeMap<SkipReason, u64> {
        delegate!(self, inner => inner.skipped())
    }

    /// Prepares to start again with another broker, and tells the application with `event`.
    pub fn leave_broker(&mut self, event: Event) {
        delegate!(self, inner => inner.leave_broker(event))
    }

    /// The next item for the application, if there is one.
    pub fn next(&mut self, clocks: Clocks<'_>) -> Option<Item> {
        delegate!(self, inner => inner.next(clocks))
    }

    /// When a timer may give `next` something to return, even if no message arrives.
    pub fn deadline(&self) -> Moment {
        delegate!(self, inner => inner.deadline())
    }

    /// Whether the subscription has something to send at once: a group request, or flow-control credit,
    /// which lets the broker send more bytes.
    pub fn has_outgoing(&self) -> bool {
        match self {
            Self::Plain(inbox) => inbox.has_outgoing(),
            Self::Member(member) => member.has_outgoing(),
        }
    }

    /// Like [`send_pending`](Self::send_pending), for a caller that calls it on every turn. A plain
    /// subscription reports freed buffer space to the broker only once there is enough to be worth a
    /// message.
    pub fn send_if_due(&mut self, now: Moment, send: &mut dyn FnMut(ToBroker)) -> Moment {
        match self {
            Self::Plain(inbox) if inbox.is_requested() && !inbox.has_outgoing() => Moment::NEVER,
            _ => self.send_pending(now, send),
        }
    }

    /// Sends what the subscription has for the broker. Returns when the next call is due even if
    /// nothing happens, or `NEVER`.
    pub fn send_pending(&mut self, now: Moment, send: &mut dyn FnMut(ToBroker)) -> Moment {
        match self {
            Self::Plain(inbox) => {
                inbox.send_pending(send);
                Moment::NEVER
            }
            Self::Member(member) => {
                member.send_pending(now, send);
                member.send_deadline()
            }
        }
    }

    /// Handles a broker's message about this subscription. An error is a protocol violation.
    pub fn handle(
        &mut self,
        message: ToClient,
        times: ConnectionTimes,
        welcome: &Welcome,
    ) -> Result<(), &'static str> {
        match self {
            Self::Plain(inbox) => inbox.handle(message, times),
            Self::Member(member) => member.handle(message, times, welcome),
        }
    }
}
