//! Reads an input's key and time, and finds the partition that it belongs to.
//!
//! Fields are read as filters read them, so a partition's filter and its engine agree on every key.

use std::sync::Arc;

use tidings_client::{Error, partition_of};
use tidings_filter::{FilterInput, KeyField};
use tidings_protocol::Limits;

use crate::plan::Plan;
use crate::samples::Input;
use crate::time::Time;

/// The most bytes in a key.
const MAX_KEY_BYTES: usize = 1024;
/// A shorter key cannot be a rounded integer, and so is not read a second time to find out.
const DIGITS_OF_LARGEST_INTEGER: usize = 19;

/// The value of an input's key field, as text. It is empty in a stage with no key.
pub type Key = Arc<str>;

/// A map whose cost does not grow with its size. Nothing depends on the order of its entries.
#[expect(clippy::disallowed_types, reason = "a stage may have millions of keys")]
pub type KeyMap<V> = std::collections::HashMap<Key, V>;

/// What an input's fields say.
#[derive(Clone, Debug)]
pub struct Reading {
    /// Whether the input belongs to this partition.
    pub is_own: bool,
    /// The key, or the reason for which the input is a dead letter. `Ok(None)` if the stage has no key.
    pub key: Result<Option<Key>, String>,
    /// The event time, if the stage has a field for it and the input is no dead letter.
    pub time: Option<Time>,
}

impl Reading {
    /// The reading of any input in a stage with one partition, no key and no event time.
    pub const PLAIN: Self = Self { is_own: true, key: Ok(None), time: None };
}

/// The parsed names of a stage's key and time.
#[derive(Default)]
pub struct Fields {
    key: Option<(String, KeyField)>,
    time: Option<(String, KeyField)>,
    partition: u32,
    partitions: u32,
}

impl Fields {
    pub fn new(plan: &Plan) -> Result<Self, Error> {
        let parse = |name: &Option<String>| {
            let Some(name) = name else { return Ok(None) };
            let field = KeyField::parse(name, &Limits::CEILING)
                .map_err(|error| Error::Invalid(format!("bad field {name:?}: {error}")))?;
            Ok::<_, Error>(Some((name.clone(), field)))
        };
        Ok(Self {
            key: parse(&plan.key)?,
            time: parse(&plan.time_field)?,
            partition: plan.partition,
            partitions: plan.partitions,
        })
    }

    pub fn read(&self, input: &Input) -> Reading {
        if self.key.is_none() && self.time.is_none() {
            return Reading { is_own: self.owns_by_stamp(input), ..Reading::PLAIN };
        }
        input.as_filter_input(|sample| self.read_fields(sample))
    }

    fn read_fields(&self, sample: &FilterInput<'_>) -> Reading {
        let value_of = |(name, field): &(String, KeyField), purpose: &str| {
            field.key_of(sample).ok_or_else(|| {
                format!(
                    "it has no {name:?} for its {purpose}, as an attribute or a plain value in JSON"
                )
            })
        };
        let key = self.key.as_ref().map(|field| value_of(field, "key")).transpose();
        let partition = match &key {
            Ok(Some(key)) => partition_of(key, self.partitions),
            _ => 0,
        };
        let key_and_time = key.and_then(|key| {
            if key.as_ref().is_some_and(|key| key.len() > MAX_KEY_BYTES) {
                return Err(format!("its key is over {MAX_KEY_BYTES} bytes"));
            }
            if key.as_ref().is_some_and(|key| key.len() >= DIGITS_OF_LARGEST_INTEGER)
                && self.key.as_ref().is_some_and(|(_, field)| field.is_rounded(sample))
            {
                return Err(
                    "its key is a number beyond ±2⁶³, which is rounded; send it as a string".into(),
                );
            }
            let Some(field) = &self.time else { return Ok((key, None)) };
            let time = value_of(field, "time")?.parse();
            Ok((key, Some(time.map_err(|problem| format!("in its {:?}, {problem}", field.0))?)))
        });
        Reading {
            is_own: partition == self.partition,
            time: key_and_time.as_ref().ok().and_then(|(_, time)| *time),
            key: key_and_time.map(|(key, _)| key.map(Key::from)),
        }
    }

    /// Whether an input of a stage with no key belongs to this partition. A best-effort sample has no
    /// stamp, and goes by its sequence number.
    fn owns_by_stamp(&self, input: &Input) -> bool {
        if self.partitions <= 1 || input.details.is_redriven {
            return true;
        }
        let sequence = input.details.publisher.map_or(0, |(_, sequence)| sequence);
        let number = input.details.stamp.map_or(sequence, |stamp| stamp.time().0);
        partition_of(&number.to_string(), self.partitions) == self.partition
    }
}
