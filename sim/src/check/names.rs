//! A name has one holder at a time, and nothing but a newer holder gets a publisher refused.

use std::collections::{BTreeMap, BTreeSet};

use super::{Evidence, Findings, Rule};

pub(super) fn check(evidence: &Evidence<'_>, findings: &mut Findings) {
    let history = evidence.history;
    let mut stored = BTreeMap::new();
    for (id, sample) in history.published.iter().enumerate() {
        let speaker = &history.speakers[sample.publisher];
        let rivalled_name = speaker.plan.name.as_ref().filter(|_| !speaker.owns_name);
        findings.require(!sample.was_refused || rivalled_name.is_some(), Rule::Refused, || {
            format!("{} was refused sample {id}", speaker.name)
        });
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
