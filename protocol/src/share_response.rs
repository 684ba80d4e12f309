//! ShareFetch responses, encoded by hand around the file ranges that go out by `sendfile`, and
//! ShareAcknowledge responses, which are the same without the records.

use std::ops::Range;

use bytes::BufMut;
use penstock_core::{ApiError, Offset, PartitionId};

use crate::error_message;
use crate::writer::{CurrentLeader, Pieces, Records, Writer};

/// The fields of a response besides its topics.
#[derive(Clone, Copy, Default)]
pub struct Head<'a> {
    /// False for ShareAcknowledge.
    pub is_fetch: bool,
    pub version: i16,
    pub correlation_id: i32,
    pub throttle_ms: i32,
    pub error: Option<&'a ApiError>,
    /// How long acquired records are locked.
    pub lock_ms: i32,
}

pub struct Part<'a, F> {
    pub id: PartitionId,
    /// The error of the fetch, and that of the acknowledgements.
    pub error: Option<ApiError>,
    pub acknowledged: Option<ApiError>,
    pub current_leader: Option<CurrentLeader<'a>>,
    pub records: Records<F>,
    /// The offsets that the member has acquired, with their delivery counts.
    pub acquired: Vec<(Range<Offset>, i16)>,
}

fn put_error<F>(error: Option<&ApiError>, out: &mut Writer<F>) {
    out.bytes.put_i16(error.map_or(0, |error| error.code.into()));
    out.text(error.and_then(error_message).as_deref());
}

/// The partitions of one topic are listed together where they follow each other.
pub fn encode<F>(head: Head, mut parts: Vec<Part<F>>) -> Pieces<F> {
    let size = |part: &Part<F>| 64 + part.records.copied_bytes() + 19 * part.acquired.len();
    let mut out = Writer::start(head.correlation_id, true, parts.iter().map(size).sum());
    out.bytes.put_i32(head.throttle_ms);
    put_error(head.error, &mut out);
    if head.is_fetch || head.version >= 2 {
        out.bytes.put_i32(head.lock_ms);
    }
    out.length(parts.chunk_by(|a, b| a.id.topic == b.id.topic).count());
    for parts in parts.chunk_by_mut(|a, b| a.id.topic == b.id.topic) {
        out.bytes.put_slice(&parts[0].id.topic.0.0);
        out.length(parts.len());
        parts.iter_mut().for_each(|part| put_partition(part, head.is_fetch, &mut out));
        out.no_tags();
    }
    out.endpoints(parts.iter().filter_map(|part| part.current_leader.as_ref()).collect());
    out.no_tags();
    out.finish()
}

fn put_partition<F>(part: &mut Part<F>, is_fetch: bool, out: &mut Writer<F>) {
    out.bytes.put_i32(part.id.index);
    if is_fetch {
        put_error(part.error.as_ref(), out);
    }
    put_error(part.acknowledged.as_ref(), out);
    let leader = part.current_leader.as_ref().map_or([-1; 2], |it| [it.broker.id.0, it.epoch.0]);
    leader.into_iter().for_each(|number| out.bytes.put_i32(number));
    out.no_tags();
    if is_fetch {
        out.records(&mut part.records);
        out.length(part.acquired.len());
        for (offsets, deliveries) in &part.acquired {
            out.bytes.put_i64(offsets.start.0);
            out.bytes.put_i64(offsets.end.0 - 1);
            out.bytes.put_i16(*deliveries);
            out.no_tags();
        }
    }
    out.no_tags();
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use kafka_protocol::messages::{ShareAcknowledgeRequest, ShareFetchRequest};
    use penstock_core::metadata::Broker;
    use penstock_core::{Endpoint, ErrorCode, LeaderEpoch, NodeId, TopicId, Uuid};

    use super::*;
    use crate::decode_response;

    /// A response without its length: one partition with records, and one whose leader has changed.
    fn sample(is_fetch: bool, version: i16) -> Bytes {
        let endpoint = Endpoint { host: "next".into(), port: 9092 };
        let broker = Broker { id: NodeId(2), ..Broker::default() };
        let part = |topic, records| Part {
            id: PartitionId { topic: TopicId(Uuid([topic; 16])), index: 3 },
            error: None,
            acknowledged: None,
            current_leader: None,
            records,
            acquired: Vec::new(),
        };
        let read = Part {
            acquired: vec![(Offset(5)..Offset(9), 2)],
            ..part(1, Records::File { range: Bytes::from(vec![9; 300]), size: 300 })
        };
        let moved = Part {
            error: Some(ErrorCode::NotLeaderOrFollower.because("moved")),
            acknowledged: Some(ErrorCode::InvalidRecordState.because("lost")),
            current_leader: Some(CurrentLeader {
                epoch: LeaderEpoch(6),
                broker: &broker,
                endpoint: &endpoint,
            }),
            ..part(2, Records::Copied(Bytes::new()))
        };
        let head = Head { is_fetch, version, lock_ms: 7, ..Head::default() };
        let load = |(bytes, range): (Bytes, Option<Bytes>)| [bytes, range.unwrap_or_default()];
        encode(head, vec![read, moved]).into_iter().flat_map(load).flatten().skip(4).collect()
    }

    #[test]
    fn the_codec_reads_every_version_of_both_responses() {
        for version in 1..=2 {
            let mut body = sample(true, version);
            let (_, fetched) = decode_response::<ShareFetchRequest>(&mut body, version).unwrap();
            let [read, moved] = [0, 1].map(|topic| &fetched.responses[topic].partitions[0]);
            let acquired = &read.acquired_records[0];
            assert_eq!(
                (acquired.first_offset, acquired.last_offset, acquired.delivery_count),
                (5, 8, 2)
            );
            assert_eq!(read.records.as_deref(), Some(&[9; 300][..]));
            assert_eq!(
                (moved.error_code, moved.acknowledge_error_code, moved.current_leader.leader_id),
                (6, 121, 2)
            );
            assert_eq!(
                (fetched.acquisition_lock_timeout_ms, fetched.node_endpoints[0].port, body.len()),
                (7, 9092, 0)
            );

            let mut body = sample(false, version);
            let (_, answered) =
                decode_response::<ShareAcknowledgeRequest>(&mut body, version).unwrap();
            let moved = &answered.responses[1].partitions[0];
            assert_eq!((moved.error_code, moved.error_message.as_deref()), (121, Some("lost")));
            assert_eq!(
                (moved.current_leader.leader_epoch, answered.node_endpoints.len(), body.len()),
                (6, 1, 0)
            );
        }
    }
}
