//! The last step of a SUBSCRIBE: it fixes where the live reading takes on the new subscriptions, and
//! opens a backfill for the retained values or history that they want from before.
//!
//! The backfill ends at just the times at which live delivery begins, so no sample is missed or repeated.
//!
//! The live reading is the one native subscription behind all of a session's subscriptions that are not
//! shared. A backfill is a temporary native subscription that reads stored samples. A scope is a set of
//! patterns with a content filter.

use rmqtt_codec::types::QoS;
use tidings_protocol::wire::Welcome;
use tidings_protocol::{Cursor, Order, Pick, Position, Selection, Timestamp};

use super::readings::{ReadingKind, Readings};
use super::table::{Source, SubscriptionTable};
use crate::context::EndpointContext;
use crate::mqtt::packet::{MqttError, ReasonCode, require};

/// A topic filter of a SUBSCRIBE that is in the table, and has had no SUBACK yet.
#[derive(Debug)]
pub struct AcceptedFilter {
    pub topic_filter: Box<str>,
    pub granted_qos: QoS,
    /// False if the subscription replaced one with the same topic filter.
    pub is_new: bool,
    pub wants_retained: bool,
    /// The id of a new shared subscription's reading, until that has joined its group.
    pub joining_reading: Option<u64>,
}

/// Starts delivery to the accepted subscriptions among `results`.
///
/// `live_from` is the time in each lane from which the broker serves the live reading's new scopes, and is
/// empty if it confirmed none. With `since`, the backfill replays history instead of retained values.
pub fn start_delivery(
    results: &[Result<AcceptedFilter, MqttError>],
    since: Option<Timestamp>,
    live_from: &[Timestamp],
    table: &mut SubscriptionTable,
    readings: &mut Readings,
    cx: &mut EndpointContext<'_>,
) -> Result<(), MqttError> {
    let Some(&latest) = live_from.iter().max() else {
        return require(
            readings.live_id().is_none(),
            ReasonCode::ImplementationSpecificError,
            "the broker has ended the session's subscriptions",
        );
    };
    // An ordered replay merges the lanes into one sequence, so it must end at the same time in all.
    let until = if since.is_some() && readings.order() >= Order::Causal {
        vec![latest; live_from.len()]
    } else {
        live_from.to_vec()
    };
    let new_id = readings.last_id() + 1;
    for subscription in table.iter_mut() {
        let Source::Live { after, backfill_id } = &mut subscription.source else { continue };
        let mut requests = results
            .iter()
            .flatten()
            .filter(|filter| filter.topic_filter == subscription.topic_filter);
        // A subscription that was only replaced keeps its queue, and what is left of its replay.
        let is_new = requests.clone().any(|filter| filter.is_new);
        if is_new {
            let before_since = since.unwrap_or_default().previous();
            *after = until.iter().map(|&time| time.max(before_since)).collect();
        }
        let needs_backfill = match since {
            Some(_) => is_new,
            None => {
                requests.any(|filter| filter.wants_retained) && !readings.is_replay(*backfill_id)
            }
        };
        if needs_backfill {
            *backfill_id = new_id;
        }
    }
    if !table.uses_reading(new_id) {
        return Ok(());
    }
    let id = readings.allocate_id();
    debug_assert_eq!(id, new_id);
    let cursor = start_cursor(since, &until, readings.order(), &cx.shared.welcome);
    readings.open(
        id,
        ReadingKind::Backfill { until, is_retained: since.is_none() },
        Some(cursor),
        cx,
    )
}

/// The cursor at which a backfill begins: just before `since`, or else at the values retained as of `until`.
fn start_cursor(
    since: Option<Timestamp>,
    until: &[Timestamp],
    order: Order,
    welcome: &Welcome,
) -> Cursor {
    let mut cursor = match since {
        Some(since) => {
            let position = Position::from_floors(until.iter().map(|_| since.previous()));
            Cursor::new(welcome.cluster, position, order)
        }
        None => {
            let selection = Selection { pick: Pick::Retained, as_of: until.to_vec() };
            Cursor::new(welcome.cluster, Position::before_selection(selection), Order::Publisher)
        }
    };
    // With its epoch set, a replay from before the cluster was rebuilt is told what that may have cost.
    let epoch = welcome.epochs.iter().rfind(|epoch| since.is_none_or(|since| epoch.began <= since));
    cursor.epoch = epoch.map_or(Timestamp::START, |epoch| epoch.began);
    cursor
}
