//! An HTTP client that posts samples one at a time, and reads an event stream as a browser does. It
//! goes to the next broker whenever a request fails.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tidings_client_core::{Error, Event};
use tidings_protocol::wire::{Gap, LinkId, NetAction, NetEvent, Stream};
use tidings_protocol::{Cursor, Order, Priority, Reliability};

use crate::history::{Granted, PublishedSample};
use crate::scenario::{self, Publisher};
use crate::world::environment::Environment;
use crate::world::network::name_of;
use crate::world::scheduler::HostId;
use crate::world::server::{Request, Response};
use crate::world::turn::{Input, SHORTEST_TURN, Turn, TurnOutcome};

const MAX_SILENCE: Duration = scenario::HttpClient::MAX_SILENCE;
const REDIAL_DELAY: Duration = Duration::from_millis(20);

/// One request, on a connection of its own.
struct Exchange {
    link: LinkId,
    /// The request, until the connection has opened.
    unsent: Option<Request>,
    /// What has been received and not yet parsed.
    input: String,
    /// The response's first line, once it has come.
    response: Option<Response>,
    is_closed: bool,
    /// When the request times out, unless more arrives.
    due: Duration,
}

impl Exchange {
    /// Sends the request once the connection opens, and collects what comes back. Ignores events of other
    /// links.
    fn handle_net(&mut self, event: &NetEvent, actions: &mut Vec<NetAction>, now: Duration) {
        match event {
            NetEvent::Opened { link, .. } if *link == self.link => {
                let request =
                    serde_json::to_vec(&self.unsent.take()).expect("a request's keys are text");
                actions.push(NetAction::Write {
                    link: *link,
                    stream: Stream::Control,
                    chunks: vec![request.into()],
                });
            }
            NetEvent::Received { link, chunks, .. } if *link == self.link => {
                self.input +=
                    str::from_utf8(&chunks.concat()).expect("a broker writes whole events");
                self.due = now + MAX_SILENCE;
                if self.response.is_none() {
                    let line = self.take_through("\n").expect("a response is written whole");
                    self.response =
                        Some(serde_json::from_str(&line).expect("the first line is a response"));
                }
            }
            NetEvent::Closed { link, .. } if *link == self.link => self.is_closed = true,
            _ => {}
        }
    }

    /// Removes and returns the input up to and including `end`, if that has arrived.
    fn take_through(&mut self, end: &str) -> Option<String> {
        let length = self.input.find(end)? + end.len();
        Some(self.input.drain(..length).collect())
    }

    /// Whether the connection has closed or timed out.
    fn is_over(&self, now: Duration) -> bool {
        self.is_closed || now >= self.due
    }
}

/// The fields of a sample's event that are checked.
#[derive(Deserialize)]
struct SampleEvent {
    topic: String,
    stamp: Option<String>,
    reliability: Reliability,
    order: Order,
    priority: Priority,
    attributes: Value,
    payload: String,
}

/// One HTTP client. Its times are by the simulator's own clock, which counts from the start of the run.
pub struct HttpClient {
    name: String,
    spec: scenario::HttpClient,
    /// The event stream's index among the history's subscriptions.
    subscription: usize,
    /// The node to dial next, modulo the number of nodes.
    broker: usize,
    /// The number of the last link that was dialled.
    last_link: u64,
    /// The post in flight, with the id of its sample.
    post: Option<(Exchange, usize)>,
    /// When the next post is due.
    posts_at: Duration,
    stream: Option<Exchange>,
    /// When to open a new stream, if there is none.
    streams_at: Duration,
    /// The cursor from the last event that had one, from which a new stream resumes.
    last_event_id: Option<Cursor>,
    /// What the present turn has yet to give to the network.
    actions: Vec<NetAction>,
    has_settled: bool,
}

impl HttpClient {
    /// `subscription` is the event stream's index in the history. It also picks the first broker, which
    /// spreads the clients over the nodes.
    pub fn new(name: String, spec: &scenario::HttpClient, subscription: usize) -> Self {
        Self {
            name,
            spec: spec.clone(),
            subscription,
            broker: subscription,
            last_link: 0,
            post: None,
            posts_at: Duration::ZERO,
            stream: None,
            streams_at: Duration::ZERO,
            last_event_id: None,
            actions: Vec::new(),
            has_settled: false,
        }
    }

