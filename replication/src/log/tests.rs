//! Tests of the log on real files: writing, recovery, damage and scrubbing.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use raft::Storage;
use raft::eraftpb::Entry;
use tidings_protocol::format::Format;

use super::cache::MAX_APPLIED_ENTRIES;
use super::files::log_file;
use super::record::record_bytes;
use super::*;
use crate::disk::{DiskDone, DiskJob, FileChange, FileDisk, StorageError};
use crate::members::Members;

const SMALL: LogSizes =
    LogSizes { segment_bytes: 400, block_bytes: 100, cache_bytes: 150, checkpoint_bytes: 500 };

const LAYOUT: Layout =
    Layout { salt: 7, sizes: SMALL, summarize: |_, _| None, loss_entry: |_, _| Bytes::new() };

/// A temporary directory with the files of an empty log.
fn new_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    create_log(
        &mut FileDisk::new(directory.path().into()),
        &[],
        Vec::new(),
        &crate::TargetMembers::default(),
    )
    .unwrap();
    directory
}

fn open(directory: &Path) -> Result<Log, StorageError> {
    open_log(&mut FileDisk::new(directory.into()), LAYOUT)
}

fn entry(index: u64, term: u64) -> Entry {
    Entry { index, term, data: format!("entry {index} of {term}").into(), ..Entry::default() }
}

/// Makes the log's queued changes on disk, as a driver would.
fn flush(log: &mut Log, directory: &Path) {
    let done = log.take_write().unwrap().run(&mut FileDisk::new(directory.into()));
    assert!(matches!(done, DiskDone::Written(Ok(()))), "{done:?}");
    log.finish_write();
}

/// A directory whose log has these entries, each synced before the next was written.
fn directory_with(entries: u64) -> tempfile::TempDir {
    let directory = new_directory();
    let mut log = open(directory.path()).unwrap();
    log.set_vote(1, 1);
    for index in 1..=entries {
        log.append(vec![entry(index, 1)]);
        flush(&mut log, directory.path());
    }
    directory
}

/// Every entry, through the cache or the disk, as a follower would be sent them.
fn read_all(log: &mut Log, directory: &Path) -> Vec<Entry> {
    let mut all = Vec::new();
    while (all.len() as u64) < log.tail().last_index() {
        let context = raft::GetEntriesContext::empty(true);
        match log.entries(all.len() as u64 + 1, log.tail().last_index() + 1, None, context) {
            Ok(entries) => all.extend(entries),
            Err(_) => {
                let index = log.take_wanted_index().unwrap();
                let (segment, block) = log.archive().block_after(index - 1).unwrap();
                let whole = Bytes::from(fs::read(directory.join(&segment.extent.file)).unwrap());
                let entries = block
                    .decode(
                        LAYOUT.record_format(),
                        whole.slice(block.offset as usize..).slice(..block.length as usize),
                    )
                    .entries;
                log.set_fetched(entries);
            }
        }
    }
    log.set_fetched(Vec::new());
    all
}

#[test]
fn tiny_entries_do_not_pile_up_in_the_cache() {
    let (directory, count) = (new_directory(), MAX_APPLIED_ENTRIES + 100);
    let layout = Layout { sizes: LogSizes::default(), ..LAYOUT };
    let mut log = open_log(&mut FileDisk::new(directory.path().into()), layout).unwrap();
    log.set_vote(1, 1);
    log.append((1..=count).map(|index| entry(index, 1)).collect());
    flush(&mut log, directory.path());
    for _ in 0..count {
        log.apply_next();
    }
    assert_eq!(log.cached_entry_count(), MAX_APPLIED_ENTRIES);
    assert_eq!(read_all(&mut log, directory.path()).len() as u64, count);
}

