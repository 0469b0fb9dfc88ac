//! Graphs that are used as operators.

use super::{assert_refused, names, read, with_operator};
use crate::{Edge, limits};

/// A composite with two sources and two sinks.
const SPLIT: &str = "[parameter.least]\n[parameter.copies]\ndefault = 1
[source.left]\n[source.right]\nfilter = 'ok'
[operator.big]\nuse = 'q'\nin = ['left', 'right']\nfilter = 'mag >= {least}'\nreplicas = '{copies}'
[sink.big]\nin = 'big'\n[sink.all]\nin = 'left'\n";

/// A composite whose one operator uses `name`.
fn wrapper(name: &str) -> String {
    format!("[source.i]\n[operator.w]\nuse = '{name}'\nin = 'i'\n[sink.o]\nin = 'w'\n")
}

fn using_split(keys: &str) -> String {
    with_operator(keys).replace("in = 'a'", "in = ['a.big', 'a.all']")
}

#[test]
fn a_composite_is_flattened_with_its_parameters_and_ports() {
    let user = using_split(
        "in = [{ from = 's', to = 'left' }, 'right']\nparameters = { least = 2.5, copies = 3 }\nlabels = { gpu = 'yes' }
        [source.right]\ntopics = 'r'",
    );
    let graph = read(&[("g.toml", &user), ("p.toml", SPLIT)]).unwrap();
    assert_eq!(names(&graph), ["a.from:right", "a.big", "to:out"]);
    assert_eq!(graph.operators[0].options.filter.as_deref(), Some("ok"));
    let big = &graph.operators[1];
    assert_eq!(big.inputs, [Edge::new("s"), Edge::new("a.from:right")]);
    assert_eq!((big.options.filter.as_deref(), big.replicas), (Some("mag >= 2.5"), 3));
    assert_eq!(big.labels["gpu"], "yes");
    assert_eq!(graph.sinks[0].inputs, [Edge::new("a.big"), Edge::new("to:out")]);
}

#[test]
fn composites_nest_and_keep_the_policies_of_the_edges_that_lead_in() {
    let user = with_operator("in = { from = 's', deadline = '1s' }\nreplicas = 2");
    let files = [
        ("g.toml", user.as_str()),
        ("p.toml", &wrapper("inner")),
        ("ops/inner.toml", &wrapper("cat")),
        ("ops/cat.toml", "command = ['cat']"),
    ];
    let graph = read(&files).unwrap();
    assert_eq!(names(&graph), ["a.w.w"]);
    assert_eq!(
        (graph.operators[0].replicas, graph.operators[0].inputs[0].deadline.is_some()),
        (2, true)
    );
}

#[test]
fn a_graph_may_be_named_after_its_operator() {
    let text = with_operator("in = 's'").replace("'p'", "'g'");
    assert_eq!(
        names(&read(&[("g.toml", &text), ("ops/g.toml", "command = ['cat']")]).unwrap()),
        ["a"]
    );
    assert_refused(&[("g.toml", &text)], "g.toml:7", "g.toml -> g.toml");
}

#[test]
fn recursion_is_refused_with_its_chain() {
    let user = with_operator("in = 's'");
    let files = [("g.toml", user.as_str()), ("p.toml", &wrapper("q")), ("q.toml", &wrapper("p"))];
    assert_refused(&files, "q.toml:3", "g.toml -> p.toml -> q.toml -> p.toml");
}

#[test]
fn a_wrong_use_of_a_composite_is_named_on_its_line() {
    let both = "in = [{ from = 's', to = 'left' }, { from = 's', to = 'right' }]";
    let valid = format!("{both}\nparameters.least = 1");
    for (text, place, cause) in [
        (using_split(both), "g.toml:6", r#""least" is required"#),
        (
            using_split(&format!("{valid}\nparameters.copys = 1")),
            "g.toml:10",
            r#"did you mean "copies"?"#,
        ),
        (using_split(&format!("{valid}\nparameters.copies = 9")), "p.toml:11", "from 1 to 8"),
        (using_split(&format!("{valid}\nkey = 'k'")), "g.toml:10", "takes no key"),
        (using_split("in = 's'\nparameters.least = 1"), "g.toml:8", "say which one"),
        (
            using_split(&valid.replace("'right'", "'rite'")),
            "g.toml:8",
            "unknown source of the composite",
        ),
        (
            using_split("in = { from = 's', to = 'left' }\nparameters.least = 1"),
            "g.toml:8",
            "nothing feeds",
        ),
        (with_operator(&valid), "g.toml:4", "has the sinks all, big"),
        (
            with_operator(&valid).replace("in = 'a'", "in = 'a.big'"),
            "g.toml:6",
            r#""all" of "a" feeds nothing"#,
        ),
    ] {
        assert_refused(&[("g.toml", &text), ("p.toml", SPLIT)], place, cause);
    }
}

#[test]
fn composites_cannot_multiply_past_the_limits() {
    let read_nested = |depth: usize, level: &dyn Fn(&str) -> String| {
        let mut files =
            vec![("g.toml".to_owned(), with_operator("in = 's'").replace("'p'", "'c1'"))];
        files.extend((1..=depth).map(|n| (format!("c{n}.toml"), level(&format!("c{}", n + 1)))));
        read(&Vec::from_iter(files.iter().map(|(path, text)| (path.as_str(), text.as_str()))))
    };
    assert!(read_nested(limits::NESTING, &wrapper).is_ok());
    assert!(read_nested(limits::NESTING + 1, &wrapper).unwrap_err().contains("at most 16 deep"));
    let fourfold = |name: &str| {
        let operators =
            ["a", "b", "c", "d"].map(|it| format!("[operator.{it}]\nuse = '{name}'\nin = 'i'\n"));
        format!("[source.i]\n{}[sink.o]\nin = ['a', 'b', 'c', 'd']\n", operators.concat())
    };
    assert!(read_nested(limits::NESTING, &fourfold).unwrap_err().contains("at most 1024"));
}
