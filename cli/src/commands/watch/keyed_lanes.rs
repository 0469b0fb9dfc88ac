//! The table of each lane's keys, ids, schedules and retries that `tidings top` draws.

use std::time::Duration;

use tidings_client::vitals::{LaneVitals, Overview};

use crate::output::{or_dash, show_age};

pub const HEADER: [&str; 7] =
    ["LANE", "KEYS", "CONDITIONAL", "IDS", "SCHEDULES", "OVERDUE", "RETRYING"];

/// A row for each lane that has any such thing, as the lane's leader reports it.
pub fn rows(overview: &Overview) -> Vec<[String; 7]> {
    let mut numbered = Vec::new();
    for node in &overview.nodes {
        let Some(vitals) = &node.vitals else { continue };
        for (number, lane) in vitals.lanes.iter().enumerate() {
            if lane.leader.as_ref() != Some(&node.name) || is_unused(lane) {
                continue;
            }
            let (counts, limits) = (lane.indexes, vitals.index_limits);
            let overdue = Duration::from_secs(lane.schedule_overdue_seconds as u64);
            let row = [
                number.to_string(),
                with_share(counts.keys, limits.keys),
                with_share(counts.conditional_topics, limits.conditional_topics),
                with_share(counts.ids, limits.ids),
                with_share(counts.schedules, limits.schedules),
                or_dash((!overdue.is_zero()).then(|| show_age(overdue))),
                lane.awaiting_retry.to_string(),
            ];
            numbered.push((number, row));
        }
    }
    numbered.sort();
    numbered.into_iter().map(|(_, row)| row).collect()
}

fn is_unused(lane: &LaneVitals) -> bool {
    lane.indexes == Default::default() && lane.awaiting_retry == 0
}

/// A count, followed by its share of its limit.
fn with_share(count: u64, limit: u64) -> String {
    format!("{count} ({}%)", count * 100 / limit.max(1))
}

#[cfg(test)]
mod tests {
    use tidings_client::vitals::Vitals;
    use tidings_protocol::reports::node_overview;
    use tidings_protocol::{Member, NodeId};

    use super::*;

    #[test]
    fn only_a_leader_gives_a_row_and_only_for_a_lane_in_use() {
        let mut vitals = Vitals::default();
        vitals.index_limits.keys = 200;
        vitals.lanes = vec![LaneVitals::default(); 3];
        for (lane, (leader, keys)) in
            vitals.lanes.iter_mut().zip([("n1", 0), ("n2", 7), ("n1", 50)])
        {
            lane.leader = Some(leader.into());
            lane.indexes.keys = keys;
            lane.schedule_overdue_seconds = 12.5;
        }
        let member = Member::new(NodeId(1), "n1".into(), ([127, 0, 0, 1], 7400).into());
        let mut overview = Overview::default();
        overview.nodes = vec![node_overview(&member, Some(vitals))];
        assert_eq!(rows(&overview), [["2", "50 (25%)", "0 (0%)", "0 (0%)", "0 (0%)", "12s", "0"]]);
    }
}
