//! Which changelog each of a lane's groups keeps its keys in, and how far that has come.
//!
//! This table is separate from [`ConsumerGroups`](super::ConsumerGroups), which must keep the encoding of
//! format 1. It is built from the *markers*: the last sample of each entry that writes to a changelog.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidings_protocol::Record;
use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::wire::Changelog;

use super::entry::Entry;

/// The changelogs of one lane's groups, by the group's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changelogs(BTreeMap<String, Changelog>);

impl Changelogs {
    /// The changelog of the group `name`. `None` if it has stored no key since it was made or reset.
    pub fn of(&self, name: &str) -> Option<&Changelog> {
        self.0.get(name)
    }

    /// Applies an entry that changes the group `name`. Returns how many of the entry's samples are of the
    /// changelog.
    pub(super) fn apply(&mut self, name: &str, entry: &Entry) -> u32 {
        let Some((_, batch)) = entry.batches().last() else { return 0 };
        let records = batch.records().map(|(record, _)| record);
        let is_of_changelog = |record: &Record<'_>| record.topic.starts_with(STATE_PREFIX);
        let Some(marker) = records.take_while(is_of_changelog).last() else { return 0 };
        if marker.is_clear() {
            self.0.remove(name);
            return batch.count;
        }
        let last_marker = entry.last_time();
        match self.0.get_mut(name).filter(|known| known.marker_topic == marker.topic) {
            Some(known) => known.last_marker = last_marker,
            None => {
                let marker_topic = marker.topic.to_owned();
                let new = Changelog { marker_topic, began: entry.time, last_marker };
                self.0.insert(name.to_owned(), new);
            }
        }
        batch.count
    }
}
