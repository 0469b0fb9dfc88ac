//! `cluster rotate-authority` moves a cluster to a new root while its clients carry on.

use std::fs;

use super::tls_client::{TlsConnection, publish_by_https, save_keys};
use super::traffic::{Traffic, await_progress};
use super::*;
use crate::rig::wait_for;

const FINISH: &str = "cluster rotate-authority --finish";

fn rotation_status(cluster: &ManualCluster) -> Value {
    json(cluster, "cluster rotate-authority --status")
}

/// Begins a rotation, and returns the text of the file that has the new root.
fn begin(cluster: &ManualCluster) -> String {
    let file = cluster.path(&format!("root-{}.pem", tidings_auth::random()));
    cluster.run_line(&format!("cluster rotate-authority --root-key {file}"));
    fs::read_to_string(file).unwrap()
}

#[test]
fn the_authority_is_rotated_under_traffic_of_every_protocol_and_through_crashes_with_no_loss() {
    let (mut cluster, nodes) = start_cluster(3, |_| Vec::new());
    let [ann, bob, cat] = ["ann.toml", "bob", "cat"].map(|name| cluster.path(name));
    for user in ["ann", "bob", "cat", "dan"] {
        cluster.run_line(&format!("user add {user} --publish # --subscribe #"));
    }
    let issue =
        [format!("ann --out {ann}"), format!("bob --pem {bob}"), format!("cat --pem {cat}")]
            .map(|rest| format!("user certificate {rest}"));
    for line in &issue {
        cluster.run_line(line);
    }
    let old = certify(&cluster, "ann");
    // Nothing rewrites this context, so its client can learn of the new root only from the brokers.
    let dan = old.clone().token(cluster.run_line("user token dan"));
    let (by_token, unattended) = Traffic::native("token", dan);
    let traffic = [
        by_token,
        Traffic::native("certificate", Context::from_file(&ann).unwrap()).0,
        Traffic::mqtt(&nodes, bob.into()),
        Traffic::https(&nodes, cat.into()),
    ];
    await_progress(&traffic, "at first");

    cluster.running.remove("n3");
    let new_root = begin(&cluster);
    let begun = rotation_status(&cluster);
    assert_eq!(begun["to_reissue"], serde_json::json!(["ann", "bob", "cat"]), "{begun}");
    await_progress(&traffic, "once the rotation has begun");
    let connected = rotation_status(&cluster);
    let connected = column(&connected["connected_by_old"], "user");
    assert!(connected.contains(&"ann") && connected.contains(&"bob"), "{connected:?}");

    cluster.running.clear();
    for name in ["n3", "n2", "n1"] {
        cluster.start(name, &[]);
    }
    cluster.status_once_healthy();
    await_progress(&traffic, "after all nodes were killed");
    assert_eq!(rotation_status(&cluster)["next"], begun["next"]);
    for (user, line) in ["ann", "bob", "cat"].into_iter().zip(&issue) {
        cluster.try_line(FINISH).exited_with(4, user);
        cluster.run_line(line);
    }
    assert_eq!(rotation_status(&cluster)["to_reissue"], serde_json::json!([]));
    publish_natively(&old).unwrap();

    cluster.running.remove("n1");
    cluster.run_line(FINISH);
    await_progress(&traffic, "once the rotation has finished");
    cluster.start("n1", &[]);
    cluster.status_once_healthy();
    let finished = rotation_status(&cluster);
    assert_eq!([&finished["current"], &finished["next"]], [&begun["next"], &Value::Null]);

    let new = certify(&cluster, "ann");
    assert!(new_root.contains(new.authority().trim()), "only the new root is left");
    let old_certificate = with_certificate_of(&new, &old);
    let old_keys = save_keys(old_certificate.credential());
    for node in &nodes {
        wait_for("a node to show the new chain", || {
            publish_by_https(node.https, &new) == Some(200)
        });
        assert_eq!(publish_by_https(node.https, &with_certificate_of(&old, &new)), None);
        assert_eq!(publish_by_https(node.https, &old_certificate), Some(401));
        assert!(TlsConnection::open_mqtt(node.mqtt, old_keys.path()).is_err());
    }
    assert_denied(&old_certificate, "replaced");

    // A standby may date from before the rotation, so each node is killed in turn.
    for name in ["n1", "n2", "n3"] {
        cluster.running.remove(name);
        await_progress(&traffic, "after a failover");
        assert_ne!(unattended.broker().as_deref(), Some(name));
        cluster.start(name, &[]);
        cluster.status_once_healthy();
    }
    for each in traffic {
        each.audit(&cluster);
    }
}

#[test]
fn a_cancelled_rotation_voids_its_certificates_and_a_forced_finish_those_that_were_not_reissued() {
    let cluster = ManualCluster::new(&[]);
    cluster.run_line("user add ann --publish probe");
    let old = certify(&cluster, "ann");
    begin(&cluster);
    let abandoned = certify(&cluster, "ann");
    publish_natively(&abandoned).unwrap();
    cluster.run_line("cluster rotate-authority --cancel");
    assert_denied(&abandoned, "no record");
    publish_natively(&old).unwrap();

    begin(&cluster);
    let file = cluster.path("ann.toml");
    fs::write(&file, old.to_toml()).unwrap();
    let update = crate::rig::tidings_command(cluster.home.path(), &["context", "update", &file]);
    crate::rig::Process::start(update).wait().succeeded();
    cluster.run_line(&format!("{FINISH} --force"));
    // The updated context can verify the broker, and so learns that its certificate is void.
    assert_denied(&read_context(&cluster, "ann.toml"), "replaced");
    publish_natively(&certify(&cluster, "ann")).unwrap();
}
