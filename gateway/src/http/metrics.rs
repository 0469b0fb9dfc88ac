//! Renders a node's metrics in Prometheus's text format, for `GET /metrics`.
//!
//! No label holds a topic, and each label has a bounded number of values.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use serde::Serialize;
use tidings_protocol::access::Protocol;
use tidings_protocol::health::ConditionKind;
use tidings_protocol::vitals::{Latencies, Overview, StageVitals, Vitals};
use tidings_protocol::wire::{GapReason, SkipReason};

use super::keyed_metrics::write_keyed_metrics;
use super::metrics_writer::{Labels, MetricsWriter, label, optional, single, single_count};

/// Renders the metrics of the one node in `overview` that comes with measurements (its `vitals`), which is
/// the node that was scraped.
pub fn render(overview: Overview) -> String {
    let mut registry = Registry::with_prefix("tidings");
    let members = overview.nodes.len();
    if let Some(vitals) = overview.nodes.into_iter().find_map(|node| node.vitals) {
        registry.register_collector(Box::new(Scrape {
            node: overview.reported_by,
            cluster: overview.cluster,
            members,
            vitals,
        }));
    }
    let mut text = String::new();
    prometheus_client::encoding::prometheus_text::encode(&mut text, &registry)
        .expect("a string takes any write");
    text
}

/// The snapshot that one scrape reports.
#[derive(Debug)]
struct Scrape {
    node: String,
    cluster: String,
    members: usize,
    vitals: Vitals,
}

/// The `reason` label, whose value is the variant's name.
fn reason(reason: impl Serialize) -> Labels {
    label("reason", json_name(reason))
}

/// A variant's name, as it is in JSON.
fn json_name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut writer = MetricsWriter(encoder);
        self.write_status(&mut writer)?;
        self.write_peers(&mut writer)?;
        self.write_lanes_and_storage(&mut writer)?;
        self.write_stages(&mut writer)?;
        self.write_traffic(&mut writer)?;
        write_keyed_metrics(&self.vitals, &mut writer)?;
        self.write_losses_and_delays(&mut writer)
    }
}

impl Scrape {
    /// Writes the node's identity, readiness, health conditions, largest backlog and memory use, and the
    /// number of members.
    fn write_status(&self, out: &mut MetricsWriter<'_>) -> fmt::Result {
        let vitals = &self.vitals;

        let identity = [
            label("cluster", &self.cluster),
            label("node", &self.node),
            label("release", &vitals.release),
        ]
        .concat();
        out.gauge("node_info", "Who this node is.", [(identity, 1.0)])?;
        out.gauge(
            "ready",
            "Whether this node takes clients and has caught up, as /ready says.",
            single(vitals.ready),
        )?;
        // Every kind has a series, even at zero, so that an alert clears.
        let has = |kind| vitals.conditions.iter().any(|condition| condition.kind == kind);
        out.gauge(
            "condition",
            "Whether this node sees the condition, as cluster health and the dashboard do.",
            ConditionKind::ALL
                .iter()
                .map(|&kind| (label("kind", json_name(kind)), has(kind).into())),
        )?;
        out.gauge(
            "largest_backlog_bytes",
            "About how much history the name with the largest backlog holds, once that is a quarter of the room.",
            vitals.largest_backlog.iter().map(|(name, bytes)| (label("holder", name), *bytes as f64)),
        )?;
        out.gauge(
            "memory_held_bytes",
            "What this node holds for clients.",
            single(vitals.memory_held_bytes as f64),
        )?;
        out.gauge(
            "memory_limit_bytes",
            "This node's limits.memory.",
            single(vitals.memory_limit_bytes as f64),
        )?;
        out.gauge("members", "Nodes in the cluster, up or not.", single(self.members as f64))
    }

    fn write_peers(&self, out: &mut MetricsWriter<'_>) -> fmt::Result {
        let vitals = &self.vitals;
        let links = || vitals.links.iter().map(|link| (label("peer", &link.to), link));
        out.gauge(
            "peer_up",
            "Whether this node hears the peer.",
            links().map(|(labels, link)| (labels, link.up.into())),
        )?;
        out.gauge(
            "peer_round_trip_seconds",
            "The round trip to the peer, with an allowance for loss.",
            links().filter_map(|(labels, link)| Some((labels, link.round_trip_ms? / 1e3))),
        )?;
        out.counter(
            "failovers",
            "Times that this node has taken the peer for dead.",
            links().map(|(labels, link)| (labels, link.times_suspected)),
        )?;
        out.gauge(
            "coordinator_has_leader",
            "Whether this node knows a leader of the coordinator.",
            single(vitals.coordinator.is_some()),
        )
    }

    fn write_lanes_and_storage(&self, out: &mut MetricsWriter<'_>) -> fmt::Result {
        let vitals = &self.vitals;
        let lanes =
            || vitals.lanes.iter().enumerate().map(|(index, lane)| (label("lane", index), lane));
        out.gauge(
            "lane_has_leader",
            "Whether this node knows a leader of the lane.",
            lanes().map(|(labels, lane)| (labels, lane.leader.is_some().into())),
        )?;
        out.gauge(
            "lane_is_leader",
            "Whether this node leads the lane.",
            lanes()
                .map(|(labels, lane)| (labels, (lane.leader.as_ref() == Some(&self.node)).into())),
        )?;
        out.gauge(
            "lane_stored_bytes",
            "The size of this node's replica of the lane.",
            lanes().map(|(labels, lane)| (labels, lane.stored_bytes as f64)),
        )?;
        out.counter(
            "stored_samples",
            "Samples that this node stored as the lane's leader.",
            lanes().map(|(labels, lane)| (labels, lane.stored)),
        )?;
        out.gauge(
            "storage_used_bytes",
            "The size of this node's logs.",
            single(vitals.stored_bytes as f64),
        )?;
        out.gauge(
            "storage_limit_bytes",
            "This node's history.limit.",
            optional(vitals.limit_bytes),
        )?;
        out.gauge(
            "storage_free_bytes",
            "What this node's disk has free.",
            optional(vitals.free_bytes),
        )?;
        out.gauge(
            "storage_full",
            "Whether publishes are refused for want of room.",
            single(vitals.full),
        )?;
        out.gauge(
            "certificate_remaining_seconds",
            "Until the first of the certificates that this node shows or rests on ends.",
            optional(vitals.certificate_remaining_seconds),
        )
    }