    /// Whether the client has nothing left to post, and awaits no response.
    pub fn has_settled(&self) -> bool {
        self.has_settled
    }

    /// Handles what has arrived, makes the requests that are due, and sends them.
    pub fn take_turn(
        &mut self,
        host: HostId,
        inputs: &mut VecDeque<Input>,
        env: &mut Environment<'_>,
    ) -> Turn {
        for event in inputs.drain(..).map(Input::into_net_event) {
            if let Some(stream) = &mut self.stream {
                stream.handle_net(&event, &mut self.actions, env.now());
            }
            if let Some((post, _)) = &mut self.post {
                post.handle_net(&event, &mut self.actions, env.now());
            }
        }
        self.read_stream(env);
        self.finish_post(env);
        self.start_post(env);
        self.has_settled = env.now() >= env.publishing_span().end && self.post.is_none();
        for action in self.actions.drain(..) {
            env.perform(host, action);
        }
        let wake_at = self.next_timer(env.publishing_span().end);
        Turn { cpu_time: SHORTEST_TURN, outcome: TurnOutcome::Waiting { wake_at } }
    }

    /// When a request next times out or is due.
    fn next_timer(&self, publishing_ends_at: Duration) -> Duration {
        let posts_at = match &self.post {
            Some((post, _)) => post.due,
            None if self.has_settled => Duration::MAX,
            None => self.posts_at.min(publishing_ends_at),
        };
        posts_at.min(self.stream.as_ref().map_or(self.streams_at, |stream| stream.due))
    }

    /// Dials the present broker. The request is written once the connection opens.
    fn send(&mut self, request: Request, env: &Environment<'_>) -> Exchange {
        self.last_link += 1;
        let link = LinkId::Dialled(self.last_link);
        self.actions
            .push(NetAction::Dial { link, address: name_of(self.broker % env.scenario.nodes) });
        Exchange {
            link,
            unsent: Some(request),
            input: String::new(),
            response: None,
            is_closed: false,
            due: env.now() + MAX_SILENCE,
        }
    }

    fn close(&mut self, exchange: &Exchange) {
        self.actions.push(NetAction::Close { link: exchange.link, reason: String::new() });
    }

    /// Records the outcome of the post in flight, if it has a response or has failed.
    fn finish_post(&mut self, env: &mut Environment<'_>) {
        let is_finished =
            |(post, _): &mut (Exchange, usize)| post.response.is_some() || post.is_over(env.now());
        let Some((post, id)) = self.post.take_if(is_finished) else { return };
        self.close(&post);
        let outcome = match post.response {
            Some(Response::Done(stamp)) => Ok(stamp),
            Some(Response::TryAgain(why)) => Err(Error::Unreachable(why)),
            Some(Response::Unknown(why)) => Err(Error::OutcomeUnknown(why)),
            Some(Response::Refused(why)) => Err(Error::Refused(why)),
            None if post.unsent.is_some() => Err(Error::Unreachable("no connection".into())),
            None => Err(Error::OutcomeUnknown("no response".into())),
        };
        if outcome.is_err() {
            self.broker += 1;
        }
        // A sample's age counts from when a broker has it. With no response, that may be as
        // late as the end of the faults.
        env.history.published[id].last_at = match outcome {
            Err(Error::OutcomeUnknown(_)) => {
                env.scenario_time().max(env.scenario.duration.0 + MAX_SILENCE)
            }
            _ => env.scenario_time(),
        };
        env.history.settle(id, outcome, env.scenario_time());
    }

