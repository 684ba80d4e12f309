//! Fetch responses, encoded by hand around the file ranges that go out by `sendfile`.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::protocol::Decodable;
use penstock_core::protocol::PRODUCE_TIMES_TAG;
use penstock_core::{ErrorCode, LeaderEpoch, NodeId, Offset, ProducerId};

use crate::TopicKey;
use crate::shape::Field::{Blob, Each, Struct, Tag};
use crate::shape::{Field, INT16, INT32, INT64, TEXT, UUID, Walker, since};
use crate::writer::{CurrentLeader, Pieces, Records, Writer};

/// The layout from v13 on, which is all that a follower reads.
const SHAPE: &[Field] = &[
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

/// The fields of a response besides its topics.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub version: i16,
    pub correlation_id: i32,
    pub throttle_ms: i32,
    pub error: Option<ErrorCode>,
    pub session_id: i32,
    /// The value of [`PRODUCE_TIMES_TAG`], which is left out beside a leader's address.
    pub produce_times: Option<[u64; 2]>,
}

/// What a response says of one partition, apart from its records.
#[derive(Clone, Debug, Default)]
pub struct PartitionState {
    pub error: Option<ErrorCode>,
    pub high_watermark: Offset,
    pub last_stable: Offset,
    pub log_start: Offset,
    /// The producer and first offset of each aborted transaction that the records may be part of.
    pub aborted: Vec<(ProducerId, Offset)>,
    /// The reader's log diverges from the leader's at or before the end of this epoch.
    pub diverging: Option<(LeaderEpoch, Offset)>,
    pub preferred_replica: Option<NodeId>,
}

pub struct Part<'a, F> {
    pub topic: &'a TopicKey,
    pub index: i32,
    pub state: PartitionState,
    pub records: Records<F>,
    pub current_leader: Option<CurrentLeader<'a>>,
}

impl PartitionState {
    pub fn new(high_watermark: Offset, log_start: Offset) -> Self {
        Self { high_watermark, last_stable: high_watermark, log_start, ..Self::default() }
    }

    pub fn error(code: ErrorCode) -> Self {
        Self { error: Some(code), ..Self::new(Offset::NONE, Offset::NONE) }
    }
}

/// Decodes a frame's body in v13 or later. One pass checks the lengths, and no record is copied.
pub fn decode(frame: Bytes, version: i16) -> Result<FetchResponse, String> {
    let undecodable =
        |cause: &dyn std::fmt::Display| format!("its response does not decode: {cause}");
    let mut walker = Walker::new(&frame, version, true, frame.len());
    walker.walk(&[INT32]).map_err(|fault| undecodable(&fault))?;
    let mut body = frame.slice_ref(walker.rest());
    walker.walk(SHAPE).map_err(|fault| undecodable(&fault))?;
    FetchResponse::decode(&mut body, version).map_err(|fault| undecodable(&fault))
}

/// Reads [`Head::produce_times`] from a decoded response.
pub fn produce_times(response: &FetchResponse) -> Option<[u64; 2]> {
    let (fields, _) = response.unknown_tagged_fields.get(&PRODUCE_TIMES_TAG)?.as_chunks();
    Some(fields.first_chunk::<2>()?.map(u64::from_be_bytes))
}

/// The partitions of one topic are listed together where they follow each other.
pub fn encode<F>(head: Head, mut parts: Vec<Part<F>>) -> Pieces<F> {
    let room = parts.iter().map(|part| 64 + part.records.copied_bytes()).sum();
    let mut out = Writer::start(head.correlation_id, head.version >= 12, room);
    out.bytes.put_i32(head.throttle_ms);
    if head.version >= 7 {
        out.bytes.put_i16(head.error.map_or(0, i16::from));
        out.bytes.put_i32(head.session_id);
    }
    out.length(parts.chunk_by(|a, b| a.topic == b.topic).count());
    for parts in parts.chunk_by_mut(|a, b| a.topic == b.topic) {
        match parts[0].topic {
            TopicKey::Name(name) => out.text(Some(name)),
            TopicKey::Id(id) => out.bytes.put_slice(&id.0.0),
        }
        out.length(parts.len());
        parts.iter_mut().for_each(|part| put_partition(part, head.version, &mut out));
        out.no_tags();
    }
    let has_leaders = || parts.iter().any(|part| part.current_leader.is_some());
    match head.produce_times.filter(|_| out.is_flexible && !has_leaders()) {
        Some(times) => {
            [1, PRODUCE_TIMES_TAG as usize, 16].into_iter().for_each(|value| out.varint(value));
            times.into_iter().for_each(|value| out.bytes.put_u64(value));
        }
        None => put_endpoints(&parts, head.version, &mut out),
    }
    out.finish()
}

