//! A node belongs to one cluster, and founds a new cluster only when the operator means it to.

use std::fs;

use tempfile::TempDir;

use crate::clock::Clock;
use crate::manual_cluster::{ManualCluster, free_address};
use crate::rig::{Cluster, Process, numbered_lines, tidings_command, wait_for};

#[test]
fn a_wiped_node_that_founds_again_under_the_same_authority_is_not_taken_for_a_peer() {
    let keys = TempDir::new().unwrap();
    let [certificate, key] =
        ["authority.pem", "authority.key"].map(|name| keys.path().join(name).display().to_string());
    let pair = rcgen::KeyPair::generate().unwrap();
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    fs::write(&certificate, authority.self_signed(&pair).unwrap().pem()).unwrap();
    fs::write(&key, pair.serialize_pem()).unwrap();
    let own = ["--authority-certificate", &certificate, "--authority-key", &key];
    let mut cluster = ManualCluster::new(&own);
    cluster.join("n2", &[]);
    cluster.join("n3", &[]);
    let address = cluster.status_once_healthy()["nodes"][0]["address"].as_str().unwrap().to_owned();
    cluster.publish(0..1000, "n1");

    cluster.running.remove("n1");
    fs::remove_dir_all(cluster.path("n1")).unwrap();
    cluster.start("n1", &[&["--listen", &address], &own[..]].concat());
    wait_for("the others to say why they shun it", || {
        cluster.run(&["cluster", "health"]).stderr.contains("another cluster")
    });
    cluster.publish(1000..2000, "n2");
    for broker in ["n1", "n2", "n3"] {
        assert_eq!(cluster.replay(broker), numbered_lines(0..2000), "asking for {broker}");
    }
}

#[test]
fn off_loopback_only_init_founds_a_cluster() {
    let home = TempDir::new().unwrap();
    let dir = home.path().join("node");
    let listen = free_address().to_string();
    // The address is only advertised. It is one for documentation (RFC 5737), which nothing dials.
    let flags =
        ["--dir", dir.to_str().unwrap(), "--listen", &listen, "--advertise", "192.0.2.1:7400"];
    let start =
        |command| Process::start(tidings_command(home.path(), &[&[command], &flags[..]].concat()));
    let mut refused = start("serve");
    assert!(refused.next_stderr_line_with("").contains("run `tidings init`"));
    assert_eq!((refused.wait().status, dir.join("node.toml").exists()), (2, false));
    start("init").wait().succeeded();
    start("init").wait().exited_with(2, "there is a node here already");
    start("serve").wait_for_stderr("is listening");
}

#[test]
fn a_token_for_another_cluster_is_an_error_however_it_is_given() {
    let mut cluster = ManualCluster::new(&[]);
    let other = ManualCluster::new(&[]);
    let token = other.invite(&[]);
    let file = cluster.path("token");
    fs::write(&file, &token).unwrap();
    cluster.running.clear();
    for flags in [["--join", &token], ["--join-file", &file]] {
        assert!(
            cluster
                .serve("n1", &flags)
                .next_stderr_line_with("")
                .contains("another cluster than the token")
        );
    }
}

#[test]
fn a_node_whose_clock_is_off_by_more_than_a_certificates_lifetime_still_links_and_is_named() {
    let mut cluster = Cluster::start(3);
    cluster.kill(2);
    cluster.clock = Some(Clock::ahead_by(400 * 86_400));
    cluster.restart(2);
    cluster.clock = None;
    wait_for("n3 to be up, and its clock to be named", || {
        let status = cluster.json(&["cluster", "status"]);
        status["nodes"][2]["up"] == true && status.to_string().contains("n3 has a clock that is")
    });
}
