//! Gives a group's dead letters back to it, for one operator's request.
//!
//! A [`Redrive`] reads the group's dead-letter topic as any subscriber would. It stores copies on the
//! group's redrive topic, in the same entry as the record of which dead letters they are of. So no
//! failure gives one back twice or loses one, and a repeat of the request goes on from that record.

use std::collections::VecDeque;

use tidings_filter::Filter;
use tidings_protocol::access::ORIGINAL_TOPIC_ATTRIBUTE;
use tidings_protocol::format::encode;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{
    GroupKind, GroupResponse, PartitionName, Redriven, Refusal, Scope, SharedGroupOptions, Start,
    Step, Subscribe, ToClient, Until, parse_interest,
};
use tidings_protocol::{
    Attributes, Batch, Cursor, Flow, LaneId, Limits, Order, PerPriority, PerTrack, Position,
    PublisherId, Record, Records, Reliability, Requested, Run, SubscriptionId, Timestamp, Track,
};

use super::context::{GroupContext, GroupOutput};
use super::dead_letter::original_record;
use super::run_reader::RunReader;
use crate::log::{ConsumerGroup, GroupChange};

/// The flow-control window of the subscription to the dead letters, for each priority.
const WINDOW_BYTES: u32 = 512 << 10;
/// An entry takes no further copy once it has this many, or is this large.
const MAX_ENTRY_COPIES: u32 = 1024;
const MAX_ENTRY_BYTES: usize = 256 << 10;
/// A redrive is refused once it would leave dead letters behind in more stretches than this, since
/// the lane records each.
const MAX_STRETCHES: usize = 100_000;

/// Checks that the group `name` can be given dead letters back, and returns its redrive topic.
pub fn redrive_topic(
    name: &str,
    group: &ConsumerGroup,
    context: &GroupContext<'_>,
) -> Result<String, Refusal> {
    let topic = context.retries(name).redrive_topic(name);
    let scope = &group.spec.scope;
    // A standby group's members read the topic themselves, within the limits on a subscription.
    let is_within_limits = || {
        parse_interest(std::slice::from_ref(&topic), None, context.limits).is_ok()
            && context.limits.check_patterns(scope.patterns.len() + 1).is_ok()
    };
    let problem = match &group.spec.kind {
        _ if group.is_expired => "has expired; have a member join it first",
        GroupKind::Durable => {
            "is a durable subscription; only shared groups and stages are redriven"
        }
        GroupKind::Shared(options) if options.reliability == Some(Reliability::BestEffort) => {
            "is best-effort, so it makes no dead letters"
        }
        GroupKind::Standby if scope.channel.is_some() => {
            "is a standby group on a channel; only shared groups and stages are redriven"
        }
        GroupKind::Standby if !is_within_limits() => {
            "cannot read one more topic; raise limits.patterns, limits.topic-bytes or limits.topic-levels"
        }
        _ => return Ok(topic),
    };
    Err(Refusal::Refused(format!("{name:?} {problem}")))
}

/// What a redrive needs next.
pub enum RedriveAction {
    /// Commit the change with these copies.
    Propose(GroupChange, Vec<Batch>),
    /// Send this to the caller, and end the redrive.
    Finish(GroupResponse),
    /// More dead letters have yet to be read.
    Wait,
}

/// One redrive in progress.
#[derive(Debug)]
pub struct Redrive {
    caller: u64,
    subscription_id: SubscriptionId,
    /// The generation of the group for which the redrive was started.
    generation: u64,
    topic: String,
    /// The low half of the id under which the group stores dead letters. A stage's user sets the rest.
    letter_publisher: u64,
    /// Later dead letters are left.
    through: Timestamp,
    /// The operator's filter on the dead letters.
    filter: Option<Filter>,
    /// The patterns and filter of the group, which its members are allowed to read.
    scope: (Vec<Pattern>, Option<Filter>),
    /// The dead letters that have come and are not yet looked at. The window bounds them.
    unread: VecDeque<RunReader>,
    /// How the subscription has ended, once it has.
    end: Option<Result<(), Refusal>>,
    /// Has passed the dead letters that this redrive or an earlier one has taken.
    taken: Cursor,
    max_stretches: usize,
    /// For each track, the time of the last dead letter that was left.
    last_left: PerTrack<Timestamp>,
    /// How many dead letters that no earlier redrive took have not been found in history so far.
    unseen: u64,
    out_of_scope: u64,
}

