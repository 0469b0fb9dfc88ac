//! Fuzzes the parsers of keyed writes. The input is tried as a batch of writes, as a cron line with its time
//! zone after a NUL, as a lane's entry of keyed writes, and as a checkpoint with their indexes.

use bytes::Bytes;
use tidings_broker::lane::{Content, Entry, LaneState, TableId, summarize};
use tidings_protocol::access::Grant;
use tidings_protocol::keyed::{
    CronLine, Write, Writes, authorize_write, decode_batch, validate_write,
};
use tidings_protocol::wire::{ToBroker, decode};
use tidings_protocol::{Batch, Flow, LaneId, Limits, PublisherId, Timestamp};
use tidings_sim::sample_frames;
use tidings_sim::scenario::Scenario;

/// A short run in which clients make every kind of keyed write and read, and timers run.
const KEYED_TRAFFIC: &str = "
duration = '2s'
node.lanes = 1
publisher = [{ rate = 20 }]
subscriber = [{ member = { group = 'g', refuses = 20, max-attempts = 2, backoff = ['50ms'], own-delay = '20ms', gives-up = true } }]
keyed = [{ workload = 'bucket', count = 2, delay = '50ms' }, { workload = 'ids', count = 2 }, { workload = 'conditions' }, { workload = 'schedules', user = true, delay = '50ms' }]
action = [{ at = '1s', kind = 'redrive', target = 'g' }, { at = '1500ms', kind = 'deny', target = 'k6' }]
";
/// The wall clock when a simulation begins.
const RUN_BEGINS: Timestamp = Timestamp(1_800_000_000_000_000_000);
/// In the spring of 2027, a day before the clocks change in Europe.
const START: Timestamp = Timestamp(1_806_105_600_000_000_000);

/// The frames of a simulated run with keyed writes, reads, retries and a redrive.
pub fn keyed_frames() -> Vec<Vec<u8>> {
    sample_frames(&Scenario::parse(KEYED_TRAFFIC).expect("the scenario is valid"), 1)
}

/// The batches and the entries of a simulated run, the checkpoint of those entries, and some cron lines.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    let mut entries = Vec::new();
    for frame in keyed_frames().into_iter().map(Bytes::from) {
        if let Ok(ToBroker::Write(publish)) = decode(&frame) {
            seeds.push(publish.batch.body.into());
        }
        // A frame between replicas has its entries inside it, each after its length.
        let is_of_run = |entry: &Entry| (RUN_BEGINS..START).contains(&entry.time);
        let tails = (1..frame.len()).map(|start| frame.slice(start..));
        entries.extend(tails.filter_map(|tail| keyed_entry(&tail)).filter(is_of_run));
    }
    assert!(seeds.len() > 10 && entries.len() > 10, "the run has too few keyed writes");
    entries.sort_by_key(|entry| entry.time);
    let mut state = LaneState::default();
    for entry in &entries {
        seeds.push(entry.encode().into());
        if entry.time > state.head {
            state.apply(entry);
        }
    }
    assert!(state.tables.count(TableId::Ids) > 0, "the checkpoint has indexes");
    seeds.push(tidings_protocol::format::encode(&state));
    let lines =
        ["0 6 * * *\0UTC", "*/15 30 2 L * MON-FRI\0Europe/Berlin", "0 0 29 2 *\0Pacific/Apia"];
    seeds.extend(lines.map(Vec::from));
    seeds
}

/// Returns whether any of the parsers accepts the input.
pub fn try_input(input: &[u8]) -> bool {
    let bytes = Bytes::copy_from_slice(input);
    [try_writes(&bytes), try_cron(input), try_entry(&bytes), try_checkpoint(input)].contains(&true)
}

/// Tries the bytes as the body of a batch whose header fits the first write.
fn try_writes(body: &Bytes) -> bool {
    let Some(first) = Writes(body).next() else { return false };
    let batch = Batch {
        publisher: PublisherId(1),
        flow: Flow { priority: first.priority(), ..Write::FLOW },
        sequence: 1,
        count: Writes(body).count() as u32,
        origin: Timestamp::START,
        body: body.clone(),
    };
    examine_writes(&batch)
}

/// Returns whether the batch holds only valid writes. Asserts that each write reads back as it is written,
/// and that a leader can find the lane and the digests of each valid one.
pub fn examine_writes(batch: &Batch) -> bool {
    let Ok(writes) = decode_batch(batch, LaneId(0), 1) else { return false };
    assert_eq!(writes.len(), batch.count as usize);
    let mut are_valid = true;
    for write in &writes {
        let mut written = Vec::new();
        write.append_to(&mut written);
        assert_eq!(Writes(&written).next().as_ref(), Some(write));
        if validate_write(write, &Limits::default()).is_err() {
            are_valid = false;
            continue;
        }
        _ = authorize_write(write, &Grant::anonymous());
        assert!(write.home_lane(6).0 < 6 && !write.policy_topic().is_empty());
        for index in 0..write.ids.len() {
            write.content_digest(index);
        }
    }
    are_valid
}

/// Asserts that a line's due times are whole seconds that rise, and that a search from between two of them
/// finds the later.
fn try_cron(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (line, time_zone) = text.split_once('\0').unwrap_or((&text, "UTC"));
    let Ok(cron) = (CronLine { line: line.into(), time_zone: time_zone.into() }).parse() else {
        return false;
    };
    let mut time = START;
    for _ in 0..4 {
        let Some(due) = cron.next_after(time) else { break };
        assert!(due > time && due.0.is_multiple_of(1_000_000_000), "{due} follows {time}");
        assert_eq!(cron.next_after(due.previous()), Some(due), "a later search misses a due time");
        time = due;
    }
    true
}

fn keyed_entry(bytes: &Bytes) -> Option<Entry> {
    Entry::decode(bytes).ok().filter(|entry| matches!(entry.content, Content::Keyed { .. }))
}

/// Asserts that an entry has a summary, and reads back as it is written.
fn try_entry(bytes: &Bytes) -> bool {
    let Some(entry) = keyed_entry(bytes) else { return false };
    summarize(bytes, &mut Vec::new()).expect("an entry has a summary");
    let written = entry.encode();
    assert_eq!(Entry::decode(&written).expect("what was written can be read").encode(), written);
    true
}

/// Asserts that a checkpoint's indexes read back with as many rows.
fn try_checkpoint(input: &[u8]) -> bool {
    let Ok(state) = LaneState::decode(input) else { return false };
    let written = tidings_protocol::format::encode(&state);
    let read = LaneState::decode(&written).expect("what was written can be read");
    for table in [TableId::Keys, TableId::Schedules, TableId::Ids, TableId::ConditionalTopics] {
        assert_eq!(read.tables.count(table), state.tables.count(table));
    }
    true
}
