//! `tidings agent`, and the commands that apply, list, reset and delete graphs.

mod admission;
mod changes;
mod lifecycle;
mod load;
mod recovery;

use std::fs;
use std::path::Path;

use tidings_graph::documents::{GraphStatus, OperatorStatus, Role};

use crate::rig::{Cluster, Process, ProcessOutput, numbered_lines, wait_for};

/// The operators of every agent, each with its script and the rest of its definition. Each program
/// first adds its process id to a file that has its stage's name.
const OPERATORS: [(&str, &str, &str); 5] = [
    (
        "add",
        "while read n; do echo $((n + AMOUNT)); done",
        "[parameter.amount]\ndefault = 0\nenv = 'AMOUNT'",
    ),
    ("slow", "while read n; do /bin/sleep 0.02; echo $n; done", ""),
    ("stuck", "read n; /bin/sleep 600 & echo $! >> \"$TIDINGS_STAGE\"; wait", ""),
    ("length", "set -f; IFS=,; while read -r list; do set -- $list; echo $#; done", ""),
    ("broken", "exit 1", ""),
];

/// A cluster with an operators folder.
struct Site {
    cluster: Cluster,
}

impl Site {
    fn start(brokers: u8) -> Self {
        Self::on(Cluster::start(brokers))
    }

    fn on(cluster: Cluster) -> Self {
        let folder = cluster.home.path().join("defined");
        fs::create_dir(&folder).unwrap();
        fs::create_dir(cluster.home.path().join("empty")).unwrap();
        for (name, script, rest) in OPERATORS {
            let script = format!("echo $$ >> \"$TIDINGS_STAGE\"\n{script}\n");
            fs::write(folder.join(format!("{name}.sh")), script).unwrap();
            let definition = format!("command = ['/bin/sh', '{name}.sh']\n{rest}\n");
            fs::write(folder.join(format!("{name}.toml")), definition).unwrap();
        }
        Self { cluster }
    }

    /// Starts an agent on one of the folders `defined` and `empty`, and does not wait for it.
    fn spawn_agent(&self, folder: &str, flags: &[&str]) -> Process {
        self.cluster.spawn(&[&["agent", "--operators", &self.cluster.file(folder)], flags].concat())
    }

    /// Starts an agent that has one processor.
    fn agent(&self, name: &str) -> Process {
        self.spawn_agent("defined", &["--cpus", "1", "--name", name]).wait_for_stderr("is ready")
    }

    /// Starts to apply a graph that reads `in/#`, and whose sink `out` is fed by the operator `last`.
    fn spawn_apply(&self, name: &str, operators: &str, last: &str, flags: &[&str]) -> Process {
        let rates = if operators.contains("source.in.rates") { "" } else { "source.in.rates = 10" };
        let sink = format!("sink.out = {{ in = '{last}', topic = 'out' }}");
        let text = ["source.in.topics = 'in/#'", rates, operators, &sink].join("\n");
        let file = self.cluster.file(&format!("{name}.toml"));
        fs::write(&file, text).unwrap();
        self.cluster.spawn(&[&["graph", "apply", &file], flags].concat())
    }

    /// Applies the graph `g`. Its source has 10 samples a second, unless `operators` gives other rates.
    fn apply(&self, operators: &str, last: &str, flags: &[&str]) -> ProcessOutput {
        self.spawn_apply("g", operators, last, flags).wait()
    }

    fn statuses(&self) -> Vec<GraphStatus> {
        serde_json::from_value(self.cluster.json(&["graph", "list"])).unwrap()
    }

    fn status(&self) -> GraphStatus {
        self.statuses().into_iter().find(|status| status.name == "g").unwrap()
    }

    /// Waits until `condition` is true of the graph `g`, and returns that status.
    fn await_status(&self, what: &str, condition: impl Fn(&GraphStatus) -> bool) -> GraphStatus {
        let mut status = GraphStatus::default();
        wait_for(what, || {
            std::thread::sleep(std::time::Duration::from_millis(50));
            status = self.status();
            condition(&status)
        });
        status
    }

    fn publish(&self, numbers: std::ops::Range<u32>) {
        self.cluster.publish("in/a", &numbered_lines(numbers), &[]);
    }

    /// Starts to publish the numbers below `count`, at `rate` a second.
    fn feed(&self, count: u32, rate: u32) -> Process {
        let publisher =
            self.cluster.spawn(&["pub", "in/a", "--lines", "--rate", &rate.to_string()]);
        publisher.write_stdin(numbered_lines(0..count).as_bytes())
    }

    /// Waits for `count` outputs, and returns all that there are, in order of size.
    fn await_outputs(&self, count: usize) -> Vec<u32> {
        self.cluster.run_line(&format!("sub out --since start --count {count} --timeout 60s"));
        let stored = self.cluster.replay("out", &[]);
        let mut outputs = Vec::from_iter(stored.lines().map(|line| line.parse::<u32>().unwrap()));
        outputs.sort_unstable();
        outputs
    }

    /// The processes that a stage has had.
    fn processes(&self, stage: &str) -> Vec<String> {
        let ids = fs::read_to_string(self.cluster.file(&format!("defined/{stage}")));
        ids.unwrap_or_default().lines().map(str::to_owned).collect()
    }

    /// The stages of the graph `g` that the cluster keeps.
    fn stages(&self) -> Vec<String> {
        let all = self.cluster.json(&["subscriptions", "list"]);
        let names = all.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
        names.filter(|name| name.starts_with("g.")).map(str::to_owned).collect()
    }
}

/// The agents whose copies of the operator have this role.
fn agents_in(operator: &OperatorStatus, role: Role) -> Vec<&str> {
    let copies = operator.copies.iter().filter(|copy| copy.role == role);
    copies.map(|copy| copy.agent.as_str()).collect()
}

/// A process that has ended counts as gone, even if nobody has collected its status.
fn is_alive(process: &str) -> bool {
    let stat = fs::read_to_string(Path::new("/proc").join(process).join("stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}
