//! Fetches the options, rights and cursor of each subscription that a subscriber has.

use tidings_client_core::unexpected_response;
use tidings_protocol::access::Grant;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, GroupKind, Inspection, NodeReport, Scope,
    SubscriptionProgress, SubscriptionReport,
};
use tidings_protocol::{Requested, bind_channel};

use super::diagnosis::{GroupFacts, SubscriptionFacts};
use super::types::Subscriber;
use crate::{Client, Error};

/// The facts about each of the subscriber's subscriptions that bear on `topic`.
pub async fn subscriptions_of(
    client: &Client,
    subscriber: Subscriber,
    topic: &str,
) -> Result<Vec<SubscriptionFacts>, Error> {
    match subscriber {
        Subscriber::Name(name) => Ok(vec![group_facts(client, name, None).await?]),
        Subscriber::Client(id) => client_facts(client, id, topic).await,
    }
}

async fn grant_of(client: &Client, user: &str) -> Result<Grant, Error> {
    match client.request(ControlRequest::Grant { user: user.to_owned() }).await? {
        ControlResponse::Grant(grant) => Ok(*grant),
        _ => Err(unexpected_response()),
    }
}

/// The facts about a durable subscription or group. It has the rights of `member` if that is
/// known, and otherwise those of its owner.
async fn group_facts(
    client: &Client,
    name: String,
    member: Option<&Grant>,
) -> Result<SubscriptionFacts, Error> {
    let response = client.request(ControlRequest::Groups { from: name.clone() }).await?;
    let ControlResponse::Groups(records, _) = response else { return Err(unexpected_response()) };
    let Some(record) = records.into_iter().find(|record| record.name == name) else {
        return Err(Error::Invalid(format!("there is no durable subscription or group {name:?}")));
    };
    let are_rights_unknown = member.is_none() && record.has_scoped_owner;
    let mut grant = match member {
        Some(grant) => grant.clone(),
        None => grant_of(client, &record.owner).await?,
    };
    // An identity provider's user was never added, so no denial follows from its having no rights here.
    if are_rights_unknown && grant == Grant::without_rights(&record.owner) {
        grant = Grant::anonymous();
    }
    let status = if record.is_expired {
        format!("{name:?} has expired, and was last used at {}", record.last_used)
    } else {
        format!("{name:?} last saved its cursor at {}", record.last_used)
    };
    let spec = record.spec;
    let (qos, is_shared) = match &spec.kind {
        GroupKind::Shared(options) => (options.requested(spec.order), true),
        _ => (Requested { order: Some(spec.order), ..Requested::default() }, false),
    };
    let group = GroupFacts {
        name,
        is_shared,
        retrying: record.retrying,
        dead_letters: record.dead_letters,
        redriven: record.redriven,
    };
    let progress = SubscriptionProgress {
        scope: spec.scope,
        qos,
        began: record.began,
        cursor: Some(record.cursor),
    };
    Ok(SubscriptionFacts {
        progress: Some(progress),
        grant,
        status,
        are_rights_unknown,
        saved_at: Some(record.last_used),
        group: Some(group),
    })
}

/// The facts that the client with this id reports over its newest connection. If it has no
/// connection, the id is taken to be that of an MQTT session.
async fn client_facts(
    client: &Client,
    id: String,
    topic: &str,
) -> Result<Vec<SubscriptionFacts>, Error> {
    let inspection = Inspection::Client { id: id.clone(), topic: topic.to_owned() };
    let (node_reports, silent_nodes) = client.inspect(inspection).await?;
    let connections = node_reports.into_iter().filter_map(|report| match report {
        NodeReport::Client(connection, reports, grant) => Some((connection, reports, *grant)),
        _ => None,
    });
    let Some((connection, reports, grant)) =
        connections.max_by_key(|(connection, ..)| connection.since)
    else {
        return mqtt_session_facts(client, id, &silent_nodes).await;
    };

    let status = format!("{id:?} is connected to {}", connection.broker);
    let Some(reports) = reports else {
        let status = status + ", but does not answer, so what it asks for is not known";
        return Ok(vec![SubscriptionFacts::plain(None, grant, status)]);
    };
    let mut all = Vec::new();
    for report in reports {
        all.push(match report {
            SubscriptionReport::Group(name) => group_facts(client, name, Some(&grant)).await?,
            SubscriptionReport::Plain(mut progress) => {
                resolve_channel(client, &mut progress.scope).await?;
                SubscriptionFacts::plain(Some(*progress), grant.clone(), status.clone())
            }
        });
    }
    Ok(all)
}

/// Replaces a scope that only names a channel with that channel's patterns and filter.
async fn resolve_channel(client: &Client, scope: &mut Scope) -> Result<(), Error> {
    if let Some(name) = &scope.channel
        && scope.patterns.is_empty()
    {
        let channels = client.channels().await?;
        let Some(channel) = channels.into_iter().find(|channel| channel.name == *name) else {
            return Err(Error::Failed(format!(
                "the client reads the channel {name:?}, which has been deleted"
            )));
        };
        *scope = bind_channel(&channel, scope.params.clone())?;
    }
    Ok(())
}

/// The facts about a disconnected MQTT session. `silent_nodes` are the nodes that did not answer when
/// asked for the client. If there is no such session, the error names them, since the client may be
/// there.
async fn mqtt_session_facts(
    client: &Client,
    id: String,
    silent_nodes: &[String],
) -> Result<Vec<SubscriptionFacts>, Error> {
    let response = client.request(ControlRequest::MqttSession { client: id.clone() }).await?;
    let ControlResponse::MqttSession(session) = response else { return Err(unexpected_response()) };
    let Some((user, progress)) = session else {
        let doubt = if silent_nodes.is_empty() {
            String::new()
        } else {
            format!(" ({} did not answer)", silent_nodes.join(", "))
        };
        return Err(Error::Invalid(format!(
            "no client {id:?} is connected{doubt}, and there is no such MQTT session"
        )));
    };
    let grant = grant_of(client, &user).await?;
    if progress.scope.patterns.is_empty() {
        return Ok(Vec::new());
    }
    let status =
        format!("the MQTT session {id:?} has no connection, so any filter of its own is not known");
    Ok(vec![SubscriptionFacts::plain(Some(*progress), grant, status)])
}
