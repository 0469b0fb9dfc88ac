//! A name has one holder at a time, and nothing but a newer holder or a lack of room gets a publisher refused.

use std::collections::{BTreeMap, BTreeSet};

use super::{Evidence, Findings, Rule};
use crate::scenario::Kind;

pub(super) fn check(evidence: &Evidence<'_>, findings: &mut Findings) {
    let history = evidence.history;
    let mut stored = BTreeMap::new();
    // A node learns that there is room again at its next upkeep, which other faults may put off.
    let (scenario, config) = (evidence.scenario, evidence.scenario.node.history);
    let full_from = scenario
        .faults
        .iter()
        .filter(|fault| fault.kind == Kind::FullDisk)
        .map(|fault| fault.at.0)
        .min();
    let full_until =
        scenario.faults.iter().map(|fault| fault.ends(scenario)).max().unwrap_or_default()
            + 2 * config.upkeep
            + scenario.node.failover.election_timeout();
    for (id, sample) in history.published.iter().enumerate() {
        let speaker = &history.speakers[sample.publisher];
        let may_lack_room = config.limit.is_some()
            || full_from
                .is_some_and(|from| from <= sample.settled_at && sample.last_at <= full_until);
        let rivalled_name = speaker.plan.name.as_ref().filter(|_| !speaker.owns_name);
        findings.require(
            !sample.was_refused || rivalled_name.is_some() || may_lack_room,
            Rule::Refused,
            || format!("{} was refused sample {id}", speaker.name),
        );
        stored.extend(rivalled_name.zip(evidence.stamps[id]).map(|key| (key, id)));
    }
    let (mut holder, mut fenced) = (None, BTreeSet::new());
    for ((name, _), id) in stored {
        let publisher = history.published[id].publisher;
        fenced.extend(holder.replace(publisher).filter(|&earlier| earlier != publisher));
        findings.require(!fenced.contains(&publisher), Rule::Fencing, || {
            format!("sample {id} was stored after a newer holder had taken {name:?}")
        });
    }
}
