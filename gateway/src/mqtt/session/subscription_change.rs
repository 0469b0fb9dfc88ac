//! Applies one SUBSCRIBE or UNSUBSCRIBE to an MQTT session's table and readings, and acknowledges it.
//!
//! The session has one change at a time, and reads no further packet until the broker has confirmed it.
//! So whatever the client publishes next reaches its new subscriptions.
//!
//! The live reading is the one native subscription behind all the session's subscriptions that are not
//! shared. Its scopes are their patterns, grouped by content filter.

use std::num::NonZeroU16;

use rmqtt_codec::v5::{self, RetainHandling, SubscribeAck, UnsubscribeAck, UnsubscribeAckReason};
use tidings_client_core::{Error, Event, Item, Request};
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, RequestId, Start, Subscribe, ToBroker, ToClient, Until,
};
use tidings_protocol::{Order, Requested, Settings, SubscriptionId, Timestamp};

use super::backfill::{AcceptedFilter, start_delivery};
use super::readings::{ReadingKind, Readings, shared_group_request};
use super::table::{Source, Subscription, SubscriptionTable};
use super::topic_filter::{SubscribeProperties, names_unknown_channel, parse_subscription};
use crate::context::EndpointContext;
use crate::mqtt::packet::{MqttError, PacketWriter, ReasonCode, SendWhen, check_strings, require};

/// What became of one topic filter of a SUBSCRIBE. An error is reported in the SUBACK.
type FilterResult = Result<AcceptedFilter, MqttError>;

/// A SUBSCRIBE that has not been applied to the table.
#[derive(Clone, Debug)]
struct SubscribeRequest {
    packet: v5::Subscribe,
    /// The client's Receive Maximum, which bounds what a shared subscription takes from its group.
    receive_maximum: u16,
}

#[derive(Debug)]
enum State {
    /// The SUBSCRIBE waits until the client's earlier messages are stored, so that it sees retained ones.
    Queued(SubscribeRequest),
    /// The SUBSCRIBE names a channel that this node has not heard of, so the coordinator has been asked.
    FetchingSettings(SubscribeRequest),
    /// The table has been changed. `results` has an item for each topic filter of the packet.
    Subscribing { results: Vec<FilterResult>, since: Option<Timestamp> },
    /// The table has been changed, and these are the reason codes of the UNSUBACK.
    Unsubscribing(Vec<UnsubscribeAckReason>),
}

/// A request about the live reading that the broker has yet to confirm.
#[derive(Clone, Copy, Debug)]
struct Unconfirmed {
    id: SubscriptionId,
    /// True if the request only changes the scopes of a reading that was already open.
    is_scope_change: bool,
}

/// A SUBSCRIBE or UNSUBSCRIBE, from its arrival until its acknowledgement is queued.
#[derive(Debug)]
pub struct SubscriptionChange {
    packet_id: NonZeroU16,
    state: State,
    unconfirmed: Option<Unconfirmed>,
    /// The time in each lane from which the broker confirmed that the new scopes hold.
    live_from: Vec<Timestamp>,
    /// The coordinator's settings, if they had to be fetched.
    fetched_settings: Option<Settings>,
}

impl SubscriptionChange {
    fn new(packet_id: NonZeroU16, state: State) -> Self {
        Self { packet_id, state, unconfirmed: None, live_from: Vec::new(), fetched_settings: None }
    }

    /// Checks that a SUBSCRIBE keeps to the protocol. [`advance`](Self::advance) applies it.
    pub fn subscribe(packet: v5::Subscribe, receive_maximum: u16) -> Result<Self, MqttError> {
        let filters = &packet.topic_filters;
        check_strings(filters.iter().map(|(topic_filter, _)| topic_filter))?;
        check_strings(packet.user_properties.iter().flat_map(|(name, value)| [name, value]))?;
        require(!filters.is_empty(), ReasonCode::ProtocolError, "a SUBSCRIBE has no filter")?;
        require(
            !filters
                .iter()
                .any(|(filter, options)| options.no_local && filter.starts_with("$share/")),
            ReasonCode::ProtocolError,
            "a shared subscription cannot have No Local",
        )?;
        Ok(Self::new(packet.packet_id, State::Queued(SubscribeRequest { packet, receive_maximum })))
    }

