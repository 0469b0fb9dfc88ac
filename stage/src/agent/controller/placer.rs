//! Plans a graph again whenever its deployment no longer follows from the documents.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tidings_client::{Error, Stamp};
use tidings_graph::documents::{
    Documents, Lease, PLACEMENT_VERSION_KEY, Phase, plan_key, spec_key,
};
use tidings_graph::{Placement, WorkLimit};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::context::Controller;
use super::scaler::Scalers;
use crate::agent::bucket::{REQUEST_TIMEOUT, bucket, placing};
use crate::agent::placement::PlanInputs;

/// How often the placer looks for new agents, specs and plans.
const POLL_EVERY: Duration = Duration::from_millis(50);
/// How often it looks at a graph's measurements, and tries again what was short or has failed.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

/// Graphs are placed one at a time, since each takes room that the next must know of.
pub struct Placer {
    controller: Controller,
    /// The agents as they were at the last look.
    leases: BTreeMap<String, Lease>,
    graphs: BTreeMap<String, Review>,
}

/// What the placer remembers of one graph.
#[derive(Default)]
struct Review {
    /// When the graph was last looked at, and the revisions of its spec and its plan then.
    last: Option<(Instant, [Option<Stamp>; 2])>,
    /// A hash of the inputs with which the longer search last ran, so that it runs once for them.
    retried: Option<String>,
    scalers: Scalers,
}

/// A decision to plan a graph.
struct Job {
    inputs: PlanInputs,
    wanted: Option<Placement>,
    work_limit: WorkLimit,
    /// The revisions of the spec, the plan and the placement version, on which the new plan depends.
    revisions: [Option<Stamp>; 3],
}

impl Placer {
    pub fn new(controller: Controller) -> Self {
        Self { controller, leases: BTreeMap::new(), graphs: BTreeMap::new() }
    }

    pub async fn run(mut self) {
        loop {
            for graph in self.graphs_to_review() {
                let review = self.graphs.entry(graph.clone()).or_default();
                let job = review.decide(&self.controller.view.borrow(), &graph, Instant::now());
                let mut problem = None;
                if let Some(job) = job.filter(|_| self.controller.trusts_leases()) {
                    let is_retry = job.work_limit > WorkLimit::QUICK;
                    let grounds = job.inputs.retry_digest().filter(|_| is_retry);
                    match place(&self.controller, &graph, job).await {
                        Ok(true) => review.retried = grounds,
                        Ok(false) | Err(Error::Conflict(_)) => review.last = None,
                        Err(error) => problem = Some(format!("it cannot be placed: {error}")),
                    }
                }
                self.controller.note(&graph, |note| note.placement_problem = problem);
            }
            sleep(POLL_EVERY).await;
        }
    }

    /// The graphs whose documents or agents have changed, or that have not been looked at for a while.
    fn graphs_to_review(&mut self) -> Vec<String> {
        if !self.controller.trusts_leases() {
            return Vec::new();
        }
        let documents = self.controller.view.borrow();
        self.graphs.retain(|name, _| documents.specs().contains_key(name));
        let have_agents_changed = self.leases != *documents.leases();
        if have_agents_changed {
            self.leases = documents.leases().clone();
        }
        let is_due = |name: &&String| {
            let last = self.graphs.get(*name).and_then(|review| review.last);
            have_agents_changed
                || last.is_none_or(|(at, seen)| {
                    at.elapsed() >= REVIEW_EVERY || seen != revisions(&documents, name)
                })
        };
        documents.specs().keys().filter(is_due).cloned().collect()
    }
}

fn revisions(documents: &Documents, graph: &str) -> [Option<Stamp>; 2] {
    [spec_key(graph), plan_key(graph)].map(|key| documents.revision(&key))
}

