use std::fs;
use std::path::Path;

use raft::Storage;
use tidings_protocol::NodeId;

use super::*;
use crate::{DiskDone, FileDisk, ReplicaConfig, Timing};

const SMALL: LogSizes =
    LogSizes { segment_bytes: 400, block_bytes: 100, cache_bytes: 150, checkpoint_bytes: 500 };

fn open(directory: &Path) -> Result<Log, StorageError> {
    let config = ReplicaConfig {
        me: NodeId(1),
        voters: vec![NodeId(1)],
        salt: 7,
        boot: 0,
        timing: Timing::default(),
        sizes: SMALL,
        summarize: |_| None,
    };
    Log::open(&mut FileDisk::new(directory.into()), &config).map(|(log, _)| log)
}

fn entry(index: u64, term: u64) -> Entry {
    Entry { index, term, data: format!("entry {index} of {term}").into(), ..Entry::default() }
}

fn flush(log: &mut Log, directory: &Path) {
    let done = log.take_write().unwrap().run(&mut FileDisk::new(directory.into()));
    assert!(matches!(done, DiskDone::Written(Ok(()))), "{done:?}");
    log.written();
}

/// A directory whose log has these entries, each synced before the next was written.
fn directory_with(entries: u64) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let mut log = open(directory.path()).unwrap();
    log.set_vote(Vote { term: 1, voted_for: 1 });
    for index in 1..=entries {
        log.append(vec![entry(index, 1)]);
        flush(&mut log, directory.path());
    }
    directory
}

/// Every entry, through the cache or the disk, as a follower would be sent them.
fn read_all(log: &mut Log, directory: &Path) -> Vec<Entry> {
    let mut all = Vec::new();
    while (all.len() as u64) < log.last_index {
        let context = raft::GetEntriesContext::empty(true);
        match log.entries(all.len() as u64 + 1, log.last_index + 1, None, context) {
            Ok(entries) => all.extend(entries),
            Err(_) => {
                let block = log.take_wanted().unwrap();
                let done = Log::read_job(0, &block).run(&mut FileDisk::new(directory.into()));
                let DiskDone::Read { result, .. } = done else { panic!("{done:?}") };
                log.set_fetched(log.decode(&block, result.unwrap()).unwrap());
            }
        }
    }
    all
}

#[test]
fn appends_replacements_checkpoints_and_restarts_agree_with_a_list() {
    for seed in 0..12 {
        let (mut random, directory) =
            (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let (mut log, mut list, mut term) = (open(directory.path()).unwrap(), Vec::new(), 0);
        let mut committed = 0;
        for _ in 0..25 {
            if term == 0 || random.u8(..3) == 0 {
                term += 1;
                log.set_vote(Vote { term, voted_for: 1 });
                list.truncate(random.usize(committed..=list.len()));
            }
            let first = list.len() as u64 + 1;
            list.extend((first..first + random.u64(1..12)).map(|index| entry(index, term)));
            log.append(list[first as usize - 1..].to_vec());
            flush(&mut log, directory.path());
            committed = random.usize(committed..=list.len());
            (log.applied..committed as u64).for_each(|_| log.apply_next());
            if log.checkpoint_is_due() {
                log.checkpoint(Vec::new());
                flush(&mut log, directory.path());
            }
            if random.bool() {
                log = open(directory.path()).unwrap();
            }
            assert_eq!(read_all(&mut log, directory.path()), list, "seed {seed}");
            assert!(
                list.iter().all(|entry| log.term(entry.index) == Ok(entry.term)),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_tail_cut_at_any_length_keeps_its_whole_entries() {
    let directory = directory_with(3);
    let file = directory.path().join(segment_file(1));
    let whole = fs::read(&file).unwrap();
    for length in 0..=whole.len() {
        fs::write(&file, &whole[..length]).unwrap();
        let kept = length.saturating_sub(files::SEGMENT_HEADER_BYTES) / record_bytes(&entry(1, 1));
        assert_eq!(open(directory.path()).unwrap().last_index, kept as u64, "cut at {length}");
    }
}

#[test]
fn damage_to_a_synced_entry_is_refused_and_left_untouched() {
    let directory = directory_with(3);
    let file = directory.path().join(segment_file(1));
    let whole = fs::read(&file).unwrap();
    for at in 0..whole.len() - record_bytes(&entry(3, 1)) {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x10;
        fs::write(&file, &damaged).unwrap();
        assert!(open(directory.path()).is_err(), "byte {at}");
        assert_eq!(fs::read(&file).unwrap(), damaged);
    }
}

#[test]
fn a_file_of_a_later_format_is_refused_by_its_version() {
    for name in [segment_file(1).as_str(), files::VOTE_FILE] {
        let directory = directory_with(1);
        let mut later = fs::read(directory.path().join(name)).unwrap();
        later[6] = 2;
        fs::write(directory.path().join(name), &later).unwrap();
        let error = open(directory.path()).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("format version 2"), "{error}");
        assert_eq!(fs::read(directory.path().join(name)).unwrap(), later);
    }
}

#[test]
fn a_missing_segment_is_refused() {
    let directory = directory_with(20);
    fs::remove_file(directory.path().join(segment_file(1))).unwrap();
    let error = open(directory.path()).unwrap_err().to_string();
    assert!(error.contains("the log before it ends at entry 0"), "{error}");
}
