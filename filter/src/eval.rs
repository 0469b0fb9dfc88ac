//! Evaluates a filter's syntax tree on one sample, in SQL's three-valued logic.
//!
//! A result means nothing if the [`Budget`] of work has run out, which the caller must check.

use crate::FilterInput;
use crate::budget::Budget;
use crate::partition::partition_of;
use crate::scalar::Scalar;
use crate::syntax::{Comparison, Expr};

const EARTH_RADIUS_KM: f64 = 6371.0;

/// Evaluates `expr` as a condition. `None` is NULL, as is any value that is not a boolean.
pub fn truth(expr: &Expr, input: &FilterInput<'_>, budget: &Budget) -> Option<bool> {
    match value(expr, input, budget) {
        Scalar::Boolean(truth) => Some(truth),
        _ => None,
    }
}

/// Evaluates `expr`, and charges the work to `budget`.
pub fn value<'a>(expr: &'a Expr, input: &'a FilterInput<'_>, budget: &Budget) -> Scalar<'a> {
    budget.add_cpu_cost(own_cpu_cost_ns(expr));
    let evaluate = |expr: &'a Expr| value(expr, input, budget);
    // Comparing text may read all of it, so the budget is charged one step for every 16 bytes.
    let charged = |scalar: Scalar<'a>| match scalar {
        Scalar::Text(text) => budget.spend(text.len() / 16).map_or(Scalar::Null, |()| scalar),
        _ => scalar,
    };
    let truth = match expr {
        Expr::Literal(literal) => return literal.as_ref().map_or(Scalar::Null, Scalar::from),
        Expr::Field(field) => return charged(input.field(field, budget)),
        Expr::Topic => return Scalar::Text(input.sample.topic),
        Expr::Priority => return Scalar::Integer(input.sample.priority.into()),
        Expr::Publisher => return Scalar::Text(input.publisher()),
        Expr::Arithmetic(first, rest) => {
            return rest.iter().fold(evaluate(first), |left, (operator, right)| {
                left.combine(*operator, evaluate(right))
            });
        }
        Expr::DistanceKm(degrees) => {
            return distance_km(degrees.each_ref().map(evaluate))
                .map_or(Scalar::Null, Scalar::float);
        }
        Expr::Partition(arguments) => {
            let [key, count] = arguments.each_ref().map(evaluate);
            return partition(key, count, budget).map_or(Scalar::Null, Scalar::Integer);
        }
        Expr::Not(inner) => truth(inner, input, budget).map(|inner| !inner),
        Expr::All(parts) => {
            short_circuit(false, parts.iter().map(|part| truth(part, input, budget)))
        }
        Expr::Any(parts) => {
            short_circuit(true, parts.iter().map(|part| truth(part, input, budget)))
        }
        Expr::Compare(left, comparison, right) => {
            evaluate(left).compare(*comparison, evaluate(right))
        }
        Expr::Between { value, low, high, negated } => {
            let (with_low, with_high) = if *negated {
                (Comparison::Less, Comparison::Greater)
            } else {
                (Comparison::GreaterOrEqual, Comparison::LessOrEqual)
            };
            let value = evaluate(value);
            let ends =
                [value.compare(with_low, evaluate(low)), value.compare(with_high, evaluate(high))];
            short_circuit(*negated, ends)
        }
        Expr::In(value, list) => {
            let value = evaluate(value);
            short_circuit(
                true,
                list.iter().map(|item| charged(value).compare(Comparison::Equal, evaluate(item))),
            )
        }
        Expr::Like(value, pattern) => match evaluate(value) {
            Scalar::Null => None,
            Scalar::Text(text) => Some(pattern.matches(text, budget)),
            _ => Some(false),
        },
        Expr::IsNull(value) => Some(evaluate(value) == Scalar::Null),
    };
    truth.map_or(Scalar::Null, Scalar::Boolean)
}

/// About how many nanoseconds one node takes, apart from its operands and the bytes that it reads.
fn own_cpu_cost_ns(expr: &Expr) -> usize {
    match expr {
        Expr::Field(field) => 10 + 20 * field.path.len(),
        Expr::Like(_, pattern) => 10 + 10 * pattern.pieces(),
        Expr::DistanceKm(_) | Expr::Partition(_) => 80,
        _ => 8,
    }
}

/// Three-valued OR if `decisive` is true, and AND if it is false. Stops at the first part that
/// equals `decisive`. Otherwise a NULL part makes the result NULL.
fn short_circuit(decisive: bool, parts: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    let mut otherwise = Some(!decisive);
    for part in parts {
        match part {
            Some(truth) if truth == decisive => return part,
            Some(_) => {}
            None => otherwise = None,
        }
    }
    otherwise
}

/// The partition of `key`. A sample with no key is in partition 0, so that some reader gets it. `None`
/// unless `count` is a whole number above zero.
fn partition(key: Scalar<'_>, count: Scalar<'_>, budget: &Budget) -> Option<i64> {
    let Scalar::Integer(count) = count.as_number()? else { return None };
    let count = u32::try_from(count).ok().filter(|&count| count > 0)?;
    let Some(key) = key.as_key() else { return Some(0) };
    budget.add_cpu_cost(key.len());
    Some(partition_of(&key, count).into())
}

/// The great-circle distance, by the haversine formula. `None` unless all four are numbers.
fn distance_km(degrees: [Scalar<'_>; 4]) -> Option<f64> {
    let [lat1, lon1, lat2, lon2] = degrees.map(|angle| angle.as_float().map(f64::to_radians));
    let haversine = |angle: f64| (angle / 2.0).sin().powi(2);
    let chord = haversine(lat2? - lat1?) + lat1?.cos() * lat2?.cos() * haversine(lon2? - lon1?);
    Some(2.0 * EARTH_RADIUS_KM * chord.clamp(0.0, 1.0).sqrt().asin())
}
