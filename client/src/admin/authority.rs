//! Replacing a cluster's certificate authority. During a rotation clients trust both the current authority
//! and the next, and the next issues all new certificates.

use std::collections::BTreeSet;

use serde::Serialize;
use tidings_client_core::unexpected_response;
use tidings_protocol::access::ADMINISTRATOR;
use tidings_protocol::vitals::ClientInfo;
use tidings_protocol::wire::{AuthorityReport, ClusterChange, ControlRequest, ControlResponse};
use tidings_protocol::{Authorities, AuthorityId, IssuingAuthority};

use crate::{Client, Error};

/// A cluster's authorities, and who would be affected if the rotation were finished now. The lists and the
/// count are empty unless a rotation is under way.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Rotation {
    /// The id of the authority that brokers present. `None` if the operator gives each node its certificate.
    pub current: Option<String>,
    /// The id of the authority that will replace the current one. `None` if no rotation is under way.
    pub next: Option<String>,
    /// Whether the current authority is from format 1, so that every node holds its root key.
    pub is_from_format_1: bool,
    /// Whether the root of the current authority is the operator's own.
    pub is_operators: bool,
    /// The users, by name, that have no certificate from the next authority, though they have a valid one
    /// from the current authority or are connected by a credential that ends with it.
    pub to_reissue: Vec<String>,
    /// The connections whose credentials end with the current authority.
    pub connected_by_old: Vec<ClientInfo>,
    /// How many connections have credentials that outlast the rotation, such as passwords and tokens. Their
    /// clients need only the new root. The built-in administrator's connections are not counted.
    pub connected_by_secret: usize,
}

impl Client {
    /// Has the cluster trust `authority` beside its current one, and issue new certificates under it.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client, next: IssuingAuthority) -> Result<(), Error> {
    /// client.begin_rotation(next).await?;
    /// # Ok(()) }
    /// ```
    pub async fn begin_rotation(&self, authority: IssuingAuthority) -> Result<(), Error> {
        self.change_cluster_everywhere(ClusterChange::BeginRotation(authority.into())).await
    }

    /// How the cluster's authorities stand.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// for user in client.rotation().await?.to_reissue {
    ///     println!("{user} needs a new certificate");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn rotation(&self) -> Result<Rotation, Error> {
        let AuthorityReport { current, next, is_operators } = self.authority_report().await?;
        let current_id = current.as_ref().map(|current| current.id);
        let mut rotation = Rotation {
            current: current_id.map(|id| id.to_string()),
            next: next.as_ref().map(|next| next.id.to_string()),
            is_from_format_1: current_id == Some(Authorities::FORMAT_1_ID),
            is_operators,
            ..Rotation::default()
        };
        let (Some(current), Some(next)) = (current, next) else { return Ok(rotation) };
        let mut users = BTreeSet::from_iter(current.users);
        for client in self.clients(None).await?.listed {
            if client.authority == rotation.current {
                users.insert(client.user.clone());
                rotation.connected_by_old.push(client);
            } else if client.authority.is_none() && client.user != ADMINISTRATOR {
                rotation.connected_by_secret += 1;
            }
        }
        rotation.to_reissue = users.difference(&BTreeSet::from_iter(next.users)).cloned().collect();
        Ok(rotation)
    }

    /// Makes the next authority the only one. The old authority's certificates stop working at once, so
    /// first check the [rotation](Self::rotation) for users that still depend on them.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// if client.rotation().await?.to_reissue.is_empty() {
    ///     client.finish_rotation().await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn finish_rotation(&self) -> Result<(), Error> {
        self.end_rotation(ClusterChange::FinishRotation).await
    }

    /// Drops the next authority. The certificates that it has issued stop working.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.cancel_rotation().await?;
    /// # Ok(()) }
    /// ```
    pub async fn cancel_rotation(&self) -> Result<(), Error> {
        self.end_rotation(ClusterChange::CancelRotation).await
    }

    /// Commits the change that `change_for` makes from the next authority's id.
    async fn end_rotation(
        &self,
        change_for: fn(AuthorityId) -> ClusterChange,
    ) -> Result<(), Error> {
        let Some(next) = self.authority_report().await?.next else {
            return Err(Error::Refused("no rotation of the authority is under way".into()));
        };
        self.change_cluster(change_for(next.id)).await?;
        // The poll makes the nodes catch up. It is denied if the change has voided this client's credential.
        match self.status().await {
            Ok(_) | Err(Error::Denied(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn authority_report(&self) -> Result<AuthorityReport, Error> {
        match self.request(ControlRequest::Authorities).await? {
            ControlResponse::Authorities(report) => Ok(report),
            _ => Err(unexpected_response()),
        }
    }
}
