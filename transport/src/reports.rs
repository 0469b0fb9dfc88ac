//! How a network's tasks reach its core, so that a crowd of clients holds up no heartbeat.

use std::sync::Arc;

use quinn::{Connection, SendStream};
use tidings_protocol::wire::{Identity, LinkId, NetEvent, Stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// When this many reports wait in a queue, streams are not read, and QUIC slows their senders.
const WAITING_REPORTS: usize = 64;
/// Tasks run in turn, so a write to a node waits for this many writes to clients at most.
const CLIENT_WRITES_AT_ONCE: usize = 64;

pub enum Report {
    Connected { link: LinkId, connection: Connection, identity: Identity },
    Written { link: LinkId, stream: Stream, sender: SendStream },
    Event(NetEvent),
}

pub type Reporter = mpsc::Sender<Report>;

/// One queue for the links to nodes, and one for all others.
#[derive(Clone)]
pub struct Reporters {
    pub of_nodes: Reporter,
    pub of_clients: Reporter,
}

impl Reporters {
    pub fn of(&self, is_node: bool) -> Reporter {
        if is_node { &self.of_nodes } else { &self.of_clients }.clone()
    }
}

/// The two queues, which take turns.
pub struct Reports([mpsc::Receiver<Report>; 2]);

pub fn channel() -> (Reporters, Reports) {
    let [(of_nodes, first), (of_clients, second)] = [WAITING_REPORTS; 2].map(mpsc::channel);
    (Reporters { of_nodes, of_clients }, Reports([first, second]))
}

impl Reports {
    /// It is safe to cancel. The caller holds the senders.
    pub async fn next(&mut self) -> Report {
        self.0.reverse();
        let [first, second] = &mut self.0;
        tokio::select! {
            biased;
            Some(report) = first.recv() => report,
            Some(report) = second.recv() => report,
        }
    }

    pub fn try_next(&mut self) -> Option<Report> {
        self.0.reverse();
        self.0.iter_mut().find_map(|queue| queue.try_recv().ok())
    }
}

/// Lets only a few writes to clients begin in each round of the scheduler.
pub struct Gate(Arc<Semaphore>);

impl Default for Gate {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(CLIENT_WRITES_AT_ONCE)))
    }
}

impl Gate {
    /// Call it before the write's task is spawned, and await the result there.
    pub fn pass(&self) -> impl Future<Output = ()> + use<> {
        let entry: Result<OwnedSemaphorePermit, _> =
            self.0.clone().try_acquire_owned().map_err(|_| self.0.clone());
        async move {
            if let Err(gate) = entry {
                let _place = gate.acquire().await;
                tokio::task::yield_now().await;
            }
        }
    }
}
