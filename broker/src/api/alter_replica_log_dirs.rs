//! AlterReplicaLogDirs: moves this node's replicas between its log directories, or chooses the
//! directory of a replica that is yet to come.

use std::path::Path;

use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use penstock_core::PartitionId;
use penstock_core::metadata::FeatureLevel;

use super::alter_partition_reassignments::{throttle, throttle_field};
use crate::api::gather::ask_partitions;
use crate::api::prelude::*;
use crate::message::{AlterLogDir, PartitionRequest, QueryOutcome};
use crate::view::Route;

impl Handler for AlterReplicaLogDirsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT, Each(&Struct(&[TEXT, Each(&INT32)]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let (node, image) = (&call.ctx.node, &call.ctx.view.image);
        let allowed = call.auth().require(Operation::Alter, CLUSTER);
        let throttle = match allowed.and_then(|()| throttle(&self.unknown_tagged_fields)) {
            // A release that reads only level 1 could not complete a move that a crash interrupts.
            Ok(_) if image.level < FeatureLevel::V2 => Err(ErrorCode::UnsupportedVersion),
            other => other.map_err(|error| error.code),
        };
        let log_dirs = Vec::from_iter(node.config.absolute_log_dirs());
        let cordoned = node.cordoned_log_dirs(image);
        let (mut requests, mut response) = (Vec::new(), AlterReplicaLogDirsResponse::default());
        response.unknown_tagged_fields.extend(throttle.ok().flatten().map(throttle_field));
        for dir in &self.dirs {
            let wanted = throttle.and_then(|throttle| {
                let found = log_dirs.iter().position(|path| path == Path::new(&*dir.path));
                match found.ok_or(ErrorCode::LogDirNotFound)? {
                    log_dir if node.is_hung(log_dir) => Err(ErrorCode::KafkaStorageError),
                    log_dir => {
                        Ok(AlterLogDir { log_dir, is_cordoned: cordoned[log_dir], throttle })
                    }
                }
            });
            for topic in &dir.topics {
                let mut result = AlterReplicaLogDirTopicResult::default()
                    .with_topic_name(text(&topic.name).into());
                for &index in &topic.partitions {
                    requests.push(wanted.and_then(|it| route(&topic.name, index, it, call)));
                    let partition = AlterReplicaLogDirPartitionResult::default();
                    result.partitions.push(partition.with_partition_index(index));
                }
                response.results.push(result);
            }
        }
        ask_partitions(requests, move |call, outcomes: Vec<QueryOutcome>| {
            let results = response.results.iter_mut().flat_map(|topic| &mut topic.partitions);
            for (result, outcome) in results.zip(outcomes) {
                result.error_code = match outcome {
                    Ok(_) => 0,
                    Err(ErrorCode::NotLeaderOrFollower) => ErrorCode::ReplicaNotAvailable.into(),
                    Err(code) => code.into(),
                };
            }
            call.reply(&response)
        })
    }
}

/// As in Kafka, a partition that has no replica here is refused, and its directory is remembered.
fn route(
    topic: &str,
    index: i32,
    wanted: AlterLogDir,
    call: &Call,
) -> Result<(Route, PartitionRequest), ErrorCode> {
    let topic = call.ctx.view.named(topic)?;
    match topic.route(index) {
        Err(ErrorCode::NotLeaderOrFollower) if wanted.is_cordoned => {
            Err(ErrorCode::InvalidReplicaAssignment)
        }
        Err(code @ ErrorCode::NotLeaderOrFollower) => {
            let id = PartitionId { topic: topic.topic.id, index };
            call.ctx.node.preferred_log_dirs().insert(id, wanted.log_dir);
            Err(code)
        }
        route => Ok((route?, PartitionRequest::AlterLogDir(wanted))),
    }
}
