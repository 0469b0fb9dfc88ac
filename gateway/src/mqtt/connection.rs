//! The state machine of one MQTT connection, from its first byte until its MQTT session has been closed
//! in the session's home lane. The gateway calls it.
//!
//! It routes between the packet reader and writer, the keep-alive timers, the session lease and the MQTT
//! session. It outlives its socket until every message that the client published has an outcome.
//!
//! The session lease is the part that asks the home lane to open, save and close the session. A memory
//! lease is something else: a reservation in the node's memory budget.

use std::time::Duration;

use bytes::BytesMut;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tidings_protocol::access::{ListenerKind, LoginAttempt, Protocol, Role};
use tidings_protocol::memory::Lease;
use tidings_protocol::wire::{
    MqttSessionOperation, MqttSessionResponse, MqttSessionUpdate, Refusal, SubscriptionReport,
    ToClient, mqtt_session_publisher,
};
use tidings_protocol::{Moment, PublisherId};

use super::connect::{ConnectRequest, WillTarget};
use super::disconnect::{log_close, send_close_reason};
use super::keep_alive::KeepAlive;
use super::packet::{
    MqttError, NextPacket, PacketReader, PacketWriter, ReasonCode, SendWhen, Version,
    max_packet_bytes, require,
};
use super::session::MqttSession;
use super::session_lease::SessionRequests;
use crate::context::{Availability, EndpointContext};
use crate::{Request, SignIn, SocketAction};

/// The states of a connection, in the order in which it passes through them.
#[derive(Debug)]
enum State {
    /// The CONNECT has not all arrived. `counted_bytes` of it count against the gateway's bound.
    AwaitingConnect {
        login: Box<LoginAttempt>,
        counted_bytes: usize,
    },
    /// The node has yet to say who the user is.
    Authenticating(Box<ConnectRequest>),
    /// The client's earlier connection on this gateway must end first, and the broker must be serving.
    WaitingToOpen(Box<ConnectRequest>),
    /// The MQTT session is being opened, or is resuming its subscriptions. The CONNACK follows.
    OpeningSession(Box<ConnectRequest>),
    Connected,
    /// The client has gone. Once its messages have outcomes, the session is closed with `last_update`.
    Draining {
        last_update: Option<Box<MqttSessionUpdate>>,
    },
    /// The lane has yet to confirm that the session is closed.
    ClosingSession,
    Ended,
}

/// The endpoint of one MQTT socket.
#[derive(Debug)]
pub struct Connection {
    state: State,
    reader: PacketReader,
    writer: PacketWriter,
    keep_alive: KeepAlive,
    /// Set once the connection has asked for its MQTT session.
    session_lease: Option<SessionRequests>,
    /// Set once the lane has given the MQTT session to the connection.
    session: Option<Box<MqttSession>>,
    session_expiry: Duration,
    /// Whether the will is to be published when the connection ends. True from the CONNACK until a
    /// normal DISCONNECT.
    keeps_will: bool,
    will_target: Option<Box<WillTarget>>,
    /// The kind of listener that the client came through.
    listener: Option<ListenerKind>,
    /// Whether the client has closed the socket. The packets that it sent before are still handled.
    is_closed_by_client: bool,
    /// Set by a DISCONNECT: the socket stays open until the lane has closed the session, so that a
    /// client can wait for that.
    defers_close: bool,
    /// Why the connection must end when it is next advanced.
    pending_error: Option<Box<MqttError>>,
}

impl Connection {
    /// `receive_lease` is the memory lease that is to cover the connection's input.
    pub fn new(login: Box<LoginAttempt>, receive_lease: Lease) -> Self {
        Self {
            listener: login.listener,
            state: State::AwaitingConnect { login, counted_bytes: 0 },
            reader: PacketReader::new(receive_lease),
            writer: PacketWriter::new(),
            keep_alive: KeepAlive::new(),
            session_lease: None,
            session: None,
            session_expiry: Duration::ZERO,
            keeps_will: false,
            will_target: None,
            is_closed_by_client: false,
            defers_close: false,
            pending_error: None,
        }
    }

