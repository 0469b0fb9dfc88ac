//! Reads the definition of an operator's program.

use super::mistake::Report;
use super::parameters::{check_variable, read_parameters};
use super::policies::PROTOCOLS;
use super::table::Table;
use super::tree::{Content, Node};
use super::values;
use crate::definition::Definition;
use crate::parameter::{ParameterType, Piece};

/// Programs that run one of their arguments as code, each with the letters of the flags that say so.
const INTERPRETERS: &[(&[&str], &[char])] = &[
    (&["sh", "bash", "dash", "zsh", "ksh", "fish", "python"], &['c']),
    (&["perl", "ruby", "node", "lua", "Rscript"], &['e', 'E']),
];

/// Whether a file is a graph, and not the definition of a program.
pub(super) fn is_graph(root: &Node) -> bool {
    !root.has("command") && ["source", "operator", "sink"].iter().any(|key| root.has(key))
}

pub(super) fn read_program(root: &Node, report: &Report) -> Option<Definition> {
    let mut table = Table::open("the definition", root, report)?;
    table.require("command", r#"["python3", "energy.py"]"#);
    let mut definition = Definition {
        command: table.get("command", command).unwrap_or_default(),
        fallbacks: table.list("fallbacks", command),
        protocol: table.get("protocol", values::choice(PROTOCOLS)),
        parameters: read_parameters(&mut table, true),
        ..Definition::default()
    };
    for (name, node) in table.entries("env") {
        let checked = |node: &Node| check_variable(name).and_then(|()| word(node));
        if let Some(value) = table.parsed("env", node, checked) {
            definition.env.insert(name.clone(), value);
        }
    }
    for (index, command) in definition.commands().enumerate() {
        if let Err(problem) = check_placeholders(&definition, command) {
            table.complain(if index == 0 { "command" } else { "fallbacks" }, problem);
        }
    }
    for (name, node) in table.entries("parameter") {
        let is_used = |word: &String| definition.pieces(word).contains(&Piece::Placeholder(name));
        let is_unused = definition.parameters.get(name).is_some_and(|it| it.env.is_none())
            && !definition.commands().flatten().any(is_used);
        if is_unused && !definition.command.is_empty() {
            let advice =
                format!("write {{{name}}} in command, or name a variable with env = \"…\"");
            report.add(&node.place, format!("the parameter {name:?} is never used; {advice}"));
        }
    }
    table.finish();
    Some(definition)
}

fn command(node: &Node) -> Result<Vec<String>, String> {
    let Content::List(words) = &node.content else {
        return Err(r#"a command is a list of words, which no shell reads, such as ["python3", "energy.py"]"#.into());
    };
    let words = words.iter().map(word).collect::<Result<Vec<_>, _>>()?;
    match words.first() {
        Some(program) if !program.is_empty() => Ok(words),
        _ => Err("a command begins with the name of a program".into()),
    }
}

fn word(node: &Node) -> Result<String, String> {
    let word = values::scalar(node)?.to_string();
    if word.contains('\0') { Err("it cannot hold a NUL character".into()) } else { Ok(word) }
}

/// Refuses placeholders through which a graph could choose what is run.
fn check_placeholders(definition: &Definition, command: &[String]) -> Result<(), String> {
    let placeholders = |word| {
        definition.pieces(word).into_iter().filter_map(|piece| match piece {
            Piece::Placeholder(name) => Some(name),
            Piece::Text(_) => None,
        })
    };
    if let Some(name) = command.first().and_then(|program| placeholders(program).next()) {
        return Err(format!(
            "{{{name}}} would let a graph choose the program; define one operator for each program"
        ));
    }
    let is_free_text = |name: &&str| {
        let parameter = &definition.parameters[*name];
        parameter.kind == ParameterType::String && parameter.choices.is_empty()
    };
    match script_of(command).and_then(|script| placeholders(script).find(is_free_text)) {
        Some(name) => Err(format!(
            "{{{name}}} is inside a script, where a graph's text would run as code; give the \
             parameter an env, or pass it as an argument after the script"
        )),
        None => Ok(()),
    }
}

/// The argument that a known interpreter runs as code, as in `sh -c SCRIPT`.
fn script_of(command: &[String]) -> Option<&str> {
    command.iter().enumerate().find_map(|(index, word)| {
        let program =
            word.rsplit('/').next()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let (_, letters) = INTERPRETERS.iter().find(|(names, _)| names.contains(&program))?;
        // Other flags may come first, with values, as in `bash -o pipefail -c SCRIPT`.
        let announces_script = |word: &String| match word.strip_prefix("--") {
            Some(name) => ["eval", "print", "command"].contains(&name),
            None => word.starts_with('-') && word.contains(*letters),
        };
        let mut rest = command[index + 1..].iter().skip_while(|word| !announces_script(word));
        rest.find(|word| !word.starts_with('-')).map(String::as_str)
    })
}
