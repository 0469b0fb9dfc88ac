//! Serves the control requests that read the state of every lane: listings of consumer groups, named
//! publishers and MQTT sessions. Only a store can serve them. It holds no state.
//!
//! A listing comes in pages. Each page carries the key at which the next begins, if there is a next.

use tidings_broker::{Broker, MqttSession};
use tidings_gateway::SavedSubscriptions;
use tidings_protocol::access::user_of;
use tidings_protocol::format::encode;
use tidings_protocol::wire::{
    ControlResponse, GroupSampleState, MqttSessionRecord, PublisherClaim, PublisherRecord, Scope,
    SubscriptionProgress,
};
use tidings_protocol::{Flow, Order, PublisherId, Stamp, Timestamp, Track};

/// A page ends once it has this many bytes.
const PAGE_BYTES: usize = 1 << 20;
const PUBLISHERS_PER_PAGE: usize = PAGE_BYTES / (2 * PublisherClaim::MAX_NAME_BYTES);
const MAX_SESSIONS_PER_PAGE: usize = 500;

/// A time that is no earlier than `cluster_time`, or than any sample in the lanes.
pub fn latest_time(cluster_time: Timestamp, broker: &Broker) -> ControlResponse {
    let heads = broker.lanes().iter().map(|lane| lane.head());
    ControlResponse::Now(heads.fold(cluster_time, Timestamp::max))
}

/// The durable subscriptions and groups from the name `first` on.
pub fn consumer_groups_page(first: String, broker: &Broker) -> ControlResponse {
    let states = broker.lanes().iter().map(|lane| lane.state());
    let mut groups =
        Vec::from_iter(states.flat_map(|state| state.groups.all.range(first.clone()..)));
    groups.sort_by_key(|&(name, _)| name);
    let mut records = Vec::new();
    let mut bytes = 0;
    for (name, _) in groups {
        if bytes >= PAGE_BYTES {
            return ControlResponse::Groups(records, Some(name.clone()));
        }
        let home = tidings_protocol::wire::home_lane(name, broker.lanes().len() as u8);
        let record = broker.lanes()[home.index()].state().group_record(name);
        bytes += encode(&record).len();
        records.push(record);
    }
    ControlResponse::Groups(records, None)
}

/// The failures of one sample in the group `name`, and whether it is a dead letter that was given back.
pub fn group_sample_state(
    name: &str,
    stamp: Stamp,
    flow: Flow,
    broker: &Broker,
) -> ControlResponse {
    let mut states = broker.lanes().iter().map(|lane| lane.state());
    let Some(home) = states.find(|state| state.groups.all.contains_key(name)) else {
        return ControlResponse::GroupSample(GroupSampleState::default());
    };
    let retries = home.retries.of(name);
    let failure = retries.failures.get(&stamp);
    let track = Track::of(flow, Order::Publisher);
    let to_retry = failure.filter(|failure| failure.final_reason.is_none());
    ControlResponse::GroupSample(GroupSampleState {
        failed_attempts: failure.map_or(0, |failure| failure.attempts),
        retry_due: to_retry.map(|failure| failure.due).filter(|&due| due > Timestamp::START),
        is_redriven: retries.redriven.as_ref().is_some_and(|cursor| cursor.is_done(stamp, track)),
    })
}

/// The named publishers from the id `first` on.
pub fn publishers_page(first: PublisherId, broker: &Broker) -> ControlResponse {
    let mut records = Vec::new();
    for state in broker.lanes().iter().map(|lane| lane.state()) {
        for record in state.publishers.named_from(first).take(PUBLISHERS_PER_PAGE + 1) {
            let label = state.named_publishers.label(record.publisher).cloned();
            records.push(PublisherRecord { label, ..record });
        }
    }
    records.sort_by_key(|record| record.publisher);
    let next = records.get(PUBLISHERS_PER_PAGE).map(|record| record.publisher);
    records.truncate(PUBLISHERS_PER_PAGE);
    ControlResponse::Publishers(records, next)
}

/// The persistent MQTT sessions from the client id `first` on.
pub fn mqtt_sessions_page(first: String, broker: &Broker) -> ControlResponse {
    let mut sessions = Vec::new();
    for lane in broker.lanes() {
        let of_lane = lane.state().mqtt_sessions.0.range(first.clone()..);
        let persistent = of_lane.filter(|(_, session)| !session.expiry.is_zero());
        sessions.extend(persistent.take(MAX_SESSIONS_PER_PAGE + 1));
    }
    sessions.sort_by_key(|&(client_id, _)| client_id);
    let mut records = Vec::new();
    let mut bytes = 0;
    for (client_id, session) in sessions {
        if records.len() == MAX_SESSIONS_PER_PAGE || bytes >= PAGE_BYTES {
            return ControlResponse::MqttSessions(records, Some(client_id.clone()));
        }
        let saved = SavedSubscriptions::decode(&session.subscriptions).unwrap_or_default();
        let record = MqttSessionRecord {
            client: client_id.clone(),
            owner: user_of(&session.owner).to_owned(),
            subscriptions: saved.topic_filters,
            patterns: session.subscriptions.patterns.clone(),
            has_filter: saved.has_filter,
            cursor: session.progress.cursor.as_deref().cloned(),
            is_connected: session.is_connected(),
            since: session.since,
            expiry: session.expiry,
        };
        bytes += encode(&record).len();
        records.push(record);
    }
    ControlResponse::MqttSessions(records, None)
}

pub fn find_mqtt_session<'a>(client_id: &str, broker: &'a Broker) -> Option<&'a MqttSession> {
    broker
        .lanes()
        .iter()
        .find_map(|lane| lane.state().mqtt_sessions.0.get(client_id).map(Box::as_ref))
}

/// The owner, patterns and cursor of one MQTT session, if the session exists.
pub fn mqtt_session_progress(client_id: &str, broker: &Broker) -> ControlResponse {
    ControlResponse::MqttSession(find_mqtt_session(client_id, broker).map(|session| {
        let progress = SubscriptionProgress {
            scope: Scope { patterns: session.subscriptions.patterns.clone(), ..Scope::default() },
            qos: Default::default(),
            began: Vec::new(),
            cursor: session.progress.cursor.as_deref().cloned(),
        };
        (user_of(&session.owner).to_owned(), progress.into())
    }))
}
