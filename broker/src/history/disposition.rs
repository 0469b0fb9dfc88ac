//! Decides what compaction would do with one sample. Counting a block and rewriting it use the same
//! decision.
//!
//! A sample may be kept for two reasons: as history, or as its topic's current retained value.

use std::io;

use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::GapReason;
use tidings_protocol::{Record, Retention, Stamp, Timestamp};

use super::catalog::Catalog;
use super::changelog_index::ChangelogIndex;
use super::round::CleanerInput;

/// What becomes of one sample, now and later.
#[derive(Debug, Default)]
pub struct Disposition {
    /// The retention with which the sample is kept. `None` if it can be dropped.
    pub kept_as: Option<Retention>,
    /// The index of the policy that governs the sample, as in `CleanerInput::policy_index_of`.
    pub policy_index: usize,
    /// Whether the sample is kept only as history, so that a range tombstone would free it.
    pub is_trimmable: bool,
    /// The sample can be dropped once its lane's log has a range tombstone with this reason.
    pub awaits_tombstone: Option<GapReason>,
    /// The sample is still flagged as retained, but the value of this time has replaced it.
    pub replaced_at: Option<Timestamp>,
    /// Whether the sample is a cleared or expired retained value, which stays only to keep older
    /// values from coming back.
    pub is_retained_tombstone: bool,
    /// Whether the sample is of a changelog, and the horizon has yet to pass it.
    pub awaits_horizon: bool,
    /// When time alone will change this disposition.
    pub changes_at: Option<Timestamp>,
}

impl Disposition {
    /// Decides on a sample of a stage's changelog, which no policy or pin bears on. It stays until the
    /// horizon has passed whatever replaced it.
    fn in_changelog(
        record: &Record<'_>,
        time: Timestamp,
        input: &CleanerInput,
        (catalog, changelogs): (&mut Catalog, &ChangelogIndex),
    ) -> io::Result<Self> {
        let kept = Self { kept_as: Some(record.retention), ..Self::default() };
        if time > changelogs.through() {
            return Ok(Self { awaits_horizon: true, ..kept });
        }
        let replaced_at = changelogs.replaced_at(record.topic, time, catalog)?;
        Ok(if replaced_at.is_some() {
            Self { replaced_at, ..Self::default() }
        } else if !record.is_clear() {
            kept
        } else if time > input.all_clean_through && !Bug::EarlyTombstone.is_planted() {
            Self { is_retained_tombstone: true, ..kept }
        } else {
            Self::default()
        })
    }

    /// Decides on a sample. `origin` is its batch's publish time, from which its lifespan counts.
    /// `catalog` tells whether the sample is still its topic's retained value, or among its last N.
    /// `changelogs` are those of the sample's lane.
    pub fn of(
        record: &Record<'_>,
        stamp: Stamp,
        origin: Timestamp,
        input: &CleanerInput,
        (catalog, changelogs): (&mut Catalog, &ChangelogIndex),
    ) -> io::Result<Self> {
        let topic = record.topic;
        let time = stamp.time();
        if topic.starts_with(STATE_PREFIX) {
            return Self::in_changelog(record, time, input, (catalog, changelogs));
        }
        let tombstones = &input.lanes[stamp.lane().index()].range_tombstones;
        let mut result = Self { policy_index: input.policy_index_of(topic), ..Self::default() };
        let last_n = input.last_n_of(result.policy_index);

        let mut is_history = record.is_history() && !tombstones.removes(topic, time);
        if is_history
            && let Some(last_n) = last_n
            && catalog.record(topic)?.is_superseded(stamp, last_n)
        {
            is_history = !tombstones.permits(GapReason::Superseded, topic, time);
            result.awaits_tombstone = is_history.then_some(GapReason::Superseded);
        }

        let mut is_current = record.retention.may_be_current();
        if is_current {
            let newest = catalog.record(topic)?.retained;
            result.replaced_at = newest.filter(|&newest| newest > stamp).map(Stamp::time);
            is_current = result.replaced_at.is_none();
        }
        if is_current {
            let is_clear = record.is_clear();
            let ends_at = if is_clear { time } else { record.expiry(origin) } + input.config.grace;
            if ends_at > input.time {
                result.changes_at = Some(ends_at);
            } else if time > input.all_clean_through && !Bug::EarlyTombstone.is_planted() {
                result.is_retained_tombstone = true;
            } else if is_history
                && !is_clear
                && !tombstones.permits(GapReason::Expired, topic, time)
            {
                result.awaits_tombstone = Some(GapReason::Expired);
            } else {
                // An expired value leaves history too, but a clear stays in it.
                is_current = false;
                is_history &= is_clear;
            }
        }
        result.is_trimmable = is_history && !is_current;

        // The catalog is rebuilt from the files at each start. So one of a topic's last N stays in
        // its file, though no reader gets it, until the samples that it superseded have left
        // theirs.
        if !is_history
            && record.is_history()
            && let Some(last_n) = last_n
            && !catalog.record(topic)?.is_superseded(stamp, last_n)
            && catalog.has_superseded(topic)?
        {
            is_history = true;
            let look_again = input.time + input.config.grace;
            result.changes_at = Some(result.changes_at.map_or(look_again, |at| at.min(look_again)));
        }
        result.kept_as = match (is_current, is_history) {
            (false, false) => None,
            (true, false) => Some(Retention::OnlyCurrent),
            (false, true) if record.retention.may_be_current() => Some(Retention::Replaced),
            (_, true) => Some(record.retention),
        };
        Ok(result)
    }
}
