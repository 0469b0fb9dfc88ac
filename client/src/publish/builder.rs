//! [`Client::publish`] and its builder, which hands one sample to the client's core.

use std::borrow::Cow;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tidings_client_core::{Core, Draft, KeyedOptions, Written, client_closed};
use tidings_protocol::keyed::Write;
use tidings_protocol::wire::{ControlRequest, ControlResponse};
use tidings_protocol::{
    Attributes, Flow, Moment, Order, Priority, Reliability, Retention, Stamp, Timestamp, Value,
};

use super::receipt::{Awaited, Receipt};
use super::write::{DEFAULT_TIMEOUT, queue_write};
use crate::client::BoxFuture;
use crate::driver::{Handle, PendingRequest};
use crate::{Client, Error, Event, Sample};

/// The options of a sample that has none.
static NO_KEYED_OPTIONS: KeyedOptions = KeyedOptions::NONE;

impl Client {
    /// Publishes one sample to `topic`. Set its payload and QoS, then `.await`.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let alarm = client.publish("alarms/fire").payload("get out").priority(Priority::HIGHEST);
    /// let stamp = alarm.lifespan(Duration::from_secs(30)).await?;
    /// # Ok(()) }
    /// ```
    pub fn publish<'a>(&'a self, topic: impl Into<Cow<'a, str>>) -> Publish<'a> {
        Publish::new(self, topic.into())
    }
}

/// One sample and its QoS.
///
/// Awaiting it gives the stamp once the sample is stored. A best-effort sample has no stamp, and
/// gives `None` once its broker has it. A schedule gives `None` once it is stored. To keep many samples
/// in flight, use [`send`](Self::send).
///
/// A sample with an [id](Self::id), a [condition](Self::if_last) or a [schedule](Self::delay) cannot be
/// best-effort or have a [`sequence`](Self::sequence). It keeps its order among the others of that kind on
/// its topic, and comes after all that had been acknowledged to this client.
#[derive(Debug)]
#[must_use = "nothing is published until it is awaited or sent"]
pub struct Publish<'a> {
    client: &'a Client,
    topic: Cow<'a, str>,
    payload: Cow<'a, [u8]>,
    attributes: Attributes,
    reliability: Reliability,
    order: Option<Order>,
    priority: Priority,
    sequence: Option<u64>,
    retention: Retention,
    lifespan: Option<Duration>,
    timeout: Duration,
    /// `None` for an ordinary sample.
    keyed: Option<Box<KeyedOptions>>,
}

impl<'a> Publish<'a> {
    fn new(client: &'a Client, topic: Cow<'a, str>) -> Self {
        Self {
            client,
            topic,
            payload: Cow::default(),
            attributes: Attributes::default(),
            reliability: Reliability::default(),
            order: None,
            priority: Priority::default(),
            sequence: None,
            retention: Retention::None,
            lifespan: None,
            timeout: DEFAULT_TIMEOUT,
            keyed: None,
        }
    }

    /// Sets the payload to any bytes. The default is an empty payload.
    pub fn payload(mut self, payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.payload = Cow::Borrowed(payload.as_ref());
        self
    }

    /// Sets the payload to a value as JSON, whose fields filters can then name.
    pub fn json(mut self, value: &impl Serialize) -> Result<Self, Error> {
        let json = serde_json::to_vec(value);
        self.payload =
            json.map_err(|error| Error::Invalid(format!("bad payload: {error}")))?.into();
        Ok(self)
    }

    /// Adds a named value beside the payload. Filters look at attributes before they look in the
    /// payload.
    pub fn attribute(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.attributes.insert(name, value);
        self
    }

    /// The payload's media type, which MQTT 5 receivers get as its content type.
    pub fn content_type(self, media_type: impl Into<String>) -> Self {
        self.attribute(Attributes::CONTENT_TYPE, media_type.into())
    }

    /// Bytes that a reply will carry too, which MQTT 5 receivers get as correlation data.
    pub fn correlation(mut self, data: impl AsRef<[u8]>) -> Self {
        self.attributes.set_correlation(data.as_ref());
        self
    }

    /// The reliability that the sample offers. The default is exactly once.
    pub fn reliability(mut self, reliability: Reliability) -> Self {
        self.reliability = reliability;
        self
    }

    /// The order that the sample offers. The default is the most that its reliability allows.
    pub fn order(mut self, order: Order) -> Self {
        self.order = Some(order);
        self
    }

    /// How urgent the sample is. It passes waiting samples of lower priority. The default is 4.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// The sample is not delivered once this long has passed since it was sent or awaited.
    pub fn lifespan(mut self, lifespan: Duration) -> Self {
        self.lifespan = Some(lifespan);
        self
    }