#[test]
fn appends_replacements_checkpoints_and_restarts_agree_with_a_list() {
    for seed in 0..12 {
        let (mut random, directory) = (fastrand::Rng::with_seed(seed), new_directory());
        let (mut log, mut list, mut term) = (open(directory.path()).unwrap(), Vec::new(), 0);
        let mut committed = 0;
        for _ in 0..25 {
            if term == 0 || random.u8(..3) == 0 {
                term += 1;
                log.set_vote(term, 1);
                list.truncate(random.usize(committed..=list.len()));
            }
            let first = list.len() as u64 + 1;
            list.extend((first..first + random.u64(1..12)).map(|index| entry(index, term)));
            log.append(list[first as usize - 1..].to_vec());
            flush(&mut log, directory.path());
            committed = random.usize(committed..=list.len());
            for _ in log.applied()..committed as u64 {
                log.apply_next();
            }
            if log.is_checkpoint_due() {
                log.checkpoint(Vec::new, Default::default());
                flush(&mut log, directory.path());
            }
            if random.bool() {
                log = open(directory.path()).unwrap();
            }
            assert_eq!(read_all(&mut log, directory.path()), list, "seed {seed}");
            assert_eq!(log.history().stored_bytes(), log.archive().stored_bytes(), "seed {seed}");
            assert!(
                list.iter().all(|entry| log.term(entry.index) == Ok(entry.term)),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_tail_cut_at_any_length_keeps_its_whole_entries_unless_more_were_promised() {
    let directory = directory_with(3);
    let (file, promise) =
        (directory.path().join(log_file(1)), directory.path().join(files::PROMISE_FILE));
    let (whole, promised) = (fs::read(&file).unwrap(), fs::read(&promise).unwrap());
    for length in 0..=whole.len() {
        fs::write(&file, &whole[..length]).unwrap();
        fs::write(&promise, &promised).unwrap();
        assert_eq!(
            open(directory.path()).is_err_and(|error| error.is_damage()),
            length < whole.len(),
            "cut at {length}"
        );
        fs::write(&promise, []).unwrap();
        let kept = length.saturating_sub(files::SEGMENT_HEADER_BYTES) / record_bytes(&entry(1, 1));
        assert_eq!(
            open(directory.path()).unwrap().tail().last_index(),
            kept as u64,
            "cut at {length}"
        );
    }
}

#[test]
fn damage_to_a_synced_entry_is_refused_and_left_untouched() {
    let directory = directory_with(3);
    let file = directory.path().join(log_file(1));
    let whole = fs::read(&file).unwrap();
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x10;
        fs::write(&file, &damaged).unwrap();
        assert!(open(directory.path()).unwrap_err().is_damage(), "byte {at}");
        assert_eq!(fs::read(&file).unwrap(), damaged);
    }
}

#[test]
fn a_file_of_a_later_format_is_refused_by_its_version() {
    for (name, format) in [
        (log_file(1).as_str(), files::SEGMENT),
        (files::VOTE_FILE, files::VOTE),
        (files::CHECKPOINT_FILE, files::CHECKPOINT),
    ] {
        let directory = directory_with(1);
        let later = [
            Format { version: 2, ..format }.seal(&()),
            vec![0; if format.magic == files::SEGMENT.magic { 50 } else { 0 }],
        ]
        .concat();
        fs::write(directory.path().join(name), &later).unwrap();
        let error = open(directory.path()).unwrap_err();
        assert!(!error.is_damage() && error.to_string().contains("format version 2"), "{error}");
        assert_eq!(fs::read(directory.path().join(name)).unwrap(), later);
    }
}

#[test]
fn a_damaged_segment_is_sealed_even_if_the_entry_that_ended_it_is_replaced() {
    let mut log = open(new_directory().path()).unwrap();
    log.append(vec![entry(1, 1), entry(2, 1)]);
    log.apply_next();
    log.handle_damage(&log_file(1));
    log.append(vec![entry(3, 1)]);
    log.append(vec![entry(2, 2)]);
    log.apply_next();
    log.checkpoint(Vec::new, Members::default());
    assert_eq!(log.archive().sealed, 1);
}

#[test]
fn rolls_begin_one_file_while_nothing_is_applied() {
    let mut log = open(new_directory().path()).unwrap();
    log.append(vec![entry(1, 1)]);
    log.apply_next();
    for index in 2..=5 {
        log.roll_segment();
        log.append(vec![entry(index, 1)]);
    }
    assert_eq!(Vec::from_iter(log.tail().file_names()), [1, 2].map(log_file));
}

#[test]
fn a_missing_segment_is_refused() {
    let directory = directory_with(20);
    fs::remove_file(directory.path().join(log_file(1))).unwrap();
    let error = open(directory.path()).unwrap_err().to_string();
    assert!(error.contains("the log before it ends at entry 0"), "{error}");
}

#[test]
fn a_scrub_finds_a_flipped_bit_anywhere_in_a_sealed_segment_or_its_index() {
    let directory = directory_with(20);
    let (mut log, mut disk) =
        (open(directory.path()).unwrap(), FileDisk::new(directory.path().into()));
    for _ in 0..20 {
        log.apply_next();
    }
    log.checkpoint(Vec::new, Default::default());
    flush(&mut log, directory.path());
    let mut scrub = || Scrub::default().run(log.archive(), &mut disk, u64::MAX);
    assert!(scrub().is_empty());
    for file in
        [log_file(1), files::index_file(&log_file(1))].map(|name| directory.path().join(name))
    {
        let whole = fs::read(&file).unwrap();
        for at in 0..whole.len() {
            fs::write(&file, [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat()).unwrap();
            assert_eq!(scrub(), [log_file(1)], "byte {at} of {file:?}");
        }
        fs::write(&file, whole).unwrap();
    }
}

#[test]
fn a_sync_that_finds_no_room_is_a_failure_and_a_write_that_finds_none_is_not() {
    struct Full;
    impl crate::Disk for Full {
        fn list(&mut self) -> std::io::Result<Vec<(String, u64)>> {
            Ok(Vec::new())
        }
        fn read(&mut self, _: &str, _: u64, _: usize) -> std::io::Result<Bytes> {
            Ok(Bytes::new())
        }
        fn apply(&mut self, _: &FileChange) -> std::io::Result<()> {
            Err(std::io::ErrorKind::StorageFull.into())
        }
        fn free_bytes(&mut self) -> std::io::Result<u64> {
            Ok(0)
        }
    }
    let (write, sync) = (files::write_promise(1), FileChange::Sync { file: log_file(1) });
    assert!(
        matches!(DiskJob::Write(vec![write, sync.clone()]).run(&mut Full), DiskDone::Full(rest) if rest.len() == 2)
    );
    assert!(matches!(DiskJob::Write(vec![sync]).run(&mut Full), DiskDone::Written(Err(_))));
}
