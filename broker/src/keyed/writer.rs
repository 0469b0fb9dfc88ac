//! A leader's work on keyed writes. It decides on clients' batches, removes keys whose TTLs have run out,
//! forgets old ids, and fires schedules.
//!
//! It starts empty with each term. Every decision goes through the log, even one that stores nothing,
//! because only the commit proves that the leader was current when it decided.

use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::keyed::{DEFAULT_DEDUP_WINDOW, KeyChange, Write, Writes};
use tidings_protocol::wire::Publish;
use tidings_protocol::{Batch, Limits, PublisherId, Timestamp};

use super::context::KeyedContext;
use super::decision::{Circumstances, decide, has_id_expired};
use super::entry_builder::EntryBuilder;
use super::firing::Firing;
use super::loader::RecordLoader;
use super::pending::PendingRows;
use super::scheduler::Scheduler;
use crate::log::{Cause, Entry, MAX_FORGOTTEN_IDS, RowChange, TableId, Tables};
use crate::read_index::ReadIndex;
use crate::slots::Slots;

/// The timers run no more often than this, so that what is due at nearly the same time shares an entry.
const TIMER_INTERVAL: Duration = Duration::from_millis(4);
/// The most keys that one run of the timers removes.
const MAX_EXPIRED_KEYS: usize = 1024;
/// Clients' writes forget old ids as they go. A lane that has none writes an entry for that, this much later.
const ID_SWEEP_DELAY: Duration = Duration::from_secs(60);
/// While storage is full, the timers look again this often.
const FULL_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What the entries of one proposal are decided from, and where they go.
pub struct Proposal<'a> {
    /// The lane's applied indexes.
    pub tables: &'a Tables,
    pub limits: &'a Limits,
    pub context: &'a KeyedContext,
    /// Cluster time.
    pub time: Timestamp,
    /// The last time that an entry has used, proposed or applied.
    pub last_time: &'a mut Timestamp,
    /// The encoded entries so far.
    pub entries: &'a mut Vec<Bytes>,
}

impl Proposal<'_> {
    /// The first time that the next entry may have, if it must also be later than `floor`.
    fn earliest_after(&self, floor: Timestamp) -> Timestamp {
        self.time.max(self.last_time.plus(1)).max(floor.plus(1))
    }

    fn append(&mut self, entry: Entry) {
        debug_assert!(entry.time > *self.last_time, "stamps rise along a lane");
        *self.last_time = entry.last_time();
        self.entries.push(entry.encode());
    }

    /// A deadline through which ids may be forgotten now, and how many ids that is, up to what one
    /// entry forgets.
    fn forgettable_ids(&self) -> (Timestamp, usize) {
        let (ids, age_lag) = (&self.tables[TableId::Ids], self.context.age_lag);
        let mut through = age_lag.ended_through(self.time);
        let mut count = 0;
        for (deadline, hash) in ids.deadlines().take(MAX_FORGOTTEN_IDS) {
            if deadline > through {
                // Cluster time is ahead of the clock by which ids age, so each is judged by itself.
                let row = ids.get(hash).expect("a deadline has its row");
                if !has_id_expired(row, self.time, age_lag) {
                    break;
                }
                through = deadline;
            }
            count += 1;
        }
        (through, count)
    }
}

/// One leader's part in keyed writes.
#[derive(Debug)]
pub struct KeyedWriter {
    slots: Slots,
    own: LanePublisher,
    pending: PendingRows,
    scheduler: Scheduler,
    /// The cluster time at which the timers must next run.
    wake_at: Timestamp,
    /// When the timers last proposed an entry.
    last_run: Timestamp,
    /// The first time that this leader could use, once it has decided on a batch.
    term_began: Option<Timestamp>,
}

impl KeyedWriter {
    pub fn new(slots: Slots) -> Self {
        Self {
            slots,
            own: LanePublisher::new(slots),
            pending: PendingRows::default(),
            scheduler: Scheduler::default(),
            wake_at: Timestamp::START,
            last_run: Timestamp::START,
            term_began: None,
        }
    }

