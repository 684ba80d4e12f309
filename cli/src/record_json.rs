//! A record as one line of JSON: what `consume --json` writes and `produce --json` reads.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use penstock_client::TopicPartition;
use penstock_client::records::Record;
use penstock_core::Offset;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object with a key, a value or headers")]
pub struct Line {
    topic: Option<String>,
    pub partition: Option<i32>,
    offset: Option<Offset>,
    timestamp_ms: Option<i64>,
    key: Option<Data>,
    value: Option<Data>,
    headers: Vec<Header>,
    /// What a schema makes of the key and the value. `produce` writes the bytes, and ignores these.
    #[serde(skip_serializing_if = "Option::is_none")]
    decoded_key: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    decoded_value: Option<Box<RawValue>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    value: Option<Data>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = r#"a key or value must be a string, null or {"base64": "..."}"#)]
enum Data {
    Text(String),
    Binary { base64: String },
}

impl Data {
    fn new(bytes: Bytes) -> Self {
        match str::from_utf8(&bytes) {
            Ok(text) => Self::Text(text.into()),
            Err(_) => Self::Binary { base64: STANDARD.encode(&bytes) },
        }
    }
}

fn bytes(data: Option<Data>) -> anyhow::Result<Option<Bytes>> {
    let decode = |data| match data {
        Data::Text(text) => Ok(text.into()),
        Data::Binary { base64 } => STANDARD.decode(base64).map(Bytes::from),
    };
    data.map(decode).transpose().map_err(|fault| anyhow::anyhow!("bad base64: {fault}"))
}

impl Line {
    pub fn new(id: &TopicPartition, offset: Offset, record: Record) -> Self {
        let headers = record.headers.into_iter().map(|(name, value)| Header {
            name: String::from_utf8_lossy(&name).into(),
            value: value.map(Data::new),
        });
        Self {
            topic: Some(id.topic.clone()),
            partition: Some(id.index),
            offset: Some(offset),
            timestamp_ms: Some(record.timestamp_ms).filter(|ms| *ms >= 0),
            key: record.key.map(Data::new),
            value: record.value.map(Data::new),
            headers: headers.collect(),
            ..Self::default()
        }
    }

    pub fn with_decoded(self, key: Option<String>, value: Option<String>) -> Self {
        let [decoded_key, decoded_value] =
            [key, value].map(|json| RawValue::from_string(json?).ok());
        Self { decoded_key, decoded_value, ..self }
    }

    pub fn into_record(self, now_ms: i64) -> anyhow::Result<Record> {
        let timestamp_ms = self.timestamp_ms.unwrap_or(now_ms);
        anyhow::ensure!(timestamp_ms >= 0, "timestamp_ms is negative");
        let headers = self.headers.into_iter().map(|one| Ok((one.name.into(), bytes(one.value)?)));
        Ok(Record {
            timestamp_ms,
            key: bytes(self.key)?,
            value: bytes(self.value)?,
            headers: headers.collect::<anyhow::Result<_>>()?,
        })
    }
}