    /// Posts a new sample, if one is due and no post is in flight.
    fn start_post(&mut self, env: &mut Environment<'_>) {
        if self.post.is_some() || env.now() < self.posts_at {
            return;
        }
        self.posts_at = env.now() + Duration::from_secs_f64(1.0 / self.spec.rate);
        // The other publishers begin once the scenario's policies are in force.
        if !env.publishing_span().contains(&env.now()) || env.history.published.is_empty() {
            return;
        }
        // Posts have no order among themselves, so each counts as a publisher of its own.
        let scenario::HttpClient { topics, retain, .. } = self.spec.clone();
        let spec = Publisher { topics, retain, ..Publisher::default() };
        let publisher = env.history.add_publisher(self.name.clone(), &spec, None, env.scenario);
        let time = env.scenario_time();
        let id = env.history.publish(publisher, &mut env.random, time);
        let sample = &env.history.published[id];
        let request =
            Request::Post { topic: sample.topic.clone(), payload: sample.payload(id), retain };
        self.post = Some((self.send(request, env), id));
    }

    /// Handles the stream's whole events, and opens a new stream once the last has failed.
    fn read_stream(&mut self, env: &mut Environment<'_>) {
        while let Some(event) = self.stream.as_mut().and_then(|stream| stream.take_through("\n\n"))
        {
            self.handle_event(&event, env);
        }
        let has_failed =
            |stream: &Exchange| !matches!(stream.response, None | Some(Response::Done(_)));
        if let Some(stream) =
            self.stream.take_if(|stream| has_failed(stream) || stream.is_over(env.now()))
        {
            self.close(&stream);
            let time = env.scenario_time();
            let subscription = &mut env.history.subscriptions[self.subscription];
            if let Some(Response::Refused(why)) = stream.response {
                subscription.ended = Some(Err(Error::Refused(why)));
            }
            subscription.incarnation += 1;
            subscription.failovers.push(time);
            self.broker += 1;
            self.streams_at = env.now() + REDIAL_DELAY;
        }
        if self.stream.is_none() && env.now() >= self.streams_at {
            let last_event_id = self.last_event_id.as_ref().map(Cursor::to_string);
            let request = Request::Stream { patterns: self.spec.patterns.clone(), last_event_id };
            self.stream = Some(self.send(request, env));
        }
    }

    /// Records one server-sent event. An event with no `event` field is a sample.
    fn handle_event(&mut self, event: &str, env: &mut Environment<'_>) {
        let field =
            |name: &str| event.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        if let Some(id) = field("id") {
            self.last_event_id = Some(id.parse().expect("an event's id is a cursor"));
        }
        let Some(data) = field("data") else { return };
        let data: Value = serde_json::from_str(data).expect("an event is JSON");
        let time = env.scenario_time();
        let subscription = &mut env.history.subscriptions[self.subscription];
        match field("event") {
            None => self.handle_sample(parse(&data), env),
            Some("subscribed") => subscription.record_event(&Event::Subscribed, time),
            Some("skipped") => {
                *subscription.skipped.entry(parse(&data["reason"])).or_default() +=
                    parse::<u64>(&data["count"])
            }
            Some("gap") => {
                let span = ["from", "to"]
                    .map(|end| parse::<String>(&data[end]).parse().expect("a gap has times"));
                subscription.gaps.push(Gap::new(parse(&data["reason"]), span.into()));
            }
            Some("failed") => {
                subscription.ended = Some(Err(Error::Failed(parse(&data["message"]))))
            }
            Some(_) => {}
        }
    }

    /// Records a sample from the event stream as delivered, and at once as executed.
    fn handle_sample(&mut self, sample: SampleEvent, env: &mut Environment<'_>) {
        let SampleEvent { topic, stamp, reliability, order, priority, attributes, payload } =
            sample;
        let payload = attributes[PublishedSample::CLEARS].as_str().unwrap_or(&payload);
        let stamp = stamp.map(|stamp| stamp.parse().expect("the stamp is well formed"));
        let granted = Granted { reliability, order, priority };
        let time = env.scenario_time();
        let id = env.history.deliver(
            self.subscription,
            (&topic, payload.as_bytes()),
            stamp,
            granted,
            time,
        );
        let cursor = || self.last_event_id.clone().expect("a sample's event has an id");
        env.history.subscriptions[self.subscription].execute(id, &mut env.random, cursor);
    }
}

fn parse<T: for<'de> Deserialize<'de>>(value: &Value) -> T {
    T::deserialize(value).expect("an event has the documented fields")
}
