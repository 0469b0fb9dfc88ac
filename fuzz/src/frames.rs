//! Fuzzes the wire format. The input is tried as one frame of each kind, and also as a stream that
//! is cut into frames.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use tidings_node::PeerFrame;
use tidings_protocol::access::Grant;
use tidings_protocol::wire::{
    ControlRequest, Deframer, JoinResponse, Message, ToBroker, ToClient, decode, encode,
};
use tidings_protocol::{Batch, Limits, decode_attributes};
use tidings_sim::sample_frames;
use tidings_sim::scenario::Scenario;

use crate::fixtures::project_text;
use crate::keyed::{examine_writes, keyed_frames};

/// A short run in which nodes and clients send many kinds of frame.
const VARIED_TRAFFIC: &str = "
    duration = '2s'
    nodes = 4
    host-names = true
    policy = [{ pattern = '#', last = 10 }]
    publisher = [{ name = 'importer', retain = true, rate = 20 }, { order = 'total', rate = 20 }]
    subscriber = [{ percent = 50, denied = ['secret'] }, { member = { group = 'g' } }, { member = { durable = 'd' } }]
    fault = [{ at = '100ms', kind = 'join', targets = ['n4'] }, { at = '1s', kind = 'stop', targets = ['n1'], for = '300ms' }]
    action = [{ at = '500ms', kind = 'purge', target = '#' }, { at = '600ms', kind = 'backup' }, { at = '700ms', kind = 'revoke', target = 's1' }]
";

/// The frames of two simulated runs, and the recorded frames of format 1 that the present protocol still has.
pub fn seeds() -> Vec<Vec<u8>> {
    let scenario = Scenario::parse(VARIED_TRAFFIC).expect("the scenario is valid");
    let mut seeds = sample_frames(&scenario, 1);
    let recorded = project_text("tests/released/1/frames.txt");
    let frames = recorded.lines().filter_map(|line| line.split('\t').nth(1));
    let frames = frames.map(|frame| BASE64_STANDARD.decode(frame).expect("the fixture is base64"));
    assert!(2 * seeds.len() > recorded.lines().count(), "the run has too few kinds of frame");
    seeds.extend(frames.filter(|frame| try_input(frame)));
    seeds.extend(keyed_frames());
    seeds
}

/// Returns whether the input is a frame of any kind. Asserts that the input, read as a stream, gives
/// the same frames however it is cut into pieces.
pub fn try_input(input: &[u8]) -> bool {
    assert_eq!(deframe(input, 3), deframe(input, usize::MAX), "it matters how a stream is cut");
    let frame = Bytes::copy_from_slice(input);
    match decode(&frame) {
        Ok(ToBroker::Publish(publish)) => examine(&publish.batch),
        Ok(ToBroker::Write(publish)) => _ = examine_writes(&publish.batch),
        Ok(ToBroker::Read { query, .. }) if query.authorize(&Grant::anonymous(), 6).is_ok() => {
            assert!(query.lane(6).0 < 6, "a read that is allowed has a lane");
        }
        Ok(ToBroker::Request { request: ControlRequest::Configure(setting), .. }) => {
            _ = setting.validate(&Limits::default())
        }
        _ => {}
    }
    let kinds = [is_a::<ToBroker>, is_a::<ToClient>, is_a::<PeerFrame>, is_a::<JoinResponse>];
    kinds.map(|is_a| is_a(&frame)).contains(&true)
}

/// Whether the frame decodes as an `M`. If so, the message must survive a round trip unchanged.
fn is_a<M: Message>(frame: &Bytes) -> bool {
    let Ok(message) = decode::<M>(frame) else { return false };
    let written = encode(message);
    assert_eq!(encode(decode::<M>(&written).expect("what was written can be read")), written);
    true
}

/// The frames of a stream that arrives in pieces of the given size. A final `None` is an error.
fn deframe(stream: &[u8], piece_bytes: usize) -> Vec<Option<Bytes>> {
    let mut deframer = Deframer::default();
    let mut frames = Vec::new();
    for mut piece in stream.chunks(piece_bytes) {
        while let Some(frame) = deframer.next(&mut piece, 1000).transpose() {
            frames.push(frame.ok());
            if frames.ends_with(&[None]) {
                return frames;
            }
        }
    }
    frames
}

/// Asserts that a batch which passes its check has as many readable records as it claims.
fn examine(batch: &Batch) {
    if matches!(batch.check(&Limits::default()), Ok(Ok(_))) {
        assert_eq!(batch.records().count(), batch.count as usize);
        assert!(batch.records().all(|(record, _)| decode_attributes(record.attributes).is_some()));
    }
}
