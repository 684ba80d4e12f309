//! DescribeLogDirs: this node's data directories, and the size of each replica in them. On
//! request the response has the page cache report, the console's report or the unknown partitions
//! instead.

use std::collections::BTreeSet;

use bytes::Bytes;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::protocol::{
    CACHE_REPORT_TAG, DAMAGE_TAG, FETCH_FAILURE_TAG, LINKED_LOG_TAG, NODE_REPORT_TAG,
    REMOTE_LOG_TAG, UNKNOWN_PARTITIONS_TAG,
};
use penstock_core::tag_values::TagValue;
use penstock_protocol::bounded_name;

use crate::api::gather::ask_partitions;
use crate::api::prelude::*;
use crate::message::{FutureLog, PartitionRequest, Pool, QueryOutcome, QueryResult};
use crate::node::Node;
use crate::view::{Route, View};

const MAX_QUERY_BYTES: usize = 4 << 10;

impl Handler for DescribeLogDirsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT, Each(&INT32)]))];

    fn handle(self, call: &mut Call) -> Step {
        if let Err(refusal) = call.auth().require(Operation::Describe, CLUSTER) {
            return call
                .reply(&DescribeLogDirsResponse::default().with_error_code(refusal.code.into()));
        }
        if self.unknown_tagged_fields.contains_key(&UNKNOWN_PARTITIONS_TAG) {
            return super::unknown_partitions::describe(call);
        }
        for tag in [CACHE_REPORT_TAG, NODE_REPORT_TAG] {
            if let Some(query) = self.unknown_tagged_fields.get(&tag) {
                return reply_with_report(tag, query, call);
            }
        }
        let (view, node) = (call.ctx.view.clone(), call.ctx.node.clone());
        // Asking a filesystem for its free space may block.
        let survey = move || (directories(&node, &view), replicas(&self, &view));
        Step::offload(Pool::Urgent, survey, |_, (dirs, (names, requests))| {
            ask_partitions(requests, |call, found| {
                call.reply_with(found.len(), |_| response(dirs, names, found))
            })
        })
    }
}

/// A cache report has only the groups' offsets that OffsetFetch would give this client.
fn reply_with_report(tag: i32, query: &[u8], call: &Call) -> Step {
    let response = DescribeLogDirsResponse::default();
    if query.len() > MAX_QUERY_BYTES {
        return call.reply(&response.with_error_code(ErrorCode::InvalidRequest.into()));
    }
    // A copy lets go of the request's buffer while the job waits.
    let query = Bytes::copy_from_slice(query);
    let pool = if tag == CACHE_REPORT_TAG { Pool::Monitoring } else { Pool::Compute };
    call.reply_from(pool, move |snapshot| {
        let may_see = |group: &str, topic: &str| {
            snapshot.may(Operation::Describe, (ResourceType::Group, group))
                && snapshot.may_describe_topic(topic)
        };
        let report = snapshot.node.reporter.get().map(|reporter| match tag {
            CACHE_REPORT_TAG => reporter.cache_report(&query, &may_see),
            _ => reporter.node_report(&query),
        });
        match report {
            Some(Ok(report)) => response.with_unknown_tagged_field(tag, report.into()),
            Some(Err(code)) => response.with_error_code(code.into()),
            None => response,
        }
    })
}

type Query = Result<(Route, PartitionRequest), ErrorCode>;

/// The name of each requested replica that is on this node, and the query for its size.
fn replicas(request: &DescribeLogDirsRequest, view: &View) -> (Vec<(StrBytes, i32)>, Vec<Query>) {
    let asked: BTreeSet<(&str, i32)> = match &request.topics {
        Some(topics) => topics
            .iter()
            .flat_map(|t| t.partitions.iter().map(|index| (bounded_name(&t.topic), *index)))
            .collect(),
        None => view
            .image
            .topics
            .values()
            .flat_map(|t| t.iter().map(|(id, _)| (&*t.name, id.index)))
            .collect(),
    };
    let here = asked.into_iter().filter_map(|(name, index)| {
        let route = view.route(name, index).ok()?;
        Some(((text(name), index), Ok((route, PartitionRequest::DescribeLog))))
    });
    here.unzip()
}

fn response(
    mut dirs: Vec<DescribeLogDirsResult>,
    names: Vec<(StrBytes, i32)>,
    found: Vec<QueryOutcome>,
) -> DescribeLogDirsResponse {
    for ((name, index), found) in names.into_iter().zip(found) {
        let Ok(QueryResult::Log {
            log_dir,
            bytes,
            lag,
            damaged,
            future,
            fetch_failure,
            remote,
            link,
        }) = found
        else {
            continue;
        };
        let described = |bytes: u64, lag| {
            let partition = DescribeLogDirsPartition::default().with_partition_index(index);
            partition.with_partition_size(bytes as i64).with_offset_lag(lag)
        };
        if let Some(FutureLog { log_dir, bytes, lag }) = future {
            push(&mut dirs[log_dir], &name, described(bytes, lag).with_is_future_key(true));
        }
        let mut partition = described(bytes, lag);
        if !damaged.is_empty() {
            let ends = damaged.iter().flat_map(|range| [range.start, range.end]);
            let ends = ends.flat_map(|offset| offset.0.to_be_bytes()).collect();
            partition.unknown_tagged_fields.insert(DAMAGE_TAG, ends);
        }
        let fetch_failure = fetch_failure.map(|text| (FETCH_FAILURE_TAG, text.into()));
        partition.unknown_tagged_fields.extend(fetch_failure);
        partition
            .unknown_tagged_fields
            .extend(remote.map(|it| (REMOTE_LOG_TAG, it.encode().into())));
        partition.unknown_tagged_fields.extend(link.map(|it| (LINKED_LOG_TAG, it.encode().into())));
        push(&mut dirs[log_dir], &name, partition);
    }
    DescribeLogDirsResponse::default().with_results(dirs)
}

fn push(dir: &mut DescribeLogDirsResult, topic: &StrBytes, partition: DescribeLogDirsPartition) {
    if dir.topics.last().is_none_or(|last| last.name.0 != *topic) {
        dir.topics.push(DescribeLogDirsTopic::default().with_name(topic.clone().into()));
    }
    dir.topics.last_mut().expect("it has one").partitions.push(partition);
}

fn directories(node: &Node, view: &View) -> Vec<DescribeLogDirsResult> {
    let cordoned = node.cordoned_log_dirs(&view.image);
    let dirs = node.config.absolute_log_dirs().enumerate().map(|(index, dir)| {
        let result = DescribeLogDirsResult::default().with_log_dir(text(&dir.to_string_lossy()));
        let result = result.with_is_cordoned(cordoned[index]);
        match (!node.is_hung(index)).then(|| node.disk.space(&dir)) {
            Some(Ok(space)) => result
                .with_total_bytes(space.total_bytes as i64)
                .with_usable_bytes(space.usable_bytes() as i64),
            _ => result.with_error_code(ErrorCode::KafkaStorageError.into()),
        }
    });
    dirs.collect()
}
