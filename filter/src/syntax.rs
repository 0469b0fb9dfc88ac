//! A filter's syntax tree. Chains of operators are flat lists, so only nesting makes the tree deep.

use crate::Value;
use crate::like::Like;

/// One node of the tree.
#[derive(Clone, Debug)]
pub enum Expr {
    /// `None` is NULL.
    Literal(Option<Value>),
    Field(Field),
    Topic,
    Priority,
    Publisher,
    Not(Box<Expr>),
    /// The parts joined by AND.
    All(Vec<Expr>),
    /// The parts joined by OR.
    Any(Vec<Expr>),
    Compare(Box<Expr>, Comparison, Box<Expr>),
    Between {
        value: Box<Expr>,
        low: Box<Expr>,
        high: Box<Expr>,
        negated: bool,
    },
    In(Box<Expr>, Vec<Expr>),
    Like(Box<Expr>, Like),
    IsNull(Box<Expr>),
    /// A first operand and the operations on it, which apply from left to right.
    Arithmetic(Box<Expr>, Vec<(Operator, Expr)>),
    /// The arguments are lat1, lon1, lat2 and lon2, in degrees.
    DistanceKm(Box<[Expr; 4]>),
    /// The arguments are a key and the number of partitions.
    Partition(Box<[Expr; 2]>),
}

impl Expr {
    /// Whether the expression could ever be TRUE or FALSE, as opposed to a number or text.
    pub fn may_be_condition(&self) -> bool {
        match self {
            Self::Literal(value) => matches!(value, None | Some(Value::Boolean(_))),
            Self::Topic | Self::Priority | Self::Publisher => false,
            Self::Arithmetic(..) | Self::DistanceKm(_) | Self::Partition(_) => false,
            _ => true,
        }
    }
}

/// A name in a filter. It means an attribute or, if there is no such attribute, a JSON field.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Field {
    /// The whole name as one string, such as `a.b[0]`.
    pub attribute: String,
    /// The same name as steps into the JSON payload.
    pub path: Vec<PathStep>,
}

/// One step into a JSON value: to an object's member, or to an array's item.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathStep {
    Key(String),
    Index(usize),
}

/// A comparison operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// An arithmetic operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}
