//! Errands on the wire. They share the brokers' listener with Kafka's requests, under a key that
//! is no API's: the key, a version, then a postcard value. A reply has no key.

use bytes::Bytes;
use penstock_core::metadata::format::TaggedFields;
use penstock_core::{ErrorCode, PartitionId};
use serde::Serialize;

use super::{Errand, Outcome, Returned};

pub(crate) const API_KEY: i16 = 10_000;
const KEY: [u8; 2] = API_KEY.to_be_bytes();
/// Of a transaction's errands, and of every refusal.
const TRANSACTIONS: [u8; 2] = 1i16.to_be_bytes();
/// Of a repair's errands, which end with tagged fields.
const REPAIRS: [u8; 2] = 2i16.to_be_bytes();

pub(crate) fn is_errand(frame: &[u8]) -> bool {
    frame.starts_with(&KEY)
}

/// A whole frame, with its length.
fn frame(key: &[u8], version: [u8; 2], value: &impl Serialize) -> Bytes {
    let mut frame =
        postcard::to_extend(value, [&[0; 4], key, &version].concat()).expect("plain data encodes");
    let size = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    frame.into()
}

pub(super) fn request(number: u64, partition: PartitionId, errand: &Errand) -> Bytes {
    match errand {
        Errand::Repair(..) => {
            frame(&KEY, REPAIRS, &(number, partition, errand, TaggedFields::default()))
        }
        _ => frame(&KEY, TRANSACTIONS, &(number, partition, errand)),
    }
}

pub(super) fn read_request(frame: &[u8]) -> Option<(u64, PartitionId, Errand)> {
    match frame.strip_prefix(&KEY)?.split_first_chunk()? {
        (&(TRANSACTIONS | REPAIRS), body) => postcard::from_bytes(body).ok(),
        _ => None,
    }
}

pub(super) fn reply(number: u64, outcome: Outcome) -> Bytes {
    let serial = match outcome {
        Ok(Returned::Repair(response)) => {
            return frame(&[], REPAIRS, &(number, response, TaggedFields::default()));
        }
        Ok(Returned::Serial(serial)) => Ok(serial),
        Err(code) => Err(code),
    };
    frame(&[], TRANSACTIONS, &(number, serial))
}

pub(super) fn read_reply(frame: &[u8]) -> Option<(u64, Outcome)> {
    match frame.split_first_chunk()? {
        (&TRANSACTIONS, body) => {
            let (number, serial): (_, Result<_, ErrorCode>) = postcard::from_bytes(body).ok()?;
            Some((number, serial.map(Returned::Serial)))
        }
        (&REPAIRS, body) => {
            let (number, response) = postcard::from_bytes(body).ok()?;
            Some((number, Ok(Returned::Repair(response))))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use penstock_coordinator::transactions::ProducerIdAndEpoch;
    use penstock_core::{LeaderEpoch, NodeId, Offset, ProducerId, TopicId, Uuid};

    use super::*;
    use crate::relay::{Holding, RepairRequest, RepairResponse};

    const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid([7; 16])), index: 1 };

    #[test]
    fn requests_keep_their_bytes() {
        let holder = ProducerIdAndEpoch { producer: ProducerId(3), epoch: 4 };
        let (named, excerpt) = ([&[7; 16][..], &[2]].concat(), Offset(5)..Offset(6));
        for (errand, version, body) in [
            (
                Errand::Verify("a".into(), holder, PARTITION),
                1,
                [&[0, 1, b'a', 6, 8], &named[..]].concat(),
            ),
            (
                Errand::Repair(NodeId(2), RepairRequest::Excerpt(excerpt)),
                2,
                vec![2, 4, 0, 10, 12, 0],
            ),
            (Errand::Repair(NodeId(2), RepairRequest::Recheck(Offset(5))), 2, vec![2, 4, 1, 10, 0]),
        ] {
            let frame = request(9, PARTITION, &errand).slice(4..);
            assert_eq!(frame, [&[0x27, 0x10, 0, version, 9], &named[..], &body].concat());
            assert_eq!(request(9, PARTITION, &read_request(&frame).unwrap().2).slice(4..), frame);
        }
    }

    #[test]
    fn replies_keep_their_bytes() {
        let repair = |holding| {
            Ok(Returned::Repair(Box::new(RepairResponse {
                is_intact: true,
                gaps_below: Offset(1),
                holding,
            })))
        };
        let (batches, reached, epoch_after) = (Bytes::from_static(b"b"), Offset(2), LeaderEpoch(3));
        for (outcome, bytes) in [
            (Ok(Returned::Serial(5)), &[0, 1, 9, 0, 5][..]),
            (
                repair(Holding::Lost { until: Offset(2), bytes: 7, epoch: epoch_after }),
                &[0, 2, 9, 1, 2, 3, 4, 7, 6, 0],
            ),
            (repair(Holding::Missing), &[0, 2, 9, 1, 2, 0, 0]),
            (repair(Holding::Damaged { until: Offset(2) }), &[0, 2, 9, 1, 2, 1, 4, 0]),
            (
                repair(Holding::Intact { batches, reached, epoch_after }),
                &[0, 2, 9, 1, 2, 2, 1, b'b', 4, 6, 0],
            ),
        ] {
            assert_eq!(reply(9, outcome.clone()).slice(4..), bytes);
            assert_eq!(read_reply(bytes), Some((9, outcome)));
        }
    }
}
