//! Real networks: host names, IPv6, addresses that change, load balancers and TCP. All of it is on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::manual_cluster::{ManualCluster, free_address};
use crate::rig::{Process, TIMEOUT, numbered_lines, tidings_command, wait_for};

const NAMES: [&str; 3] = ["n1", "n2", "n3"];

/// A TCP load balancer, which carries no UDP. Dropping it closes its port.
struct Forwarder {
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
}

impl Forwarder {
    /// Passes each connection to the next of `targets` that is up, and sends `header` first.
    fn start(targets: &[SocketAddr], header: &'static [u8]) -> Self {
        let listener = TcpListener::bind(free_address()).unwrap();
        let forwarder =
            Self { address: listener.local_addr().unwrap(), is_stopped: Arc::default() };
        let is_stopped = forwarder.is_stopped.clone();
        let targets = targets.to_vec();
        std::thread::spawn(move || {
            let mut turns = targets.iter().cycle();
            for near in listener.incoming().take_while(|_| !is_stopped.load(Ordering::Relaxed)) {
                let far =
                    turns.by_ref().take(targets.len()).find_map(|to| TcpStream::connect(to).ok());
                if let (Ok(near), Some(mut far)) = (near, far)
                    && far.write_all(header).is_ok()
                {
                    Self::copy(near.try_clone().unwrap(), far.try_clone().unwrap());
                    Self::copy(far, near);
                }
            }
        });
        forwarder
    }

    /// Copies on another thread until either end closes.
    fn copy(mut from: TcpStream, mut to: TcpStream) {
        std::thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            to.set_nodelay(true).ok();
            while let Ok(length @ 1..) = from.read(&mut buffer)
                && to.write_all(&buffer[..length]).is_ok()
            {}
            to.shutdown(Shutdown::Both).ok();
        });
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        // The thread sees the flag only once a connection comes.
        TcpStream::connect(self.address).ok();
    }
}

fn free_addresses() -> [SocketAddr; 3] {
    NAMES.map(|_| free_address())
}

/// Starts a healthy cluster of three. `flags` gives each node's flags by its index, with spaces between them.
fn start_three(flags: impl Fn(usize) -> String) -> ManualCluster {
    let mut cluster = ManualCluster { running: BTreeMap::new(), home: TempDir::new().unwrap() };
    start(&mut cluster, "n1", &flags(0));
    for (node, name) in NAMES.iter().enumerate().skip(1) {
        let token = cluster.invite(&[]);
        start(&mut cluster, name, &format!("--join {token} {}", flags(node)));
    }
    cluster.status_once_healthy();
    cluster
}

fn start(cluster: &mut ManualCluster, name: &str, flags: &str) {
    cluster.start(name, &Vec::from_iter(flags.split_whitespace()));
}

/// Starts a command with a copy of the administrator's context, in which the keys of `changes` are replaced.
fn spawn_with_context(cluster: &ManualCluster, changes: Value, line: &str) -> Process {
    let mut context: toml::Table =
        fs::read_to_string(cluster.context_file()).unwrap().parse().unwrap();
    context.extend(toml::Table::try_from(changes).unwrap());
    let file = cluster.path(&format!("{}.toml", tidings_auth::random()));
    fs::write(&file, context.to_string()).unwrap();
    let mut command = tidings_command(cluster.home.path(), &Vec::from_iter(line.split(' ')));
    command.env("TIDINGS_CONTEXT", file);
    Process::start(command)
}

/// The field `key` of each node in the cluster's status.
fn of_nodes(status: &Value, key: &str) -> Value {
    status["nodes"].as_array().unwrap().iter().map(|node| node[key].clone()).collect()
}

/// Waits until each of three nodes has a link to both others, by `transport`.
fn wait_for_links(cluster: &ManualCluster, transport: &str) {
    let by = transport;
    let links = json!([{"n2": by, "n3": by}, {"n1": by, "n3": by}, {"n1": by, "n2": by}]);
    wait_for(&format!("the links {links}"), || of_nodes(&cluster.status(), "links") == links);
}

/// The connected clients that have a subscription.
fn subscribers(cluster: &ManualCluster) -> Vec<Value> {
    let clients = cluster.run(&["clients", "--json"]).succeeded();
    let mut clients: Vec<Value> = serde_json::from_str(&clients).unwrap();
    clients.retain(|client| client["subscriptions"] != 0);
    clients
}

fn assert_all_have(cluster: &ManualCluster, numbers: std::ops::Range<u32>) {
    for name in NAMES {
        assert_eq!(cluster.replay(name), numbered_lines(numbers.clone()), "on {name}");
    }
}

