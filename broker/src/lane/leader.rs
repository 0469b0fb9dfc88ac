//! What only a lane's leader does: decide on batches, stamp them, and answer their publishers.
//!
//! It starts empty with each term, once every earlier entry has been applied. So the applied state
//! and its own proposals are together the whole log that its next entry will follow.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{Outcome, ToClient};
use tidings_protocol::{Batch, Flow, PerPriority, PublisherId, Share, Timestamp};

use super::entry::{Content, Entry, Verdict};
use super::publishers::Publishers;
use super::{Request, Route};

/// When this much of one priority waits to be proposed, further batches are turned away, and their
/// publishers send them again.
const WAITING_BYTES: usize = 8 << 20;
/// The most that is proposed at once.
const PROPOSAL_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Leader {
    waiting: PerPriority<VecDeque<Request>>,
    waiting_bytes: PerPriority<usize>,
    share: Share,
    /// Publishers with entries that are proposed and not yet applied.
    proposed: BTreeMap<PublisherId, Proposed>,
    last_time: Timestamp,
    mark_wanted: Option<Timestamp>,
}

#[derive(Debug)]
struct Proposed {
    session: u32,
    route: Route,
    entries: usize,
    next_sequences: BTreeMap<Flow, u64>,
}

/// What to do with a request.
enum Decision {
    Propose(Verdict),
    Answer(ToClient),
    /// Its outcome will be sent when its first copy is applied, or the publisher has it already.
    Nothing,
}

impl Leader {
    /// Gives the request back if there is no room for it.
    pub fn admit(&mut self, request: Request) -> Option<Request> {
        let priority = request.publish.batch.flow.priority;
        if self.waiting_bytes[priority] >= WAITING_BYTES {
            return Some(request);
        }
        self.waiting_bytes[priority] += request.cost();
        self.waiting[priority].push_back(request);
        None
    }

    pub fn want_mark(&mut self, time: Timestamp) {
        self.mark_wanted = self.mark_wanted.max(Some(time));
    }

    pub fn has_work(&self) -> bool {
        self.mark_wanted.is_some() || self.waiting_bytes.0.iter().any(|&bytes| bytes > 0)
    }

    /// The next entries to propose. `head` is the last applied time, and `now` cluster time.
    pub fn take_entries(
        &mut self,
        publishers: &Publishers,
        head: Timestamp,
        now: Timestamp,
        mut answer: impl FnMut(Route, ToClient),
    ) -> Vec<Bytes> {
        self.last_time = self.last_time.max(head);
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while bytes < PROPOSAL_BYTES
            && let Some(priority) = self.share.pick(self.waiting.those(|queue| !queue.is_empty()))
        {
            let request = self.waiting[priority].pop_front().expect("the priority was waiting");
            self.waiting_bytes[priority] -= request.cost();
            bytes += request.cost();
            match self.decide(&request, publishers, now) {
                Decision::Propose(verdict) => {
                    let content = self.note_proposed(request, verdict);
                    entries.push(self.stamp(content, now));
                }
                Decision::Answer(message) => answer(request.route, message),
                Decision::Nothing => {}
            }
        }
        if let Some(time) = self.mark_wanted.take().filter(|&time| time > self.last_time) {
            entries.push(self.stamp(Content::Mark, now.max(time)));
        }
        entries
    }

    fn decide(&mut self, request: &Request, publishers: &Publishers, now: Timestamp) -> Decision {
        let (publish, batch) = (&request.publish, &request.publish.batch);
        let is_unchecked = Bug::NoDuplicateCheck.is_planted();
        if let Some(outcome) = publishers.outcome(batch).filter(|_| !is_unchecked) {
            return Decision::Answer(outcome_of(batch, outcome.clone()));
        }
        let mut proposed = self.proposed.get_mut(&batch.publisher);
        let session = proposed.as_ref().map_or(publishers.session(batch.publisher), |p| p.session);
        if publish.session < session {
            return Decision::Answer(outcome_of(batch, Outcome::Fenced));
        }
        if let Some(proposed) = &mut proposed {
            (proposed.session, proposed.route) = (publish.session, request.route);
        }
        let next = proposed.and_then(|proposed| proposed.next_sequences.get(&batch.flow).copied());
        let next = match next.or_else(|| publishers.next_sequence(batch)) {
            Some(next) => next,
            None if publish.settled_below > 1 || now - batch.origin >= Batch::REMEMBERED => {
                return Decision::Propose(Verdict::SessionExpired);
            }
            None => 1,
        };
        if batch.sequence < next && !is_unchecked {
            Decision::Nothing
        } else if batch.sequence > next && !Bug::NoGapCheck.is_planted() {
            Decision::Answer(request.turn_away())
        } else {
            Decision::Propose(request.refusal.clone().map_or(Verdict::Stored, Verdict::Refused))
        }
    }

    fn note_proposed(&mut self, request: Request, verdict: Verdict) -> Content {
        let Request { publish, route, .. } = request;
        let (session, batch) = (publish.session, publish.batch);
        let first = || Proposed { session, route, entries: 0, next_sequences: BTreeMap::new() };
        let proposed = self.proposed.entry(batch.publisher).or_insert_with(first);
        proposed.entries += 1;
        if verdict != Verdict::SessionExpired {
            proposed.next_sequences.insert(batch.flow, batch.next_sequence());
        }
        Content::Publish { session, settled_below: publish.settled_below, batch, verdict }
    }

    fn stamp(&mut self, content: Content, now: Timestamp) -> Bytes {
        let entry = Entry { time: now.max(self.last_time.plus(1)), content };
        self.last_time = entry.last_time();
        entry.encode()
    }

    /// The answer to send, if the applied entry is one of this leader's batches.
    pub fn settle(&mut self, entry: &Entry) -> Option<(Route, ToClient)> {
        let Content::Publish { batch, verdict, .. } = &entry.content else { return None };
        let proposed = self.proposed.get_mut(&batch.publisher)?;
        let route = proposed.route;
        proposed.entries -= 1;
        if proposed.entries == 0 {
            self.proposed.remove(&batch.publisher);
        }
        Some((route, outcome_of(batch, verdict.outcome(entry.time))))
    }
}

pub fn outcome_of(batch: &Batch, outcome: Outcome) -> ToClient {
    let Batch { publisher, flow, sequence, .. } = *batch;
    ToClient::Outcome { publisher, flow, sequence, outcome }
}

#[cfg(test)]
mod tests;
