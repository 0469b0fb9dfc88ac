//! Clusters on an operator's own certificates, and what a node says of a certificate that it refuses.

use std::fs;
use std::time::Instant;

use rustix::process::Signal;
use tidings_auth::Credential;

use super::openssl::Pki;
use super::tls_client::{TlsConnection, publish_by_https, save_keys, shown_chain};
use super::traffic::{Traffic, await_progress};
use super::*;
use crate::rig::{Process, numbered_lines, tidings_command, wait_for};

const LOOPBACK: &str = "IP:127.0.0.1";
const NAMES: [&str; 3] = ["n1", "n2", "n3"];

/// Starts nodes whose certificates are from the intermediate under `root`.
fn start_certified(pki: &Pki, count: usize) -> (ManualCluster, Vec<Listeners>) {
    start_cluster(count, |name| {
        pki.certify_node(name, "root", LOOPBACK);
        pki.node_flags(name)
    })
}

/// The roots in a node's own context.
fn roots_of(cluster: &ManualCluster, node: &str) -> String {
    read_context(cluster, &format!("{node}/context.toml")).authority().trim().to_owned()
}

#[test]
fn a_cluster_on_certificates_with_an_intermediate_serves_every_protocol_and_renews_them_live() {
    let pki = Pki::new();
    let (mut cluster, nodes) = start_certified(&pki, 3);
    cluster.run_line("user add ann --publish # --subscribe #");
    let ann = certify(&cluster, "ann");
    assert_eq!(ann.authority().trim(), pki.certificate("root").trim());
    let keys = save_keys(ann.credential());
    let traffic = [
        Traffic::native("native", ann.clone()).0,
        Traffic::mqtt(&nodes, keys.path().into()),
        Traffic::https(&nodes, keys.path().into()),
    ];
    await_progress(&traffic, "at first");
    let rotate = format!("cluster rotate-authority --root-key {}", cluster.path("root.pem"));
    cluster.try_line(&rotate).exited_with(4, "--node-");

    let certify_nodes = |root| {
        for (name, node) in NAMES.into_iter().zip(&nodes) {
            pki.certify_node(name, root, LOOPBACK);
            let leaf = pki.certificate(name);
            for listener in [node.mqtt, node.https] {
                wait_for("a new certificate to be shown", || shown_chain(listener).contains(&leaf));
            }
        }
        await_progress(&traffic, "with new certificates");
    };
    let trust = |roots: &[&str]| {
        pki.trust(roots);
        let bundle = pki.certificate("trusted");
        fs::write(keys.path().join("authority.pem"), &bundle).unwrap();
        for name in NAMES {
            wait_for("a node to take up its roots", || roots_of(&cluster, name) == bundle.trim());
        }
        await_progress(&traffic, "with new roots");
    };
    certify_nodes("root");
    pki.renew_root("root");
    trust(&["root"]);
    pki.add_authority("second");
    trust(&["root", "second"]);
    certify_nodes("second");
    trust(&["second"]);
    publish_natively(&with_certificate_of(&read_context(&cluster, "n1/context.toml"), &ann))
        .unwrap();
    assert!(!cluster.run_line("cluster events").contains("restarted"));

    // The native client's context has only the first root, so it must have learnt of the second.
    cluster.running.clear();
    for name in NAMES {
        cluster.start(name, &[]);
    }
    cluster.status_once_healthy();
    await_progress(&traffic, "after all nodes were killed");
    for each in traffic {
        each.audit(&cluster);
    }
}

#[test]
fn a_wrong_chain_is_refused_with_its_cause_at_the_start_and_while_the_node_runs() {
    let pki = Pki::new();
    pki.add_authority("stranger");
    let (mut cluster, nodes) = start_certified(&pki, 1);
    let administrator = read_context(&cluster, "n1/context.toml");
    pki.certify_node("foreign", "stranger", LOOPBACK);
    pki.certify_node("elsewhere", "root", "DNS:elsewhere.example");
    for name in ["bare", "mismatched"] {
        pki.certify_node(name, "root", LOOPBACK);
    }
    fs::copy(pki.path("bare.pem"), pki.path("bare.chain")).unwrap();
    fs::copy(pki.path("bare.key"), pki.path("mismatched.key")).unwrap();
    let token = cluster.invite(&[]);
    let join = ["--join", &token, "--listen", "127.0.0.1:0"];
    for (name, cause) in [
        ("foreign", "it is not from the authority"),
        ("elsewhere", "has neither 127.0.0.1"),
        ("bare", "intermediates must follow it"),
        ("mismatched", "does not go with the certificate"),
    ] {
        let mut node = cluster.serve(name, &[&join[..], &as_strs(&pki.node_flags(name))].concat());
        wait_for("a node to stop", || node.child.try_wait().unwrap().is_some());
        node.wait().exited_with(2, cause);

        for kind in ["chain", "key"] {
            let [wrong, in_use] = [name, "n1"].map(|name| pki.path(&format!("{name}.{kind}")));
            fs::rename(wrong, in_use).unwrap();
        }
        cluster.running["n1"].signal(Signal::HUP);
        let line = cluster.running.get_mut("n1").unwrap().next_stderr_line_with(cause);
        assert!(line.contains("the keys in use are kept"), "{line}");
        assert_eq!(publish_by_https(nodes[0].https, &administrator), Some(200));
        publish_natively(&administrator).unwrap();
    }
    cluster.serve("uncertified", &join).wait().exited_with(4, "--node-certificate");
    assert_eq!(column(&cluster.status()["nodes"], "name"), ["n1"], "no refused node has joined");
}

