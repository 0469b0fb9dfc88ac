//! `graph check` and `graph test`, which need no cluster.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::{Process, ProcessOutput, data_file, tidings_command};

/// Answers each window with its length and the sum of one field.
const SUM: &str = "import json, sys
for line in sys.stdin:
    rows = json.loads(line)
    print(json.dumps({'count': len(rows), 'sum': sum(row[sys.argv[1]] for row in rows)}), flush=True)
";

const SHOP: &str = r#"name = "shop"
[source.orders]
topics = ["orders/#"]
filter = "amount > 0"
[operator.totals]
use = "sum"
in = ["orders"]
key = "customer"
partitions = 4
tumble = "1m"
time = "at"
[sink.totals]
in = ["totals"]
topic = "totals/{customer}"
retain = true
priority = 7
"#;

/// A folder with graphs, and with an operators folder beside them.
struct Project(TempDir);

impl Project {
    fn new(graph: &str) -> Self {
        let project = Self(TempDir::new().unwrap());
        fs::create_dir(project.0.path().join("operators")).unwrap();
        project.write("g.toml", graph);
        project.write("operators/cat.toml", "command = ['cat']");
        project.write("operators/sum.py", SUM);
        project.write(
            "operators/sum.toml",
            "command = ['python3', 'sum.py', '{field}']\nparameter.field.default = 'amount'",
        );
        project
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.0.path().join(path), text).unwrap();
    }

    fn graph(&self, arguments: &[&str]) -> ProcessOutput {
        let mut command = tidings_command(self.0.path(), &[&["graph"], arguments].concat());
        command.current_dir(self.0.path());
        Process::start(command).wait()
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn neither_a_far_ahead_time_nor_the_attributes_of_a_report_cost_a_later_operator_an_input() {
    let project = Project::new(
        "source.in.topics = 'in'
         operator.pass = { use = 'cat', in = 'in' }
         operator.sum = { use = 'sum', in = 'pass', tumble = '1m', time = 'at' }
         sink.out = { in = 'sum', topic = 'out' }",
    );
    let report = json!({ "tidings-progress": "2026-01-01T00:00:00Z", "tidings-partition": "0" });
    let recorded =
        [(2026, json!({})), (2036, json!({})), (2026, report)].map(|(year, attributes)| {
            let payload =
                json!({ "at": format!("{year}-01-01T00:00:00Z"), "amount": 1 }).to_string();
            let stamp = "2026-01-01T00:00:00Z@0";
            json!({ "topic": "in", "stamp": stamp, "cursor": "", "payload": payload, "attributes": attributes })
        });
    project.write("in.jsonl", &recorded.map(|line| line.to_string()).join("\n"));
    let outputs = project.graph(&["test", "g.toml", "--input", "in.jsonl"]).succeeded();
    let counts = [r#"{"count": 2, "sum": 2}"#, r#"{"count": 1, "sum": 1}"#];
    assert!(outputs.lines().map(|line| line["out".len()..].trim()).eq(counts), "{outputs}");
}

#[test]
fn check_accepts_a_valid_graph_and_prints_it_as_json() {
    let project = Project::new(&format!("\u{feff}{}", SHOP.replace('\n', "\r\n")));
    assert_eq!(
        project.graph(&["check", "g.toml"]).succeeded(),
        "shop is valid: 1 source, 1 operator and 1 sink\n"
    );
    let report = &json_lines(&project.graph(&["check", "g.toml", "--json"]).succeeded())[0];
    assert_eq!(
        (&report["valid"], &report["graph"]["operators"][0]["priority"]),
        (&json!(true), &json!(7))
    );
}

#[test]
fn check_names_the_file_and_line_of_each_mistake() {
    let project = Project::new(&SHOP.replace("\"sum\"", "\"summ\"").replace("tumble", "tumbel"));
    let unknown_key =
        r#"g.toml:10: the operator "totals": unknown key "tumbel"; did you mean "tumble"?"#;
    project.graph(&["check", "g.toml"]).exited_with(2, unknown_key);
    let report = &json_lines(&project.graph(&["check", "g.toml", "--json"]).stdout)[0];
    assert_eq!(report["mistakes"][0]["line"], 6);
    assert!(report["mistakes"][0]["message"].as_str().unwrap().contains(r#"did you mean "sum"?"#));
    project.graph(&["check", "absent.toml"]).exited_with(2, "absent.toml: there is no such file");
    project
        .graph(&["check", "g.toml", "--operators", "absent"])
        .exited_with(2, "cannot read the operators folder");
}

#[test]
fn test_runs_keyed_windows_on_a_table_and_reports_late_inputs() {
    let project = Project::new(SHOP);
    project.write(
        "orders.csv",
        "customer;amount;at\nann;5;10\nbob;-1;15\nann;2;20\nbob;7;70\nann;100;30\n",
    );
    let run = project.graph(&["test", "g.toml", "--input", "orders=orders.csv"]);
    assert!(
        run.stderr.contains(r#"totals: a late input: {"customer":"ann","amount":100"#),
        "{}",
        run.stderr
    );
    assert!(run.stderr.contains("totals: 4 in, 2 out, 1 late"), "{}", run.stderr);
    assert_eq!(
        run.succeeded(),
        "totals/ann {\"count\": 2, \"sum\": 7}\ntotals/bob {\"count\": 1, \"sum\": 7}\n"
    );
    let first = &json_lines(
        &project.graph(&["test", "g.toml", "--input", "orders.csv", "--json"]).succeeded(),
    )[0];
    assert_eq!(
        [&first["sink"], &first["priority"], &first["retained"]],
        [&json!("totals"), &json!(7), &json!(true)]
    );
    assert_eq!(first["attributes"]["tidings-key"], "ann");
}

#[test]
fn test_fails_on_a_dead_letter_and_names_a_bad_line() {
    let project = Project::new(SHOP);
    project.write("in.jsonl", "{\"amount\": 1, \"at\": 5}\n");
    project
        .graph(&["test", "g.toml", "--input", "in.jsonl"])
        .exited_with(1, "totals: a dead letter: {\"amount\": 1");
    project.write("in.csv", "amount,at\n1,2\n3\n");
    project.graph(&["test", "g.toml", "--input", "in.csv"]).exited_with(2, "in.csv:3: ");
    project.graph(&["test", "g.toml", "--input", "order=in.csv"]).exited_with(2, "it has orders");
}

#[test]
fn test_gives_the_counts_of_the_quakes_through_branches_and_a_composite() {
    let project = Project::new(
        "[source.feed]\ntopics = 'quakes/#'
        [operator.small]\nuse = 'part'\nin = 'feed'\nparameters.test = 'mag < 2'
        [operator.large]\nuse = 'part'\nin = 'feed'\nparameters.test = 'mag >= 2'
        [operator.count]\nuse = 'sum'\nin = ['small', 'large']\nparameters.field = 'mag'\nkey = 'net'\ntumble = '1d'
        [sink.counts]\nin = 'count'\ntopic = 'counts/{net}'",
    );
    project.write(
        "part.toml",
        "[parameter.test]\n[source.all]\n[operator.pick]\nuse = 'cat'\nin = 'all'\nfilter = '{test}'\n[sink.some]\nin = 'pick'",
    );
    let quakes = data_file("quakes.jsonl");
    let mut expected = BTreeMap::new();
    for quake in
        json_lines(&fs::read_to_string(&quakes).unwrap()).iter().filter(|it| it["mag"].is_number())
    {
        *expected.entry(format!("counts/{}", quake["net"].as_str().unwrap())).or_insert(0) += 1;
    }
    let output = project.graph(&["test", "g.toml", "--input", &quakes]).succeeded();
    let counts = output.lines().map(|line| {
        let (topic, payload) = line.split_once(' ').unwrap();
        (topic.to_owned(), json_lines(payload)[0]["count"].as_i64().unwrap())
    });
    assert_eq!(BTreeMap::from_iter(counts), expected);
}

#[test]
fn test_routes_recorded_samples_by_topic_and_asks_where_plain_lines_go() {
    let project = Project::new(
        "[source.a]\ntopics = 'a/#'\nfilter = 'zone = 3'\n[source.b]\ntopics = 'b'\n[sink.out]\nin = ['a', 'b']\ntopic = 'out'",
    );
    let sample = |topic, zone, payload| {
        json!({ "topic": topic, "attributes": { "zone": zone }, "payload": payload, "cursor": "" })
            .to_string()
            + "\n"
    };
    project.write(
        "recorded",
        &[sample("a/x", 3, "1"), sample("a/x", 4, "2"), sample("b", 4, "3"), sample("c", 3, "4")]
            .concat(),
    );
    let run = project.graph(&["test", "g.toml", "--input", "recorded"]);
    assert!(run.stderr.contains("no source has their topics: 1"), "{}", run.stderr);
    assert_eq!(run.succeeded(), "out 1\nout 3\n");
    project.write("plain", "hello\n");
    project.graph(&["test", "g.toml", "--input", "plain"]).exited_with(2, "--input SOURCE=FILE");
    assert_eq!(project.graph(&["test", "g.toml", "--input", "b=plain"]).succeeded(), "out hello\n");
}

#[test]
fn a_value_reaches_the_program_as_one_argument_and_as_a_variable() {
    let project = Project::new(
        "[source.s]\ntopics = 's'\n[operator.o]\nuse = 'say'\nin = 's'\nparameters.text = 'a  b; $(echo c)'
        [sink.out]\nin = 'o'\ntopic = 'out'",
    );
    project.write(
        "operators/say.toml",
        r#"command = ['sh', '-c', 'while read line; do echo "$#|$1|$TEXT"; done', 'say', '{text}']
        parameter.text.env = 'TEXT'"#,
    );
    project.write("in", "x\n");
    assert_eq!(
        project.graph(&["test", "g.toml", "--input", "in"]).succeeded(),
        "out 1|a  b; $(echo c)|a  b; $(echo c)\n"
    );
}