    /// Makes the sample its topic's current value, which is kept until it is replaced or expires.
    /// An empty payload clears the value. Even a best-effort sample then has a stored copy, and its
    /// stamp.
    pub fn retain(mut self) -> Self {
        self.retention = Retention::Retained;
        self
    }

    /// The number that the sample is meant to have in its flow, from 1, for a [named
    /// publisher](crate::Connect::publisher) that retries. If an earlier holder of the name stored
    /// that number, nothing is published and the outcome is `None`. If that holder stored other
    /// content under it, the sample is refused. See also [`Client::uncompared_repeats`].
    pub fn sequence(mut self, sequence: u64) -> Self {
        self.sequence = Some(sequence);
        self
    }

    /// The sample is stored once for its topic, whichever client or broker repeats it within 10 minutes, or
    /// the time that a [policy](crate::Policy) sets. A repeat gives the first stamp. Other content under the
    /// same id is an [`Error::Conflict`].
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let written = client.publish("payments").payload("9.99").id("payment-42").written().await?;
    /// println!("a repeat: {}", written.is_duplicate);
    /// # Ok(()) }
    /// ```
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.keyed.get_or_insert_default().id = Some(id.into());
        self
    }

    /// Stores the sample only if the topic's last conditional write has this stamp, or with `None` if there
    /// has been none. Otherwise the error is an [`Error::Conflict`], with the stamp that it has.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let opened = client.publish("accounts/7").payload("opened").if_last(None).await?;
    /// client.publish("accounts/7").payload("deposited 10").if_last(opened).await?;
    /// # Ok(()) }
    /// ```
    pub fn if_last(mut self, stamp: Option<Stamp>) -> Self {
        self.keyed.get_or_insert_default().if_last = Some(stamp);
        self
    }

    /// Has the cluster publish the sample this much later: exactly once, and never early. The sample is
    /// stamped then, and its lifespan starts then.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let half_an_hour = std::time::Duration::from_secs(1800);
    /// client.publish("reminders/42").payload("cart").delay(half_an_hour).schedule("cart-42").await?;
    /// # Ok(()) }
    /// ```
    pub fn delay(mut self, delay: Duration) -> Self {
        self.keyed.get_or_insert_default().delay = Some(delay);
        self
    }

    /// Like [`delay`](Self::delay), but at this [cluster time](Client::time), or at once if that has passed.
    pub fn deliver_at(mut self, time: impl Into<Timestamp>) -> Self {
        self.keyed.get_or_insert_default().deliver_at = Some(time.into());
        self
    }

    /// Has the cluster publish the sample at each time that a cron line names, until the schedule is
    /// [cancelled](Client::cancel_schedule). The line has five fields, or six that begin with the second.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let report = client.publish("reports/daily").cron("0 6 * * *").time_zone("Europe/Berlin");
    /// report.schedule("daily").await?;
    /// # Ok(()) }
    /// ```
    pub fn cron(mut self, line: impl Into<String>) -> Self {
        self.keyed.get_or_insert_default().cron = Some(line.into());
        self
    }

    /// The time zone of the [cron line](Self::cron), such as `Europe/Berlin`. The default is UTC.
    pub fn time_zone(mut self, name: impl Into<String>) -> Self {
        self.keyed.get_or_insert_default().time_zone = Some(name.into());
        self
    }

    /// Names the schedule, which replaces any pending one of that name. Without this, a name is made up,
    /// and [`written`](Self::written) gives it.
    pub fn schedule(mut self, name: impl Into<String>) -> Self {
        self.keyed.get_or_insert_default().schedule = Some(name.into());
        self
    }

    /// How long to wait for room in the buffer and for the outcome, together. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        self.client.handle()
    }

    pub(crate) fn is_schedule(&self) -> bool {
        self.keyed.as_deref().is_some_and(KeyedOptions::is_schedule)
    }

    fn draft(&self) -> Result<Draft<'_>, Error> {
        let flow = Flow::new(self.reliability, self.order, self.priority)?;
        if self.lifespan == Some(Duration::ZERO) {
            return Err(Error::Refused("a lifespan must be above zero".into()));
        }
        Ok(Draft {
            topic: &self.topic,
            attributes: &self.attributes,
            payload: &self.payload,
            flow,
            lifespan: self.lifespan,
            retention: self.retention,
            sequence: self.sequence,
        })
    }

    /// The sample as a keyed write.
    pub(crate) fn to_write(&self) -> Result<Write<'_>, Error> {
        let (draft, options) = (self.draft()?, self.keyed.as_deref().unwrap_or(&NO_KEYED_OPTIONS));
        self.handle().with_core(|core| {
            options.to_write(&draft, core.limits(), core.grant(), tidings_auth::random)
        })
    }

    /// Publishes as awaiting does, and gives the details: whether the sample was a duplicate, and the name
    /// and due time of a schedule.
    pub async fn written(self) -> Result<Written, Error> {
        self.send().await?.written().await
    }

    /// Queues the sample, waiting only if the buffer of its priority is full or the user is over
    /// its rate. The library keeps trying to publish it while the client lives, even if the receipt
    /// is dropped.
    ///
    /// If this call is cancelled, the sample is not published.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut receipts = Vec::new();
    /// for number in 0..1000 {
    ///     receipts.push(client.publish("numbers").json(&number)?.send().await?);
    /// }
    /// for receipt in receipts {
    ///     receipt.await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn send(self) -> Result<Receipt, Error> {
        let handle = self.client.handle();
        if self.keyed.is_some() {
            // The box keeps the future of an ordinary sample small.
            let queued = async { queue_write(handle, &self.to_write()?, self.timeout).await };
            return Box::pin(queued).await;
        }
        let draft = self.draft()?;
        // A loop of sends that never wait must not keep the driver's task from running.
        tokio::task::coop::consume_budget().await;
        let called_at = handle.now();
        let publish = |core: &mut Core, now: Moment| {
            // Time spent waiting for room counts against the lifespan.
            let lifespan = draft.lifespan.map(|lifespan| lifespan.saturating_sub(now - called_at));
            core.publish(Draft { lifespan, ..draft }, now)
        };
        let ticket = match handle.try_publish(|core| publish(core, called_at)) {
            Some(result) => result?,
            None => {
                let queued = handle.publish_when_ready(|core| publish(core, handle.now()));
                // The box keeps the future small for the usual case, in which nothing waits.
                match Box::pin(tokio::time::timeout(self.timeout, queued)).await {
                    Ok(result) => result?,
                    Err(_) => return Err(self.never_queued_error()),
                }
            }
        };
        Ok(Receipt::new(handle.clone(), Awaited::Sample(ticket), called_at + self.timeout))
    }

    /// The error for a sample that could not even be queued before the timeout.
    fn never_queued_error(&self) -> Error {
        let handle = self.client.handle();
        let right = handle.with_core(|core| core.grant().check_publish(&self.topic, self.priority));
        let cause = match right {
            Ok(()) => "the buffer stayed full, or the user stayed over its rate".into(),
            Err(refusal) => refusal.into_reason(),
        };
        Error::Unreachable(format!("not stored: {cause}"))
    }

    /// Publishes the sample as a request, and waits until the timeout for the first reply.
    ///
    /// If no subscription's patterns match the topic, the call fails at once and publishes nothing.
    /// A request with no lifespan of its own expires with its timeout. It may have a
    /// [condition](Self::if_last), but no id and no schedule.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let answer = client.publish("shout").payload("hello").request().await?;
    /// # Ok(()) }
    /// ```
    pub async fn request(mut self) -> Result<Sample, Error> {
        if self.is_schedule() {
            return Err(Error::Invalid(
                "a request cannot be scheduled, since it waits for its reply now".into(),
            ));
        }
        if self.keyed.as_ref().is_some_and(|keyed| keyed.id.is_some()) {
            return Err(Error::Invalid(
                "a request cannot have an id, since a repeat would get no reply; put the id in an attribute, for the replier to check".into(),
            ));
        }
        let Self { client, timeout, .. } = self;
        let topic = self.topic.to_string();
        self.lifespan.get_or_insert(timeout);
        let mut is_published = false;
        let exchange = async {
            let handle = client.handle();
            handle.with_core(|core| core.check_topic(&topic))?;
            let reply_to =
                handle.with_core(|core| core.grant().reply_topic(tidings_auth::random()));
            // The probe for listeners and the subscription to the reply travel together.
            let probe =
                PendingRequest::start(handle, ControlRequest::Probe { topic: topic.clone() });
            let mut replies = client.subscribe(&reply_to).timeout(Duration::MAX).await?;
            if probe.response().await? != ControlResponse::HasSubscribers(true) {
                return Err(Error::Unreachable(format!("nobody is listening on {topic:?}")));
            }
            is_published = true;
            self.attribute(Attributes::REPLY_TO, reply_to).await?;
            loop {
                if let Event::Sample(reply) = replies.next().await.ok_or_else(client_closed)?? {
                    return Ok(reply);
                }
            }
        };
        let result = tokio::time::timeout(timeout, exchange).await;
        match result {
            Ok(result) => result,
            Err(_) if is_published => Err(Error::OutcomeUnknown("no reply came in time".into())),
            Err(_) => Err(Error::Unreachable("no broker took the request in time".into())),
        }
    }
}

impl<'a> IntoFuture for Publish<'a> {
    type Output = Result<Option<Stamp>, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.send().await?.await })
    }
}
