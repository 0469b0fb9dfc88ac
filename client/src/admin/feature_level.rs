//! Raising a cluster's feature level, which is the last step of an upgrade.

use tidings_protocol::wire::ClusterChange;

use crate::{Client, Error};

impl Client {
    /// Raises the cluster's feature level to the highest that all members know, and returns that level.
    /// Afterwards no node can go back to a release that does not know it.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// println!("the cluster is at feature level {}", client.finalize().await?);
    /// # Ok(()) }
    /// ```
    pub async fn finalize(&self) -> Result<u8, Error> {
        let status = self.status().await?;
        // A member that has yet to run has told no levels, so it holds the cluster where it is.
        let newest = status.nodes.iter().map(|node| node.feature_levels.map(|known| known.newest));
        let level = newest.min().flatten().unwrap_or_default().max(status.feature_level);
        self.change_cluster_everywhere(ClusterChange::Finalize(level)).await?;
        Ok(level)
    }

    /// Stores a setting that stands for one of the next release. It is refused until the cluster has been
    /// [finalized](Self::finalize).
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.rehearse().await?;
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "next-feature-level")]
    pub async fn rehearse(&self) -> Result<(), Error> {
        self.configure(tidings_protocol::Setting::Rehearsal).await
    }
}
