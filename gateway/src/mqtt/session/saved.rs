//! Encodes an MQTT session's subscriptions and progress for its home lane, and restores them for the
//! session's next connection.
//!
//! The bytes are stored, so the order of fields and variants in every type that they hold is a format.
//!
//! The live reading serves all subscriptions that are not shared. A backfill is a temporary reading of
//! retained values or history.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidings_client_core::Error;
use tidings_protocol::format::{Format, FormatError};
use tidings_protocol::wire::{MqttSessionProgress, MqttSessionSubscriptions};
use tidings_protocol::{Cursor, Limits, Order};

use super::in_flight::InFlight;
use super::readings::{ReadingKind, Readings, shared_group_request};
use super::table::{Denied, Source, SubscriptionTable};
use super::write_ids::SavedWrites;
use crate::context::EndpointContext;
use crate::mqtt::packet::{MqttError, ReasonCode};

const FORMAT: Format = Format { magic: b"", version: 1 };
/// While a session has keyed writes at QoS 2, they are saved in this envelope, around the rest of its progress.
const WITH_WRITES: Format = Format { magic: b"W", version: 1 };

/// The progress that is saved besides the live reading's cursor. `F` is [`InFlight`], owned or borrowed.
#[derive(Default, Serialize, Deserialize)]
struct SavedDeliveries<F> {
    in_flight: F,
    last_reading_id: u64,
    /// 0 if there is no live reading.
    live_reading_id: u64,
    backfills: Vec<(u64, ReadingKind, Cursor)>,
}

/// A summary of the subscriptions that an MQTT session's home lane has saved.
#[derive(Debug, Default)]
pub struct SavedSubscriptions {
    /// The topic filters, as the client wrote them.
    pub topic_filters: Vec<String>,
    /// The names of the consumer groups behind the shared subscriptions.
    pub groups: Vec<String>,
    /// Whether any subscription that is not shared has a content filter.
    pub has_filter: bool,
}

impl SavedSubscriptions {
    /// Reads the lane's copy of the subscriptions. `None` if the bytes cannot be decoded.
    pub fn decode(saved: &MqttSessionSubscriptions) -> Option<Self> {
        let table: SubscriptionTable = decode_or_default(&saved.encoded).ok()?;
        let mut summary = Self::default();
        for subscription in table.iter() {
            summary.topic_filters.push(subscription.topic_filter.to_string());
            match &subscription.source {
                Source::Shared { group, .. } => summary.groups.push(group.clone()),
                Source::Live { .. } => summary.has_filter |= subscription.scope.filter.is_some(),
            }
        }
        Some(summary)
    }
}

/// Encodes the table. The patterns of the subscriptions that are not shared also go in plain form, since
/// the home lane does not decode the rest.
pub fn encode_subscriptions(table: &SubscriptionTable) -> MqttSessionSubscriptions {
    MqttSessionSubscriptions { patterns: table.live_patterns(), encoded: FORMAT.seal(table).into() }
}

/// Encodes how far delivery has come: the cursors of the live reading and the backfills, and the messages
/// in flight.
pub fn encode_progress(readings: &Readings, in_flight: &InFlight) -> MqttSessionProgress {
    let deliveries = SavedDeliveries {
        in_flight,
        last_reading_id: readings.last_id(),
        live_reading_id: readings.live_id().unwrap_or(0),
        backfills: readings.backfill_cursors(),
    };
    MqttSessionProgress {
        cursor: readings.live_cursor().map(Box::new),
        deliveries: FORMAT.seal(&deliveries).into(),
    }
}

/// Adds the keyed writes that the client has not released to progress from [`encode_progress`].
pub fn add_writes(progress: &mut MqttSessionProgress, writes: &SavedWrites) {
    if !writes.is_empty() {
        progress.deliveries = WITH_WRITES.seal(&(writes, &progress.deliveries)).into();
    }
}

/// Undoes [`add_writes`].
pub fn take_writes(progress: &mut MqttSessionProgress) -> Result<SavedWrites, MqttError> {
    if !progress.deliveries.starts_with(WITH_WRITES.magic) {
        return Ok(SavedWrites::new());
    }
    let (writes, rest) = WITH_WRITES.open(&progress.deliveries).map_err(unreadable)?;
    progress.deliveries = rest;
    Ok(writes)
}

/// The parts of an MQTT session that [`restore`] rebuilds.
pub struct Restored {
    pub table: SubscriptionTable,
    pub readings: Readings,
    pub in_flight: InFlight,
    /// The saved subscriptions that were removed because the user may no longer have them.
    pub denied: Vec<Denied>,
}

/// Decodes a saved session, and reopens its readings at their saved cursors. A subscription that the user's
/// rights no longer allow is removed.
pub fn restore(
    subscriptions: &MqttSessionSubscriptions,
    progress: MqttSessionProgress,
    receive_maximum: u16,
    cx: &mut EndpointContext<'_>,
) -> Result<Restored, MqttError> {
    let mut table: SubscriptionTable = decode_or_default(&subscriptions.encoded)?;
    let deliveries: SavedDeliveries<InFlight> = decode_or_default(&progress.deliveries)?;
    for subscription in table.iter_mut() {
        subscription.compile(&Limits::CEILING).map_err(Error::from)?;
    }
    let denied = table.remove_denied(&cx.grant);
    // The node may have missed a change of rights, so rather than lose a subscription the client retries.
    if cx.grant.may_be_stale
        && let Some(first) = denied.first()
    {
        return Err(ReasonCode::ServerUnavailable.because(&first.reason));
    }
    let order = progress.cursor.as_ref().map_or(Order::Publisher, |cursor| cursor.order);
    let mut readings = Readings::new(deliveries.last_reading_id, order);
    let live =
        progress.cursor.map(|cursor| (deliveries.live_reading_id, ReadingKind::Live, *cursor));
    for (id, kind, cursor) in live.into_iter().chain(deliveries.backfills) {
        // A reading whose subscriptions were all denied is not reopened.
        if denied.is_empty() || !kind.scopes(id, &table).is_empty() {
            readings.open(id, kind, Some(cursor), cx)?;
        }
    }
    for subscription in table.iter() {
        if let Source::Shared { group, reading_id } = &subscription.source {
            let request = shared_group_request(group, &subscription.scope, receive_maximum);
            readings.open_shared(*reading_id, request, cx)?;
        }
    }
    Ok(Restored { table, readings, in_flight: deliveries.in_flight, denied })
}

/// Decodes saved bytes, which are empty for a session that has never been saved.
fn decode_or_default<T: Default + DeserializeOwned>(bytes: &[u8]) -> Result<T, MqttError> {
    if bytes.is_empty() {
        return Ok(T::default());
    }
    FORMAT.open(bytes).map_err(unreadable)
}

fn unreadable(error: FormatError) -> MqttError {
    ReasonCode::UnspecifiedError.because(format!("the session cannot be read: {error}"))
}
