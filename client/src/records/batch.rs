//! Converts records, with their headers, to and from batches. The records of `kafka_protocol` keep
//! headers in a map, which would drop repeated header names.

use bytes::{Buf, Bytes};
use integer_encoding::VarInt;
use penstock_core::batch::{Batch, BatchBuilder, decompress};
use penstock_core::{Codec, Offset, ProducerId};

use super::Record;

const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;

/// A batch's producer id, epoch and base sequence, by which the broker detects a duplicate.
#[derive(Clone, Copy, Debug)]
pub(super) struct BatchIdentity {
    pub producer: ProducerId,
    pub epoch: i16,
    pub sequence: i32,
}

/// Encodes as many leading records as fit in `max_bytes`, but at least one. Returns the batch and
/// its record count.
pub(super) fn encode(
    records: &[Record],
    identity: BatchIdentity,
    max_bytes: usize,
) -> (Bytes, usize) {
    let BatchIdentity { producer, epoch, sequence } = identity;
    let mut builder = BatchBuilder::idempotent(producer, epoch, sequence).with_max_bytes(max_bytes);
    for Record { timestamp_ms, key, value, headers } in records {
        if !builder.push(*timestamp_ms, key.as_deref(), value.as_deref().map(|it| [it]), headers) {
            break;
        }
    }
    let count = builder.record_count();
    (builder.encode(Codec::None), count)
}

/// Decodes the records that a consumer sees. A control batch has none.
pub(super) fn decode(batch: &Batch) -> Result<Vec<(Offset, Record)>, String> {
    let mut rest = match batch.header.codec().ok_or("its codec is unknown")? {
        _ if batch.header.is_control() => Bytes::new(),
        Codec::None => batch.records.clone(),
        codec => {
            let mut clear = Vec::new();
            decompress(codec, &batch.records, MAX_DECOMPRESSED_BYTES, &mut clear)
                .map_err(|fault| fault.to_string())?;
            clear.into()
        }
    };
    let mut records = Vec::new();
    while !rest.is_empty() {
        records.push(take_record(&mut rest, batch).ok_or("a length in it runs past its end")?);
    }
    Ok(records)
}

fn take_record(rest: &mut Bytes, batch: &Batch) -> Option<(Offset, Record)> {
    let body = &mut take_field(rest)??;
    let _attributes = body.try_get_u8().ok()?;
    let timestamp_ms = batch.header.timestamp_at(take_number(body)?);
    let offset = batch.header.base_offset() + take_number(body)?;
    let (key, value) = (take_field(body)?, take_field(body)?);
    let headers = (0..take_number(body)?).map(|_| Some((take_field(body)??, take_field(body)?)));
    Some((offset, Record { timestamp_ms, key, value, headers: headers.collect::<Option<_>>()? }))
}

fn take_number(rest: &mut Bytes) -> Option<i64> {
    let (number, size) = i64::decode_var(rest)?;
    rest.advance(size);
    Some(number)
}

fn take_field(rest: &mut Bytes) -> Option<Option<Bytes>> {
    match usize::try_from(take_number(rest)?) {
        Ok(size) => (size <= rest.len()).then(|| Some(rest.split_to(size))),
        Err(_) => Some(None),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;

    fn records() -> impl Strategy<Value = Vec<Record>> {
        let bytes = || vec(any::<u8>(), 0..100).prop_map(Bytes::from);
        let headers = vec((bytes(), option::of(bytes())), 0..3);
        let fields = (0..i64::MAX, option::of(bytes()), option::of(bytes()), headers);
        let record =
            |(timestamp_ms, key, value, headers)| Record { timestamp_ms, key, value, headers };
        vec(fields.prop_map(record), 1..10)
    }

    proptest! {
        #[test]
        fn a_batch_gives_back_the_records_that_fit(records in records(), max_bytes in 0..2000usize) {
            let identity = BatchIdentity { producer: ProducerId(7), epoch: 1, sequence: 40 };
            let (mut bytes, count) = encode(&records, identity, max_bytes);
            prop_assert!(count == 1 || bytes.len() <= max_bytes);
            let mut batch = Batch::split_from(&mut bytes).unwrap().unwrap();
            prop_assert_eq!(batch.header.sequenced().unwrap().last, 39 + count as i32);
            let expected: Vec<_> = (0..).map(Offset).zip(records).take(count).collect();
            prop_assert_eq!(decode(&batch), Ok(expected));
            batch.records.truncate(batch.records.len() - 1);
            prop_assert!(decode(&batch).is_err());
        }
    }
}
