//! `POST /v1/publish/TOPIC`. All of a node's share one publisher, and so its batches.

use std::collections::VecDeque;
use std::str::FromStr;
use std::time::Duration;

use tidings_client::Error;
use tidings_client::core::{Draft, Outbox, Ticket};
use tidings_protocol::wire::ToClient;
use tidings_protocol::{Attributes, Flow, LaneId, Moment, PublisherId, Retention, spelling};

use super::{Query, check_service};
use crate::turn::Turn;
use crate::{Rejection, SocketAction, SocketId};

const PATIENCE: Duration = Duration::from_secs(30);
/// Further samples of a priority are refused while this much of it has no outcome.
const BUFFER_BYTES: usize = 32 << 20;

pub struct Posts {
    publisher: PublisherId,
    outbox: Option<Outbox>,
    /// Oldest first, each with when it is given up. The outbox's buffer bounds them.
    waiting: VecDeque<(SocketId, Ticket, Moment)>,
    has_news: bool,
}

impl Posts {
    pub fn new(publisher: PublisherId) -> Self {
        Self { publisher, outbox: None, waiting: VecDeque::new(), has_news: false }
    }

    /// Call it before [`take`](Self::take).
    pub fn prepare(&mut self, lane: &mut dyn FnMut() -> LaneId, now: Moment) {
        if self.outbox.is_none() {
            self.outbox
                .insert(Outbox::new(self.publisher, 0, BUFFER_BYTES, now))
                .join_broker(lane(), now);
        }
    }

    pub fn take(
        &mut self,
        (topic, payload): (&str, &[u8]),
        query: &[(String, String)],
        content_type: Option<String>,
        turn: &mut Turn<'_>,
    ) -> Result<(), Rejection> {
        let (mut query, mut attributes) = (Query::new(query), Attributes::default());
        let flow = Flow::new(
            query.one("reliability", FromStr::from_str)?.unwrap_or_default(),
            query.one("order", FromStr::from_str)?,
            query.one("priority", FromStr::from_str)?.unwrap_or_default(),
        )?;
        let lifespan = query.one("lifespan", spelling::duration)?;
        let is_retained = query.one("retain", |text| {
            if text.is_empty() { Ok(true) } else { text.to_lowercase().parse() }
        })?;
        content_type
            .into_iter()
            .for_each(|text| _ = attributes.insert(Attributes::CONTENT_TYPE, text));
        query
            .named("attribute")?
            .into_iter()
            .for_each(|(name, value)| _ = attributes.insert(name, value));
        query.finish("attribute, lifespan, order, priority, reliability and retain")?;
        if lifespan == Some(Duration::ZERO) {
            return Err(Error::Refused("a lifespan must be above zero".into()).into());
        }
        check_service(turn)?;
        let retention =
            if is_retained == Some(true) { Retention::Retained } else { Retention::None };
        let mut draft = Draft {
            topic,
            attributes: &attributes,
            payload,
            flow,
            lifespan,
            retention,
            sequence: None,
        };
        turn.overrule(&mut draft, |_| {})?;
        if turn.held_until().is_some() {
            return Err(Rejection::Busy(turn.grant.over_rate()));
        }
        let outbox = self.outbox.as_mut().filter(|outbox| outbox.has_room(draft.flow.priority));
        let outbox = outbox.ok_or_else(|| {
            Error::Unreachable("not stored: too many samples wait for their lane".into())
        })?;
        self.waiting.push_back((turn.socket, turn.push(outbox, &draft)?, turn.now() + PATIENCE));
        self.has_news = true;
        Ok(())
    }

    pub fn handle_message(&mut self, message: &ToClient, turn: &Turn<'_>) {
        self.outbox.iter_mut().for_each(|outbox| turn.tell_outbox(outbox, message));
        self.has_news = true;
    }

    pub fn deadline(&self) -> Moment {
        let oldest = self.waiting.front().map_or(Moment::NEVER, |&(.., until)| until);
        let resend = self.outbox.as_ref().map_or(Moment::NEVER, Outbox::deadline);
        if self.has_news { Moment(0) } else { oldest.min(resend) }
    }

    pub fn advance(&mut self, turn: &mut Turn<'_>) {
        let is_due = turn.now() >= self.deadline();
        self.has_news = false;
        let Some(outbox) = self.outbox.as_mut().filter(|_| is_due) else { return };
        turn.flush(outbox);
        self.waiting.retain(|(socket, ticket, until)| {
            let give_up = || match outbox.withdraw(ticket) {
                true => Err(Error::Unreachable("not stored: its lane took nothing in time".into())),
                false => Err(Error::OutcomeUnknown("no acknowledgement came in time".into())),
            };
            let Some(outcome) = ticket.outcome().or_else(|| (turn.now() >= *until).then(give_up))
            else {
                return true;
            };
            let answer = SocketAction::Answer(outcome.map_err(Into::into));
            turn.station.actions.extend([(*socket, answer), (*socket, SocketAction::Close)]);
            false
        });
    }
}
