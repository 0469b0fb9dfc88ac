//! The endpoint of a request that reads keys or schedules. It reads on its own link, so the broker applies
//! its user's rights, and it holds the reply's body in the memory budget until the client has taken it.

use std::time::Duration;

use bytes::Bytes;
use tidings_client_core::{Error, PendingReads, ReadTicket};
use tidings_protocol::Moment;
use tidings_protocol::keyed::{ReadQuery, ReadResponse};
use tidings_protocol::wire::{Refusal, ToClient};

use super::read_rounds::{ReadRound, Step};
use super::readiness::check_takes_clients;
use crate::context::EndpointContext;
use crate::output::OutputBuffer;
use crate::{KeyedHeaders, ReadRoute, Rejection, SocketAction};

/// How long the lanes have to respond, and how long the client may take no part of the body.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The body is given to the socket in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;

enum State {
    /// The tickets are those of the present round of reads.
    Reading(ReadRound, Vec<ReadTicket>),
    /// The reply has been sent, and this much of its body is left.
    Sending(Bytes),
    Ended,
}

/// One `GET` of a key, a schedule, or a page of either.
pub struct ReadCall {
    state: State,
    reads: PendingReads,
    output: OutputBuffer,
    /// Why the call must end when it is next advanced.
    pending_error: Option<Error>,
    times_out_at: Moment,
}

impl ReadCall {
    /// Checks the request. Its reads are sent by the first [`advance`](Self::advance).
    pub fn start(
        route: ReadRoute,
        query: &[(String, String)],
        headers: KeyedHeaders,
        cx: &EndpointContext<'_>,
    ) -> Result<Self, Error> {
        let (round, queries) = ReadRound::begin(route, query, headers, cx.shared.welcome.lanes)?;
        check_takes_clients(cx)?;
        let mut call = Self {
            state: State::Ended,
            reads: PendingReads::default(),
            output: OutputBuffer::default(),
            pending_error: None,
            times_out_at: cx.now() + TIMEOUT,
        };
        call.begin_round(round, queries, cx);
        Ok(call)
    }

    fn begin_round(&mut self, round: ReadRound, queries: Vec<ReadQuery>, cx: &EndpointContext<'_>) {
        let lanes = cx.shared.welcome.lanes;
        let tickets = queries.into_iter().map(|query| self.reads.start(query, lanes)).collect();
        self.state = State::Reading(round, tickets);
    }

    /// About how much memory waits to be written to the client.
    pub fn unsent_bytes(&self) -> usize {
        let body_bytes = if let State::Sending(rest) = &self.state { rest.len() } else { 0 };
        self.output.bytes() + body_bytes
    }

    pub fn handle_written(&mut self, bytes: usize) {
        self.output.handle_written(bytes);
    }

    pub fn handle_closed(&mut self) {
        self.state = State::Ended;
    }

    /// Makes the call end when it is next advanced, because the node has withdrawn its access.
    pub fn handle_refused(&mut self, refusal: Refusal) {
        self.pending_error = Some(refusal.into());
    }

    pub fn handle_message(&mut self, message: ToClient, cx: &EndpointContext<'_>) {
        match message {
            ToClient::Read { id, response } => {
                _ = self.reads.handle_response(id, response, cx.now())
            }
            ToClient::Resend { attempt: None } => self.reads.repeat_all(),
            _ => {}
        }
    }

    /// Sends the reads that are due, or as much of the body as the socket has room for. Returns when the
    /// call must next be advanced, or `None` once it has ended.
    pub fn advance(&mut self, cx: &mut EndpointContext<'_>) -> Option<Moment> {
        if let Err(rejection) = self.read_and_send(cx) {
            // Once the body has begun, the client learns of a failure from its length.
            if matches!(self.state, State::Reading(..)) {
                cx.act(SocketAction::Respond(Err(rejection)));
            }
            self.state = State::Ended;
        }
        if matches!(self.state, State::Ended) {
            cx.act(SocketAction::Close);
            return None;
        }
        Some(self.times_out_at.min(self.reads.deadline()))
    }

    fn read_and_send(&mut self, cx: &mut EndpointContext<'_>) -> Result<(), Rejection> {
        if let Some(error) = self.pending_error.take() {
            return Err(error.into());
        }
        while let State::Reading(round, tickets) = &self.state
            && let Some(responses) = responses_of(tickets)
        {
            let responses = responses?;
            if let [ReadResponse::Value(Some(stored))] = &responses[..] {
                cx.shared.http_causal_past = cx.shared.http_causal_past.max(Some(stored.revision));
            }
            match round.finish(responses)? {
                Step::Read(round, queries) => self.begin_round(round, queries, cx),
                Step::Reply(reply, body) => {
                    cx.act(SocketAction::Respond(Ok(reply)));
                    self.state = State::Sending(body);
                }
            }
        }
        match &mut self.state {
            State::Reading(..) => {
                check_takes_clients(cx)?;
                self.reads.advance(cx.now());
                while let Some(read) = self.reads.poll(cx.now()) {
                    cx.send(read);
                }
            }
            State::Sending(rest) => {
                while !rest.is_empty() && self.output.has_room(0) {
                    self.output
                        .buffer()
                        .extend_from_slice(&rest.split_to(PIECE_BYTES.min(rest.len())));
                    self.times_out_at = cx.now() + TIMEOUT;
                }
                self.output.flush(cx);
                if rest.is_empty() {
                    self.state = State::Ended;
                    return Ok(());
                }
            }
            State::Ended => return Ok(()),
        }
        if cx.now() >= self.times_out_at {
            return Err(Error::Unreachable("its lane gave no answer in time".into()).into());
        }
        Ok(())
    }
}

/// Every ticket's response, or the first error among them. `None` while any is awaited.
fn responses_of(tickets: &[ReadTicket]) -> Option<Result<Vec<ReadResponse>, Error>> {
    // Responses come roughly in order, so looking from the end finds an awaited one soonest.
    if tickets.iter().rev().any(|ticket| ticket.response().is_none()) {
        return None;
    }
    Some(tickets.iter().filter_map(ReadTicket::response).cloned().collect())
}
