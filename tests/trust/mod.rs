//! Trust that can be withdrawn: where keys are kept, what removal and revocation end, rotation of the
//! authority, and certificates that an operator makes. These tests need the `openssl` command.

mod administrators;
mod openssl;
mod own_certificates;
mod removal;
mod rotation;
mod tls_client;
mod traffic;

use std::net::SocketAddr;

use serde_json::Value;
use tidings_client::{Client, Context, Error};

use crate::manual_cluster::{ManualCluster, free_address};
use crate::rig::TIMEOUT;

/// Where one node takes MQTT and HTTP clients over TLS.
#[derive(Clone, Copy)]
struct Listeners {
    mqtt: SocketAddr,
    https: SocketAddr,
}

/// Starts `count` nodes that take clients over TLS. `flags_of` gives further flags for a node's name.
fn start_cluster(
    count: usize,
    flags_of: impl Fn(&str) -> Vec<String>,
) -> (ManualCluster, Vec<Listeners>) {
    let mut cluster = None;
    let mut all = Vec::new();
    for name in (1..=count).map(|number| format!("n{number}")) {
        let listeners = Listeners { mqtt: free_address(), https: free_address() };
        let mut flags = flags_of(&name);
        flags.push(format!("--mqtt-tls={}", listeners.mqtt));
        flags.push(format!("--https={}", listeners.https));
        match &mut cluster {
            None => cluster = Some(ManualCluster::new(&as_strs(&flags))),
            Some(cluster) => cluster.join(&name, &as_strs(&flags)),
        }
        all.push(listeners);
    }
    let cluster = cluster.unwrap();
    cluster.status_once_healthy();
    (cluster, all)
}

fn as_strs(words: &[String]) -> Vec<&str> {
    words.iter().map(String::as_str).collect()
}

/// The context in a file of the cluster's temporary folder, as the file is now. A client that uses the
/// result does not take up later changes to the file.
fn read_context(cluster: &ManualCluster, file: &str) -> Context {
    let copy = cluster.path(&format!("context-{}.toml", tidings_auth::random()));
    std::fs::copy(cluster.path(file), &copy).unwrap();
    Context::from_file(copy).unwrap()
}

/// Issues a certificate, and returns a context that has it.
fn certify(cluster: &ManualCluster, user: &str) -> Context {
    let file = format!("{user}-{}.toml", tidings_auth::random());
    cluster.run_line(&format!("user certificate {user} --out {}", cluster.path(&file)));
    read_context(cluster, &file)
}

/// `place`, which says where a cluster is and how to verify it, with the certificate of `holder`.
fn with_certificate_of(place: &Context, holder: &Context) -> Context {
    let mut credential = holder.credential().clone();
    credential.authority = place.authority().to_owned();
    Context::new(place.addresses().to_vec(), credential)
}

/// Connects with the client library, and publishes one sample on the topic `probe`.
fn publish_natively(context: &Context) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::connect(context.clone()).timeout(TIMEOUT).await?;
        client.publish("probe").await.map(drop)
    })
}

#[track_caller]
fn assert_denied(context: &Context, cause: &str) {
    match publish_natively(context) {
        Err(error @ Error::Denied(_)) => assert!(error.to_string().contains(cause), "{error}"),
        other => panic!("expected a denial that says {cause:?}, not {other:?}"),
    }
}

/// Runs a command with `--json`, which must succeed, and parses its output.
#[track_caller]
fn json(cluster: &ManualCluster, line: &str) -> Value {
    serde_json::from_str(&cluster.run_line(&format!("{line} --json"))).unwrap()
}

/// The value of `key` in each object of a JSON array.
fn column<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap()).collect()
}