/// Runs a command that needs no cluster and must succeed. Returns all that it printed.
fn run_offline(cluster: &ManualCluster, line: &str) -> String {
    let command = tidings_command(cluster.home.path(), &Vec::from_iter(line.split(' ')));
    let output = Process::start(command).wait();
    output.stderr.clone() + &output.succeeded()
}

/// Stores samples and a backup, kills the cluster, and runs `recover` on n1.
fn back_up_and_recover(cluster: &mut ManualCluster) {
    cluster.publish(0..100, "n1");
    cluster.status_once_healthy();
    cluster.run_line(&format!("backup {}", cluster.path("backup")));
    cluster.running.clear();
    run_offline(cluster, &format!("recover {} --accept-loss", cluster.path("n1")));
}

/// Serves a rebuilt directory alone, and asserts that it has the samples. Returns the roots in its context.
fn roots_of_rebuilt(cluster: &mut ManualCluster, dir: &str, flags: &[&str]) -> String {
    let node = cluster.serve(dir, &[&["--listen", "127.0.0.1:0"], flags].concat());
    cluster.running = [(dir.to_owned(), node.wait_for_stderr("is listening"))].into();
    assert_eq!(cluster.run_line("sub t --since start --until now") + "\n", numbered_lines(0..100));
    roots_of(cluster, dir)
}

#[test]
fn recover_and_restore_keep_a_cluster_on_the_operators_certificates() {
    let pki = Pki::new();
    let root = pki.certificate("root");
    let (mut cluster, _) = start_certified(&pki, 2);
    back_up_and_recover(&mut cluster);
    assert_eq!(roots_of_rebuilt(&mut cluster, "n1", &[]), root.trim());

    let [backup, dir] = ["backup", "restored"].map(|name| cluster.path(name));
    run_offline(&cluster, &format!("restore {backup} --dir {dir}"));
    let uncertified = cluster.serve("restored", &["--listen", "127.0.0.1:0"]);
    uncertified.wait().exited_with(2, "--node-certificate");
    let flags = pki.node_flags("n1");
    assert_eq!(roots_of_rebuilt(&mut cluster, "restored", &as_strs(&flags)), root.trim());
}

#[test]
fn recover_keeps_an_operators_root_and_restore_keeps_it_if_given_its_key() {
    let pki = Pki::new();
    let root = pki.certificate("root");
    let mut cluster = ManualCluster::new(&as_strs(&pki.founding_flags()));
    back_up_and_recover(&mut cluster);
    assert_eq!(roots_of_rebuilt(&mut cluster, "n1", &[]), root.trim());

    let restore = format!("restore {} --dir", cluster.path("backup"));
    let flags = pki.founding_flags().join(" ");
    run_offline(&cluster, &format!("{restore} {} {flags}", cluster.path("kept")));
    assert_eq!(roots_of_rebuilt(&mut cluster, "kept", &[]), root.trim());
    let said = run_offline(&cluster, &format!("{restore} {}", cluster.path("new")));
    assert!(said.contains("root-key.pem") && said.contains("--authority-"), "{said}");
    let new_root = roots_of_rebuilt(&mut cluster, "new", &[]);
    assert!(fs::read_to_string(cluster.path("new/root-key.pem")).unwrap().contains(&new_root));
}

#[test]
fn a_certificate_of_x509_version_1_is_logged_with_its_cause_and_at_a_bounded_rate() {
    const REFUSALS: u64 = 200;
    let (mut cluster, nodes) = start_cluster(1, |_| Vec::new());
    let pem = include_str!("../../transport/tests/version_1.pem");
    let authority = roots_of(&cluster, "n1");
    let keys = save_keys(&Credential { authority, certificate: pem.into(), key: pem.into() });
    let mut node = cluster.running.remove("n1").unwrap();
    let started = Instant::now();
    assert!(TlsConnection::open_mqtt(nodes[0].mqtt, keys.path()).is_err());
    assert!(node.next_stderr_line_with("X.509 version 1").contains("127.0.0.1"));
    for number in 1..REFUSALS {
        let connection = TlsConnection::open(nodes[0].https, keys.path());
        assert_eq!(connection.post("probe", number as u32, None), None);
    }
    // A node logs twenty such lines in ten seconds.
    let most = 20 * (started.elapsed().as_secs() / 10 + 1);
    node.signal(Signal::INT);
    let lines = 1 + node.wait().stderr.matches("X.509 version 1").count() as u64;
    assert!(lines > 1 && lines <= most && lines < REFUSALS, "{lines} lines, and {most} allowed");
}
