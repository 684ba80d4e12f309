//! AlterPartitionReassignments: starts, changes or cancels reassignments.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use bytes::Bytes;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use penstock_controller::{Reassignment, Request};
use penstock_core::protocol::THROTTLE_TAG;

use super::elect_leaders::named_partition;
use super::{ask_controller_if, each_outcome};
use crate::api::prelude::*;

/// The throttle among a request's tagged fields.
pub(super) fn throttle(fields: &BTreeMap<i32, Bytes>) -> Outcome<Option<NonZeroU64>> {
    let read = |bytes: &Bytes| {
        let rate = bytes[..].try_into().ok().and_then(|it| NonZeroU64::new(u64::from_be_bytes(it)));
        rate.ok_or_else(|| ErrorCode::InvalidRequest.because("a throttle is 8 bytes, and above 0"))
    };
    fields.get(&THROTTLE_TAG).map(read).transpose()
}

pub(super) fn throttle_field(rate: NonZeroU64) -> (i32, Bytes) {
    (THROTTLE_TAG, Bytes::copy_from_slice(&rate.get().to_be_bytes()))
}

impl Handler for AlterPartitionReassignmentsRequest {
    const SHAPE: &'static [Field] =
        &[INT32, since(1, &INT8), Each(&Struct(&[TEXT, Each(&Struct(&[INT32, Each(&INT32)]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let allow_replication_factor_change = self.allow_replication_factor_change;
        let mut response = AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(allow_replication_factor_change);
        let mut reassignments = Vec::new();
        for topic in self.topics {
            let mut result =
                ReassignableTopicResponse::default().with_name(text(&topic.name).into());
            for asked in topic.partitions {
                let target = asked.replicas.map(|ids| ids.iter().map(|id| NodeId(id.0)).collect());
                reassignments.push(Reassignment {
                    partition: named_partition(&topic.name, asked.partition_index),
                    target,
                });
                let partition = ReassignablePartitionResponse::default();
                result.partitions.push(partition.with_partition_index(asked.partition_index));
            }
            response.responses.push(result);
        }
        let request = match throttle(&self.unknown_tagged_fields) {
            Ok(None) => {
                Request::AlterReassignments { reassignments, allow_replication_factor_change }
            }
            Ok(Some(throttle)) => {
                response.unknown_tagged_fields.extend([throttle_field(throttle)]);
                Request::AlterThrottledReassignments {
                    reassignments,
                    allow_replication_factor_change,
                    throttle,
                }
            }
            Err(error) => {
                (response.error_code, response.error_message) = error_fields::<()>(&Err(error));
                return call.reply(&response.with_responses(Vec::new()));
            }
        };
        ask_controller_if(Operation::Alter, request, self.timeout_ms, call, move |call, reply| {
            (response.error_code, response.error_message) = error_fields(&reply);
            let mut next = each_outcome(reply);
            for result in response.responses.iter_mut().flat_map(|topic| &mut topic.partitions) {
                (result.error_code, result.error_message) = error_fields(&next());
            }
            call.reply(&response)
        })
    }
}
