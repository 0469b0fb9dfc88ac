//! Percentiles of measured values, and the rounding with which times are reported.

use std::time::Duration;

/// Measured values in ascending order. There is at least one.
pub struct Distribution<T>(Vec<T>);

impl<T: Copy + PartialOrd> Distribution<T> {
    /// `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = T>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        if values.is_empty() {
            return None;
        }
        values.sort_unstable_by(|a, b| a.partial_cmp(b).expect("no measurement is NaN"));
        Some(Self(values))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The measured value that has `percent` percent of the values before it. `percent` is below 100.
    pub fn percentile(&self, percent: usize) -> T {
        self.0[self.0.len() * percent / 100]
    }

    pub fn max(&self) -> T {
        self.0[self.0.len() - 1]
    }
}

#[cfg(feature = "peers")]
impl Distribution<f64> {
    /// Like the 50th percentile, but of an even number of values it is the mean of the middle two.
    pub fn interpolated_median(&self) -> f64 {
        (self.percentile(50) + self.0[(self.0.len() - 1) / 2]) / 2.0
    }
}

/// A span in milliseconds, rounded to a tenth.
pub fn milliseconds(span: Duration) -> f64 {
    (span.as_secs_f64() * 1e4).round() / 10.0
}

/// A ratio or a rate, rounded to a thousandth.
pub fn rounded(figure: f64) -> f64 {
    (figure * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_one_of_the_values_whatever_their_order() {
        let values = Distribution::of((0..200).rev()).unwrap();
        assert_eq!([0, 50, 99].map(|percent| values.percentile(percent)), [0, 100, 198]);
        assert_eq!(values.max(), 199);
        assert!(Distribution::<u8>::of([]).is_none());
    }
}