impl Review {
    /// Whether to plan the graph, and how. The first answer to any change is a quick one, since work may
    /// be waiting for it. If that falls short, the planner gets one longer try.
    fn decide(&mut self, documents: &Documents, graph: &str, now: Instant) -> Option<Job> {
        let [spec_revision, plan_revision] = revisions(documents, graph);
        self.last = Some((now, [spec_revision, plan_revision]));
        let spec = documents.specs().get(graph).filter(|spec| spec.phase != Phase::Deleting)?;
        // With no agent left to take work, the plan is kept for those that come back.
        let inputs = Some(PlanInputs::new(documents, spec)).filter(PlanInputs::has_hosts)?;
        let (wanted, work_limit) = if !inputs.is_plan_current() {
            (None, WorkLimit::QUICK)
        } else if let Some(scaled) = self.scalers.decide(documents, &spec.graph, now) {
            (Some(scaled), WorkLimit::QUICK)
        } else if inputs.retry_digest().is_some_and(|it| Some(it) != self.retried) {
            (None, WorkLimit::NORMAL)
        } else {
            return None;
        };
        let revisions = [spec_revision, plan_revision, documents.revision(PLACEMENT_VERSION_KEY)];
        Some(Job { inputs, wanted, work_limit, revisions })
    }
}

/// Plans on another thread, and stores the result. Returns false if an agent came or went meanwhile.
async fn place(controller: &Controller, graph: &str, job: Job) -> Result<bool, Error> {
    let Job { inputs, wanted, work_limit, revisions: [spec, plan, version] } = job;
    let (client, mut view) = (&controller.client, controller.view.clone());
    let (agents, before) = {
        let documents = view.borrow();
        (Vec::from_iter(documents.leases().keys().cloned()), documents.deployment(graph).cloned())
    };
    let planning = spawn_blocking(move || inputs.plan(wanted.as_ref(), work_limit));
    let agents_changed = async { view.wait_for(|it| it.leases().keys().ne(&agents)).await.is_ok() };
    let deployment = tokio::select! {
        planned = planning => planned.map_err(|panic| Error::Failed(panic.to_string()))?,
        true = agents_changed => return Ok(false),
    };
    if before.as_ref() == Some(&deployment) {
        return Ok(true);
    }
    let (bucket, [put_plan, put_version]) =
        (bucket(client), placing(client, graph, &deployment, version)?);
    let checked = client.transaction().check(&bucket, spec_key(graph), spec).check(
        &bucket,
        plan_key(graph),
        plan,
    );
    checked.put(put_plan).put(put_version).timeout(REQUEST_TIMEOUT).await?;
    let before = before.unwrap_or_default();
    for operator in deployment.replicas.placement.keys() {
        let agents = deployment.agents_of(operator);
        if agents != before.agents_of(operator) {
            (controller.log)(&format!(
                "{graph}.{operator}: placed on {}",
                Vec::from_iter(agents).join(", ")
            ));
        }
    }
    for shortage in deployment.shortages.iter().filter(|it| !before.shortages.contains(it)) {
        (controller.log)(&format!("{graph}: {shortage}"));
    }
    // The next graph must see this placement. If the view stays behind, that graph's condition fails.
    let seen =
        async { view.wait_for(|it| it.revision(PLACEMENT_VERSION_KEY) != version).await.is_ok() };
    timeout(REQUEST_TIMEOUT, seen).await.ok();
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::examples::{add_agents, add_graph, graph, put};

    #[test]
    fn what_is_short_gets_one_longer_try_and_another_answer_when_an_agent_joins() {
        let (mut documents, mut review) = (Documents::default(), Review::default());
        let mut replicated = graph("g", &["a"]);
        replicated.operators[0].replicas = 2;
        add_graph(&mut documents, replicated);
        let mut step = |documents: &mut Documents| {
            let job = review.decide(documents, "g", Instant::now())?;
            review.retried = job.inputs.retry_digest();
            let deployment = job.inputs.plan(None, job.work_limit);
            put(documents, "plan/g", &deployment);
            Some((job.work_limit, deployment.agents_of("a").len(), deployment.shortages.len()))
        };
        assert_eq!(step(&mut documents), None);
        add_agents(&mut documents, &["x"]);
        assert_eq!(step(&mut documents), Some((WorkLimit::QUICK, 1, 1)));
        assert_eq!(step(&mut documents), Some((WorkLimit::NORMAL, 1, 1)));
        assert_eq!(step(&mut documents), None);
        add_agents(&mut documents, &["y"]);
        assert_eq!(step(&mut documents), Some((WorkLimit::QUICK, 2, 0)));
        assert_eq!(step(&mut documents), None);
    }
}
