//! The state machine of a lane. Every replica builds the same state from the log alone, and a
//! checkpoint holds it.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidings_protocol::Timestamp;
use tidings_protocol::access::{is_scoped_owner, user_of};
use tidings_protocol::wire::GroupRecord;
use tidings_replication::StorageError;

use super::changelogs::Changelogs;
use super::consumer_groups::{ConsumerGroups, GroupChange};
use super::entry::{Content, Entry};
use super::group_origins::GroupOrigins;
use super::mqtt_sessions::MqttSessions;
use super::named_publishers::NamedPublishers;
use super::publishers::Publishers;
use super::range_tombstone::RangeTombstones;
use super::retries::RetryTable;
use super::tables::Tables;

/// How many elections that missed a voter are remembered. A replica that stays away for more of
/// them cannot find the one that truncated its log.
const MAX_PARTIAL_ELECTIONS: usize = 16;

/// A listing gives at most this many ranges of a group's cursor, so that a page fits any frame.
const MAX_LISTED_RANGES: usize = 32 << 10;

/// The result of applying a lane's committed entries in order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LaneState {
    /// The time through which history is committed and applied.
    pub head: Timestamp,
    /// Each publisher's sequence numbers and recent outcomes, for detecting duplicates.
    pub publishers: Publishers,
    /// What has been removed from the lane's history.
    pub range_tombstones: Arc<RangeTombstones>,
    /// The durable subscriptions and groups whose names hash to this lane.
    pub groups: ConsumerGroups,
    /// The MQTT sessions whose client ids hash to this lane.
    pub mqtt_sessions: MqttSessions,
    /// The labels and content digests of named publishers.
    pub named_publishers: NamedPublishers,
    /// The head at each of the latest [`Content::MissedVoters`], oldest first.
    pub heads_at_partial_elections: Vec<Timestamp>,
    /// The names of the groups that MQTT shared subscriptions have made.
    pub mqtt_groups: BTreeSet<String>,
    /// The indexes of keys, ids and schedules.
    pub tables: Tables,
    /// The failed samples and the redriven dead letters of the groups.
    pub retries: RetryTable,
    /// Where the groups' steps store their keys.
    pub changelogs: Changelogs,
    /// When the groups were made, and who has moved them.
    pub group_origins: GroupOrigins,
}

impl LaneState {
    /// Decodes a checkpoint. Empty `bytes` give the state before the first entry.
    pub fn decode(bytes: &[u8]) -> Result<Self, StorageError> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let damaged = |_| StorageError::damaged("the checkpoint");
        // Format 1 ends after these fields.
        let ((head, publishers, range_tombstones, groups, mqtt_sessions), rest) =
            postcard::take_from_bytes(bytes).map_err(damaged)?;
        let (
            named_publishers,
            heads_at_partial_elections,
            mqtt_groups,
            tables,
            retries,
            changelogs,
            group_origins,
        ) = match rest {
            [] => Default::default(),
            _ => postcard::from_bytes(rest).map_err(damaged)?,
        };
        Ok(Self {
            head,
            publishers,
            range_tombstones,
            groups,
            mqtt_sessions,
            named_publishers,
            heads_at_partial_elections,
            mqtt_groups,
            tables,
            retries,
            changelogs,
            group_origins,
        })
    }

    /// The durable subscription or group `name`, which must exist, as it is listed for operators.
    pub fn group_record(&self, name: &str) -> GroupRecord {
        let group = &self.groups.all[name];
        let retries = self.retries.of(name);
        GroupRecord {
            name: name.to_owned(),
            owner: user_of(&group.owner).to_owned(),
            has_scoped_owner: is_scoped_owner(&group.owner),
            began: group.began.clone(),
            spec: group.spec.clone(),
            cursor: group.cursor.with_max_ranges(MAX_LISTED_RANGES),
            fence: group.fence,
            last_used: group.last_used,
            is_expired: group.is_expired,
            dead_letters: retries.dead_letters(group),
            redriven: retries.redriven_count,
            retrying: (retries.failures.len() + group.attempts.len()) as u64,
            activity: group.step_state.activity.clone(),
        }
    }

    /// Indexes the entry's records of keys and schedules.
    fn index_records(&mut self, entry: &Entry) {
        for (time, record, _) in entry.records() {
            self.tables.apply_record(&record, time);
        }
    }

    /// Applies the next committed entry.
    ///
    /// # Panics
    ///
    /// If the entry's time is not later than `head`.
    pub fn apply(&mut self, entry: &Entry) {
        assert!(entry.time > self.head, "stamps rise along a lane");
        let previous_head = std::mem::replace(&mut self.head, entry.last_time());
        self.publishers.apply(entry);
        self.named_publishers.apply(entry, &self.publishers);
        if let Some((name, change)) = entry.content.group_change() {
            self.retries.apply(name, change, entry, &self.groups);
            self.group_origins.apply(name, change, &self.groups);
            let changelog_samples = self.changelogs.apply(name, entry);
            self.groups.apply(name, change, entry.time, entry.count() - changelog_samples);
            match change {
                GroupChange::PutForMqtt(_) => _ = self.mqtt_groups.insert(name.to_owned()),
                GroupChange::Remove => _ = self.mqtt_groups.remove(name),
                _ => {}
            }
        }
        match &entry.content {
            Content::MissedVoters => {
                if self.heads_at_partial_elections.len() == MAX_PARTIAL_ELECTIONS {
                    self.heads_at_partial_elections.remove(0);
                }
                self.heads_at_partial_elections.push(previous_head);
            }
            Content::RangeTombstone(tombstone) => {
                if let (Some(pattern), true) = (&tombstone.id.pattern, tombstone.id.is_purge()) {
                    self.tables.apply_purge(pattern, tombstone.through);
                }
                Arc::make_mut(&mut self.range_tombstones).apply(tombstone.clone())
            }
            Content::Keyed { keyed, .. } => {
                self.tables.apply(keyed);
                self.index_records(entry);
            }
            // Compacted entries are applied only by a rebuild that has lost its checkpoint.
            Content::Kept(_) | Content::MultiBatch { group_change: None, .. } => {
                self.index_records(entry)
            }
            Content::MqttSession { client, change, .. } => {
                self.mqtt_sessions.apply(client, change, entry.time)
            }
            _ => {}
        }
    }
}
