//! OffsetCommit, which is answered once the offsets are replicated.

use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use penstock_coordinator::{Position, Request};
use penstock_core::{ErrorCode, LeaderEpoch, Offset};

use super::{ask_group, fill_in, identity, named, owned, topic_code};
use crate::api::{Call, Handler, Step, Upgrade};
use crate::wire::shape::Field::{During, Each, Struct};
use crate::wire::shape::{Field, INT32, INT64, TEXT, since};
use crate::wire::text;

const PARTITION: &[Field] = &[INT32, INT64, since(6, &INT32), TEXT];

impl Handler for OffsetCommitRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        INT32,
        TEXT,
        since(7, &TEXT),
        During(2, 4, &INT64),
        Each(&Struct(&[TEXT, Each(&Struct(PARTITION))])),
    ];

    const UPGRADE: Option<Upgrade> = Some(from_v1);

    fn handle(self, call: &mut Call) -> Step {
        let (mut positions, mut response) = (Vec::new(), OffsetCommitResponse::default());
        for topic in &self.topics {
            let mut result =
                OffsetCommitResponseTopic::default().with_name(text(&topic.name).into());
            let code = topic_code(&topic.name, call);
            for asked in &topic.partitions {
                let position = Position {
                    offset: Offset(asked.committed_offset),
                    leader_epoch: LeaderEpoch(asked.committed_leader_epoch),
                    metadata: owned(&asked.committed_metadata).unwrap_or_default(),
                };
                positions.extend(
                    (code == 0).then(|| (named(&topic.name, asked.partition_index), position)),
                );
                result.partitions.push(
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(asked.partition_index)
                        .with_error_code(code),
                );
            }
            response.topics.push(result);
        }
        let request = Request::Commit {
            who: identity(
                &self.member_id,
                &self.group_instance_id,
                self.generation_id_or_member_epoch,
            ),
            positions,
            retention_ms: Some(self.retention_time_ms).filter(|ms| *ms != -1),
        };
        ask_group(&self.group_id, Ok(request), call, move |call, mut reply| {
            if let Err(error) = &mut reply
                && call.header.version < 9
                && matches!(error.code, ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch)
            {
                error.code = ErrorCode::IllegalGeneration;
            }
            let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            fill_in(results.map(|result| &mut result.error_code), reply);
            call.reply(&response)
        })
    }
}

/// Sarama sends v1. It has no retention time, and has a timestamp with each offset, which we drop.
fn from_v1(mut v1: &[u8]) -> Option<Vec<u8>> {
    fn copy<const N: usize>(from: &mut &[u8], to: &mut Vec<u8>) -> Option<[u8; N]> {
        let bytes = from.split_off(..N)?;
        to.extend_from_slice(bytes);
        bytes.try_into().ok()
    }
    fn copy_text(from: &mut &[u8], to: &mut Vec<u8>) -> Option<()> {
        let size = i16::from_be_bytes(copy(from, to)?).max(0) as usize;
        to.extend_from_slice(from.split_off(..size)?);
        Some(())
    }
    let (from, mut v2) = (&mut v1, Vec::new());
    copy_text(from, &mut v2)?;
    copy::<4>(from, &mut v2)?;
    copy_text(from, &mut v2)?;
    v2.extend((-1i64).to_be_bytes());
    for _ in 0..i32::from_be_bytes(copy(from, &mut v2)?) {
        copy_text(from, &mut v2)?;
        for _ in 0..i32::from_be_bytes(copy(from, &mut v2)?) {
            copy::<12>(from, &mut v2)?;
            from.split_off(..8)?;
            copy_text(from, &mut v2)?;
        }
    }
    Some(v2)
}
