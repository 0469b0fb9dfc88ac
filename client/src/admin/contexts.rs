//! Contexts that are made from a client's own, with what the cluster has told the client since.

use tidings_protocol::MemberState;

use crate::{Address, Client, Context, Error, Role};

impl Client {
    /// This client's context for another user, with the cluster's present roots and no credential yet.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let ann = Client::connect(client.context_for("ann").password("ann", "a long secret")).await?;
    /// # Ok(()) }
    /// ```
    pub fn context_for(&self, user: &str) -> Context {
        self.context_with_present_roots().without_credential().of_user(user.to_owned())
    }

    /// The context that this client connected with, with the cluster's present roots and addresses.
    /// [Fixed addresses](Context::fixed_addresses) are kept. A user that may not ask for the cluster's
    /// status gets only the addresses of the brokers that are up.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let text = client.updated_context().await?.to_toml();
    /// # Ok(()) }
    /// ```
    pub async fn updated_context(&self) -> Result<Context, Error> {
        if self.context().has_fixed_addresses() {
            return Ok(self.context_with_present_roots());
        }
        let addresses = self.broker_addresses().await?;
        let context = self.context_with_present_roots();
        Ok(if addresses.is_empty() { context } else { context.with_addresses(addresses) })
    }

    fn context_with_present_roots(&self) -> Context {
        let context = self.context().clone().of_cluster(self.cluster_id());
        match self.handle().with_core(|core| core.authorities().cloned()) {
            Some(roots) if !roots.is_empty() => context.with_authority(&roots),
            _ => context,
        }
    }

    /// The brokers' addresses for clients, in the order of the brokers' ids.
    async fn broker_addresses(&self) -> Result<Vec<Address>, Error> {
        if self.handle().with_core(|core| core.grant().require(Role::Monitor)).is_ok() {
            let mut nodes = self.status().await?.nodes;
            nodes.retain(|node| {
                node.state != MemberState::Leaving && node.roles.iter().any(|role| role == "broker")
            });
            return Ok(nodes.into_iter().map(|node| node.client_address).collect());
        }
        let told = self.handle().with_core(|core| core.welcome().map(|last| last.brokers.clone()));
        let mut brokers = told.unwrap_or_default();
        brokers.sort_by_key(|broker| broker.id);
        Ok(brokers.into_iter().map(|broker| broker.address).collect())
    }
}
