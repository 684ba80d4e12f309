//! A cluster as the source of a link, through Kafka's protocol. No request is retried here, since the
//! broker tries its whole step again.

mod groups;
mod records;

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use penstock_core::access::Acl;
use penstock_core::metadata::LinkSource;
use penstock_core::protocol::config_resource::TOPIC;
use penstock_core::{LeaderEpoch, NodeId, Offset, TopicId};
use penstock_link::{
    Fetch, Fetched, Group, NamedPartition, Promotion, Result, Setting, Source, SourceMetadata,
    SourceTopic,
};

use crate::{Client, Dialer, Error, Resource, acls, check, metadata, text};

/// The client's timeout, of which one request gets a third.
const TIMEOUT: Duration = Duration::from_secs(30);
const TOPICS_PER_REQUEST: usize = 500;
const MAX_CAUSE_CHARS: usize = 1000;

pub struct KafkaSource {
    client: Client,
    cluster_id: String,
}

/// The source chooses parts of the text, which goes into one line of a log or a table.
fn cause(error: Error) -> String {
    let text = error.to_string().replace("--command-config", "--from-config");
    text.replace(char::is_control, " ").chars().take(MAX_CAUSE_CHARS).collect()
}

impl KafkaSource {
    pub fn connect(source: &LinkSource, dialer: Dialer) -> Result<Self> {
        let addresses = [&source.bootstrap[..], &source.brokers].concat();
        let mut client = Client::connect_with(&addresses, dialer, TIMEOUT).map_err(cause)?;
        client.disconnect();
        Ok(Self { client, cluster_id: source.cluster_id.clone() })
    }
}

/// Returns `None` if the source has no such topic.
fn read_topic(topic: &MetadataResponseTopic) -> Option<Result<SourceTopic>> {
    let outcome = check(topic.error_code, None, "cannot describe the topic on the source");
    if topic.error_code == ResponseError::UnknownTopicOrPartition.code() {
        return None;
    }
    let mut leaders = vec![(None, LeaderEpoch::NONE); topic.partitions.len()];
    for partition in &topic.partitions {
        if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
            *leader = (metadata::known(partition.leader_id), LeaderEpoch(partition.leader_epoch));
        }
    }
    let id = (!topic.topic_id.is_nil()).then(|| TopicId(topic.topic_id.into()));
    Some(outcome.map_err(cause).map(|()| SourceTopic {
        id,
        is_internal: topic.is_internal,
        leaders,
    }))
}

impl Source for KafkaSource {
    fn metadata(&mut self, names: Option<&[&str]>) -> Result<SourceMetadata> {
        let mut response = self.client.call_any(&metadata::request(names)).map_err(cause)?;
        let topics = std::mem::take(&mut response.topics);
        let topics =
            topics.iter().filter_map(|it| Some((it.name.as_ref()?.to_string(), read_topic(it)?)));
        let cluster = self.client.learn(&response).map_err(cause)?;
        let brokers = cluster.brokers.iter().map(|it| (it.id, it.address.clone())).collect();
        Ok(SourceMetadata {
            cluster_id: cluster.cluster_id.unwrap_or_default(),
            brokers,
            topics: topics.collect(),
        })
    }

    fn fetch(&mut self, broker: NodeId, fetch: &Fetch) -> Result<Vec<Result<Fetched>>> {
        self.client
            .with_broker(broker, &self.cluster_id, |it| records::fetch(it, fetch))
            .map_err(cause)
    }

    fn ends(&mut self, broker: NodeId, of: &[NamedPartition]) -> Result<Vec<Result<Offset>>> {
        let of = Vec::from_iter(of.iter().map(|(name, index)| (name.as_str(), *index)));
        let ask = |it: &mut _| records::look_up(it, &of, records::LATEST);
        self.client.with_broker(broker, &self.cluster_id, ask).map_err(cause)
    }

    fn settings(&mut self, topics: &[&str]) -> Result<BTreeMap<String, Result<Vec<Setting>>>> {
        let mut described = BTreeMap::new();
        for topics in topics.chunks(TOPICS_PER_REQUEST) {
            let all = DescribeConfigsResource::default()
                .with_resource_type(TOPIC)
                .with_configuration_keys(None);
            let resources = topics.iter().map(|name| all.clone().with_resource_name(text(name)));
            let request = DescribeConfigsRequest::default().with_resources(resources.collect());
            for result in self.client.call_any(&request).map_err(cause)?.results {
                let name = result.resource_name.to_string();
                let configs = Resource::Topic(&name).read(vec![result]).map(|configs| {
                    let setting = |it: crate::Config| {
                        Some(Setting {
                            value: it.value?,
                            name: it.name,
                            is_override: it.is_override,
                        })
                    };
                    configs.into_iter().filter_map(setting).collect()
                });
                described.insert(
                    name,
                    configs.map_err(|error| {
                        format!("cannot read its settings on the source: {}", cause(error))
                    }),
                );
            }
        }
        Ok(described)
    }

    fn groups(&mut self, broker: NodeId, is_wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Group>> {
        self.client
            .with_broker(broker, &self.cluster_id, |it| groups::read(it, is_wanted))
            .map_err(cause)
    }

    fn acls(&mut self) -> Result<(Vec<Acl>, usize)> {
        let response = self.client.call_any(&acls::everything()).map_err(cause)?;
        check(
            response.error_code,
            response.error_message.as_ref(),
            "cannot list the source's ACLs",
        )
        .map_err(cause)?;
        let all = response
            .resources
            .iter()
            .flat_map(|on| on.acls.iter().map(|it| acls::read_one(on, it)));
        Ok((all.clone().flatten().collect(), all.filter(Option::is_none).count()))
    }

    fn promotions(&mut self) -> Result<BTreeMap<String, Promotion>> {
        let mut topics = self
            .client
            .describe_links(None)
            .map_err(|error| format!("cannot reverse: {}", cause(error)))?
            .topics;
        topics.retain(|_, topic| topic.link.is_promoted);
        let logs = self.client.linked_logs(&topics);
        let promotions = topics.into_iter().map(|(name, topic)| {
            let offset = |index| {
                logs.get(&crate::TopicPartition::new(&name, index))
                    .filter(|it| it.is_final)
                    .map(|it| it.copied)
            };
            let offsets = (0..topic.stops.len() as i32).map(offset).collect();
            (name, Promotion { link: (*topic.link).clone(), offsets })
        });
        Ok(promotions.collect())
    }
}
