//! A node's core. It hands each frame to the part that it is for.

use bytes::Bytes;
use tidings_broker::lane::Lane;
use tidings_broker::{Broker, Inquiry, LaneFailure, Outlet};
use tidings_coordinator::{Coordinator, CoordinatorOutput};
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{
    BackupPart, Errand, Identity, LinkEvent, LinkId, NetAction, NetEvent, Question, QuestionId,
    Refusal, Stream, ToBroker, ToClient, Welcome, Word, decode,
};
use tidings_protocol::{BrokerInfo, LaneId, Moment, NodeId, Now, Setting, Timestamp};
use tidings_replication::{Disk, DiskDone, DiskJob, StorageError};

use crate::caretaker::{Chore, ChoreDone};
use crate::clients::Clients;
use crate::errands::{Errands, Task};
use crate::groups::Groups;
use crate::message::{Heartbeat, PeerMessage};
use crate::outside::Outside;
use crate::peers::Peers;
use crate::survey::{Examined, Surveys};
use crate::upkeep::Upkeep;
use crate::{Group, NodeConfig};

/// One of a node's replicas can no longer keep its promises, so the node must stop.
#[derive(Debug, thiserror::Error)]
#[error("{group}: {error}")]
pub struct Failure {
    pub group: Group,
    pub error: StorageError,
}

impl From<LaneFailure> for Failure {
    fn from(LaneFailure { lane, error }: LaneFailure) -> Self {
        Self { group: Group::Lane(lane), error }
    }
}

/// Call the `handle_` methods for what has happened, then [`advance`](Self::advance), then drain
/// the `poll_` methods. Do so again by the [`deadline`](Self::deadline).
pub struct Node {
    config: NodeConfig,
    groups: Groups,
    coordinator_is_suspended: bool,
    clients: Clients,
    surveys: Surveys,
    upkeep: Upkeep,
    /// What the caretaker has reported since the last `advance`.
    chore_done: Option<ChoreDone>,
    errands: Errands,
    out: Outside,
    /// When `advance` last returned.
    advanced: Moment,
}

impl Node {
    /// Takes a disk for each group, in the order of [`Group::all`].
    pub fn open(config: NodeConfig, disks: &mut [impl Disk], now: Now) -> Result<Self, Failure> {
        let (disk, lane_disks) = disks.split_first_mut().expect("the coordinator has a disk");
        let (group, info) = (Group::Coordinator, config.broker_info());
        let coordinator = Coordinator::open(disk, &config.replica(group), info, now.moment)
            .map_err(|error| Failure { group, error })?;
        let replicas = LaneId::all(config.founding.lanes).map(|id| config.replica(Group::Lane(id)));
        let lanes = lane_disks.iter_mut().map(|disk| disk as &mut dyn Disk).zip(replicas);
        Ok(Self {
            groups: Groups {
                coordinator,
                broker: Broker::open(lanes, config.broker(), now.moment)?,
            },
            upkeep: Upkeep::new(&config, now.moment),
            chore_done: None,
            errands: Errands::new(config.founding.clone()),
            coordinator_is_suspended: false,
            clients: Clients::new(config.timing.election_timeout(), now.moment),
            surveys: Surveys::new(&config),
            out: Outside::new(&config, now),
            advanced: now.moment,
            config,
        })
    }

    pub fn handle_net(&mut self, event: NetEvent) {
        self.out.links.handle(event);
    }

    pub fn handle_disk(&mut self, group: Group, done: DiskDone) {
        if matches!(done, DiskDone::Written(_)) {
            self.out.note_written(group);
        }
        self.groups.replica(group).handle_disk(done);
    }

    pub fn handle_chore(&mut self, done: ChoreDone) {
        self.chore_done = Some(done);
    }

    /// For a [`Caretaker`](crate::Caretaker). There is no other until this one is done.
    pub fn poll_chore(&mut self) -> Option<Chore> {
        self.upkeep.chore.take()
    }

    pub fn poll_net(&mut self) -> Option<NetAction> {
        self.out.links.poll_action()
    }

    pub fn poll_disk(&mut self) -> Option<(Group, DiskJob)> {
        self.out.disk_jobs.pop_front()
    }

