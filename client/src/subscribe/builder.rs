//! [`Client::subscribe`] and its builder, which checks the options and opens a [`Subscription`].

use std::future::IntoFuture;
use std::time::Duration;

use tidings_client_core::{Request, client_closed};
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Backoff, Start, Until, parse_interest};
use tidings_protocol::{Limits, Order, Pick, Reliability, Timestamp, Value};

use super::group_options::GroupOptions;
use super::subscription::Subscription;
use crate::client::BoxFuture;
use crate::{After, Client, Error, Event};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Whether `topic` matches `pattern`. An invalid pattern matches nothing.
pub fn matches(pattern: &str, topic: &str) -> bool {
    Pattern::parse(pattern, &Limits::CEILING).is_ok_and(|pattern| pattern.matches(topic))
}

impl Client {
    /// Subscribes to the topics that match `pattern`. Set options, then `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut past = client.subscribe("quakes/#").since(Timestamp::START).until_now().await?;
    /// while let Some(event) = past.next().await {
    ///     match event? {
    ///         Event::Sample(sample) => println!("{}", sample.topic()),
    ///         news => eprintln!("{news}"),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn subscribe(&self, pattern: impl Into<String>) -> Subscribe<'_> {
        Subscribe::new(self, Some(pattern.into()), None)
    }

    /// Subscribes to a channel. Give its [parameters](Subscribe::param) and any options, then
    /// `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let strong = client.channel("strong").param("net", "ak").param("least", 4.5).await?;
    /// # Ok(()) }
    /// ```
    pub fn channel(&self, name: impl Into<String>) -> Subscribe<'_> {
        Subscribe::new(self, None, Some(name.into()))
    }
}

/// The options of [`Client::subscribe`].
///
/// Awaiting it gives the subscription once it is confirmed. From then on it gets every matching
/// reliable sample that is published.
#[derive(Debug)]
#[must_use = "nothing happens until it is awaited or opened"]
pub struct Subscribe<'a> {
    client: &'a Client,
    request: Request,
    filters: Vec<String>,
    /// How many of the options that choose a start have been set. More than one is an error.
    start_options: u8,
    explicit_ack: bool,
    timeout: Duration,
    group_options: GroupOptions,
}

impl<'a> Subscribe<'a> {
    fn new(client: &'a Client, pattern: Option<String>, channel: Option<String>) -> Self {
        let mut request = Request::new(Vec::from_iter(pattern));
        request.scope.channel = channel;
        Self {
            client,
            request,
            filters: Vec::new(),
            start_options: 0,
            explicit_ack: false,
            timeout: DEFAULT_TIMEOUT,
            group_options: GroupOptions::default(),
        }
    }

    /// Sets where the subscription starts, and counts the call so that `open` can refuse conflicting
    /// starts.
    fn start_at(mut self, start: Start) -> Self {
        self.request.start = start;
        self.start_options = self.start_options.saturating_add(1);
        self
    }

    /// Adds a pattern. A sample that matches several arrives once.
    pub fn pattern(mut self, pattern: impl Into<String>) -> Self {
        self.request.scope.patterns.push(pattern.into());
        self
    }

    /// Takes only the samples that pass a filter, such as `mag >= 4.5 AND net = 'ak'`. If several
    /// filters are given, a sample must pass them all.
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    /// Gives a value to one of the channel's parameters.
    pub fn param(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.request.scope.params.insert(name.into(), value.into());
        self
    }

    /// The most reliability that is wanted. Under best-effort, a subscriber that cannot keep up
    /// skips samples, with a count, where it would otherwise read them from history.
    pub fn reliability(mut self, reliability: Reliability) -> Self {
        self.request.qos.reliability = Some(reliability);
        self
    }

    /// The most order that is wanted. The default is publisher order.
    pub fn order(mut self, order: Order) -> Self {
        self.request.qos.order = Some(order);
        self
    }

    /// Withholds, with a count, samples that offer less reliability or order than was set here.
    pub fn strict(mut self) -> Self {
        self.request.qos.strict = true;
        self
    }

    /// Skips, with a count, samples that were published longer ago than this.
    pub fn freshness(mut self, freshness: Duration) -> Self {
        self.request.qos.freshness = Some(freshness);
        self
    }

