//! Publishing by POST, and subscribing by server-sent events.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::rig::{Cluster, TIMEOUT, numbered_lines};

/// Sends a request whose method and path are in `line`. Returns the response's status, its head, and a reader of
/// its body. The request uses HTTP/1.0, so that the body does not come in chunks.
pub fn send_request(
    address: SocketAddr,
    line: &str,
    headers: &[&str],
    body: &str,
) -> (u16, String, BufReader<TcpStream>) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut header_lines = String::new();
    for (name, default) in
        [("Host", address.to_string()), ("Content-Length", body.len().to_string())]
    {
        if !headers.iter().any(|header| header.split(':').next() == Some(name)) {
            header_lines += &format!("{name}: {default}\r\n");
        }
    }
    for header in headers {
        header_lines += &format!("{header}\r\n");
    }
    write!(stream, "{line} HTTP/1.0\r\n{header_lines}\r\n{body}").unwrap();
    let mut reader = BufReader::new(stream);
    let head = Vec::from_iter(
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
    )
    .join("\n");
    (head[9..12].parse().unwrap(), head, reader)
}

/// Sends a POST request, and returns the response's status and JSON body.
pub fn post(address: SocketAddr, path: &str, headers: &[&str], body: &str) -> (u16, Value) {
    let (status, _, reader) = send_request(address, &format!("POST {path}"), headers, body);
    (status, serde_json::from_reader(reader).unwrap())
}

/// Subscribes with `query`, and yields each server-sent event as a map from field names to values.
pub fn open_event_stream(
    address: SocketAddr,
    query: &str,
    headers: &[&str],
) -> impl Iterator<Item = BTreeMap<String, String>> + use<> {
    let (status, head, reader) =
        send_request(address, &format!("GET /v1/subscribe?{query}"), headers, "");
    assert!(status == 200 && head.contains("text/event-stream"), "{head}");
    let mut lines = reader.lines().map_while(Result::ok);
    std::iter::from_fn(move || {
        let field = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_owned(), value.to_owned()))
        };
        let fields = BTreeMap::from_iter(lines.by_ref().map_while(field));
        if fields.is_empty() { None } else { Some(fields) }
    })
}

/// Parses the `data` field of a server-sent event.
pub fn event_data(event: &BTreeMap<String, String>) -> Value {
    serde_json::from_str(&event["data"]).unwrap()
}

#[test]
fn a_post_is_stored_with_its_options_and_an_event_holds_the_whole_sample() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    let payload = "one\n\nevent: two";
    let mut stream = open_event_stream(address, "pattern=a/%23&pattern=b&filter=n+%3E+1", &[]);
    assert_eq!(stream.next().unwrap()["event"], "subscribed");
    assert_eq!(
        post(address, "/v1/publish/b?attribute=n=1&reliability=best-effort", &[], ""),
        (200, json!({ "stamp": null }))
    );
    let (_, stored) = post(
        address,
        "/v1/publish/a/x%20y?attribute=n=2&priority=9&retain&lifespan=1h",
        &["Content-Type: text/plain"],
        payload,
    );
    let event = stream.next().unwrap();
    let sample = event_data(&event);
    let attributes = json!({ "n": 2, "$content-type": "text/plain" });
    let wanted = json!({ "topic": "a/x y", "payload": payload, "priority": 9, "retained": true, "stamp": stored["stamp"], "attributes": attributes });
    for (key, value) in wanted.as_object().unwrap() {
        assert_eq!(sample[key], *value);
    }
    assert!(!event.contains_key("event") && stored["stamp"].is_string());
}

#[test]
fn a_stream_resumes_on_another_broker_from_its_last_event_id() {
    let mut cluster = Cluster::start(3);
    cluster.publish("t", &numbered_lines(0..10), &[]);
    let seen =
        open_event_stream(cluster.nodes[0].http, "pattern=t&since=start", &[]).nth(4).unwrap();
    assert_eq!(event_data(&seen)["payload"], "3");
    cluster.kill(0);
    let resumed = open_event_stream(
        cluster.nodes[1].http,
        "pattern=t&since=start&until=now",
        &[&format!("Last-Event-ID: {}", seen["id"])],
    );
    let told = resumed.map(|event| {
        event
            .get("event")
            .cloned()
            .unwrap_or_else(|| event_data(&event)["payload"].as_str().unwrap().into())
    });
    assert_eq!(Vec::from_iter(told).join(" "), "subscribed 4 5 6 7 8 9 end");
}

