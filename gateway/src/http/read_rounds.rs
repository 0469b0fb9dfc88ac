//! What each read route asks of the lanes, and how it makes its reply from their responses.

use std::ops::RangeInclusive;
use std::str::FromStr;

use bytes::Bytes;
use serde_json::json;
use tidings_client_core::{Conflict, Error, unexpected_response};
use tidings_protocol::keyed::{
    ReadQuery, ReadResponse, ScheduleInfo, StoredValue, key_topic, split_key_topic,
};
use tidings_protocol::{Attributes, LaneId, decode_attributes};

use super::graphs::GraphReading;
use super::preconditions;
use super::query::Query;
use crate::{ContentHead, KeyedHeaders, ReadRoute, Rejection, Reply};

/// How many keys or schedules a request may ask for. A page of keys may be cut short of that.
const LIMITS: RangeInclusive<usize> = 1..=1000;

/// A round of reads whose responses are awaited.
pub enum ReadRound {
    /// The value of the key with this topic.
    Key(String, KeyedHeaders),
    /// A page of keys, of which the reply has at most `limit`.
    Keys {
        limit: usize,
    },
    Schedule,
    /// A page of names from each lane.
    ScheduleNames {
        limit: usize,
    },
    /// The schedules of one page. `next` is where the next page starts.
    Schedules {
        next: Option<String>,
    },
    /// The next keys or values of the bucket of graphs.
    Graphs(GraphReading),
}

/// What follows a round of reads.
pub enum Step {
    Read(ReadRound, Vec<ReadQuery>),
    /// The reply and its body.
    Reply(Reply, Bytes),
}

impl ReadRound {
    /// Checks a request, and returns its first round of reads in a cluster of `lanes` lanes.
    pub fn begin(
        route: ReadRoute,
        query: &[(String, String)],
        headers: KeyedHeaders,
        lanes: u8,
    ) -> Result<(Self, Vec<ReadQuery>), Error> {
        let mut query = Query::new(query);
        if headers.if_match.is_some() && !matches!(route, ReadRoute::Key(..)) {
            return Err(Error::Invalid("only a key has a revision for If-Match".into()));
        }
        match route {
            ReadRoute::Key(bucket, key) => {
                query.reject_all()?;
                let topic = key_topic(&bucket, &key)?;
                Ok((Self::Key(topic.clone(), headers), vec![ReadQuery::Key(topic)]))
            }
            ReadRoute::Keys(bucket) => {
                let pattern = query.take_one("pattern", String::from_str)?.unwrap_or("#".into());
                let (from, limit) = take_page(&mut query)?;
                query.reject_unknown("from, limit and pattern")?;
                Ok((Self::Keys { limit }, vec![ReadQuery::Keys { bucket, pattern, from }]))
            }
            ReadRoute::Schedule(name) => {
                query.reject_all()?;
                Ok((Self::Schedule, vec![ReadQuery::Schedule(name)]))
            }
            ReadRoute::Schedules => {
                let (from, limit) = take_page(&mut query)?;
                query.reject_unknown("from and limit")?;
                let of_lane = |lane| ReadQuery::Schedules { lane, from: from.clone() };
                Ok((Self::ScheduleNames { limit }, LaneId::all(lanes).map(of_lane).collect()))
            }
            ReadRoute::Graphs => {
                query.reject_all()?;
                let reading = GraphReading::new();
                let queries = reading.queries()?;
                Ok((Self::Graphs(reading), queries))
            }
        }
    }

    /// Takes the response to each of the round's reads.
    pub fn finish(&self, mut responses: Vec<ReadResponse>) -> Result<Step, Rejection> {
        match self {
            Self::Key(topic, headers) => match responses.pop() {
                Some(ReadResponse::Value(stored)) => value_reply(topic, headers, stored),
                _ => Err(unexpected_response().into()),
            },
            Self::Keys { limit } => {
                let (keys, next) = merge_pages(responses, *limit)?;
                Ok(json_reply(&json!({ "keys": keys, "next": next })))
            }
            Self::Schedule => match pending_schedules(responses)?.pop() {
                Some(schedule) => Ok(json_reply(&schedule)),
                None => Err(Rejection::NotFound(
                    "no schedule of that name is pending, or it is another user's".into(),
                )),
            },
            Self::ScheduleNames { limit } => {
                let (names, next) = merge_pages(responses, *limit)?;
                let queries = names.into_iter().map(ReadQuery::Schedule).collect();
                Ok(Step::Read(Self::Schedules { next }, queries))
            }
            Self::Schedules { next } => {
                Ok(json_reply(&json!({ "schedules": pending_schedules(responses)?, "next": next })))
            }
            Self::Graphs(reading) => {
                let mut reading = reading.clone();
                reading.handle_responses(responses)?;
                let queries = reading.queries()?;
                if queries.is_empty() {
                    return Ok(json_reply(&json!({ "graphs": reading.statuses() })));
                }
                Ok(Step::Read(Self::Graphs(reading), queries))
            }
        }
    }
}

