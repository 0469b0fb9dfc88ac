//! The values that a filter computes with, and the rules by which they compare and combine.

use std::borrow::Cow;
use std::cmp::Ordering;

use crate::Value;
use crate::syntax::{Comparison, Operator};

/// A value during evaluation. Text is borrowed from the filter or the sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    /// Always finite.
    Float(f64),
    Text(&'a str),
    /// A JSON array or object. It is not NULL, and every comparison with it is FALSE.
    Compound,
}

impl<'a> From<&'a Value> for Scalar<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Boolean(value) => Self::Boolean(*value),
            Value::Integer(value) => Self::Integer(*value),
            Value::Float(value) => Self::float(*value),
            Value::Text(value) => Self::Text(value),
        }
    }
}

impl<'a> From<&'a serde_json::Value> for Scalar<'a> {
    fn from(value: &'a serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match value {
            Json::Null => Self::Null,
            Json::Bool(value) => Self::Boolean(*value),
            Json::Number(number) => match number.as_i64() {
                Some(value) => Self::Integer(value),
                None => number.as_f64().map_or(Self::Null, Self::float),
            },
            Json::String(value) => Self::Text(value),
            Json::Array(_) | Json::Object(_) => Self::Compound,
        }
    }
}

impl<'a> Scalar<'a> {
    /// The value as the text of a key. `None` for NULL, and for a JSON array or object.
    pub fn as_key(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Null | Self::Compound => None,
            Self::Boolean(value) => Some(value.to_string().into()),
            Self::Integer(value) => Some(value.to_string().into()),
            Self::Float(value) => Some(value.to_string().into()),
            Self::Text(value) => Some(value.into()),
        }
    }

    /// The float, or NULL if it is infinite or not a number.
    pub fn float(value: f64) -> Self {
        if value.is_finite() { Self::Float(value) } else { Self::Null }
    }

    /// The value as an `Integer` or `Float`. Text counts as the decimal number that it spells, if
    /// any.
    pub fn as_number(self) -> Option<Scalar<'static>> {
        match self {
            Self::Integer(value) => Some(Scalar::Integer(value)),
            Self::Float(value) => Some(Scalar::Float(value)),
            Self::Text(text) => text.parse().map(Scalar::Integer).ok().or_else(|| {
                text.parse().ok().filter(|value: &f64| value.is_finite()).map(Scalar::Float)
            }),
            _ => None,
        }
    }

    /// Like `as_number`, but as a float, which may round a large integer.
    pub fn as_float(self) -> Option<f64> {
        match self.as_number()? {
            Scalar::Integer(value) => Some(value as f64),
            Scalar::Float(value) => Some(value),
            _ => None,
        }
    }

    /// Compares two values. `None` is NULL. Values of unlike types are FALSE under every
    /// comparison.
    pub fn compare(self, comparison: Comparison, other: Self) -> Option<bool> {
        let ordering = match (self, other) {
            (Self::Null, _) | (_, Self::Null) => return None,
            (Self::Text(left), Self::Text(right)) => Some(left.cmp(right)),
            (Self::Boolean(left), Self::Boolean(right)) => {
                matches!(comparison, Comparison::Equal | Comparison::NotEqual)
                    .then(|| left.cmp(&right))
            }
            _ => self.order_as_numbers(other),
        };
        Some(ordering.is_some_and(match comparison {
            Comparison::Equal => Ordering::is_eq,
            Comparison::NotEqual => Ordering::is_ne,
            Comparison::Less => Ordering::is_lt,
            Comparison::LessOrEqual => Ordering::is_le,
            Comparison::Greater => Ordering::is_gt,
            Comparison::GreaterOrEqual => Ordering::is_ge,
        }))
    }

    /// Orders two numbers exactly, even integers that a float cannot hold. They are compared as floats
    /// first, and if rounding makes those equal, as 128-bit integers. `None` unless both are numbers.
    fn order_as_numbers(self, other: Self) -> Option<Ordering> {
        let exact = |number| match number {
            Scalar::Integer(value) => Some((value as f64, i128::from(value))),
            Scalar::Float(value) => Some((value, value as i128)),
            _ => None,
        };
        exact(self.as_number()?)?.partial_cmp(&exact(other.as_number()?)?)
    }

    /// Applies an arithmetic operator. The result is NULL unless both values are numbers, and on
    /// overflow and division by zero.
    pub fn combine(self, operator: Operator, other: Self) -> Self {
        let (Some(left), Some(right)) = (self.as_number(), other.as_number()) else {
            return Self::Null;
        };
        if let (Scalar::Integer(left), Scalar::Integer(right)) = (left, right) {
            let exact = match operator {
                Operator::Add => left.checked_add(right),
                Operator::Subtract => left.checked_sub(right),
                Operator::Multiply => left.checked_mul(right),
                Operator::Divide if left.checked_rem(right).is_some_and(|rest| rest != 0) => {
                    return Self::float(left as f64 / right as f64);
                }
                Operator::Divide => left.checked_div(right),
            };
            return exact.map_or(Self::Null, Self::Integer);
        }
        left.as_float().zip(right.as_float()).map_or(Self::Null, |(left, right)| {
            Self::float(match operator {
                Operator::Add => left + right,
                Operator::Subtract => left - right,
                Operator::Multiply => left * right,
                Operator::Divide => left / right,
            })
        })
    }
}
