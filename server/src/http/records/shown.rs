//! A record as JSON for the console.

use bytes::Bytes;
use penstock_client::records::{Record, TxnState};
use penstock_core::Offset;
use penstock_schemas::Decoder;
use serde_json::{Value, json};

/// How much of a record is shown.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    field_bytes: usize,
    header_bytes: usize,
    headers: usize,
}

impl Limits {
    pub const IN_LIST: Self = Self { field_bytes: 8 << 10, header_bytes: 8 << 10, headers: 20 };
    pub const ALONE: Self = Self { field_bytes: 4 << 20, header_bytes: 64 << 10, headers: 1000 };
}

pub(crate) struct Shower<'a> {
    pub limits: Limits,
    pub decoder: Option<&'a Decoder>,
}

impl Shower<'_> {
    pub fn record(
        &self,
        partition: i32,
        offset: Offset,
        record: &Record,
        transaction: Option<TxnState>,
    ) -> Value {
        let plain = |bytes: &Bytes| shown(bytes, self.limits.header_bytes);
        let headers = record.headers.iter().take(self.limits.headers);
        let headers = headers.map(
            |(name, value)| json!({ "name": plain(name), "value": value.as_ref().map(plain) }),
        );
        json!({
            "partition": partition,
            "offset": offset,
            "timestamp_ms": Some(record.timestamp_ms).filter(|ms| *ms >= 0),
            "transaction": transaction,
            "key": record.key.as_ref().map(|it| self.field(it)),
            "value": record.value.as_ref().map(|it| self.field(it)),
            "header_count": record.headers.len(),
            "headers": Value::from_iter(headers),
        })
    }

    fn field(&self, bytes: &Bytes) -> Value {
        let mut field = shown(bytes, self.limits.field_bytes);
        match self.decoder.and_then(|decoder| decoder.decode(bytes)) {
            None => {}
            Some(Err(failure)) => field["decoding_error"] = failure.to_string().into(),
            Some(Ok(decoded)) => {
                field["decoded"] = shown(decoded.json.as_bytes(), self.limits.field_bytes);
                field["schema"] = json!({ "id": decoded.schema_id, "type": decoded.schema_type });
            }
        }
        field
    }
}

/// Converts at most `most` bytes to text. Bytes that are not UTF-8 are escaped.
fn shown(bytes: &[u8], most: usize) -> Value {
    let text = str::from_utf8(bytes).ok();
    let start = match text {
        Some(text) => text[..text.floor_char_boundary(most)].into(),
        None => bytes[..bytes.len().min(most)].escape_ascii().to_string(),
    };
    json!({ "text": start, "size_bytes": bytes.len(), "is_utf8": text.is_some(), "is_cut": bytes.len() > most })
}
