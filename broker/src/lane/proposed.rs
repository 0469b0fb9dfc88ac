//! A leader's duplicate detection and fencing, which must count its own proposals as well as what
//! the lane has applied.
//!
//! The leader records here each entry that it proposes for a publisher, and takes the record out
//! when that entry is applied.
//!
//! A publisher's *holder* is the number of the client that now uses its name or MQTT session, and
//! is 0 for an anonymous publisher. Its *epoch* is not the cluster's: it rises each time that the
//! holder moves to another broker, and fences the batches that were sent before.

use std::collections::{BTreeMap, VecDeque};

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::Outcome;
use tidings_protocol::{Batch, Flow, PublisherId, Timestamp};

use crate::log::{Publishers, Route, Verdict};
use crate::message::RoutedPublish;

/// What the leader does with a batch.
pub enum Decision {
    Propose(Verdict),
    /// Respond at once, with no entry.
    Respond(Outcome),
    /// An earlier batch of the flow is missing, so the publisher must send both again.
    AskToResend,
    /// The batch is a duplicate whose outcome will be sent when its first copy is applied, or which
    /// the publisher already has.
    Ignore,
}

/// The publishers that have entries which are proposed and not yet applied.
#[derive(Debug, Default)]
pub struct ProposedPublishers(BTreeMap<PublisherId, Proposed>);

/// One publisher as it will be once its proposed entries are applied.
#[derive(Debug)]
struct Proposed {
    holder: u64,
    epoch: u32,
    /// For each proposed entry in order, the holder that sent it and the latest route to that
    /// holder.
    routes: VecDeque<(u64, Route)>,
    /// Only for the flows that have proposed batches.
    next_sequences: BTreeMap<Flow, u64>,
}

impl ProposedPublishers {
    /// The publisher's holder and epoch, once all that is proposed has been applied.
    pub fn holder_and_epoch(&self, publisher: PublisherId, applied: &Publishers) -> (u64, u32) {
        match self.0.get(&publisher) {
            Some(proposed) => (proposed.holder, proposed.epoch),
            None => applied.holder_and_epoch(publisher),
        }
    }

    /// Decides whether a batch is new, a duplicate, out of order or fenced. If the publisher has
    /// moved to another broker, the outcomes of its proposed entries are redirected there.
    pub fn decide(
        &mut self,
        request: &RoutedPublish,
        applied: &Publishers,
        time: Timestamp,
    ) -> Decision {
        let publish = &request.publish;
        let batch = &publish.batch;
        let (holder, epoch) = self.holder_and_epoch(batch.publisher, applied);
        // The holder is checked first, because the batch's sequence numbers may by now be those of
        // another holder's samples.
        if publish.holder != holder && !Bug::NoNameFencing.is_planted() {
            return Decision::Propose(Verdict::Superseded);
        }
        let checks_duplicates = !Bug::NoDuplicateCheck.is_planted();
        if checks_duplicates && let Some(outcome) = applied.outcome(batch) {
            return Decision::Respond(outcome.clone());
        }
        if publish.publisher_epoch < epoch {
            return Decision::Respond(Outcome::Fenced);
        }
        let mut next_proposed = None;
        if let Some(proposed) = self.0.get_mut(&batch.publisher) {
            proposed.epoch = publish.publisher_epoch;
            for (sender, route) in &mut proposed.routes {
                if *sender == publish.holder {
                    *route = request.route;
                }
            }
            next_proposed = proposed.next_sequences.get(&batch.flow).copied();
        }
        let next = match next_proposed.or_else(|| applied.next_sequence(batch)) {
            Some(next) => next,
            // The flow is not new, or the batch is so old that its first copy may have been
            // forgotten.
            None if publish.settled_below > 1
                || time - batch.origin >= Batch::DEDUPLICATION_WINDOW =>
            {
                return Decision::Propose(Verdict::FlowUnknown);
            }
            None => 1,
        };
        if batch.sequence < next && checks_duplicates {
            Decision::Ignore
        } else if publish.settled_below > next && !Bug::NoGapCheck.is_planted() {
            // The log has lost batches that were acknowledged, so the publisher cannot fill the
            // hole.
            Decision::Propose(Verdict::FlowUnknown)
        } else if batch.sequence > next && !Bug::NoGapCheck.is_planted() {
            Decision::AskToResend
        } else {
            Decision::Propose(request.refusal.clone().map_or(Verdict::Stored, Verdict::Refused))
        }
    }

    /// Records that the request's batch is being proposed with this verdict.
    pub fn record_publish(
        &mut self,
        request: &RoutedPublish,
        verdict: &Verdict,
        applied: &Publishers,
    ) {
        let publish = &request.publish;
        let proposed =
            self.record_entry(publish.batch.publisher, publish.holder, request.route, applied);
        if verdict.uses_sequence_numbers() {
            proposed.epoch = publish.publisher_epoch;
            proposed.next_sequences.insert(publish.batch.flow, publish.batch.next_sequence());
        }
    }

    /// Records that an entry is being proposed which gives the publisher to `holder`.
    pub fn record_holder(
        &mut self,
        publisher: PublisherId,
        holder: u64,
        route: Route,
        applied: &Publishers,
    ) {
        let proposed = self.record_entry(publisher, holder, route, applied);
        if proposed.holder != holder {
            proposed.holder = holder;
            proposed.epoch = 0;
            proposed.next_sequences.clear();
        }
    }

    /// Notes one more proposed entry of the publisher, whose response goes to the holder `sender`
    /// by `route`. Returns the publisher's record, which starts from the `applied` state if it is
    /// new.
    fn record_entry(
        &mut self,
        publisher: PublisherId,
        sender: u64,
        route: Route,
        applied: &Publishers,
    ) -> &mut Proposed {
        let proposed = self.0.entry(publisher).or_insert_with(|| {
            let (holder, epoch) = applied.holder_and_epoch(publisher);
            Proposed { holder, epoch, routes: VecDeque::new(), next_sequences: BTreeMap::new() }
        });
        proposed.routes.push_back((sender, route));
        proposed
    }

    /// An entry of the publisher has been applied. Returns the route for its response, or `None` if
    /// this leader did not propose it.
    pub fn take_route(&mut self, publisher: PublisherId) -> Option<Route> {
        let proposed = self.0.get_mut(&publisher)?;
        let (_, route) = proposed.routes.pop_front()?;
        if proposed.routes.is_empty() {
            self.0.remove(&publisher);
        }
        Some(route)
    }
}
