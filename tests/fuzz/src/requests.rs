//! Fuzzes the decoding and serving of clients' requests. Each piece of the input is one request.

use bytes::Bytes;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use penstock_core::batch::BatchBuilder;
use penstock_core::link_messages::{LinkAction, LinkChange, LinkQuery};
use penstock_core::metadata::{LinkOptions, LinkSource};
use penstock_core::protocol::{LINK_TAG, config_resource};
use penstock_core::tag_values::TagValue;
use penstock_core::{Codec, Offset};

use crate::cluster::Cluster;
use crate::{TOPIC, frame, share_requests};

pub fn create_topic(replication_factor: i16) -> Vec<u8> {
    let topic = CreatableTopic::default().with_name(TOPIC.into()).with_num_partitions(2);
    frame(
        &CreateTopicsRequest::default()
            .with_topics(vec![topic.with_replication_factor(replication_factor)]),
        4,
    )
}

pub fn produce() -> Vec<u8> {
    let batch = BatchBuilder::default().record(0, Some(b"key"), Some(b"value")).build(Codec::None);
    let partition = |index| {
        PartitionProduceData::default()
            .with_index(index)
            .with_records(Some(Bytes::from(batch.to_vec())))
    };
    let topic = TopicProduceData::default()
        .with_name(TOPIC.into())
        .with_partition_data(vec![partition(0), partition(1)]);
    frame(
        &ProduceRequest::default().with_acks(-1).with_timeout_ms(1000).with_topic_data(vec![topic]),
        7,
    )
}

/// A FindCoordinator, which makes the node create the offsets or the transaction state topic.
pub fn find_coordinator(key_type: i8) -> Vec<u8> {
    frame(&FindCoordinatorRequest::default().with_key_type(key_type), 3)
}

fn change_voters() -> [Vec<u8>; 2] {
    let listener = add_raft_voter_request::Listener::default().with_host("a".into()).with_port(1);
    let add = AddRaftVoterRequest::default().with_cluster_id(None).with_listeners(vec![listener]);
    let remove = RemoveRaftVoterRequest::default().with_cluster_id(None);
    [frame(&add.with_voter_id(7), 0), frame(&remove.with_voter_id(1), 0)]
}

/// Moves both partitions to one log directory.
fn alter_log_dirs(path: &'static str) -> Vec<u8> {
    let topic =
        AlterReplicaLogDirTopic::default().with_name(TOPIC.into()).with_partitions(vec![0, 1]);
    let dir = AlterReplicaLogDir::default().with_path(path.into()).with_topics(vec![topic]);
    frame(&AlterReplicaLogDirsRequest::default().with_dirs(vec![dir]), 2)
}

/// Sets a group's and a subscription's settings, lists them, and asks for the subscription.
fn settings() -> Vec<Vec<u8>> {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let set = |kind, key: &'static str, value: &'static str| {
        let config =
            AlterableConfig::default().with_name(key.into()).with_value(Some(value.into()));
        let resource = AlterConfigsResource::default().with_resource_type(kind);
        let resources = vec![resource.with_resource_name(TOPIC).with_configs(vec![config])];
        frame(&IncrementalAlterConfigsRequest::default().with_resources(resources), 1)
    };
    vec![
        set(config_resource::GROUP, "share.auto.offset.reset", "by_duration:P1DT2H"),
        set(config_resource::CLIENT_METRICS, "match", "client_id=.*"),
        set(config_resource::CLIENT_METRICS, "metrics", "*"),
        frame(&ListConfigResourcesRequest::default(), 1),
        frame(&GetTelemetrySubscriptionsRequest::default(), 0),
    ]
}

/// A push of one gauge, under the subscription of [`settings`].
fn push_telemetry() -> Vec<u8> {
    /// OTLP for a gauge `m` whose point has the value 1 and the attribute `k`.
    const METRICS: &[u8] =
        b"\x0a\x19\x12\x17\x12\x15\x0a\x01m\x2a\x10\x0a\x0e\x31\x01\0\0\0\0\0\0\0\x3a\x03\x0a\x01k";
    let push = PushTelemetryRequest::default()
        .with_client_instance_id(penstock_core::Uuid([7; 16]).into())
        .with_subscription_id(1290647184);
    frame(&push.with_metrics(Bytes::from_static(METRICS)), 0)
}

/// A classic member, a member on the consumer protocol that upgrades its group, and a second classic one.
fn mixed_group() -> [Vec<u8>; 3] {
    /// Version 1 of a subscription to the topic, from the owner of its first partition.
    const SUBSCRIPTION: &[u8] = b"\0\x01\0\0\0\x01\0\x0etopic-00000000\0\0\0\0\
        \0\0\0\x01\0\x0etopic-00000000\0\0\0\x01\0\0\0\0";
    let protocol =
        join_group_request::JoinGroupRequestProtocol::default().with_name("range".into());
    let join = JoinGroupRequest::default()
        .with_group_id(TOPIC.into())
        .with_session_timeout_ms(10_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol.with_metadata(Bytes::from_static(SUBSCRIPTION))]);
    let heartbeat = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(TOPIC.into())
        .with_rebalance_timeout_ms(1000)
        .with_subscribed_topic_names(Some(vec![TOPIC.into()]));
    [frame(&join, 3), frame(&heartbeat, 0), frame(&join, 3)]
}

