//! Fetch responses, encoded by hand around the file ranges that go out by `sendfile`.

use bytes::{BufMut, Bytes};
use penstock_core::ErrorCode;
use penstock_storage::log::{Records, Slice};
use smallvec::SmallVec;

use super::shape::Field::{Blob, Each, Struct, Tag};
use super::shape::{Field, INT16, INT32, INT64, TEXT, UUID, since};
use crate::api::Header;
use crate::message::Fetched;
use crate::view::{Successor, TopicKey};

/// From v13 on, which is all that a follower reads.
pub(crate) const SHAPE: &[Field] = &[
    INT32,
    INT16,
    INT32,
    Each(&Struct(&[UUID, Each(&Struct(PARTITION))])),
    since(16, &Tag(0, &Each(&Struct(&[INT32, TEXT, INT32, TEXT])))),
];
const PARTITION: &[Field] = &[
    INT32,
    INT16,
    INT64,
    INT64,
    INT64,
    Each(&Struct(&[INT64, INT64])),
    INT32,
    Blob,
    Tag(0, &Struct(&[INT32, INT64])),
    Tag(1, &Struct(&[INT32, INT32])),
    Tag(2, &Struct(&[INT64, INT32])),
];

pub(crate) struct Part<'a> {
    pub topic: &'a TopicKey,
    pub index: i32,
    pub fetched: Fetched,
    pub successor: Option<Successor<'a>>,
}

/// Bytes, each followed by a range of a file, if any.
pub(crate) type Pieces = SmallVec<[(Bytes, Option<Slice>); 2]>;

struct Writer {
    version: i16,
    bytes: Vec<u8>,
    /// Each with how many of the bytes go before it.
    ranges: SmallVec<[(usize, Slice); 2]>,
}

pub(crate) fn refusal(header: Header, code: ErrorCode) -> Bytes {
    write(header, code.into(), 0, 0, Vec::new()).swap_remove(0).0
}

/// The partitions of one topic are listed together where they follow each other.
pub(crate) fn encode(
    header: Header,
    session_id: i32,
    throttle_ms: i32,
    parts: Vec<Part>,
) -> Pieces {
    write(header, 0, session_id, throttle_ms, parts)
}

fn write(
    header: Header,
    error: i16,
    session_id: i32,
    throttle_ms: i32,
    mut parts: Vec<Part>,
) -> Pieces {
    let copied = |part: &Part| match &part.fetched.slice.records {
        Records::Copied(bytes) => bytes.len(),
        Records::Range { .. } => 0,
    };
    let room = 96 + parts.iter().map(|part| 64 + copied(part)).sum::<usize>();
    let mut out = Writer {
        version: header.version,
        bytes: Vec::with_capacity(room),
        ranges: SmallVec::new(),
    };
    out.bytes.put_i32(0);
    out.bytes.put_i32(header.correlation_id);
    out.no_tags();
    out.bytes.put_i32(throttle_ms);
    if out.version >= 7 {
        out.bytes.put_i16(error);
        out.bytes.put_i32(session_id);
    }
    out.length(parts.chunk_by(|a, b| a.topic == b.topic).count());
    for parts in parts.chunk_by_mut(|a, b| a.topic == b.topic) {
        match parts[0].topic {
            TopicKey::Name(name) => out.text(Some(name)),
            TopicKey::Id(id) => out.bytes.put_slice(&id.0.0),
        }
        out.length(parts.len());
        parts.iter_mut().for_each(|part| out.partition(part));
        out.no_tags();
    }
    out.endpoints(&parts);
    out.finish()
}

impl Writer {
    fn is_flexible(&self) -> bool {
        self.version >= 12
    }

    fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.bytes.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.put_u8(value as u8);
    }

    fn length(&mut self, length: usize) {
        if self.is_flexible() { self.varint(length + 1) } else { self.bytes.put_i32(length as i32) }
    }

    fn text(&mut self, text: Option<&str>) {
        match self.is_flexible() {
            true => self.varint(text.map_or(0, |text| text.len() + 1)),
            false => self.bytes.put_i16(text.map_or(-1, |text| text.len() as i16)),
        }
        self.bytes.put_slice(text.unwrap_or_default().as_bytes());
    }

    fn no_tags(&mut self) {
        self.bytes.put_bytes(0, self.is_flexible().into());
    }

    fn partition(&mut self, Part { index, fetched, successor, .. }: &mut Part) {
        self.bytes.put_i32(*index);
        self.bytes.put_i16(fetched.error.map_or(0, i16::from));
        self.bytes.put_i64(fetched.high_watermark.0);
        self.bytes.put_i64(fetched.last_stable.0);
        if self.version >= 5 {
            self.bytes.put_i64(fetched.log_start.0);
        }
        self.length(fetched.aborted.len());
        for (producer, first) in &fetched.aborted {
            self.bytes.put_i64(producer.0);
            self.bytes.put_i64(first.0);
            self.no_tags();
        }
        if self.version >= 11 {
            self.bytes.put_i32(fetched.preferred_replica.map_or(-1, |node| node.0));
        }
        self.length(fetched.slice.records.size());
        match &fetched.slice.records {
            Records::Copied(bytes) => self.bytes.put_slice(bytes),
            _ => self.ranges.push((self.bytes.len(), std::mem::take(&mut fetched.slice))),
        }
        if !self.is_flexible() {
            return;
        }
        self.varint(usize::from(fetched.diverging.is_some()) + usize::from(successor.is_some()));
        if let Some((epoch, end)) = fetched.diverging {
            self.bytes.put_slice(&[0, 13]);
            self.bytes.put_i32(epoch.0);
            self.bytes.put_i64(end.0);
            self.no_tags();
        }
        if let Some(successor) = successor {
            self.bytes.put_slice(&[1, 9]);
            self.bytes.put_i32(successor.broker.id.0);
            self.bytes.put_i32(successor.epoch.0);
            self.no_tags();
        }
    }

    fn endpoints(&mut self, parts: &[Part]) {
        let mut successors: Vec<_> =
            parts.iter().filter_map(|part| part.successor.as_ref()).collect();
        if self.version < 16 || successors.is_empty() {
            return self.no_tags();
        }
        successors.sort_by_key(|successor| successor.broker.id);
        successors.dedup_by_key(|successor| successor.broker.id);
        let mut value = Self { version: self.version, bytes: Vec::new(), ranges: SmallVec::new() };
        value.length(successors.len());
        for Successor { broker, endpoint, .. } in successors {
            value.bytes.put_i32(broker.id.0);
            value.text(Some(&endpoint.host));
            value.bytes.put_i32(endpoint.port.into());
            value.text(broker.rack.as_deref());
            value.no_tags();
        }
        self.bytes.put_slice(&[1, 0]);
        self.varint(value.bytes.len());
        self.bytes.put_slice(&value.bytes);
    }

    fn finish(mut self) -> Pieces {
        let size = self.bytes.len() - 4
            + self.ranges.iter().map(|range| range.1.records.size()).sum::<usize>();
        self.bytes[..4].copy_from_slice(&(size as u32).to_be_bytes());
        let (mut rest, mut taken, mut pieces) = (Bytes::from(self.bytes), 0, Pieces::new());
        for (before, range) in self.ranges {
            pieces.push((rest.split_to(before - taken), Some(range)));
            taken = before;
        }
        pieces.extend((!rest.is_empty()).then_some((rest, None)));
        pieces
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::FetchResponse;
    use kafka_protocol::messages::fetch_response::*;
    use penstock_core::metadata::Broker;
    use penstock_core::settings::Endpoint;
    use penstock_core::{LeaderEpoch, NodeId, Offset, TopicId, Uuid};
    use penstock_storage::disk::{Disk, MemoryDisk};

    use super::*;
    use crate::wire::{decode_fetch_response, encode_response, text};

    #[test]
    fn every_version_is_what_the_codec_would_write() {
        let file = MemoryDisk::default().write("log".as_ref(), &[9; 400]).unwrap();
        let endpoint = Endpoint { host: "next".into(), port: 9092 };
        let broker = Broker { id: NodeId(2), rack: Some("b".into()), ..Broker::default() };
        for version in 4..=18 {
            let key = |n: u8| match version {
                ..13 => TopicKey::Name(text(&format!("topic-{n}"))),
                _ => TopicKey::Id(TopicId(Uuid([n; 16]))),
            };
            let keys = [key(1), key(2)];
            let part = |topic: usize, index, records| {
                let mut fetched = Fetched::nothing(Offset(50), Offset(3));
                fetched.slice.records = records;
                Part { topic: &keys[topic], index, fetched, successor: None }
            };
            let mut parts = vec![
                part(0, 0, Records::Range { file: file.clone(), position: 100, size: 300 }),
                part(0, 1, Records::Copied("copied".into())),
                part(1, 2, Records::default()),
            ];
            parts[2].fetched.error = Some(ErrorCode::NotLeaderOrFollower);
            parts[2].fetched.diverging = Some((LeaderEpoch(4), Offset(40)));
            parts[2].successor =
                Some(Successor { epoch: LeaderEpoch(6), broker: &broker, endpoint: &endpoint });
            let session_id = if version >= 7 { 77 } else { 0 };
            let pieces =
                encode(Header { version, correlation_id: 5, old: None }, session_id, 30, parts);
            let load = |(bytes, range): (Bytes, Option<Slice>)| {
                [bytes, range.unwrap_or_default().records.load().unwrap()]
            };
            let ours: Bytes = pieces.into_iter().flat_map(load).flatten().collect();

            let data = |index, records: &[u8]| {
                let data = PartitionData::default().with_partition_index(index);
                let data = data.with_high_watermark(50).with_last_stable_offset(50);
                data.with_log_start_offset(3).with_records(Some(Bytes::copy_from_slice(records)))
            };
            let moved = data(2, b"")
                .with_error_code(6)
                .with_diverging_epoch(EpochEndOffset::default().with_epoch(4).with_end_offset(40))
                .with_current_leader(
                    LeaderIdAndEpoch::default().with_leader_id(2.into()).with_leader_epoch(6),
                );
            let topic = |n: u8, partitions| {
                let topic = FetchableTopicResponse::default().with_partitions(partitions);
                topic
                    .with_topic(text(&format!("topic-{n}")).into())
                    .with_topic_id(Uuid([n; 16]).into())
            };
            let node = NodeEndpoint::default().with_node_id(2.into()).with_host(text("next"));
            let theirs = FetchResponse::default()
                .with_session_id(session_id)
                .with_throttle_time_ms(30)
                .with_responses(vec![
                    topic(1, vec![data(0, &[9; 300]), data(1, b"copied")]),
                    topic(2, vec![moved]),
                ])
                .with_node_endpoints(vec![node.with_port(9092).with_rack(Some(text("b")))]);
            assert_eq!(ours, encode_response(&theirs, version, 5).unwrap(), "v{version}");
            assert!(version < 13 || decode_fetch_response(ours.slice(4..), version).is_ok());
        }
    }
}
