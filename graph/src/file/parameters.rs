//! Reads the `[parameter.NAME]` tables of definitions and composites.

use std::collections::BTreeMap;

use super::table::Table;
use super::tree::Node;
use super::values;
use crate::parameter::{Parameter, ParameterType, ParameterValue};

const TYPES: &[(&str, ParameterType)] = &[
    ("string", ParameterType::String),
    ("integer", ParameterType::Integer),
    ("number", ParameterType::Number),
    ("boolean", ParameterType::Boolean),
];

/// Reads the parameters that a file declares. Only a program has an environment.
pub(super) fn read_parameters(
    file: &mut Table<'_>,
    has_environment: bool,
) -> BTreeMap<String, Parameter> {
    let mut parameters = BTreeMap::new();
    for (name, node) in file.entries("parameter") {
        file.parsed("parameter", node, |_| values::check_name(name));
        let Some(mut table) = Table::open(format!("the parameter {name:?}"), node, file.report())
        else {
            continue;
        };
        let default = table.get("default", values::scalar);
        let kind = table.get("type", values::choice(TYPES)).unwrap_or(match default {
            Some(ParameterValue::Boolean(_)) => ParameterType::Boolean,
            Some(ParameterValue::Integer(_)) => ParameterType::Integer,
            Some(ParameterValue::Number(_)) => ParameterType::Number,
            Some(ParameterValue::Text(_)) | None => ParameterType::String,
        });
        let parameter = Parameter {
            kind,
            required: table.get("required", values::boolean).unwrap_or(default.is_none()),
            default,
            choices: table.list("choices", values::scalar),
            env: if has_environment { table.get("env", variable) } else { None },
        };
        if parameter.required && parameter.default.is_some() {
            table
                .complain("required", "a required parameter has no default; remove one of the two");
        }
        if let Some(Err(problem)) = parameter.default.as_ref().map(|value| parameter.check(value)) {
            table.complain("default", format!("its default {problem}"));
        }
        if let Some(problem) =
            parameter.choices.iter().find_map(|value| parameter.check(value).err())
        {
            table.complain("choices", format!("each choice {problem}"));
        }
        table.finish();
        parameters.insert(name.clone(), parameter);
    }
    parameters
}

fn variable(node: &Node) -> Result<String, String> {
    let name = values::text(node)?;
    check_variable(&name).map(|()| name)
}

/// Checks the name of an environment variable.
pub(super) fn check_variable(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(format!("{name:?} cannot name an environment variable; write it as in MIN_MAGNITUDE"))
}
