//! `/api/records`: a page of one partition's records, read by a consumer and converted to text.

use std::sync::Mutex;

use bytes::Bytes;
use hyper::StatusCode;
use penstock_client::records::{Consumer, Isolation, Polled, Record, Start};
use penstock_client::{Error, TopicPartition};
use penstock_core::Offset;
use serde_json::{Value, json};

use super::{ApiResult, HttpError, Query};
use crate::http::{Monitor, client};

const MAX_RECORDS: usize = 200;
/// The most bytes shown of one key, value or header.
const MAX_SHOWN_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 20;

/// One page is read at a time, since a batch is decompressed whole.
static PAGE_LOCK: Mutex<()> = Mutex::new(());

/// Returns the records from the query's offset, or the last records if it has no offset.
pub(crate) fn records(monitor: &Monitor, query: &Query) -> ApiResult {
    let id = TopicPartition::new(query.text("topic")?, query.number("partition")?.unwrap_or(0));
    let count = query.number("count")?.unwrap_or(50).min(MAX_RECORDS);
    let start =
        query.number("offset")?.map(Offset).map_or(Start::Last(count as i64), Start::Offset);
    if monitor.inspector.node_status().0.image.topic_named(&id.topic).is_none() {
        return Err(HttpError(StatusCode::NOT_FOUND, Error::NoSuchTopic(id.topic).to_string()));
    }
    let _lock = PAGE_LOCK.lock().expect("a panic ends the process");
    let page = read(monitor, &id, start, count).map_err(|error| {
        let status = match error.downcast_ref() {
            Some(Error::NoSuchTopic(_)) => StatusCode::NOT_FOUND,
            Some(Error::Invalid(_)) => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        HttpError(status, format!("{error:#}"))
    })?;
    Ok(page.to_string())
}

fn read(
    monitor: &Monitor,
    id: &TopicPartition,
    start: Start,
    count: usize,
) -> anyhow::Result<Value> {
    let mut client = client::connect(&monitor.inspector)?;
    client.topic(&id.topic)?.partition(id.index)?;
    let bounds = client.bounds(std::slice::from_ref(id))?[id];
    let isolation = Isolation::Uncommitted;
    let mut consumer = Consumer::new(client, &id.topic, &[id.index], start, false, isolation)?;
    let mut page = Vec::new();
    while page.len() < count {
        match consumer.poll()? {
            Polled::Records(_, records) => {
                page.extend(records.iter().take(count - page.len()).map(record))
            }
            Polled::End => break,
            Polled::Missed(..) | Polled::Nothing => {}
        }
    }
    Ok(json!({ "start_offset": bounds.start, "end_offset": bounds.end, "records": page }))
}

fn record((offset, record): &(Offset, Record)) -> Value {
    let headers = record.headers.iter().take(MAX_HEADERS);
    let headers = headers
        .map(|(name, value)| json!({ "name": shown(name), "value": value.as_ref().map(shown) }));
    json!({
        "offset": offset,
        "timestamp_ms": Some(record.timestamp_ms).filter(|ms| *ms >= 0),
        "key": record.key.as_ref().map(shown),
        "value": record.value.as_ref().map(shown),
        "header_count": record.headers.len(),
        "headers": Value::from_iter(headers),
    })
}

/// Converts a key, value or header to JSON. Bytes that are not UTF-8 are escaped.
fn shown(bytes: &Bytes) -> Value {
    let text = str::from_utf8(bytes).ok();
    let start = match text {
        Some(text) => text[..text.floor_char_boundary(MAX_SHOWN_BYTES)].into(),
        None => bytes[..bytes.len().min(MAX_SHOWN_BYTES)].escape_ascii().to_string(),
    };
    let is_cut = bytes.len() > MAX_SHOWN_BYTES;
    json!({ "text": start, "size_bytes": bytes.len(), "is_utf8": text.is_some(), "is_cut": is_cut })
}
