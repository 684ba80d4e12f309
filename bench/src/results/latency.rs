//! Percentiles, and the histograms behind them in HdrHistogram's own interchange format.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::{self, Serializer as _, V2DeflateSerializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{PointLatency, rounded};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub samples: u64,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub p99_99: f64,
    pub max: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Histograms {
    pub produce_us: LatencyHistogram,
    pub end_to_end_us: Option<LatencyHistogram>,
}

/// A histogram of microseconds. In JSON it is compressed and in base64, as in an HdrHistogram log.
#[derive(Clone, Debug)]
pub struct LatencyHistogram(pub(crate) Histogram<u64>);

pub(super) fn ms_at(histogram: &Histogram<u64>, quantile: f64) -> f64 {
    histogram.value_at_quantile(quantile) as f64 / 1e3
}

impl LatencyHistogram {
    pub fn empty() -> Self {
        Self(Histogram::new(3).expect("three figures are allowed"))
    }

    pub(crate) fn sum<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self::empty();
        parts.for_each(|part| sum.0.add(&part.0).expect("the histogram grows as needed"));
        sum
    }

    pub fn record(&mut self, time: std::time::Duration) {
        self.0.record(time.as_micros() as u64).expect("the histogram grows as needed");
    }

    pub fn latency(&self) -> Latency {
        let at = |quantile| ms_at(&self.0, quantile);
        Latency {
            samples: self.0.len(),
            mean: rounded(self.0.mean() / 1e3),
            p50: at(0.5),
            p90: at(0.9),
            p95: at(0.95),
            p99: at(0.99),
            p99_9: at(0.999),
            p99_99: at(0.9999),
            max: at(1.0),
        }
    }
}

impl PointLatency {
    pub(super) fn of(histogram: &Histogram<u64>) -> Option<Self> {
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| ms_at(histogram, quantile));
        (!histogram.is_empty()).then_some(Self { p50, p99, max })
    }
}

impl Serialize for LatencyHistogram {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        V2DeflateSerializer::new().serialize(&self.0, &mut bytes).map_err(ser::Error::custom)?;
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

impl<'de> Deserialize<'de> for LatencyHistogram {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).ok();
        let read =
            |bytes: Vec<u8>| serialization::Deserializer::new().deserialize(&mut &bytes[..]).ok();
        let mut histogram: Histogram<u64> =
            bytes.and_then(read).ok_or_else(|| de::Error::custom("a histogram is damaged"))?;
        histogram.auto(true);
        Ok(Self(histogram))
    }
}