    pub fn deadline(&self) -> Moment {
        if self.out.links.has_events() {
            return Moment(0);
        }
        let coordinator = if self.coordinator_is_suspended {
            Moment::NEVER
        } else {
            self.groups.coordinator.deadline()
        };
        let parts = [
            self.groups.broker.deadline(),
            coordinator,
            self.surveys.deadline(),
            self.upkeep.deadline(),
            self.errands.deadline(),
        ];
        parts.into_iter().fold(self.out.peers.deadline(), Moment::min)
    }

    /// Whom this node takes for the leader of each group, in the order of [`Group::all`].
    pub fn leaders(&mut self) -> impl Iterator<Item = Option<NodeId>> {
        [self.groups.coordinator.replica().leader()].into_iter().chain(self.groups.broker.leaders())
    }

    pub fn suspects(&self) -> impl Iterator<Item = NodeId> {
        self.out.peers.suspects()
    }

    pub fn heartbeats_sent(&self) -> u64 {
        self.out.peers.heartbeats_sent
    }

    /// A suspended coordinator replica hears, does and answers nothing, while the broker runs on.
    /// The simulator loses the whole coordinator this way.
    pub fn suspend_coordinator(&mut self, suspended: bool) {
        self.coordinator_is_suspended = suspended;
    }

    pub fn advance(&mut self, now: Now) -> Result<(), Failure> {
        // A running node is called at least once a heartbeat. Any longer was its own stall.
        let absent = now.moment
            - (std::mem::replace(&mut self.advanced, now.moment) + self.config.timing.heartbeat);
        if !absent.is_zero() {
            self.out.peers.discount(absent, now.moment);
        }
        self.out.set_now(now);
        while let Some(event) = self.out.links.poll_event() {
            self.handle_link_event(event);
        }
        let stalled = now.moment - self.out.writing_since() >= self.config.timing.disk_stall;
        let (fullness, clean_through) =
            (self.upkeep.fullness, self.upkeep.clean_through(&mut self.groups));
        let heartbeat = Heartbeat {
            wall: now.wall,
            clients: self.clients.attached(),
            stalled,
            fullness,
            clean_through,
        };
        self.out.peers.advance(now.moment, heartbeat, &mut self.out.links);
        while let Some((peer, suspected)) = self.out.peers.poll_verdict(now.moment) {
            self.groups.coordinator.replica().handle_suspicion(peer, suspected, now.moment);
            self.groups.broker.handle_suspicion(peer, suspected, now.moment);
        }
        if let Some(done) = self.chore_done.take() {
            self.upkeep.handle_done(done, &mut self.groups, &mut self.out);
        }
        self.upkeep.advance(&mut self.groups, self.errands.backups.is_idle(), &mut self.out);
        self.advance_coordinator()?;
        self.clients.review_rules(self.groups.coordinator.rules(), &mut self.out);
        self.groups.broker.advance(&mut self.out)?;
        self.errands.advance(&mut self.groups, &mut self.out);
        let (surveys, examined, out) = self.for_survey();
        surveys.advance(examined, out);
        let led = self.groups.broker.leaders().all(|leader| leader.is_some());
        self.clients.review_standing(stalled, led, &mut self.out);
        Ok(())
    }

    fn for_survey(&mut self) -> (&mut Surveys, Examined<'_>, &mut Outside) {
        let Self { groups, upkeep, clients, surveys, out, .. } = self;
        (surveys, Examined { groups, upkeep, clients: clients.attached() }, out)
    }

    fn advance_coordinator(&mut self) -> Result<(), Failure> {
        let group = Group::Coordinator;
        while !self.coordinator_is_suspended
            && let Some(output) = self.groups.coordinator.poll(self.out.now())
        {
            match output {
                CoordinatorOutput::Send { to, message } => {
                    self.out.send(to, Stream::Replication, PeerMessage::Coordinator(message));
                }
                CoordinatorOutput::Disk(job) => self.out.start_job(group, job),
                CoordinatorOutput::Configured { link, id, result } => {
                    self.clients.review_rules(self.groups.coordinator.rules(), &mut self.out);
                    self.errands.handle_configured((link, id), result, &mut self.out);
                    self.upkeep.hurry();
                }
                CoordinatorOutput::Failed(error) => return Err(Failure { group, error }),
            }
        }
        Ok(())
    }

