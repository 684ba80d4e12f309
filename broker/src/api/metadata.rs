//! Metadata: brokers and topics, creating the missing topics where that is allowed.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use penstock_config::ClusterConfig;
use penstock_controller::{NewTopic, Request, check_topic_name};
use penstock_core::metadata::{FeatureLevel, Partition, Topic};
use penstock_core::protocol::INTERNAL_TOPICS;

use super::create_topics::permit_creation;
use super::describe_cluster::cluster_operations;
use super::mutation_quota::{MutationQuota, default_partitions};
use super::{ask_controller, broker_ids, each_created};
use crate::api::prelude::*;

/// The client retries if creating topics takes longer than this. Its other requests wait meanwhile.
const CREATION_TIMEOUT_MS: i32 = 2000;

struct MetadataQuery {
    /// `None` asks for all topics.
    topics: Option<Vec<TopicKey>>,
    cluster_operations: bool,
    topic_operations: bool,
}

impl Handler for MetadataRequest {
    const SHAPE: &'static [Field] = &[
        Each(&Struct(&[since(10, &UUID), TEXT])),
        since(4, &INT8),
        During(8, 10, &INT8),
        since(8, &INT8),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let topics = self.topics.filter(|topics| call.header.version > 0 || !topics.is_empty());
        let mut seen = BTreeSet::new();
        let topics = topics.map(|topics| {
            let keys = topics.into_iter().map(|topic| {
                let by_id = !topic.topic_id.is_nil()
                    && topic.name.as_ref().is_none_or(|name| name.is_empty());
                TopicKey::new(&topic.name.unwrap_or_default(), topic.topic_id, by_id)
            });
            keys.filter(|key| seen.insert(key.clone())).collect::<Vec<_>>()
        });
        let may_create = self.allow_auto_topic_creation && call.ctx.node.config.auto_create_topics;
        let missing = topics.iter().flatten().filter(|_| may_create).filter_map(|key| match key {
            TopicKey::Name(name) if call.ctx.view.named(name).is_err() => Some(name.to_string()),
            _ => None,
        });
        let is_open = |name: &String| {
            !INTERNAL_TOPICS.contains(&&**name) && call.auth().may_describe_topic(name)
        };
        let (missing, refused): (Vec<_>, Vec<_>) =
            missing.filter(is_open).partition(|name| permit_creation(name, call).is_ok());
        let failures =
            refused.into_iter().map(|name| (name, ErrorCode::TopicAuthorizationFailed)).collect();
        let query = MetadataQuery {
            topics,
            cluster_operations: self.include_cluster_authorized_operations,
            topic_operations: self.include_topic_authorized_operations,
        };
        if missing.is_empty() {
            query.respond(failures, call)
        } else {
            create(missing, failures, query, call)
        }
    }
}

fn create(
    names: Vec<String>,
    mut failures: BTreeMap<String, ErrorCode>,
    query: MetadataQuery,
    call: &Call,
) -> Step {
    // Only from level 2 on does the controller know what this broker's file sets.
    let is_level_1 = call.ctx.view.image.level == FeatureLevel::V1;
    let own = is_level_1.then(|| ClusterConfig::read(&call.ctx.node.config.cluster_wide()));
    // A topic that is over the quota stays unknown, and the client asks again.
    let (quota, partitions) = (MutationQuota::of(call, false), default_partitions(call));
    let names = Vec::from_iter(
        names.into_iter().filter_map(|it| Some((it, quota.admit(partitions).ok()?))),
    );
    let topics = names.iter().map(|(name, _)| NewTopic {
        name: name.clone(),
        partitions: own.map_or(-1, |own| own.num_partitions as i32),
        replication_factor: own
            .and_then(|own| own.replication_factor(name))
            .map_or(-1, |it| it as i16),
        assignments: Vec::new(),
        overrides: Default::default(),
    });
    let request = Request::CreateTopics { topics: topics.collect(), validate_only: false };
    ask_controller(request, CREATION_TIMEOUT_MS, move |call, reply| {
        let mut next = each_created(reply);
        let failed = names.into_iter().filter_map(|(name, charge)| {
            match charge.settle(next()).err()?.code {
                code @ (ErrorCode::InvalidTopic | ErrorCode::InvalidReplicationFactor) => {
                    Some((name, code))
                }
                _ => None,
            }
        });
        failures.extend(failed);
        query.respond(failures, call)
    })
}

impl MetadataQuery {
    fn respond(self, failures: BTreeMap<String, ErrorCode>, call: &Call) -> Step {
        let (view, mut denied) = (&call.ctx.view, BTreeSet::new());
        let items_of = |(place, key)| {
            if call.auth().require_topic(Operation::Describe, key).is_err() {
                denied.insert(place);
            }
            1 + view.topic(key).map_or(0, |found| found.topic.partitions.len())
        };
        let items = match &self.topics {
            Some(keys) => keys.iter().enumerate().map(items_of).sum(),
            None => view.image.topics.len() + view.partition_count(),
        };
        let operations = cluster_operations(self.cluster_operations, call);
        call.reply_with(items, move |snapshot| {
            self.build(&denied, &failures, snapshot).with_cluster_authorized_operations(operations)
        })
    }

