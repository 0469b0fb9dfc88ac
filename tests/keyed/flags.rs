//! Flags and arguments that are wrong whatever the cluster, and so are refused before connecting.

use tempfile::TempDir;

use crate::rig::{Process, tidings_command};

/// Asserts that each command exits 2 with its advice. No cluster is running, so none can store anything.
#[track_caller]
fn assert_refused(cases: &[(&str, &str)]) {
    let home = TempDir::new().unwrap();
    for (line, advice) in cases {
        let words = shell_words::split(line).unwrap();
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let output = Process::start(tidings_command(home.path(), &words)).write_stdin(b"").wait();
        assert!(output.status == 2 && output.stderr.contains(advice), "{line}: {output:?}");
    }
}

#[test]
fn flags_that_cannot_go_together_are_refused() {
    assert_refused(&[
        ("pub t x --atomic", "--lines"),
        ("pub t --lines --atomic --rate 5", "cannot be used with"),
        ("pub t --lines --atomic --delay 1s", "cannot be used with"),
        ("pub t --lines --id same", "the same --id"),
        ("pub t --lines --if-last none", "add --atomic"),
        ("pub t --lines --delay 1s --schedule same", "replace the schedule"),
        ("pub t x --delay 1s --cron '* * * * *'", "cannot be used with"),
        ("pub t x --delay 1s --deliver-at 2030-01-01", "cannot be used with"),
        ("pub t x --delay 1s --if-last none", "cannot be used with"),
        ("pub t x --delay 1s --time-zone UTC", "cannot be used with"),
        ("pub t x --time-zone UTC", "--cron"),
        ("pub t x --time-zone UTC --if-last none", "--cron"),
        ("pub t x --schedule s", "--delay"),
        ("pub t x --schedule s --if-last none", "--delay"),
        ("pub t x --id 1 --publisher p --sequence 1", "cannot be used with"),
        ("pub t x --id 1 --reliability best-effort", "not stored"),
        ("kv put b k v --if-absent --if-revision 2026-01-01T00:00:00Z@0", "cannot be used with"),
        ("kv put b k v --file f", "cannot be used with"),
    ]);
}

#[test]
fn a_bad_id_stamp_time_cron_line_or_zone_is_refused_with_advice() {
    assert_refused(&[
        ("pub t x --id ''", "from 1 to 1024 bytes"),
        ("pub t x --id {a", "order-{id}"),
        ("pub t x --if-last 3", "give none"),
        ("pub t x --delay 5", "250ms"),
        ("pub t x --delay 1s --schedule a+b", "no '+'"),
        ("pub t x --deliver-at '10m ago'", "in the past"),
        ("pub t x --deliver-at '2030-01-01 09:00'", "give its time zone"),
        ("pub t x --deliver-at 01/02/2030", "a time looks like"),
        ("pub t x --deliver-at 9am --time-zone Berlin", "such as Europe/Berlin"),
        ("pub t x --cron '61 * * * *'", "as in '0 6 * * *'"),
        ("pub t x --cron '0 0 30 2 *'", "never due"),
        ("pub t x --cron '0 6 * * *' --time-zone Mars/Olympus", "such as Europe/Berlin"),
        ("schedules cancel ''", "from 1 to 255 bytes"),
    ]);
}

#[test]
fn a_bad_bucket_key_revision_pattern_or_filter_is_refused_with_advice() {
    assert_refused(&[
        ("kv put a/b k v", "a bucket"),
        ("kv put b '' v", "a key is from 1 to 1024 bytes"),
        ("kv put b 'a\tb' v", "control character"),
        (&format!("kv put b {} v", "k".repeat(1025)), "1024 bytes"),
        ("kv get b 'pump/#'", "no '+', '#'"),
        ("kv delete b a+", "no '+', '#'"),
        ("kv put b k v --if-revision 3", "`kv get --json`"),
        ("kv delete b k --if-revision none", "`kv get --json`"),
        ("kv list b '#/a'", "bad pattern"),
        ("kv watch b --filter 'n >= AND'", "column 6"),
    ]);
}
