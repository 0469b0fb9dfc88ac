//! The [`Client`] type, with the methods that are about the client itself.
//!
//! Its methods for connecting, publishing, subscribing and operating a cluster are in the modules
//! for those subjects. They reach the running client through the crate-private methods here.

use std::pin::Pin;
use std::sync::Arc;

use tidings_client_core::{Error, Event, bad_topic};
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{ClusterChange, ControlRequest, ControlResponse};
use tidings_protocol::{
    Attributes, ClusterId, Limits, Priority, Setting, Timestamp, encode_attributes,
};

use crate::context::Context;
use crate::driver::{Handle, PendingRequest};

/// The future that awaiting a builder gives.
pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A connection to a cluster, and one publisher. Clones share both.
///
/// A client needs a tokio runtime with I/O and time enabled. It lasts until it is closed, or until
/// its last clone, subscription and receipt have been dropped.
#[derive(Clone, Debug)]
pub struct Client {
    handle: Arc<Handle>,
    context: Arc<Context>,
}

impl Client {
    pub(crate) fn new(handle: Arc<Handle>, context: Context) -> Self {
        Self { handle, context: context.into() }
    }

    /// The handle on the task that runs the client's core.
    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.handle
    }

    /// The context that the client connected with.
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// Sends a control request, again to each new broker if need be, and waits for its response.
    pub(crate) async fn request(&self, request: ControlRequest) -> Result<ControlResponse, Error> {
        PendingRequest::start(&self.handle, request).response().await
    }

    /// Has the coordinator commit a change of the cluster's settings.
    pub(crate) async fn configure(&self, setting: Setting) -> Result<(), Error> {
        // A setting that is far past a limit is refused here, since sending it would close the
        // link.
        self.handle.with_core(|core| setting.validate(core.limits()))?;
        self.request(ControlRequest::Configure(setting)).await?;
        Ok(())
    }

    /// Has the coordinator commit a change of the cluster itself.
    pub(crate) async fn change_cluster(&self, change: ClusterChange) -> Result<(), Error> {
        self.request(ControlRequest::ChangeCluster(change)).await?;
        Ok(())
    }

    /// Like [`change_cluster`](Self::change_cluster), but then polls every node's status, so that the nodes
    /// which answer have caught up with the change.
    pub(crate) async fn change_cluster_everywhere(
        &self,
        change: ClusterChange,
    ) -> Result<(), Error> {
        self.change_cluster(change).await?;
        self.status().await?;
        Ok(())
    }

    /// How many lanes the cluster has.
    pub(crate) fn lanes(&self) -> u8 {
        self.handle.with_core(|core| core.welcome().expect("the client has connected").lanes)
    }

    /// Waits until every sample and write that was sent so far has an outcome, however long that takes.
    /// The outcomes themselves are in their receipts.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.publish("log").payload("stopping").send().await?;
    /// client.flush().await?;
    /// client.close().await;
    /// # Ok(()) }
    /// ```
    pub async fn flush(&self) -> Result<(), Error> {
        let tickets = self.handle.with_core(|core| core.unsettled());
        let all_settled = || tickets.iter().all(|ticket| ticket.outcome().is_some());
        self.handle.wait_unless_closed(|_| all_settled().then_some(())).await
    }

    /// Disconnects this client and its clones at once. Call [`flush`](Self::flush) first if samples
    /// or writes may still be on their way.
    pub async fn close(self) {
        self.handle.close();
        self.handle.stopped().await;
    }

    /// The name of the broker in use. `None` between brokers.
    pub fn broker(&self) -> Option<String> {
        self.handle.with_core(|core| core.broker().map(str::to_owned))
    }

    /// The id of the cluster that the client is connected to.
    ///
    /// ```no_run
    /// # use tidings_client::*; fn example(client: Client) {
    /// println!("connected to cluster {}", client.cluster_id());
    /// # }
    /// ```
    pub fn cluster_id(&self) -> ClusterId {
        self.handle.with_core(|core| core.welcome().expect("the client has connected").cluster)
    }

    /// The id that operators know this client by: the publisher's name, or else a random number.
    pub fn id(&self) -> String {
        self.handle.with_core(|core| core.id())
    }

    /// Cluster time, by which samples are stamped and expire. Count a time such as "an hour ago"
    /// from this, since the clock of this host may be wrong.
    ///
    /// The call waits while no broker knows the time, and is safe to cancel.
    pub async fn time(&self) -> Result<Timestamp, Error> {
        self.handle.wait_unless_closed(|core| core.time(self.handle.now())).await
    }

    /// Cluster time, as [`time`](Self::time) gives it but without waiting. `None` if no broker has
    /// told the time yet, as when the cluster has only just started.
    pub fn time_if_known(&self) -> Option<Timestamp> {
        self.handle.with_core(|core| core.time(self.handle.now()))
    }

    /// How many samples were skipped because an earlier process of this named publisher had stored
    /// their [numbers](crate::Publish::sequence), without a check that the content was the same. The
    /// cluster keeps checksums of ranges of samples, so a range that is repeated only in part cannot be
    /// checked.
    pub fn uncompared_repeats(&self) -> u64 {
        self.handle.with_core(|core| core.uncompared_repeats())
    }

    /// The highest priority at which the user may publish. `None` if the user has no such limit.
    pub fn priority_limit(&self) -> Option<Priority> {
        self.handle.with_core(|core| core.grant().quotas.priority)
    }

    /// The name of the user that this client has signed in as.
    pub fn user(&self) -> String {
        self.handle.with_core(|core| core.grant().user.clone())
    }

    /// Whether a second broker is connected and ready to take over.
    pub fn has_standby(&self) -> bool {
        self.handle.with_core(|core| core.has_standby())
    }

    /// The most bytes that the broker takes as one payload.
    pub fn payload_limit(&self) -> usize {
        self.handle.with_core(|core| core.limits().payload_bytes)
    }

    /// The most keys that one group's [steps](crate::Step::set_key) may leave stored, for a
    /// [`KeyedState`](crate::KeyedState) to be able to load them.
    pub fn step_key_limit(&self) -> usize {
        // A load also picks the marker of the last step.
        self.handle.with_core(|core| core.limits().picks.saturating_sub(1))
    }

    /// Checks that a [`Step`](crate::Step) may have an output with this topic and these attributes,
    /// by the cluster's limits and the user's rights.
    pub fn check_output(&self, topic: &str, attributes: &Attributes) -> Result<(), Error> {
        self.handle.with_core(|core| {
            core.check_topic(topic)?;
            // A grant that may be out of date is not checked here. The broker delays a step until the
            // user's rights are known.
            if !core.grant().may_be_stale {
                core.grant().check_publish(topic, Priority::NORMAL)?;
            }
            encode_attributes(attributes, core.limits())?;
            Ok(())
        })
    }

    /// Checks that the user may publish on at least one topic that matches `pattern`.
    pub fn check_publishes_some(&self, pattern: &str) -> Result<(), Error> {
        self.handle.with_core(|core| {
            let pattern = parse_pattern(pattern, core.limits())?;
            if !core.grant().may_be_stale {
                core.grant().check_advert(&[pattern])?;
            }
            Ok(())
        })
    }

    /// Checks that the user may read every topic that matches `pattern`, so that a subscription to it would
    /// not be [restricted](Event::Restricted).
    pub fn check_reads_all(&self, pattern: &str) -> Result<(), Error> {
        self.handle.with_core(|core| {
            let (grant, patterns) = (core.grant(), [parse_pattern(pattern, core.limits())?]);
            if !grant.may_be_stale && grant.subscription_acl(&patterns, None)?.is_some() {
                let user = &grant.user;
                return Err(Error::Denied(format!(
                    "the user {user:?} may read only some of the topics of {pattern:?}"
                )));
            }
            Ok(())
        })
    }

    /// Waits for the publisher's next event, such as [`Event::Mismatch`]. Returns `None` once the
    /// client is closed. The call is safe to cancel.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// while let Some(news) = client.next_event().await {
    ///     eprintln!("{news}");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn next_event(&self) -> Option<Event> {
        self.handle.wait_unless_closed(|core| core.poll_event()).await.ok()
    }
}

fn parse_pattern(pattern: &str, limits: &Limits) -> Result<Pattern, Error> {
    Pattern::parse(pattern, limits).map_err(|error| bad_topic(pattern, error))
}
