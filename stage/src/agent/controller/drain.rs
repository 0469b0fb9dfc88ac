//! Finds out whether the edges that a change removes are empty, by reading on from the stages' cursors.

use std::collections::BTreeSet;
use std::time::Duration;

use tidings_client::{Client, Error, Event, PartitionName, Subscribe, SubscriptionInfo, Timestamp};
use tidings_graph::Operator;
use tidings_graph::documents::{Documents, Phase, Role, Spec};

use super::context::Controller;
use crate::samples::PROGRESS_ATTRIBUTE;

/// An agent's report shows an input that waits within this long.
const REPORT_DELAY: Duration = Duration::from_millis(900);

/// The first operator that has yet to finish an input of a removed edge.
///
/// Operators are asked in the order of the old graph. So an edge's sender has been found done before
/// the edge is read, and nothing more can come on it.
pub async fn undrained_operator(
    controller: &Controller,
    spec: &Spec,
) -> Result<Option<String>, Error> {
    let Phase::Draining { previous, cut } = &spec.phase else { return Ok(None) };
    let client = &controller.client;
    let all = client.subscriptions().await?;
    for operator in &previous.operators {
        let (name, stage) = (&operator.name, previous.stage_name(&operator.name));
        let groups =
            Vec::from_iter(all.iter().filter(|it| PartitionName::parse(&it.name).stage == stage));
        for edge in spec.removed_inputs(name) {
            let (patterns, until) = match previous.source(&edge.from) {
                Some(source) => (source.topics.clone(), Some(cut.previous())),
                None => (vec![previous.edge_topic(&edge.from, name)], None),
            };
            let mut is_done = groups.len() >= operator.options.partitions as usize;
            for group in &groups {
                is_done = is_done && !has_inputs(client, group, &patterns, until).await?;
            }
            if !is_done {
                return Ok(Some(name.clone()));
            }
        }
        // Such an operator's cursor may be past inputs that it has yet to finish.
        let may_hold_inputs = spec.input_holders.contains(name);
        if may_hold_inputs && spec.graph.operator(name).is_none() {
            tokio::time::sleep(REPORT_DELAY).await;
            if !holds_no_inputs(&controller.view.borrow(), &previous.name, operator) {
                return Ok(Some(name.clone()));
            }
        }
    }
    Ok(None)
}

/// Whether every partition of the operator has a holder, and none has an acknowledged input left to do.
fn holds_no_inputs(documents: &Documents, graph: &str, operator: &Operator) -> bool {
    let (mut active, mut held) = (BTreeSet::new(), 0);
    for (_, report) in documents.reports(graph) {
        if let Some(copy) = report.operators.get(&operator.name).filter(|copy| copy.is_current) {
            let roles = copy.roles.iter().filter(|(_, role)| **role == Role::Active);
            active.extend(roles.map(|(partition, _)| *partition));
            held += copy.held;
        }
    }
    active.len() == operator.options.partitions as usize && held == 0
}

/// Whether a group has any input left on these patterns, up to `until` or else now.
async fn has_inputs(
    client: &Client,
    group: &SubscriptionInfo,
    patterns: &[String],
    until: Option<Timestamp>,
) -> Result<bool, Error> {
    let request = patterns[1..].iter().fold(client.subscribe(&patterns[0]), Subscribe::pattern);
    let request = group.filter.iter().fold(request, Subscribe::filter);
    let request = request.filter(format!("`{PROGRESS_ATTRIBUTE}` IS NULL"));
    let request = request.order(group.order).after(group.cursor.clone()).max_unacked(16);
    let mut inputs = match until {
        Some(time) => request.until(time).open()?,
        None => request.until_now().open()?,
    };
    while let Some(event) = inputs.next().await.transpose()? {
        if let Event::Sample(_) = event {
            return Ok(true);
        }
    }
    Ok(false)
}
