//! A link's Fetch and ListOffsets requests to one of the source's brokers.

use std::collections::HashMap;
use std::time::Duration;

use kafka_protocol::ResponseError::OffsetOutOfRange;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, FetchRequest, ListOffsetsRequest};
use penstock_core::link_messages::SourceRead;
use penstock_core::{Offset, ProducerId};
use penstock_link::{Fetch, Fetched};

use super::cause;
use crate::{Connection, Error, Result, check, text};

pub(super) const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// The first versions of Fetch that carry the last batch's epoch, and that name topics by id.
const WITH_LAST_EPOCH: i16 = 12;
const WITH_IDS: i16 = 13;
const MAX_THROTTLE: Duration = Duration::from_secs(30);

type Each<T> = Vec<penstock_link::Result<T>>;

pub(super) fn fetch(connection: &mut Connection, fetch: &Fetch) -> Result<Each<Fetched>> {
    let has_ids = connection.has_version::<FetchRequest>(WITH_IDS)
        && fetch.partitions.iter().all(|it| it.topic_id.is_some());
    let version = if has_ids { WITH_IDS } else { connection.version::<FetchRequest>()? };
    let key = |it: &penstock_link::FetchPartition| match it.topic_id.filter(|_| has_ids) {
        Some(id) => (Default::default(), id.0.into()),
        None => (text(&it.topic), Default::default()),
    };
    let topics = fetch.partitions.chunk_by(|a, b| a.topic == b.topic).map(|of_topic| {
        let partitions = of_topic.iter().map(|it| {
            FetchPartition::default()
                .with_partition(it.index)
                .with_current_leader_epoch(it.leader_epoch.0)
                .with_fetch_offset(it.offset.0)
                .with_last_fetched_epoch(if version >= WITH_LAST_EPOCH {
                    it.last_epoch.0
                } else {
                    -1
                })
                .with_partition_max_bytes(fetch.max_bytes as i32)
        });
        let (name, id) = key(&of_topic[0]);
        FetchTopic::default()
            .with_topic(name)
            .with_topic_id(id)
            .with_partitions(partitions.collect())
    });
    let request = FetchRequest::default()
        .with_max_wait_ms(fetch.max_wait_ms as i32)
        .with_min_bytes(fetch.min_bytes as i32)
        .with_max_bytes(fetch.max_bytes as i32)
        .with_isolation_level(fetch.is_read_committed.into())
        .with_topics(topics.collect());
    let response = connection.call_in(&request, version)?;
    check(response.error_code, None, "cannot fetch from the source")?;
    // A source that enforces a quota reads no further request until this time has passed.
    std::thread::sleep(
        Duration::from_millis(response.throttle_time_ms.max(0) as u64).min(MAX_THROTTLE),
    );
    let mut answers = HashMap::new();
    for topic in response.responses {
        let key = (topic.topic, topic.topic_id);
        answers
            .extend(topic.partitions.into_iter().map(|it| ((key.clone(), it.partition_index), it)));
    }
    let answers =
        Vec::from_iter(fetch.partitions.iter().map(|it| answers.remove(&(key(it), it.index))));
    let is_outside = |data: &PartitionData| data.error_code == OffsetOutOfRange.code();
    let outside =
        fetch.partitions.iter().zip(&answers).filter(|it| it.1.as_ref().is_some_and(is_outside));
    let outside = Vec::from_iter(outside.map(|(it, _)| (&*it.topic, it.index)));
    let mut starts = look_up(connection, &outside, EARLIEST)?.into_iter();
    let results = answers.into_iter().map(|data| match data {
        Some(data) if is_outside(&data) => {
            starts.next().expect("each has a result").map(Fetched::OutOfRange)
        }
        Some(data) => read(data).map_err(cause),
        // A throttled response may have no partitions.
        None if response.throttle_time_ms > 0 => Ok(Fetched::Nothing),
        None => Err(cause(Error::omitted("the partition"))),
    });
    Ok(results.collect())
}

fn read(data: PartitionData) -> Result<Fetched> {
    check(data.error_code, None, "cannot fetch from the source")?;
    let aborted = data.aborted_transactions.into_iter().flatten();
    Ok(match data.diverging_epoch.end_offset {
        end @ 0.. => Fetched::Diverged(Offset(end)),
        _ => Fetched::Records(SourceRead {
            log_start: Offset(data.log_start_offset),
            high_watermark: Offset(data.high_watermark),
            last_stable: Offset(data.last_stable_offset),
            records: data.records.unwrap_or_default(),
            aborted: aborted
                .map(|it| (ProducerId(it.producer_id.0), Offset(it.first_offset)))
                .collect(),
        }),
    })
}

/// Each partition's offset at `timestamp`, in the order of `of`.
pub(super) fn look_up(
    connection: &mut Connection,
    of: &[(&str, i32)],
    timestamp: i64,
) -> Result<Each<Offset>> {
    if of.is_empty() {
        return Ok(Vec::new());
    }
    let wanted = ListOffsetsPartition::default().with_timestamp(timestamp);
    let topics = of.chunk_by(|a, b| a.0 == b.0).map(|of_topic| {
        let partitions = of_topic.iter().map(|it| wanted.clone().with_partition_index(it.1));
        ListOffsetsTopic::default()
            .with_name(text(of_topic[0].0))
            .with_partitions(partitions.collect())
    });
    let request =
        ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(topics.collect());
    let response = connection.call(&request)?;
    let each = response.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it))
    });
    let found: HashMap<_, _> = each.collect();
    let offset = |key| {
        let found = found.get(key).ok_or_else(|| Error::omitted("the partition"))?;
        check(found.error_code, None, "cannot look up an offset on the source")
            .map(|()| Offset(found.offset))
    };
    Ok(of.iter().map(|key| offset(key).map_err(cause)).collect())
}
