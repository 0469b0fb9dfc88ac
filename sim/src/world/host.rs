//! A simulated process, node or client, and the turns that it takes.

use std::collections::VecDeque;
use std::time::Duration;

use tidings_client::core::Core;
use tidings_node::Group;
use tidings_protocol::wire::NetEvent;
use tidings_replication::DiskDone;

use super::publisher::Publishing;
use super::server::Server;
use super::subscriber::Subscribing;
use crate::scenario::Publisher;

pub enum Input {
    Net(NetEvent),
    Disk(Group, DiskDone),
}

pub enum Program {
    /// It starts afresh after a crash.
    Publisher(Box<Publisher>, Option<Box<Publishing>>),
    Subscriber(Subscribing),
}

pub struct Client {
    pub zone: Option<String>,
    pub broker: Option<String>,
    pub core: Option<Core>,
    pub program: Program,
}

pub enum Role {
    Server(Box<Server>),
    Client(Box<Client>),
}

pub struct Host {
    pub role: Role,
    pub has_booted: bool,
    /// What has arrived since its last turn.
    pub inputs: VecDeque<Input>,
    pub turn_at: Option<Duration>,
    /// Its processor is taken until then.
    pub busy_until: Duration,
    /// When it was last stopped, frozen or cut off.
    pub troubled_at: Option<Duration>,
}

impl Host {
    pub fn new(role: Role) -> Self {
        let (inputs, turn_at, busy_until, troubled_at) = Default::default();
        Self { role, has_booted: false, inputs, turn_at, busy_until, troubled_at }
    }

    pub fn is_up(&self) -> bool {
        match &self.role {
            Role::Server(server) => server.node.is_some(),
            Role::Client(client) => client.core.is_some(),
        }
    }

    pub fn is_connected(&self, with_standby: bool) -> bool {
        let Role::Client(client) = &self.role else { return true };
        client
            .core
            .as_ref()
            .is_some_and(|core| core.broker().is_some() && (core.has_standby() || !with_standby))
    }

    /// Whether it has nothing left to publish or to hear the outcome of.
    pub fn has_settled(&self) -> bool {
        let Role::Client(client) = &self.role else { return true };
        match (&client.program, &client.core) {
            (Program::Publisher(_, Some(publishing)), Some(core)) => publishing.is_finished(core),
            (program, _) => matches!(program, Program::Subscriber(_)),
        }
    }
}
