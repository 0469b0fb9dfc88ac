//! Runs a stage with no cluster, for `tidings run --offline` and `tidings graph test`.

use tidings_client::{Error, Timestamp};

use crate::engine::Engine;
use crate::keyed::Keys;
use crate::measurements::Counts;
use crate::plan::Plan;
use crate::policies::Consistency;
use crate::samples::{Input, Output};

/// Takes inputs from `next_input` until it gives `None`, and passes what a live stage would publish to
/// `on_output`, in the same order. All windows close at the end, and the timers that are set by then
/// fire. A program that keeps failing ends the run, since nobody is there to mend it.
///
/// Inputs must come in the order of their source stamps. What depends on a cluster or on the speed of
/// the run is left out: partitions, the queue, deadlines, consistency and reports of progress.
pub async fn run_offline<E: From<Error>>(
    plan: Plan,
    mut next_input: impl AsyncFnMut() -> Result<Option<Input>, E>,
    mut on_output: impl FnMut(Output) -> Result<(), E>,
) -> Result<Counts, E> {
    let max_failures = plan.max_attempts.saturating_mul(2).saturating_add(plan.paths.len() as u32);
    let (log, merges) = (plan.log.clone(), plan.merges_upstreams());
    let mut engine = Engine::new(without_cluster(plan));
    let mut counts = Counts::default();
    let mut has_more = true;
    let mut last_source = Timestamp::START;
    engine.begin(None, Keys::default())?;
    while has_more || !engine.is_idle() || !engine.wind_down() {
        engine.advance()?;
        let (failures, last_failure) = engine.failures_since_last_answer();
        if failures > max_failures {
            return Err(Error::Failed(format!("giving up, since {last_failure}")).into());
        }
        let mut has_stored = false;
        while let Some(step) = engine.take_step() {
            has_stored = true;
            counts.add(&step.counts);
            for output in step.outputs {
                on_output(output)?;
            }
        }
        if has_stored {
            continue;
        }
        let has_room = has_more && engine.has_room();
        tokio::select! {
            biased;
            input = next_input(), if has_room => {
                let input = input?;
                has_more = input.is_some();
                let source = input.as_ref().and_then(|input| input.details.source);
                last_source = source.unwrap_or(last_source).max(last_source);
                if let Some(input) = input {
                    engine.push(input)?;
                }
                if merges {
                    // More inputs may have the last source stamp, but none an earlier one.
                    engine.push_progress(if has_more { last_source.previous() } else { last_source });
                }
            },
            report = engine.wait() => if let Some(report) = report {
                engine.handle(report).await;
            },
        }
    }
    if let count @ 1.. = engine.keys_with_timers() {
        log(&format!(
            "keys with timers that other timers set at the end, and did not fire: {count}"
        ));
    }
    Ok(counts)
}

fn without_cluster(mut plan: Plan) -> Plan {
    for edge in &mut plan.edges {
        edge.deadline = None;
    }
    for destination in &mut plan.destinations {
        destination.reports_progress = false;
    }
    Plan {
        partitions: 1,
        partition: 0,
        queue: None,
        consistency: Consistency::Strong,
        client: None,
        ..plan
    }
}
