//! The filter language: the JMS selector subset of SQL-92, with the additions in `docs/filters.md`.

mod budget;
mod eval;
mod json;
mod lexer;
mod like;
mod parser;
mod scalar;
mod subject;
mod syntax;

pub use subject::Subject;

use crate::{LimitError, Limits};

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
        limits.check_filter(text.len())?;
        parser::parse(lexer::tokens(text)?, limits).map(Self)
    }

    /// Whether the filter is TRUE of the sample, rather than FALSE or NULL.
    pub fn matches(&self, subject: &Subject<'_>) -> Result<bool, TooCostly> {
        let budget = budget::Budget::for_payload(subject.record.payload.len());
        let truth = eval::truth(&self.0, subject, &budget);
        if budget.has_run_out() { Err(TooCostly) } else { Ok(truth == Some(true)) }
    }
}
