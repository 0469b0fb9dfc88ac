//! The filter language: the JMS selector subset of SQL-92, with the additions in `docs/filters.md`.

mod budget;
mod eval;
mod guard;
mod index;
mod intervals;
mod json;
mod lexer;
mod like;
mod parser;
mod scalar;
mod subject;
mod syntax;

pub use index::FilterIndex;
pub use subject::Subject;

use self::lexer::Token;
use self::scalar::Scalar;
use crate::{LimitError, Limits, Params, Value};

/// A filter that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FilterError {
    /// `column` counts characters from 1.
    #[error("at column {column}: {problem}")]
    Syntax { column: usize, problem: String },
    #[error(transparent)]
    Limit(#[from] LimitError),
}

impl FilterError {
    fn at(column: usize, problem: impl Into<String>) -> Self {
        Self::Syntax { column, problem: problem.into() }
    }
}

/// A filter gave up on a sample, so whether it matches is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the filter is too costly: on one sample it would read more than 1 MiB and eight times the payload"
)]
pub struct TooCostly;

/// A parsed filter.
#[derive(Clone, Debug)]
pub struct Filter(syntax::Expr);

impl Filter {
    pub fn parse(text: &str, limits: &Limits) -> Result<Self, FilterError> {
        Self::bind(text, &Params::new(), limits)
    }

    /// Parses it with a value in the place of each `:parameter`. No value is ever read as syntax.
    pub fn bind(text: &str, params: &Params, limits: &Limits) -> Result<Self, FilterError> {
        limits.check_filter(text.len())?;
        let (mut tokens, mut bytes) = (lexer::tokens(text)?, text.len());
        for (column, token) in &mut tokens {
            let Token::Parameter(name) = token else { continue };
            let unbound =
                || FilterError::at(*column, format!("only a channel gives :{name:.40} a value"));
            *token = match params.get(name).ok_or_else(unbound)? {
                Value::Text(value) => {
                    bytes += value.len();
                    limits.check_filter(bytes)?;
                    Token::Text(value.clone())
                }
                value => Token::Value(value.clone()),
            };
        }
        parser::parse(tokens, limits).map(Self)
    }

    /// The names of the text's parameters.
    pub fn parameters(text: &str) -> Result<Vec<String>, FilterError> {
        let name = |(_, token)| if let Token::Parameter(name) = token { Some(name) } else { None };
        Ok(lexer::tokens(text)?.into_iter().filter_map(name).collect())
    }

    /// Whether the filter is TRUE of the sample, rather than FALSE or NULL.
    pub fn matches(&self, subject: &Subject<'_>) -> Result<bool, TooCostly> {
        let budget = budget::Budget::for_payload(subject.record.payload.len());
        let truth = eval::truth(&self.0, subject, &budget);
        if budget.has_run_out() { Err(TooCostly) } else { Ok(truth == Some(true)) }
    }
}

/// The name by whose value a shared group keeps samples together.
#[derive(Clone, Debug)]
pub struct KeyField(syntax::Expr);

impl KeyField {
    pub fn parse(text: &str, limits: &Limits) -> Result<Self, FilterError> {
        limits.check_filter(text.len())?;
        parser::parse_name(lexer::tokens(text)?, limits).map(Self)
    }

    /// The sample's key. `None` if it has no such value, or that is a JSON array or object.
    pub fn of(&self, subject: &Subject<'_>) -> Option<String> {
        let budget = budget::Budget::for_payload(subject.record.payload.len());
        match eval::value(&self.0, subject, &budget) {
            Scalar::Null | Scalar::Compound => None,
            Scalar::Boolean(value) => Some(value.to_string()),
            Scalar::Integer(value) => Some(value.to_string()),
            Scalar::Float(value) => Some(value.to_string()),
            Scalar::Text(value) => Some(value.to_owned()),
        }
    }
}
