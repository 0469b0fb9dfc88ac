//! The two releases that a simulated node can run, and the check on the cluster's feature level.
//!
//! Both releases are this code. They differ only in the feature levels that a node says it knows.

use tidings_protocol::{ClusterMap, FeatureLevels};

use crate::check::{Rule, Violation};

/// The release that every node runs at first, and after a `roll-back`.
pub const THIS_RELEASE: FeatureLevels = FeatureLevels::OWN;
/// The release that a node runs after an `upgrade`.
pub const NEXT_RELEASE: FeatureLevels =
    FeatureLevels { oldest: THIS_RELEASE.newest, newest: THIS_RELEASE.newest + 1 };

/// Checks that every member knows the map's feature level. `nodes` has each node's name, with the levels of
/// the release that it last started with.
pub fn check_feature_level(
    map: &ClusterMap,
    nodes: impl Iterator<Item = (String, FeatureLevels)>,
) -> Result<(), Violation> {
    let level = map.feature_level;
    if level == THIS_RELEASE.newest {
        return Ok(());
    }
    for (name, levels) in nodes {
        if map.member_named(&name).is_some() && !levels.contains(level) {
            let detail =
                format!("the cluster was at level {level}, while {name} knew only {levels}");
            return Err(Violation { rule: Rule::FeatureLevel, detail });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tidings_node::founding_map;
    use tidings_protocol::{Member, NodeId};

    use super::*;

    #[test]
    fn only_a_member_that_lacks_the_clusters_level_breaks_the_rule() {
        let member = Member::new(NodeId(1), "n1".into(), ([127, 0, 0, 1], 1).into());
        let map = ClusterMap { feature_level: NEXT_RELEASE.newest, ..founding_map(vec![member]) };
        let broken_rule = |name: &str, release| {
            check_feature_level(&map, [(name.to_owned(), release)].into_iter())
                .err()
                .map(|found| found.rule)
        };
        assert_eq!(broken_rule("n1", THIS_RELEASE), Some(Rule::FeatureLevel));
        assert_eq!(broken_rule("n1", NEXT_RELEASE), None);
        assert_eq!(broken_rule("n2", THIS_RELEASE), None);
    }
}
