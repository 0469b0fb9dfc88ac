//! Applies, resets and deletes graphs. Each writes the documents, and the agents do the rest.
//!
//! Only an administrator may delete a stage. If the agents' user is not one, the command deletes the stages.

use std::collections::BTreeSet;

use tidings_client::{Client, Error, Timestamp};
use tidings_graph::documents::{
    ApplyOptions, Changes, Deployment, Documents, PLACEMENT_VERSION_KEY, Spec, plan_key, spec_key,
};
use tidings_graph::{Graph, WorkLimit};

use super::bucket::{bucket, placing, read_documents, replace, revision_of};
use super::controller::{awaited_agent, delete_documents, delete_stages};
use super::placement::PlanInputs;
use super::rights::is_administrator;
use crate::live::StageGroups;

/// How often a command decides afresh because someone else was first.
const MAX_CONFLICTS: usize = 50;

/// What [`apply_graph`] has done.
#[derive(Clone, Debug)]
pub struct Applied {
    /// Whether there was no such graph before.
    pub is_new: bool,
    /// Whether the graph was as given already.
    pub is_unchanged: bool,
    /// What becomes of each operator.
    pub changes: Changes,
    /// Where the graph is placed.
    pub deployment: Deployment,
}

/// Admits a graph if the live agents can carry it beside the other graphs, and stores it with its
/// placement. A refusal changes nothing.
pub async fn apply_graph(
    client: &Client,
    graph: &Graph,
    options: ApplyOptions,
) -> Result<Applied, Error> {
    retry_on_conflict(|| try_to_apply(client, graph, options)).await
}

async fn try_to_apply(
    client: &Client,
    graph: &Graph,
    options: ApplyOptions,
) -> Result<Applied, Error> {
    let (name, key) = (&graph.name, spec_key(&graph.name));
    // The placement version is read first, so the documents have every placement up to it.
    let placement_version = revision_of(client, PLACEMENT_VERSION_KEY).await?;
    let documents = read_documents(client).await?;
    let now = now_after_checking_since(client, options.since).await?;
    let old = good_spec(&documents, name)?;
    let spec = match old {
        Some(old) => Spec::apply(old, graph.clone(), options, now).map_err(Error::Refused)?,
        None => Spec::first(graph.clone(), options.since, now),
    };
    let mut changes = Changes::between(old.map_or(&Graph::default(), |old| &old.graph), graph);
    if options.resets {
        changes.changed.append(&mut changes.unchanged);
    }
    let (is_new, is_unchanged) = (old.is_none(), old == Some(&spec));
    if is_unchanged
        && documents.status(name).is_some_and(|status| status.is_running)
        && let Some(deployment) = documents.deployment(name).cloned()
    {
        return Ok(Applied { is_new, is_unchanged, changes, deployment });
    }
    check_names_are_free(client, graph, old).await?;
    if !is_new && (options.resets || !changes.removed.is_empty()) {
        check_may_delete_stages(client, &documents).await?;
    }
    let inputs = PlanInputs::new(&documents, &spec);
    if !inputs.has_hosts() {
        return Err(Error::Refused(
            "no agent is running; start one with `tidings agent --operators DIR --cpus N`".into(),
        ));
    }
    let planning = tokio::task::spawn_blocking(move || inputs.plan(None, WorkLimit::NORMAL));
    let deployment = planning.await.map_err(|panic| Error::Failed(panic.to_string()))?;
    if !deployment.shortages.is_empty() {
        let shortages = deployment.shortages.join("; ");
        return Err(Error::Refused(format!("the graph {name:?} is not admitted: {shortages}")));
    }
    let [plan, placement_version] = placing(client, name, &deployment, placement_version)?;
    let spec = replace(client, &key, &spec, documents.revision(&key))?;
    client.transaction().put(spec).put(plan).put(placement_version).await?;
    Ok(Applied { is_new, is_unchanged, changes, deployment })
}

/// Refuses a new operator whose stage's name is taken, since it would go on from that stage's state.
async fn check_names_are_free(
    client: &Client,
    graph: &Graph,
    old: Option<&Spec>,
) -> Result<(), Error> {
    let owned = old.map(|old| Spec::deleting(old).obsolete).unwrap_or_default();
    let all = match client.subscriptions().await {
        // Whoever may only write the bucket can apply graphs all the same.
        Err(Error::Denied(_)) => return Ok(()),
        listed => listed?,
    };
    for operator in graph.operators.iter().filter(|operator| !owned.contains(&operator.name)) {
        let stage = graph.stage_name(&operator.name);
        if all.iter().any(|info| info.name == stage) || StageGroups::among(&all, &stage).is_some() {
            // A concurrent apply of the same graph may have made the stage.
            let key = spec_key(&graph.name);
            let stored = bucket(client).get(&key).await?.and_then(|it| it.json::<Spec>().ok());
            if stored.as_ref() == old {
                return Err(Error::Refused(format!(
                    "the name {stage:?} is taken; rename the operator, or run `tidings subscriptions delete {stage}`"
                )));
            }
        }
    }
    Ok(())
}

