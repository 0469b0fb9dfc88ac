//! What the query and the headers of `POST /v1/publish/TOPIC` say about its sample.

use std::str::FromStr;
use std::time::Duration;

use tidings_client_core::{Draft, Error, KeyedOptions};
use tidings_protocol::keyed::{Timing, parse_due_time};
use tidings_protocol::{Attributes, Flow, Retention, Timestamp, spelling};

use super::preconditions;
use super::query::Query;
use crate::KeyedHeaders;

/// A sample, without its payload.
pub struct PostOptions {
    pub topic: String,
    pub attributes: Attributes,
    pub flow: Flow,
    pub lifespan: Option<Duration>,
    pub retention: Retention,
}

impl PostOptions {
    /// Also returns the sample's id, condition and schedule. `time` is cluster time.
    pub fn parse(
        topic: String,
        query: &[(String, String)],
        content_type: Option<String>,
        headers: &KeyedHeaders,
        time: Timestamp,
    ) -> Result<(Self, KeyedOptions), Error> {
        let mut query = Query::new(query);
        let flow = Flow::new(
            query.take_one("reliability", FromStr::from_str)?.unwrap_or_default(),
            query.take_one("order", FromStr::from_str)?,
            query.take_one("priority", FromStr::from_str)?.unwrap_or_default(),
        )?;
        let lifespan = query.take_one("lifespan", spelling::duration)?;
        let retain = query.take_flag("retain")?;
        let attributes = query.take_attributes(content_type)?;
        let keyed = KeyedOptions {
            id: preconditions::id(headers).map(String::from),
            if_last: preconditions::expected(headers)?,
            ..take_schedule(&mut query, time)?
        };
        query.reject_unknown(
            "attribute, lifespan, order, priority, reliability, retain, delay, deliver-at, cron, time-zone and schedule; an id is the header Idempotency-Key, and a condition If-Match or If-None-Match",
        )?;
        check_lifespan(lifespan)?;
        let retention = if retain { Retention::Retained } else { Retention::None };
        Ok((Self { topic, attributes, flow, lifespan, retention }, keyed))
    }

    /// The sample, in the form that the QoS rules and the outbox take.
    pub fn draft<'a>(&'a self, payload: &'a [u8]) -> Draft<'a> {
        Draft {
            topic: &self.topic,
            attributes: &self.attributes,
            payload,
            flow: self.flow,
            lifespan: self.lifespan,
            retention: self.retention,
            sequence: None,
        }
    }
}

pub fn check_lifespan(lifespan: Option<Duration>) -> Result<(), Error> {
    if lifespan == Some(Duration::ZERO) {
        return Err(Error::Refused("a lifespan must be above zero".into()));
    }
    Ok(())
}

/// Takes the parameters of a schedule. The time zone is that of `deliver-at` if there is one.
fn take_schedule(query: &mut Query<'_>, time: Timestamp) -> Result<KeyedOptions, Error> {
    let mut options = KeyedOptions {
        delay: query.take_one("delay", spelling::duration)?,
        cron: query.take_one("cron", String::from_str)?,
        time_zone: query.take_one("time-zone", String::from_str)?,
        schedule: query.take_one("schedule", String::from_str)?,
        ..KeyedOptions::default()
    };
    let Some(text) = query.take_one("deliver-at", String::from_str)? else { return Ok(options) };
    if options.delay.is_some() || options.cron.is_some() {
        return Err(Error::Invalid(
            "a schedule takes only one of delay, deliver-at and cron".into(),
        ));
    }
    match parse_due_time(&text, options.time_zone.take().as_deref(), time) {
        Ok(Timing::After(delay)) => options.delay = Some(delay),
        Ok(Timing::At(due)) => options.deliver_at = Some(due),
        Ok(Timing::Cron(_)) => unreachable!("a due time does not repeat"),
        Err(problem) => {
            let advice = if text.contains(' ') { "; in a URL, write + as %2B" } else { "" };
            return Err(Error::Invalid(format!("deliver-at has a {problem}{advice}")));
        }
    }
    Ok(options)
}
