//! The native subscriptions, called readings, through which an MQTT session gets samples from its broker.
//!
//! - All subscriptions that are not shared use one **live** reading, so a sample comes once.
//! - Retained values and replay come by a **backfill**, which ends where the live reading took on the
//!   subscriptions that it serves.
//! - Each **shared** subscription has a reading that is a member of its consumer group.
//!
//! `subscription_change` opens and stops readings, and `outbound` takes their samples.
//!
//! A scope is a set of patterns with a content filter or channel, as the broker takes it.

use serde::{Deserialize, Serialize};
use tidings_client_core::{Delivered, GroupIntent, Item, Membership, Request, SubscriptionReader};
use tidings_protocol::wire::{
    GroupKind, Scope, SharedGroupOptions, ToBroker, ToClient, Until, WorkRefusal,
};
use tidings_protocol::{Cursor, Moment, Order, SubscriptionId, Timestamp};

use super::in_flight::SampleRef;
use super::table::{Route, SubscriptionTable};
use crate::context::EndpointContext;
use crate::mqtt::packet::MqttError;

/// How many backfills a session runs at once. The rest wait, since each may fill its flow-control window
/// with samples.
const MAX_ACTIVE_BACKFILLS: usize = 2;
/// The most unacknowledged samples that a member of a shared group holds.
const MAX_SHARED_UNACKNOWLEDGED: u16 = 64;

/// What a reading is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ReadingKind {
    Live,
    /// Reads up to a time in each lane: the retained values if `is_retained`, and otherwise all history.
    Backfill {
        until: Vec<Timestamp>,
        is_retained: bool,
    },
    Shared,
}

impl ReadingKind {
    /// The scopes that the live reading, or the backfill with this `id`, must ask the broker for.
    pub fn scopes(&self, id: u64, table: &SubscriptionTable) -> Vec<Scope> {
        table.scopes(self.is_backfill().then_some(id))
    }

    fn is_backfill(&self) -> bool {
        matches!(self, Self::Backfill { .. })
    }
}

/// One reading, with what the session tracks about it.
#[derive(Debug)]
struct Entry {
    id: u64,
    reading: SubscriptionReader,
    kind: ReadingKind,
    /// A sample that has been taken from the reading, and must wait for a backfill to end.
    held_sample: Option<Box<Delivered>>,
    /// Whether the broker has confirmed or ended the subscription.
    is_confirmed: bool,
    /// Whether the reading has delivered all that it will.
    has_ended: bool,
}

/// The readings of one MQTT session. A reading's id lasts across connections, whereas its index in the list
/// is valid only until some reading is stopped.
#[derive(Debug)]
pub struct Readings {
    entries: Vec<Entry>,
    last_id: u64,
    /// The delivery order of the live reading.
    order: Order,
}