/// Takes the first name and the size of a page.
fn take_page(query: &mut Query<'_>) -> Result<(String, usize), Error> {
    let from = query.take_one("from", String::from_str)?.unwrap_or_default();
    let limit = query.take_one("limit", |text| {
        let limit = text.parse().ok().filter(|limit| LIMITS.contains(limit));
        limit.ok_or_else(|| format!("it is a number from {} to {}", LIMITS.start(), LIMITS.end()))
    })?;
    Ok((from, limit.unwrap_or(*LIMITS.end())))
}

/// Merges pages of names that begin at the same name. Returns up to `limit` names, and the name at which
/// the next page starts. The result ends where the shortest page does, since that may have left names out.
fn merge_pages(
    pages: Vec<ReadResponse>,
    limit: usize,
) -> Result<(Vec<String>, Option<String>), Error> {
    let mut all = Vec::new();
    let mut first_left_out = None;
    for page in pages {
        let ReadResponse::Names { names, next } = page else { return Err(unexpected_response()) };
        all.extend(names);
        first_left_out = first_left_out.into_iter().chain(next).min();
    }
    all.sort_unstable();
    all.retain(|name| first_left_out.as_ref().is_none_or(|end| name < end));
    let next = all.get(limit).cloned().or(first_left_out);
    all.truncate(limit);
    Ok((all, next))
}

/// The JSON of each schedule that was found. One that has fired since it was listed is left out.
fn pending_schedules(responses: Vec<ReadResponse>) -> Result<Vec<serde_json::Value>, Error> {
    let mut schedules = Vec::new();
    for response in responses {
        let ReadResponse::Schedule(found) = response else { return Err(unexpected_response()) };
        let Some(found) = found else { continue };
        let ScheduleInfo { name, topic, priority, payload_bytes, due, cron, user } = *found;
        let (line, time_zone) = cron.map(|cron| (cron.line, cron.time_zone)).unzip();
        schedules.push(json!({
            "name": name,
            "topic": topic,
            "due": due.to_string(),
            "cron": line,
            "time_zone": time_zone,
            "user": user,
            "priority": priority,
            "payload_bytes": payload_bytes,
        }));
    }
    Ok(schedules)
}

fn json_reply(json: &serde_json::Value) -> Step {
    let body = Bytes::from(json.to_string());
    let media_type = Some("application/json".into());
    let head = ContentHead { bytes: body.len(), media_type, revision: None, expires: None };
    Step::Reply(Reply::Content(head), body)
}

/// The reply to a GET of the key with this `topic`, under the request's conditions.
fn value_reply(
    topic: &str,
    headers: &KeyedHeaders,
    stored: Option<StoredValue>,
) -> Result<Step, Rejection> {
    let Some(StoredValue { revision, expires, attributes, value }) = stored else {
        let (bucket, key) = split_key_topic(topic).unwrap_or_default();
        return Err(Rejection::NotFound(format!("the bucket {bucket:?} has no key {key:?}")));
    };
    let matches = |tags: &String| preconditions::matches(tags, revision);
    if !headers.if_match.as_ref().is_none_or(matches) {
        let conflict = Conflict::Condition { topic: topic.into(), current: Some(revision) };
        return Err(Error::Conflict(conflict).into());
    }
    if headers.if_none_match.as_ref().is_some_and(matches) {
        return Ok(Step::Reply(Reply::NotModified(revision), Bytes::new()));
    }
    let attributes = decode_attributes(&attributes).unwrap_or_default();
    let media_type = attributes.text(Attributes::CONTENT_TYPE).map(String::from);
    let head = ContentHead { bytes: value.len(), media_type, revision: Some(revision), expires };
    Ok(Step::Reply(Reply::Content(head), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_pages_end_at_the_limit_or_where_any_lane_has_left_names_out() {
        let page = |names: &str, next: Option<&str>| ReadResponse::Names {
            names: names.chars().map(String::from).collect(),
            next: next.map(String::from),
        };
        let merged = |next, limit| {
            let pages = vec![page("ad", Some("z")), page("bc", next), page("ey", None)];
            let (names, next) = merge_pages(pages, limit).unwrap();
            (names.concat(), next.unwrap())
        };
        assert_eq!(merged(None, 9), ("abcdey".into(), "z".into()));
        assert_eq!(merged(Some("f"), 9), ("abcde".into(), "f".into()));
        assert_eq!(merged(Some("f"), 2), ("ab".into(), "c".into()));
    }
}