    /// Yields [`Event::DeadlineMissed`] when a topic that was seen stays silent this long.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.request.qos.deadline = Some(deadline);
        self
    }

    /// Delivers at most one sample for each topic in this time. The newest wins, and the last is
    /// never lost.
    pub fn min_interval(mut self, interval: Duration) -> Self {
        self.request.qos.min_interval = Some(interval);
        self
    }

    /// When behind, skips to the newest sample of each topic that has been received.
    pub fn latest_only(mut self) -> Self {
        self.request.qos.latest_only = true;
        self
    }

    /// Asks that this share of samples, such as 0.99, arrive within `bound` of their publish call.
    /// The subscription is refused if measured delays are longer, and yields
    /// [`Event::BudgetBroken`] if they become so.
    pub fn latency_budget(mut self, bound: Duration, probability: f64) -> Self {
        self.request.qos.latency_budget = Some((bound, probability));
        self
    }

    /// Begins with the history stamped at or after `time`. [`Timestamp::START`] is all of it.
    pub fn since(self, time: impl Into<Timestamp>) -> Self {
        self.start_at(Start::Since(time.into()))
    }

    /// Begins with the history after a cursor or a stamp.
    pub fn after(mut self, place: impl Into<After>) -> Self {
        self.request.resume_after(place.into());
        self.start_options = self.start_options.saturating_add(1);
        self
    }

    /// Begins with the last `count` samples of each topic, of which a retained value counts as one. Any
    /// filter is applied to those samples.
    pub fn last(self, count: u32) -> Self {
        self.start_at(Start::Select(Pick::Last(count)))
    }

    /// Begins with the retained value of each topic that has one.
    pub fn retained(self) -> Self {
        self.start_at(Start::Select(Pick::Retained))
    }

    /// Makes it a durable subscription: the cluster keeps the cursor under this name, and any
    /// earlier holder of the name is fenced. A start applies only if the name is new. Samples must
    /// be [acknowledged](crate::Sample::ack).
    pub fn durable(mut self, name: impl Into<String>) -> Self {
        self.group_options.durable = Some(name.into());
        self
    }

    /// Joins a shared group, in which each sample goes to one member, at least once.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let jobs = client.subscribe("jobs/#").group("workers").key("customer.id").await?;
    /// # Ok(()) }
    /// ```
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group_options.group = Some(name.into());
        self
    }

    /// In a shared group, samples with the same value of this field go to one member, one at a time
    /// and in order. The field is named as in a filter, such as `customer.id` or `$topic`. Samples
    /// that lack the field share one key.
    pub fn key(mut self, field: impl Into<String>) -> Self {
        self.group_options.key = Some(field.into());
        self
    }

    /// After this many attempts, a shared group moves a sample to `$dead/GROUP`. The default is 5.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.group_options.max_attempts = Some(attempts);
        self
    }

    /// How long a member of a shared group may spend on one sample before the group takes it back.
    /// The default is 30 s.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.group_options.ack_timeout = Some(timeout);
        self
    }

    /// How long a shared group waits before it tries a sample again, after the first failure, the
    /// second, and so on. The last step repeats, and jitter adds up to a fifth. The default is 1 s,
    /// 5 s, 15 s and 40 s. Meanwhile only later samples of the same [key](Self::key) wait.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let steps = [1, 10, 60].map(std::time::Duration::from_secs);
    /// let jobs = client.subscribe("jobs/#").group("workers").backoff(steps).await?;
    /// # Ok(()) }
    /// ```
    pub fn backoff(mut self, steps: impl IntoIterator<Item = Duration>) -> Self {
        self.group_options.backoff = Some(Backoff::new(steps));
        self
    }

    /// Joins a standby group, in which one member is [active](Event::Active) and receives.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let orders = client.subscribe("orders/#").standby("matcher").hot().await?;
    /// # Ok(()) }
    /// ```
    pub fn standby(mut self, name: impl Into<String>) -> Self {
        self.group_options.standby = Some(name.into());
        self
    }

    /// Receives while on standby too, [marked as such](crate::Sample::is_standby). Once active, the
    /// member gets again whatever the last active member had not acknowledged.
    pub fn hot(mut self) -> Self {
        self.group_options.hot = true;
        self
    }

    /// Joins a standby group with this [preference](Subscription::set_preference).
    pub fn preference(mut self, preference: u8) -> Self {
        self.group_options.preference = Some(preference);
        self
    }

    /// Gives a member of a standby group an id of up to 255 bytes. It then gets [`Event::Ranked`], with
    /// its place among the ids of the live members. Processes that stand by for several groups under one
    /// id each can thus share those groups out.
    pub fn member_id(mut self, id: impl Into<String>) -> Self {
        self.group_options.member_id = Some(id.into());
        self
    }

    /// Changes the patterns, filter, order or options of the durable subscription or group if they
    /// differ, which is otherwise refused.
    /// The cursor is kept, and other members are fenced.
    pub fn update(mut self) -> Self {
        self.group_options.update = true;
        self
    }

    /// Ends after the samples stamped at or before `time`, which may lie ahead.
    pub fn until(mut self, time: impl Into<Timestamp>) -> Self {
        self.request.until = Until::Time(time.into());
        self
    }

    /// Ends after the samples that were acknowledged before this request.
    pub fn until_now(mut self) -> Self {
        self.request.until = Until::Now;
        self
    }

    /// A sample is executed when [`Sample::ack`](crate::Sample::ack) says so, rather than when the
    /// next is asked for.
    pub fn explicit_ack(mut self) -> Self {
        self.explicit_ack = true;
        self
    }

    /// Delivery pauses while this many samples are unacknowledged. The default is 4,096, or 64 in a
    /// shared group. With `min_interval` or `latest_only` it is 65,536, since each topic's waiting
    /// sample counts too.
    pub fn max_unacked(mut self, count: usize) -> Self {
        self.request.max_unacked = Some(count);
        self
    }

    /// How many bytes of each priority the broker may send ahead. The default is 4 MiB.
    pub fn window_bytes(mut self, bytes: u32) -> Self {
        self.request.window_bytes = bytes;
        self
    }

    /// How long awaiting the builder waits for the confirmation. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The filters as one expression. Each is parsed alone first, so that one with unbalanced
    /// brackets cannot change the meaning of another.
    fn joined_filters(&mut self) -> Result<Option<String>, Error> {
        if self.filters.len() <= 1 {
            return Ok(self.filters.pop());
        }
        let limits = self.client.handle().with_core(|core| *core.limits());
        for filter in &self.filters {
            parse_interest(&["#".into()], Some(filter), &limits)?;
        }
        Ok(Some(format!("({})", self.filters.join(") AND ("))))
    }

    /// Sends the request without waiting. The subscription then yields [`Event::Subscribed`], and
    /// before that any reason why it must wait.
    pub fn open(mut self) -> Result<Subscription, Error> {
        if self.start_options > 1 {
            return Err(Error::Invalid(
                "a subscription takes one of since(), after(), last() and retained()".into(),
            ));
        }
        self.request.scope.filter = self.joined_filters()?;
        let granted = self.group_options.granted_qos(self.request.qos);
        let preference = self.group_options.preference;
        let member_id = self.group_options.member_id.clone();
        self.request.membership = self.group_options.into_membership(&self.request.qos)?;
        let explicit_ack = self.explicit_ack || self.request.membership.is_some();
        let subscription =
            Subscription::open(self.client.handle(), self.request, granted, explicit_ack)?;
        if let Some(preference) = preference {
            subscription.set_preference(preference)?;
        }
        if let Some(member_id) = member_id {
            subscription.set_member_id(member_id)?;
        }
        Ok(subscription)
    }

    /// Opens the subscription and waits for its confirmation. If that does not come in time, the
    /// last event before the timeout is given as the cause.
    async fn open_and_confirm(self) -> Result<Subscription, Error> {
        let timeout = self.timeout;
        let mut subscription = self.open()?;
        let mut cause = "no broker answered".to_owned();
        let confirmed = async {
            loop {
                match subscription.next().await.ok_or_else(client_closed)?? {
                    Event::Subscribed => return Ok(()),
                    event => cause = event.to_string(),
                }
            }
        };
        match tokio::time::timeout(timeout, confirmed).await {
            Ok(confirmed) => confirmed.map(|()| subscription),
            Err(_) => Err(Error::Unreachable(format!("not subscribed in time: {cause}"))),
        }
    }
}

impl<'a> IntoFuture for Subscribe<'a> {
    type Output = Result<Subscription, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.open_and_confirm())
    }
}
