//! How `sub` writes samples and events.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::json;
use tidings_client::{Event, Order, Priority, Reliability, Sample, Value};

use crate::terminal::{escape, note};
use crate::values;

/// An urgent sample waits behind no more than this of output that a slow pipe has not taken.
const BUFFER_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Payload,
    TopicAndPayload,
    Json,
}

#[derive(Serialize)]
struct JsonSample<'a> {
    topic: &'a str,
    stamp: Option<String>,
    publisher: String,
    sequence: u64,
    reliability: Reliability,
    order: Order,
    priority: Priority,
    attributes: BTreeMap<String, serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
    cursor: String,
    executed_through: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    retained: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    standby: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    fence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<u32>,
}

pub struct Output {
    writer: BufWriter<StdoutLock<'static>>,
    format: Format,
    is_terminal: bool,
}

impl Output {
    pub fn new(format: Format) -> Self {
        let stdout = io::stdout().lock();
        Self {
            is_terminal: stdout.is_terminal(),
            writer: BufWriter::with_capacity(BUFFER_BYTES, stdout),
            format,
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    pub fn sample(&mut self, sample: &Sample) -> io::Result<()> {
        match self.format {
            Format::Json => return self.line(&serde_json::to_vec(&as_json(sample))?),
            Format::TopicAndPayload if sample.is_standby() => {
                write!(self.writer, "(standby) {} ", escape(sample.topic()))?
            }
            Format::TopicAndPayload => write!(self.writer, "{} ", escape(sample.topic()))?,
            Format::Payload => {}
        }
        self.line(sample.payload())
    }

    pub fn event(&mut self, event: &Event) -> io::Result<()> {
        let mut object = match event {
            _ if self.format != Format::Json => return self.flush().map(|()| note(event)),
            Event::Failover { from, to, .. } => {
                json!({ "event": "failover", "from": from, "to": to })
            }
            Event::Disconnected { from, .. } => json!({ "event": "disconnected", "from": from }),
            Event::Waiting { lane, .. } => json!({ "event": "waiting", "lane": lane }),
            Event::Skipped { reason, count, .. } => {
                json!({ "event": "skipped", "reason": reason, "count": count })
            }
            Event::Gap(gap) => {
                let (from, to) = (gap.from.to_string(), gap.to.to_string());
                json!({ "event": "gap", "reason": gap.reason, "from": from, "to": to })
            }
            Event::Mismatch(mismatch) => {
                let (property, publisher) =
                    (mismatch.shortfall.property(), mismatch.publisher.to_string());
                json!({ "event": "mismatch", "property": property, "topic": mismatch.topic, "publisher": publisher, "withheld": mismatch.withheld })
            }
            Event::DeadlineMissed { topic, .. } => json!({ "event": "deadline", "topic": topic }),
            Event::Resumed { topic, .. } => json!({ "event": "resumed", "topic": topic }),
            Event::Standby => json!({ "event": "standby" }),
            Event::Active { fence, .. } => json!({ "event": "active", "fence": fence }),
            Event::BudgetBroken { .. } => json!({ "event": "budget-broken" }),
            Event::BudgetRestored => json!({ "event": "budget-restored" }),
            _ => json!({ "event": "other" }),
        };
        object["message"] = event.to_string().into();
        self.line(object.to_string().as_bytes())
    }

    fn line(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self.is_terminal {
            true => self.writer.write_all(escape(&String::from_utf8_lossy(bytes)).as_bytes())?,
            false => self.writer.write_all(bytes)?,
        }
        self.writer.write_all(b"\n")
    }
}

pub fn as_json(sample: &Sample) -> impl Serialize {
    let attribute = |(name, value): (&str, &Value)| (name.to_owned(), values::as_json(value));
    let (payload, cursor) = (str::from_utf8(sample.payload()).ok(), sample.cursor());
    JsonSample {
        topic: sample.topic(),
        stamp: sample.stamp().map(|stamp| stamp.to_string()),
        publisher: sample.publisher().to_string(),
        sequence: sample.sequence(),
        reliability: sample.reliability(),
        order: sample.order(),
        priority: sample.priority(),
        attributes: sample.attributes().iter().map(attribute).collect(),
        payload,
        payload_base64: payload.is_none().then(|| STANDARD.encode(sample.payload())),
        cursor: cursor.to_string(),
        executed_through: cursor.executed_through().to_string(),
        retained: sample.is_retained(),
        standby: sample.is_standby(),
        fence: sample.fence(),
        attempt: sample.attempt(),
    }
}