    /// Applies an UNSUBSCRIBE to the table at once, and tells the broker.
    pub fn unsubscribe(
        packet: v5::Unsubscribe,
        table: &mut SubscriptionTable,
        readings: &mut Readings,
        cx: &mut EndpointContext<'_>,
    ) -> Result<Self, MqttError> {
        let filters = &packet.topic_filters;
        check_strings(filters)?;
        require(!filters.is_empty(), ReasonCode::ProtocolError, "an UNSUBSCRIBE has no filter")?;
        let mut reason_codes = Vec::with_capacity(filters.len());
        for topic_filter in filters {
            reason_codes.push(match table.remove(topic_filter) {
                Some(_) => UnsubscribeAckReason::Success,
                None => UnsubscribeAckReason::NoSubscriptionExisted,
            });
        }
        let mut change = Self::new(packet.packet_id, State::Unsubscribing(reason_codes));
        change.unconfirmed = update_live_reading(table, readings, cx)?;
        Ok(change)
    }

    /// Whether the change has been applied to the table. From then until the change is done the readings
    /// may not match the table, so nothing may be delivered or saved.
    pub fn has_changed_table(&self) -> bool {
        matches!(self.state, State::Subscribing { .. } | State::Unsubscribing(_))
    }

    /// Picks out the broker's messages that this change waits for: the fetched settings, and the
    /// confirmation or end of the live reading. Returns the message if the readings must see it too.
    pub fn intercept(&mut self, message: ToClient) -> Option<ToClient> {
        if let ToClient::Response { response, .. } = message {
            self.fetched_settings = Some(match response {
                Ok(ControlResponse::Settings(settings)) => settings,
                _ => Settings::default(),
            });
            return None;
        }
        let Some(Unconfirmed { id, is_scope_change }) = self.unconfirmed else {
            return Some(message);
        };
        if message.subscription() != Some(id) {
            return Some(message);
        }
        match &message {
            ToClient::Subscribed { start, .. } => self.live_from = start.floors(),
            ToClient::Ended { .. } => {}
            _ => return Some(message),
        }
        self.unconfirmed = None;
        // A reading that was already open must not see a second confirmation, but must see its end.
        if is_scope_change && !self.live_from.is_empty() { None } else { Some(message) }
    }