/// Has all operators of a graph lose their state and start again, at `since` or else now.
pub async fn reset_graph(
    client: &Client,
    name: &str,
    since: Option<Timestamp>,
) -> Result<(), Error> {
    retry_on_conflict(|| async {
        let (documents, key) = (read_documents(client).await?, spec_key(name));
        let old = good_spec(&documents, name)?.ok_or_else(|| no_such_graph(name))?;
        check_may_delete_stages(client, &documents).await?;
        let options = ApplyOptions { since, resets: true, discards: false };
        let now = now_after_checking_since(client, since).await?;
        let spec = Spec::apply(old, old.graph.clone(), options, now).map_err(Error::Refused)?;
        replace(client, &key, &spec, documents.revision(&key))?.await.map(drop)
    })
    .await
}

/// Has a graph stopped, and deleted with its stages. The graph is gone once its spec is. With no agent
/// to do that, this call does it, and it is safe to repeat.
pub async fn delete_graph(client: &Client, name: &str) -> Result<(), Error> {
    retry_on_conflict(|| async {
        let (documents, key) = (read_documents(client).await?, spec_key(name));
        let mut revision = documents.revision(&key).ok_or_else(|| no_such_graph(name))?;
        check_may_delete_stages(client, &documents).await?;
        let Some(old) = documents.specs().get(name) else {
            return delete_bad_graph(client, name, &documents).await;
        };
        let spec = Spec::deleting(old);
        if spec != *old {
            revision = replace(client, &key, &spec, Some(revision))?.await?;
        }
        // A stage whose holder has just died changes its fencing number once more.
        while documents.leases().is_empty() && revision_of(client, &key).await? == Some(revision) {
            if delete_stages(client, &spec, revision).await? {
                delete_documents(client, name, revision).await?;
            }
        }
        Ok(())
    })
    .await
}

/// A spec that cannot be read goes first, which stops its copies. Only the plan then names its stages.
async fn delete_bad_graph(client: &Client, name: &str, documents: &Documents) -> Result<(), Error> {
    let bucket = bucket(client);
    client
        .transaction()
        .delete(bucket.delete(spec_key(name)))
        .delete(bucket.delete(plan_key(name)))
        .await?;
    let placed = |it: &Deployment| {
        BTreeSet::from_iter(it.replicas.placement.keys().chain(it.retiring.keys()).cloned())
    };
    for operator in documents.deployment(name).map(placed).unwrap_or_default() {
        if let Some(groups) = StageGroups::find(client, &format!("{name}.{operator}")).await? {
            groups.delete(client).await?;
        }
    }
    Ok(())
}

/// Refuses a change that would stop a graph halfway, because neither this user nor the agents' could
/// delete its old stages.
async fn check_may_delete_stages(client: &Client, documents: &Documents) -> Result<(), Error> {
    let leases = documents.leases();
    let may_agents = !leases.is_empty() && leases.values().all(|lease| lease.is_administrator);
    if may_agents || is_administrator(client).await? {
        return Ok(());
    }
    Err(Error::Denied(format!(
        "this deletes stages, which only an administrator may do; neither the user {:?} nor every agent is one",
        client.user()
    )))
}

/// Deletes a graph's obsolete stages if it is time for that and the controller may not. A command calls
/// this while it waits for a change. It does nothing unless the user is an administrator.
pub async fn assist_controller(
    client: &Client,
    documents: &Documents,
    graph: &str,
) -> Result<(), Error> {
    if let Some(spec) = documents.specs().get(graph).filter(|spec| !spec.obsolete.is_empty())
        && let Some(revision) = documents.revision(&spec_key(graph))
        && documents.leases().values().any(|lease| lease.is_controller && !lease.is_administrator)
        && awaited_agent(documents, graph, revision).is_none()
        && is_administrator(client).await?
    {
        delete_stages(client, spec, revision).await?;
    }
    Ok(())
}

/// Repeats `attempt` while its conditions fail.
async fn retry_on_conflict<T, F: Future<Output = Result<T, Error>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    for _ in 0..MAX_CONFLICTS {
        match attempt().await {
            Err(Error::Conflict(_)) => {}
            outcome => return outcome,
        }
    }
    Err(Error::Refused("others keep changing the graphs; try again".into()))
}

fn good_spec<'a>(documents: &'a Documents, name: &str) -> Result<Option<&'a Spec>, Error> {
    match documents.problems().get(&spec_key(name)) {
        Some(problem) => {
            Err(Error::Refused(format!("{problem}; run `tidings graph delete {name}` first")))
        }
        None => Ok(documents.specs().get(name)),
    }
}

/// Cluster time. A `since` after that is refused.
async fn now_after_checking_since(
    client: &Client,
    since: Option<Timestamp>,
) -> Result<Timestamp, Error> {
    let now = client.time().await?;
    match since.filter(|since| *since > now) {
        Some(since) => Err(Error::Invalid(format!("--since {since} is in the future"))),
        None => Ok(now),
    }
}

fn no_such_graph(name: &str) -> Error {
    Error::Invalid(format!(
        "there is no graph {name:?}; `tidings graph list` shows those that there are"
    ))
}
