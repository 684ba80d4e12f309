//! RPCs on the wire. They share the inter-broker listener with Kafka's requests, under an API key
//! that Kafka does not use. A request is that key, a version, and a postcard value. A response has
//! no key.

use bytes::Bytes;
use penstock_coordinator::share::{ShareState, StateEpoch};
use penstock_core::metadata::format::TaggedFields;
use penstock_core::{ErrorCode, Offset, PartitionId};
use penstock_protocol::frame::{self, PREFIX_BYTES};
use penstock_storage::log::History;
use serde::{Deserialize, Serialize};

use crate::message::{Rpc, RpcOutcome, RpcResponse};

pub(crate) const API_KEY: i16 = 10_000;
const KEY: [u8; 2] = API_KEY.to_be_bytes();
/// The version of transaction RPCs, and of every error response.
const TRANSACTIONS: [u8; 2] = 1i16.to_be_bytes();
/// The version of repair RPCs, which end with tagged fields.
const REPAIRS: [u8; 2] = 2i16.to_be_bytes();
/// The version of the RPCs of share groups, tiered storage and links, which need feature level 2 and end
/// with tagged fields.
const LEVEL_2: [u8; 2] = 3i16.to_be_bytes();

/// A response in the version of level 2.
#[derive(Serialize, Deserialize)]
enum Value {
    State(StateEpoch, Option<ShareState>),
    HighWatermark(Offset),
    History(Box<History>),
}

pub(crate) fn is_request(frame: &[u8]) -> bool {
    frame.starts_with(&KEY)
}

/// A whole frame, with its length.
fn frame(key: &[u8], version: [u8; 2], value: &impl Serialize) -> Bytes {
    let start = [&[0; PREFIX_BYTES], key, &version].concat();
    frame::finish(postcard::to_extend(value, start).expect("plain data encodes"), 0)
}

pub(super) fn request(number: u64, partition: PartitionId, rpc: &Rpc) -> Bytes {
    match rpc {
        Rpc::Repair(..) => frame(&KEY, REPAIRS, &(number, partition, rpc, TaggedFields::default())),
        Rpc::ShareState(..) | Rpc::HighWatermark | Rpc::History(..) | Rpc::CommitLinked(..) => {
            frame(&KEY, LEVEL_2, &(number, partition, rpc, TaggedFields::default()))
        }
        _ => frame(&KEY, TRANSACTIONS, &(number, partition, rpc)),
    }
}

pub(super) fn read_request(frame: &[u8]) -> Option<(u64, PartitionId, Rpc)> {
    match frame.strip_prefix(&KEY)?.split_first_chunk()? {
        (&(TRANSACTIONS | REPAIRS | LEVEL_2), body) => postcard::from_bytes(body).ok(),
        _ => None,
    }
}

pub(super) fn response(number: u64, outcome: RpcOutcome) -> Bytes {
    let tagged = |value| frame(&[], LEVEL_2, &(number, value, TaggedFields::default()));
    let serial = match outcome {
        Ok(RpcResponse::ShareState(epoch, state)) => return tagged(Value::State(epoch, state)),
        Ok(RpcResponse::HighWatermark(offset)) => return tagged(Value::HighWatermark(offset)),
        Ok(RpcResponse::History(history)) => return tagged(Value::History(history)),
        Ok(RpcResponse::Repair(response)) => {
            return frame(&[], REPAIRS, &(number, response, TaggedFields::default()));
        }
        Ok(RpcResponse::Serial(serial)) => Ok(serial),
        Err(code) => Err(code),
    };
    frame(&[], TRANSACTIONS, &(number, serial))
}

