//! Takes a graph through the phases of a change, a reset or a deletion.
//!
//! Each phase waits until every live agent has acted on the spec, does what is safe to repeat, and ends
//! with one conditional write. So the next controller goes on wherever the last has stopped.

use std::time::{Duration, Instant};

use tidings_client::{Client, Error, Stamp, Timestamp};
use tidings_graph::documents::{Documents, Phase, Spec, plan_key, spec_key};
use tokio::time::{sleep, timeout};

use super::context::Controller;
use super::drain::undrained_operator;
use crate::agent::bucket::{RETRY_PAUSE, bucket, replace, revision_of};
use crate::agent::rights::CONTROLLER_TOPIC;
use crate::live::StageGroups;

/// How often the controller looks whether the agents have acted.
const POLL_EVERY: Duration = Duration::from_millis(20);
/// What a change has waited for this long is shown as a problem.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long one attempt at a phase may take.
const PHASE_TIMEOUT: Duration = Duration::from_secs(30);
/// How far the stamps that lanes give may be ahead of cluster time as an agent knows it.
const CLOCK_MARGIN: Duration = Duration::from_millis(100);

pub async fn see_changes_through(controller: &Controller, graph: &str) {
    let (mut view, key) = (controller.view.clone(), spec_key(graph));
    let mut waiting = None;
    loop {
        controller.note(graph, |note| note.change_problem = None);
        let is_changing = |it: &Documents| it.specs().get(graph).is_some_and(Spec::is_changing);
        let Ok((spec, Some(revision))) = view
            .wait_for(is_changing)
            .await
            .map(|it| (it.specs()[graph].clone(), it.revision(&key)))
        else {
            return;
        };
        while view.borrow().revision(&key) == Some(revision) {
            let agent = awaited_agent(&view.borrow(), graph, revision);
            let (problem, pause) = match agent {
                Some(agent) => {
                    (Some(format!("waiting for the agent {agent:?} to act")), POLL_EVERY)
                }
                None if !controller.trusts_leases() => (None, POLL_EVERY),
                None => {
                    match timeout(PHASE_TIMEOUT, end_phase(controller, &spec, revision)).await {
                        Ok(Ok(None) | Err(Error::Conflict(_))) => (None, POLL_EVERY),
                        Ok(Ok(awaited)) => (awaited, RETRY_PAUSE),
                        Ok(Err(error)) => {
                            (Some(format!("the change is held up: {error}")), RETRY_PAUSE)
                        }
                        Err(_) => (
                            Some("the change is held up: the cluster does not answer".into()),
                            RETRY_PAUSE,
                        ),
                    }
                }
            };
            let since = *waiting.get_or_insert_with(Instant::now);
            controller.note(graph, |note| {
                note.change_problem = problem.filter(|_| since.elapsed() > PATIENCE)
            });
            sleep(pause).await;
        }
        waiting = None;
    }
}

/// A live agent that has not acted on this revision of the spec, or still runs what it must not.
pub fn awaited_agent(documents: &Documents, graph: &str, revision: Stamp) -> Option<String> {
    let revision = revision.to_string();
    let has_acted = |agent: &str| {
        documents.reports(graph).any(|(name, report)| {
            name == agent
                && report.spec_revision == revision
                && report.operators.values().all(|copy| copy.is_current || !copy.is_present)
        })
    };
    documents.leases().keys().find(|agent| !has_acted(agent)).cloned()
}

/// Does the work of the spec's phase and begins the next, or returns what it waits for.
async fn end_phase(
    controller: &Controller,
    spec: &Spec,
    revision: Stamp,
) -> Result<Option<String>, Error> {
    let (client, graph) = (&controller.client, &spec.graph.name);
    match delete_stages(client, spec, revision).await {
        Ok(true) => {}
        Ok(false) => return Ok(None),
        Err(Error::Denied(_)) => {
            let advice = "waiting for old stages to be deleted, which the agents' user may not do; \
                          repeat the last `tidings graph` command as an administrator";
            return Ok(Some(advice.into()));
        }
        Err(error) => return Err(error),
    }
    let next = match &spec.phase {
        Phase::Deleting => {
            delete_documents(client, graph, revision).await?;
            (controller.log)(&format!("{graph}: deleted"));
            return Ok(None);
        }
        Phase::Draining { .. } => match undrained_operator(controller, spec).await? {
            Some(operator) => {
                return Ok(Some(format!(
                    "waiting for {operator:?} to finish the inputs of its removed edges; \
                     `graph apply --discard` drops them"
                )));
            }
            None => Spec::drained(spec),
        },
        Phase::Clearing { .. } | Phase::Stopping { .. } => {
            Spec::stopped(spec, make_cut(client).await?)
        }
        Phase::Running => Spec { obsolete: Default::default(), ..spec.clone() },
    };
    replace(client, &spec_key(graph), &next, Some(revision))?.await?;
    Ok(None)
}

/// Deletes the spec's obsolete stages. Returns false if the spec or a stage has changed first. A later spec
/// may have made stages of the same names, so each group is deleted only as it was listed.
pub async fn delete_stages(client: &Client, spec: &Spec, revision: Stamp) -> Result<bool, Error> {
    if spec.obsolete.is_empty() {
        return Ok(true);
    }
    let all = client.subscriptions().await?;
    if revision_of(client, &spec_key(&spec.graph.name)).await? != Some(revision) {
        return Ok(false);
    }
    for operator in &spec.obsolete {
        if let Some(groups) = StageGroups::among(&all, &spec.graph.stage_name(operator))
            && !groups.delete_as_listed(client, &all).await?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Deletes a graph's spec and its plan, if the spec has this revision.
pub async fn delete_documents(client: &Client, graph: &str, revision: Stamp) -> Result<(), Error> {
    let bucket = bucket(client);
    let spec = bucket.delete(spec_key(graph)).if_revision(revision);
    client.transaction().delete(spec).delete(bucket.delete(plan_key(graph))).await.map(drop)
}

/// A time after every stamp so far. It returns once every lane has passed that time.
async fn make_cut(client: &Client) -> Result<Timestamp, Error> {
    let cut = client.time().await? + CLOCK_MARGIN;
    let mut until_cut = client.subscribe(CONTROLLER_TOPIC).until(cut).open()?;
    while until_cut.next().await.transpose()?.is_some() {}
    Ok(cut)
}

#[cfg(test)]
mod tests {
    use tidings_graph::documents::{CopyReport, Report};

    use super::*;
    use crate::agent::examples::{add_agents, put, revision};

    #[test]
    fn a_phase_waits_until_every_live_agent_has_seen_it_and_stopped_its_old_copies() {
        let mut documents = Documents::default();
        add_agents(&mut documents, &["x", "y"]);
        let report = |is_present| Report {
            spec_revision: revision().to_string(),
            operators: [("a".into(), CopyReport { is_present, ..CopyReport::default() })].into(),
            ..Report::default()
        };
        put(&mut documents, "status/g/x", &report(true));
        assert_eq!(awaited_agent(&documents, "g", revision()).as_deref(), Some("x"));
        put(&mut documents, "status/g/x", &report(false));
        assert_eq!(awaited_agent(&documents, "g", revision()).as_deref(), Some("y"));
        documents.remove("agent/y");
        assert_eq!(awaited_agent(&documents, "g", revision()), None);
    }
}
