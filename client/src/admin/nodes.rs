//! Inviting, draining and removing a cluster's nodes. Each call returns once the coordinator has
//! committed the change, and [`Client::status`] shows how far it has been carried out.

use std::time::Duration;

use tidings_auth::JoinToken;
use tidings_client_core::unexpected_response;
use tidings_protocol::MemberState;
use tidings_protocol::wire::{
    self, ClusterChange, ControlRequest, ControlResponse, check_label, invitation_digest,
};

use crate::{Client, Error, Invitation};

/// How many addresses an invitation holds. The node that joins tries them in turn.
const ADDRESSES_PER_TOKEN: usize = 3;

/// The id by which a join token is [listed](Client::invitations) and cancelled. `None` if the text is no
/// token.
///
/// ```no_run
/// # use tidings_client::*; async fn example(client: Client, token: String) -> Result<(), Error> {
/// if let Some(id) = invitation_id(&token) {
///     client.cancel_invitation(id).await?;
/// }
/// # Ok(()) }
/// ```
pub fn invitation_id(token: &str) -> Option<String> {
    let token: JoinToken = token.parse().ok()?;
    Some(wire::invitation_id(invitation_digest(token.secret)))
}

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
        // Nodes that are up and active go first.
        let mut nodes = self.status().await?.nodes;
        nodes.sort_by_key(|node| (!node.up, node.state != MemberState::Active));
        let with_keys = nodes.into_iter().filter_map(|node| Some((node.address, node.key?)));
        let members = Vec::from_iter(with_keys.take(ADDRESSES_PER_TOKEN));
        if members.is_empty() {
            return Err(Error::Failed("no node has registered its key yet; try again".into()));
        }
        let token = JoinToken::new(tidings_auth::random(), self.cluster_id(), members);
        let invitation = invitation_digest(token.secret);
        self.change_cluster(ClusterChange::Invite { invitation, valid_for: lasts }).await?;
        Ok(token.to_string())
    }

    /// The join tokens that still work, oldest first.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// for invitation in client.invitations().await? {
    ///     println!("{} works until {}", invitation.id, invitation.expires);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn invitations(&self) -> Result<Vec<Invitation>, Error> {
        match self.request(ControlRequest::Invitations).await? {
            ControlResponse::Invitations(invitations) => Ok(invitations),
            _ => Err(unexpected_response()),
        }
    }

    /// Voids the unused join token that has this [id](Invitation::id).
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.cancel_invitation("3f9a1c07b2e4").await?;
    /// # Ok(()) }
    /// ```
    pub async fn cancel_invitation(&self, id: impl Into<String>) -> Result<(), Error> {
        let id = id.into();
        check_label("token's id", Some(&id)).map_err(Error::Invalid)?;
        self.change_cluster(ClusterChange::CancelInvitation(id)).await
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
                ClusterChange::SetState { name: node.clone(), state, expected_changes: after };
            match self.request(ControlRequest::ChangeCluster(change)).await? {
                ControlResponse::Conflict(changes) => after = changes,
                _ => return Ok(()),
            }
        }
    }
}
