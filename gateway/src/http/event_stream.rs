//! `GET /v1/subscribe`: one native subscription, written as server-sent events.
//!
//! An event's id is the cursor just after that event. So a browser that reconnects to any broker misses
//! nothing and gets nothing twice.

use std::fmt::Write;
use std::str::FromStr;
use std::time::Duration;

use tidings_client_core::{After, Error, Event, Item, Request, SubscriptionReader};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{Refusal, Start, SubscriptionReport, ToClient, Until};
use tidings_protocol::{Cursor, Moment, Pick, SubscriptionId, Timestamp, spelling};

use super::query::Query;
use super::readiness::check_takes_clients;
use crate::context::{Availability, EndpointContext};
use crate::output::OutputBuffer;
use crate::{Reply, SocketAction};

/// A quiet stream is sent its cursor this often, which also keeps proxies from closing it.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// How long the broker has to confirm the subscription.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);

/// The endpoint of one `GET /v1/subscribe`.
pub struct EventStream {
    reading: SubscriptionReader,
    output: OutputBuffer,
    has_ended: bool,
    /// Why the stream must end when it is next advanced.
    pending_error: Option<Error>,
    /// Whether the broker has confirmed the subscription, and so status 200 has been sent.
    is_confirmed: bool,
    /// Until the confirmation, when the request times out. After it, when the next keep-alive is due.
    deadline: Moment,
}

impl EventStream {
    /// Checks the request. The subscription is sent to the broker by the first [`advance`](Self::advance).
    pub fn open(
        query: &[(String, String)],
        last_event_id: Option<String>,
        cx: &mut EndpointContext<'_>,
    ) -> Result<Self, Error> {
        let request = parse_request(query, last_event_id, cx.shared.time)?;
        let reading = cx.open_reading(SubscriptionId(1), request)?;
        check_takes_clients(cx)?;
        Ok(Self {
            reading,
            output: OutputBuffer::default(),
            has_ended: false,
            pending_error: None,
            is_confirmed: false,
            deadline: cx.now() + CONFIRM_TIMEOUT,
        })
    }

    /// About how much memory waits to be written to the client.
    pub fn unsent_bytes(&self) -> usize {
        self.output.bytes() + self.reading.queued_bytes()
    }

    pub fn subscription_report(&self) -> SubscriptionReport {
        self.reading.report()
    }

    pub fn handle_written(&mut self, bytes: usize) {
        self.output.handle_written(bytes);
    }

    pub fn handle_closed(&mut self) {
        self.has_ended = true;
    }

    /// Makes the stream end when it is next advanced, because the node has withdrawn its access.
    pub fn handle_refused(&mut self, refusal: Refusal) {
        self.pending_error = Some(refusal.into());
    }

    pub fn handle_message(&mut self, message: ToClient, cx: &EndpointContext<'_>) {
        cx.pass_to_reading(&mut self.reading, message);
    }

    /// Writes the events that the socket has room for. Returns when the stream must next be advanced, or
    /// `None` once it has ended.
    pub fn advance(&mut self, cx: &mut EndpointContext<'_>) -> Option<Moment> {
        if let Some(error) = self.pending_error.take() {
            self.end(Err(error), cx);
        }
        while !self.has_ended && self.output.has_room(0) && cx.spend_budget() {
            match cx.next_item(&mut self.reading) {
                Some(Item::Sample(sample)) => {
                    // Acknowledge first, so that the event's id is a cursor past this sample.
                    if let (SubscriptionReader::Plain(inbox), Some(stamp)) =
                        (&mut self.reading, sample.stamp)
                    {
                        inbox.acknowledge(stamp, sample.track);
                    }
                    self.write_event(&Event::Sample(sample.into_sample(None)), cx);
                }
                Some(Item::Event(event)) => self.write_event(&event, cx),
                Some(Item::End(result)) => self.end(result, cx),
                None => break,
            }
        }
        let is_due = cx.now() >= self.deadline;
        if cx.shared.availability == Availability::Closed || (is_due && !self.is_confirmed) {
            let error = Error::Unreachable("this broker cannot serve just now; try another".into());
            self.end(Err(error), cx);
        } else if is_due {
            self.deadline = cx.now() + KEEP_ALIVE;
            if self.output.has_room(0) {
                self.write_id_and_terminator();
            }
        }
        self.reading.send_if_due(cx.now(), &mut |message| cx.send(message));
        self.output.flush(cx);
        if self.has_ended {
            cx.act(SocketAction::Close);
            return None;
        }
        Some(self.deadline.min(self.reading.deadline()))
    }

