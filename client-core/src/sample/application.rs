//! The public [`Sample`] type, which the application reads and acknowledges.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tidings_protocol::wire::{Retry, WorkRefusal};
use tidings_protocol::{
    Attributes, CursorToken as Cursor, Order, Priority, PublisherId, Reliability, Retention, Stamp,
    SubscriptionId, Timestamp, decode_attributes,
};

use super::acknowledger::Acknowledger;
use super::received::{Delivered, MemberRole};
use crate::error::Error;

/// Gives a sample back to its shared group without using up one of its attempts. It is for a member
/// that is about to leave, and could not begin the sample.
pub fn return_unstarted(sample: &Sample) {
    if let Some((client, id)) = &sample.subscription {
        client.return_unstarted(*id, &sample.delivered);
    }
}

/// A delivered sample. It shares the memory of the batch that it came in.
#[derive(Clone, Debug)]
pub struct Sample {
    delivered: Delivered,
    /// Where acknowledgements go. `None` if the subscription acknowledges by itself.
    subscription: Option<(Arc<dyn Acknowledger>, SubscriptionId)>,
}

impl Delivered {
    /// Wraps the delivery for the application. `subscription` is where acknowledgements go, and is
    /// given only under explicit acknowledgement.
    pub fn into_sample(
        self,
        subscription: Option<(Arc<dyn Acknowledger>, SubscriptionId)>,
    ) -> Sample {
        Sample::new(self, subscription)
    }
}

impl From<Sample> for Delivered {
    fn from(sample: Sample) -> Delivered {
        sample.delivered
    }
}

impl AsRef<Delivered> for Sample {
    fn as_ref(&self) -> &Delivered {
        &self.delivered
    }
}

impl Sample {
    fn new(
        delivered: Delivered,
        subscription: Option<(Arc<dyn Acknowledger>, SubscriptionId)>,
    ) -> Self {
        Self { delivered, subscription }
    }

    /// The topic that the sample was published to.
    pub fn topic(&self) -> &str {
        self.delivered.record().topic
    }

    /// The bytes that were published.
    pub fn payload(&self) -> &[u8] {
        self.delivered.payload()
    }

