//! Tests of a leader's duplicate detection and fencing.

use tidings_protocol::wire::{LinkId, Outcome};
use tidings_protocol::{Batch, Flow, LaneId, NodeId, Priority, PublisherId, Reliability};

use super::*;

/// A leader, and the state that its entries make once they are applied.
struct Lane {
    leader: Leader,
    state: LaneState,
    now: Timestamp,
}

/// A publish of one sample with this sequence number and publisher epoch. Each epoch comes through
/// a different broker.
fn request(sequence: u64, epoch: u32) -> RoutedPublish {
    let flow = Flow::new(Reliability::ExactlyOnce, None, Priority::NORMAL).unwrap();

    let batch = Batch {
        publisher: PublisherId(1),
        flow,
        sequence,
        count: 1,
        origin: Timestamp::START,
        body: Bytes::new(),
    };
    let publish = Publish {
        packet_ids: Vec::new(),
        lane: LaneId(0),
        publisher_epoch: epoch,
        holder: 0,
        causal_past: None,
        attempt: 1,
        settled_below: 1,
        batch,
    };
    let route = Route { broker: NodeId(epoch), link: LinkId::Accepted(1) };
    RoutedPublish { route, publish, refusal: None, dedup_windows: None }
}

impl Lane {
    fn new() -> Self {
        Self {
            leader: Leader::new(Slots { lane: LaneId(0), lanes: 1 }),
            state: LaneState::default(),
            now: Timestamp::default(),
        }
    }

    /// The outcome that the request gets, or `None` if it is to be sent again.
    fn submit(&mut self, request: RoutedPublish) -> Option<Outcome> {
        assert!(self.leader.enqueue_publish(request).is_none());
        let mut responses = Vec::new();
        let respond = |_, response| responses.push(response);
        for bytes in self.leader.take_entries(
            &self.state,
            (&Limits::default(), &KeyedContext::default()),
            &mut RecordLoader::default(),
            (Moment(0), self.now),
            respond,
        ) {
            let entry = Entry::decode(&bytes).unwrap();
            self.state.apply(&entry);
            responses.extend(
                self.leader.handle_applied(&entry, &self.state).map(|(_, response)| response),
            );
        }
        match &responses[..] {
            [ToClient::Outcome { outcome, .. }] => Some(outcome.clone()),
            [ToClient::Resend { .. }] => None,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_request_delayed_until_after_its_client_reconnected_is_fenced() {
    let mut lane = Lane::new();
    assert_eq!(lane.submit(request(1, 2)), Some(Outcome::Stored(Timestamp(1))));
    assert_eq!(lane.submit(request(2, 1)), Some(Outcome::Fenced));
    assert_eq!(lane.submit(request(2, 2)), Some(Outcome::Stored(Timestamp(2))));
}

#[test]
fn a_resend_gets_its_first_outcome_and_a_refusal_leaves_no_hole() {
    let mut lane = Lane::new();
    let refused = |request| RoutedPublish { refusal: Some("too big".into()), ..request };
    assert_eq!(lane.submit(request(2, 1)), None);
    let first = lane.submit(refused(request(1, 1)));
    let second = lane.submit(request(2, 1));
    assert_eq!(
        (&first, &second),
        (&Some(Outcome::Refused("too big".into())), &Some(Outcome::Stored(Timestamp(2))))
    );
    lane.leader = Lane::new().leader;
    assert_eq!((lane.submit(request(1, 2)), lane.submit(refused(request(2, 2)))), (first, second));
}

#[test]
fn a_resend_after_a_day_of_silence_is_told_that_its_publisher_is_forgotten() {
    let mut lane = Lane::new();
    lane.submit(request(1, 1));
    lane.now = lane.state.head + Batch::DEDUPLICATION_WINDOW;
    lane.state.publishers.apply(&Entry { time: lane.now, content: Content::Mark });
    assert_eq!(lane.submit(request(1, 1)), Some(Outcome::PublisherExpired));
}
