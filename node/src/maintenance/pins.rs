//! Works out what durable subscriptions, groups and MQTT sessions still need of the lanes' history. The
//! maintenance driver passes those needs, called pins, with each task to the cleaner, which trims history
//! and must keep what is pinned.

use std::collections::BTreeMap;

use tidings_broker::history::{BacklogCandidate, keys_of};
use tidings_broker::lane::Lane;
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Cursor, LaneId, Limits, Timestamp};

/// Each task measures the backlogs of this many consumers that are furthest behind, and of up to
/// as many others.
const MAX_MEASURED: usize = 32;

/// A durable subscription, group or MQTT session whose saved cursor pins history.
struct Consumer<'a> {
    /// The word for the consumer's kind in a sentence.
    kind: &'static str,
    name: &'a str,
    cursor: &'a Cursor,
    patterns: &'a [String],
}

impl Consumer<'_> {
    /// How messages name the consumer, such as `the MQTT session "a"`. It also identifies the consumer.
    fn title(&self) -> String {
        format!("the {} {:?}", self.kind, self.name)
    }

    /// What the cleaner needs in order to measure this consumer's backlog.
    fn backlog_query(&self) -> BacklogCandidate {
        let patterns = Vec::from_iter(self.patterns.iter().filter_map(|text| parse_pattern(text)));
        BacklogCandidate {
            title: self.title(),
            keys: keys_of(&patterns),
            floors: self.cursor.position.floors(),
        }
    }
}

/// The consumers that live in any lane, without expired ones and MQTT sessions that have no cursor.
fn consumers(lanes: &[Lane]) -> impl Iterator<Item = Consumer<'_>> {
    let states = || lanes.iter().map(Lane::state);
    let groups =
        states().flat_map(|state| &state.groups.all).filter(|(_, group)| !group.is_expired);
    let groups = groups.map(|(name, group)| Consumer {
        kind: group.spec.kind.display_name(),
        name,
        cursor: &group.cursor,
        patterns: &group.spec.scope.patterns,
    });
    let sessions =
        states().flat_map(|state| &state.mqtt_sessions.0).filter_map(|(name, session)| {
            let cursor = session.progress.cursor.as_deref()?;
            Some(Consumer {
                kind: "MQTT session",
                name,
                cursor,
                patterns: &session.subscriptions.patterns,
            })
        });
    groups.chain(sessions)
}

/// Parses a saved pattern under the widest limits, since it may have been accepted under other settings.
fn parse_pattern(text: &str) -> Option<Pattern> {
    Pattern::parse(text, &Limits::CEILING).ok()
}

/// For each pattern, the time after which some consumer still needs the samples of `lane`.
pub fn pins(lanes: &[Lane], lane: LaneId) -> BTreeMap<Pattern, Timestamp> {
    let mut floors = BTreeMap::new();
    for consumer in consumers(lanes) {
        let floor = consumer.cursor.position.floor(lane);
        for text in consumer.patterns {
            let lowest = floors.entry(text).or_insert(floor);
            *lowest = floor.min(*lowest);
        }
    }
    let mut pins = BTreeMap::from_iter(
        floors.into_iter().filter_map(|(text, floor)| Some((parse_pattern(text)?, floor))),
    );
    // The copies that redrives have stored for a group are in its home lane.
    let state = lanes[lane.index()].state();
    for (name, group) in state.groups.all.iter().filter(|(_, group)| !group.is_expired) {
        let retries = state.retries.of(name);
        if retries.redriven_count > 0
            && let Some(pattern) = parse_pattern(&retries.redrive_topic(name))
        {
            let floor = group.cursor.position.floor(lane);
            let lowest = pins.entry(pattern).or_insert(floor);
            *lowest = floor.min(*lowest);
        }
    }
    pins
}

/// Chooses the consumers whose backlogs the task with the number `round` measures.
///
/// Those with the oldest cursors are always measured. But they may be idle consumers of quiet topics,
/// so the others take turns, and the one with the `largest` backlog so far is always among them.
pub fn backlogs_to_measure(
    lanes: &[Lane],
    largest: Option<&str>,
    round: usize,
) -> Vec<BacklogCandidate> {
    let mut oldest_first = Vec::from_iter(consumers(lanes).enumerate());
    oldest_first.sort_by_cached_key(|(_, consumer)| consumer.cursor.position.finished_through());
    let turns = oldest_first.len().div_ceil(MAX_MEASURED).max(1);
    let mut queries = Vec::new();
    for (rank, (index, consumer)) in oldest_first.into_iter().enumerate() {
        if rank < MAX_MEASURED
            || index % turns == round % turns
            || largest.is_some_and(|largest| consumer.title() == largest)
        {
            queries.push(consumer.backlog_query());
        }
    }
    queries
}
