//! Turns a PUT or DELETE of a key, a transaction, or the cancellation of a schedule into a keyed write.

use std::borrow::Cow;

use tidings_client_core::Error;
use tidings_protocol::keyed::{Action, Condition, Write, key_topic};
use tidings_protocol::{encode_attributes, spelling};

use super::publish::{HttpPublisher, Upload};
use super::query::Query;
use super::write_reply::WriteKind;
use super::{preconditions, transaction};
use crate::context::EndpointContext;
use crate::{KeyedHeaders, Rejection, WriteRoute};

/// Checks the request, and gives its write to `publisher`, which later responds.
pub fn start_write(
    route: WriteRoute,
    query: &[(String, String)],
    content_type: Option<String>,
    headers: &KeyedHeaders,
    upload: Upload,
    publisher: &mut HttpPublisher,
    cx: &mut EndpointContext<'_>,
) -> Result<(), Rejection> {
    let mut query = Query::new(query);
    let expected = preconditions::expected(headers)?;
    let on_key = |topic: String, action| Write {
        ids: Vec::new(),
        conditions: Vec::from_iter(
            expected.map(|expected| Condition { topic: topic.into(), expected }),
        ),
        actions: vec![action],
    };
    let payload = upload.payload.clone();
    let (kind, mut write) = match route {
        WriteRoute::Put(bucket, key) => {
            let topic = key_topic(&bucket, &key)?;
            let ttl = query.take_one("ttl", spelling::duration)?;
            let attributes = encode_attributes(&query.take_attributes(content_type)?, cx.limits())?;
            query.reject_unknown("attribute and ttl")?;
            let put = Action::Put {
                topic: topic.clone().into(),
                attributes: attributes.into(),
                value: Cow::Borrowed(&payload[..]),
                ttl,
            };
            (WriteKind::Put, on_key(topic, put))
        }
        WriteRoute::Delete(bucket, key) => {
            let topic = key_topic(&bucket, &key)?;
            query.reject_all()?;
            (WriteKind::Delete, on_key(topic.clone(), Action::Delete(topic.into())))
        }
        WriteRoute::Transaction if expected.is_some() => {
            let problem =
                "a transaction has its conditions in its body, not in If-Match or If-None-Match";
            return Err(Error::Invalid(problem.into()).into());
        }
        WriteRoute::Transaction => {
            query.reject_all()?;
            (WriteKind::Transaction, transaction::parse(&payload, cx.limits())?)
        }
        WriteRoute::CancelSchedule(_) if expected.is_some() => {
            let problem =
                "a schedule has no revision, so it takes neither If-Match nor If-None-Match";
            return Err(Error::Invalid(problem.into()).into());
        }
        WriteRoute::CancelSchedule(name) => {
            query.reject_all()?;
            let cancel = Action::Cancel { name, principal: cx.grant.principal().into() };
            (WriteKind::CancelSchedule, Write { actions: vec![cancel], ..Write::default() })
        }
    };
    write.ids.extend(preconditions::id(headers).map(Cow::Borrowed));
    publisher.write(&write, kind, upload, cx)
}
