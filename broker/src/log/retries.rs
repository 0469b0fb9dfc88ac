//! What a lane keeps for its groups' retries and redrives: each failed sample's attempts and due
//! time, and which dead letters have been given back.
//!
//! This stands beside [`ConsumerGroups`], whose encoding is that of format 1. A change holds only
//! what is new, so its size does not follow the number of samples that wait.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidings_protocol::access::{DEAD_LETTER_PREFIX, REDRIVE_PREFIX};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::GroupKind;
use tidings_protocol::wire::PartitionName;
use tidings_protocol::{Cursor, Stamp, Timestamp};

use super::consumer_groups::{ConsumerGroup, ConsumerGroups, GroupChange};
use super::entry::Entry;
use super::failure::{Failure, forget_passed};

/// The counts of this many of a group's latest redrives are kept, for callers that ask again.
const MAX_RECENT_REDRIVES: usize = 16;

/// The retries and redrives of one shared group or standby group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupRetries {
    /// When the group was made. Earlier dead letters are of another group of the same name.
    pub made_at: Timestamp,
    /// The samples that have failed and are not done. The dispatcher's bounds limit them.
    pub failures: BTreeMap<Stamp, Failure>,
    /// Has passed the dead letters that were given back. `None` before the first redrive.
    pub redriven: Option<Box<Cursor>>,
    /// How many dead letters were given back.
    pub redriven_count: u64,
    /// The fencing number at which the group was made or last moved by a seek.
    redrive_topic_number: u64,
    /// How many dead letters a stage's steps have stored.
    stage_dead_letters: u64,
    /// The caller of each recent redrive and how many dead letters it gave back, oldest first.
    recent_redrives: Vec<(u64, u64)>,
}

impl GroupRetries {
    /// The topic of the copies that redrives store for the group `name`. A seek changes it, so that a
    /// group which reads its samples again does not also read their copies.
    pub fn redrive_topic(&self, name: &str) -> String {
        format!("{REDRIVE_PREFIX}{name}/{}", self.redrive_topic_number)
    }

    /// How many dead letters `group` has stored, as a shared group or as a stage.
    pub fn dead_letters(&self, group: &ConsumerGroup) -> u64 {
        group.dead_letters + self.stage_dead_letters
    }

    /// How many dead letters the redrive of this caller has given back.
    pub fn redriven_by(&self, caller: u64) -> u64 {
        let recent = self.recent_redrives.iter().find(|(other, _)| *other == caller);
        recent.map_or(0, |&(_, count)| count)
    }

    fn apply_redrive(&mut self, caller: u64, letters: &Cursor, count: u64) {
        match &mut self.redriven {
            _ if Bug::RepeatedRedrive.is_planted() => {}
            Some(redriven) => redriven.merge(letters),
            None => self.redriven = Some(letters.clone().into()),
        }
        self.redriven_count += count;
        let total = self.redriven_by(caller) + count;
        self.recent_redrives.retain(|(other, _)| *other != caller);
        if self.recent_redrives.len() == MAX_RECENT_REDRIVES {
            self.recent_redrives.remove(0);
        }
        self.recent_redrives.push((caller, total));
    }
}

/// The [`GroupRetries`] of one lane's groups, by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RetryTable(BTreeMap<String, GroupRetries>);

impl RetryTable {
    /// The record of the group `name`. A durable subscription has a blank one, and so at first does a
    /// group that format 1 stored.
    pub fn of(&self, name: &str) -> &GroupRetries {
        static BLANK: GroupRetries = GroupRetries {
            made_at: Timestamp::START,
            failures: BTreeMap::new(),
            redriven: None,
            redriven_count: 0,
            redrive_topic_number: 0,
            stage_dead_letters: 0,
            recent_redrives: Vec::new(),
        };
        self.0.get(name).unwrap_or(&BLANK)
    }

    fn of_mut(&mut self, name: &str) -> &mut GroupRetries {
        self.0.entry(name.to_owned()).or_default()
    }

    /// Applies the entry's change to the group `name`. `groups` must not have applied it yet.
    pub(super) fn apply(
        &mut self,
        name: &str,
        change: &GroupChange,
        entry: &Entry,
        groups: &ConsumerGroups,
    ) {
        match (change, groups.all.get(name)) {
            (GroupChange::Put(new) | GroupChange::PutForMqtt(new), old)
                if new.generation == 0 && new.spec.kind != GroupKind::Durable =>
            {
                let retries = self.of_mut(name);
                if old.is_none() {
                    *retries = GroupRetries { made_at: entry.time, ..GroupRetries::default() };
                }
                retries.failures.clear();
                retries.redrive_topic_number = groups.last_fence + 1;
            }
            (GroupChange::Progress { cursor, failures: changes }, Some(group)) => {
                let failures = &mut self.of_mut(name).failures;
                for &(stamp, attempts) in &group.attempts {
                    failures.insert(stamp, Failure::from_count(attempts));
                }
                for (stamp, failure) in changes {
                    match failure {
                        Some(failure) => failures.insert(*stamp, failure.clone()),
                        None => failures.remove(stamp),
                    };
                }
                forget_passed(failures, &cursor.position);
            }
            (GroupChange::Step { .. }, Some(_)) => {
                let stage = PartitionName::parse(name).stage;
                let is_letter = |topic: &str| topic.strip_prefix(DEAD_LETTER_PREFIX) == Some(stage);
                let count =
                    entry.records().filter(|(_, record, _)| is_letter(record.topic)).count();
                if count > 0 {
                    self.of_mut(name).stage_dead_letters += count as u64;
                }
            }
            (GroupChange::Redrive { caller, letters }, Some(_)) => {
                self.of_mut(name).apply_redrive(*caller, letters, entry.count().into())
            }
            (GroupChange::Expire, _) => {
                if let Some(retries) = self.0.get_mut(name) {
                    retries.failures.clear();
                }
            }
            (GroupChange::Remove, _) => drop(self.0.remove(name)),
            _ => {}
        }
    }
}
