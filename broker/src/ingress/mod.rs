//! Admits the requests that this broker's clients send to lanes' leaders: reliable batches, claims
//! on publishers' names, requests about MQTT sessions, and keyed writes and reads.
//!
//! It remembers which lanes each client uses, so that it can ask the client to resend when the way
//! to such a lane's leader changes.

mod causal_past;
mod retained;
mod writes;

use std::collections::BTreeSet;

use tidings_protocol::keyed::ReadResponse;
use tidings_protocol::wire::{LinkId, MqttSessionRequest, Stream, ToClient, mqtt_session_lane};
use tidings_protocol::{LaneId, Timestamp};

use self::causal_past::{CausalPastChecks, PastCheck};
use self::retained::{Offer, RetainedBatches};
pub use self::writes::CheckedWrites;
use crate::config::StorageStatus;
use crate::io_context::IoContext;
use crate::lane_router::{LaneRouter, READ_STREAM};
use crate::log::{ConnectionAddress, Incarnation, Route};
use crate::message::{
    BrokerMessage, ReadReply, RoutedClaim, RoutedPublish, RoutedRead, RoutedSessionRequest,
};
use crate::read_index::ReadIndex;

/// While this much waits on the link to a reader's broker, large values are not sent there.
const MAX_READ_BACKLOG_BYTES: usize = 4 << 20;

/// The publishing side of this broker's clients.
#[derive(Debug, Default)]
pub struct Ingress {
    /// Each link with each lane that it has sent a request to.
    lanes_in_use: BTreeSet<(LinkId, LaneId)>,
    past_checks: CausalPastChecks,
    retained: RetainedBatches,
}

impl Ingress {
    /// Sends a batch toward its lane's leader, or tells the publisher to send it again. A batch that
    /// writes a retained value (`is_retained`), or follows one in its flow, first waits here, as
    /// `retained` explains.
    pub fn handle_publish(
        &mut self,
        mut request: RoutedPublish,
        is_retained: bool,
        storage: &StorageStatus,
        lanes: &mut LaneRouter,
        io: &mut dyn IoContext,
    ) {
        let read_index = lanes.view_mut().read_index();
        let offer = if self.admit(&mut request, storage, read_index, io.time()) {
            self.retained.offer(request, is_retained, read_index)
        } else {
            Offer::Rejected(request)
        };
        match offer {
            Offer::Held => {}
            Offer::Ready(request) => self.send_to_leader(request, lanes, io),
            Offer::Rejected(request) => {
                io.send_client(request.route.link, Stream::Control, request.resend_response())
            }
        }
    }

    /// Checks the batch's causal past, and that there is storage for it. Returns false if the publisher
    /// should send the batch again later. A batch to be refused is admitted with its refusal set,
    /// because only the leader can tell whether it was stored before.
    fn admit(
        &mut self,
        request: &mut RoutedPublish,
        storage: &StorageStatus,
        read_index: &mut ReadIndex,
        time: Timestamp,
    ) -> bool {
        let link = request.route.link;
        if let Some(past) = request.publish.causal_past {
            match self.past_checks.check(link, past, read_index, time) {
                PastCheck::Credible => {}
                PastCheck::Pending => return false,
                PastCheck::NeverIssued => {
                    request.refusal = Some(format!(
                        "the client claims to have received {past}, which was never issued"
                    ))
                }
            }
        }
        self.lanes_in_use.insert((link, request.publish.lane));
        if let StorageStatus::Full(reason) = storage {
            request.refusal.get_or_insert_with(|| reason.clone());
        }
        *storage != StorageStatus::Evicting
    }

    /// Forwards the batch. If the link to the leader is full, tells the publisher to send it again.
    fn send_to_leader(
        &self,
        request: RoutedPublish,
        lanes: &mut LaneRouter,
        io: &mut dyn IoContext,
    ) {
        if let Some(rejected) = lanes.send_publish(request, io)
            && self.awaits_response(rejected.route.link)
        {
            let response = rejected.resend_response();
            io.send_client(rejected.route.link, response.stream(), response);
        }
    }