    /// The publisher id that stands for the client id, while the connection has signed in and waits to open
    /// its session, and otherwise `None`. The gateway finds the client's earlier connections by it.
    pub fn waiting_client(&self) -> Option<PublisherId> {
        let State::WaitingToOpen(connect) = &self.state else { return None };
        Some(mqtt_session_publisher(&connect.client_id))
    }

    pub fn subscription_count(&self) -> usize {
        self.session.as_deref().map_or(0, MqttSession::subscription_count)
    }

    pub fn subscription_reports(&self) -> impl Iterator<Item = SubscriptionReport> {
        self.session.iter().flat_map(|session| session.subscription_reports())
    }

    /// About how much memory waits to be written to the client.
    pub fn unsent_bytes(&self) -> usize {
        let encoded_bytes = if self.is_open() { self.writer.bytes() } else { 0 };
        encoded_bytes + self.session.as_deref().map_or(0, MqttSession::queued_bytes)
    }

    /// What the connection counts against the gateway's bound on partly received CONNECT packets.
    pub fn partial_connect_bytes(&self) -> usize {
        match self.state {
            State::AwaitingConnect { counted_bytes, .. } => counted_bytes,
            _ => 0,
        }
    }

    /// Whether the connection still exchanges packets with its client.
    fn is_open(&self) -> bool {
        !matches!(self.state, State::Draining { .. } | State::ClosingSession | State::Ended)
    }

    fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected)
    }

    pub fn handle_received(&mut self, bytes: BytesMut) {
        if self.is_open() {
            self.reader.push(bytes);
        }
    }

    pub fn handle_written(&mut self, bytes: usize) {
        self.writer.handle_written(bytes);
    }

    /// Notes that the socket has closed. Packets that arrived before that are still handled.
    pub fn handle_closed(&mut self) {
        self.is_closed_by_client = true;
    }

    /// Notes that the node has authenticated the user.
    pub fn handle_admitted(&mut self) {
        self.state = match std::mem::replace(&mut self.state, State::Ended) {
            State::Authenticating(connect) => State::WaitingToOpen(connect),
            state => state,
        };
    }

    /// Makes the connection end when it is next advanced, because the node has refused its sign-in or has
    /// since withdrawn its access.
    pub fn handle_refused(&mut self, refusal: Refusal) {
        let code = match refusal {
            Refusal::Denied(_) => ReasonCode::NotAuthorized,
            Refusal::Refused(_) => ReasonCode::QuotaExceeded,
            _ => ReasonCode::ServerUnavailable,
        };
        self.pending_error = Some(code.because(refusal.into_reason()).into());
    }

    /// Makes the connection end, because its client has connected again. If the client has already closed
    /// this socket, the connection instead ends by itself after handling the packets that are left.
    pub fn handle_takeover(&mut self) {
        if !self.is_closed_by_client && self.pending_error.is_none() {
            let error = ReasonCode::SessionTakenOver.because("the client has connected again");
            self.pending_error = Some(error.into());
        }
    }

    /// Takes a message from the broker. A response about the MQTT session goes to the session lease, and
    /// anything else to the session.
    pub fn handle_message(&mut self, message: ToClient, cx: &mut EndpointContext<'_>) {
        let Some(lease) = &mut self.session_lease else { return };
        if let ToClient::MqttSession { holder, response } = message {
            if holder == lease.holder()
                && let Some(response) = lease.handle_response(response)
            {
                self.handle_session_response(response, cx);
            }
            return;
        }
        if matches!(message, ToClient::Resend { attempt: None }) {
            lease.handle_route_change();
        }
        if let Some(session) = &mut self.session {
            session.handle_message(message, &mut self.writer, cx);
        }
    }

    /// Acts on a response from the MQTT session's home lane.
    fn handle_session_response(
        &mut self,
        response: MqttSessionResponse,
        cx: &mut EndpointContext<'_>,
    ) {
        match response {
            MqttSessionResponse::Opened(opened) => {
                let (State::OpeningSession(connect), Some(lease)) =
                    (&mut self.state, &self.session_lease)
                else {
                    return;
                };
                // In MQTT 3.1 the byte that holds Session Present is reserved.
                connect.connack.session_present = opened.is_resumed && !self.reader.is_mqtt_3_1();
                match MqttSession::resume(*opened, lease, connect.receive_maximum, cx) {
                    Ok(session) => self.session = Some(session.into()),
                    Err(error) => self.pending_error = Some(error.into()),
                }
            }
            MqttSessionResponse::Saved(_) => {
                self.writer.handle_saved();
                if let Some(session) = &mut self.session {
                    session.handle_saved();
                }
            }
            MqttSessionResponse::Refused(reason) => {
                self.end_without_session(ReasonCode::QuotaExceeded.because(reason), cx);
            }
            MqttSessionResponse::Denied => {
                let reason = "the session of that client id is another user's";
                self.end_without_session(ReasonCode::NotAuthorized.because(reason), cx);
            }
            MqttSessionResponse::Gone => {
                let reason = "the session has passed to another connection, or was given up";
                self.end_without_session(ReasonCode::SessionTakenOver.because(reason), cx);
            }
            MqttSessionResponse::Conflict(..) => {}
        }
    }

    /// Ends at once, because the connection does not hold the MQTT session and has nothing to close.
    fn end_without_session(&mut self, error: MqttError, cx: &mut EndpointContext<'_>) {
        self.close(Some(error), cx);
        self.state = State::Ended;
    }

    /// Does all the work that is possible now. Returns when the connection must next be advanced, or
    /// `None` once it has ended.
    ///
    /// `is_first` says that the client has no earlier connection on this gateway, and
    /// `allows_large_connect` that the gateway has room to buffer a large CONNECT.
    pub fn advance(
        &mut self,
        is_first: bool,
        allows_large_connect: bool,
        cx: &mut EndpointContext<'_>,
    ) -> Option<Moment> {
        if self.is_open()
            && let Err(error) = self.exchange_packets(is_first, allows_large_connect, cx)
        {
            self.close(Some(error), cx);
        }
        let mut deadline = match (&self.state, &self.session_lease) {
            (State::Ended, _) | (State::Draining { .. }, None) => {
                if self.defers_close {
                    cx.act(SocketAction::Close);
                }
                return None;
            }
            (State::Draining { .. }, Some(_)) => self.drain_and_close_session(cx),
            (State::ClosingSession, _) => Moment::NEVER,
            _ => self.flush(cx),
        };
        self.reader.update_lease(self.session.as_deref().map_or(0, MqttSession::publishing_bytes));
        if let Some(lease) = &mut self.session_lease {
            deadline = deadline.min(lease.send_if_due(cx));
        }
        Some(deadline)
    }

    /// Sends an open connection's requests and packets. Returns when its first timer fires.
    fn flush(&mut self, cx: &mut EndpointContext<'_>) -> Moment {
        let mut deadline = self.keep_alive.deadline();
        if let Some(until) = self.rate_limited_until(cx) {
            deadline = deadline.min(until);
        }
        if let (Some(session), Some(lease)) = (&mut self.session, &mut self.session_lease) {
            deadline = deadline.min(session.send_requests(lease, &mut self.writer, cx));
        }
        self.writer.flush(cx);
        deadline
    }

    /// Goes on publishing the messages that the client left behind, and asks the home lane to close the
    /// MQTT session once they all have outcomes. Returns when to try again.
    fn drain_and_close_session(&mut self, cx: &mut EndpointContext<'_>) -> Moment {
        if let Some(retry_at) = self.session.as_mut().and_then(|session| session.drain(cx)) {
            return retry_at;
        }
        if let (State::Draining { last_update }, Some(lease)) =
            (&mut self.state, &mut self.session_lease)
            && lease.can_start()
        {
            let keeps_will = self.keeps_will
                && self.will_target.as_ref().is_none_or(|target| target.is_allowed(&cx.grant));
            let mut last = last_update.take().map(|update| *update);
            if let (Some(session), Some(last)) = (&mut self.session, &mut last) {
                session.finish(last);
            }
            lease.start(MqttSessionOperation::Close {
                last,
                expiry: self.session_expiry,
                keeps_will,
            });
            self.state = State::ClosingSession;
            self.session = None;
        }
        Moment::NEVER
    }

    /// Moves an open connection through its handshake, handles its packets and delivers its samples.
    /// An error ends the connection.
    fn exchange_packets(
        &mut self,
        is_first: bool,
        allows_large_connect: bool,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        if let Some(error) = self.pending_error.take() {
            return Err(*error);
        }
        self.keep_alive.start_if_new(cx.now());
        self.read_connect(allows_large_connect, cx)?;
        let awaits_connect = matches!(self.state, State::AwaitingConnect { .. });
        if cx.shared.availability == Availability::Closed && !awaits_connect {
            let reason = "this broker is drained, or cut off from the others";
            return Err(ReasonCode::UseAnotherServer.because(reason));
        }
        self.open_session(is_first, cx)?;
        // Whether nothing can happen until more bytes arrive.
        let mut needs_input = awaits_connect;
        while let (State::Connected, Some(session)) = (&self.state, &mut self.session) {
            session.advance(false, &mut self.writer, cx)?;
            let buffered_before = self.reader.buffered_bytes();
            needs_input = self.read_packets(cx)?;
            if self.reader.buffered_bytes() == buffered_before {
                break;
            }
        }
        if let (State::Connected, Some(session)) = (&self.state, &mut self.session) {
            session.advance(!self.is_closed_by_client, &mut self.writer, cx)?;
        }
        let has_nothing_left =
            needs_input || (self.reader.buffered_bytes() == 0 && !self.is_connected());
        if self.is_closed_by_client && has_nothing_left {
            self.close(None, cx);
        }
        if self.is_open() {
            self.reader.update_backpressure(needs_input, cx);
            self.check_keep_alive(needs_input, cx)?;
        }
        Ok(())
    }

    /// Takes the CONNECT once it has arrived, and asks the node to authenticate the user. Without
    /// `allows_large`, a large CONNECT that has only partly arrived is refused.
    fn read_connect(
        &mut self,
        allows_large: bool,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        let State::AwaitingConnect { login, counted_bytes } = &mut self.state else {
            return Ok(());
        };
        let Some(packet) = self.reader.read_connect(allows_large, &mut self.writer)? else {
            *counted_bytes = self.reader.partial_connect_bytes();
            return Ok(());
        };
        self.writer.apply_client_limits(&packet);
        let mut connect = ConnectRequest::new(*packet, self.writer.version(), cx)?;
        cx.request(Request::SignIn(Box::new(SignIn {
            login: LoginAttempt { secret: connect.secret.take(), ..LoginAttempt::clone(login) },
            protocol: Protocol::Mqtt,
            client: Some(connect.client_id.clone()),
            stream: None,
        })));
        self.session_expiry = connect.session_expiry;
        self.writer.set_persistent(!connect.session_expiry.is_zero());
        self.state = State::Authenticating(connect.into());
        self.keep_alive.restart(cx.now());
        Ok(())
    }

    /// Asks the home lane for the MQTT session once the broker is serving and the connection `is_first`,
    /// with no earlier connection of its client left on this gateway. Sends the CONNACK once the session's
    /// subscriptions are running again.
    fn open_session(
        &mut self,
        is_first: bool,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        let may_open = is_first && cx.shared.availability == Availability::Serving;
        if may_open && let State::WaitingToOpen(connect) = &mut self.state {
            connect.assign_response_topic(cx);
            let (will, will_target) = connect.take_will(cx)?.unzip();
            self.will_target = will_target;
            let lease = SessionRequests::new(std::mem::take(&mut connect.client_id), cx);
            self.session_lease.insert(lease).start(MqttSessionOperation::Open {
                replaces: None,
                is_clean: connect.clean_start,
                expiry: connect.session_expiry,
                will,
                user: cx.grant.ownership(),
                may_take_over: cx.grant.role == Role::Administrator,
            });
        }
        self.state = match (std::mem::replace(&mut self.state, State::Ended), &mut self.session) {
            (State::WaitingToOpen(connect), _) if may_open => State::OpeningSession(connect),
            (State::OpeningSession(connect), Some(session)) if session.has_resumed() => {
                self.writer.send(connect.connack, SendWhen::Now);
                session.handle_connack_sent(&mut self.writer);
                self.keep_alive.set_interval(connect.keep_alive, cx.now());
                self.keeps_will = true;
                State::Connected
            }
            (state, _) => state,
        };
        Ok(())
    }

    /// Handles packets for as long as the MQTT session takes them. Returns true if it stopped because no
    /// whole packet is left or at a DISCONNECT, and false if something holds the next packet up.
    fn read_packets(&mut self, cx: &mut EndpointContext<'_>) -> Result<bool, MqttError> {
        let max_bytes = max_packet_bytes(cx.limits());
        // A client that reads none of its responses is not read either.
        while (self.writer.bytes() < 2 * max_bytes || self.is_closed_by_client)
            && !self.is_next_packet_blocked(cx)
            && let Some(session) = &mut self.session
            && cx.spend_budget()
        {
            let version = self.writer.version();
            let packet =
                match self.reader.read_packet(version, max_bytes, session.publishing_bytes())? {
                    NextPacket::Ready(packet) => packet,
                    NextPacket::Incomplete => return Ok(true),
                    NextPacket::WaitsForMemory => return Ok(false),
                };
            self.keep_alive.restart(cx.now());
            if let Packet::Disconnect(disconnect) = &packet {
                self.handle_disconnect(disconnect, cx)?;
                return Ok(true);
            }
            session.handle_packet(packet, &mut self.writer, cx)?;
        }
        Ok(false)
    }

    /// Whether the next packet must wait for the MQTT session, the rate limit or the Receive Maximum.
    fn is_next_packet_blocked(&self, cx: &EndpointContext<'_>) -> bool {
        let Some(session) = &self.session else { return false };
        // Some clients ignore the Receive Maximum, so their next PUBLISH waits. A QoS 2 message counts
        // only until its PUBREC, since its PUBREL may be queued behind that PUBLISH.
        let exceeds_receive_maximum = self.writer.version() == Version::V5
            && session.unacknowledged_count() >= cx.shared.config.mqtt.receive_maximum.into()
            && self.reader.next_is_acknowledged_publish();
        !session.takes_packet(self.reader.next_is_publish())
            || self.rate_limited_until(cx).is_some()
            || exceeds_receive_maximum
    }

    /// When the next packet may be taken, if it is a PUBLISH and the user is over its rate limit.
    fn rate_limited_until(&self, cx: &EndpointContext<'_>) -> Option<Moment> {
        if self.reader.next_is_publish() { cx.rate_limited_until() } else { None }
    }

    /// Closes the connection at the client's request. A normal DISCONNECT cancels the will. The packet may
    /// change the session's expiry, unless the CONNECT set that to zero.
    fn handle_disconnect(
        &mut self,
        disconnect: &Disconnect,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        let expiry = disconnect
            .session_expiry_interval_secs
            .map_or(self.session_expiry, |seconds| Duration::from_secs(seconds.into()));
        require(
            expiry.is_zero() || !self.session_expiry.is_zero(),
            ReasonCode::ProtocolError,
            "a session that was not to last cannot be made to",
        )?;
        self.session_expiry = expiry.min(cx.shared.max_session_expiry);
        self.keeps_will = disconnect.reason_code != DisconnectReasonCode::NormalDisconnection;
        // If the `Close` has to wait, the client's next connection might come first and fire the will.
        if let (Some(session), Some(lease)) = (&self.session, &self.session_lease)
            && !self.keeps_will
            && (session.is_publishing() || !lease.can_start())
        {
            lease.send_once(MqttSessionOperation::DropWill, cx);
        }
        self.defers_close = true;
        self.close(None, cx);
        Ok(())
    }

    /// Fails if the client has been silent for too long, or a step of the handshake has taken too long. A
    /// client whose packets the gateway itself holds up is not timed out, and has its pings answered.
    /// `needs_input` says that no whole packet waits to be handled.
    fn check_keep_alive(
        &mut self,
        needs_input: bool,
        cx: &EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        let now = cx.now();
        let is_ping_check_due = self.keep_alive.take_due_ping_check(now);
        if self.is_connected() {
            if is_ping_check_due && !needs_input && self.writer.has_room() {
                self.answer_queued_ping();
            }
            if self.reader.waits_for_memory() || self.is_next_packet_blocked(cx) {
                self.keep_alive.handle_input_blocked(now);
            }
        }
        if !cx.shared.may_time_out || !self.keep_alive.has_expired(now) {
            return Ok(());
        }
        let (code, reason) = match self.state {
            State::AwaitingConnect { .. } => {
                (ReasonCode::UnspecifiedError, "no CONNECT came in time")
            }
            State::Authenticating(_) => (ReasonCode::ServerBusy, "too many clients are signing in"),
            State::WaitingToOpen(_) | State::OpeningSession(_) => {
                (ReasonCode::ServerUnavailable, "the lane of the session has no leader")
            }
            State::Connected => (
                ReasonCode::KeepAliveTimeout,
                "nothing came for one and a half times the keep alive",
            ),
            State::Draining { .. } | State::ClosingSession | State::Ended => return Ok(()),
        };
        Err(code.because(reason))
    }

    /// Answers a PINGREQ that waits behind other packets, since a client gives up on a broker that leaves
    /// one unanswered. While the socket is paused, a PINGRESP is sent in case a PINGREQ waits unread.
    fn answer_queued_ping(&mut self) {
        let found_ping = self.reader.take_queued_ping();
        if found_ping || (self.reader.is_paused() && self.keep_alive.is_enabled()) {
            self.writer.send(Packet::PingResponse, SendWhen::Now);
        }
    }

    /// Stops exchanging packets and starts draining. If there is an `error`, the client is told it first.
    /// Does nothing if the connection is closed already.
    fn close(&mut self, error: Option<MqttError>, cx: &mut EndpointContext<'_>) {
        if !self.is_open() {
            return;
        }
        self.writer.discard_held_packets();
        if let Some(error) = error {
            log_close(self.session_lease.as_ref().map_or("", SessionRequests::client_id), &error);
            send_close_reason(&error, self.is_connected(), self.listener, &mut self.writer, cx);
        }
        self.writer.flush(cx);
        if !self.defers_close {
            cx.act(SocketAction::Close);
        }
        if self.session_lease.as_ref().is_some_and(SessionRequests::has_only_asked_for_holder) {
            self.session_lease = None;
        }
        let last_update = match (&mut self.session, &mut self.session_lease) {
            (Some(session), Some(lease)) => session.stop(lease, self.writer.is_persistent(), cx),
            _ => None,
        };
        self.state = State::Draining { last_update: last_update.map(Box::new) };
        self.reader.discard_input();
    }
}
