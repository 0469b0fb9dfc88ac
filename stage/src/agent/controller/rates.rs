//! Counts what arrives at a graph's sources, and puts in force the configuration that the monitor picks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tidings_client::{Error, Event, Reliability, Subscribe, Subscription};
use tidings_graph::documents::{Deployment, Documents, plan_key};
use tidings_graph::{Configuration, RateMonitor, Source};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::context::Controller;
use crate::agent::bucket::{RETRY_PAUSE, replace};

const MEASURE_EVERY: Duration = Duration::from_millis(250);
/// The weight of the latest measurement in the rate that is shown.
const SMOOTHING: f64 = 0.25;

/// What a monitor is made for.
#[derive(PartialEq)]
struct Subject {
    /// The sources whose rates the file gives. Any other would be above its planned rate for good.
    sources: Vec<Source>,
    /// The rates of each configuration.
    rates: Vec<BTreeMap<String, f64>>,
}

impl Subject {
    /// `None` if the graph has nothing to switch between.
    fn of(documents: &Documents, graph: &str) -> Option<Self> {
        let configurations = &documents.deployment(graph)?.replicas.configurations;
        let sources = documents.specs().get(graph)?.graph.sources.iter();
        (configurations.len() > 1).then(|| Self {
            sources: sources.filter(|source| !source.rates.is_empty()).cloned().collect(),
            rates: configurations.iter().map(|it| it.rates.clone()).collect(),
        })
    }
}

pub async fn monitor_rates(controller: &Controller, graph: &str) {
    loop {
        let subject = Subject::of(&controller.view.borrow(), graph);
        let Some(subject) = subject else {
            sleep(MEASURE_EVERY).await;
            continue;
        };
        let problem = monitor(controller, graph, &subject).await.err();
        let has_failed = problem.is_some();
        controller.note(graph, |note| {
            note.source_rates.clear();
            note.monitor_problem = problem.map(|it| format!("the rate monitor has failed: {it}"));
        });
        if has_failed {
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// Monitors until the graph's sources or configurations change.
async fn monitor(controller: &Controller, graph: &str, subject: &Subject) -> Result<(), Error> {
    let (client, key) = (&controller.client, plan_key(graph));
    let (mut counters, mut counts) = (JoinSet::new(), BTreeMap::new());
    for Source { name, topics, filter, .. } in &subject.sources {
        let request = topics[1..].iter().fold(client.subscribe(&topics[0]), Subscribe::pattern);
        let request = filter.iter().fold(request, Subscribe::filter);
        let count = Arc::new(AtomicU64::new(0));
        counters.spawn(count_arrivals(
            request.reliability(Reliability::BestEffort).await?,
            count.clone(),
        ));
        counts.insert(name.clone(), count);
    }
    let of_rates =
        |rates: &BTreeMap<_, _>| Configuration { rates: rates.clone(), ..Default::default() };
    let in_force =
        controller.view.borrow().deployment(graph).map_or(usize::MAX, |it| it.configuration);
    let mut monitor =
        RateMonitor::starting_in(&Vec::from_iter(subject.rates.iter().map(of_rates)), in_force);
    let mut measured_at = Instant::now();
    loop {
        sleep(MEASURE_EVERY).await;
        if let Some(ended) = counters.try_join_next() {
            return Err(ended.unwrap_or_else(|panic| Error::Failed(panic.to_string())));
        }
        let span = measured_at.elapsed();
        measured_at += span;
        let rate = |count: &AtomicU64| count.swap(0, Ordering::Relaxed) as f64 / span.as_secs_f64();
        let rates = BTreeMap::from_iter(counts.iter().map(|(name, it)| (name.clone(), rate(it))));
        monitor.handle_rates(span, &rates);
        controller.note(graph, |note| {
            note.monitor_problem = None;
            for (name, rate) in rates {
                let shown = note.source_rates.entry(name).or_insert(rate);
                *shown = ((*shown + SMOOTHING * (rate - *shown)) * 100.0).floor() / 100.0;
            }
        });
        let configuration = monitor.configuration();
        let switch = {
            let documents = controller.view.borrow();
            if Subject::of(&documents, graph).as_ref() != Some(subject) {
                return Ok(());
            }
            let outdated =
                documents.deployment(graph).filter(|it| it.configuration != configuration);
            let switched = outdated.map(|it| Deployment { configuration, ..it.clone() });
            switched.map(|it| replace(client, &key, &it, documents.revision(&key))).transpose()?
        };
        if let Some(switch) = switch {
            match switch.await {
                Ok(_) => {
                    let rates = &subject.rates[configuration];
                    (controller.log)(&format!(
                        "{graph}: switched to the configuration for {rates:?}"
                    ));
                }
                Err(Error::Conflict(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// A best-effort subscriber that cannot keep up is told how many samples it skips, so those count too.
async fn count_arrivals(mut source: Subscription, arrivals: Arc<AtomicU64>) -> Error {
    loop {
        let count = match source.next().await {
            Some(Ok(Event::Sample(_))) => 1,
            Some(Ok(Event::Skipped { count, .. })) => count,
            Some(Ok(_)) => 0,
            Some(Err(error)) => return error,
            None => return Error::Failed("the subscription has ended".into()),
        };
        arrivals.fetch_add(count, Ordering::Relaxed);
    }
}
