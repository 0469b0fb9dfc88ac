//! One agent, from taking its name to handing its work over.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::{Duration, Instant};

use tidings_client::{Client, Error};
use tidings_graph::documents::Lease;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::bucket::{Mirror, View};
use super::controller::{Controller, stand_for_election};
use super::copy::AgentContext;
use super::lease::{Tenure, release};
use super::reports::{Notes, Reports, write_reports};
use super::rights;
use super::workload::Workload;
use crate::cpu_gate::CpuGate;
use crate::operators::Repository;
use crate::plan::Log;
use crate::reaper;

/// How often the copies are measured.
const TICK: Duration = Duration::from_millis(100);
/// How long a leaving agent waits for others to take its work.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stopping agent waits for its last steps to be stored, and then for its lease to go.
const STOP_TIMEOUT: Duration = Duration::from_secs(12);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// What an agent offers.
pub struct AgentOptions {
    /// The agent's name. With `None` it is that of the machine, with a number if another agent has that.
    pub name: Option<String>,
    /// The programs that it may run.
    pub repository: Repository,
    /// The processors that all its operators together may use.
    pub cpus: f64,
    /// The labels that operators may ask for.
    pub labels: BTreeMap<String, String>,
    /// The zone, by which replicas are kept apart.
    pub zone: Option<String>,
    /// Shows a message to the person who runs the agent.
    pub log: Log,
}

/// Runs an agent. Once `leave` is ready, it goes on until other agents have taken its work. Once `stop`
/// is ready, it only stores its last steps.
pub async fn run_agent(
    client: &Client,
    options: AgentOptions,
    leave: impl Future<Output = ()>,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let (mut leave, mut stop) = (pin!(leave), pin!(stop));
    let mut agent = tokio::select! {
        started = Agent::start(client, options) => started.map_err(rights::explain)?,
        () = &mut leave => return Ok(()),
        () = &mut stop => return Ok(()),
    };
    let served = tokio::select! {
        served = agent.serve(leave) => served,
        () = stop => Ok(()),
    };
    agent.stop().await;
    served.map_err(rights::explain)
}

struct Agent {
    client: Client,
    name: String,
    lease: watch::Sender<Lease>,
    view: View,
    workload: Workload,
    notes: Notes,
    reports: watch::Sender<Reports>,
    /// The agent's other duties, each of which ends only with an error that ends the agent.
    duties: JoinSet<Error>,
    log: Log,
}

impl Agent {
    async fn start(client: &Client, options: AgentOptions) -> Result<Self, Error> {
        let AgentOptions { name, repository, cpus, labels, zone, log } = options;
        reaper::start().map_err(|error| Error::Failed(format!("cannot start /bin/sh: {error}")))?;
        rights::check(client).await?;
        let mirror = Mirror::open(client, log.clone()).await?;
        let definitions = repository.definitions().iter();
        let lease = Lease {
            instance: client.id(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            pid: std::process::id(),
            cpus,
            labels,
            zone,
            operators: definitions.map(|(name, it)| (name.clone(), Lease::outline(it))).collect(),
            is_administrator: rights::is_administrator(client).await?,
            is_leaving: false,
            is_controller: false,
        };
        let tenure = take_name(client, name, &lease).await?;
        let (client, name, view) = (client.clone(), tenure.name().to_owned(), mirror.view());
        let gate = CpuGate::new(cpus);
        let context = AgentContext {
            client: client.clone(),
            name: name.clone(),
            repository,
            gate,
            log: log.clone(),
        };
        let workload = Workload::new(context, lease.instance.clone());
        let (lease, notes, reports) =
            (watch::Sender::new(lease), Notes::default(), watch::Sender::default());
        let controller = Controller {
            client: client.clone(),
            view: view.clone(),
            contact: tenure.contact(),
            notes: notes.clone(),
            log: log.clone(),
        };
        let mut duties = JoinSet::new();
        duties.spawn(tenure.keep(lease.subscribe(), log.clone()));
        duties.spawn(mirror.follow());
        duties.spawn(write_reports(client.clone(), name.clone(), reports.subscribe(), log.clone()));
        duties.spawn(stand_for_election(controller, lease.clone()));
        log(&format!("the agent {name:?} is ready"));
        Ok(Self { client, name, lease, view, workload, notes, reports, duties, log })
    }

    /// Runs what the plans say, until the agent has handed it all over after `leave`.
    async fn serve(&mut self, leave: impl Future<Output = ()>) -> Result<(), Error> {
        let (mut leave, mut leave_by) = (pin!(leave), None);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(ended) = self.duties.join_next() => {
                    return Err(ended.unwrap_or_else(|panic| Error::Failed(panic.to_string())));
                }
                Ok(()) = self.view.changed() => self.workload.reconcile(&self.view.borrow()),
                () = &mut leave, if leave_by.is_none() => {
                    (self.log)("handing over to other agents; a second signal stops at once");
                    self.lease.send_modify(|lease| lease.is_leaving = true);
                    leave_by = Some(Instant::now() + HANDOVER_TIMEOUT);
                }
                _ = ticks.tick() => {
                    self.report();
                    if leave_by.is_some_and(|deadline| self.has_handed_over(deadline)) {
                        return Ok(());
                    }
                }
            }
        }
    }

    fn report(&mut self) {
        let documents = self.view.borrow();
        self.workload.measure();
        self.workload.reconcile(&documents);
        let notes = self.notes.borrow().clone();
        self.reports.send_replace(self.workload.reports(&documents, &notes, Instant::now()));
    }

    /// Whether a leaving agent has nothing more to wait for.
    fn has_handed_over(&mut self, deadline: Instant) -> bool {
        let documents = self.view.borrow();
        self.workload.stop_without_successor(Some(&documents));
        let is_alone =
            documents.leases().iter().all(|(name, it)| it.is_leaving || *name == self.name);
        let is_late = Instant::now() >= deadline;
        if is_late {
            (self.log)("no other agent has taken over in time, so the rest is stopped");
        }
        self.workload.is_empty() || is_alone || is_late
    }

    async fn stop(mut self) {
        self.workload.stop_without_successor(None);
        let stopped = async {
            while !self.workload.is_empty() {
                sleep(TICK / 10).await;
                self.workload.measure();
            }
        };
        if timeout(STOP_TIMEOUT, stopped).await.is_err() {
            (self.log)("the last steps were not confirmed; the next copies will find out");
        }
        self.duties.shutdown().await;
        let instance = self.lease.borrow().instance.clone();
        let released = timeout(RELEASE_TIMEOUT, release(&self.client, &self.name, &instance)).await;
        if !matches!(released, Ok(Ok(()))) {
            (self.log)("the lease could not be deleted, and will expire");
        }
    }
}

async fn take_name(client: &Client, name: Option<String>, lease: &Lease) -> Result<Tenure, Error> {
    if let Some(name) = name {
        return Tenure::take(client, &name, lease).await?.ok_or_else(|| {
            Error::Refused(format!(
                "a live agent has the name {name:?}; stop it, or give another --name"
            ))
        });
    }
    let plain = lease.host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let (mut name, mut number) = (plain.clone(), 1);
    loop {
        if let Some(tenure) = Tenure::take(client, &name, lease).await? {
            return Ok(tenure);
        }
        number += 1;
        name = format!("{plain}-{number}");
    }
}
