//! Decides what becomes of an MQTT session and its will, by sections 3.1.2.5, 3.1.3.2.2 and 3.1.4
//! of MQTT 5. These are pure functions of the lane's applied state.
//!
//! The *holder* is the connection that opened the MQTT session last. An `AgeLag` puts off expiries
//! after an outage or a jump of the clocks.

use std::time::Duration;

use tidings_protocol::wire::{
    MqttSessionOperation, MqttSessionResponse, MqttSessionUpdate, OpenedMqttSession,
    mqtt_session_publisher,
};
use tidings_protocol::{Batch, Limits, PublisherId, Timestamp};

use crate::history::AgeLag;
use crate::log::{LaneState, MqttSession, MqttSessionChange};
use crate::message::RoutedSessionRequest;

/// What the leader does about an MQTT session.
pub enum Decision {
    /// Commit the change, and then decide on the request again.
    Propose {
        change: MqttSessionChange,
        publishes_will: bool,
    },
    Respond(MqttSessionResponse),
    Ignore,
}

/// Decides on a gateway's request. `time` is cluster time.
pub fn decide(
    routed: &RoutedSessionRequest,
    state: &LaneState,
    limits: &Limits,
    time: Timestamp,
    lag: AgeLag,
) -> Decision {
    let request = &routed.request;
    if state.head < request.opened {
        // The gateway has seen a later entry than this leader, which must have been deposed.
        return Decision::Ignore;
    }
    let session = state.mqtt_sessions.0.get(&request.client).map(Box::as_ref);
    let own = session.filter(|session| session.holder == request.holder);
    let own_and_connected = own.filter(|session| session.is_connected());
    let response = match (&request.operation, own_and_connected) {
        (MqttSessionOperation::Delete, _) if own.is_some() => {
            return Decision::Propose { change: MqttSessionChange::End, publishes_will: true };
        }
        (MqttSessionOperation::Delete, _) => return Decision::Ignore,
        (MqttSessionOperation::Open { .. }, Some(held)) => opened(&request.client, held, state),
        (MqttSessionOperation::Open { replaces: None, .. }, None) => {
            MqttSessionResponse::Conflict(session.map_or(0, |session| session.holder), state.head)
        }
        (MqttSessionOperation::Open { .. }, None) if own.is_none() => {
            match (session, limits.check_sessions(state.mqtt_sessions.0.len() + 1)) {
                (None, Err(limit)) => MqttSessionResponse::Refused(limit.to_string()),
                _ => return open(routed, session, time, lag),
            }
        }
        (_, None) => MqttSessionResponse::Gone,
        (MqttSessionOperation::Save(update), Some(held)) if update.serial > held.saved_serial => {
            let change = MqttSessionChange::Save(update.clone());
            return Decision::Propose { change, publishes_will: false };
        }
        (MqttSessionOperation::Save(_) | MqttSessionOperation::Check, Some(held)) => {
            MqttSessionResponse::Saved(held.saved_serial)
        }
        (MqttSessionOperation::DropWill, Some(held)) if held.will.is_some() => {
            return Decision::Propose {
                change: MqttSessionChange::DropWill,
                publishes_will: false,
            };
        }
        (MqttSessionOperation::DropWill, Some(_)) => return Decision::Ignore,
        (MqttSessionOperation::Close { last, expiry, keeps_will }, Some(held)) => {
            return close(held, last.clone(), *expiry, *keeps_will);
        }
    };
    Decision::Respond(response)
}

/// Decides whether a new connection may take over the `old` MQTT session, or make one.
fn open(
    routed: &RoutedSessionRequest,
    old: Option<&MqttSession>,
    time: Timestamp,
    lag: AgeLag,
) -> Decision {
    let MqttSessionOperation::Open {
        replaces,
        is_clean,
        expiry,
        ref will,
        ref user,
        may_take_over,
    } = routed.request.operation
    else {
        unreachable!("the caller has matched the operation");
    };
    if let Some(old) = old {
        if !user.may_replace(&old.owner) && !may_take_over {
            return Decision::Respond(MqttSessionResponse::Denied);
        }
        if Some(old.holder) != replaces {
            return Decision::Respond(MqttSessionResponse::Gone);
        }
    }
    let deadlines = old.map(|old| Deadlines::of(old, time, lag)).unwrap_or_default();
    // A revoked user's MQTT session is replaced, and nothing of it is resumed.
    let is_same_user = old.is_some_and(|old| user.owns(&old.owner, old.since));
    let is_resumed = !is_clean && is_same_user && time < deadlines.expires_at;
    let change = MqttSessionChange::Open {
        owner: user.owner(),
        holder: routed.request.holder,
        connection: routed.connection,
        is_resumed,
        expiry,
        will: will.clone(),
    };
    Decision::Propose { change, publishes_will: !is_resumed || time >= deadlines.will_at }
}

