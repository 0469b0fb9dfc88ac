//! A sample as filters see it.

use std::cell::OnceCell;

use super::budget::Budget;
use super::json::Content;
use super::scalar::Scalar;
use super::syntax::Field;
use crate::{Attributes, Batch, Record};

/// One sample under any number of filters. Its attributes and its JSON are parsed at most once,
/// and only if a filter needs them.
#[derive(Debug)]
pub struct Subject<'a> {
    pub(super) batch: &'a Batch,
    pub(super) record: Record<'a>,
    attributes: OnceCell<Attributes>,
    json: OnceCell<Content<'a>>,
    publisher: OnceCell<String>,
}

impl<'a> Subject<'a> {
    pub fn new(batch: &'a Batch, record: Record<'a>) -> Self {
        let (attributes, json, publisher) = Default::default();
        Self { batch, record, attributes, json, publisher }
    }

    pub fn topic(&self) -> &'a str {
        self.record.topic
    }

    pub fn record(&self) -> &Record<'a> {
        &self.record
    }

    pub(super) fn publisher(&self) -> &str {
        self.publisher.get_or_init(|| self.batch.publisher.to_string())
    }

    pub(super) fn field(&self, field: &Field, budget: &Budget) -> Scalar<'_> {
        let decode = || Attributes::decode(self.record.attributes).unwrap_or_default();
        if let Some(value) = self.attributes.get_or_init(decode).get(&field.attribute) {
            return value.into();
        }
        let json = self.json.get_or_init(|| Content::parse(self.record.payload));
        json.find(&field.path, budget).unwrap_or(Scalar::Null)
    }
}
