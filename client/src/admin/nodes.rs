//! Inviting, draining and removing a cluster's nodes. Each call returns once the coordinator has
//! committed the change, and [`Client::status`] shows how far it has been carried out.

use std::time::Duration;

use tidings_auth::JoinToken;
use tidings_protocol::wire::{ControlRequest, ControlResponse, MembershipChange, check_label};
use tidings_protocol::{ClusterId, MemberState};

use crate::{Client, Error};

/// How many addresses an invitation holds. The node that joins tries them in turn.
const ADDRESSES_PER_TOKEN: usize = 3;

impl Client {
    /// Makes a token for `tidings serve --join`. The token admits one node, within the time
    /// `lasts`.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let token = client.invite(Duration::from_secs(600)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn invite(&self, lasts: Duration) -> Result<String, Error> {
        let status = self.status().await?;
        let cluster = u32::from_str_radix(&status.cluster, 16)
            .map(ClusterId)
            .map_err(|error| Error::Failed(error.to_string()))?;
        // Nodes that are up and active go first.
        let mut nodes = status.nodes;
        nodes.sort_by_key(|node| (!node.up, node.state != MemberState::Active));
        let addresses = nodes.iter().take(ADDRESSES_PER_TOKEN).map(|node| node.address).collect();
        let authority = self.context().authority();
        let token = JoinToken::new(tidings_auth::random(), addresses, (cluster, authority))
            .map_err(|error| Error::Invalid(format!("bad context: {error}")))?;
        let invite = MembershipChange::Invite { secret: token.secret, valid_for: lasts };
        self.request(ControlRequest::ChangeMembership(invite)).await?;
        Ok(token.to_string())
    }

    /// Has a node pass its clients and leaderships to others, and take none until it is resumed.
    /// The call is refused if stopping the node would cost a majority.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.drain_node("n2").await?;
    /// # Ok(()) }
    /// ```
    pub async fn drain_node(&self, node: impl Into<String>) -> Result<(), Error> {
        self.set_node_state(node.into(), MemberState::Drained).await
    }

    /// Ends a drain, or calls off a removal that is under way. The node need not be up.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.resume_node("n2").await?;
    /// # Ok(()) }
    /// ```
    pub async fn resume_node(&self, node: impl Into<String>) -> Result<(), Error> {
        self.set_node_state(node.into(), MemberState::Active).await
    }

    /// Moves a node's clients and replicas to other nodes. The node then ceases to be a member, and
    /// stops if it is running.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.remove_node("n2").await?;
    /// # Ok(()) }
    /// ```
    pub async fn remove_node(&self, node: impl Into<String>) -> Result<(), Error> {
        self.set_node_state(node.into(), MemberState::Leaving).await
    }

    /// Has the coordinator commit a node's new state. The request states how many changes came before
    /// it, so that a delayed copy cannot undo a newer change. If that count is wrong, the response
    /// gives the right one and the request is sent again.
    async fn set_node_state(&self, node: String, state: MemberState) -> Result<(), Error> {
        check_label("name", Some(&node)).map_err(Error::Invalid)?;
        let mut after = 0;
        loop {
            let change =
                MembershipChange::SetState { name: node.clone(), state, expected_changes: after };
            match self.request(ControlRequest::ChangeMembership(change)).await? {
                ControlResponse::Conflict(changes) => after = changes,
                _ => return Ok(()),
            }
        }
    }
}
