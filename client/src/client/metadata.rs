//! Fetches metadata, and caches the addresses and leaders that route later requests.

use kafka_protocol::messages::{FindCoordinatorRequest, MetadataResponse};
use penstock_core::NodeId;

use super::Client;
use crate::metadata::{known, request, topics_of};
use crate::{Broker, Error, Metadata, Result, Topic, TopicPartition, check};

impl Client {
    /// Fetches metadata for the named topics that exist, or for all topics.
    pub fn metadata(&mut self, topics: Option<&[&str]>) -> Result<Metadata> {
        self.retry(|client| client.refresh(topics))
    }

    /// Fetches metadata for the topics of these partitions.
    pub(crate) fn metadata_of<'a>(
        &mut self,
        partitions: impl Iterator<Item = &'a TopicPartition>,
    ) -> Result<Metadata> {
        self.metadata(Some(&topics_of(partitions)))
    }

    pub fn topic(&mut self, name: &str) -> Result<Topic> {
        let topic = self.metadata(Some(&[name]))?.topic(name).cloned();
        topic.ok_or_else(|| Error::NoSuchTopic(name.into()))
    }

    /// The cluster id reported at a broker's advertised address, without retries.
    pub fn cluster_id_at(&mut self, broker: NodeId) -> Result<Option<String>> {
        Ok(self.call(broker, &request(Some(&[])))?.cluster_id.as_deref().map(String::from))
    }

    /// Fetches metadata without retries, and updates the cached routes.
    pub(crate) fn refresh(&mut self, topics: Option<&[&str]>) -> Result<Metadata> {
        let response = self.call_any(&request(topics))?;
        self.learn(&response)
    }

    /// Updates the cached routes from a response.
    pub(crate) fn learn(&mut self, response: &MetadataResponse) -> Result<Metadata> {
        let metadata = Metadata::read(response)?;
        self.brokers = metadata.brokers.iter().map(|b| (b.id, b.address.clone())).collect();
        self.brokers.extend(self.host.clone());
        self.controller = known(response.controller_id);
        for partition in metadata.partitions() {
            match partition.leader {
                Some(leader) => self.leaders.insert(partition.id.clone(), leader),
                None => self.leaders.remove(&partition.id),
            };
        }
        Ok(metadata)
    }

    /// Finds the coordinator of `key` and caches its address, without retries.
    pub(crate) fn find_coordinator(
        &mut self,
        request: &FindCoordinatorRequest,
        key: &str,
    ) -> Result<NodeId> {
        let found = self.call_any(request)?;
        let subject = format_args!("cannot find the coordinator of {key}");
        check(found.error_code, found.error_message.as_ref(), subject)?;
        let Broker { id, address, .. } = Broker::new(found.node_id, &found.host, found.port, None);
        self.brokers.insert(id, address);
        Ok(id)
    }

    /// Waits briefly for every broker's metadata of these topics to pass `test`.
    pub(crate) fn await_metadata(&mut self, topics: &[&str], test: impl Fn(&Metadata) -> bool) {
        let request = request(Some(topics));
        self.await_propagation(|client, broker| {
            Ok(Metadata::read(&client.call(broker, &request)?).is_ok_and(|seen| test(&seen)))
        });
    }
}
