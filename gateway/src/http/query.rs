//! Parses the query parameters of an HTTP request, for the handlers.

use std::fmt::Display;

use tidings_client_core::Error;
use tidings_protocol::{Attributes, Value, spelling};

/// The parameters that no handler has taken yet. Any that is left at the end is an error.
pub struct Query<'a>(Vec<&'a (String, String)>);

impl<'a> Query<'a> {
    pub fn new(pairs: &'a [(String, String)]) -> Self {
        Self(pairs.iter().collect())
    }

    /// Takes every value of a parameter that may be repeated.
    pub fn take_all(&mut self, name: &str) -> Vec<&'a str> {
        self.0.extract_if(.., |(key, _)| key == name).map(|(_, value)| value.as_str()).collect()
    }

    /// Takes and parses a parameter that may be given at most once.
    pub fn take_one<T, E: Display>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&'a str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        match self.take_all(name)[..] {
            [] => Ok(None),
            [text] => parse(text).map(Some).map_err(|problem| bad_parameter(name, problem)),
            _ => Err(Error::Invalid(format!("{name} is given more than once"))),
        }
    }

    /// Takes a parameter that is `true`, `false`, or given with no value, which means true.
    pub fn take_flag(&mut self, name: &str) -> Result<bool, Error> {
        let parse =
            |text: &str| if text.is_empty() { Ok(true) } else { text.to_lowercase().parse() };
        Ok(self.take_one(name, parse)?.unwrap_or(false))
    }

    /// Takes every value of a parameter whose values have the form `NAME=VALUE`.
    pub fn take_named_values(&mut self, name: &str) -> Result<Vec<(String, Value)>, Error> {
        let parse = |text| spelling::named_value(text).map_err(|error| bad_parameter(name, error));
        self.take_all(name).into_iter().map(parse).collect()
    }

    /// Takes every `attribute`, and adds the request's `Content-Type` as one more.
    pub fn take_attributes(&mut self, content_type: Option<String>) -> Result<Attributes, Error> {
        let mut attributes = Attributes::default();
        if let Some(content_type) = content_type {
            attributes.insert(Attributes::CONTENT_TYPE, content_type);
        }
        for (name, value) in self.take_named_values("attribute")? {
            attributes.insert(name, value);
        }
        Ok(attributes)
    }

    /// Fails if there is any parameter.
    pub fn reject_all(self) -> Result<(), Error> {
        self.reject_unknown("access_token")
    }

    /// Fails if a parameter is left. `known` lists the valid names, for the error's text.
    pub fn reject_unknown(self, known: &str) -> Result<(), Error> {
        match self.0.first() {
            Some((key, _)) => {
                Err(Error::Invalid(format!("there is no parameter {key:?}, only {known}")))
            }
            None => Ok(()),
        }
    }
}

fn bad_parameter(name: &str, problem: impl Display) -> Error {
    Error::Invalid(format!("bad {name}: {problem}"))
}
