//! Interprets the headers `Idempotency-Key`, `If-Match` and `If-None-Match`. An entity tag is a stamp.

use tidings_client_core::Error;
use tidings_protocol::Stamp;

use crate::KeyedHeaders;

/// The write's id. The standard puts it in quotes, which many clients leave out, and which are no part
/// of the id.
pub fn id(headers: &KeyedHeaders) -> Option<&str> {
    headers.idempotency_key.as_deref().map(unquote)
}

/// The stamp that a write expects, if it has a condition. `Some(None)` expects that there is none.
pub fn expected(headers: &KeyedHeaders) -> Result<Option<Option<Stamp>>, Error> {
    let problem = match (headers.if_match.as_deref(), headers.if_none_match.as_deref()) {
        (None, None) => return Ok(None),
        (None, Some("*")) => return Ok(Some(None)),
        (Some(_), Some(_)) => "a write takes only one of If-Match and If-None-Match".into(),
        (None, Some(_)) => "a write takes If-None-Match only with the value *".into(),
        (Some(tags), None) if tags == "*" || tags.contains(',') => {
            "a write takes If-Match only with one stamp or revision, as an ETag gives it".into()
        }
        (Some(tag), None) => match parse_tag(tag) {
            Ok(stamp) => return Ok(Some(Some(stamp))),
            Err(problem) => format!("bad If-Match: {problem}"),
        },
    };
    Err(Error::Invalid(problem))
}

/// Whether a header's list of entity tags, or its `*`, matches `revision`. A tag that is no stamp
/// matches nothing.
pub fn matches(tags: &str, revision: Stamp) -> bool {
    tags == "*" || tags.split(',').any(|tag| parse_tag(tag) == Ok(revision))
}

/// A proxy that compresses responses marks their tags as weak. Such a tag still names its revision.
fn parse_tag(tag: &str) -> Result<Stamp, String> {
    let tag = tag.trim();
    let stamp = unquote(tag.strip_prefix("W/").unwrap_or(tag)).parse::<Stamp>();
    stamp.map_err(|error| error.to_string())
}

fn unquote(text: &str) -> &str {
    text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text)
}
