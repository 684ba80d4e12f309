//! Walks the uncompressed records of a batch, checking every length against the bytes that exist.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset_delta: i32,
    pub timestamp_delta: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub header_count: i32,
    /// The record's encoded bytes, from the offset delta on.
    pub(super) rest: &'a [u8],
}

/// Yields each record. A malformed record yields one error and ends the iteration.
pub struct Records<'a>(&'a [u8]);

type Fault = &'static str;

impl<'a> Records<'a> {
    pub fn new(records: &'a [u8]) -> Self {
        Self(records)
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, Fault>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        let record = sized(&mut self.0).flatten().ok_or("its length runs past the batch");
        let record = record.and_then(|mut body| match fields(&mut body) {
            Some(record) if body.is_empty() => Ok(record),
            Some(_) => Err("its fields end before its stated length"),
            None => Err("its fields do not fit its stated length"),
        });
        if record.is_err() {
            self.0 = &[];
        }
        Some(record)
    }
}

#[inline(always)]
fn fields<'a>(body: &mut &'a [u8]) -> Option<Record<'a>> {
    let _attributes = body.split_off_first()?;
    let record = Record {
        timestamp_delta: varlong(body, 10)?,
        rest: body,
        offset_delta: varint(body)?,
        key: sized(body)?,
        value: sized(body)?,
        header_count: varint(body).filter(|count| *count >= 0)?,
    };
    for _ in 0..record.header_count {
        let _name = sized(body)??;
        let _value = sized(body)?;
    }
    Some(record)
}

/// Reads a length-prefixed field. A negative length means null.
#[inline(always)]
fn sized<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(varint(input)?) {
        Ok(length) => input.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

#[inline(always)]
fn varint(input: &mut &[u8]) -> Option<i32> {
    varlong(input, 5)?.try_into().ok()
}

/// Reads a zigzag varint. Nearly all varints have one or two bytes, so those cases are inlined.
#[inline(always)]
fn varlong(input: &mut &[u8], max_bytes: u32) -> Option<i64> {
    let zigzag;
    (zigzag, *input) = match **input {
        [low @ ..0x80, ref rest @ ..] => (u64::from(low), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => {
            let (zigzag, size) = long_varlong(input, max_bytes)?;
            (zigzag, input.get(size..)?)
        }
    };
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[cold]
fn long_varlong(input: &[u8], max_bytes: u32) -> Option<(u64, usize)> {
    let size = 1 + input.iter().take(max_bytes as usize).position(|byte| *byte < 0x80)?;
    let value = input[..size].iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
    Some((value, size))
}
