//! Checks that a user has the rights that every agent needs, and whether it may delete stages.

use tidings_client::{Attributes, Client, Error};
use tidings_graph::documents::BUCKET;

/// The standby group whose active member is the controller.
pub const CONTROLLER_GROUP: &str = "$graphs";
/// The topic of that group, on which nothing is published.
pub const CONTROLLER_TOPIC: &str = "$graphs/$controller";

pub async fn check(client: &Client) -> Result<(), Error> {
    client.subscriptions().await?;
    for topic in [CONTROLLER_TOPIC, "$dead/graph.operator", "$late/graph.operator"] {
        client.check_output(topic, &Attributes::default())?;
    }
    client.subscribe(CONTROLLER_TOPIC).standby(CONTROLLER_GROUP).await?.close().await
}

/// Whether the user is an administrator, as it must be to delete a stage. Only such may list invitations.
pub async fn is_administrator(client: &Client) -> Result<bool, Error> {
    match client.invitations().await {
        Ok(_) => Ok(true),
        Err(Error::Denied(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Adds to a denial all that an agent's user needs, so that it can be granted at once.
pub fn explain(error: Error) -> Error {
    let Error::Denied(cause) = error else { return error };
    Error::Denied(format!(
        "{cause}. All agents must be one user, or administrators. That user needs the role monitor, \
         the rights to publish and subscribe on '$kv/{BUCKET}/#' and '$graphs/#' and to publish on \
         '$dead/#' and '$late/#', the right --name '{CONTROLLER_GROUP}', and the rights to the graphs' \
         sources and sinks"
    ))
}
