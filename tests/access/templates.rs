//! An identity provider's users, who take their rights from a template and their claims.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use tidings_client::{Client, Error, Event, Rights, topic_level};

use super::*;
use crate::http::{open_event_stream, send_request};
use crate::rig::{TIMEOUT, next_event, next_sample};

/// A node that trusts an identity provider, whose claim `plan` names a template. The user `customer` may use
/// `feed/{user}/#`.
pub struct Provider {
    pub cluster: Cluster,
    key: rcgen::KeyPair,
}

impl Provider {
    pub fn start() -> Self {
        let mut cluster = Cluster::start(1);
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
        let x = BASE64_URL_SAFE_NO_PAD.encode(key.public_key_raw());
        let file = cluster.file("keys.json");
        let keys = json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "x": x }] });
        std::fs::write(&file, keys.to_string()).unwrap();
        let issuer = ["--token-keys", &file, "--token-issuer", "them", "--token-audience", "us"];
        cluster.restart_secured(0, &[&issuer[..], &["--token-template-claim", "plan"]].concat());
        cluster.run_line("user add customer --publish feed/{user}/# --subscribe feed/{user}/#");
        Self { cluster, key }
    }

    /// A token for a customer, with `more` claims added or replaced.
    pub fn token(&self, subject: &str, more: Value) -> String {
        let now = jsonwebtoken::get_current_timestamp();
        let mut claims = json!({ "sub": subject, "plan": "customer", "iss": "them", "aud": "us", "iat": now, "exp": now + 600 });
        for (name, value) in more.as_object().into_iter().flatten() {
            claims[name] = value.clone();
        }
        let key = EncodingKey::from_ed_der(self.key.serialized_der());
        jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &key).unwrap()
    }

    async fn connect(&self, subject: &str, more: Value) -> Client {
        let context = self.cluster.context().token(self.token(subject, more));
        Client::connect(context).timeout(TIMEOUT).await.unwrap()
    }

    /// The status of an HTTP publish on `topic`.
    fn publish_status(&self, topic: &str, token: &str) -> u16 {
        let line = format!("POST /v1/publish/{}", topic.replace('%', "%25").replace('|', "%7C"));
        send_request(
            self.cluster.nodes[0].http,
            &line,
            &[&format!("Authorization: Bearer {token}")],
            "",
        )
        .0
    }
}

#[tokio::test]
async fn each_subject_reads_only_its_own_feed_whatever_characters_it_has() {
    let provider = Provider::start();
    let subjects = ["auth0|1", "urn:x:2", "a", "a/b", "a%2Fb", "#", "+", "$kv"];
    let mut clients = Vec::new();
    for subject in subjects {
        let client = provider.connect(subject, json!({})).await;
        client.publish(format!("feed/{}/x", topic_level(subject))).payload(subject).await.unwrap();
        let denied = client.publish("feed/other/x").await;
        assert!(matches!(denied, Err(Error::Denied(_))), "{subject}: {denied:?}");
        clients.push(client);
    }
    for (subject, client) in subjects.into_iter().zip(&clients) {
        let mut feed = client.subscribe("#").since(tidings_client::Timestamp::START).await.unwrap();
        client.publish(format!("feed/{}/x", topic_level(subject))).payload("end").await.unwrap();
        assert!(matches!(next_event(&mut feed).await, Some(Event::Restricted)));
        for wanted in [subject, "end"] {
            assert_eq!(next_sample(&mut feed).await.payload(), wanted.as_bytes());
        }
    }
}

#[test]
fn a_subject_cannot_pose_as_a_local_user_nor_take_an_administrator_as_its_template() {
    let provider = Provider::start();
    provider.cluster.run_line("user add root --role administrator");
    let status = |subject: &str, more| {
        provider.publish_status(&format!("feed/{subject}/x"), &provider.token(subject, more))
    };
    assert_eq!(
        [status("p|1", json!({})), status("p", json!({ "plan": ["customer"] }))],
        [200, 200]
    );
    for subject in ["root", "customer", "administrator", "anonymous", "*", ""] {
        assert_eq!(status(subject, json!({})), 401, "{subject}");
        assert_eq!(status(subject, json!({ "plan": null })), 401, "{subject}");
    }
    for plan in ["root", "administrator", "anonymous", "*", "nobody"] {
        assert_eq!(status("p", json!({ "plan": plan })), 401, "{plan}");
    }
}