impl Redrive {
    /// Subscribes to the dead letters of the group `name` that no redrive has taken. No other redrive
    /// of the group may be running.
    pub fn start(
        name: &str,
        group: &ConsumerGroup,
        caller: u64,
        (through, filter): (Timestamp, Option<&str>),
        context: &mut GroupContext<'_>,
    ) -> Result<Self, Refusal> {
        let topic = redrive_topic(name, group, context)?;
        let is_stage = group.spec.kind == GroupKind::Standby;
        let whole = if is_stage { PartitionName::parse(name).stage } else { name };
        let letters = vec![SharedGroupOptions::dead_letter_topic(whole)];
        let (_, filter) = parse_interest(&letters, filter, &Limits::CEILING)?;
        let scope = group.spec.scope.parse(&Limits::CEILING)?;
        let letter_publisher = match group.spec.kind {
            GroupKind::Shared(_) => PublisherId::named(&letters[0]),
            _ => stage_publisher(name),
        };
        let retries = context.retries(name);
        let heads = Vec::from_iter(context.lanes.iter().map(|lane| lane.state().head));
        let taken = retries.redriven.as_deref().cloned().unwrap_or_else(|| {
            let start = Position::from_floors(heads.iter().map(|_| retries.made_at));
            Cursor::new(group.cursor.cluster, start, Order::Publisher)
        });
        // Only the home lane has the group's dead letters.
        let mut start = Position::from_floors(heads.iter().copied());
        start[context.lane] = taken.position[context.lane];
        let id = context.next_subscription_id();
        context.outputs.push(GroupOutput::Subscribe(Box::new(Subscribe {
            id,
            scope: Scope { patterns: letters, ..Scope::default() },
            extra_scopes: Vec::new(),
            is_probe: false,
            is_resumed: false,
            qos: Requested::default(),
            start: Start::After(start),
            until: Until::Lanes(heads),
            window_bytes: WINDOW_BYTES,
            held_bytes: PerPriority::default(),
        })));
        Ok(Self {
            caller,
            subscription_id: id,
            generation: group.generation,
            topic,
            letter_publisher: letter_publisher.0 as u64,
            through,
            filter,
            scope,
            unread: VecDeque::new(),
            end: None,
            max_stretches: MAX_STRETCHES.max(taken.range_count()),
            taken,
            last_left: PerTrack::default(),
            unseen: retries.dead_letters(group).saturating_sub(retries.redriven_count),
            out_of_scope: 0,
        })
    }

    pub fn caller(&self) -> u64 {
        self.caller
    }

    pub fn subscription_id(&self) -> SubscriptionId {
        self.subscription_id
    }

    /// Whether `group` is still the one that the redrive was started for.
    pub fn is_for(&self, group: &ConsumerGroup) -> bool {
        self.generation == group.generation && !group.is_expired
    }

    /// Takes what delivery sends to the redrive's subscription. Gaps are not needed, since the dead
    /// letters that are gone are counted.
    pub fn handle_delivery(&mut self, message: ToClient) {
        match message {
            ToClient::Deliver { run, .. } => self.unread.push_back(RunReader::new(run)),
            ToClient::Progress { complete: true, .. } => _ = self.end.get_or_insert(Ok(())),
            ToClient::Ended { refusal, .. } => _ = self.end.get_or_insert(Err(refusal)),
            _ => {}
        }
    }

    /// Looks at the dead letters that have come. The group must have no change pending.
    pub fn next_action(&mut self, name: &str, context: &mut GroupContext<'_>) -> RedriveAction {
        let retries = context.retries(name);
        let copies = match self.make_copies(retries.redriven_count + 1, context) {
            Ok(copies) => copies,
            Err(refusal) => return RedriveAction::Finish(GroupResponse::Ended(refusal)),
        };
        if !copies.is_empty() {
            let letters = match &retries.redriven {
                Some(saved) => self.taken.changes_since(saved),
                None => self.taken.clone(),
            };
            let change = GroupChange::Redrive { caller: self.caller, letters };
            return RedriveAction::Propose(change, copies);
        }
        match self.end.clone() {
            None => RedriveAction::Wait,
            Some(Err(refusal)) => RedriveAction::Finish(GroupResponse::Ended(refusal)),
            Some(Ok(())) => {
                let mut redriven = Redriven::default();
                redriven.count = retries.redriven_by(self.caller);
                redriven.removed = self.unseen;
                redriven.out_of_scope = self.out_of_scope;
                RedriveAction::Finish(GroupResponse::Redriven(redriven))
            }
        }
    }