    /// `denied` has the places in `topics` of those that the client may not describe.
    fn build(
        &self,
        denied: &BTreeSet<usize>,
        failures: &BTreeMap<String, ErrorCode>,
        snapshot: &Snapshot,
    ) -> MetadataResponse {
        let Snapshot { view, node, version, .. } = *snapshot;
        let brokers = view.brokers(snapshot.listener_name()).filter(|(broker, _)| !broker.fenced);
        let brokers = brokers.map(|(broker, endpoint)| {
            MetadataResponseBroker::default()
                .with_node_id(broker.id.0.into())
                .with_host(text(&endpoint.host))
                .with_port(endpoint.port.into())
                .with_rack(broker.rack.as_deref().map(text))
        });
        let brokers: Vec<_> = brokers.collect();
        let is_reachable =
            |node: NodeId| brokers.binary_search_by_key(&node.0, |one| one.node_id.0).is_ok();
        let describe = |topic: &Topic| self.describe(topic, snapshot, &is_reachable);
        let topics = match &self.topics {
            None => {
                let all = view.image.topics.values().map(|topic| &**topic);
                all.filter(|topic| snapshot.may_describe_topic(&topic.name)).map(describe).collect()
            }
            Some(keys) => {
                Vec::from_iter(keys.iter().enumerate().map(|(place, key)| match view.topic(key) {
                    _ if denied.contains(&place) => {
                        absent(key, ErrorCode::TopicAuthorizationFailed, failures, version)
                    }
                    Ok(found) => describe(&found.topic),
                    Err(code) => absent(key, code, failures, version),
                }))
            }
        };
        MetadataResponse::default()
            .with_cluster_id(Some(text(&node.cluster_id)))
            .with_controller_id(view.controller_for_clients(node.config.node_id).0.into())
            .with_topics(topics)
            .with_brokers(brokers)
    }

    fn describe(
        &self,
        topic: &Topic,
        snapshot: &Snapshot,
        is_reachable: &dyn Fn(NodeId) -> bool,
    ) -> MetadataResponseTopic {
        let partitions = topic
            .iter()
            .map(|(id, state)| partition(id.index, state, snapshot.version, is_reachable));
        MetadataResponseTopic::default()
            .with_name(Some(text(&topic.name).into()))
            .with_topic_id(topic.id.0.into())
            .with_is_internal(INTERNAL_TOPICS.contains(&&*topic.name))
            .with_partitions(partitions.collect())
            .with_topic_authorized_operations(
                snapshot.operations(self.topic_operations, (ResourceType::Topic, &topic.name)),
            )
    }
}

fn partition(
    index: i32,
    state: &Partition,
    version: i16,
    is_reachable: &dyn Fn(NodeId) -> bool,
) -> MetadataResponsePartition {
    let leader = state.leader.filter(|leader| is_reachable(*leader));
    let is_offline = |node: &NodeId| !is_reachable(*node) || state.damaged.contains(node);
    let offline: Vec<_> = state.replicas.iter().copied().filter(is_offline).collect();
    // v0 has no way to list a broker that is down.
    let listed = |nodes: &[NodeId]| {
        let mut ids = broker_ids(nodes);
        ids.retain(|id| version > 0 || is_reachable(NodeId(id.0)));
        ids
    };
    let replicas = listed(&state.replicas);
    let error = match leader {
        None => ErrorCode::LeaderNotAvailable.into(),
        Some(_) if replicas.len() < state.replicas.len() => ErrorCode::ReplicaNotAvailable.into(),
        Some(_) => 0,
    };
    MetadataResponsePartition::default()
        .with_error_code(error)
        .with_partition_index(index)
        .with_leader_id(leader.map_or(-1, |leader| leader.0).into())
        .with_leader_epoch(state.leader_epoch.0)
        .with_replica_nodes(replicas)
        .with_isr_nodes(listed(&state.isr))
        .with_offline_replicas(broker_ids(&offline))
}

fn absent(
    key: &TopicKey,
    code: ErrorCode,
    failures: &BTreeMap<String, ErrorCode>,
    version: i16,
) -> MetadataResponseTopic {
    let topic = MetadataResponseTopic::default();
    match key {
        TopicKey::Name(name) => {
            let illegal = check_topic_name(name).err().map(|error| error.code);
            let code = illegal.or(failures.get(&**name).copied()).unwrap_or(code);
            topic.with_name(Some(name.clone().into())).with_error_code(code.into())
        }
        TopicKey::Id(id) => {
            let name = (version < 12).then(Default::default);
            topic.with_name(name).with_topic_id(id.0.into()).with_error_code(code.into())
        }
    }
}
