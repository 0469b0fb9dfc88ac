//! Writes metric families in Prometheus's text format.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// The name and value of each label of one series.
pub type Labels = Vec<(&'static str, String)>;

pub fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

/// The one series of a gauge that has no labels.
pub fn single(value: impl Into<f64>) -> [(Labels, f64); 1] {
    [(Vec::new(), value.into())]
}

/// The one series of a counter that has no labels.
pub fn single_count(count: u64) -> [(Labels, u64); 1] {
    [(Vec::new(), count)]
}

/// The series of a gauge that has no labels, and is left out while it has no value.
pub fn optional(value: Option<u64>) -> Option<(Labels, f64)> {
    value.map(|value| (Vec::new(), value as f64))
}

/// Writes one metric family at a time: its name, its help text and its series.
pub struct MetricsWriter<'a>(pub DescriptorEncoder<'a>);

impl MetricsWriter<'_> {
    /// Writes a counter or gauge, with one series for each set of labels and its value.
    fn family(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in series {
            let write = |metric: &mut MetricEncoder<'_>| match kind {
                MetricType::Counter => metric.encode_counter::<NoLabelSet, _, f64>(&value, None),
                _ => metric.encode_gauge(&value),
            };
            if labels.is_empty() {
                write(&mut family)?
            } else {
                write(&mut family.encode_family(&labels)?)?
            }
        }
        Ok(())
    }

    pub fn gauge(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        self.family(MetricType::Gauge, name, help, series)
    }

    pub fn counter(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) -> fmt::Result {
        self.family(
            MetricType::Counter,
            name,
            help,
            series.into_iter().map(|(labels, count)| (labels, count as f64)),
        )
    }
}