fn put_partition<F>(part: &mut Part<F>, version: i16, out: &mut Writer<F>) {
    let Part { index, state, records, current_leader, .. } = part;
    out.bytes.put_i32(*index);
    out.bytes.put_i16(state.error.map_or(0, i16::from));
    out.bytes.put_i64(state.high_watermark.0);
    out.bytes.put_i64(state.last_stable.0);
    if version >= 5 {
        out.bytes.put_i64(state.log_start.0);
    }
    out.length(state.aborted.len());
    for (producer, first) in &state.aborted {
        out.bytes.put_i64(producer.0);
        out.bytes.put_i64(first.0);
        out.no_tags();
    }
    if version >= 11 {
        out.bytes.put_i32(state.preferred_replica.map_or(-1, |node| node.0));
    }
    out.records(records);
    if !out.is_flexible {
        return;
    }
    out.varint(usize::from(state.diverging.is_some()) + usize::from(current_leader.is_some()));
    if let Some((epoch, end)) = state.diverging {
        out.bytes.put_slice(&[0, 13]);
        out.bytes.put_i32(epoch.0);
        out.bytes.put_i64(end.0);
        out.no_tags();
    }
    if let Some(leader) = current_leader {
        out.bytes.put_slice(&[1, 9]);
        out.bytes.put_i32(leader.broker.id.0);
        out.bytes.put_i32(leader.epoch.0);
        out.no_tags();
    }
}

fn put_endpoints<F>(parts: &[Part<F>], version: i16, out: &mut Writer<F>) {
    let leaders: Vec<_> = parts.iter().filter_map(|part| part.current_leader.as_ref()).collect();
    if version < 16 || leaders.is_empty() {
        return out.no_tags();
    }
    let mut value = Writer::<F>::new(true, 0);
    value.endpoints(leaders);
    out.bytes.put_slice(&[1, 0]);
    out.varint(value.bytes.len());
    out.bytes.put_slice(&value.bytes);
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::FetchResponse;
    use kafka_protocol::messages::fetch_response::*;
    use penstock_core::metadata::Broker;
    use penstock_core::{Endpoint, TopicId, Uuid};

    use super::*;
    use crate::{encode_response, text};

    #[test]
    fn a_follower_reads_the_produce_times_that_its_leader_adds() {
        for times in [None, Some([7, 9000])] {
            let head = Head { version: 15, produce_times: times, ..Head::default() };
            let (frame, _) = encode::<()>(head, Vec::new()).swap_remove(0);
            assert_eq!(produce_times(&decode(frame.slice(4..), 15).unwrap()), times);
        }
    }

    #[test]
    fn every_version_is_what_the_codec_would_write() {
        let endpoint = Endpoint { host: "next".into(), port: 9092 };
        let broker = Broker { id: NodeId(2), rack: Some("b".into()), ..Broker::default() };
        for version in 4..=18 {
            let key = |n: u8| match version {
                ..13 => TopicKey::Name(text(&format!("topic-{n}"))),
                _ => TopicKey::Id(TopicId(Uuid([n; 16]))),
            };
            let keys = [key(1), key(2)];
            let part = |topic: usize, index, records| {
                let state = PartitionState::new(Offset(50), Offset(3));
                Part { topic: &keys[topic], index, state, records, current_leader: None }
            };
            let mut parts = vec![
                part(0, 0, Records::File { range: Bytes::from(vec![9; 300]), size: 300 }),
                part(0, 1, Records::Copied("copied".into())),
                part(1, 2, Records::Copied(Bytes::new())),
            ];
            parts[2].state.error = Some(ErrorCode::NotLeaderOrFollower);
            parts[2].state.diverging = Some((LeaderEpoch(4), Offset(40)));
            parts[2].current_leader =
                Some(CurrentLeader { epoch: LeaderEpoch(6), broker: &broker, endpoint: &endpoint });
            let session_id = if version >= 7 { 77 } else { 0 };
            let head =
                Head { version, correlation_id: 5, throttle_ms: 30, session_id, ..Head::default() };
            let pieces = encode(head, parts);
            let load = |(bytes, range): (Bytes, Option<Bytes>)| [bytes, range.unwrap_or_default()];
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
            assert!(version < 13 || decode(ours.slice(4..), version).is_ok());
        }
    }
}
