//! The filter language: the JMS selector subset of SQL-92, with the additions in `docs/filters.md`.

mod eval;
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

/// A parsed filter.
#[derive(Clone, Debug)]
pub struct Filter(syntax::Expr);

impl Filter {
    pub fn parse(text: &str, limits: &Limits) -> Result<Self, FilterError> {
        limits.check_filter(text.len())?;
        parser::parse(lexer::tokens(text)?, limits).map(Self)
    }

    /// Whether the filter is TRUE of the sample, rather than FALSE or NULL.
    pub fn matches(&self, subject: &Subject<'_>) -> bool {
        eval::truth(&self.0, subject) == Some(true)
    }
}
