//! Disks that fail.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::rig::{BRISK, Cluster, lines, segments, wait_for};

fn flip(file: &Path) {
    let (file, mut byte) = (File::options().read(true).write(true).open(file).unwrap(), [0]);
    let middle = file.metadata().unwrap().len() / 2;
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[byte[0] ^ 4], middle).unwrap();
}

fn cut(file: &Path, length: u64) {
    File::options().write(true).open(file).unwrap().set_len(length).unwrap();
}

fn halve(file: &Path) {
    cut(file, file.metadata().unwrap().len() / 2);
}

/// With 1,000 samples from each broker, of which the older have been rewritten into history files.
fn stocked() -> (Cluster, String) {
    let cluster = Cluster::with_history(3, BRISK);
    cluster.run(&["history", "set", "brief", "--keep", "50ms"]).succeeded();
    for half in 0..2 {
        for (node, first) in ["n1", "n2", "n3"].into_iter().zip((1500 * half..).step_by(500)) {
            cluster.publish("a", &lines(first..first + 500), &["--broker", node]);
        }
        if half == 0 {
            (0..6).for_each(|_| cluster.publish("brief", "x", &[]));
            let is_rewritten = |file: &std::path::PathBuf| file.extension().unwrap() == "history";
            wait_for("compaction", || {
                cluster.nodes.iter().all(|node| segments(&node.dir).iter().any(is_rewritten))
            });
        }
    }
    cluster.await_health();
    (cluster, lines(0..3000))
}

fn assert_intact(cluster: &Cluster, expected: &str) {
    for node in &cluster.nodes {
        assert!(
            cluster.replay("a", &["--broker", &node.name, "--order", "total", "--fail-on-gap"])
                == expected,
            "on {}",
            node.name
        );
    }
}

fn each_stopped_node_in_turn_suffers(harm: impl Fn(&Path)) {
    let (mut cluster, expected) = stocked();
    for node in 0..3 {
        cluster.kill(node);
        let dir = cluster.nodes[node].dir.clone();
        harm(&dir);
        cluster
            .run(&["check", dir.to_str().unwrap(), "--repair"])
            .failed(1, "mends itself from its peers");
        cluster.restart(node);
        cluster.await_health();
    }
    assert_intact(&cluster, &expected);
    cluster.kill(0);
    assert!(
        cluster
            .run(&["check", cluster.nodes[0].dir.to_str().unwrap()])
            .succeeded()
            .starts_with("intact")
    );
}

#[test]
fn flipping_a_bit_in_every_log_file_of_each_node_in_turn_loses_nothing() {
    each_stopped_node_in_turn_suffers(|dir| segments(dir).iter().for_each(|file| flip(file)));
}

#[test]
fn truncating_every_log_file_of_each_node_in_turn_loses_nothing() {
    each_stopped_node_in_turn_suffers(|dir| segments(dir).iter().for_each(|file| halve(file)));
}

#[test]
fn a_log_cut_short_during_power_loss_and_one_that_lags_wait_for_the_whole_one() {
    // This makes them wait for ten seconds.
    let mut cluster = Cluster::with_config(3, "[failover]\nsuspect-after = '1s'");
    cluster.publish("a", &lines(0..100), &["--broker", "n1"]);
    cluster.await_health();
    cluster.kill(2);
    let dir = cluster.nodes[0].dir.clone();
    let with_length = |file: std::path::PathBuf| (file.metadata().unwrap().len(), file);
    let before = Vec::from_iter(segments(&dir).into_iter().map(with_length));
    cluster.publish("a", &lines(100..200), &["--broker", "n1"]);
    (0..2).for_each(|node| cluster.kill(node));
    before.iter().for_each(|(length, file)| cut(file, *length));
    (0..6).for_each(|lane| cut(&dir.join(format!("lane-{lane}/promise")), 0));

    [0, 2].into_iter().for_each(|node| cluster.restart(node));
    std::thread::sleep(std::time::Duration::from_millis(500));
    cluster.restart(1);
    cluster.await_health();
    assert_intact(&cluster, &lines(0..200));
}

#[test]
fn a_damaged_checkpoint_deletes_nothing_anywhere() {
    each_stopped_node_in_turn_suffers(|dir| {
        (0..6).for_each(|lane| flip(&dir.join(format!("lane-{lane}/checkpoint"))))
    });
}

