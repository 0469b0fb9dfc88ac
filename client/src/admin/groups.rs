//! Listing, seeking, redriving and deleting durable subscriptions and groups.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_client_core::{GroupIntent, Membership, Request, unexpected_response};
use tidings_protocol::Requested;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, GroupKind, GroupRecord, Redriven, SavedState, Scope, Start,
};

use crate::{After, Client, Cursor, Error, Order, Subscription, Timestamp, Value};

/// A durable subscription or group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriptionInfo {
    /// The name under which subscribers join it.
    pub name: String,
    /// The user who created it.
    pub owner: String,
    /// How its samples are divided among its members.
    pub kind: SubscriptionKind,
    /// The topic patterns that it reads. If it uses a channel, these are the channel's as they were
    /// when the subscription was created or last updated.
    pub patterns: Vec<String>,
    /// The content filter, from the same source as the patterns. It may hold parameters.
    pub filter: Option<String>,
    /// The channel that it uses, if any.
    pub channel: Option<String>,
    /// The values of that channel's parameters.
    pub params: BTreeMap<String, Value>,
    /// The order that it requests.
    pub order: Order,
    /// The cursor as it was last saved.
    pub cursor: Cursor,
    /// The latest fencing number.
    pub fence: u64,
    /// When the cursor was last saved. While it has members, that is an hour ago at most.
    pub last_used: Timestamp,
    /// True if it has been unused for so long that the cluster no longer keeps samples for it.
    pub is_expired: bool,
    /// How many samples a shared group or stage has given up on and moved to its dead-letter topic.
    pub dead_letters: u64,
    /// How many of those dead letters have been [given back](Client::redrive).
    pub redriven: u64,
    /// How many samples have failed in a shared group, and are not yet done or dead letters.
    pub retrying: u64,
}

/// The kinds of subscription whose cursor the cluster keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubscriptionKind {
    /// A durable subscription, whose newest holder receives every sample.
    Durable,
    /// A shared group, in which each sample goes to one member.
    #[non_exhaustive]
    Group {
        /// The field whose value keeps samples with one member and in order, if there is one.
        key: Option<String>,
        /// How often a sample is attempted before it becomes a dead letter.
        max_attempts: u32,
        /// How long a member may take over one sample.
        ack_timeout: Duration,
        /// How long a sample waits after each failed attempt. The last step repeats.
        backoff: Vec<Duration>,
    },
    /// A standby group, whose active member receives every sample.
    Standby,
}

impl SubscriptionInfo {
    fn new(
        GroupRecord {
            name,
            owner,
            spec,
            cursor,
            fence,
            last_used,
            is_expired,
            dead_letters,
            redriven,
            retrying,
            ..
        }: GroupRecord,
    ) -> Self {
        let kind = match spec.kind {
            GroupKind::Durable => SubscriptionKind::Durable,
            GroupKind::Shared(sharing) => SubscriptionKind::Group {
                key: sharing.key,
                max_attempts: sharing.max_attempts,
                ack_timeout: sharing.ack_timeout,
                backoff: sharing.backoff.steps().to_vec(),
            },
            GroupKind::Standby => SubscriptionKind::Standby,
        };
        let Scope { patterns, filter, channel, params } = spec.scope;
        Self {
            name,
            owner,
            kind,
            patterns,
            filter,
            channel,
            params,
            order: spec.order,
            cursor: cursor.into(),
            fence,
            last_used,
            is_expired,
            dead_letters,
            redriven,
            retrying,
        }
    }
}

/// Where [`Client::seek`] moves a cursor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SeekTo {
    /// To just before this time, so that delivery goes on from it.
    Since(Timestamp),
    /// To just after a stamp or a cursor.
    After(After),
    /// Past all that has been stored.
    Now,
}

/// The request for a seek, a redrive or a deletion. None uses its pattern, but a valid request needs one.
fn placeholder_request() -> Request {
    Request::new(vec!["#".into()])
}

impl Client {
    /// The durable subscriptions and groups, by name.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let expired = client.subscriptions().await?.into_iter().filter(|one| one.is_expired);
    /// # Ok(()) }
    /// ```
    pub async fn subscriptions(&self) -> Result<Vec<SubscriptionInfo>, Error> {
        let mut all = Vec::new();
        let mut next = Some(String::new());
        while let Some(from) = next {
            let ControlResponse::Groups(records, more) =
                self.request(ControlRequest::Groups { from }).await?
            else {
                return Err(unexpected_response());
            };
            all.extend(records.into_iter().map(SubscriptionInfo::new));
            next = more;
        }
        Ok(all)
    }