/// Runs a cluster at `host`, and restarts it whole. Each node must be known by just the text that it was given.
fn check_cluster_at(host: &str) {
    let addresses = free_addresses().map(|address| format!("{host}:{}", address.port()));
    let mut cluster = start_three(|node| format!("--listen {}", addresses[node]));
    cluster.publish(0..100, "n1");
    cluster.running.clear();
    for name in NAMES {
        cluster.start(name, &[]);
    }
    assert_eq!(of_nodes(&cluster.status_once_healthy(), "address"), json!(addresses));
    let context = fs::read_to_string(cluster.context_file()).unwrap();
    assert!(addresses.iter().all(|address| context.contains(address)), "{context}");
    assert_all_have(&cluster, 0..100);
    let by_tcp = json!({"transport": "tcp"});
    spawn_with_context(&cluster, by_tcp, "pub t 100").wait().succeeded();
}

#[test]
fn a_cluster_runs_on_host_names() {
    check_cluster_at("localhost");
}

#[test]
fn a_cluster_runs_on_ipv6() {
    check_cluster_at("[::1]");
}

#[test]
fn a_name_that_does_not_resolve_and_a_closed_port_are_named_as_the_cause() {
    let mut cluster = ManualCluster::new(&[]);
    let token = cluster.invite(&[]);
    let unresolved = "the name nowhere.invalid does not resolve";
    let nowhere = json!({"addresses": ["nowhere.invalid:7400"]});
    spawn_with_context(&cluster, nowhere, "pub t x").wait().exited_with(3, unresolved);
    let flags = ["--join", &token, "--listen", "nowhere.invalid:7400"];
    let listener = cluster.serve("other", &flags).wait();
    assert!(listener.status > 0 && listener.stderr.contains(unresolved), "{listener:?}");

    let closed = "nothing listens there, or a firewall blocks the port";
    let context = cluster.context_file();
    cluster.running.clear();
    let publisher = tidings_command(cluster.home.path(), &["pub", "t", "x", "--context", &context]);
    let publisher = Process::start(publisher);
    let joiner = cluster.serve("n2", &["--join", &token, "--listen", "127.0.0.1:0"]);
    publisher.wait().exited_with(3, closed);
    joiner.wait().exited_with(3, closed);
}

#[test]
fn a_node_restarts_at_another_address_and_loses_nothing() {
    let mut addresses = free_addresses();
    let mut cluster = start_three(|node| format!("--listen {}", addresses[node]));
    let stop_traffic = cluster.start_traffic();
    cluster.running.remove("n1");
    cluster.publish(0..100, "n2");
    addresses[0] = free_address();
    start(&mut cluster, "n1", &format!("--listen {}", addresses[0]));
    wait_for("the new address", || of_nodes(&cluster.status(), "address") == json!(addresses));
    cluster.status_once_healthy();
    assert_all_have(&cluster, 0..100);

    // The majority now needs the node that moved.
    cluster.running.remove("n2");
    cluster.publish(100..200, "n1");
    stop_traffic();
}

#[test]
fn nodes_that_all_move_at_once_find_each_other_with_peer() {
    let mut cluster = start_three(|_| format!("--listen {}", free_address()));
    cluster.publish(0..100, "n1");
    cluster.running.clear();
    let addresses = free_addresses();
    let peers = addresses.map(|address| address.to_string()).join(",");
    for (name, address) in NAMES.iter().zip(addresses) {
        start(&mut cluster, name, &format!("--listen {address} --peer {peers}"));
    }
    cluster.status_once_healthy();
    cluster.publish(100..200, "n2");

    // Each node saves the new addresses, so the next start needs no flag.
    for name in NAMES {
        wait_for("a node to save the addresses", || {
            let saved = fs::read_to_string(cluster.path(&format!("{name}/node.toml"))).unwrap();
            peers.split(',').all(|address| saved.contains(address))
        });
    }
    cluster.running.clear();
    for name in NAMES {
        cluster.start(name, &[]);
    }
    assert_eq!(of_nodes(&cluster.status_once_healthy(), "address"), json!(addresses));
    assert_all_have(&cluster, 0..200);
}

#[test]
fn clients_are_told_the_client_addresses_and_nodes_keep_to_their_own() {
    let addresses = free_addresses();
    let forwarders = addresses.map(|address| Forwarder::start(&[address], b""));
    let for_clients = forwarders.each_ref().map(|forwarder| forwarder.address);
    let cluster = start_three(|node| {
        format!("--listen {} --advertise-client {}", addresses[node], for_clients[node])
    });
    let status = cluster.status();
    assert_eq!(of_nodes(&status, "address"), json!(addresses));
    assert_eq!(of_nodes(&status, "client_address"), json!(for_clients));
    wait_for_links(&cluster, "udp");

    // The client starts from n1 alone. It could reach n3's own address by UDP, but the forwarder only by TCP.
    let first = json!({"addresses": [addresses[0]]});
    let _subscriber =
        spawn_with_context(&cluster, first, "sub t --broker n3").wait_for_stderr("subscribed");
    wait_for("a client of n3 by TCP", || {
        subscribers(&cluster)
            .iter()
            .any(|client| client["broker"] == "n3" && client["transport"] == "tcp")
    });
}

