//! What a change of history policy would remove, so that `history set` and `unset` can ask first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use tidings_client::{Client, Error, Event, Order, Policy, Sample, Subscribe, Timestamp};
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::format::encode;
use tidings_protocol::keyed::KeyChange;
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Cursor, Flow, Limits, Track};

use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome};

/// History is read for this long at most. What has been found by then is a lower bound.
const READING_TIME: Duration = Duration::from_secs(3);
/// About what a sample takes in a log besides its topic, attributes and payload.
const OVERHEAD_BYTES: u64 = 64;
/// The most consumers that the confirmation prompt names.
const MAX_NAMED: usize = 5;

/// A durable subscription, group or MQTT session.
struct Consumer {
    /// How the consumer is named to the user.
    title: String,
    patterns: Vec<Pattern>,
    cursor: Cursor,
}

impl Consumer {
    fn new(title: String, patterns: &[String], cursor: tidings_client::Cursor) -> Self {
        let cursor = cursor.into();
        let patterns =
            patterns.iter().filter_map(|text| Pattern::parse(text, &Limits::CEILING).ok());
        Self { title, patterns: patterns.collect(), cursor }
    }

    /// Whether the consumer has yet to acknowledge the sample. Like the brokers when they keep history for
    /// a consumer, this goes by patterns alone, so the consumer's filter may still exclude the sample.
    fn awaits(&self, sample: &Sample) -> bool {
        let flow = Flow::new(sample.reliability(), Some(sample.order()), sample.priority());
        let track = Track::of(flow.expect("a stored sample has a valid flow"), self.cursor.order);
        sample.stamp().is_some_and(|stamp| !self.cursor.is_done(stamp, track))
            && self.patterns.iter().any(|pattern| pattern.matches(sample.topic()))
    }
}

/// A stored sample, as far as the preview needs it.
struct Stored {
    bytes: u64,
    /// The consumers that await the sample, as indexes into `Preview::consumers`.
    awaited_by: Vec<usize>,
    is_removed: bool,
}

/// The samples that a change would remove. Its text completes the sentence "this will …".
#[derive(Default)]
pub struct Loss {
    samples: u64,
    bytes: u64,
    /// The titles of the consumers that await any of the samples.
    awaited_by: BTreeSet<String>,
    /// Whether reading timed out, so that the counts are lower bounds.
    is_partial: bool,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.samples == 0 {
            return f.write_str("perhaps remove samples, of which too many are stored to count");
        }
        let at_least = if self.is_partial { "at least " } else { "" };
        write!(
            f,
            "remove {at_least}{} stored samples (about {}) for good",
            self.samples,
            ByteSize(self.bytes)
        )?;
        let named =
            Vec::from_iter(self.awaited_by.iter().take(MAX_NAMED).map(String::as_str)).join(", ");
        match self.awaited_by.len() {
            0 if self.is_partial => Ok(()),
            0 => f.write_str(", which nobody awaits"),
            1..=MAX_NAMED => write!(f, ", some of them awaited by {named}"),
            count => write!(f, ", some of them awaited by {named} and {} more", count - MAX_NAMED),
        }
    }
}

/// Applies the changed policies to stored samples, oldest first, to find those that would be
/// removed.
struct Preview {
    /// The policies as they are, most specific first.
    before: Vec<(Pattern, Policy)>,
    /// The policies as they would be, in the same order.
    after: Vec<(Pattern, Policy)>,
    /// The patterns of the policies with `max_bytes` that take topics over from one that is removed.
    gaining_topics: Vec<String>,
    /// The nodes' `history.keep`, which governs topics with no policy.
    default_keep: Duration,
    now: Timestamp,
    consumers: Vec<Consumer>,
    stored: Vec<Stored>,
    /// For each key that has a value, the index in `stored` of that value, which no policy removes.
    current_keys: BTreeMap<String, usize>,
    /// For each topic under a policy with `last`, the samples still kept. They are indexes into
    /// `stored`, oldest first.
    by_topic: BTreeMap<String, VecDeque<usize>>,
    /// For each policy with `max_bytes`, the total bytes and the indexes of the samples still kept.
    by_policy: BTreeMap<String, (u64, VecDeque<usize>)>,
}

/// The most specific policy that matches the topic.
fn governing<'a>(policies: &'a [(Pattern, Policy)], topic: &str) -> Option<&'a Policy> {
    policies.iter().find(|(pattern, _)| pattern.matches(topic)).map(|(_, policy)| policy)
}

impl Preview {
    /// Records the next stored sample, and marks it or older samples as removed if the new policies would
    /// remove them. Skips a sample that the change cannot affect.
    fn record(&mut self, sample: &Sample) {
        let Some(stamp) = sample.stamp() else { return };
        let topic = sample.topic();
        let policy = governing(&self.after, topic);
        // Samples that come under a policy with `max_bytes` push out those that it had before.
        let is_gaining_topics =
            policy.is_some_and(|policy| self.gaining_topics.contains(&policy.pattern));
        if policy == governing(&self.before, topic) && !is_gaining_topics {
            return;
        }
        let awaited_by = Vec::from_iter(
            (0..self.consumers.len()).filter(|&index| self.consumers[index].awaits(sample)),
        );
        let age = self.now - stamp.time();
        let is_removed = match policy {
            None => awaited_by.is_empty() && age > self.default_keep,
            Some(policy) => {
                policy.keep.is_some_and(|keep| age > keep)
                    || policy.until_acked && awaited_by.is_empty()
            }
        };
        let attributes = encode(&sample.attributes()).len();
        let bytes = OVERHEAD_BYTES + (topic.len() + attributes + sample.payload().len()) as u64;
        let index = self.stored.len();
        self.stored.push(Stored { bytes, awaited_by, is_removed });
        if topic.starts_with(BUCKET_PREFIX) {
            match KeyChange::of(&sample.attributes()) {
                KeyChange::Put { .. } => self.current_keys.insert(topic.to_owned(), index),
                KeyChange::Deleted | KeyChange::Expired => self.current_keys.remove(topic),
            };
        }
        let Some(policy) = policy else { return };
        if let Some(last) = policy.last {
            let kept = self.by_topic.entry(topic.to_owned()).or_default();
            kept.push_back(index);
            for old in kept.drain(..kept.len().saturating_sub(last as usize)) {
                self.stored[old].is_removed = true;
            }
        }
        if let Some(max_bytes) = policy.max_bytes {
            let (total, kept) = self.by_policy.entry(policy.pattern.clone()).or_default();
            kept.push_back(index);
            *total += bytes;
            while *total > max_bytes
                && let Some(old) = kept.pop_front()
            {
                *total -= self.stored[old].bytes;
                self.stored[old].is_removed = true;
            }
        }
    }

