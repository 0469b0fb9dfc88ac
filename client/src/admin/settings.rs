//! The cluster's history policies, channels and QoS rules, and purging history.

use tidings_client_core::unexpected_response;
use tidings_protocol::wire::{ControlRequest, ControlResponse};
use tidings_protocol::{Setting, Settings};

use crate::{Channel, Client, Error, Policy, QosRule, Timestamp};

impl Client {
    async fn settings(&self) -> Result<Settings, Error> {
        match self.request(ControlRequest::Settings).await? {
            ControlResponse::Settings(settings) => Ok(settings),
            _ => Err(unexpected_response()),
        }
    }

    /// Sets the history policy for the pattern that `policy` names. A policy that sets nothing
    /// removes the pattern's present one. Any other replaces the whole of it, `dedup` included.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut policy = Policy::new("status/+");
    /// policy.last = Some(1);
    /// client.set_policy(policy).await?;
    /// # Ok(()) }
    /// ```
    pub async fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        self.configure(Setting::Policy(policy)).await
    }

    /// The history policies, the most specific first.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let kept_for_ever = client.policies().await?.into_iter().filter(|policy| policy.all);
    /// # Ok(()) }
    /// ```
    pub async fn policies(&self) -> Result<Vec<Policy>, Error> {
        Ok(self.settings().await?.whole_policies())
    }

    /// Removes the stored samples that match a pattern, even if a subscriber has yet to get them.
    /// It removes those stamped at or before `through`, or with `None` all so far. Retained values
    /// and keys stay current, and schedules stay pending.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.purge("test/#", None).await?;
    /// # Ok(()) }
    /// ```
    pub async fn purge(
        &self,
        pattern: impl Into<String>,
        through: Option<Timestamp>,
    ) -> Result<(), Error> {
        // The end is fixed first, so that a request which is sent twice removes nothing newer.
        let ControlResponse::Now(now) = self.request(ControlRequest::Now).await? else {
            return Err(unexpected_response());
        };
        let through = through.map_or(now, |time| time.min(now));
        self.configure(Setting::Purge(pattern.into(), through)).await
    }

    /// Defines a channel. The call is refused if the name already has another definition.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut channel = Channel::new("strong", "quakes/:net");
    /// channel.filter = Some("mag >= :least".into());
    /// client.create_channel(channel).await?;
    /// # Ok(()) }
    /// ```
    pub async fn create_channel(&self, channel: Channel) -> Result<(), Error> {
        self.configure(Setting::Channel(channel)).await
    }

    /// Deletes a channel. Its subscriptions go on until they next need a broker to look it up.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.delete_channel("strong").await?;
    /// # Ok(()) }
    /// ```
    pub async fn delete_channel(&self, name: impl Into<String>) -> Result<(), Error> {
        self.configure(Setting::DeleteChannel(name.into())).await
    }

    /// The channels, by name.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let names = client.channels().await?.into_iter().map(|channel| channel.name);
    /// # Ok(()) }
    /// ```
    pub async fn channels(&self) -> Result<Vec<Channel>, Error> {
        Ok(self.settings().await?.channels.into_values().collect())
    }

    /// The operator's QoS rules, oldest first.
    pub fn qos_rules(&self) -> Vec<QosRule> {
        self.handle().with_core(|core| core.rules())
    }

    /// Sets the QoS rule for the pattern that `rule` names. A rule that sets nothing removes the
    /// pattern's present one.
    ///
    /// Only an administrator may call this. The call waits while the coordinator has no leader.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut rule = QosRule::new("alarms/#");
    /// rule.priority = Some(Priority::HIGHEST);
    /// client.set_qos_rule(rule).await?;
    /// # Ok(()) }
    /// ```
    pub async fn set_qos_rule(&self, rule: QosRule) -> Result<(), Error> {
        self.configure(Setting::Rule(rule)).await
    }
}
