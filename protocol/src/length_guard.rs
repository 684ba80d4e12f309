//! Decodes a message without trusting its lengths, and without knowing its layout. A broker checks
//! requests by their [`shape`](crate::shape) instead, which is cheaper and bounds their size too.
//!
//! The codec reserves memory for any array length that it reads. So a message is first decoded
//! through a buffer that lets no number through which, as a length, would far outrun the bytes
//! left. If that dry run succeeds, every array is really there.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use integer_encoding::VarInt;
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::ByteBuf;

/// Tags are the only varints that are not lengths.
const MAX_TAG: usize = 1 << 16;

/// Takes a message off the front of `bytes`. A garbled one is an error, and never an abort.
pub fn decode<M: Decodable>(bytes: &mut Bytes, version: i16) -> Result<M, String> {
    M::decode(&mut LengthGuard(bytes.clone()), version)
        .and_then(|_| M::decode(bytes, version))
        .map_err(|cause| cause.to_string().trim_end().into())
}

struct LengthGuard(Bytes);

impl Buf for LengthGuard {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0
    }

    fn advance(&mut self, count: usize) {
        self.0.advance(count);
    }

    /// A capped value does no harm, and a capped length still runs past the end.
    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        let value = self.0.try_get_i32()?;
        Ok(value.min((self.0.len() + 1).try_into().unwrap_or(i32::MAX)))
    }

    /// The codec reads varints through this, a byte at a time.
    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let available = self.0.len();
        let requested = usize::decode_var(&self.0).map_or(usize::MAX, |(value, _)| value);
        if requested > available.max(MAX_TAG) {
            return Err(TryGetError { requested, available });
        }
        self.0.try_get_u8()
    }
}

impl ByteBuf for LengthGuard {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.0.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.0.get_bytes(size)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataResponse;
    use kafka_protocol::messages::metadata_response::MetadataResponseBroker;
    use kafka_protocol::protocol::Encodable;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_huge_array_length_is_an_error_in_both_encodings() {
        let classic = &b"\0\0\0\0\x7f\xff\xff\xff"[..];
        let compact = &b"\0\0\0\0\xff\xff\xff\xff\x0f"[..];
        for (bytes, version) in [(classic, 4), (compact, 12)] {
            assert!(decode::<MetadataResponse>(&mut bytes.into(), version).is_err());
        }
    }

    proptest! {
        #[test]
        fn large_values_and_tags_come_through(port: i32, version in 9..=12i16) {
            let broker = MetadataResponseBroker::default().with_port(port);
            let broker = broker.with_unknown_tagged_field(10_000, "why".into());
            let sent = MetadataResponse::default().with_brokers(vec![broker]);
            let mut bytes = Vec::new();
            sent.encode(&mut bytes, version).unwrap();
            prop_assert_eq!(decode(&mut bytes.into(), version), Ok(sent));
        }
    }
}