    /// Moves the cursor of a durable subscription, group or stage. Its members are fenced.
    ///
    /// A place in the future is refused. So is moving back a cursor that has [saved
    /// state](crate::Step::save) or [keys](crate::Step::set_key), unless `state` says what becomes of them.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.seek("totals", SeekTo::Since(Timestamp::START), Some(SavedState::Reset)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn seek(
        &self,
        name: impl Into<String>,
        to: SeekTo,
        state: Option<SavedState>,
    ) -> Result<(), Error> {
        let mut request = placeholder_request();
        match to {
            SeekTo::Since(time) => request.start = Start::Since(time),
            SeekTo::After(place) => request.resume_after(place),
            SeekTo::Now => {}
        }
        request.qos.order = request.cursor.as_ref().map(|cursor| cursor.order);
        self.change_group(request, name.into(), GroupIntent::Seek(state)).await.map(drop)
    }

    /// Moves the cursor of a durable subscription or group to just after a place. Its members are
    /// fenced.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client, cursor: Cursor) -> Result<(), Error> {
    /// client.seek_after("pager", cursor).await?;
    /// # Ok(()) }
    /// ```
    pub async fn seek_after(
        &self,
        name: impl Into<String>,
        place: impl Into<After>,
    ) -> Result<(), Error> {
        self.seek(name, SeekTo::After(place.into()), None).await
    }

    /// Moves the cursor of a durable subscription or group, so that it goes on from `time`.
    /// Its members are fenced.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.seek_since("pager", Timestamp::START).await?;
    /// # Ok(()) }
    /// ```
    pub async fn seek_since(
        &self,
        name: impl Into<String>,
        time: impl Into<Timestamp>,
    ) -> Result<(), Error> {
        self.seek(name, SeekTo::Since(time.into()), None).await
    }

    /// Moves the cursor of a durable subscription or group past all that has been stored.
    /// Its members are fenced.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.seek_to_now("pager").await?;
    /// # Ok(()) }
    /// ```
    pub async fn seek_to_now(&self, name: impl Into<String>) -> Result<(), Error> {
        self.seek(name, SeekTo::Now, None).await
    }

    /// Clears the state and the keys of a stage, and moves its cursor to `since`, all in one step. With
    /// `None` the stage goes on from now. Its members are fenced.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.reset_stage("totals", Some(Timestamp::START)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn reset_stage(
        &self,
        name: impl Into<String>,
        since: Option<Timestamp>,
    ) -> Result<(), Error> {
        self.seek(name, since.map_or(SeekTo::Now, SeekTo::Since), Some(SavedState::Reset)).await
    }

    /// Deletes a durable subscription or group. Its members are fenced.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.delete_subscription("pager").await?;
    /// # Ok(()) }
    /// ```
    pub async fn delete_subscription(&self, name: impl Into<String>) -> Result<(), Error> {
        let intent = GroupIntent::Delete(None);
        self.change_group(placeholder_request(), name.into(), intent).await.map(drop)
    }

    /// Deletes a durable subscription or group only if it still has the fencing number with which it was
    /// listed. If that number has changed, it fails with [`Error::Fenced`]. If the listed one is gone, it
    /// succeeds, and leaves alone a newer one of the same name.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// for listed in client.subscriptions().await?.iter().filter(|listed| listed.is_expired) {
    ///     client.delete_subscription_if(&listed.name, listed.fence).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn delete_subscription_if(
        &self,
        name: impl Into<String>,
        fence: u64,
    ) -> Result<(), Error> {
        let intent = GroupIntent::Delete(Some(fence));
        self.change_group(placeholder_request(), name.into(), intent).await.map(drop)
    }

    /// Gives the dead letters that a shared group or stage has made so far back to it alone, with fresh
    /// attempts. With a `filter`, only the dead letters that pass it are given back.
    ///
    /// Each dead letter is given back once, so after an error or a cancellation it is safe to call
    /// this again. Only an administrator may redrive.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let redriven = client.redrive("workers", Some("customer = 'acme'")).await?;
    /// println!("{} jobs are queued again", redriven.count);
    /// # Ok(()) }
    /// ```
    pub async fn redrive(
        &self,
        name: impl Into<String>,
        filter: Option<&str>,
    ) -> Result<Redriven, Error> {
        let intent = GroupIntent::Redrive(filter.map(str::to_owned));
        let mut request = placeholder_request();
        // The filter goes in the request too, so that a bad one is refused before anything is sent.
        request.scope.filter = filter.map(str::to_owned);
        let ended = self.change_group(request, name.into(), intent).await?;
        ended.redriven().ok_or_else(unexpected_response)
    }

    /// Sends a seek, a redrive or a deletion to the group's coordinator, and waits until the change has
    /// been made. The request runs as a subscription that yields no samples, and is returned once it
    /// has ended.
    async fn change_group(
        &self,
        request: Request,
        name: String,
        intent: GroupIntent,
    ) -> Result<Subscription, Error> {
        let request = Request { membership: Some(Membership { name, intent }), ..request };
        let mut change = Subscription::open(self.handle(), request, Requested::default(), true)?;
        while let Some(event) = change.next().await {
            event?;
        }
        Ok(change)
    }
}
