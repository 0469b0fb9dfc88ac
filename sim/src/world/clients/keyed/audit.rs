//! The audit of the keyed topics, at the end of a run or on a restored node.
//!
//! It repeats some acknowledged writes that have ids, and reads every key and schedule, again and again until
//! no timer is left to run. Then it replays the keyed topics, and reads their retained values.

use std::collections::BTreeSet;
use std::time::Duration;

use tidings_client_core::Core;
use tidings_protocol::Moment;
use tidings_protocol::keyed::DEFAULT_DEDUP_WINDOW;

use super::calls::Calls;
use super::reader::Reader;
use crate::history::{Caller, KeyedOutcome, KeyedRecord, KeyedRequest, Operation, ReaderStart};
use crate::scenario::{KEYED_PATTERNS, KeyedClient, Scenario};

/// The time between two reads of what still has a timer.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// At a storage limit schedules may wait for good, so an audit gives the timers only this long past their
/// delays.
const PATIENCE_AT_LIMIT: Duration = Duration::from_secs(3);
/// How many writes with ids an audit repeats.
const REPEATS: usize = 4;

pub struct Audit {
    name: String,
    caller: Caller,
    retained_patterns: BTreeSet<String>,
    /// Whether a policy may shorten the dedup window of the workload `ids`.
    has_short_windows: bool,
    /// Whether all clocks jump by about a dedup window or more. A backup does not record how far the age clock
    /// lags, so a restored node judges the ids from before such a jump by their stamps alone.
    has_long_jump: bool,
    /// How long the audit waits for the timers.
    patience: Duration,
    /// When the audit began to read.
    began_at: Option<Duration>,
    /// The reads that found a timer, which are repeated at `repeat_at`.
    to_repeat: Vec<KeyedRequest>,
    repeat_at: Duration,
    has_read: bool,
}

impl Audit {
    pub fn new(name: String, caller: Caller, scenario: &Scenario) -> Self {
        let tables = &scenario.keyed_clients;
        let delay = tables.iter().map(|table| table.delay.0).max().unwrap_or_default();
        let has_limit = scenario.node.history.limit.is_some();
        Self {
            name,
            caller,
            retained_patterns: tables.iter().filter_map(KeyedClient::retained_pattern).collect(),
            has_short_windows: scenario.policies.iter().any(|policy| policy.dedup.is_some()),
            has_long_jump: scenario.faults.iter().any(|fault| {
                fault.steps_every_clock(scenario)
                    && fault.by.is_some_and(|by| by.0 >= DEFAULT_DEDUP_WINDOW / 2)
            }),
            patience: delay
                + if has_limit { PATIENCE_AT_LIMIT } else { scenario.recovery_bound() / 2 },
            began_at: None,
            to_repeat: Vec::new(),
            repeat_at: Duration::ZERO,
            has_read: false,
        }
    }

    /// Whether the audit has made its last read, so that its replay may begin.
    pub fn has_read(&self) -> bool {
        self.has_read
    }

    /// The replay, and the read of the retained values if the scenario has any.
    pub fn readers(&self) -> Vec<Reader> {
        let reader = |what, patterns, start| {
            Reader::new(format!("{}'s {what}", self.name), self.caller, patterns, start)
        };
        let mut readers =
            vec![reader("replay", KEYED_PATTERNS.map(String::from).into(), ReaderStart::History)];
        if !self.retained_patterns.is_empty() {
            let patterns = self.retained_patterns.iter().cloned().collect();
            readers.push(reader("values", patterns, ReaderStart::Values));
        }
        readers
    }

    /// Begins the reads that are due. `ended` has the operations that have just ended. Returns when the next
    /// reads are due.
    pub fn act(
        &mut self,
        calls: &mut Calls,
        ended: &[usize],
        core: &mut Core,
        record: &mut KeyedRecord,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        let Some(began_at) = self.began_at else {
            let Some(time) = core.time(moment) else { return Some(now + POLL_INTERVAL) };
            calls.set_audit_time(time);
            self.began_at = Some(now);
            for request in self.first_requests(record) {
                calls.begin(request, core, record, now, moment);
            }
            return Some(now + POLL_INTERVAL);
        };
        for operation in ended.iter().map(|&index| &record.operations[index]) {
            if operation.finds_timer() && now < began_at + self.patience {
                self.to_repeat.push(operation.request.clone());
                self.repeat_at = now + POLL_INTERVAL;
            }
        }
        if now >= self.repeat_at {
            for request in self.to_repeat.drain(..) {
                calls.begin(request, core, record, now, moment);
            }
        }
        self.has_read = self.to_repeat.is_empty() && calls.in_flight() == 0;
        (!self.to_repeat.is_empty()).then_some(self.repeat_at)
    }

    /// A read of each key, bucket and schedule that any client has written, and the repeats.
    fn first_requests(&self, record: &KeyedRecord) -> Vec<KeyedRequest> {
        let (mut keys, mut schedules) = (BTreeSet::new(), BTreeSet::new());
        for operation in &record.operations {
            match &operation.request {
                KeyedRequest::Write(write) => {
                    keys.extend(write.steps.iter().map(|step| &step.topic))
                }
                KeyedRequest::Schedule(request) => _ = schedules.insert(&request.name),
                _ => {}
            }
        }
        keys.retain(|topic| topic.starts_with("$kv/"));
        let buckets = BTreeSet::from_iter(keys.iter().filter_map(|topic| topic.split('/').nth(1)));
        let repeats = record.operations.iter().filter(|operation| self.can_repeat(operation));
        let mut requests = Vec::from_iter(repeats.take(REPEATS).map(|one| one.request.clone()));
        requests.extend(keys.iter().map(|&topic| KeyedRequest::Get(topic.clone())));
        requests.extend(buckets.into_iter().map(|bucket| KeyedRequest::ListKeys(bucket.into())));
        requests.extend(schedules.into_iter().cloned().map(KeyedRequest::Inspect));
        requests
    }

    /// Whether the operation has stored an id that must still be remembered where the audit runs.
    fn can_repeat(&self, operation: &Operation) -> bool {
        let (KeyedRequest::Write(write), KeyedOutcome::Stored(_)) =
            (&operation.request, &operation.outcome)
        else {
            return false;
        };
        let is_known = match self.caller {
            Caller::Restored { as_of } => {
                !self.has_long_jump && operation.ended_at.is_some_and(|at| at < as_of)
            }
            _ => true,
        };
        let may_be_forgotten =
            self.has_short_windows && write.home_topic().starts_with(KeyedClient::IDS_PREFIX);
        !write.ids.is_empty() && is_known && !may_be_forgotten
    }
}