    /// Takes the change as far as it can go, and returns whether it is done. `is_publishing` says that
    /// some earlier message of the client has no outcome yet.
    pub fn advance(
        &mut self,
        is_publishing: bool,
        table: &mut SubscriptionTable,
        readings: &mut Readings,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Result<bool, MqttError> {
        match &self.state {
            State::Queued(_) if is_publishing => return Ok(false),
            State::Queued(request)
                if names_unknown_channel(&request.packet, &cx.shared.settings) =>
            {
                self.state = State::FetchingSettings(request.clone());
                cx.send(ToBroker::Request { id: RequestId(0), request: ControlRequest::Settings });
                return Ok(false);
            }
            State::FetchingSettings(_) if self.fetched_settings.is_none() => return Ok(false),
            State::Queued(request) | State::FetchingSettings(request) => {
                self.state = request.apply(self.fetched_settings.as_ref(), table, readings, cx)?;
                self.unconfirmed = update_live_reading(table, readings, cx)?;
            }
            State::Subscribing { .. } | State::Unsubscribing(_) => {}
        }
        if self.unconfirmed.is_some() {
            return Ok(false);
        }
        match &mut self.state {
            State::Subscribing { results, since } => {
                for result in results.iter_mut() {
                    poll_group_join(result, table, readings, cx);
                }
                if results.iter().flatten().any(|filter| filter.joining_reading.is_some()) {
                    return Ok(false);
                }
                start_delivery(results, *since, &self.live_from, table, readings, cx)?;
                send_suback(self.packet_id, results, writer);
            }
            State::Unsubscribing(reason_codes) => {
                let unsuback = UnsubscribeAck {
                    packet_id: self.packet_id,
                    properties: Vec::new(),
                    reason_string: None,
                    status: std::mem::take(reason_codes),
                };
                writer.send(unsuback, SendWhen::AfterSave);
            }
            State::Queued(_) | State::FetchingSettings(_) => {
                unreachable!("the SUBSCRIBE has been applied above")
            }
        }
        readings.stop_unused(table, cx);
        Ok(true)
    }
}

impl SubscribeRequest {
    /// Puts each acceptable topic filter in the table, and returns the change's next state. Channels are
    /// looked up in `fetched_settings`, or else in the node's settings. An error ends the connection.
    fn apply(
        &self,
        fetched_settings: Option<&Settings>,
        table: &mut SubscriptionTable,
        readings: &mut Readings,
        cx: &mut EndpointContext<'_>,
    ) -> Result<State, MqttError> {
        let packet = &self.packet;
        let properties = match SubscribeProperties::parse(&packet.user_properties, cx.shared.time) {
            Ok(properties) => properties,
            Err(error) => {
                let results = packet.topic_filters.iter().map(|_| Err(error.clone())).collect();
                return Ok(State::Subscribing { results, since: None });
            }
        };
        let mut results = Vec::with_capacity(packet.topic_filters.len());
        for (topic_filter, options) in &packet.topic_filters {
            let settings = fetched_settings.unwrap_or(&cx.shared.settings);
            let parsed =
                parse_subscription(topic_filter, *options, packet.id, &properties, settings, cx);
            results.push(parsed.and_then(|subscription| {
                self.add(subscription, options.retain_handling, &properties, table, readings, cx)
            }));
        }
        // A refusal in a SUBACK is final. This failure may pass, so the client must connect again instead.
        let mut errors = results.iter().filter_map(|result| result.as_ref().err());
        if let Some(error) = errors.find(|error| error.code == ReasonCode::ServerUnavailable) {
            for filter in results.iter().flatten().filter(|filter| filter.is_new) {
                table.remove(&filter.topic_filter);
            }
            return Err(error.clone());
        }
        Ok(State::Subscribing { results, since: properties.since })
    }

