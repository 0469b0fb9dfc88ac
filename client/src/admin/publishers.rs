//! Listing and deleting named publishers.

use tidings_client_core::unexpected_response;
use tidings_protocol::wire::{ControlRequest, ControlResponse, PublisherClaim, PublisherRecord};

use crate::{Client, Error, PublisherId, Timestamp};

/// A [named publisher](crate::Connect::publisher). The cluster keeps its numbers until it is
/// deleted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PublisherInfo {
    /// The id that the publisher's samples carry.
    pub id: PublisherId,
    /// The publisher's name. `None` if it has not connected since the cluster was upgraded from
    /// format 1.
    pub name: Option<String>,
    /// The user that the publisher belongs to. `None` whenever the name is.
    pub owner: Option<String>,
    /// How many sequence numbers the publisher has used, in all its flows.
    pub numbers_used: u64,
    /// When the publisher last connected or published.
    pub last_used: Timestamp,
    /// The id of the process that held the name when it was listed. A deletion fails if another process
    /// has taken the name since.
    holder: u64,
}

impl PublisherInfo {
    /// Whether the publisher has this name. This works even where [`name`](Self::name) is missing.
    pub fn is_named(&self, name: &str) -> bool {
        // The upper half of an id may identify the user, so only the lower half is compared.
        self.id.0 as u64 == PublisherId::named(name).0 as u64
    }
}

impl Client {
    /// The named publishers, by name.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// for publisher in client.publishers().await? {
    ///     if publisher.is_named("importer") {
    ///         client.delete_publisher(&publisher).await?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn publishers(&self) -> Result<Vec<PublisherInfo>, Error> {
        let mut all = Vec::new();
        let mut next = Some(PublisherId(0));
        while let Some(from) = next {
            let ControlResponse::Publishers(records, more) =
                self.request(ControlRequest::Publishers { from }).await?
            else {
                return Err(unexpected_response());
            };
            for PublisherRecord { publisher: id, label, holder, used, last_used } in records {
                let (name, owner) = label.unzip();
                all.push(PublisherInfo { id, name, owner, numbers_used: used, last_used, holder });
            }
            next = more;
        }
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// Forgets a publisher's name and numbers, so that the name starts again from 1. Its samples
    /// stay, and a holder that is running is refused from then on.
    pub async fn delete_publisher(&self, publisher: &PublisherInfo) -> Result<(), Error> {
        // A claim for the holder 0 deletes the name.
        let claim = PublisherClaim {
            lane: publisher.id.home(self.lanes()),
            publisher: publisher.id,
            name: String::new(),
            holder: 0,
            replaces: publisher.holder,
        };
        match self.request(ControlRequest::Claim(claim)).await? {
            ControlResponse::Claimed(_) => Ok(()),
            ControlResponse::Conflict(_) => Err(Error::Refused(
                "the publisher has connected again since it was listed; try again".into(),
            )),
            _ => Err(unexpected_response()),
        }
    }
}