    fn handle_link_event(&mut self, event: LinkEvent) {
        let (now, out) = (self.out.now(), &mut self.out);
        match event {
            LinkEvent::Opened { link, identity: Identity::Node(peer) } => {
                let Some(replaced) = out.peers.handle_opened(link, peer, now, &mut out.links)
                else {
                    return;
                };
                if replaced {
                    self.groups.broker.handle_lost_peer_link(peer, out);
                }
                self.groups.coordinator.replica().handle_new_link(peer);
                self.groups.broker.handle_new_peer_link(peer, out);
            }
            LinkEvent::Opened { link, identity } => self.clients.insert(link, identity),
            LinkEvent::Frame { link, frame } => {
                let handled = match out.peers.at_end_of(link) {
                    Some(peer) => self.handle_peer_frame(peer, &frame),
                    None => self.handle_client_frame(link, &frame),
                };
                if let Err(problem) = handled {
                    tracing::warn!("closing a connection: {problem}");
                    self.out.links.close(link, problem);
                }
            }
            LinkEvent::Room { link } => self.groups.broker.handle_room(link),
            LinkEvent::Closed { link, reason } => {
                if self.clients.remove(link) {
                    self.errands.handle_lost_client(link);
                    self.groups.broker.handle_lost_client(link, out);
                } else if let Some(peer) = out.peers.handle_closed(link, &reason, now) {
                    self.groups.broker.handle_lost_peer_link(peer, out);
                }
            }
        }
    }