    /// Reads the payload as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(self.payload())
            .map_err(|error| Error::Invalid(format!("bad payload on {:?}: {error}", self.topic())))
    }

    /// Decodes the named values that were published beside the payload.
    pub fn attributes(&self) -> Attributes {
        decode_attributes(self.delivered.record().attributes).unwrap_or_default()
    }

    /// When and in which lane the sample was stored. `None` for a sample that was published
    /// best-effort.
    pub fn stamp(&self) -> Option<Stamp> {
        self.delivered.stamp
    }

    /// The id of the publisher that sent the sample.
    pub fn publisher(&self) -> PublisherId {
        self.delivered.publisher
    }

    /// The sample's number, from 1, among its publisher's samples of the same reliability, order
    /// and priority.
    pub fn sequence(&self) -> u64 {
        self.delivered.sequence
    }

    /// The weaker of the reliability that the sample offered and that the subscription requested.
    pub fn reliability(&self) -> Reliability {
        self.delivered.reliability
    }

    /// The weaker of the order that the sample offered and that the subscription requested.
    pub fn order(&self) -> Order {
        self.delivered.order
    }

    /// The priority that the sample was published with.
    pub fn priority(&self) -> Priority {
        self.delivered.priority
    }

    /// The cluster time at which the sample's lifespan ends. `None` if it has no lifespan.
    pub fn expiry(&self) -> Option<Timestamp> {
        let sample = &self.delivered;
        sample.can_expire.then(|| sample.record().expiry(sample.origin))
    }

    /// The cursor as it will be once this sample is done: it covers this sample, and all that had
    /// been acknowledged when this sample was delivered.
    ///
    /// A side effect happens exactly once only if it is saved in one transaction with this cursor.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client, sample: Sample) -> Result<(), Error> {
    /// let saved = sample.cursor().to_string();
    /// // After a restart:
    /// let rest = client.subscribe("orders/#").after(saved.parse::<After>()?).await?;
    /// # Ok(()) }
    /// ```
    pub fn cursor(&self) -> Cursor {
        self.delivered.cursor().into()
    }

    /// Whether the sample was published as its topic's current value.
    pub fn is_retained(&self) -> bool {
        self.delivered.record().retention != Retention::None
    }

    /// Whether the sample is a dead letter that has been given back to this standby group. Its stamp is
    /// then that of the redrive.
    pub fn is_redriven(&self) -> bool {
        self.delivered.is_redriven
    }

    /// Whether the sample came to a standby group's member that receives while it is not active. Such a
    /// member should keep its state current and cause no side effects.
    pub fn is_standby(&self) -> bool {
        self.delivered.role == MemberRole::HotStandby
    }

    /// The fencing number of the durable subscription's holder, or of the standby group's active
    /// member.
    pub fn fence(&self) -> Option<u64> {
        if let MemberRole::Holder { fence } = self.delivered.role { Some(fence) } else { None }
    }

    /// In a shared group, which attempt at the sample this is, from 1. Any attempt may be a repeat.
    pub fn attempt(&self) -> Option<u32> {
        if let MemberRole::Worker { attempt, .. } = self.delivered.role {
            Some(attempt)
        } else {
            None
        }
    }

    /// Marks the sample as executed, in a durable subscription or group or under
    /// `Subscribe::explicit_ack`. Samples may be acknowledged in any order, and more than once.
    ///
    /// Where the cluster keeps the cursor, the call waits until the cursor has been saved, however
    /// long that takes. Cancelling the call does not take the acknowledgement back.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut pages = client.subscribe("alarms/#").durable("pager").await?;
    /// while let Some(event) = pages.next().await {
    ///     if let Event::Sample(alarm) = event? {
    ///         println!("{}", alarm.topic());
    ///         alarm.ack().await?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn ack(&self) -> Result<(), Error> {
        self.settle_and_confirm(None).await
    }

    /// Acknowledges the sample without waiting, which is much faster than awaiting each
    /// [`ack`](Self::ack). `Subscription::close` waits until all acknowledgements are saved.
    pub fn send_ack(&self) -> Result<(), Error> {
        let (client, id) = self.subscription()?;
        client.settle(*id, &self.delivered, None).map(drop)
    }

    /// Gives the sample back to its shared group for another attempt, after the group's back-off.
    /// After its last attempt it becomes a dead letter, with the first 256 characters of `reason`.
    /// The call waits until the cluster has saved the refusal.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(job: Sample) -> Result<(), Error> {
    /// match job.json::<u32>() {
    ///     Ok(_) => job.ack().await?,
    ///     Err(error) => job.refuse(error.to_string()).await?,
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn refuse(&self, reason: impl Into<String>) -> Result<(), Error> {
        self.refuse_with(&reason.into(), Retry::Backoff).await
    }

    /// Like [`refuse`](Self::refuse), but the next attempt comes after `delay`, which may be 7 days at
    /// most. This uses up an attempt too.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(job: Sample) -> Result<(), Error> {
    /// job.refuse_for("rate limited", std::time::Duration::from_secs(90)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn refuse_for(
        &self,
        reason: impl Into<String>,
        delay: Duration,
    ) -> Result<(), Error> {
        self.refuse_with(&reason.into(), Retry::After(delay)).await
    }

    /// Has the sample's shared group make it a dead letter now, whatever attempts it has left.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(job: Sample) -> Result<(), Error> {
    /// job.give_up("there is no such customer").await?;
    /// # Ok(()) }
    /// ```
    pub async fn give_up(&self, reason: impl Into<String>) -> Result<(), Error> {
        self.refuse_with(&reason.into(), Retry::Never).await
    }

    /// Restarts the ack timeout of a shared group's sample, and of those that this member was given
    /// after it. Call this well before the timeout runs out.
    ///
    /// [`Error::Refused`] means that the group has taken the sample back, so another member may be
    /// working on it.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(job: Sample) -> Result<(), Error> {
    /// for page in job.payload().chunks(4096) {
    ///     println!("rendering {} bytes", page.len());
    ///     job.still_working()?;
    /// }
    /// job.ack().await?;
    /// # Ok(()) }
    /// ```
    pub fn still_working(&self) -> Result<(), Error> {
        self.delivered.timed_ticket()?;
        let (client, id) = self.subscription()?;
        client.still_working(*id, &self.delivered)
    }

    async fn refuse_with(&self, reason: &str, retry: Retry) -> Result<(), Error> {
        self.delivered.check_refusal(retry)?;
        self.settle_and_confirm(Some(WorkRefusal::new(reason, retry))).await
    }

    /// The client and the subscription through which to acknowledge the sample. Fails if the
    /// subscription acknowledges by itself.
    fn subscription(&self) -> Result<&(Arc<dyn Acknowledger>, SubscriptionId), Error> {
        let problem = "the subscription acknowledges by itself; subscribe with explicit_ack()";
        self.subscription.as_ref().ok_or_else(|| Error::Invalid(problem.into()))
    }

    /// Acknowledges the sample, or refuses it if there is a `refusal`, and waits for the group
    /// coordinator's confirmation if one will come.
    async fn settle_and_confirm(&self, refusal: Option<WorkRefusal>) -> Result<(), Error> {
        let (client, id) = self.subscription()?;
        let pending = client.settle(*id, &self.delivered, refusal)?;
        match pending {
            Some(pending) => client.confirmation(*id, pending).await,
            None => Ok(()),
        }
    }
}
