//! A keyed, windowed graph gives just what SQL does, on earthquakes that come out of order.

use std::collections::BTreeMap;
use std::fs;

use rusqlite::Connection;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tidings_graph::documents::{GraphState, GraphStatus, Role};

use super::{OPERATORS, apply, await_status, operator, start_agent};
use crate::rig::{Cluster, Process, data_file, tidings_command};

const GRAPH: &str = r#"
name = "g"
source.feed = { topics = "quakes/#", filter = "type = 'earthquake'" }
operator.flat = { use = "flatten", in = "feed", key = "id", partitions = 3, replicas = 2 }
operator.totals = { use = "accumulate", in = "nets", key = "key", partitions = 2 }
sink.nets = { in = "nets", topic = "out/nets/{key}" }
sink.bands = { in = "bands", topic = "out/bands/{key}" }
sink.totals = { in = "totals", topic = "out/totals/{key}", priority = 7 }

[operator.nets]
use = "summarise"
in = "flat"
key = "net"
partitions = 3
tumble = "6h"
time = "time"
lateness = "LATENESS"
replicas = 2

[operator.bands]
use = "summarise"
in = "flat"
key = "band"
slide = "1d/6h"
time = "time"
lateness = "LATENESS"
"#;

/// The graph's meaning, on a table `lines` in the order of arrival. Times are in seconds, and `clock` is the
/// latest one that came before.
const VIEWS: &str = "
CREATE TABLE quakes AS
    SELECT rowid AS arrival, line ->> 'id' AS id, line ->> 'net' AS net, line ->> 'sig' AS sig,
        (line ->> '$.geo.depth' > 10) + (line ->> 'mag' >= 2) AS band,
        line ->> 'time' AS time, unixepoch(line ->> 'time') / 21600 * 21600 AS start,
        coalesce(max(unixepoch(line ->> 'time'))
            OVER (ORDER BY rowid ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS clock
    FROM lines WHERE line ->> 'type' = 'earthquake';
CREATE VIEW late AS SELECT id FROM quakes WHERE clock >= start + 21600 + LATENESS;
CREATE VIEW nets AS
    SELECT net AS key, start, sum(sig) AS sig, group_concat(id, ' ' ORDER BY time, arrival) AS ids
    FROM quakes WHERE id NOT IN late GROUP BY 1, 2;
CREATE VIEW bands AS
    SELECT '' || band AS key, start - back.value AS start, sum(sig) AS sig,
        group_concat(quakes.id, ' ' ORDER BY time, arrival) AS ids
    FROM quakes, json_each('[0, 21600, 43200, 64800]') AS back
    WHERE clock < quakes.start - back.value + 86400 + LATENESS GROUP BY 1, 2;
CREATE VIEW results AS
    SELECT 'out/nets/' || key AS topic, start,
        json_object('key', key, 'start', start, 'sig', sig, 'ids', ids) AS payload FROM nets
    UNION ALL SELECT 'out/bands/' || key, start,
        json_object('key', key, 'start', start, 'sig', sig, 'ids', ids) FROM bands
    UNION ALL SELECT 'out/totals/' || key, start, json_object('key', key, 'start', start,
        'total', sum(sig) OVER (PARTITION BY key ORDER BY start)) FROM nets;
";

/// An earthquake that is so much later than the others that it closes all their windows.
const CLOSING_QUAKE: &str = r#"{"id":"end","time":"2019-01-01T00:00:00Z","net":"end","type":"earthquake","mag":0,"sig":0,"geo":{"depth":0}}"#;

/// The payloads on each topic, in order.
type Results = BTreeMap<String, Vec<Value>>;

/// The earthquakes in some order, and what SQL makes of them.
struct Trial {
    graph: String,
    lines: Vec<String>,
    results: Results,
    /// The ids of the earthquakes that are late for `nets`, sorted.
    late: Vec<String>,
}

impl Trial {
    /// Any earthquake may come anywhere, and the graph waits for all.
    fn shuffled(seed: u64) -> Self {
        let trial = Self::new(seed, 1_000_000, 10 * 86_400);
        assert_eq!(trial.late, [""; 0]);
        trial
    }

    /// An earthquake may be about half a day behind, and the graph waits for only three hours.
    fn partly_late(seed: u64) -> Self {
        let trial = Self::new(seed, 120, 3 * 3600);
        assert!(trial.late.len() > 50, "only {} are late", trial.late.len());
        trial
    }

    fn new(seed: u64, most_places_behind: usize, lateness_seconds: u32) -> Self {
        println!("the seed is {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let text = fs::read_to_string(data_file("quakes.jsonl")).unwrap();
        let delay = |(place, line)| (place + random.usize(..most_places_behind), line);
        let mut delayed = Vec::from_iter(text.lines().enumerate().map(delay));
        delayed.sort_unstable();
        let lines = Vec::from_iter(delayed.into_iter().map(|(_, line)| line.to_owned()));

        let database = Connection::open_in_memory().unwrap();
        database.execute("CREATE TABLE lines (line TEXT)", []).unwrap();
        for line in &lines {
            database.execute("INSERT INTO lines VALUES (?)", [line]).unwrap();
        }
        database.execute_batch(&VIEWS.replace("LATENESS", &lateness_seconds.to_string())).unwrap();
        let select = |query: &str| {
            let mut statement = database.prepare(query).unwrap();
            let rows = statement.query_map([], |row| row.get::<_, String>(0)).unwrap();
            Vec::from_iter(rows.map(Result::unwrap))
        };
        let rows = select("SELECT topic || ' ' || payload FROM results ORDER BY start");
        Self {
            graph: GRAPH.replace("LATENESS", &format!("{lateness_seconds}s")),
            lines,
            results: by_topic(rows.iter().map(|row| row.split_once(' ').unwrap())),
            late: select("SELECT id FROM late ORDER BY id"),
        }
    }

    #[track_caller]
    fn assert_results(&self, results: &Results) {
        assert_eq!(Vec::from_iter(results.keys()), Vec::from_iter(self.results.keys()));
        for (topic, wanted) in &self.results {
            let got = &results[topic];
            let difference = got.iter().zip(wanted).find(|(got, wanted)| got != wanted);
            assert_eq!((got.len(), difference), (wanted.len(), None), "on {topic}");
        }
    }

    /// Closes all windows, and checks the sinks and the late inputs.
    fn finish(&self, cluster: &Cluster) {
        cluster.publish("quakes/end", CLOSING_QUAKE, &[]);
        let count = self.results.values().map(Vec::len).sum::<usize>().to_string();
        // If results are missing, the comparison below says which.
        cluster.run(&["sub", "out/#", "--since", "start", "--count", &count, "--timeout", "60s"]);
        let samples = json_lines(&cluster.replay("out/#", &["--json"]));
        let pairs = samples.iter().map(|it| (text_of(it, "topic"), text_of(it, "payload")));
        self.assert_results(&by_topic(pairs));
        let late = json_lines(&cluster.replay("$late/g.nets", &[]));
        let mut late = Vec::from_iter(late.iter().map(|quake| text_of(quake, "id")));
        late.sort_unstable();
        assert_eq!(late, self.late);
        assert_eq!(cluster.replay("$dead/#", &[]), "");
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn text_of<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap()
}

fn by_topic<'a>(samples: impl Iterator<Item = (&'a str, &'a str)>) -> Results {
    let mut results = Results::new();
    for (topic, payload) in samples {
        results.entry(topic.into()).or_default().push(serde_json::from_str(payload).unwrap());
    }
    results
}

#[test]
fn graph_test_gives_what_sql_does() {
    for trial in [Trial::shuffled(1), Trial::partly_late(2)] {
        let home = TempDir::new().unwrap();
        fs::write(home.path().join("g.toml"), &trial.graph).unwrap();
        fs::write(home.path().join("in.jsonl"), trial.lines.join("\n")).unwrap();
        let arguments =
            ["graph", "test", "g.toml", "--input", "in.jsonl", "--operators", OPERATORS];
        let mut command = tidings_command(home.path(), &arguments);
        command.current_dir(home.path());
        let output = Process::start(command).wait().succeeded();
        trial.assert_results(&by_topic(output.lines().map(|line| line.split_once(' ').unwrap())));
    }
}

#[test]
fn an_undisturbed_graph_gives_what_sql_does() {
    for trial in [Trial::shuffled(3), Trial::partly_late(4)] {
        let cluster = Cluster::start(1);
        let _agents = ["x", "y"].map(|name| start_agent(&cluster, name, &["--cpus", "2"]));
        apply(&cluster, &trial.graph);
        cluster.publish("quakes/{net}", &trial.lines.join("\n"), &[]);
        trial.finish(&cluster);
    }
}

#[test]
fn a_graph_gives_what_sql_does_while_agents_and_brokers_are_killed_and_frozen() {
    let trial = Trial::partly_late(5);
    let mut cluster = Cluster::start(3);
    let start = |cluster: &Cluster, name: &str| start_agent(cluster, name, &["--cpus", "2"]);
    let mut agents = BTreeMap::from(["x", "y", "z"].map(|it| (it.to_owned(), start(&cluster, it))));
    apply(&cluster, &trial.graph);

    // Each fault comes while a sixth of the earthquakes is being published, once some have got through.
    let (mut parts, mut flattened) = (trial.lines.chunks(trial.lines.len().div_ceil(6)), 0);
    let mut under_load = |cluster: &mut Cluster, fault: &mut dyn FnMut(&mut Cluster)| {
        let part = parts.next().unwrap();
        let publisher = cluster
            .spawn(&["pub", "quakes/{net}", "--lines", "--rate", "150"])
            .write_stdin(part.join("\n").as_bytes());
        await_flattened(cluster, flattened + 40);
        fault(cluster);
        publisher.wait().succeeded();
        flattened += part.iter().filter(|line| line.contains(r#""type":"earthquake""#)).count();
        await_flattened(cluster, flattened);
    };
    let settled = |cluster: &Cluster| {
        let is_whole = |it: &GraphStatus| it.state == GraphState::Running && it.agents.len() == 3;
        await_status(cluster, "the graph to run on three agents", is_whole)
    };

    let status = settled(&cluster);
    let controller = &status.agents.iter().find(|agent| agent.is_controller).unwrap().name;
    under_load(&mut cluster, &mut |_| agents[controller].signal(Signal::KILL));
    agents.insert("u".into(), start(&cluster, "u"));
    await_status(&cluster, "a lease to end", |it| {
        it.agents.iter().all(|it| it.name != *controller)
    });

    let frozen = holder(&settled(&cluster), "nets");
    under_load(&mut cluster, &mut |_| agents[&frozen].signal(Signal::STOP));
    await_status(&cluster, "a lease to end", |it| it.agents.len() == 2);
    under_load(&mut cluster, &mut |cluster| {
        agents[&frozen].signal(Signal::CONT);
        cluster.kill(0);
    });
    cluster.restart(0);
    cluster.await_health();

    under_load(&mut cluster, &mut |cluster| cluster.signal(1, Signal::STOP));
    cluster.signal(1, Signal::CONT);
    cluster.await_health();

    let killed = holder(&settled(&cluster), "totals");
    under_load(&mut cluster, &mut |_| agents[&killed].signal(Signal::KILL));
    under_load(&mut cluster, &mut |cluster| {
        cluster.kill_all();
        cluster.restart_all();
    });
    trial.finish(&cluster);
}

/// Waits until `flat` has given `count` earthquakes to `nets`.
fn await_flattened(cluster: &Cluster, count: usize) {
    let (edge, count) = ("$graphs/g/flat/nets", count.to_string());
    let flags = ["--filter", "sig >= 0", "--since", "start", "--count", &count, "--timeout", "60s"];
    cluster.run(&[&["sub", edge], &flags[..]].concat()).succeeded();
}

/// An agent that holds a partition of the operator.
fn holder(status: &GraphStatus, name: &str) -> String {
    let mut copies = operator(status, name).copies.iter();
    copies.find(|copy| copy.role == Role::Active).unwrap().agent.clone()
}