#[test]
fn a_claim_is_one_value_and_a_missing_claim_neither_allows_nor_voids_a_denial() {
    let provider = Provider::start();
    provider.cluster.run_line("user allow customer --publish org/{claim.org}/# --publish votes/#");
    provider.cluster.run_line("user deny customer --publish votes/{claim.org}");
    let statuses = |org: Value| {
        let token = provider.token("p", json!({ "org": org }));
        ["org/7/x", "org/8/x", "votes/7", "votes/8"]
            .map(|topic| provider.publish_status(topic, &token))
    };
    for org in [json!("7"), json!(7)] {
        assert_eq!(statuses(org), [200, 403, 403, 200]);
    }
    for org in [json!("+"), json!("#"), json!("7/x")] {
        assert_eq!(statuses(org), [403, 403, 200, 200]);
    }
    for org in [json!(null), json!(""), json!(["7", "8"]), json!({ "id": "7" })] {
        assert_eq!(statuses(org), [403; 4]);
    }
}

#[test]
fn each_subject_has_its_own_quota_and_changes_to_its_template_reach_its_open_connections() {
    let provider = Provider::start();
    let cluster = &provider.cluster;
    cluster.run_line("user limit customer --connections 1");
    cluster.run_line("user allow customer --subscribe news");
    let query = |subject, pattern| {
        format!("pattern={pattern}&access_token={}", provider.token(subject, json!({})))
    };
    let [news, feed, namesake] =
        [("p", "news"), ("q", "feed/q"), ("r", "feed/r")].map(|(subject, pattern)| {
            let mut stream =
                open_event_stream(cluster.nodes[0].http, &query(subject, pattern), &[]);
            stream.next().unwrap();
            stream
        });
    let second = format!("GET /v1/subscribe?{}", query("p", "feed/p"));
    assert_eq!(send_request(cluster.nodes[0].http, &second, &[], "").0, 429);
    cluster.run_line("user unset customer --subscribe news");
    assert_eq!(news.last().unwrap()["event"], "failed");
    cluster.run_line("user add r");
    assert_eq!(namesake.last().unwrap()["event"], "failed");
    cluster.run_line("user revoke customer --yes");
    assert_eq!(feed.last().unwrap()["event"], "failed");
    assert_eq!(provider.publish_status("feed/q", &provider.token("q", json!({}))), 401);
}

#[tokio::test]
async fn each_subject_owns_its_subscriptions_and_schedules_which_fire_under_its_claims() {
    let provider = Provider::start();
    let administrator = Client::connect(provider.cluster.context()).await.unwrap();
    let rights = Rights::default().publish("org/{claim.org}").subscribe("org/{claim.org}");
    administrator.allow("customer", rights).await.unwrap();
    let p = provider.connect("p", json!({ "org": "7" })).await;
    let q = provider.connect("q", json!({ "org": "7" })).await;
    let mut own = p.subscribe("org/7").durable("d").await.unwrap();
    let taken = q.subscribe("org/7").durable("d").await.map(drop);
    assert!(matches!(taken, Err(Error::Denied(_))), "{taken:?}");

    p.publish("org/7").payload("tick").cron("* * * * * *").schedule("s").await.unwrap();
    assert!(q.schedule("s").await.unwrap().is_none());
    assert!(!matches!(q.cancel_schedule("s").await, Ok(true)));
    assert_eq!(next_sample(&mut own).await.payload(), b"tick");

    let mut dead = administrator.subscribe("$dead/$schedules").await.unwrap();
    administrator.revoke_user("customer").await.unwrap();
    let reason = next_sample(&mut dead).await.attributes();
    assert!(reason.text("tidings-reason").unwrap().contains("revoked"), "{reason:?}");
}
