//! The definitions of an operators folder, and what a graph can and cannot make them run.

use std::path::Path;

use super::{assert_refused, read, with_operator};
use crate::{Invocation, Protocol, read_definition};

const DEFINITION: &str = r#"command = ["prog", "--field={field}", "{text}", "--limit={limit}", "{a: {{text}}} ${text}"]
fallbacks = [["rough", "--", "{text}"]]
protocol = "json"
env = { MODE = 1 }
[parameter.field]
default = "x"
choices = ["x", "y"]
[parameter.text]
env = "TEXT"
[parameter.limit]
type = "integer"
required = false
"#;

fn invoke(parameters: &str) -> Invocation {
    let text = with_operator(&format!("in = 's'\nparameters = {parameters}"));
    let graph = read(&[("g.toml", &text), ("ops/p.toml", DEFINITION)]).unwrap();
    let definition = read_definition(Path::new("p.toml"), DEFINITION.as_bytes()).unwrap().unwrap();
    definition.invoke(&graph.operators[0].parameters, &graph.operators[0].options).unwrap()
}

#[test]
fn a_value_is_one_argument_and_is_never_expanded() {
    let text = "a b; $(rm x) {field}";
    let invocation = invoke(&format!("{{ text = '{text}' }}"));
    assert_eq!(
        invocation.paths,
        [vec!["prog", "--field=x", text, "{a: {text}} ${text}"], vec!["rough", "--", text]]
    );
    assert_eq!(invocation.environment, [("MODE".into(), "1".into()), ("TEXT".into(), text.into())]);
    assert_eq!(invocation.protocol, Protocol::Json);
    assert_eq!(invoke("{ text = '', limit = -3 }").paths[0][2..4], ["", "--limit=-3"]);
}

#[test]
fn a_graph_is_held_to_the_definition() {
    for (keys, line, cause) in [
        ("", 6, r#""text" is required"#),
        (
            "parameters = { text = 'a', limt = 1 }",
            9,
            r#"unknown parameter "limt"; did you mean "limit"?"#,
        ),
        ("parameters = { text = 'a', limit = '1' }", 9, "must be a whole number"),
        ("parameters = { text = 'a', field = 'z' }", 9, "must be one of x, y"),
        ("parameters = { text = '--output=x' }", 9, "taken for an option"),
        ("parameters = { text = \"a\\u0000\" }", 9, "NUL"),
        ("protocol = 'lines'\nparameters.text = 'a'", 9, "the other protocol"),
    ] {
        let text = with_operator(&format!("in = 's'\n{keys}"));
        assert_refused(
            &[("g.toml", &text), ("ops/p.toml", DEFINITION)],
            &format!("g.toml:{line}"),
            cause,
        );
    }
    let text = with_operator("in = 's'\ncheckpoint-every = '1s'");
    assert_refused(
        &[("g.toml", &text), ("ops/p.toml", "command = ['cat']")],
        "g.toml:9",
        "needs a program with",
    );
    assert_refused(
        &[("g.toml", &text), ("ops/pp.toml", "")],
        "g.toml:7",
        r#"unknown operator "p"; did you mean "pp"?"#,
    );
}

#[test]
fn a_mistake_in_a_definition_is_named_on_its_line() {
    for (definition, line, cause) in [
        ("", 1, "command is missing"),
        ("command = 'python3 x.py'", 1, "a list of words"),
        ("comand = ['cat']", 1, r#"did you mean "command"?"#),
        ("command = ['cat']\nfallbacks = ['cat']", 2, "a list of words"),
        ("command = ['./{x}']\nparameter.x.default = 'a'", 1, "choose the program"),
        ("command = ['sh', '-ec', 'echo {x}']\nparameter.x.default = 'a'", 1, "inside a script"),
        (
            "command = ['env', 'python3', '-u', '-c', '{x}']\nparameter.x.default = 'a'",
            1,
            "inside a script",
        ),
        (
            "command = ['bash', '-euo', 'pipefail', '-c', 'echo {x}']\nparameter.x.default = 'a'",
            1,
            "inside a script",
        ),
        ("command = ['node', '--eval', '{x}']\nparameter.x.default = 'a'", 1, "inside a script"),
        ("command = ['cat', '{y}']\n[parameter.x]\ndefault = 1", 2, "never used"),
        (
            "command = ['cat', '{x}']\n[parameter.x]\ntype = 'integer'\ndefault = 1.5",
            4,
            "whole number",
        ),
        (
            "command = ['cat']\n[parameter.x]\ndefault = 1\nrequired = true\nenv = 'X'",
            4,
            "has no default",
        ),
        ("command = ['cat']\nenv = { 'A=B' = 1 }", 2, "environment variable"),
    ] {
        let files = [("g.toml", &*with_operator("in = 's'")), ("ops/p.toml", definition)];
        let message = read(&files).unwrap_err();
        assert!(
            message.contains(&format!("ops/p.toml:{line}: ")) && message.contains(cause),
            "{message}"
        );
    }
}
