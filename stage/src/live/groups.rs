//! [`StageGroups`]: the standby groups of one stage, for an administrator who treats it as a whole.

use tidings_client::{
    Client, Error, PartitionName, SavedState, SeekTo, SubscriptionInfo, SubscriptionKind, Timestamp,
};
use tokio::task::JoinSet;

/// The groups that a stage has: one for each partition. Every change is safe to repeat after an
/// interruption, and fences the stage's running copies.
#[derive(Clone, Debug)]
pub struct StageGroups {
    name: String,
    /// Whether the group of partition 0 exists, which has the stage's own name.
    has_first: bool,
    /// The names of the groups of the other partitions.
    later: Vec<String>,
}

impl StageGroups {
    /// Asks the cluster for the groups of the stage `name`. `None` if there are none.
    pub async fn find(client: &Client, name: &str) -> Result<Option<Self>, Error> {
        Ok(Self::among(&client.subscriptions().await?, name))
    }

    /// Picks the groups of the stage `name` from a list of all.
    pub fn among(all: &[SubscriptionInfo], name: &str) -> Option<Self> {
        let mut groups = Self { name: name.into(), has_first: false, later: Vec::new() };
        for info in all.iter().filter(|info| info.kind == SubscriptionKind::Standby) {
            match PartitionName::parse(&info.name) {
                PartitionName { stage, .. } if stage != name => {}
                PartitionName { index: 0, .. } => groups.has_first = true,
                _ => groups.later.push(info.name.clone()),
            }
        }
        (groups.has_first || groups.has_partitions()).then_some(groups)
    }

    /// Whether the stage has more than the one group of its own name.
    pub fn has_partitions(&self) -> bool {
        !self.later.is_empty()
    }

    /// The names of all the groups.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.has_first.then_some(&self.name).into_iter().chain(&self.later)
    }

    /// Clears the state and keys of all partitions, and has the stage go on from `since`, or from now.
    /// The next copy may have another key, other windows and other partitions.
    pub async fn reset(&self, client: &Client, since: Option<Timestamp>) -> Result<(), Error> {
        let to = since.map_or(SeekTo::Now, SeekTo::Since);
        self.seek(client, to, Some(SavedState::Reset)).await
    }

    /// Moves the cursors of all partitions, as [`Client::seek`] does for one.
    ///
    /// To reset the state, it deletes the later partitions first, so that no copy can run until partition
    /// 0 is reset too. The next copy makes them anew at that partition's cursor.
    pub async fn seek(
        &self,
        client: &Client,
        to: SeekTo,
        state: Option<SavedState>,
    ) -> Result<(), Error> {
        if state != Some(SavedState::Reset) {
            for name in self.names() {
                client.seek(name, to.clone(), state).await?;
            }
            return Ok(());
        }
        // The cluster would refuse this only after the later partitions were gone.
        if let SeekTo::Since(since) = to
            && self.has_partitions()
            && since > client.time().await?
        {
            return Err(Error::Refused(format!("{since} is in the future")));
        }
        self.delete_later(client).await?;
        if self.has_first { client.seek(&self.name, to, state).await } else { Ok(()) }
    }

    /// Deletes all partitions, with their cursors, state and keys.
    pub async fn delete(&self, client: &Client) -> Result<(), Error> {
        self.delete_later(client).await?;
        if self.has_first { client.delete_subscription(&self.name).await } else { Ok(()) }
    }

    /// Like [`delete`](Self::delete), but stops and returns false at a group whose fencing number is no
    /// longer that in `listed`.
    pub async fn delete_as_listed(
        &self,
        client: &Client,
        listed: &[SubscriptionInfo],
    ) -> Result<bool, Error> {
        for name in self.later.iter().chain(self.has_first.then_some(&self.name)) {
            let Some(info) = listed.iter().find(|info| info.name == *name) else { continue };
            match client.delete_subscription_if(name, info.fence).await {
                // The group is invalid only if it is gone already.
                Ok(()) | Err(Error::Invalid(_)) => {}
                Err(Error::Fenced(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    async fn delete_later(&self, client: &Client) -> Result<(), Error> {
        let mut deletions = JoinSet::new();
        for name in self.later.iter().cloned() {
            let client = client.clone();
            deletions.spawn(async move { client.delete_subscription(name).await });
        }
        for deleted in deletions.join_all().await {
            match deleted {
                // The group is invalid only if it is gone already.
                Ok(()) | Err(Error::Invalid(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