#[test]
fn a_node_that_keeps_only_its_identity_is_rebuilt_from_its_peers() {
    each_stopped_node_in_turn_suffers(|dir| {
        dir.read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
            .for_each(|path| fs::remove_dir_all(path).unwrap());
    });
}

#[test]
fn damage_under_each_running_node_in_turn_is_mended_before_it_is_healthy() {
    let (mut cluster, expected) = stocked();
    for (node, harm) in [flip, halve, flip].into_iter().enumerate() {
        segments(&cluster.nodes[node].dir).iter().for_each(|file| harm(file));
        cluster.await_health();
    }
    // So that nothing comes from memory.
    (0..3).for_each(|node| cluster.kill(node));
    (0..3).for_each(|node| cluster.restart(node));
    cluster.await_health();
    assert_intact(&cluster, &expected);
}

#[test]
fn a_damaged_replica_that_an_election_favours_stands_aside_until_it_is_mended() {
    let (mut cluster, mut expected) = stocked();
    cluster.kill(2);
    cluster.publish("a", &lines(3000..3100), &[]);
    expected += &lines(3000..3100);
    (0..2).for_each(|node| cluster.kill(node));
    segments(&cluster.nodes[0].dir)
        .iter()
        .filter(|file| file.extension().unwrap() == "log")
        .for_each(|file| flip(file));
    // Now only the damaged node and one that is behind are up.
    cluster.restart(0);
    cluster.restart(2);
    cluster
        .run(&["sub", "a", "--since", "start", "--until", "now", "--timeout", "3s"])
        .failed(3, "");
    cluster.restart(1);
    cluster.await_health();
    assert_intact(&cluster, &expected);
}

#[test]
fn a_node_starts_with_its_newest_segment_cut_to_any_length() {
    let mut cluster = Cluster::start(3);
    cluster.publish("a", &lines(0..100), &[]);
    for length in [0, 1, 11, 12, 47, 60, 500] {
        cluster.await_health();
        cluster.kill(1);
        let logs = segments(&cluster.nodes[1].dir)
            .into_iter()
            .filter(|file| file.metadata().unwrap().len() > length);
        logs.for_each(|file| cut(&file, length));
        cluster.restart(1);
    }
    cluster.await_health();
    assert_intact(&cluster, &lines(0..100));
}

#[test]
fn a_changed_identity_is_refused() {
    let mut cluster = Cluster::start(1);
    cluster.kill(0);
    let (dir, file) = (&cluster.nodes[0].dir, cluster.nodes[0].dir.join("node.toml"));
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("lanes = 6", "lanes = 4")).unwrap();
    cluster.serve(0).end().failed(1, "it is damaged");
    cluster.run(&["check", dir.to_str().unwrap()]).failed(1, "it is damaged");
}

#[test]
fn a_sole_node_stops_untouched_until_it_is_repaired_and_then_tells_what_was_lost() {
    let mut cluster = Cluster::start(1);
    let job = |cluster: &Cluster, number: u32| {
        cluster.publish("a", &format!("{number:0100}"), &["--publisher", "job"])
    };
    (0..9).for_each(|number| job(&cluster, number));
    cluster.kill(0);
    let dir = cluster.nodes[0].dir.to_str().unwrap().to_owned();
    let log = segments(Path::new(&dir))
        .into_iter()
        .max_by_key(|file| file.metadata().unwrap().len())
        .unwrap();
    let mut damaged = fs::read(&log).unwrap();
    let fifth =
        damaged.windows(100).position(|bytes| bytes == format!("{:0100}", 4).as_bytes()).unwrap();
    damaged[fifth] ^= 1;
    fs::write(&log, &damaged).unwrap();
    cluster.serve(0).end().failed(1, "check --repair");
    cluster.run(&["check", &dir]).failed(1, "damaged");
    assert_eq!(fs::read(&log).unwrap(), damaged);

    assert!(cluster.run(&["check", &dir, "--repair"]).succeeded().contains("kept: 8 samples"));
    cluster.restart(0);
    job(&cluster, 9);
    let replay = cluster.run(&["sub", "a", "--since", "start", "--until", "now"]);
    assert!(replay.stderr.contains("every copy of them was damaged"), "{replay:?}");
    assert_eq!(
        Vec::from_iter(replay.stdout.lines().map(|line| line.parse::<u32>().unwrap())),
        [0, 1, 2, 3, 5, 6, 7, 8, 9]
    );
}
