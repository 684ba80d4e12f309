//! Penstock's addition to DescribeLogDirs: the partitions on this broker's disks that the metadata
//! does not know, or does not know to be here, and that can be adopted.

use bytes::Bytes;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use penstock_core::protocol::UNKNOWN_PARTITIONS_TAG;
use penstock_storage::adoption::{self, UnknownDir};

use crate::api::prelude::*;
use crate::message::Pool;

pub(super) fn describe(call: &Call) -> Step {
    let image = call.ctx.view.image.clone();
    call.reply_from(Pool::Monitoring, move |snapshot| {
        let node = &snapshot.node;
        let dirs = node.config.log_dirs.iter().enumerate().map(|(index, dir)| {
            let result =
                DescribeLogDirsResult::default().with_log_dir(text(&dir.to_string_lossy()));
            let is_unknown = |dir: &UnknownDir| match image.partition(dir.id) {
                Some((_, state)) => {
                    dir.is_set_aside && !state.replicas.contains(&node.config.node_id)
                }
                None => !image.deleted_topics.contains_id(dir.id.topic),
            };
            let find = || adoption::find(&*node.disk, dir, |_| true, is_unknown);
            match (!node.is_hung(index)).then(find) {
                Some(Ok(found)) => result.with_topics(found.iter().map(listed).collect()),
                _ => result.with_error_code(ErrorCode::KafkaStorageError.into()),
            }
        });
        DescribeLogDirsResponse::default()
            .with_results(dirs.collect())
            .with_unknown_tagged_field(UNKNOWN_PARTITIONS_TAG, Bytes::new())
    })
}

fn listed(dir: &UnknownDir) -> DescribeLogDirsTopic {
    let partition = DescribeLogDirsPartition::default().with_partition_index(dir.id.index);
    DescribeLogDirsTopic::default()
        .with_name(text(&dir.topic_name).into())
        .with_partitions(vec![partition.with_partition_size(dir.bytes as i64)])
        .with_unknown_tagged_field(
            UNKNOWN_PARTITIONS_TAG,
            Bytes::copy_from_slice(&dir.id.topic.0.0),
        )
}
