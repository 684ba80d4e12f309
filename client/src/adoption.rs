//! Finds the partitions that brokers hold and the metadata has lost, and adopts them. Only Penstock
//! supports this.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::describe_log_dirs_response::DescribeLogDirsTopic;
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest, DescribeLogDirsRequest};
use penstock_core::protocol::{ADOPT_TAG, UNKNOWN_PARTITIONS_TAG};
use penstock_core::{NodeId, TopicId, Uuid};

use crate::{Client, Error, Result, Topic, check, sole_result, text};

/// The most partitions that one request may add.
const MAX_PARTITIONS: i32 = 100_000;
const DEFAULT_REPLICATION_FACTOR: usize = 3;

/// Partitions of one topic that the metadata lacks, or places on other brokers than hold them.
pub struct LostTopic {
    pub id: TopicId,
    pub name: String,
    /// How many partitions the metadata has, if the lost ones follow those. Otherwise the lost ones
    /// become a topic of their own.
    pub known_partitions: i32,
    /// The size of each lost partition on each broker that holds it.
    pub sizes: BTreeMap<i32, BTreeMap<NodeId, u64>>,
}

/// A request to adopt a topic.
pub struct Adoption {
    pub id: TopicId,
    pub name: String,
    pub replicas: BTreeMap<i32, Vec<NodeId>>,
    pub configs: Vec<(String, String)>,
}

impl LostTopic {
    /// The size of the largest replica of each partition, in all.
    pub fn bytes(&self) -> u64 {
        self.sizes.values().filter_map(|sizes| sizes.values().max()).sum()
    }

    /// Assigns each partition to all the brokers that hold it, the largest log first, and to as many
    /// other `brokers` as the replication factor needs.
    pub fn assign(
        &self,
        brokers: &[NodeId],
        partitions: Option<i32>,
        replication_factor: Option<usize>,
    ) -> Result<BTreeMap<i32, Vec<NodeId>>> {
        let found = self.sizes.keys().next_back().map_or(0, |last| last.saturating_add(1));
        let widest = self.sizes.values().map(BTreeMap::len).max().unwrap_or(1);
        let default_factor = widest.max(DEFAULT_REPLICATION_FACTOR.min(brokers.len()));
        let (count, factor) =
            (partitions.unwrap_or(found), replication_factor.unwrap_or(default_factor));
        let refuse =
            |why: String| Err(Error::Invalid(format!("cannot adopt {}: {why}", self.name)));
        if count < found {
            return refuse(format!("it has at least {found} partitions"));
        } else if count - self.known_partitions > MAX_PARTITIONS {
            return refuse(format!("at most {MAX_PARTITIONS} partitions can be adopted at once"));
        } else if !(widest..=brokers.len()).contains(&factor) {
            let most = brokers.len();
            return refuse(format!(
                "the replication factor must be from {widest}, the number of brokers that hold a \
                 partition, to {most}, the number of brokers"
            ));
        }
        let replicas_of = |index: i32| {
            let mut replicas = brokers.to_vec();
            replicas.rotate_left(index as usize % brokers.len());
            replicas.sort_by_key(|it| Reverse(self.sizes.get(&index).and_then(|on| on.get(it))));
            replicas.truncate(factor);
            (index, replicas)
        };
        Ok((self.known_partitions..count).map(replicas_of).collect())
    }
}

impl Client {
    /// Asks every broker, and fails if one is down, since it may hold the most complete log.
    pub fn lost_topics(&mut self) -> Result<Vec<LostTopic>> {
        let cluster = self.metadata(None)?;
        let known: BTreeMap<_, _> = cluster.topics.iter().map(|topic| (topic.id, topic)).collect();
        let mut lost = BTreeMap::new();
        for broker in self.known_brokers(&cluster).into_keys() {
            if !cluster.is_live(broker) {
                return Err(Error::Invalid(format!(
                    "broker {broker} is down, and may hold lost partitions. Start it, empty if \
                     its disks are gone, or drain and unregister it"
                )));
            }
            for listed in self.retry(|client| client.unknown_partitions(broker))? {
                let id = listed.unknown_tagged_fields.get(&UNKNOWN_PARTITIONS_TAG);
                let id = id.and_then(|id| Some(TopicId(Uuid(id[..].try_into().ok()?))));
                let id = id.ok_or_else(|| Error::omitted("a topic id"))?;
                let known = known.get(&Some(id));
                let count = known.map_or(0, |topic| topic.partitions.len() as i32);
                let follows = listed.partitions.iter().all(|it| it.partition_index >= count);
                let topic = lost.entry((id, follows)).or_insert_with(|| LostTopic {
                    id,
                    name: known.map_or(listed.name.to_string(), |topic| topic.name.clone()),
                    known_partitions: if follows { count } else { 0 },
                    sizes: BTreeMap::new(),
                });
                for partition in listed.partitions {
                    let sizes = topic.sizes.entry(partition.partition_index).or_default();
                    sizes.entry(broker).or_insert(partition.partition_size.max(0) as u64);
                }
            }
        }
        let mut lost = Vec::from_iter(lost.into_values());
        lost.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(lost)
    }

    fn unknown_partitions(&mut self, broker: NodeId) -> Result<Vec<DescribeLogDirsTopic>> {
        let request = DescribeLogDirsRequest::default()
            .with_topics(Some(Vec::new()))
            .with_unknown_tagged_field(UNKNOWN_PARTITIONS_TAG, Bytes::new());
        let response = self.call(broker, &request)?;
        check(response.error_code, None, format_args!("broker {broker}"))?;
        if !response.unknown_tagged_fields.contains_key(&UNKNOWN_PARTITIONS_TAG) {
            let why = "cannot list lost partitions: it is Kafka, or an older Penstock";
            return Err(Error::Invalid(format!("broker {broker} {why}")));
        }
        for dir in &response.results {
            check(dir.error_code, None, format_args!("{} on broker {broker}", dir.log_dir))?;
        }
        Ok(response.results.into_iter().flat_map(|dir| dir.topics).collect())
    }

    /// Adopts a topic, and returns once the brokers' metadata shows it with its leaders.
    pub fn adopt_topic(&mut self, adoption: &Adoption) -> Result<Topic> {
        let Adoption { id, name, replicas, configs } = adoption;
        let assignments = replicas.iter().map(|(index, brokers)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(*index)
                .with_broker_ids(brokers.iter().map(|broker| BrokerId(broker.0)).collect())
        });
        let configs = configs.iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(text(name))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_assignments(assignments.collect())
            .with_configs(configs.collect())
            .with_unknown_tagged_field(ADOPT_TAG, Bytes::copy_from_slice(&id.0.0));
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.broker_timeout_ms());
        let first = replicas.keys().next().map_or(0, |index| *index as usize);
        self.retry_change(Some(ResponseError::TopicAlreadyExists), |client| {
            let seen = client.refresh(Some(&[name]))?.topics.pop();
            if seen.is_some_and(|it| it.id == Some(*id) && it.partitions.len() > first) {
                return Ok(());
            }
            let result = sole_result(client.call_controller(&request)?.topics, name)?;
            check(
                result.error_code,
                result.error_message.as_ref(),
                format_args!("cannot adopt {name}"),
            )
        })?;
        self.await_partitions(name, first)
    }
}
