//! ListOffsets: a partition's ends, or the first record at or after a time.

use foldhash::HashMap;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use penstock_core::{LeaderEpoch, Offset};
use penstock_protocol::bounded_name;

use crate::api::gather::ask_partitions;
use crate::api::prelude::*;
use crate::message::{
    IsolationLevel, OffsetQuery, OffsetSpec, PartitionRequest, QueryOutcome, QueryResult,
};

const CONSUMER: i32 = -1;

impl Handler for ListOffsetsRequest {
    const SHAPE: &'static [Field] = &[
        INT32,
        since(2, &INT8),
        Each(&Struct(&[TEXT, Each(&Struct(&[INT32, since(4, &INT32), INT64]))])),
        since(10, &INT32),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let version = call.header.version;
        let isolation = IsolationLevel::of(self.isolation_level, self.replica_id.0 == CONSUMER);
        let mut mentions = HashMap::<&str, Vec<i32>>::default();
        for topic in &self.topics {
            let indexes = topic.partitions.iter().map(|p| p.partition_index);
            mentions.entry(bounded_name(&topic.name)).or_default().extend(indexes);
        }
        mentions.values_mut().for_each(|indexes| indexes.sort_unstable());
        let (auth, view) = (call.auth(), &call.ctx.view);
        let requests = self.topics.iter().flat_map(|topic| {
            let name = bounded_name(&topic.name);
            let allowed = auth.require(Operation::Describe, (ResourceType::Topic, name));
            let (found, indexes) =
                (allowed.map_err(|it| it.code).and(view.named(name)), &mentions[name]);
            topic.partitions.iter().map(move |partition| {
                let index = partition.partition_index;
                if indexes.get(indexes.partition_point(|it| *it < index) + 1) == Some(&index) {
                    return Err(ErrorCode::InvalidRequest);
                }
                let spec = spec(partition, self.replica_id.0, version)?;
                let leader_epoch = LeaderEpoch(partition.current_leader_epoch);
                let query = OffsetQuery { leader_epoch, spec, isolation };
                Ok((found?.route(index)?, PartitionRequest::Offset(query)))
            })
        });
        let layout: Vec<(_, Vec<_>)> = (self.topics.iter())
            .map(|topic| {
                (text(&topic.name), topic.partitions.iter().map(|p| p.partition_index).collect())
            })
            .collect();
        let build = move |found: Vec<QueryOutcome>| {
            let mut found = found.into_iter();
            let topics = layout.into_iter().map(|(name, indexes)| {
                let partitions =
                    indexes.into_iter().zip(&mut found).map(|one| partition(one, version));
                ListOffsetsTopicResponse::default()
                    .with_name(name.into())
                    .with_partitions(partitions.collect())
            });
            ListOffsetsResponse::default().with_topics(topics.collect())
        };
        ask_partitions(requests.collect(), |call, found| {
            call.reply_with(found.len(), |_| build(found))
        })
    }
}

fn spec(
    partition: &ListOffsetsPartition,
    replica: i32,
    version: i16,
) -> Result<OffsetSpec, ErrorCode> {
    Ok(match (partition.timestamp, version) {
        (time @ 0.., _) => OffsetSpec::Timestamp(time, Offset(0)),
        (-1, _) if replica == CONSUMER => OffsetSpec::Latest,
        (-1, _) => OffsetSpec::LogEnd,
        (-2, _) => OffsetSpec::Earliest,
        (-3, 7..) => OffsetSpec::MaxTimestamp(Offset(0)),
        (-4, 8..) => OffsetSpec::EarliestLocal,
        (-5, 9..) => OffsetSpec::LatestTiered,
        (-6, 11..) => OffsetSpec::EarliestPendingUpload,
        _ => return Err(ErrorCode::UnsupportedVersion),
    })
}

fn partition((index, found): (i32, QueryOutcome), version: i16) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(index);
    match found {
        Ok(QueryResult::Offset(found)) => response
            .with_offset(found.offset.0)
            .with_timestamp(found.timestamp)
            .with_leader_epoch(if version >= 4 { found.leader_epoch.0 } else { -1 }),
        Ok(_) => response,
        Err(ErrorCode::OffsetNotAvailable) if version < 5 => {
            response.with_error_code(ErrorCode::LeaderNotAvailable.into())
        }
        Err(code) => response.with_error_code(code.into()),
    }
}