pub(super) fn read_response(frame: &[u8]) -> Option<(u64, RpcOutcome)> {
    match frame.split_first_chunk()? {
        (&TRANSACTIONS, body) => {
            let (number, serial): (_, Result<_, ErrorCode>) = postcard::from_bytes(body).ok()?;
            Some((number, serial.map(RpcResponse::Serial)))
        }
        (&LEVEL_2, body) => {
            let (number, value) = postcard::from_bytes(body).ok()?;
            let response = match value {
                Value::State(epoch, state) => RpcResponse::ShareState(epoch, state),
                Value::HighWatermark(offset) => RpcResponse::HighWatermark(offset),
                Value::History(history) => RpcResponse::History(history),
            };
            Some((number, Ok(response)))
        }
        (&REPAIRS, body) => {
            let (number, response) = postcard::from_bytes(body).ok()?;
            Some((number, Ok(RpcResponse::Repair(response))))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use penstock_coordinator::share::StateRequest;
    use penstock_coordinator::transactions::ProducerIdAndEpoch;
    use penstock_core::{LeaderEpoch, NodeId, Offset, ProducerId, TopicId, Uuid};
    use penstock_replication::{RangeStatus, RepairRequest, RepairResponse};

    use super::*;

    const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid([7; 16])), index: 1 };

    fn share_state() -> ShareState {
        ShareState {
            leader_epoch: LeaderEpoch(1),
            end: Offset(10),
            in_flight: vec![(Offset(3)..Offset(5), 2)],
        }
    }

    #[test]
    fn requests_keep_their_bytes() {
        let id_and_epoch = ProducerIdAndEpoch { producer: ProducerId(3), epoch: 4 };
        let (named, excerpt) = ([&[7; 16][..], &[2]].concat(), Offset(5)..Offset(6));
        for (rpc, version, body) in [
            (
                Rpc::VerifyTxn("a".into(), id_and_epoch, PARTITION),
                1,
                [&[0, 1, b'a', 6, 8], &named[..]].concat(),
            ),
            (
                Rpc::AddToTxn("a".into(), id_and_epoch, PARTITION, 5),
                1,
                [&[3, 1, b'a', 6, 8], &named[..], &[5]].concat(),
            ),
            (Rpc::Repair(NodeId(2), RepairRequest::Excerpt(excerpt)), 2, vec![2, 4, 0, 10, 12, 0]),
            (
                Rpc::ShareState(
                    "a".into(),
                    PARTITION,
                    StateRequest::Write { state_epoch: 7, version: 8, state: share_state() },
                ),
                3,
                [&[5, 1, b'a'], &named[..], &[1, 7, 8, 2, 20, 1, 6, 10, 4, 0]].concat(),
            ),
            (Rpc::HighWatermark, 3, vec![6, 0]),
            (
                Rpc::CommitLinked(NodeId(2), "a".into(), vec![(PARTITION, Offset(5), "m".into())]),
                3,
                [&[8, 4, 1, b'a', 1], &named[..], &[10, 1, b'm', 0]].concat(),
            ),
            (Rpc::History(LeaderEpoch(1), Offset(5)), 3, vec![7, 2, 10, 0]),
            (Rpc::Repair(NodeId(2), RepairRequest::Recheck(Offset(5))), 2, vec![2, 4, 1, 10, 0]),
        ] {
            let frame = request(9, PARTITION, &rpc).slice(4..);
            assert_eq!(frame, [&[0x27, 0x10, 0, version, 9], &named[..], &body].concat());
            assert_eq!(request(9, PARTITION, &read_request(&frame).unwrap().2).slice(4..), frame);
        }
    }

    #[test]
    fn responses_keep_their_bytes() {
        let repair = |holding| {
            Ok(RpcResponse::Repair(Box::new(RepairResponse {
                is_intact: true,
                gaps_below: Offset(1),
                holding,
            })))
        };
        let (batches, reached, epoch_after) = (Bytes::from_static(b"b"), Offset(2), LeaderEpoch(3));
        for (outcome, bytes) in [
            (Ok(RpcResponse::Serial(5)), &[0, 1, 9, 0, 5][..]),
            (
                Ok(RpcResponse::ShareState(5, Some(share_state()))),
                &[0, 3, 9, 0, 5, 1, 2, 20, 1, 6, 10, 4, 0],
            ),
            (Ok(RpcResponse::History(Box::default())), &[0, 3, 9, 2, 0, 0, 0, 0, 0]),
            (Ok(RpcResponse::HighWatermark(Offset(5))), &[0, 3, 9, 1, 10, 0]),
            (
                repair(RangeStatus::Lost { until: Offset(2), bytes: 7, epoch: epoch_after }),
                &[0, 2, 9, 1, 2, 3, 4, 7, 6, 0],
            ),
            (repair(RangeStatus::Missing), &[0, 2, 9, 1, 2, 0, 0]),
            (repair(RangeStatus::Damaged { until: Offset(2) }), &[0, 2, 9, 1, 2, 1, 4, 0]),
            (
                repair(RangeStatus::Intact { batches, reached, epoch_after }),
                &[0, 2, 9, 1, 2, 2, 1, b'b', 4, 6, 0],
            ),
        ] {
            assert_eq!(response(9, outcome.clone()).slice(4..), bytes);
            assert_eq!(read_response(bytes), Some((9, outcome)));
        }
    }
}