    /// The cluster time at which [`run_timers`](Self::run_timers) has something to do.
    pub fn deadline(&self) -> Timestamp {
        self.wake_at.max(self.last_run + TIMER_INTERVAL)
    }

    /// Decides on a client's batch that is new and next in its flow. Its samples are stamped above `floor`.
    /// `dedup_windows` has the window of each write, and those past its end have the default.
    pub fn decide_batch(
        &mut self,
        publish: Publish,
        dedup_windows: &[Duration],
        floor: Timestamp,
        proposal: &mut Proposal<'_>,
    ) {
        let Publish { publisher_epoch: epoch, settled_below, batch, .. } = publish;
        let writes = Vec::from_iter(Writes(&batch.body));
        let term_began = *self.term_began.get_or_insert(proposal.last_time.plus(1));
        self.expire_keys_used_by(&writes, proposal);
        let has_ids = writes.iter().any(|write| !write.ids.is_empty());
        let (forget_ids_through, forgotten_ids) =
            if has_ids { proposal.forgettable_ids() } else { (Timestamp::START, 0) };
        let mut entry = EntryBuilder::new(
            (proposal.tables, &mut self.pending),
            (self.slots, proposal.earliest_after(floor)),
            batch.publisher,
            batch.origin,
        );
        let mut outcomes = Vec::with_capacity(writes.len());
        for (index, write) in writes.iter().enumerate() {
            let given = Circumstances {
                limits: proposal.limits,
                time: proposal.time,
                age_lag: proposal.context.age_lag,
                dedup_window: dedup_windows.get(index).copied().unwrap_or(DEFAULT_DEDUP_WINDOW),
                forgotten_ids,
                term_began,
            };
            outcomes.push(decide(write, &mut entry, &given));
        }
        let batch = Batch { body: Bytes::new(), ..batch };
        let cause = Cause::Client { epoch, settled_below, batch, outcomes: outcomes.into() };
        proposal.append(entry.finish(cause, forget_ids_through));
    }