#[test]
fn a_drained_broker_ends_its_streams_so_that_a_browser_keeps_trying() {
    let cluster = Cluster::start(3);
    let address = cluster.nodes[0].http;
    let mut stream = open_event_stream(cluster.nodes[0].http, "pattern=t", &[]);
    cluster.run(&["cluster", "drain", "n1"]).succeeded();
    let last = stream.nth(1).unwrap();
    let again =
        open_event_stream(address, "pattern=t", &[&format!("Last-Event-ID: {}", last["id"])])
            .next()
            .unwrap();
    assert_eq!([&last["event"], &again["event"]], ["disconnected"; 2]);
    assert_eq!((stream.next(), post(address, "/v1/publish/t", &[], "").0), (None, 503));
}

#[test]
fn a_bad_request_gets_its_status_and_the_cause() {
    let cluster = Cluster::start(1);
    let cases: [(_, &[_], _, _); 12] = [
        ("POST /v1/publish/a/%23", &[], 400, "wildcard"),
        ("POST /v1/publish/t?priority=10", &[], 400, "bad priority"),
        ("POST /v1/publish/t?prio=1", &[], 400, "no parameter"),
        ("POST /v1/publish/t?reliability=best-effort&order=total", &[], 422, "cannot offer"),
        ("POST /v1/publish/t", &["Content-Length: 9000000"], 413, "limits.payload-bytes"),
        ("GET /v1/subscribe", &[], 400, "needs a pattern"),
        ("GET /v1/subscribe?pattern=t&filter=a+%3E", &[], 400, "column"),
        ("GET /v1/subscribe?channel=nope", &[], 400, "no channel"),
        ("GET /v1/subscribe?pattern=t&since=1h&last=1", &[], 400, "one of"),
        ("GET /v1/subscribe?pattern=t", &["Last-Event-ID: 7"], 400, "Last-Event-ID"),
        ("GET /v1/publish/a", &[], 405, "/v1/subscribe"),
        ("GET /nothing", &[], 404, "/v1/subscribe"),
    ];
    for (line, headers, status, words) in cases {
        let (found, _, body) = send_request(cluster.nodes[0].http, line, headers, "");
        let body = std::io::read_to_string(body).unwrap();
        assert!(found == status && body.contains(words), "{line}: {found} {body}");
    }
    assert_eq!(cluster.replay("#", &[]), "");
}

#[test]
fn foreign_origins_and_hosts_are_refused_unless_they_are_allowed() {
    let cluster = Cluster::with_config(
        1,
        "allow-origin = ['https://ours.example']\nallow-host = ['broker.example']\n",
    );
    let address = cluster.nodes[0].http;
    let own = format!("Origin: http://{}", cluster.nodes[0].http);
    for line in ["POST /v1/publish/t", "GET /v1/subscribe?pattern=t", "GET /mqtt"] {
        for header in [
            "Origin: https://theirs.example",
            "Origin: null",
            "Origin: http://127.0.0.1:1",
            "Host: theirs.example",
        ] {
            assert_eq!(send_request(address, line, &[header], "").0, 403, "{line} {header}");
        }
    }
    for header in [&own, "Host: LOCALHOST:1", "Host: broker.example"] {
        assert_eq!(post(address, "/v1/publish/t", &[header], "").0, 200, "{header}");
    }
    let (status, head, _) =
        send_request(address, "OPTIONS /v1/publish/t", &["Origin: https://ours.example"], "");
    assert!(
        status == 204 && head.contains("access-control-allow-origin: https://ours.example"),
        "{head}"
    );
}

#[test]
fn stalled_uploads_hold_up_no_small_post_and_a_broken_body_is_a_bad_request() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    let begin = |_| {
        let mut stream = TcpStream::connect(address).unwrap();
        let head =
            format!("POST /v1/publish/t HTTP/1.1\r\nHost: {address}\r\nTransfer-Encoding: chunked");
        write!(stream, "{head}\r\n\r\n10001\r\n{}\r\n", "x".repeat(0x10001)).unwrap();
        stream
    };
    let mut stalled = Vec::from_iter((0..10).map(begin));
    assert_eq!(post(address, "/v1/publish/t", &[], "small").0, 200);
    let mut last = stalled.pop().unwrap();
    drop(stalled);
    last.write_all(b"no size\r\n").and(last.set_read_timeout(Some(TIMEOUT))).unwrap();
    assert_eq!(BufReader::new(last).lines().next().unwrap().unwrap(), "HTTP/1.1 400 Bad Request");
    assert_eq!(cluster.replay("#", &[]), "small\n");
}

#[test]
fn mqtt_over_websocket_is_served_on_any_path() {
    let cluster = Cluster::start(1);
    for path in ["/", "/ws", "/mqtt"] {
        let address = cluster.nodes[0].http;
        let mut status = [0; 12];
        let mut stream = TcpStream::connect(address).unwrap();
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
        write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\n{upgrade}\r\n\r\n").unwrap();
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 101", "{path}");
    }
}
