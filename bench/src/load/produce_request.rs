//! Encodes a Produce request around its batches, because the library's encoder would copy them.

use bytes::{BufMut, Bytes, BytesMut};
use integer_encoding::VarInt;

const FLEXIBLE_FROM: i16 = 9;

pub(super) struct Produce<'a> {
    pub version: i16,
    pub transactional_id: Option<&'a str>,
    pub acks: i16,
    pub timeout_ms: i32,
    pub topic: &'a str,
}

impl Produce<'_> {
    /// Encodes the request's body, as pieces to be sent in order.
    pub fn encode<'a>(
        &self,
        batches: impl ExactSizeIterator<Item = (i32, &'a Bytes)>,
    ) -> Vec<Bytes> {
        let is_flexible = self.version >= FLEXIBLE_FROM;
        let length = |out: &mut BytesMut, length: i64, width: usize| match is_flexible {
            true => {
                let mut varint = [0; 10];
                let size = ((length + 1) as u64).encode_var(&mut varint);
                out.put_slice(&varint[..size]);
            }
            false => out.put_int(length, width),
        };
        let no_tags = usize::from(is_flexible);
        let mut pieces = Vec::with_capacity(2 * batches.len() + 1);
        let mut out = BytesMut::with_capacity(32 + self.topic.len() + 10 * batches.len());
        length(&mut out, self.transactional_id.map_or(-1, |id| id.len() as i64), 2);
        out.put_slice(self.transactional_id.unwrap_or_default().as_bytes());
        out.put_i16(self.acks);
        out.put_i32(self.timeout_ms);
        length(&mut out, 1, 4);
        length(&mut out, self.topic.len() as i64, 2);
        out.put_slice(self.topic.as_bytes());
        length(&mut out, batches.len() as i64, 4);
        for (partition, batch) in batches {
            out.put_i32(partition);
            length(&mut out, batch.len() as i64, 4);
            pieces.extend([out.split().freeze(), batch.clone()]);
            out.put_bytes(0, no_tags);
        }
        out.put_bytes(0, 2 * no_tags);
        pieces.push(out.freeze());
        pieces
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ProduceRequest;
    use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
    use kafka_protocol::protocol::{Encodable, StrBytes};

    use super::*;

    #[test]
    fn every_version_equals_the_librarys_encoding() {
        let batches = [(4, Bytes::from(vec![1; 127])), (0, Bytes::from(vec![2; 20_000]))];
        let partitions = batches.iter().map(|(index, batch)| {
            PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone()))
        });
        let topic = TopicProduceData::default()
            .with_name(StrBytes::from_static_str("events").into())
            .with_partition_data(partitions.collect());
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(700);
        let request = request.with_topic_data(vec![topic]);
        for (version, transactional_id) in (3..=12).flat_map(|it| [(it, None), (it, Some("id"))]) {
            let id = transactional_id.map(|id| StrBytes::from_static_str(id).into());
            let request = request.clone().with_transactional_id(id);
            let mut expected = Vec::new();
            request.encode(&mut expected, version).unwrap();
            let produce =
                Produce { version, transactional_id, acks: -1, timeout_ms: 700, topic: "events" };
            let pieces = produce.encode(batches.iter().map(|(index, batch)| (*index, batch)));
            assert_eq!(pieces.concat(), expected, "version {version}");
        }
    }
}
