//! One program of an agent's operators folder, and how a graph's values reach it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::options::{Options, Protocol};
use crate::parameter::{Parameter, ParameterType, Piece, Values, complete, fill, pieces};

/// What `NAME.toml` in an operators folder defines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// The program and its arguments, which may hold `{parameter}`.
    pub command: Vec<String>,
    /// The commands to use while those before them fail.
    pub fallbacks: Vec<Vec<String>>,
    /// The protocol that the programs speak. With `None`, the graph decides.
    pub protocol: Option<Protocol>,
    /// The environment variables that the programs always get.
    pub env: BTreeMap<String, String>,
    /// The parameters, by name.
    pub parameters: BTreeMap<String, Parameter>,
}

/// A definition with a graph's values filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Invocation {
    /// The main program and then its fallbacks, each with its arguments.
    pub paths: Vec<Vec<String>>,
    /// The variables to add to the programs' environment.
    pub environment: Vec<(String, String)>,
    /// The protocol that the programs speak.
    pub protocol: Protocol,
}

impl Definition {
    /// The commands for an operator with these values and options. The error says why the operator
    /// cannot use this definition.
    pub fn invoke(&self, given: &Values, options: &Options) -> Result<Invocation, String> {
        let protocol = self.protocol_for(options)?;
        let values = self.values(given).map_err(|problems| {
            Vec::from_iter(problems.into_iter().map(|(_, problem)| problem)).join("; ")
        })?;
        // An argument that needs an optional parameter with no value is left out.
        let filled = |command: &Vec<String>| {
            Vec::from_iter(command.iter().filter_map(|word| fill(&self.pieces(word), &values).ok()))
        };
        let mut environment = self.env.clone();
        for (name, parameter) in &self.parameters {
            if let (Some(variable), Some(value)) = (&parameter.env, values.get(name)) {
                environment.insert(variable.clone(), value.to_string());
            }
        }
        Ok(Invocation {
            paths: self.commands().map(filled).collect(),
            environment: environment.into_iter().collect(),
            protocol,
        })
    }

    /// The protocol for an operator with these options.
    pub(crate) fn protocol_for(&self, options: &Options) -> Result<Protocol, String> {
        if self.protocol.zip(options.protocol).is_some_and(|(ours, theirs)| ours != theirs) {
            return Err(
                "its definition speaks the other protocol; remove protocol from the graph".into()
            );
        }
        let protocol = self.protocol.or(options.protocol).unwrap_or_default();
        if options.checkpoint_every.is_some() && protocol != Protocol::Json {
            return Err("checkpoint-every needs a program with protocol = \"json\"".into());
        }
        let has_time = options.time.is_some() || !options.lateness.is_zero();
        if has_time && options.time_window.is_none() && protocol != Protocol::Json {
            return Err("time and lateness need a window in time, or the timers of a program with protocol = \"json\"".into());
        }
        Ok(protocol)
    }

    /// Checks a graph's values, and adds the defaults. Each error comes with its parameter's name.
    pub(crate) fn values(&self, given: &Values) -> Result<Values, Vec<(String, String)>> {
        let values = complete(&self.parameters, given)?;
        for command in self.commands() {
            for word in command.iter().take_while(|word| *word != "--") {
                if let Some(name) = self.parameter_that_makes_an_option(word, given, &values) {
                    let problem = format!(
                        "the parameter {name:?} begins an argument, so a value that starts with '-' \
                         would be taken for an option; give another value"
                    );
                    return Err(vec![(name.to_owned(), problem)]);
                }
            }
        }
        Ok(values)
    }

    /// The parameter whose free text, given by the graph, would make `word` start with `-`.
    fn parameter_that_makes_an_option<'a>(
        &self,
        word: &'a str,
        given: &Values,
        values: &Values,
    ) -> Option<&'a str> {
        let pieces = self.pieces(word);
        let Some(&Piece::Placeholder(name)) = pieces.first() else { return None };
        let is_free_text = |piece: &Piece<'_>| match *piece {
            Piece::Placeholder(name) => {
                let parameter = &self.parameters[name];
                parameter.kind == ParameterType::String
                    && parameter.choices.is_empty()
                    && given.contains_key(name)
            }
            Piece::Text(_) => false,
        };
        let is_option = fill(&pieces, values).is_ok_and(|word| word.starts_with('-'));
        (is_option && pieces.iter().any(is_free_text)).then_some(name)
    }

    /// The main command, and then the fallbacks.
    pub(crate) fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.command].into_iter().chain(&self.fallbacks)
    }

    /// Splits an argument at its placeholders.
    pub(crate) fn pieces<'a>(&self, word: &'a str) -> Vec<Piece<'a>> {
        pieces(word, |name| self.parameters.contains_key(name))
    }
}
