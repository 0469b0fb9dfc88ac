//! Fuzzes graph files. The input is a graph, a composite and an operator's definition, with a NUL after each
//! of the first two.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tidings_graph::{Graph, read_definition, read_graph};

const PATHS: [&str; 3] = ["g.toml", "part.toml", "operators/sum.toml"];

const GRAPH: &str = r#"name = "shop"
completeness = 0.6
[source.orders]
topics = ["orders/#"]
filter = "amount > 0"
rates = [{ per-second = 4, share = 0.8 }, { per-second = 8, share = 0.2 }]
[operator.clean]
use = "part"
in = [{ from = "orders", to = "raw", deadline = "2s", fallback = "slow" }]
parameters = { least = 3 }
[operator.totals]
use = "sum"
in = ["clean.good", "orders"]
key = "customer"
slide = "1m/10s"
time = "at"
processing-cap = "50ms"
default = { total = 0 }
queue = { size = 10, when-full = "drop-oldest" }
[sink.out]
in = ["totals", "orders"]
topic = "totals/{customer}"
priority = 7
"#;

const COMPOSITE: &str = r#"parameter.least.type = "number"
source.raw.filter = "ok"
operator.big = { use = "sum", in = "raw", filter = "amount >= {least}", sla = "1s" }
sink.good.in = "big"
"#;

const DEFINITION: &str = r#"command = ["python3", "sum.py", "{field}"]
fallbacks = [["cat"]]
parameter.field = { default = "amount", env = "FIELD" }
"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let files = [GRAPH, COMPOSITE, DEFINITION].join("\0");
    vec![files.replace('\n', "\r\n").into_bytes(), files.into_bytes()]
}

/// Returns whether the graph is valid. If not, asserts that each mistake is on a line of its file. If so,
/// asserts that the graph is sorted, can be stored, and can be run.
pub fn try_input(input: &[u8]) -> bool {
    let texts = input.splitn(PATHS.len(), |&byte| byte == 0).map(<[u8]>::to_vec);
    let mut files = BTreeMap::from_iter(PATHS.map(PathBuf::from).into_iter().zip(texts));
    let graph = match read_graph(Path::new(PATHS[0]), Some(Path::new("operators")), &mut files) {
        Ok(graph) => graph,
        Err(mistakes) => {
            for mistake in mistakes.list {
                let lines = files[Path::new(&mistake.file)].split(|&byte| byte == b'\n').count();
                assert!(mistake.line.is_some_and(|line| (1..=lines).contains(&line)), "{mistake}");
            }
            return false;
        }
    };
    let mut earlier = BTreeSet::from_iter(graph.sources.iter().map(|source| &source.name));
    for operator in &graph.operators {
        assert!(
            !operator.inputs.is_empty()
                && operator.inputs.iter().all(|edge| earlier.contains(&edge.from))
        );
        assert!(earlier.insert(&operator.name), "{} is there twice", operator.name);
        if operator.uses.is_some() {
            let path = Path::new(PATHS[2]);
            let definition = read_definition(path, &files[path])
                .expect("it was checked")
                .expect("it is a program");
            let invocation =
                definition.invoke(&operator.parameters, &operator.options).expect("it was checked");
            assert!(
                invocation.paths[0].len() <= definition.command.len(),
                "a value added an argument"
            );
        }
    }
    for sink in &graph.sinks {
        assert!(
            !sink.inputs.is_empty()
                && sink.inputs.iter().all(|edge| graph.operator(&edge.from).is_some())
        );
    }
    let stored = serde_json::to_vec(&graph).expect("a graph can be stored");
    assert_eq!(serde_json::from_slice::<Graph>(&stored).expect("and read again"), graph);
    true
}