/// A transaction of v2 by the cluster's first producer, and a change of `transaction.version`.
fn transaction_v2() -> Vec<Vec<u8>> {
    let id = || TransactionalId::from(StrBytes::from_static_str("id"));
    let init = InitProducerIdRequest::default()
        .with_transactional_id(Some(id()))
        .with_transaction_timeout_ms(1000)
        .with_producer_id((-1).into());
    let batch = BatchBuilder::transactional(penstock_core::ProducerId(0), 0, 0);
    let records = batch.record(0, None, Some(b"value")).build(Codec::None).to_vec();
    let data = PartitionProduceData::default().with_records(Some(records.into()));
    let topic = TopicProduceData::default().with_name(TOPIC.into()).with_partition_data(vec![data]);
    let write = ProduceRequest::default().with_transactional_id(Some(id())).with_acks(-1);
    let offsets = txn_offset_commit_request::TxnOffsetCommitRequestTopic::default()
        .with_name(TOPIC.into())
        .with_partitions(vec![Default::default()]);
    let commit =
        TxnOffsetCommitRequest::default().with_transactional_id(id()).with_topics(vec![offsets]);
    let end = EndTxnRequest::default().with_transactional_id(id()).with_committed(true);
    let marker =
        write_txn_markers_request::WritableTxnMarker::default().with_transaction_version(2);
    let update = update_features_request::FeatureUpdateKey::default()
        .with_feature(penstock_core::protocol::TRANSACTION_FEATURE.into())
        .with_upgrade_type(2);
    vec![
        frame(&init, 5),
        frame(&write.with_timeout_ms(1000).with_topic_data(vec![topic]), 12),
        frame(&commit, 5),
        frame(&commit, 6),
        frame(&end, 5),
        frame(&WriteTxnMarkersRequest::default().with_markers(vec![marker]), 2),
        frame(&UpdateFeaturesRequest::default().with_feature_updates(vec![update]), 2),
    ]
}

/// Creates a cluster link, describes it, reads its source and promotes a topic.
fn link() -> [Vec<u8>; 4] {
    let change = |action| {
        let field = LinkChange { name: "link".into(), action }.encode().into();
        frame(
            &IncrementalAlterConfigsRequest::default().with_unknown_tagged_field(LINK_TAG, field),
            1,
        )
    };
    let query = |query: LinkQuery| {
        frame(
            &DescribeClusterRequest::default()
                .with_unknown_tagged_field(LINK_TAG, query.encode().into()),
            1,
        )
    };
    let security = [("security.protocol", "SSL"), ("ssl.truststore.certificates", "x")];
    let security = security.map(|(name, value)| (name.into(), value.into())).into();
    let options =
        LinkOptions { topics: "a.*".into(), groups: ".*".into(), ..LinkOptions::default() };
    [
        change(LinkAction::Create(LinkSource { security, ..LinkSource::default() }, options)),
        query(LinkQuery::Describe),
        query(LinkQuery::ReadSource { topic: TOPIC.to_string(), partition: 0, offset: Offset(0) }),
        change(LinkAction::Promote { topics: vec![TOPIC.to_string()], ends_link: true }),
    ]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut cluster = Cluster::start(1);
    let client = cluster.connect(0);
    cluster.inject(client, &create_topic(1));
    vec![
        crate::joined(
            &[share_requests::consume(cluster.topic_id(&TOPIC)), share_requests::operate()]
                .concat(),
        ),
        crate::joined(&[produce()]),
        crate::joined(&[create_topic(1), find_coordinator(0)]),
        crate::joined(&change_voters()),
        crate::joined(&mixed_group()),
        crate::joined(&[settings(), vec![push_telemetry()]].concat()),
        crate::joined(&transaction_v2()),
        crate::joined(&link()),
        crate::joined(&[alter_log_dirs("/more"), produce(), alter_log_dirs("/data")]),
    ]
}

pub fn run(input: &[u8]) {
    let mut cluster = Cluster::start(1);
    let mut client = cluster.connect(0);
    let setup = [create_topic(1), produce(), find_coordinator(0), find_coordinator(1)];
    for request in setup.iter().map(Vec::as_slice).chain(crate::pieces(input)) {
        // Leave an unanswered request waiting, so that several members can join one group.
        if !cluster.is_idle(client) {
            client = cluster.connect(0);
        }
        cluster.inject(client, request);
    }
    // Advance far enough for sessions and transactions to time out.
    [100, 2000, 70_000].into_iter().for_each(|ms| cluster.advance(ms));
}