    fn write_stages(&self, out: &mut MetricsWriter<'_>) -> fmt::Result {
        let per_stage = |value: fn(&StageVitals) -> f64| {
            self.vitals.stages.iter().map(move |stage| (label("stage", &stage.name), value(stage)))
        };
        out.gauge(
            "stage_active",
            "Whether the stage has an active copy.",
            per_stage(|stage| stage.active.is_some().into()),
        )?;
        out.gauge(
            "stage_standbys",
            "Copies of the stage that wait.",
            per_stage(|stage| stage.standbys.into()),
        )?;
        out.gauge(
            "stage_lag_seconds",
            "The age of the oldest input that waits for the stage.",
            self.vitals
                .stages
                .iter()
                .filter_map(|stage| Some((label("stage", &stage.name), stage.lag_seconds?))),
        )?;
        let workers = |stage: &StageVitals| {
            let active = stage.active.as_ref()?;
            Some((
                [label("stage", &stage.name), label("path", &active.path)].concat(),
                active.workers.into(),
            ))
        };
        out.gauge(
            "stage_workers",
            "Processes of the path that the active copy uses.",
            self.vitals.stages.iter().filter_map(workers),
        )
    }

    fn write_traffic(&self, out: &mut MetricsWriter<'_>) -> fmt::Result {
        let vitals = &self.vitals;
        let totals = &vitals.totals;
        let connections = |protocol| {
            (
                label("protocol", protocol),
                vitals.connections.get(&protocol).copied().unwrap_or(0).into(),
            )
        };
        out.gauge(
            "connections",
            "Clients that have signed in, with those that keep this node on standby.",
            [Protocol::Native, Protocol::Mqtt, Protocol::Http].map(connections),
        )?;
        out.gauge(
            "subscriptions",
            "Subscriptions that this node serves.",
            single(vitals.subscriptions as f64),
        )?;
        out.counter(
            "failed_sign_ins",
            "Clients that were not let in.",
            single_count(totals.failed_sign_ins),
        )?;
        out.counter(
            "best_effort_samples",
            "Best-effort samples that this node took from publishers.",
            single_count(totals.best_effort),
        )?;
        out.counter(
            "published_bytes",
            "The encoded size of the stored and best-effort samples that this node counts.",
            single_count(totals.published_bytes),
        )?;
        out.counter(
            "refused_batches",
            "Batches of samples that this node told publishers were refused.",
            single_count(totals.refused_batches),
        )?;
        out.counter(
            "dead_letters",
            "Dead letters that this node stored as their lane's leader.",
            single_count(totals.dead_letters),
        )?;
        out.counter(
            "evicted_clients",
            "Connections that were closed to stay within limits.memory.",
            single_count(totals.evicted_clients),
        )?;
        out.counter(
            "delivered_samples",
            "Samples sent to subscribers.",
            single_count(totals.delivered),
        )?;
        out.counter(
            "delivered_bytes",
            "The encoded size of the samples sent to subscribers.",
            single_count(totals.delivered_bytes),
        )
    }

    /// Writes the counts of skipped samples and of gaps, the worst subscriber lag, and the histogram of
    /// commit latency.
    fn write_losses_and_delays(&self, out: &mut MetricsWriter<'_>) -> fmt::Result {
        let vitals = &self.vitals;
        let totals = &vitals.totals;
        // Every reason has a series, even at zero, or an alert rule would miss its first rise.
        out.counter(
            "dropped_samples",
            "Samples that matched a subscription and were not sent.",
            SkipReason::ALL
                .iter()
                .map(|&kind| (reason(kind), totals.skipped.get(&kind).copied().unwrap_or(0))),
        )?;
        out.counter(
            "gaps",
            "Gap events sent to subscribers.",
            GapReason::ALL
                .iter()
                .map(|&kind| (reason(kind), totals.gaps.get(&kind).copied().unwrap_or(0))),
        )?;
        let lag = |is_client| {
            vitals
                .laggards
                .iter()
                .filter(|laggard| laggard.client == is_client)
                .map(|laggard| laggard.lag_seconds)
                .fold(0.0, f64::max)
        };
        out.gauge(
            "subscriber_lag_seconds",
            "The age of the oldest sample that waits for a subscriber, or 0 under a second.",
            [(label("kind", "named"), lag(false)), (label("kind", "client"), lag(true))],
        )?;
        let Latencies { counts, sum_seconds, .. } = totals.latencies;
        let bound = |index| {
            if index + 1 == counts.len() { f64::MAX } else { Latencies::bound(index).as_secs_f64() }
        };
        let buckets =
            Vec::from_iter(counts.iter().enumerate().map(|(index, &count)| (bound(index), count)));
        let help =
            "From when this node, as its lane's leader, stamped a sample until a majority had it.";
        out.0
            .encode_descriptor("publish_latency_seconds", help, None, MetricType::Histogram)?
            .encode_histogram::<NoLabelSet>(sum_seconds, counts.iter().sum(), &buckets, None)
    }
}
