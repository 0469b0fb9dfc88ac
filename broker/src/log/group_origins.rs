//! When each of a lane's groups was made, and who has lately moved it by a seek.
//!
//! A client repeats a seek or a deletion until it gets a response. By then the group may have a new holder,
//! or have been made again. These records show that such a request has taken effect, so that it does not
//! take effect twice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::consumer_groups::{ConsumerGroups, GroupChange};

/// The callers of this many of a group's latest seeks are kept.
const MAX_RECENT_SEEKS: usize = 8;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Origin {
    /// The fencing number under which the group was made. It is 0 for a group that format 1 stored.
    first_fence: u64,
    /// The caller of each recent seek, oldest first.
    recent_seeks: Vec<u64>,
}

/// The origins of one lane's groups, by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupOrigins(BTreeMap<String, Origin>);

impl GroupOrigins {
    /// Whether the group `name` was made after the fencing number `fence` was issued.
    pub fn is_newer_than(&self, name: &str, fence: u64) -> bool {
        self.0.get(name).is_some_and(|origin| origin.first_fence > fence)
    }

    /// Whether a seek by `caller` has moved the group `name`.
    pub fn was_moved_by(&self, name: &str, caller: u64) -> bool {
        self.0.get(name).is_some_and(|origin| origin.recent_seeks.contains(&caller))
    }

    /// Applies a change to the group `name`. `groups` must not have applied it yet.
    pub(super) fn apply(&mut self, name: &str, change: &GroupChange, groups: &ConsumerGroups) {
        match change {
            GroupChange::Put(_) | GroupChange::PutForMqtt(_) if !groups.all.contains_key(name) => {
                let first_fence = groups.last_fence + 1;
                self.0.insert(name.to_owned(), Origin { first_fence, recent_seeks: Vec::new() });
            }
            GroupChange::Put(new) if new.generation == 0 => {
                let seeks = &mut self.0.entry(name.to_owned()).or_default().recent_seeks;
                if seeks.len() == MAX_RECENT_SEEKS {
                    seeks.remove(0);
                }
                seeks.push(new.holder);
            }
            GroupChange::Remove => drop(self.0.remove(name)),
            _ => {}
        }
    }
}
