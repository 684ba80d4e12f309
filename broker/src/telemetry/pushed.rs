//! Turns one push of a client into series. Every text that a client chose ends as a label's value,
//! and never as the name of a metric or a label.

use std::collections::BTreeMap;

use penstock_core::batch::{Undecodable, decompress};
use penstock_core::{Codec, ErrorCode};
use prost::Message;

use super::otlp::{DELTA_TEMPORALITY, Data, KeyValue, MetricsData, Number, NumberDataPoint};

/// The limit on a label that describes a client, beyond which the text is truncated.
const MAX_LABEL_BYTES: usize = 128;
/// The limit on a series' name and attributes together, beyond which the series is dropped.
const MAX_SERIES_BYTES: usize = 512;
const MAX_SERIES_PER_CLIENT: usize = 2000;

/// What tells one of a client's series from the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub metric: String,
    pub broker: String,
    pub topic: String,
    pub partition: String,
    /// The other attributes, as `KEY=VALUE` in order of key, separated by commas.
    pub attributes: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub value: f64,
    pub is_counter: bool,
    is_delta: bool,
}

/// The content of a client's latest push.
#[derive(Debug, Default)]
pub struct Pushed {
    pub group: String,
    pub transactional_id: String,
    pub samples: BTreeMap<Series, Sample>,
    /// How many of the subscribed series were over a limit, or were neither gauges nor sums.
    pub(super) dropped: usize,
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A client's text, made fit to be a label's value.
pub(super) fn label(text: &str) -> String {
    let mut text = printable(&text[..text.ceil_char_boundary(MAX_LABEL_BYTES)]);
    text.truncate(text.floor_char_boundary(MAX_LABEL_BYTES));
    text
}

/// An attribute's key. Java writes `node_id` where librdkafka writes `node.id`.
fn key(attribute: &KeyValue) -> String {
    printable(&attribute.key).replace(['.', '-'], "_")
}

impl Series {
    fn new(metric: &str, attributes: &[KeyValue]) -> Option<Self> {
        let mut others = BTreeMap::from_iter(attributes.iter().map(|it| (key(it), it.text())));
        let mut take = |key| printable(&others.remove(key).unwrap_or_default());
        let (node, topic, partition) = (take("node_id"), take("topic"), take("partition"));
        let others = Vec::from_iter(others.iter().map(|(key, value)| format!("{key}={value}")));
        let attributes = printable(&others.join(","));
        let (metric, broker) = (printable(metric), node.trim_start_matches("node-").to_string());
        let bytes: usize =
            [&metric, &broker, &topic, &partition, &attributes].map(String::len).iter().sum();
        (bytes <= MAX_SERIES_BYTES).then_some(Self { metric, broker, topic, partition, attributes })
    }
}

impl Pushed {
    /// Decodes a push, and keeps the metrics whose names `is_subscribed` accepts.
    pub(super) fn decode(
        codec: Codec,
        payload: &[u8],
        max_bytes: usize,
        is_subscribed: impl Fn(&str) -> bool,
    ) -> Result<Self, ErrorCode> {
        let (mut pushed, mut scratch) = (Self::default(), Vec::new());
        if payload.is_empty() {
            return Ok(pushed);
        }
        let bytes = decompress(codec, payload, max_bytes, &mut scratch).map_err(|it| match it {
            Undecodable::OverLimit(_) => ErrorCode::TelemetryTooLarge,
            Undecodable::Corrupt(_) => ErrorCode::InvalidRecord,
        })?;
        let data = MetricsData::decode(bytes).map_err(|_| ErrorCode::InvalidRecord)?;
        for part in data.resource_metrics {
            for attribute in part.resource.iter().flat_map(|it| &it.attributes) {
                match &*key(attribute) {
                    "group_id" => pushed.group = label(&attribute.text()),
                    "transactional_id" => pushed.transactional_id = label(&attribute.text()),
                    _ => {}
                }
            }
            let metrics = part.scope_metrics.iter().flat_map(|scope| &scope.metrics);
            for metric in metrics.filter(|metric| is_subscribed(&metric.name)) {
                let (points, is_sum) = match &metric.data {
                    Some(Data::Gauge(points)) => (points, false),
                    Some(Data::Sum(points)) => (points, true),
                    None => {
                        pushed.dropped += 1;
                        continue;
                    }
                };
                let is_counter = is_sum && points.is_monotonic;
                let is_delta = is_sum && points.aggregation_temporality == DELTA_TEMPORALITY;
                for point in &points.data_points {
                    pushed.add(&metric.name, point, Sample { value: 0.0, is_counter, is_delta });
                }
            }
        }
        Ok(pushed)
    }

    fn add(&mut self, metric: &str, point: &NumberDataPoint, kind: Sample) {
        let value = match point.value {
            Some(Number::Int(number)) => number as f64,
            Some(Number::Double(number)) if number.is_finite() => number,
            // Java sends NaN for an average of nothing.
            _ => return,
        };
        let fits = metric.len() <= MAX_SERIES_BYTES && self.samples.len() < MAX_SERIES_PER_CLIENT;
        match fits.then(|| Series::new(metric, &point.attributes)).flatten() {
            Some(series) => _ = self.samples.insert(series, Sample { value, ..kind }),
            None => self.dropped += 1,
        }
    }

    /// Makes this push follow the client's `previous` one, in at most `room` series. The broker asks
    /// for cumulative sums, and adds up any deltas that come regardless.
    pub(super) fn follow(&mut self, previous: &Self, room: usize) {
        while self.samples.len() > room {
            self.samples.pop_last();
            self.dropped += 1;
        }
        for (series, sample) in self.samples.iter_mut().filter(|(_, sample)| sample.is_delta) {
            sample.value += previous.samples.get(series).map_or(0.0, |before| before.value);
        }
    }
}