#[test]
fn a_client_with_fixed_addresses_fails_over_through_its_load_balancer() {
    let addresses = free_addresses();
    let mut cluster = start_three(|node| format!("--listen {}", addresses[node]));
    let balancer = Forwarder::start(&addresses, b"");
    let fixed = json!({"addresses": [balancer.address], "fixed-addresses": true});
    let subscriber = spawn_with_context(&cluster, fixed.clone(), "sub t --count 200 --timeout 60s")
        .wait_for_stderr("subscribed");
    let mut publisher = spawn_with_context(&cluster, fixed, "pub t --lines");
    let input = publisher.child.stdin.as_mut().unwrap();
    input.write_all(numbered_lines(0..100).as_bytes()).unwrap();
    wait_for("the first samples", || cluster.replay("n1") == numbered_lines(0..100));

    // A client that dialled a node's own address would use UDP.
    let broker_by_tcp = |cluster: &ManualCluster| {
        let client = subscribers(cluster).pop()?;
        assert_eq!(client["transport"], "tcp");
        client["broker"].as_str().map(str::to_owned)
    };
    let first = broker_by_tcp(&cluster).unwrap();
    cluster.running.remove(&first);
    wait_for("the failover", || broker_by_tcp(&cluster).is_some_and(|broker| broker != first));
    publisher.write_stdin(numbered_lines(100..200).as_bytes()).wait().succeeded();
    assert_eq!(subscriber.wait().succeeded(), numbered_lines(0..200));
}

/// A header of each version, and the client's address in it.
const PROXY_HEADERS: [(&[u8], &str); 2] = [
    (b"PROXY TCP4 192.0.2.1 192.0.2.9 81 7400\r\n", "192.0.2.1:81"),
    (
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x02\xc0\0\x02\x09\0\x52\x1c\xe8",
        "192.0.2.2:82",
    ),
];

/// A node with the user `ann`, which takes PROXY headers from some sources.
struct ProxiedNode {
    cluster: ManualCluster,
    native: SocketAddr,
    mqtt: SocketAddr,
    http: SocketAddr,
}

impl ProxiedNode {
    fn start(sources: &str) -> Self {
        let [native, mqtt, http] = free_addresses();
        let mut cluster = ManualCluster { running: BTreeMap::new(), home: TempDir::new().unwrap() };
        let flags =
            format!("--listen {native} --mqtt {mqtt} --http {http} --proxy-protocol {sources}");
        start(&mut cluster, "n1", &flags);
        let add = cluster.spawn(&["user", "add", "ann", "--password", "--subscribe", "t"]);
        add.write_stdin(b"password\n").wait().succeeded();
        // The second start has no flag, so the node must have remembered the sources.
        cluster.running.clear();
        cluster.start("n1", &[]);
        cluster.status_once_healthy();
        Self { cluster, native, mqtt, http }
    }

    /// Sends `header` and then `request`. Returns the connection if the response begins with `success`.
    fn connect(to: SocketAddr, header: &[u8], request: &[u8], success: &[u8]) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(to).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(&[header, request].concat()).unwrap();
        let mut response = vec![0; success.len()];
        match stream.read_exact(&mut response) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => panic!("{to} is silent"),
            result => (result.is_ok() && response == success).then_some(stream),
        }
    }

    fn connect_mqtt(&self, header: &[u8]) -> Option<TcpStream> {
        let connect = b"\x10\x1c\0\x04MQTT\x04\xc2\0\0\0\x01d\0\x03ann\0\x08password";
        let subscribe = b"\x82\x06\0\x01\0\x01t\0";
        let request = [&connect[..], subscribe].concat();
        Self::connect(self.mqtt, header, &request, b"\x20\x02\0\0\x90\x03\0\x01\0")
    }

    fn connect_http(&self, header: &[u8]) -> Option<TcpStream> {
        let request = format!(
            "GET /v1/subscribe?pattern=t HTTP/1.1\r\nHost: {}\r\nAuthorization: Basic {}\r\n\r\n",
            self.http,
            BASE64_STANDARD.encode("ann:password")
        );
        Self::connect(self.http, header, request.as_bytes(), b"HTTP/1.1 200")
    }

    /// Runs a native client whose connections begin with `header`.
    fn spawn_native(&self, header: &'static [u8], line: &str) -> (Process, Forwarder) {
        let proxy = Forwarder::start(&[self.native], header);
        let context =
            json!({"addresses": [proxy.address], "fixed-addresses": true, "transport": "tcp"});
        (spawn_with_context(&self.cluster, context, line), proxy)
    }

    /// Asserts that each port takes a client that sends `header`, and that its address then begins with `address`.
    fn assert_takes(&self, header: &'static [u8], address: &str) {
        let (native, _proxy) = self.spawn_native(header, "sub t");
        let _native = native.wait_for_stderr("subscribed");
        let _others = [self.connect_mqtt(header).unwrap(), self.connect_http(header).unwrap()];
        wait_for(&format!("three clients from {address}"), || {
            let clients = subscribers(&self.cluster);
            ["native", "mqtt", "http"].iter().all(|protocol| {
                clients.iter().any(|client| {
                    client["protocol"] == *protocol
                        && client["address"].as_str().unwrap().starts_with(address)
                })
            })
        });
    }

    fn assert_refuses(&self, header: &'static [u8]) {
        assert!(self.connect_mqtt(header).is_none());
        assert!(self.connect_http(header).is_none());
        let (native, _proxy) = self.spawn_native(header, "pub t x --timeout 2s");
        native.wait().exited_with(3, "cannot reach");
    }
}

