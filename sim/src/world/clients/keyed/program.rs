//! The keyed program of one client: what it is for, and what it keeps across a crash, which is nothing.

use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::Core;
use tidings_protocol::Moment;

use super::audit::Audit;
use super::calls::Calls;
use super::reader::Reader;
use super::workload::WorkloadRunner;
use crate::history::{Caller, KeyedRecord, ReaderStart};
use crate::scenario::{KEYED_PATTERNS, KeyedClient, Scenario};

enum Job {
    /// One of the scenario's keyed clients.
    Workload(WorkloadRunner),
    /// Only reads all keyed topics, from the start of history and throughout the run.
    Follow,
    Audit(Audit),
}

/// One client's keyed program.
pub struct KeyedProgram {
    job: Job,
    calls: Calls,
    readers: Vec<Reader>,
}

impl KeyedProgram {
    /// The program of the scenario's client with this name and table.
    pub fn workload(name: String, spec: &KeyedClient, scenario: &Scenario) -> Self {
        let pattern = spec.retained_pattern().filter(|_| spec.watch);
        let watch = pattern.map(|pattern| {
            Reader::new(
                format!("{name}'s watch"),
                Caller::Client,
                vec![pattern],
                ReaderStart::Values,
            )
        });
        Self {
            job: Job::Workload(WorkloadRunner::new(spec.clone(), scenario.duration.0)),
            calls: Calls::new(name, Caller::Client, spec.timeout.0),
            readers: Vec::from_iter(watch),
        }
    }

    /// The program that follows all keyed topics. It asks for total order if any subscriber does.
    pub fn follower(name: String, scenario: &Scenario) -> Self {
        let patterns = KEYED_PATTERNS.map(String::from).into();
        let mut reader = Reader::new(name.clone(), Caller::Client, patterns, ReaderStart::History);
        if scenario
            .subscribers
            .iter()
            .any(|table| table.order == Some(tidings_protocol::Order::Total))
        {
            reader.request_total_order();
        }
        let calls = Calls::new(name, Caller::Client, Duration::ZERO);
        Self { job: Job::Follow, calls, readers: vec![reader] }
    }

    /// The program of an audit of a run of `scenario`.
    pub fn audit(name: String, caller: Caller, scenario: &Scenario) -> Self {
        Self {
            job: Job::Audit(Audit::new(name.clone(), caller, scenario)),
            calls: Calls::new(name, caller, scenario.recovery_bound()),
            readers: Vec::new(),
        }
    }

    /// Forgets all that the process knew. Its operations stay without outcomes.
    pub fn restart(&mut self, record: &mut KeyedRecord) {
        self.calls.restart();
        for reader in &mut self.readers {
            reader.restart(record);
        }
        if let Job::Workload(workload) = &mut self.job {
            workload.restart();
        }
    }

    /// Whether the program will begin no more operations, and awaits no outcome and no replay.
    pub fn is_finished(&self, core: &Core) -> bool {
        match &self.job {
            // The library closes a client whose user has been revoked.
            Job::Workload(_) if core.rejection().is_some() => self.calls.in_flight() == 0,
            Job::Workload(workload) => {
                workload.is_finished() && self.calls.in_flight() == 0 && core.unsettled().is_empty()
            }
            Job::Follow => true,
            Job::Audit(audit) => audit.has_read() && self.readers.iter().all(Reader::has_ended),
        }
    }

    /// Records what has come, and begins what is due. Returns when there is next something to do.
    pub fn act(
        &mut self,
        core: &mut Core,
        record: &mut KeyedRecord,
        random: &mut Rng,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        let ended = self.calls.collect_outcomes(core, record, now);
        self.poll_readers(core, record, now, moment);
        let job_at = match &mut self.job {
            Job::Workload(workload) => {
                workload.learn(&ended, record);
                for _ in 0..workload.count_due(ended.len(), random, now) {
                    if self.calls.in_flight() < WorkloadRunner::MAX_IN_FLIGHT {
                        let request = workload.draw(record, self.calls.causal_past(), random, now);
                        self.calls.begin(request, core, record, now, moment);
                    }
                }
                workload.next_at()
            }
            Job::Follow => None,
            Job::Audit(audit) => {
                let wake_at = audit.act(&mut self.calls, &ended, core, record, now, moment);
                if audit.has_read() && self.readers.is_empty() {
                    self.readers = audit.readers();
                    self.poll_readers(core, record, now, moment);
                }
                wake_at
            }
        };
        [job_at, self.calls.next_timeout_at()].into_iter().flatten().min()
    }

    fn poll_readers(
        &mut self,
        core: &mut Core,
        record: &mut KeyedRecord,
        now: Duration,
        moment: Moment,
    ) {
        for reader in &mut self.readers {
            self.calls.observe(reader.poll(core, record, now, moment));
        }
    }
}