    /// The copies for one entry, numbered from `sequence`. There are none only if no dead letter that
    /// has come is left to look at.
    fn make_copies(
        &mut self,
        mut sequence: u64,
        context: &mut GroupContext<'_>,
    ) -> Result<Vec<Batch>, Refusal> {
        let mut runs: Vec<(Flow, u32, Vec<u8>)> = Vec::new();
        let (mut count, mut bytes) = (0, 0);
        while count < MAX_ENTRY_COPIES
            && bytes < MAX_ENTRY_BYTES
            && let Some(front) = self.unread.front_mut()
        {
            let letter = front.next_sample().expect("a run has the samples that it counts");
            let priority = letter.batch.flow.priority;
            if front.is_used_up() {
                let id = self.subscription_id;
                context.outputs.push(GroupOutput::Credit { id, priority, bytes: front.cost() });
                self.unread.pop_front();
            }
            let Some(original) = self.take(&letter, context.lane)? else { continue };
            // A copy offers the most that a group can request, so a strict group does not withhold it.
            let flow = Flow { priority, ..Step::FLOW };
            if runs.last().is_none_or(|(last, ..)| *last != flow) {
                runs.push((flow, 0, Vec::new()));
            }
            let (_, run_count, body) = runs.last_mut().expect("there is a run of this flow");
            let before = body.len();
            append_copy(&self.topic, &original, body);
            *run_count += 1;
            count += 1;
            bytes += body.len() - before;
        }
        let mut copies = Vec::new();
        for (flow, count, body) in runs {
            let publisher = PublisherId::named(&self.topic);
            let origin = context.time;
            copies.push(Batch { publisher, flow, sequence, count, origin, body: body.into() });
            sequence += u64::from(count);
        }
        Ok(copies)
    }

    /// Decides on one sample of the dead-letter topic. If it is to be given back, records it as taken
    /// and returns the encoded record that it stands for.
    fn take(&mut self, letter: &Run, home: LaneId) -> Result<Option<Vec<u8>>, Refusal> {
        // Anybody with the right can publish on the topic, but only the group's own samples count.
        let is_own = letter.batch.publisher.0 as u64 == self.letter_publisher;
        let Some(stamp) = letter.stamp_of(0).filter(|stamp| is_own && stamp.lane() == home) else {
            return Ok(None);
        };
        let track = Track::of(letter.batch.flow, Order::Publisher);
        let mut original = None;
        if !self.taken.is_done(stamp, track) {
            self.unseen = self.unseen.saturating_sub(1);
            if stamp.time() <= self.through {
                original = self.select(&letter.batch)?;
            }
            if original.is_none() {
                self.last_left[track] = stamp.time();
                return Ok(None);
            }
        }
        self.taken.finish(home, track, self.last_left[track], stamp.time());
        if self.taken.range_count() > self.max_stretches {
            return Err(Refusal::Refused(format!(
                "the redrive has stopped, since it would leave dead letters behind in more than {MAX_STRETCHES} stretches; redrive with a wider filter or none"
            )));
        }
        Ok(original)
    }

    /// The encoded record that a batch's single dead letter stands for, if the letter passes the
    /// operator's filter and the record is in the group's scope.
    fn select(&mut self, batch: &Batch) -> Result<Option<Vec<u8>>, Refusal> {
        let (letter, _) = batch.records().next().expect("the batch has one sample");
        if !passes(self.filter.as_ref(), batch, letter)? {
            return Ok(None);
        }
        let (patterns, filter) = &self.scope;
        if let Some(original) = original_record(&letter)
            && let Some((record, _)) = Records(&original).next()
            && patterns.iter().any(|pattern| pattern.matches(record.topic))
            && passes(filter.as_ref(), batch, record)?
        {
            return Ok(Some(original));
        }
        self.out_of_scope += 1;
        Ok(None)
    }
}

/// The id under which the stage `name` stores its outputs, before that is mapped into its user's range.
pub fn stage_publisher(name: &str) -> PublisherId {
    PublisherId::named(&format!("$stage/{name}"))
}

/// Whether `record`, as a sample of `batch`, passes the filter if there is one.
fn passes(filter: Option<&Filter>, batch: &Batch, record: Record<'_>) -> Result<bool, Refusal> {
    let passed = filter.map_or(Ok(true), |filter| filter.matches(&batch.filter_input(record)));
    passed.map_err(|error| Refusal::Refused(format!("the redrive has stopped: {error}")))
}

/// Appends to `body` the copy on `topic` that gives back the encoded record `original`.
fn append_copy(topic: &str, original: &[u8], body: &mut Vec<u8>) {
    let (record, _) = Records(original).next().expect("the record was just encoded");
    let mut attributes = Attributes::default();
    // Access to the copy depends on the sample's topic.
    attributes.insert(ORIGINAL_TOPIC_ATTRIBUTE, record.topic);
    let attributes = &encode(&attributes);
    Record { topic, attributes, payload: original, ..Record::WITHDRAWN }.append_to(body);
}