    /// Totals the samples that are marked as removed. `is_partial` says that reading history timed out.
    fn loss(&self, is_partial: bool) -> Loss {
        let mut loss = Loss { is_partial, ..Loss::default() };
        let mut consumers = BTreeSet::<usize>::new();
        let current = BTreeSet::from_iter(self.current_keys.values());
        for (index, stored) in self.stored.iter().enumerate() {
            if !stored.is_removed || current.contains(&index) {
                continue;
            }
            loss.samples += 1;
            loss.bytes += stored.bytes;
            consumers.extend(&stored.awaited_by);
        }
        loss.awaited_by =
            consumers.into_iter().map(|index| self.consumers[index].title.clone()).collect();
        loss
    }
}

/// What setting `policy` would remove, or `None` if nothing. An empty `policy` stands for the
/// removal of its pattern's policy.
pub async fn preview(client: &Client, policy: &Policy) -> Outcome<Option<Loss>> {
    let mut settings = tidings_protocol::Settings::default();
    for old in with_request_timeout(client.policies()).await? {
        settings.apply(tidings_protocol::Setting::Policy(old)).map_err(Error::from)?;
    }
    let before = settings.policies.clone();
    let change = tidings_protocol::Setting::Policy(policy.clone());
    change.validate(&Limits::CEILING).and_then(|()| settings.apply(change)).map_err(Error::from)?;
    if policy.all || settings.policies == before {
        return Ok(None);
    }
    let overview = with_request_timeout(client.overview()).await?;
    let keeps =
        overview.nodes.iter().flat_map(|node| &node.vitals).map(|vitals| vitals.keep_seconds);
    let gaining_topics = size_policies_gaining_topics(&before, &settings.policies);
    let topics = gaining_topics.iter().fold(client.subscribe(&policy.pattern), Subscribe::pattern);
    let mut preview = Preview {
        gaining_topics,
        before,
        after: settings.policies,
        default_keep: Duration::from_secs(keeps.min().unwrap_or(0)),
        now: overview.time,
        consumers: consumers(client).await?,
        stored: Vec::new(),
        current_keys: BTreeMap::new(),
        by_topic: BTreeMap::new(),
        by_policy: BTreeMap::new(),
    };
    let mut replay = topics.order(Order::None).since(Timestamp::START).until_now();
    // A policy that limits only age cannot remove anything newer than that, so the rest is not read. But
    // only the rest tells whether an old value of a key is still current.
    if let (Some(keep), None, None) = (policy.keep, policy.last, policy.max_bytes)
        && !policy.pattern.starts_with(BUCKET_PREFIX)
    {
        replay = replay.until(overview.time - keep);
    }
    let read = async {
        let mut history = replay.await?;
        while let Some(event) = history.next().await.transpose()? {
            if let Event::Sample(sample) = event {
                preview.record(&sample);
            }
        }
        Ok::<_, Failure>(())
    };
    let is_partial = match tokio::time::timeout(READING_TIME, read).await {
        Ok(finished) => {
            finished?;
            false
        }
        Err(_) => true,
    };
    let loss = preview.loss(is_partial);
    Ok(if loss.samples > 0 || is_partial { Some(loss) } else { None })
}

/// The patterns of the policies with `max_bytes` that overlap a policy which the change removes. They may
/// inherit its topics, and so go over their size.
fn size_policies_gaining_topics(
    before: &[(Pattern, Policy)],
    after: &[(Pattern, Policy)],
) -> Vec<String> {
    let is_removed = |pattern: &Pattern| after.iter().all(|(kept, _)| kept != pattern);
    let Some((removed, _)) = before.iter().find(|(pattern, _)| is_removed(pattern)) else {
        return Vec::new();
    };
    after
        .iter()
        .filter(|(pattern, policy)| policy.max_bytes.is_some() && removed.overlaps(pattern))
        .map(|(_, policy)| policy.pattern.clone())
        .collect()
}

/// Every durable subscription, group and MQTT session for which the cluster keeps unacknowledged samples.
async fn consumers(client: &Client) -> Outcome<Vec<Consumer>> {
    let mut all = Vec::new();
    for info in with_request_timeout(client.subscriptions()).await? {
        if !info.is_expired {
            all.push(Consumer::new(format!("{:?}", info.name), &info.patterns, info.cursor));
        }
    }
    for session in with_request_timeout(client.mqtt_sessions()).await? {
        let title = format!("the MQTT session {:?}", session.client);
        if let Some(cursor) = session.cursor {
            all.push(Consumer::new(title, &session.patterns, cursor));
        }
    }
    Ok(all)
}