#[test]
fn a_listed_source_must_send_a_proxy_header_and_is_believed_on_every_port() {
    let mut node = ProxiedNode::start("127.0.0.0/8");
    for (header, address) in PROXY_HEADERS {
        node.assert_takes(header, address);
    }
    node.assert_refuses(b"");
    node.cluster.running.get_mut("n1").unwrap().next_stderr_line_with("sent no PROXY header");
}

#[test]
fn a_proxy_header_from_an_unlisted_source_is_not_believed() {
    let node = ProxiedNode::start("127.0.0.2");
    for (header, _) in PROXY_HEADERS {
        node.assert_refuses(header);
    }
    node.assert_takes(b"", "127.0.0.1:");
}

#[test]
fn a_cluster_that_is_fixed_to_tcp_says_so_and_loses_nothing_when_nodes_are_killed() {
    let mut cluster = start_three(|_| format!("--listen {} --transport tcp", free_address()));
    wait_for_links(&cluster, "tcp");
    let by_tcp = json!({"transport": "tcp"});
    let subscriber = spawn_with_context(
        &cluster,
        by_tcp.clone(),
        "sub t --broker n1 --count 3000 --timeout 120s",
    )
    .wait_for_stderr("subscribed");
    assert_eq!(subscribers(&cluster)[0]["transport"], "tcp");
    for report in [&["clients"][..], &["cluster", "status"]] {
        let report = cluster.run(report).succeeded();
        assert!(report.to_lowercase().contains("tcp"), "{report}");
    }

    let mut publisher =
        spawn_with_context(&cluster, by_tcp, "pub t --lines --broker n1 --timeout 120s");
    let mut publish = |numbers| {
        let input = publisher.child.stdin.as_mut().unwrap();
        input.write_all(numbered_lines(numbers).as_bytes()).unwrap();
    };
    publish(0..500);
    wait_for("the first samples", || cluster.replay("n1") == numbered_lines(0..500));
    publish(500..1000);
    cluster.running.remove("n1");
    wait_for("the failover", || cluster.replay("n2") == numbered_lines(0..1000));
    publish(1000..2000);
    cluster.running.clear();
    for name in NAMES {
        cluster.start(name, &["--transport", "tcp"]);
    }
    publisher.write_stdin(numbered_lines(2000..3000).as_bytes()).wait().succeeded();
    assert_eq!(subscriber.wait().succeeded(), numbered_lines(0..3000));
    cluster.status_once_healthy();
    wait_for_links(&cluster, "tcp");
    assert_all_have(&cluster, 0..3000);
}

#[test]
fn nodes_and_clients_choose_tcp_by_themselves_where_no_udp_passes() {
    let addresses = free_addresses();
    let forwarders = addresses.map(|address| Forwarder::start(&[address], b""));
    let cluster = start_three(|node| {
        format!("--listen {} --advertise {}", addresses[node], forwarders[node].address)
    });
    wait_for_links(&cluster, "tcp");
    let outside = json!({"addresses": [forwarders[0].address]});
    let subscriber = spawn_with_context(&cluster, outside, "sub t --count 100 --timeout 60s")
        .wait_for_stderr("subscribed");
    assert_eq!(subscribers(&cluster)[0]["transport"], "tcp");
    cluster.publish(0..100, "n2");
    assert_eq!(subscriber.wait().succeeded(), numbered_lines(0..100));

    let by_udp = json!({"addresses": [forwarders[0].address], "transport": "udp"});
    spawn_with_context(&cluster, by_udp, "pub t x").wait().exited_with(3, "no answer by UDP");
}
