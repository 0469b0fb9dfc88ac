//! The part of a node that takes its clients' frames.

use bytes::Bytes;
use tidings_broker::lane::Lane;
use tidings_broker::{Inquiry, Outlet, Source};
use tidings_coordinator::{Wish, check_majority, check_successors};
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{
    Answer, BackupPart, Errand, Identity, LinkId, Motion, Question, QuestionId, Refusal, Stream,
    ToBroker, ToClient, Welcome, Word, check_label, decode,
};
use tidings_protocol::{BrokerInfo, MemberState, Setting, Timestamp};

use crate::errands::Task;
use crate::{Node, proxy};

impl Node {
    pub(crate) fn handle_client_frame(
        &mut self,
        link: LinkId,
        frame: &Bytes,
    ) -> Result<(), &'static str> {
        let client = self.clients.get(link).ok_or("the link is of no known kind")?;
        let mut answer = None;
        match decode(frame).map_err(|_| "a frame is malformed")? {
            ToBroker::Hello { zone, broker } => {
                (client.zone, client.chose, client.greeted) = (zone, broker, true);
                answer = Some(ToClient::Welcome(self.welcome(link)));
            }
            _ if !client.greeted => return Err("the first message must be a hello"),
            ToBroker::Attach => self.clients.attach(link, self.out.now()),
            ToBroker::Watch(other) => client.watches = Some(other),
            ToBroker::Ping => {
                answer = Some(ToClient::Pong {
                    time: self.out.time(),
                    crowd: self.clients.standing().crowd,
                })
            }
            ToBroker::Locate => answer = Some(ToClient::Brokers(self.locate(link))),
            request => {
                let is_administrator = client.identity == Identity::Administrator;
                self.handle_request(link, request, is_administrator)?
            }
        }
        answer.into_iter().for_each(|answer| self.out.send_client(link, Stream::Control, answer));
        Ok(())
    }

    /// What native clients and the gateway ask alike.
    pub(crate) fn handle_request(
        &mut self,
        link: LinkId,
        request: ToBroker,
        is_administrator: bool,
    ) -> Result<(), &'static str> {
        match request {
            ToBroker::Publish(publish) => {
                self.groups.broker.handle_publish(link, publish, &mut self.out)?
            }
            ToBroker::Subscribe(request) => {
                _ = self.start(link, Task::Subscribe(Box::new(request)))
            }
            ToBroker::Call(call) => match call.errand {
                Errand::Seek { .. } | Errand::Delete { .. } if !is_administrator => {
                    let (id, caller, word) =
                        (call.id, call.caller, Word::Ended(only_administrators()));
                    self.out.send_client(
                        link,
                        Stream::Control,
                        ToClient::Word { id, caller, word },
                    );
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
            ToBroker::Ask { id, question } => self.ask((link, id), question, is_administrator),
            ToBroker::Retract { id } => self.groups.broker.handle_retract(link, id, &mut self.out),
            _ => return Err("only a native connection says that"),
        }
        Ok(())
    }

    pub(crate) fn handle_lost_client(&mut self, link: LinkId) {
        self.proxy.handle_lost_client(link);
        self.errands.handle_lost_client(link);
        self.groups.broker.handle_lost_client(link, &mut self.out);
    }

    pub(crate) fn ask(
        &mut self,
        asker: (LinkId, QuestionId),
        question: Question,
        is_administrator: bool,
    ) {
        if let Err(refusal) = self.handle_question(asker, question, is_administrator) {
            self.out.answer(asker, Err(refusal));
        }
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
            | Question::Move(_)
            | Question::Settings
            | Question::Names { .. }
            | Question::Backup(_)
                if !is_administrator =>
            {
                Err(only_administrators())
            }
            Question::Names { .. }
            | Question::Backup(_)
            | Question::Configure(Setting::Purge(..))
                if broker.source() != Source::Own =>
            {
                match proxy::behind(asker.0) {
                    Some(_) => Err(Refusal::Failed(
                        "the lanes have just moved to another node; try again".into(),
                    )),
                    None => self.proxy.insert(asker, question),
                }
            }
            Question::Move(motion) => self.make_motion(asker, motion).map_err(Refusal::Refused),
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
        if let Err(problem) = self.groups.coordinator.configure(link, id, Wish::Setting(setting)) {
            self.errands.handle_configured((link, id), Err(problem), &mut self.out);
        }
        Ok(())
    }

    fn make_motion(
        &mut self,
        (link, id): (LinkId, QuestionId),
        motion: Motion,
    ) -> Result<(), String> {
        let (map, mesh) = (&self.out.map, &self.out.mesh);
        if let Motion::SetState { name, state, after } = &motion {
            check_label("name", Some(name))?;
            let changes = self
                .groups
                .coordinator
                .register()
                .and_then(|register| Some(register.state_changes(map.named(name)?.id)));
            if let Some(changes) = changes.filter(|changes| changes > after) {
                self.out.answer((link, id), Ok(Answer::HeldBy(changes)));
                return Ok(());
            }
            // The log cannot tell who is up.
            match (map.named(name).filter(|member| member.state != *state), state) {
                (Some(member), MemberState::Drained) => {
                    check_majority(map, member.id, |id| mesh.is_up(id) && map.is_active(id))?
                }
                (Some(member), MemberState::Leaving) => {
                    check_successors(map, member.id, |id| mesh.is_up(id))?
                }
                _ => {}
            }
        }
        if !self.out.knows_time() {
            return Err("this node is not in touch with enough others".into());
        }
        self.groups.coordinator.configure(link, id, Wish::Motion(motion, self.out.time()))
    }

    fn locate(&mut self, link: LinkId) -> Vec<BrokerInfo> {
        if self.coordinator_is_suspended { Vec::new() } else { self.clients.rank(link, &self.out) }
    }

    fn welcome(&mut self, link: LinkId) -> Welcome {
        let (brokers, map) = (self.locate(link), &self.out.map);
        let is_unknown = self
            .clients
            .get(link)
            .and_then(|client| client.chose.as_ref())
            .is_some_and(|name| map.named(name).is_none());
        Welcome {
            members: is_unknown
                .then(|| map.members.iter().map(|member| member.name.clone()).collect()),
            lane: self.groups.broker.suggest_lane(),
            time: self.out.time(),
            standing: self.clients.standing().clone(),
            rules: self.groups.coordinator.rules().clone(),
            brokers,
            ..self.config.welcome()
        }
    }
}

fn only_administrators() -> Refusal {
    Refusal::Refused("only an administrator may do that".into())
}
