//! Builds a transactional producer's requests, and reads their error codes.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest,
    ProduceRequest, TxnOffsetCommitRequest,
};
use penstock_core::TopicId;
use penstock_core::batch::Records;

use crate::check::atomicity::TxnNumber;
use crate::check::fencing::ProducerIdAndEpoch;
use crate::client::connection::Reply;
use crate::client::coordinators::Key;
use crate::client::topic_name;

/// A record's value: its transaction's number, and its batch's position in the transaction.
pub fn label(number: TxnNumber, position: usize) -> Vec<u8> {
    [number, position].iter().flat_map(|it| (*it as u32).to_be_bytes()).collect()
}

pub fn read_label(records: &[u8]) -> (TxnNumber, usize) {
    let first = Records::new(records).next().and_then(|record| record.ok()?.value);
    let mut value = first.expect("a transaction's records have labels");
    (value.get_u32() as usize, value.get_u32() as usize)
}

pub fn init(
    id: usize,
    id_and_epoch: Option<ProducerIdAndEpoch>,
    timeout_ms: i32,
) -> InitProducerIdRequest {
    let (producer, epoch) = id_and_epoch.map_or((-1, -1), |(producer, epoch)| (producer.0, epoch));
    InitProducerIdRequest::default()
        .with_transactional_id(Some(Key::Id(id).name()))
        .with_transaction_timeout_ms(timeout_ms)
        .with_producer_id(producer.into())
        .with_producer_epoch(epoch)
}

pub fn add(
    id: usize,
    (producer, epoch): ProducerIdAndEpoch,
    partitions: &[usize],
) -> AddPartitionsToTxnRequest {
    let topic = AddPartitionsToTxnTopic::default()
        .with_name(topic_name())
        .with_partitions(partitions.iter().map(|index| *index as i32).collect());
    AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(Key::Id(id).name())
        .with_v3_and_below_producer_id(producer.0.into())
        .with_v3_and_below_producer_epoch(epoch)
        .with_v3_and_below_topics(vec![topic])
}

pub fn produce(id: usize, partition: usize, records: Bytes, timeout_ms: i32) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition as i32);
    let topic = TopicProduceData::default()
        .with_name(topic_name())
        .with_partition_data(vec![data.with_records(Some(records))]);
    ProduceRequest::default()
        .with_transactional_id(Some(Key::Id(id).name()))
        .with_acks(-1)
        .with_timeout_ms(timeout_ms)
        .with_topic_data(vec![topic])
}

pub fn add_offsets(id: usize, (producer, epoch): ProducerIdAndEpoch) -> AddOffsetsToTxnRequest {
    AddOffsetsToTxnRequest::default()
        .with_transactional_id(Key::Id(id).name())
        .with_producer_id(producer.0.into())
        .with_producer_epoch(epoch)
        .with_group_id(Key::Group(id).name())
}

pub fn commit_offsets(
    id: usize,
    (producer, epoch): ProducerIdAndEpoch,
    number: TxnNumber,
    partitions: usize,
    topic: TopicId,
) -> TxnOffsetCommitRequest {
    let partitions = (0..partitions as i32).map(|index| {
        let partition = TxnOffsetCommitRequestPartition::default().with_partition_index(index);
        partition.with_committed_offset(number as i64)
    });
    let topic = TxnOffsetCommitRequestTopic::default()
        .with_name(topic_name())
        .with_topic_id(topic.0.into());
    TxnOffsetCommitRequest::default()
        .with_transactional_id(Key::Id(id).name())
        .with_group_id(Key::Group(id).name())
        .with_producer_id(producer.0.into())
        .with_producer_epoch(epoch)
        .with_topics(vec![topic.with_partitions(partitions.collect())])
}

pub fn end(id: usize, (producer, epoch): ProducerIdAndEpoch, commits: bool) -> EndTxnRequest {
    EndTxnRequest::default()
        .with_transactional_id(Key::Id(id).name())
        .with_producer_id(producer.0.into())
        .with_producer_epoch(epoch)
        .with_committed(commits)
}

/// The error code of a response that holds nothing else. All its partitions have the same code.
pub fn code(reply: Reply) -> i16 {
    if reply.is::<AddPartitionsToTxnRequest>() {
        let topics = reply.decode::<AddPartitionsToTxnRequest>().results_by_topic_v3_and_below;
        topics[0].results_by_partition[0].partition_error_code
    } else if reply.is::<AddOffsetsToTxnRequest>() {
        reply.decode::<AddOffsetsToTxnRequest>().error_code
    } else {
        reply.decode::<TxnOffsetCommitRequest>().topics[0].partitions[0].error_code
    }
}
