//! Turns recorded requests into calls of the client core, and their results into recorded outcomes.

use std::borrow::Cow;
use std::time::Duration;

use tidings_client_core::{Core, Error, ReadTicket, WriteTicket};
use tidings_protocol::keyed::{
    Action, Condition, NewSample, NewSchedule, ReadQuery, ReadResponse, Write, WriteOutcome,
};
use tidings_protocol::{Moment, Stamp, Timestamp};

use super::reader::content_of;
use crate::history::{
    Caller, KeyedOutcome, KeyedRecord, KeyedRequest, Operation, Sighting, StepKind, WriteRequest,
};

enum Ticket {
    Read(ReadTicket),
    Write(WriteTicket),
}

/// An operation that awaits its outcome.
struct Call {
    /// The operation's index in the record.
    index: usize,
    ticket: Ticket,
    gives_up_at: Duration,
}

/// The operations of one client.
pub struct Calls {
    client: String,
    caller: Caller,
    timeout: Duration,
    incarnation: u32,
    /// Oldest first. The caller bounds their number.
    in_flight: Vec<Call>,
    /// The latest stamp that the process has been given.
    causal_past: Option<Stamp>,
    /// The cluster time at which the audit began, if this is one.
    audit_time: Timestamp,
}

impl Calls {
    pub fn new(client: String, caller: Caller, timeout: Duration) -> Self {
        Self {
            client,
            caller,
            timeout,
            incarnation: 0,
            in_flight: Vec::new(),
            causal_past: None,
            audit_time: Timestamp::START,
        }
    }

    pub fn restart(&mut self) {
        self.incarnation += 1;
        self.in_flight.clear();
        self.causal_past = None;
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn next_timeout_at(&self) -> Option<Duration> {
        self.in_flight.first().map(|call| call.gives_up_at)
    }

    pub fn causal_past(&self) -> Option<Stamp> {
        self.causal_past
    }

    /// Notes that the process has been given this stamp.
    pub fn observe(&mut self, stamp: Option<Stamp>) {
        self.causal_past = self.causal_past.max(stamp);
    }

    pub fn set_audit_time(&mut self, time: Timestamp) {
        self.audit_time = time;
    }

    /// Records the request as an operation, and passes it to the core.
    pub fn begin(
        &mut self,
        request: KeyedRequest,
        core: &mut Core,
        record: &mut KeyedRecord,
        now: Duration,
        moment: Moment,
    ) {
        let mut operation = Operation {
            client: self.client.clone(),
            incarnation: self.incarnation,
            caller: self.caller,
            request,
            causal_past: self.causal_past,
            audit_time: self.audit_time,
            began_at: now,
            ended_at: None,
            outcome: KeyedOutcome::Unknown,
        };
        match call(&operation.request, core, moment) {
            Ok(ticket) => {
                let index = record.operations.len();
                self.in_flight.push(Call { index, ticket, gives_up_at: now + self.timeout });
            }
            Err(error) => {
                operation.ended_at = Some(now);
                operation.outcome = outcome_of_error(error, &operation.request);
            }
        }
        record.operations.push(operation);
    }

    /// Records the outcomes that have come, and gives up on the operations that have timed out. Returns the
    /// indices of all those.
    pub fn collect_outcomes(
        &mut self,
        core: &mut Core,
        record: &mut KeyedRecord,
        now: Duration,
    ) -> Vec<usize> {
        let mut ended = Vec::new();
        let is_rejected = core.rejection().is_some();
        for call in std::mem::take(&mut self.in_flight) {
            let operation = &mut record.operations[call.index];
            let gives_up = now >= call.gives_up_at || is_rejected;
            let result = match &call.ticket {
                Ticket::Read(ticket) if gives_up || ticket.response().is_some() => core
                    .give_up_read(ticket)
                    .map(|response| outcome_of_read(response, operation, now)),
                Ticket::Write(ticket) if ticket.decision().is_some() => {
                    let decision = ticket.decision().expect("the decision has come");
                    decision.map(|decision| outcome_of_write(decision, ticket))
                }
                Ticket::Write(ticket) if gives_up => {
                    Err(core.give_up_write(ticket).expect_err("the write has no outcome"))
                }
                _ => {
                    self.in_flight.push(call);
                    continue;
                }
            };
            operation.outcome =
                result.unwrap_or_else(|error| outcome_of_error(error, &operation.request));
            operation.ended_at = Some(now);
            match (&operation.outcome, &operation.request, &call.ticket) {
                (KeyedOutcome::Stored(first), KeyedRequest::Write(_), Ticket::Write(ticket)) => {
                    self.observe(ticket.stamps(*first).last());
                }
                (KeyedOutcome::Stored(stamp) | KeyedOutcome::Scheduled(stamp, _), ..) => {
                    self.observe(Some(*stamp));
                }
                (KeyedOutcome::Value(Some((sighting, _))), ..) => {
                    self.observe(Some(sighting.stamp))
                }
                _ => {}
            }
            ended.push(call.index);
        }
        ended
    }
}

/// Makes the core's call for the request.
fn call(request: &KeyedRequest, core: &mut Core, moment: Moment) -> Result<Ticket, Error> {
    let principal = core.grant().principal();
    let alone = |action| Write { actions: vec![action], ..Write::default() };
    let write = match request {
        KeyedRequest::Get(topic) => {
            return Ok(Ticket::Read(core.read(ReadQuery::Key(topic.clone()))));
        }
        KeyedRequest::ListKeys(bucket) => {
            let (bucket, pattern, from) = (bucket.clone(), "#".into(), String::new());
            return Ok(Ticket::Read(core.read(ReadQuery::Keys { bucket, pattern, from })));
        }
        KeyedRequest::Inspect(name) => {
            return Ok(Ticket::Read(core.read(ReadQuery::Schedule(name.clone()))));
        }
        KeyedRequest::ListSchedules(name) => {
            let lanes = core.welcome().expect("the core is ready").lanes;
            let lane = ReadQuery::Schedule(name.clone()).lane(lanes);
            // The page begins at the name, so one page is enough.
            return Ok(Ticket::Read(core.read(ReadQuery::Schedules { lane, from: name.clone() })));
        }
        KeyedRequest::Write(request) => write_of(request),
        KeyedRequest::Schedule(request) => {
            let (name, timing) = (request.name.clone(), request.timing.clone());
            let sample = new_sample(&request.topic, request.payload(), request.is_retained);
            alone(Action::Schedule(Box::new(NewSchedule { name, timing, principal }), sample))
        }
        KeyedRequest::Cancel(name) => {
            alone(Action::Cancel { name: name.clone(), principal: Box::new(principal) })
        }
    };
    let must_wait =
        || Err(Error::Unreachable("the buffer is full, or the rights are not known".into()));
    core.write(&write, moment, moment).unwrap_or_else(must_wait).map(Ticket::Write)
}

fn new_sample(topic: &str, payload: String, is_retained: bool) -> NewSample<'_> {
    NewSample {
        topic: topic.into(),
        attributes: Cow::default(),
        payload: payload.into_bytes().into(),
        flow: Write::FLOW,
        expires_after_us: None,
        is_retained,
    }
}

