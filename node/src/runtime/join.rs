//! Makes a new node a member of a running cluster.

use tidings_protocol::wire::{Admission, Application};
use tidings_transport::{Authority, Clock, Network, Token};

use super::{Error, Identity};
use crate::Applicant;

/// Uses up the token, unless it is refused.
pub async fn join(token: &Token, application: Application) -> Result<Identity, Error> {
    let (clock, mut network) = (Clock::start(), Network::stranger(token));
    let (address, mut applicant) =
        (application.address, Applicant::new(application, token.addresses.clone()));
    let outcome = loop {
        if let Some(outcome) = applicant.advance(clock.now()) {
            break outcome;
        }
        std::iter::from_fn(|| applicant.poll_net()).for_each(|action| network.perform(action));
        if let Ok(event) =
            tokio::time::timeout_at(clock.instant(applicant.deadline()), network.next()).await
        {
            applicant.handle_net(event);
        }
    };
    network.close("it has its answer").await;
    let Admission { id, founding, map, authority } = outcome?;
    Ok(Identity::new(id, address, &Authority::load(&authority)?, founding, map))
}