/// The response to a connection whose opening has been committed.
fn opened(client: &str, session: &MqttSession, state: &LaneState) -> MqttSessionResponse {
    let publisher = mqtt_session_publisher(client);
    MqttSessionResponse::Opened(Box::new(OpenedMqttSession {
        opened: session.since,
        is_resumed: session.is_resumed,
        subscriptions: session.subscriptions.clone(),
        progress: session.progress.clone(),
        flows: state.publishers.flow_sequences(publisher),
        packet_ids: state.publishers.packet_ids(publisher),
    }))
}

/// Decides on a disconnection. `keeps_will` says whether the will is still to be published. If so
/// it is published now, unless it has a delay and the MQTT session outlives the connection. An
/// `expiry` of zero ends the MQTT session.
fn close(
    session: &MqttSession,
    last_update: Option<MqttSessionUpdate>,
    expiry: Duration,
    keeps_will: bool,
) -> Decision {
    if expiry.is_zero() {
        return Decision::Propose { change: MqttSessionChange::End, publishes_will: keeps_will };
    }
    let is_delayed = session.will.as_ref().is_some_and(|will| !will.delay.is_zero());
    Decision::Propose {
        change: MqttSessionChange::Close {
            last_update,
            expiry,
            keeps_will: keeps_will && is_delayed,
        },
        publishes_will: keeps_will && !is_delayed,
    }
}

/// Decides what is due without any request: closing, a delayed will, or expiry. `is_orphan` says
/// that the holder's broker has stopped running.
pub fn decide_on_timeout(
    session: &MqttSession,
    is_orphan: bool,
    time: Timestamp,
    lag: AgeLag,
) -> Decision {
    if is_orphan {
        return close(session, None, session.expiry, true);
    }
    if time < next_deadline(session, lag) {
        return Decision::Ignore;
    }
    let has_expired = time >= Deadlines::of(session, time, lag).expires_at;
    let change = if has_expired { MqttSessionChange::End } else { MqttSessionChange::DropWill };
    Decision::Propose { change, publishes_will: true }
}

/// When the leader must next publish the MQTT session's will or end it. Never, while it is
/// connected.
pub fn next_deadline(session: &MqttSession, lag: AgeLag) -> Timestamp {
    if session.is_connected() {
        Timestamp::END
    } else {
        Deadlines::of(session, session.since, lag).will_at
    }
}

/// What follows the disconnection of an MQTT session, in cluster time.
#[derive(Default)]
struct Deadlines {
    /// When the will is published. The same as `expires_at` if there is no will.
    will_at: Timestamp,
    expires_at: Timestamp,
}

impl Deadlines {
    /// An MQTT session that is still connected is taken to disconnect at `time`.
    fn of(session: &MqttSession, time: Timestamp, lag: AgeLag) -> Self {
        let disconnected_at = if session.is_connected() { time } else { session.since };
        let expires_at = lag.end_of(disconnected_at, session.expiry);
        let will_at = match &session.will {
            Some(will) => disconnected_at + will.delay.min(session.expiry),
            None => expires_at,
        };
        Self { will_at, expires_at }
    }
}

/// The MQTT session's will as a batch to store. Its lifespan counts from `time`. `None` if the
/// session has no will.
pub fn will_batch(client: &str, session: &MqttSession, time: Timestamp) -> Option<Batch> {
    let will = session.will.as_ref()?;
    Some(Batch {
        publisher: PublisherId::named(&format!("\0\0{client}")),
        flow: will.flow,
        sequence: session.since.0,
        count: 1,
        origin: time,
        body: will.sample.clone(),
    })
}
