//! What lets two releases share a cluster. `upgrade.sh` checks the rest, with three different binaries.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, Hello, Message, Refusal, RequestId, ToBroker, ToClient, encode,
};
use tidings_protocol::{FeatureLevels, described};

use crate::frames::RawConnection;
use crate::rig::{Cluster, Process, tidings_command};

/// A message as a later release might send it: the postcard that begins it, and then its self-describing part.
#[derive(Debug, Serialize, Deserialize)]
struct LaterMessage<Head>(Head, #[serde(with = "described")] Value);

impl<Head: Serialize + DeserializeOwned + std::fmt::Debug> Message for LaterMessage<Head> {
    fn bodies(&mut self, _: &mut dyn FnMut(&mut Bytes)) {}
}

/// The administrator's connection to the first node, which sends what this release's types cannot hold.
struct LaterClient(RawConnection);

impl LaterClient {
    /// Connects, sends `hello` as a [`Hello`], and asserts that the broker welcomes it.
    async fn connect(cluster: &Cluster, hello: Value) -> Self {
        let mut raw = RawConnection::dial(cluster, &cluster.context()).await;
        let variant = encode(ToBroker::Hello(Box::default()))[0];
        assert!(matches!(raw.request(LaterMessage(variant, hello)).await, ToClient::Welcome(_)));
        Self(raw)
    }

    /// Sends `request` as a [`ControlRequest`], and returns the response to it.
    async fn ask(&mut self, id: u64, request: Value) -> Result<ControlResponse, Refusal> {
        let id = RequestId(id);
        let variant = encode(ToBroker::Request { id, request: ControlRequest::Now })[0];
        self.0.send(LaterMessage((variant, id), request));
        loop {
            if let ToClient::Response { id: answered, response } = self.0.next_message().await {
                assert_eq!(answered, id);
                return response;
            }
        }
    }
}

#[tokio::test]
async fn an_unknown_request_is_refused_and_its_link_lives_on() {
    let cluster = Cluster::start(1);
    let mut client = LaterClient::connect(&cluster, json!(Hello::default())).await;
    let unknown = [json!("Teleport"), json!({"ChangeCluster": {"Teleport": {"to": "n2"}}})];
    for (id, request) in (1..).zip(unknown) {
        let refusal = client.ask(id, request).await.unwrap_err();
        assert!(format!("{refusal:?}").contains("Teleport"), "{refusal:?}");
    }
    let known = json!({"Users": {"from": "", "only_active": true}});
    assert!(matches!(client.ask(3, known).await, Ok(ControlResponse::Users(..))));
}

#[tokio::test]
async fn unknown_fields_in_a_hello_are_ignored() {
    let cluster = Cluster::start(1);
    let mut hello = json!(Hello { client: "later".into(), ..Hello::default() });
    hello["compression"] = json!({"kinds": ["zstd"], "level": 3});
    hello["feature_levels"]["preferred"] = json!(9);
    let mut client = LaterClient::connect(&cluster, hello).await;
    assert!(matches!(client.ask(1, json!("Now")).await, Ok(ControlResponse::Now(_))));
}

#[test]
fn finalize_changes_nothing_in_a_cluster_that_is_at_its_newest_level() {
    let mut cluster = Cluster::start(3);
    let level = FeatureLevels::OWN.newest;
    for _ in 0..2 {
        assert_eq!(cluster.json(&["cluster", "finalize"])["feature_level"], level);
    }
    cluster.kill_all();
    cluster.restart_all();
    cluster.await_health();
    let status = cluster.json(&["cluster", "status"]);
    assert_eq!(status["feature_level"], level);
    for node in status["nodes"].as_array().unwrap() {
        assert_eq!(node["feature_levels"], json!(FeatureLevels::OWN));
    }
    let text = cluster.run_line("cluster status");
    assert!(text.contains(&format!("feature level: {level}")), "{text}");
}

#[test]
fn a_rolling_upgrade_and_its_way_back_lose_and_repeat_nothing() {
    let home = TempDir::new().unwrap();
    let program = env!("CARGO_BIN_EXE_tidings");
    let line = ["bench", "chaos", "--upgrade-to", program, "--duration", "10s", "--json"];
    let report = Process::start(tidings_command(home.path(), &line)).wait().succeeded();
    let report: Value = serde_json::from_str(&report).unwrap();
    let steps =
        report["steps"].as_array().unwrap().iter().map(|step| step["step"].as_str().unwrap());
    let expected = [&["upgrade"; 3][..], &["rollback"; 3], &["upgrade"; 3], &["finalize"]].concat();
    assert_eq!(Vec::from_iter(steps), expected);
    let audits = report["audits"].as_array().unwrap();
    assert!(!audits.is_empty() && audits.iter().all(|audit| audit["holds"] == true), "{report}");
}
