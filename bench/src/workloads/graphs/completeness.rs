//! Measures a running graph's completeness under the pessimistic failure, from its agents' reports.
//!
//! Under that failure an operator goes on only while it has several replicas and all of them work, and what
//! a stopped one would have sent is missing downstream. Agents report their counts about twice a second. The
//! inputs between two counts survive only if no status in between showed their operator as stopped or cut
//! off, so the measure errs low.

use std::collections::{BTreeMap, BTreeSet};

use tidings_graph::documents::GraphStatus;

use super::agents::working_copies;

/// Sums up the inputs of all operators, from the first status that it is shown. Each operator must have
/// one edge into it.
#[derive(Default)]
pub struct CompletenessMeter {
    operators: BTreeMap<String, Counted>,
    inputs: u64,
    surviving_inputs: u64,
}

struct Counted {
    inputs: u64,
    /// Whether the operator would have gone on ever since it had that many inputs.
    has_gone_on: bool,
}

impl CompletenessMeter {
    pub fn observe(&mut self, status: &GraphStatus) {
        let mut going_on = BTreeSet::from_iter(status.sources.iter().map(|source| &source.name));
        for operator in &status.operators {
            let mut edges =
                status.edges.iter().filter(|it| !it.is_to_sink && it.to == operator.name);
            let goes_on = operator.replicas > 1
                && working_copies(operator) == operator.replicas as usize
                && edges.all(|edge| going_on.contains(&edge.from));
            if goes_on {
                going_on.insert(&operator.name);
            }
            let now = || Counted { inputs: operator.totals.inputs, has_gone_on: goes_on };
            let last = self.operators.entry(operator.name.clone()).or_insert_with(now);
            last.has_gone_on &= goes_on;
            let rise = operator.totals.inputs.saturating_sub(last.inputs);
            if rise > 0 {
                self.inputs += rise;
                self.surviving_inputs += if last.has_gone_on { rise } else { 0 };
                *last = now();
            }
        }
    }

    /// The inputs that would have been processed under the failure, over all that were.
    pub fn completeness(&self) -> f64 {
        self.surviving_inputs as f64 / self.inputs.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use tidings_graph::documents::{
        CopyStatus, EdgeStatus, OperatorStatus, Role, SourceStatus, Totals,
    };

    use super::*;

    /// The completeness of the chain `feed`, `a`, `b`. Each report has the inputs of each operator so far,
    /// and the role of each one's second replica.
    fn completeness(reports: &[(u64, [Role; 2])]) -> f64 {
        let mut meter = CompletenessMeter::default();
        for &(inputs, roles) in reports {
            let copy = |role| CopyStatus { is_on: true, role, ..Default::default() };
            let operator = |(name, role): (&str, Role)| OperatorStatus {
                name: name.into(),
                replicas: 2,
                copies: vec![copy(Role::Active), copy(role)],
                totals: Totals { inputs, ..Default::default() },
                ..Default::default()
            };
            let edge = |(from, to): (&str, &str)| EdgeStatus {
                from: from.into(),
                to: to.into(),
                ..Default::default()
            };
            meter.observe(&GraphStatus {
                sources: vec![SourceStatus { name: "feed".into(), ..Default::default() }],
                operators: ["a", "b"].into_iter().zip(roles).map(operator).collect(),
                edges: [("feed", "a"), ("a", "b")].map(edge).into(),
                ..Default::default()
            });
        }
        meter.completeness()
    }

    #[test]
    fn an_operator_counts_only_while_it_and_all_that_feeds_it_have_both_replicas() {
        use Role::{Cold, Hot};
        let steady = |roles| completeness(&[(5, roles), (15, roles)]);
        assert_eq!([[Hot, Hot], [Hot, Cold], [Cold, Hot]].map(steady), [1.0, 0.5, 0.0]);
    }

    #[test]
    fn inputs_that_may_have_come_while_a_replica_was_off_do_not_count() {
        let (on, off) = ([Role::Hot; 2], [Role::Cold; 2]);
        assert_eq!(completeness(&[(0, on), (0, off), (0, on), (10, on), (40, on)]), 0.75);
    }
}