    fn handle_peer_frame(&mut self, from: NodeId, frame: &Bytes) -> Result<(), &'static str> {
        let mut is_sound = true;
        match decode(frame).map_err(|_| "a frame is malformed")? {
            PeerMessage::Heartbeat(heartbeat) => {
                self.out.observe_clock(from, heartbeat.wall);
                let now = self.out.now();
                self.out.peers.handle_heartbeat(from, heartbeat, now);
            }
            PeerMessage::Broker(message) => {
                is_sound = self.groups.broker.handle_peer_message(from, message, &mut self.out);
            }
            PeerMessage::Coordinator(_) if self.coordinator_is_suspended => {}
            PeerMessage::Coordinator(message) => {
                is_sound = self.groups.coordinator.handle_message(from, message);
            }
            PeerMessage::Survey { id } => {
                let (surveys, examined, out) = self.for_survey();
                surveys.examine(from, id, examined, out.now());
            }
            PeerMessage::Report { id, report } => self.surveys.handle_report(from, id, report),
        }
        if is_sound { Ok(()) } else { Err("it sent a message that no node would send") }
    }

    fn handle_client_frame(&mut self, link: LinkId, frame: &Bytes) -> Result<(), &'static str> {
        let client = self.clients.get(link).ok_or("the link is of no known kind")?;
        let mut answer = None;
        match decode(frame).map_err(|_| "a frame is malformed")? {
            ToBroker::Hello { zone } => {
                (client.zone, client.greeted) = (zone, true);
                answer = Some(ToClient::Welcome(self.welcome(link)));
            }
            _ if !client.greeted => return Err("the first message must be a hello"),
            ToBroker::Attach => self.clients.attach(link),
            ToBroker::Ping => answer = Some(ToClient::Pong { time: self.out.time() }),
            ToBroker::Locate => answer = Some(ToClient::Brokers(self.locate(link))),
            ToBroker::Publish(publish) => {
                self.groups.broker.handle_publish(link, publish, &mut self.out)?
            }
            ToBroker::Subscribe(request) => {
                _ = self.start(link, Task::Subscribe(Box::new(request)))
            }
            ToBroker::Call(call) => match call.errand {
                Errand::Seek { .. } | Errand::Delete { .. }
                    if client.identity != Identity::Administrator =>
                {
                    answer = Some(ToClient::Word {
                        id: call.id,
                        caller: call.caller,
                        word: Word::Ended(only_administrators()),
                    });
                }
                _ => _ = self.start(link, Task::Call(call)),
            },
            ToBroker::Credit { id, priority, bytes } => {
                self.errands.handle_credit(link, id, priority, bytes);
                self.groups.broker.handle_credit(link, id, priority, bytes);
            }
            ToBroker::Unsubscribe { id } => {
                self.errands.cancel(link, id);
                self.groups.broker.handle_unsubscribe(link, id);
            }
            ToBroker::Ask { id, question } => {
                let is_administrator = client.identity == Identity::Administrator;
                if let Err(refusal) = self.handle_question((link, id), question, is_administrator) {
                    self.out.answer((link, id), Err(refusal));
                }
            }
            ToBroker::Retract { id } => self.groups.broker.handle_retract(link, id, &mut self.out),
        }
        answer.into_iter().for_each(|answer| self.out.send_client(link, Stream::Control, answer));
        Ok(())
    }

    fn handle_question(
        &mut self,
        asker: (LinkId, QuestionId),
        question: Question,
        is_administrator: bool,
    ) -> Result<(), Refusal> {
        let (broker, out) = (&mut self.groups.broker, &mut self.out);
        match question {
            Question::Survey
            | Question::Configure(_)
            | Question::Settings
            | Question::Names { .. }
            | Question::Backup(_)
                if !is_administrator =>
            {
                Err(only_administrators())
            }
            Question::Survey => {
                let (surveys, examined, out) = self.for_survey();
                surveys.begin(asker, examined, out)
            }
            Question::Configure(setting) => self.configure(asker, setting),
            Question::Backup(part @ BackupPart::Next { .. }) => {
                self.errands.backups.handle_next(asker, part, &mut self.groups)
            }
            Question::Settings | Question::Names { .. } | Question::Backup(BackupPart::Begin) => {
                let task = match question {
                    Question::Settings => Task::Settings(asker.1),
                    Question::Names { from } => Task::Names(asker.1, from),
                    _ => Task::Backup(asker.1, out.time()),
                };
                self.start(asker.0, task);
                Ok(())
            }
            Question::Advertise(advert) => {
                broker.handle_inquiry(asker, Inquiry::Advert(advert), out)
            }
            Question::Probe { topic } => broker.handle_inquiry(asker, Inquiry::Probe(topic), out),
            Question::Claim(name) => broker.handle_claim(asker, name, out),
        }
    }

    fn start(&mut self, link: LinkId, task: Task) -> bool {
        self.errands.start(link, task, &mut self.groups, &mut self.out)
    }

    fn configure(
        &mut self,
        (link, id): (LinkId, QuestionId),
        mut setting: Setting,
    ) -> Result<(), Refusal> {
        setting.validate(&self.config.limits)?;
        if let Setting::Purge(text, through) = &mut setting {
            let heads = self.groups.broker.lanes().iter().map(Lane::head);
            *through = heads.fold(self.out.time(), Timestamp::max).min(*through);
            let pattern = Pattern::parse(text, &self.config.limits).expect("it was validated");
            if !self
                .start(link, Task::Purge { id, pattern, through: *through, is_committed: false })
            {
                return Ok(());
            }
        }
        if let Err(problem) = self.groups.coordinator.configure(link, id, setting) {
            self.errands.handle_configured((link, id), Err(problem), &mut self.out);
        }
        Ok(())
    }

    fn locate(&mut self, link: LinkId) -> Vec<BrokerInfo> {
        if self.coordinator_is_suspended {
            return Vec::new();
        }
        let own_load = self.clients.standing().serving.then_some(self.clients.attached());
        let peers: &Peers = &self.out.peers;
        let load = |id| if id == self.config.me { own_load } else { peers.clients_of(id) };
        let zone = self.clients.get(link).and_then(|client| client.zone.as_deref());
        self.groups.coordinator.assign(zone, load)
    }

    fn welcome(&mut self, link: LinkId) -> Welcome {
        let (brokers, founding) = (self.locate(link), &self.config.founding);
        Welcome {
            cluster: founding.cluster,
            node: self.config.me,
            name: founding.name(self.config.me),
            members: founding.members.iter().map(|member| member.name.clone()).collect(),
            lanes: founding.lanes,
            epochs: founding.epochs.clone(),
            lane: self.groups.broker.suggest_lane(),
            limits: self.config.limits,
            time: self.out.time(),
            standing: self.clients.standing().clone(),
            rules: self.groups.coordinator.rules().clone(),
            brokers,
        }
    }
}

fn only_administrators() -> Refusal {
    Refusal::Refused("only an administrator may do that".into())
}