impl Readings {
    pub fn new(last_id: u64, order: Order) -> Self {
        Self { entries: Vec::new(), last_id, order }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// The highest reading id that the session has used, on any connection.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The delivery order of the live reading, or of the next one if there is none.
    pub fn order(&self) -> Order {
        self.order
    }

    pub fn set_order(&mut self, order: Order) {
        self.order = order;
    }

    fn live(&self) -> Option<&Entry> {
        self.entries.iter().find(|entry| matches!(entry.kind, ReadingKind::Live))
    }

    pub fn live_id(&self) -> Option<u64> {
        Some(self.live()?.id)
    }

    pub fn live_cursor(&self) -> Option<Cursor> {
        self.live()?.reading.cursor()
    }

    /// Whether there is a live reading that the broker has neither confirmed nor ended.
    pub fn awaits_live_confirmation(&self) -> bool {
        self.live().is_some_and(|live| !live.is_confirmed)
    }

    /// The id, kind and cursor of each backfill, from which a later connection reopens it.
    pub fn backfill_cursors(&self) -> Vec<(u64, ReadingKind, Cursor)> {
        let backfills = self.entries.iter().filter(|entry| entry.kind.is_backfill());
        backfills
            .filter_map(|entry| Some((entry.id, entry.kind.clone(), entry.reading.cursor()?)))
            .collect()
    }

    /// Whether `id` is a backfill that replays history and has not been stopped.
    pub fn is_replay(&self, id: u64) -> bool {
        self.entries.iter().any(|entry| {
            entry.id == id && matches!(entry.kind, ReadingKind::Backfill { is_retained: false, .. })
        })
    }

    /// Whether the reading with this id exists and has more to deliver.
    pub fn is_running(&self, id: u64) -> bool {
        self.running(id).is_some()
    }

    fn running(&self, id: u64) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.id == id && !entry.has_ended)
    }

    fn get_mut(&mut self, id: u64) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.id == id)
    }

    /// Whether a sample that was in flight on an earlier connection may still come again: its reading is
    /// running, and the reading's cursor has not passed the sample.
    pub fn may_deliver_again(&self, sample: SampleRef) -> bool {
        let cursor = self.running(sample.reading_id).and_then(|entry| entry.reading.cursor());
        cursor.is_some_and(|cursor| !cursor.is_done(sample.stamp, sample.track))
    }

    /// About how much memory is taken by samples that the readings have received and not delivered.
    pub fn queued_bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.reading.queued_bytes()).sum()
    }

    /// Opens the live reading or a backfill, at `cursor` or else from now.
    pub fn open(
        &mut self,
        id: u64,
        kind: ReadingKind,
        cursor: Option<Cursor>,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        // The pattern is a placeholder. `send_requests` takes the real scopes from the table.
        let mut request = Request::new(vec!["#".into()]);
        let order = cursor.as_ref().map_or(self.order, |cursor| cursor.order);
        request.qos.order = (order != Order::Publisher).then_some(order);
        request.cursor = cursor;
        if let ReadingKind::Backfill { until, .. } = &kind {
            request.until = Until::Lanes(until.clone());
        }
        self.insert(id, kind, request, cx)
    }

    /// Opens the reading of a shared subscription, with a request from [`shared_group_request`].
    pub fn open_shared(
        &mut self,
        id: u64,
        request: Request,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        self.insert(id, ReadingKind::Shared, request, cx)
    }

    /// Adds a reading. The broker hears of it only at the next `send_requests`.
    fn insert(
        &mut self,
        id: u64,
        kind: ReadingKind,
        request: Request,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        let reading = cx.open_reading(SubscriptionId(id), request)?;
        self.entries.reserve_exact(1);
        self.entries.push(Entry {
            id,
            reading,
            kind,
            held_sample: None,
            is_confirmed: false,
            has_ended: false,
        });
        Ok(())
    }

    pub fn stop_all(&mut self, cx: &mut EndpointContext<'_>) {
        self.stop_where(|_| true, cx);
    }

    /// Stops the readings that no subscription in `table` uses.
    pub fn stop_unused(&mut self, table: &SubscriptionTable, cx: &mut EndpointContext<'_>) {
        let is_unused = |entry: &Entry| match entry.kind {
            ReadingKind::Live => table.live_patterns().is_empty(),
            _ => !table.uses_reading(entry.id),
        };
        self.stop_where(is_unused, cx);
    }

    /// Stops the readings that have ended and have no sample in flight. Returns whether there were any.
    pub fn stop_finished(
        &mut self,
        has_in_flight: impl Fn(u64) -> bool,
        cx: &mut EndpointContext<'_>,
    ) -> bool {
        let is_finished = |entry: &Entry| entry.has_ended && !has_in_flight(entry.id);
        let any_finished = self.entries.iter().any(is_finished);
        if any_finished {
            self.stop_where(is_finished, cx);
        }
        any_finished
    }

    /// Removes each reading for which `must_stop` is true, and unsubscribes it at the broker. A shared
    /// reading first leaves its group.
    fn stop_where(&mut self, must_stop: impl Fn(&Entry) -> bool, cx: &mut EndpointContext<'_>) {
        for Entry { id, reading, .. } in self.entries.extract_if(.., |entry| must_stop(entry)) {
            if let SubscriptionReader::Member(member) = reading {
                member.close(&mut |message| cx.send(message));
            }
            cx.send(ToBroker::Unsubscribe { id: SubscriptionId(id) });
        }
        self.entries.shrink_to_fit();
    }

    /// Gives a message from the broker to the reading that it is for, if that still exists.
    pub fn handle_message(&mut self, message: ToClient, cx: &EndpointContext<'_>) {
        if let Some(SubscriptionId(id)) = message.subscription().map(SubscriptionReader::owner)
            && let Some(entry) = self.get_mut(id)
        {
            entry.is_confirmed |=
                matches!(message, ToClient::Subscribed { .. } | ToClient::Ended { .. });
            cx.pass_to_reading(&mut entry.reading, message);
        }
    }

    /// Sends the broker what each reading has due: its subscribe request, flow-control credit for more
    /// samples, or a heartbeat. A backfill beyond `MAX_ACTIVE_BACKFILLS` sends nothing yet. Returns when it
    /// must next be called.
    pub fn send_requests(
        &mut self,
        table: &SubscriptionTable,
        cx: &mut EndpointContext<'_>,
    ) -> Moment {
        let mut deadline = Moment::NEVER;
        let mut running_backfills = 0;
        for Entry { id, reading, kind, has_ended, .. } in &mut self.entries {
            if kind.is_backfill() && !*has_ended {
                running_backfills += 1;
                if running_backfills > MAX_ACTIVE_BACKFILLS {
                    continue;
                }
            }
            let next_at = reading.send_if_due(cx.now(), &mut |message| match message {
                ToBroker::Subscribe(mut subscribe) if !matches!(kind, ReadingKind::Shared) => {
                    let mut scopes = kind.scopes(*id, table).into_iter();
                    subscribe.scope = scopes.next().unwrap_or_default();
                    subscribe.extra_scopes = scopes.collect();
                    cx.request(crate::Request::SessionSubscribe(subscribe));
                }
                message => cx.send(message),
            });
            deadline = deadline.min(next_at);
        }
        deadline
    }

    /// The id of the reading at `index`, and its kind in the form that the table matches samples by.
    pub fn route_at(&self, index: usize) -> (u64, Route) {
        let Entry { id, ref kind, .. } = self.entries[index];
        let route = match *kind {
            ReadingKind::Live => Route::Live,
            ReadingKind::Backfill { is_retained, .. } => Route::Backfill { id, is_retained },
            ReadingKind::Shared => Route::Shared(id),
        };
        (id, route)
    }

    /// Takes the next item of the reading at `index`, beginning with a sample that was put back.
    pub fn next_item_at(&mut self, index: usize, cx: &EndpointContext<'_>) -> Option<Item> {
        let entry = &mut self.entries[index];
        if let Some(sample) = entry.held_sample.take() {
            return Some(Item::Sample(*sample));
        }
        if entry.has_ended {
            return None;
        }
        let item = cx.next_item(&mut entry.reading);
        entry.has_ended = matches!(item, Some(Item::End(Ok(()))));
        item
    }

    /// Puts back a sample that [`next_item_at`](Self::next_item_at) gave and that cannot be sent yet.
    pub fn put_back_at(&mut self, index: usize, sample: Delivered) {
        let held_sample = &mut self.entries[index].held_sample;
        debug_assert!(held_sample.is_none(), "a held sample is taken before any other");
        *held_sample = Some(sample.into());
    }

    /// Takes the next item of a shared reading that is still joining its group.
    pub fn next_item_while_joining(&mut self, id: u64, cx: &EndpointContext<'_>) -> Option<Item> {
        cx.next_item(&mut self.get_mut(id)?.reading)
    }

    /// Tells a sample's reading that the sample is done. With a `rejection`, a shared group takes the
    /// sample back instead. A group heeds only the first such call for a sample.
    pub fn settle(&mut self, sample: SampleRef, rejection: Option<WorkRefusal>) {
        let SampleRef { reading_id, stamp, track, member_role } = sample;
        let Some(entry) = self.get_mut(reading_id) else { return };
        match (&mut entry.reading, member_role) {
            (SubscriptionReader::Plain(inbox), _) => _ = inbox.acknowledge(stamp, track),
            (SubscriptionReader::Member(member), Some(role)) => {
                _ = member.settle((stamp, track, role), rejection)
            }
            (SubscriptionReader::Member(_), None) => {}
        }
    }
}

/// The request by which a shared subscription joins its consumer group, with the default group options.
pub fn shared_group_request(group: &str, scope: &Scope, receive_maximum: u16) -> Request {
    let options = SharedGroupOptions {
        key: None,
        max_attempts: SharedGroupOptions::DEFAULT_MAX_ATTEMPTS,
        ack_timeout: SharedGroupOptions::DEFAULT_ACK_TIMEOUT,
        backoff: Default::default(),
        reliability: None,
        strict: false,
        freshness: None,
    };
    let purpose =
        GroupIntent::Join { kind: GroupKind::Shared(options), is_hot: false, update: false };
    // A channel is passed by its name, without the pattern and filter that it was resolved to.
    let scope = match scope.channel {
        Some(_) => Scope { patterns: Vec::new(), filter: None, ..scope.clone() },
        None => scope.clone(),
    };
    Request {
        scope,
        membership: Some(Membership { name: group.to_owned(), intent: purpose }),
        max_unacked: Some(receive_maximum.min(MAX_SHARED_UNACKNOWLEDGED).into()),
        ..Request::new(Vec::new())
    }
}