    /// Removes the keys that `writes` name and whose TTLs have run out, so that the writes find them absent
    /// and watchers hear of the expiry first.
    fn expire_keys_used_by(&mut self, writes: &[Write<'_>], proposal: &mut Proposal<'_>) {
        if proposal.tables[TableId::Keys].first_deadline() > proposal.time
            && !self.pending.may_have_key_deadlines()
        {
            return;
        }
        let time = proposal.time;
        let mut entry = self.own.begin_entry(&mut self.pending, Timestamp::START, proposal);
        for write in writes {
            let of_conditions =
                write.conditions.iter().map(|condition| condition.topic.as_ref().into());
            for topic in write.actions.iter().map(|action| action.topic()).chain(of_conditions) {
                if let Some(name) = topic.strip_prefix(BUCKET_PREFIX)
                    && let Some(row) = entry.row(TableId::Keys, name.as_bytes())
                    && row.is_due(time)
                {
                    entry.push_key(&topic, KeyChange::Expired, &[], &[]);
                }
            }
        }
        if entry.bytes() > 0 {
            proposal.append(entry.finish(Cause::Expiry, Timestamp::START));
        }
    }

    /// Proposes what is due by now, if anything is.
    pub fn run_timers(&mut self, loader: &mut RecordLoader, proposal: &mut Proposal<'_>) {
        let time = proposal.time;
        if time < self.deadline() {
            return;
        }
        let entry_count = proposal.entries.len();
        let next_expiry = self.expire(proposal);
        let next_firing = if proposal.context.has_storage {
            self.fire_schedules(proposal)
        } else {
            time + FULL_RETRY_INTERVAL
        };
        self.scheduler.read_ahead(proposal.tables, time, loader);
        self.wake_at =
            next_expiry.min(next_firing).min(self.scheduler.read_ahead_at(proposal.tables));
        if proposal.entries.len() > entry_count || self.wake_at <= time {
            self.last_run = time;
        }
    }

    /// Removes the keys whose TTLs have run out, and forgets ids that are long overdue. Returns when that
    /// is next needed.
    fn expire(&mut self, proposal: &mut Proposal<'_>) -> Timestamp {
        let (tables, time) = (proposal.tables, proposal.time);
        let mut expired = Vec::new();
        let mut next = Timestamp::END;
        for (deadline, name) in tables[TableId::Keys].deadlines() {
            if deadline > time || expired.len() == MAX_EXPIRED_KEYS {
                next = deadline;
                break;
            }
            // If a proposed entry changes the key, the timers run again once that is applied.
            if !self.pending.is_changed(TableId::Keys, name) {
                expired.push(str::from_utf8(name).expect("a key is text"));
            }
        }
        let mut sweep_at = tables[TableId::Ids].first_deadline() + ID_SWEEP_DELAY;
        let mut forget_ids_through = None;
        if sweep_at <= time {
            sweep_at = time + ID_SWEEP_DELAY;
            if let (through, 1..) = proposal.forgettable_ids() {
                forget_ids_through = Some(through);
            }
        }
        if !expired.is_empty() || forget_ids_through.is_some() {
            let mut entry = self.own.begin_entry(&mut self.pending, Timestamp::START, proposal);
            for name in expired {
                entry.push_key(&[BUCKET_PREFIX, name].concat(), KeyChange::Expired, &[], &[]);
            }
            proposal.append(entry.finish(Cause::Expiry, forget_ids_through.unwrap_or_default()));
        }
        next.min(sweep_at)
    }

    /// Fires the schedules that are due and loaded. Returns when that is next needed.
    fn fire_schedules(&mut self, proposal: &mut Proposal<'_>) -> Timestamp {
        let mut firing = Firing::new(proposal.context, proposal.time);
        let mut entry = self.own.begin_entry(&mut self.pending, self.scheduler.floor(), proposal);
        let next = self.scheduler.fire_due(&mut firing, proposal.time, &mut entry);
        if entry.bytes() > 0 {
            let cause = Cause::Schedules { fired: firing.fired, denied: firing.denied };
            proposal.append(entry.finish(cause, Timestamp::START));
        }
        next
    }

    /// The lane has applied an entry of keyed writes, which may have brought a deadline forward.
    pub fn handle_applied(&mut self, entry: &Entry) {
        self.pending.handle_head(entry.last_time());
        self.wake_at = Timestamp::START;
        for (time, record, encoded) in entry.records() {
            if let Some((TableId::Schedules, _)) = TableId::of_record(record.topic)
                && let Some(RowChange { name, row: Some(row), .. }) = RowChange::of(&record, time)
            {
                self.scheduler.handle_applied(name, row, encoded);
            }
        }
    }

    /// Takes a record that was read from the log, or `None` if the log does not have it.
    pub fn handle_loaded(&mut self, time: Timestamp, record: Option<&Bytes>) {
        if self.scheduler.handle_loaded(time, record) {
            self.wake_at = Timestamp::START;
        }
    }

    /// Checks on the retained schedules that are due, which must wait to learn the other lanes' highest
    /// stamps. Returns whether any can now fire.
    pub fn advance_retained(&mut self, read_index: &mut ReadIndex) -> bool {
        let is_ready = self.scheduler.advance_floor(self.slots.lane, read_index);
        if is_ready {
            self.wake_at = Timestamp::START;
        }
        is_ready
    }
}

/// The lane as the publisher of expiries and of fired schedules.
#[derive(Clone, Copy, Debug)]
struct LanePublisher {
    slots: Slots,
    id: PublisherId,
}

impl LanePublisher {
    fn new(slots: Slots) -> Self {
        // No native publisher's name holds a NUL, and no MQTT client id does.
        Self { slots, id: PublisherId::named(&format!("\0\0\0{}", slots.lane)) }
    }

    /// Begins an entry that is later than `floor`.
    fn begin_entry<'a, 'p: 'a>(
        self,
        pending: &'a mut PendingRows,
        floor: Timestamp,
        proposal: &Proposal<'p>,
    ) -> EntryBuilder<'a> {
        EntryBuilder::new(
            (proposal.tables, pending),
            (self.slots, proposal.earliest_after(floor)),
            self.id,
            proposal.time,
        )
    }
}
