//! Fetches the samples to explain from history, including those that have been removed but are
//! still on disk.

use tidings_client_core::unexpected_response;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, TracePage, TraceRequest, TracedSample,
};
use tidings_protocol::{Record, Records};

use crate::{Client, Error, Gap, LaneId, Stamp, Timestamp};

/// The most dead letters that are searched for one sample or topic.
pub const MAX_DEAD_LETTERS_READ: usize = 10_000;

/// The sample with this stamp if it can be found, and the gaps that may cover it.
pub async fn trace_stamp(client: &Client, stamp: Stamp) -> Result<TracePage, Error> {
    let trace = TraceRequest { lane: stamp.lane(), after: stamp.time().previous(), topic: None };
    trace_lane(client, trace, 1).await
}

/// The first sample after `sample` that has its topic and its lane.
pub async fn trace_next_on_topic(
    client: &Client,
    sample: &TracedSample,
) -> Result<Option<TracedSample>, Error> {
    let topic = Some(record_of(sample).topic.to_owned());
    let trace = TraceRequest { lane: sample.stamp.lane(), after: sample.stamp.time(), topic };
    Ok(trace_lane(client, trace, 1).await?.samples.into_iter().next())
}

/// The first `max_samples` on `topic` since a time, from all lanes in the order of their stamps.
/// The lanes' gaps are merged into one for each reason.
pub async fn trace_topic(
    client: &Client,
    topic: &str,
    since: Timestamp,
    max_samples: usize,
) -> Result<TracePage, Error> {
    let mut all = TracePage::default();
    for lane in LaneId::all(client.lanes()) {
        let trace = TraceRequest { lane, after: since.previous(), topic: Some(topic.to_owned()) };
        let traces = trace_lane(client, trace, max_samples).await?;
        all.samples.extend(traces.samples);
        for gap in traces.gaps {
            merge_gap(&mut all.gaps, gap);
        }
    }
    all.samples.sort_by_key(|sample| sample.stamp);
    all.samples.truncate(max_samples);
    Ok(all)
}

/// Reads pages of one lane until there are `wanted` samples or more, or the lane ends.
async fn trace_lane(
    client: &Client,
    mut trace: TraceRequest,
    wanted: usize,
) -> Result<TracePage, Error> {
    let mut all = TracePage::default();
    loop {
        let response = client.request(ControlRequest::Trace(trace.clone())).await?;
        let ControlResponse::Traces(page) = response else { return Err(unexpected_response()) };
        all.samples.extend(page.samples);
        all.gaps.extend(page.gaps);
        match page.next {
            Some(after) if all.samples.len() < wanted => trace.after = after,
            _ => return Ok(all),
        }
    }
}

/// Widens the gap that has the same reason to cover `gap`, or adds `gap` if there is none.
fn merge_gap(gaps: &mut Vec<Gap>, gap: Gap) {
    match gaps.iter_mut().find(|known| known.reason == gap.reason) {
        Some(known) => {
            known.from = known.from.min(gap.from);
            known.to = known.to.max(gap.to);
        }
        None => gaps.push(gap),
    }
}

/// Decodes a traced sample. One that cannot be decoded reads as an empty placeholder.
pub fn record_of(sample: &TracedSample) -> Record<'_> {
    Records(&sample.record).next().map_or(Record::WITHDRAWN, |(record, _)| record)
}