    /// Sends on the retained batches whose read-index rounds are complete. Returns whether there
    /// were any.
    pub fn release_retained(&mut self, lanes: &mut LaneRouter, io: &mut dyn IoContext) -> bool {
        let ready = self.retained.take_ready(lanes.view_mut().read_index());
        let has_released = !ready.is_empty();
        for request in ready {
            self.send_to_leader(request, lanes, io);
        }
        has_released
    }

    /// Forwards a request to take or delete a publisher's name to its lane's leader.
    pub fn handle_claim(
        &mut self,
        routed: RoutedClaim,
        lanes: &mut LaneRouter,
        io: &mut dyn IoContext,
    ) {
        self.lanes_in_use.insert((routed.route.link, routed.claim.lane));
        lanes.send_claim(routed, io);
    }

    /// Forwards a gateway's request to the leader of the lane that keeps the MQTT client's session.
    pub fn handle_mqtt_session_request(
        &mut self,
        connection: ConnectionAddress,
        request: MqttSessionRequest,
        lanes: &mut LaneRouter,
        io: &mut dyn IoContext,
    ) {
        let lane = mqtt_session_lane(&request.client, lanes.count());
        self.lanes_in_use.insert((connection.route.link, lane));
        lanes.send_mqtt_session_request(lane, RoutedSessionRequest { connection, request }, io);
    }

    /// Forwards a read of a key or a schedule to a replica of its lane.
    pub fn handle_read(
        &mut self,
        read: RoutedRead,
        lanes: &mut LaneRouter,
        io: &mut dyn IoContext,
    ) {
        let lane = read.query.lane(lanes.count());
        self.lanes_in_use.insert((read.connection.route.link, lane));
        lanes.send_read(lane, read, io);
    }

    /// Sends the response to a read toward its client. `own` is this run of this broker. A large response
    /// that finds a link full becomes a request to retry, so that a client's reads queue a bounded amount.
    pub fn send_read_reply(&self, mut reply: ReadReply, own: Incarnation, io: &mut dyn IoContext) {
        let Route { broker, link } = reply.connection.route;
        if broker != own.0 {
            let backlog = io.peer_backlog(broker, READ_STREAM);
            if reply.response.is_large() && backlog >= Some(MAX_READ_BACKLOG_BYTES) {
                reply.response = ReadResponse::Retry;
            }
            io.send_peer(broker, READ_STREAM, BrokerMessage::ReadReply(reply.into()));
        } else if reply.connection.incarnation() == own && self.awaits_response(link) {
            if reply.response.is_large() && !io.client_has_room(link, READ_STREAM) {
                reply.response = ReadResponse::Retry;
            }
            io.send_client(
                link,
                READ_STREAM,
                ToClient::Read { id: reply.id, response: reply.response },
            );
        }
    }

    /// The lanes that the link has sent requests to.
    fn lanes_of(&self, link: LinkId) -> impl Iterator<Item = LaneId> {
        self.lanes_in_use.range((link, LaneId(0))..=(link, LaneId(u8::MAX))).map(|&(_, lane)| lane)
    }

    /// Whether the link has sent a request to a leader, and is still open.
    pub fn awaits_response(&self, link: LinkId) -> bool {
        self.lanes_of(link).next().is_some()
    }

    /// Tells the clients of the affected lanes to resend whatever has no response yet.
    pub fn ask_to_resend(&self, is_affected: impl Fn(LaneId) -> bool, io: &mut dyn IoContext) {
        let mut last_told = None;
        for &(link, lane) in &self.lanes_in_use {
            if is_affected(lane) && last_told.replace(link) != Some(link) {
                io.send_client(link, Stream::Control, ToClient::Resend { attempt: None });
            }
        }
    }

    pub fn handle_lost_client(&mut self, link: LinkId) {
        for lane in Vec::from_iter(self.lanes_of(link)) {
            self.lanes_in_use.remove(&(link, lane));
        }
        self.past_checks.forget(link);
    }
}
