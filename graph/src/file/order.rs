//! Sorts the nodes of a directed graph so that each follows its inputs, or finds a cycle.

use std::collections::BTreeSet;

/// Sorts the nodes `0..inputs.len()`, and keeps their order where it is free. The error is a cycle, in
/// which each node feeds the next and the last feeds the first.
pub(super) fn topological_order(inputs: &[BTreeSet<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let mut outputs = vec![Vec::new(); inputs.len()];
    for (node, feeders) in inputs.iter().enumerate() {
        for &feeder in feeders {
            outputs[feeder].push(node);
        }
    }
    let mut waits_for = Vec::from_iter(inputs.iter().map(BTreeSet::len));
    let mut ready = BTreeSet::from_iter((0..inputs.len()).filter(|&node| waits_for[node] == 0));
    let mut order = Vec::new();
    while let Some(node) = ready.pop_first() {
        order.push(node);
        for &next in &outputs[node] {
            waits_for[next] -= 1;
            if waits_for[next] == 0 {
                ready.insert(next);
            }
        }
    }
    let Some(mut node) = waits_for.iter().position(|&count| count > 0) else { return Ok(order) };
    // Every node that is left has an input that is left, so a walk along inputs meets itself.
    let mut walk = Vec::new();
    while !walk.contains(&node) {
        walk.push(node);
        node = *inputs[node].iter().find(|&&feeder| waits_for[feeder] > 0).expect("it is waiting");
    }
    let mut cycle = Vec::from_iter(walk.into_iter().skip_while(|&walked| walked != node));
    cycle.reverse();
    let first = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap_or(0);
    cycle.rotate_left(first);
    Err(cycle)
}