fn write_of(request: &WriteRequest) -> Write<'_> {
    let actions = request.steps.iter().enumerate().map(|(index, step)| match step.kind {
        StepKind::Put { ttl } => Action::Put {
            topic: step.topic.as_str().into(),
            attributes: Cow::default(),
            value: request.payload(index).into_bytes().into(),
            ttl,
        },
        StepKind::Delete => Action::Delete(step.topic.as_str().into()),
        StepKind::Publish => {
            Action::Publish(new_sample(&step.topic, request.payload(index), false))
        }
    });
    let conditions = request.conditions.iter();
    Write {
        ids: request.ids.iter().map(Cow::from).collect(),
        conditions: conditions
            .map(|(topic, expected)| Condition { topic: topic.into(), expected: *expected })
            .collect(),
        actions: actions.collect(),
    }
}

fn outcome_of_write(decision: &WriteOutcome, ticket: &WriteTicket) -> KeyedOutcome {
    let stamp = |time| Stamp::new(time, ticket.lane());
    match *decision {
        WriteOutcome::Stored(time) => KeyedOutcome::Stored(stamp(time)),
        WriteOutcome::Duplicate(time) => KeyedOutcome::Duplicate(stamp(time)),
        WriteOutcome::Scheduled { time, due } => KeyedOutcome::Scheduled(stamp(time), due),
        WriteOutcome::NotFound => KeyedOutcome::NotFound,
        WriteOutcome::ConditionFailed { index, current } => {
            KeyedOutcome::ConditionFailed(index as usize, current.map(stamp))
        }
        WriteOutcome::IdReused(time) => KeyedOutcome::IdReused(stamp(time)),
        WriteOutcome::NotOwner => KeyedOutcome::Denied,
        WriteOutcome::Refused(ref reason) => KeyedOutcome::Refused(reason.to_string()),
    }
}

fn outcome_of_read(response: ReadResponse, operation: &Operation, at: Duration) -> KeyedOutcome {
    match (response, &operation.request) {
        (ReadResponse::Value(stored), KeyedRequest::Get(topic)) => {
            KeyedOutcome::Value(stored.map(|stored| {
                let content = content_of(&stored.attributes, &stored.value);
                let sighting =
                    Sighting { topic: topic.clone(), stamp: stored.revision, content, at };
                (Box::new(sighting), stored.expires)
            }))
        }
        (ReadResponse::Schedule(info), KeyedRequest::Inspect(_)) => {
            KeyedOutcome::Schedule(info.map(|info| (info.due, info.cron.is_some())))
        }
        // A scenario has too few keys to fill a page.
        (ReadResponse::Names { names, next: None }, KeyedRequest::ListKeys(_))
        | (ReadResponse::Names { names, .. }, KeyedRequest::ListSchedules(_)) => {
            KeyedOutcome::Names(names)
        }
        (response, _) => KeyedOutcome::Refused(format!("the response was {response:?}")),
    }
}

fn outcome_of_error(error: Error, request: &KeyedRequest) -> KeyedOutcome {
    match error {
        Error::Unreachable(_) if request.is_write() => KeyedOutcome::Withdrawn,
        Error::Unreachable(_) | Error::OutcomeUnknown(_) => KeyedOutcome::Unknown,
        Error::Denied(_) => KeyedOutcome::Denied,
        // A denial that only the broker knew of comes as the refusal of a whole batch.
        Error::Refused(reason) if reason.contains("may not publish") => KeyedOutcome::Denied,
        other => KeyedOutcome::Refused(other.to_string()),
    }
}