    /// Puts one subscription in the table, and makes a new shared subscription join its group. A
    /// subscription that replaces another goes on with the same reading, so that delivery has no break
    /// (MQTT-3.8.4-4). An error refuses only this topic filter.
    fn add(
        &self,
        mut subscription: Subscription,
        retain_handling: RetainHandling,
        properties: &SubscribeProperties,
        table: &mut SubscriptionTable,
        readings: &mut Readings,
        cx: &mut EndpointContext<'_>,
    ) -> FilterResult {
        let unsupported = ReasonCode::ImplementationSpecificError;
        let replaced = table.get(&subscription.topic_filter);
        let is_new = replaced.is_none();
        if is_new {
            cx.grant.check_subscriptions(table.count() + 1).map_err(Error::from)?;
        }
        let mut order = readings.order();
        let mut wants_retained = false;
        let mut group_join = None;
        match (&mut subscription.source, replaced) {
            (Source::Shared { .. }, _) if properties.order > Some(Order::None) => {
                return Err(unsupported.because("a shared subscription has no order"));
            }
            (Source::Shared { .. }, Some(replaced)) => {
                let reason = "a shared subscription cannot change its filter";
                require(replaced.scope == subscription.scope, unsupported, reason)?;
            }
            (Source::Shared { group, reading_id }, None) => {
                *reading_id = readings.allocate_id();
                let request = Request {
                    start: properties.since.map_or(Start::Now, Start::Since),
                    ..shared_group_request(group, &subscription.scope, self.receive_maximum)
                };
                group_join = Some((*reading_id, request));
            }
            (Source::Live { .. }, _) => {
                let requested_order = properties.order.unwrap_or(order);
                if requested_order != order && readings.live_id().is_some() {
                    let reason = format!("a session has one order, and this one's is {order}");
                    return Err(unsupported.because(reason));
                }
                order = requested_order;
                wants_retained = retain_handling == RetainHandling::AtSubscribe
                    || (is_new && retain_handling == RetainHandling::AtSubscribeNew);
            }
        }
        if let Some(replaced) = replaced {
            subscription.source = replaced.source.clone();
        }
        let accepted = AcceptedFilter {
            topic_filter: subscription.topic_filter.clone(),
            granted_qos: subscription.qos,
            is_new,
            wants_retained,
            joining_reading: group_join.as_ref().map(|(id, _)| *id),
        };
        table.insert(subscription, cx.limits())?;
        readings.set_order(order);
        if let Some((id, request)) = group_join
            && let Err(error) = readings.open_shared(id, request, cx)
        {
            table.remove(&accepted.topic_filter);
            return Err(error);
        }
        Ok(accepted)
    }
}

/// Stops unused readings, and opens the live reading or changes its scopes to match the table. Returns
/// the request that the broker must confirm, or `None` if no live reading is needed.
fn update_live_reading(
    table: &SubscriptionTable,
    readings: &mut Readings,
    cx: &mut EndpointContext<'_>,
) -> Result<Option<Unconfirmed>, MqttError> {
    readings.stop_unused(table, cx);
    let mut scopes = table.scopes(None).into_iter();
    let Some(scope) = scopes.next() else {
        readings.set_order(Order::Publisher);
        return Ok(None);
    };
    let Some(id) = readings.live_id().map(SubscriptionId) else {
        let id = readings.allocate_id();
        readings.open(id, ReadingKind::Live, None, cx)?;
        return Ok(Some(Unconfirmed { id: SubscriptionId(id), is_scope_change: false }));
    };
    // `Start::InPlace` changes only the scopes of the open subscription, which keeps its position.
    cx.request(crate::Request::SessionSubscribe(Subscribe {
        id,
        scope,
        extra_scopes: scopes.collect(),
        is_probe: false,
        is_resumed: false,
        qos: Requested::default(),
        start: Start::InPlace,
        until: Until::Forever,
        window_bytes: 1,
        held_bytes: Default::default(),
    }));
    Ok(Some(Unconfirmed { id, is_scope_change: true }))
}

/// Sees whether a new shared subscription has joined its group. If the group refuses it, the subscription
/// is removed and `result` becomes the error.
fn poll_group_join(
    result: &mut FilterResult,
    table: &mut SubscriptionTable,
    readings: &mut Readings,
    cx: &EndpointContext<'_>,
) {
    while let Ok(filter) = result
        && let Some(id) = filter.joining_reading
        && let Some(item) = readings.next_item_while_joining(id, cx)
    {
        match item {
            Item::Event(Event::Subscribed) => filter.joining_reading = None,
            Item::End(Err(error)) => {
                table.remove(&filter.topic_filter);
                *result = Err(MqttError::from_client_error(
                    ReasonCode::ImplementationSpecificError,
                    error,
                ));
            }
            // The only other item that can precede the confirmation is a notice that a lane is awaited.
            _ => {}
        }
    }
}

/// Queues the SUBACK, which leaves once the subscriptions are saved. Its Reason String is the first error's.
fn send_suback(packet_id: NonZeroU16, results: &[FilterResult], writer: &mut PacketWriter) {
    let reason_code = |result: &FilterResult| match result {
        Ok(filter) => filter.granted_qos.value().try_into().expect("a granted QoS is its own code"),
        Err(error) => error.code.for_packet(),
    };
    let first_error = results.iter().find_map(|result| result.as_ref().err());
    let reason = first_error.map(|error| error.reason.as_str());
    writer.send_with_reason(reason, SendWhen::AfterSave, |reason_string| {
        let status = results.iter().map(reason_code).collect();
        SubscribeAck { packet_id, properties: Vec::new(), reason_string, status }.into()
    });
}