    /// Writes a sample or a subscription event. The confirmation also begins the HTTP response.
    fn write_event(&mut self, event: &Event, cx: &mut EndpointContext<'_>) {
        if matches!(event, Event::Subscribed) {
            self.is_confirmed = true;
            self.deadline = cx.now() + KEEP_ALIVE;
            cx.act(SocketAction::Respond(Ok(Reply::Ok)));
            self.output.buffer().extend(b"retry: 500\n");
        } else if !self.is_confirmed {
            // The only event that can precede the confirmation is a notice that a lane is awaited.
            return;
        }
        let name = if matches!(event, Event::Sample(_)) { None } else { Some(event.kind()) };
        self.write_fields(
            name,
            &serde_json::to_string(event).expect("an event's keys are strings"),
        );
    }

    /// Writes one server-sent event. JSON has no line break, so no user's text can end the event early.
    fn write_fields(&mut self, name: Option<&str>, json: &str) {
        if let Some(name) = name {
            _ = writeln!(self.output.buffer(), "event: {name}");
        }
        _ = writeln!(self.output.buffer(), "data: {json}");
        self.write_id_and_terminator();
    }

    /// Ends an event with the cursor as its id. With no fields before it, this is a keep-alive.
    fn write_id_and_terminator(&mut self) {
        if let Some(cursor) = self.reading.cursor() {
            _ = writeln!(self.output.buffer(), "id: {cursor}");
        }
        self.output.buffer().extend(b"\n");
    }

    /// Ends the stream with an error status if the response has not begun, and otherwise with a last event.
    fn end(&mut self, result: Result<(), Error>, cx: &mut EndpointContext<'_>) {
        if self.has_ended {
            return;
        }
        self.has_ended = true;
        let (name, message) = match result {
            Err(error) if !self.is_confirmed => {
                cx.act(SocketAction::Respond(Err(error.into())));
                return;
            }
            Ok(()) => ("end", "that was all".to_owned()),
            Err(error @ Error::Unreachable(_)) => ("disconnected", error.to_string()),
            Err(error) => ("failed", error.to_string()),
        };
        let json = serde_json::json!({ "event": name, "message": message });
        self.write_fields(Some(name), &json.to_string());
    }
}

/// Builds the native subscription that the query asks for. Relative times count from `now`. A
/// `last_event_id` is a cursor to resume from, and overrides the query's start.
fn parse_request(
    query: &[(String, String)],
    last_event_id: Option<String>,
    now: Timestamp,
) -> Result<Request, Error> {
    let mut query = Query::new(query);
    let patterns = query.take_all("pattern").into_iter().map(String::from).collect();
    let mut request = Request::new(patterns);
    request.scope.filter = query.take_one("filter", String::from_str)?;
    request.scope.channel = query.take_one("channel", String::from_str)?;
    request.scope.params = query.take_named_values("param")?.into_iter().collect();
    request.qos.reliability = query.take_one("reliability", FromStr::from_str)?;
    request.qos.order = query.take_one("order", FromStr::from_str)?;
    request.qos.freshness = query.take_one("freshness", spelling::duration)?;
    request.qos.min_interval = query.take_one("min-interval", spelling::duration)?;
    let parse_until = |text: &str| {
        if text.eq_ignore_ascii_case("now") {
            return Ok(Until::Now);
        }
        spelling::time(text).map(|when| Until::Time(when.resolve(now)))
    };
    request.until = query.take_one("until", parse_until)?.unwrap_or(Until::Forever);
    let mut after = None;
    if let Some(position) = query.take_one("after", After::from_str)? {
        request.resume_after(position);
        after = Some(request.start.clone());
    }
    let since = query.take_one("since", spelling::since)?;
    let since = since.map(|when| Start::Since(when.resolve(now)));
    let last = query.take_one("last", u32::from_str)?.map(|count| Start::Select(Pick::Last(count)));
    let retained = query.take_flag("retained")?.then_some(Start::Select(Pick::Retained));
    query.reject_unknown("pattern, filter, channel, param, since, after, last, retained, until, reliability, order, freshness and min-interval")?;
    let mut starts = [after, since, last, retained].into_iter().flatten();
    request.start = starts.next().unwrap_or(Start::Now);
    if starts.next().is_some() {
        return Err(Error::Invalid(
            "a subscription takes one of since, after, last and retained".into(),
        ));
    }
    // A browser reconnects to the same URL, so its `Last-Event-ID` overrides the start in the query.
    if let Some(id) = last_event_id
        && !id.is_empty()
        && !Bug::NoLastEventId.is_planted()
    {
        let cursor = Cursor::from_str(&id)
            .map_err(|error| Error::Invalid(format!("bad Last-Event-ID: {error}")))?;
        request.start = Start::Now;
        request.cursor = Some(cursor);
    }
    Ok(request)
}
