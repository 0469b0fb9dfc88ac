//! Reads the key by which a shared group keeps related samples with one member.

use crate::budget::Budget;
use crate::scalar::Scalar;

use crate::syntax::Expr;
use crate::{FilterError, FilterInput, FilterLimits, eval, lexer, parser};

/// The attribute, JSON field or `$` property that holds a sample's key.
#[derive(Clone, Debug)]
pub struct KeyField(Expr);

impl KeyField {
    /// Parses a single name, such as `city`, `geo.city` or `$topic`.
    pub fn parse(text: &str, limits: impl Into<FilterLimits>) -> Result<Self, FilterError> {
        let limits = &limits.into();
        limits.check_bytes(text.len())?;
        parser::parse_name(lexer::tokens(text)?, limits).map(Self)
    }

    /// The sample's key as text. `None` if the field is missing, null, or a JSON array or object.
    pub fn key_of(&self, input: &FilterInput<'_>) -> Option<String> {
        let budget = Budget::for_payload(input.sample.payload.len());
        eval::value(&self.0, input, &budget).as_key().map(Into::into)
    }

    /// Whether the sample's key is a number too large to be read exactly, so that several keys share its text.
    pub fn is_rounded(&self, input: &FilterInput<'_>) -> bool {
        let budget = Budget::for_payload(input.sample.payload.len());
        matches!(eval::value(&self.0, input, &budget), Scalar::Float(value) if value.abs() >= i64::MAX as f64)
    }
}
