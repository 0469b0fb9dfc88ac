//! The environment in which `sub --exec` tells its command about a sample.

use std::collections::BTreeMap;
use std::io::Write;

use tempfile::NamedTempFile;
use tidings_client::{Attributes, Sample};
use tokio::process::Command;

use crate::failure::{Failure, Outcome};
use crate::output::note;

/// Starts the name of each attribute's own variable.
const ATTRIBUTE_PREFIX: &str = "TIDINGS_ATTRIBUTE_";
/// Those variables take at most this much together, since the system limits an environment's size.
const MAX_VARIABLES_BYTES: usize = 64 << 10;
/// Longer JSON goes in a file, since the system also limits each variable.
const MAX_JSON_BYTES: usize = 100 << 10;

/// Adds the sample's facts and attributes to the command's environment. Returns the file that holds the
/// attributes if they are too large for that, which must outlive the command.
pub fn describe_sample(command: &mut Command, sample: &Sample) -> Outcome<Option<NamedTempFile>> {
    command.env("TIDINGS_TOPIC", sample.topic());
    let facts = [
        ("TIDINGS_STAMP", sample.stamp().map(|stamp| stamp.to_string())),
        ("TIDINGS_ATTEMPT", sample.attempt().map(|attempt| attempt.to_string())),
        ("TIDINGS_FENCE", sample.fence().map(|fence| fence.to_string())),
        ("TIDINGS_STANDBY", sample.is_standby().then(|| "1".into())),
    ];
    command.envs(facts.map(|(name, value)| (name, value.unwrap_or_default())));

    // If another `sub --exec` runs this one, its sample's attributes must not pass for this sample's.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"TIDINGS_ATTRIBUTE") {
            command.env_remove(name);
        }
    }
    let attributes = sample.attributes();
    let (variables, left_out) = attribute_variables(&attributes);
    command.envs(variables);
    if !left_out.is_empty() {
        note(format_args!(
            "warning: on {:?}, the attributes {left_out:?} cannot have variables of their own; read them from the JSON",
            sample.topic()
        ));
    }
    let object = attributes.iter().map(|(name, value)| (name.to_owned(), value.into()));
    let json = serde_json::Value::Object(object.collect()).to_string();
    if json.len() <= MAX_JSON_BYTES {
        command.env("TIDINGS_ATTRIBUTES", json);
        return Ok(None);
    }
    let written = NamedTempFile::new().and_then(|mut file| {
        file.write_all(json.as_bytes())?;
        Ok(file)
    });
    let file = written.map_err(|error| Failure::failed(error).at("a file for large attributes"))?;
    command.env("TIDINGS_ATTRIBUTES_FILE", file.path());
    Ok(Some(file))
}

/// A variable for each attribute, and the names of the attributes that can have none: those with NUL in
/// their text, those that would share a variable, and those that do not fit.
fn attribute_variables(attributes: &Attributes) -> (Vec<(String, String)>, Vec<&str>) {
    let mut by_variable: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (name, value) in attributes.iter() {
        let spell = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' };
        let variable = ATTRIBUTE_PREFIX.chars().chain(name.chars().map(spell)).collect();
        let as_json = || serde_json::Value::from(value).to_string();
        let text = attributes.text(name).map_or_else(as_json, str::to_owned);
        by_variable.entry(variable).or_default().push((name, text));
    }
    let mut variables = Vec::new();
    let mut left_out = Vec::new();
    let mut bytes = 0;
    for (variable, claims) in by_variable {
        if let [(_, text)] = &claims[..]
            && !text.contains('\0')
            && bytes + variable.len() + text.len() <= MAX_VARIABLES_BYTES
        {
            bytes += variable.len() + text.len();
            variables.push((variable, text.clone()));
        } else {
            left_out.extend(claims.iter().map(|&(name, _)| name));
        }
    }
    (variables, left_out)
}
