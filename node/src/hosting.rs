//! The part of a node that stands between its gateway and its broker.

use std::sync::Arc;

use tidings_broker::{Outlet, Process};
use tidings_gateway::{Request, SocketAction, SocketEvent, SocketId, Surroundings};
use tidings_protocol::LaneId;

use crate::Node;

impl Node {
    pub fn handle_socket(&mut self, event: SocketEvent) {
        self.gateway.handle_socket(event);
    }

    pub fn poll_socket(&mut self) -> Option<(SocketId, SocketAction)> {
        self.gateway.poll_socket()
    }

    pub(crate) fn begin_gateway_turn(&mut self) {
        let (out, groups) = (&self.out, &mut self.groups);
        let elsewhere = || {
            let serving = out.mesh.trusted().filter(|(_, heartbeat)| heartbeat.is_serving);
            let mut open = Vec::new();
            for member in serving
                .filter_map(|(id, _)| out.map.member(id))
                .filter(|member| member.takes_clients())
            {
                let is_near = member.zone.as_deref() == out.map.zone(self.config.me);
                let doors = self.peers_doors.get(&member.id).into_iter().flatten();
                open.extend(doors.map(|(&door, &address)| (is_near, door, address)));
            }
            let has_near = |kind| open.iter().any(|&(is_near, door, _)| is_near && door == kind);
            let best = open.iter().filter(|&&(is_near, door, _)| is_near || !has_near(door));
            best.map(|&(_, door, address)| (door, address)).collect()
        };
        self.gateway.begin_turn(Surroundings {
            now: out.now(),
            time: out.time(),
            standing: self.clients.standing(),
            rules: groups.coordinator.rules(),
            settings: groups.coordinator.settings(),
            lane: &mut || groups.broker.suggest_lane(),
            elsewhere: &elsewhere,
        });
    }

    /// Returns whether it asked anything of the broker.
    pub(crate) fn advance_gateway(&mut self) -> bool {
        while let Some((link, message)) = self.out.for_gateway.pop_front() {
            self.gateway.handle_message(link, message);
        }
        self.gateway.advance();
        let mut has_asked = false;
        while let Some((link, request)) = self.gateway.poll_request() {
            has_asked = true;
            match request {
                Request::SignIn(sign_in) => {
                    self.lobby.enter(link, *sign_in, self.out.now());
                    self.advance_sign_ins();
                }
                Request::Native(request) => {
                    self.handle_request(link, request).expect("the gateway keeps to the protocol")
                }
                Request::Read(request) => {
                    let mut grant = self.out.passes.grant(link);
                    if grant.quotas.subscriptions.is_some() {
                        Arc::make_mut(&mut grant).quotas.subscriptions = None;
                    }
                    self.groups.broker.handle_subscribe(link, request, &grant, &mut self.out)
                }
                Request::Session(call) => {
                    self.groups.broker.handle_session_call(link, *call, &mut self.out)
                }
                Request::HangUp => self.handle_lost_client(link),
            }
        }
        has_asked
    }

    /// A broker that is not heard for an election's time has lost its MQTT connections, or is about to close them.
    pub(crate) fn review_sessions(&mut self) {
        let (out, own) = (&self.out, (self.config.me, self.config.boot as u32));
        let is_running = |process: Process| {
            process == own
                || out.mesh.live(process.0).is_some_and(|heartbeat| heartbeat.boot == process.1)
        };
        for lane in LaneId::all(self.config.founding.lanes).filter(|_| out.knows_time()) {
            self.groups.broker.lane(lane).review_sessions(
                &is_running,
                self.config.timing.election_timeout(),
                (out.now(), out.time()),
            );
        }
    }
}
