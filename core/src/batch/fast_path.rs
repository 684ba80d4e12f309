//! The fast path of validation, for the simple records that most producers send. It accepts a
//! record or stops at it. Only the full parser in `records` rejects a record.

/// Enough bytes for a record's length, attributes, two deltas, a null key and the value's length.
const HEAD_BYTES: usize = 10;
const NULL: usize = 1;

/// The leading records of a batch that are well formed and have offset deltas counting from 0.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Accepted<'a> {
    pub count: i32,
    /// Every timestamp delta of the accepted records is between 0 and this value.
    pub max_timestamp_delta: i64,
    pub rest: &'a [u8],
}

/// Accepts leading records that have a value, no headers, and no varint longer than two bytes.
pub(super) fn accept_simple_records(mut rest: &[u8], needs_key: bool) -> Accepted<'_> {
    let (mut count, mut newest) = (0, 0);
    while let Some((timestamp_delta, after)) = simple_record(rest, count, needs_key) {
        (count, newest, rest) = (count + 1, newest.max(timestamp_delta), after);
    }
    Accepted { count: count as i32, max_timestamp_delta: newest as i64, rest }
}

/// Returns a simple record's timestamp delta and the bytes after the record. Varints stay in zigzag
/// form, where an even number is twice its value and an odd number is negative.
#[inline(always)]
fn simple_record(bytes: &[u8], index: usize, needs_key: bool) -> Option<(usize, &[u8])> {
    let head: &[u8; HEAD_BYTES] = bytes.first_chunk()?;
    let (length, body) = zigzag(head, 0)?;
    let (timestamp_delta, at) = zigzag(head, body + 1)?;
    let (offset_delta, at) = zigzag(head, at)?;
    let (value_length, at) = match zigzag(head, at)? {
        (NULL, at) if !needs_key => zigzag(head, at)?,
        (key_length, at) if key_length % 2 == 0 => zigzag(bytes, at + key_length / 2)?,
        _ => return None,
    };
    let header_count_at = at + value_length / 2;
    let is_simple = (length | timestamp_delta | value_length) % 2 == 0
        && offset_delta == 2 * index
        && header_count_at + 1 == body + length / 2
        && *bytes.get(header_count_at)? == 0;
    // Advancing by the stated length lets the CPU start on the next record before these checks end.
    is_simple.then_some((timestamp_delta / 2, bytes.get(body + length / 2..)?))
}

/// Reads a varint of one or two bytes, and returns it with the position after it.
#[inline(always)]
fn zigzag(bytes: &[u8], at: usize) -> Option<(usize, usize)> {
    let low = usize::from(*bytes.get(at)?);
    if low < 0x80 {
        return Some((low, at + 1));
    }
    let high = usize::from(*bytes.get(at + 1)?);
    (high < 0x80).then_some((low & 0x7f | high << 7, at + 2))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Codec;
    use crate::batch::{BatchBuilder, Records};

    fn records(key: Option<&[u8]>, value_bytes: usize) -> Vec<u8> {
        let add = |builder: BatchBuilder, timestamp: &i64| {
            builder.record(*timestamp, key, Some(&vec![0; value_bytes]))
        };
        let builder = [1000, 1300, 1001].iter().fold(BatchBuilder::default(), add);
        builder.build(Codec::None).records.into()
    }

    #[test]
    fn ordinary_records_are_all_passed() {
        let all = Accepted { count: 3, max_timestamp_delta: 300, rest: &[] };
        assert_eq!(accept_simple_records(&records(None, 10), false), all);
        assert_eq!(accept_simple_records(&records(Some(&[7; 100]), 8000), true), all);
        assert_eq!(accept_simple_records(&records(None, 10), true).count, 0);
    }

    #[test]
    fn whatever_one_byte_is_changed_to_the_full_walk_agrees_with_what_was_passed() {
        for (key, value_bytes) in [(None, 4), (None, 70), (Some(&[0, 2][..]), 3)] {
            let good = records(key, value_bytes);
            for (at, byte) in (0..good.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
                let mut bytes = good.clone();
                bytes[at] = byte;
                let accepted = accept_simple_records(&bytes, key.is_some());
                let passed = Records::new(&bytes[..bytes.len() - accepted.rest.len()]);
                let passed: Vec<_> = passed.map(Result::unwrap).collect();
                let deltas = || passed.iter().map(|record| record.timestamp_delta);
                assert!(passed.iter().map(|record| record.offset_delta).eq(0..accepted.count));
                assert!(passed.iter().all(|record| record.key.is_some() || key.is_none()));
                assert!(deltas().all(|delta| delta >= 0));
                assert_eq!(deltas().max().unwrap_or(0), accepted.max_timestamp_delta);
            }
        }
    }
}
