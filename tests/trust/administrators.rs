//! Administrators and join tokens can be listed and withdrawn, and a credential is good for one cluster.

use super::openssl::Pki;
use super::tls_client::publish_by_https;
use super::*;
use crate::rig::wait_for;

#[test]
fn a_nodes_administrator_is_listed_and_once_revoked_is_replaced_at_the_nodes_next_start() {
    let (mut cluster, nodes) = start_cluster(3, |_| Vec::new());
    cluster.run_line("user add ann --role administrator");
    let users = json(&cluster, "user list");
    let mut names = column(&users, "name");
    names.sort();
    assert_eq!(names, ["administrator:n1", "administrator:n2", "administrator:n3", "ann"]);
    assert_eq!(column(&users, "role"), ["administrator"; 4]);
    let [first, second] =
        ["n1", "n2"].map(|node| read_context(&cluster, &format!("{node}/context.toml")));
    publish_natively(&first).unwrap();

    cluster.try_line("user revoke administrator:n9 --yes").exited_with(4, "no node named");
    cluster.run_line("user revoke administrator:n1 --yes");
    for node in &nodes {
        wait_for("a node to refuse it", || publish_by_https(node.https, &first) == Some(401));
    }
    assert_denied(&first, "administrator:n1 has been revoked");
    publish_natively(&second).unwrap();
    publish_natively(&certify(&cluster, "ann")).unwrap();

    cluster.running.remove("n1");
    cluster.start("n1", &[]);
    cluster.status_once_healthy();
    publish_natively(&read_context(&cluster, "n1/context.toml")).unwrap();
    assert_denied(&first, "has been revoked");
}

#[test]
fn a_credential_fails_at_another_cluster_under_the_same_operators_root() {
    let pki = Pki::new();
    let [(ours, _), (theirs, nodes)] = [(); 2].map(|()| start_cluster(1, |_| pki.founding_flags()));
    let [of_ours, of_theirs] = [&ours, &theirs].map(|cluster| {
        cluster.run_line("user add ann --publish probe");
        let place = read_context(&theirs, "n1/context.toml").without_credential();
        let certificates = [read_context(cluster, "n1/context.toml"), certify(cluster, "ann")];
        let tokens = ["ann", "ann --expires 30d", "administrator"]
            .map(|line| place.clone().token(cluster.run_line(&format!("user token {line}"))));
        [&certificates.map(|holder| with_certificate_of(&place, &holder))[..], &tokens].concat()
    });
    for (own, foreign) in of_theirs.iter().zip(&of_ours) {
        publish_natively(own).unwrap();
        assert_eq!(publish_by_https(nodes[0].https, own), Some(200));
        assert_denied(foreign, "");
        assert!(matches!(publish_by_https(nodes[0].https, foreign), None | Some(401)));
    }
}

#[test]
fn invites_lists_the_unused_join_tokens_and_a_cancelled_one_admits_nobody() {
    let mut cluster = ManualCluster::new(&[]);
    let [(cancelled, cancelled_id), (used, used_id)] = [(); 2].map(|()| {
        let output = cluster.try_line("cluster invite");
        let token = output.stdout.trim().to_owned();
        let id = tidings_client::invitation_id(&token).unwrap();
        output.exited_with(0, &id);
        (token, id)
    });
    let table = cluster.run_line("cluster invites");
    assert!(table.contains(&cancelled_id) && table.contains(&used_id), "{table}");

    cluster.run_line(&format!("cluster invites --cancel {cancelled_id}"));
    cluster
        .try_line("cluster invites --cancel 000000000000")
        .exited_with(4, "no token has that id");
    assert_eq!(column(&json(&cluster, "cluster invites"), "id"), [used_id]);
    let refused = cluster.serve("n2", &["--join", &cancelled, "--listen", "127.0.0.1:0"]);
    refused.wait().exited_with(4, "token");
    cluster.start("n2", &["--join", &used, "--listen", "127.0.0.1:0"]);
    assert_eq!(json(&cluster, "cluster invites"), serde_json::json!([]));
}
