//! The cluster's health. It gives what it can learn at once, since it is wanted most when parts
//! of the cluster are not answering.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::{DescribeClusterRequest, DescribeQuorumRequest};
use penstock_core::NodeId;

use crate::metadata::known;
use crate::plan::Move;
use crate::{Broker, Client, Error, Metadata, Partition, Result, text};

pub struct Status {
    pub metadata: Metadata,
    pub controller: Controller,
    pub brokers: Vec<BrokerStatus>,
    pub moves: Vec<Move>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Active(NodeId),
    /// Metadata cannot change, and so may be out of date.
    Missing,
    /// The cluster has no Raft quorum, or will not describe it.
    Undisclosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerState {
    Up,
    /// The cluster counts it as live, but it does not answer this client.
    Unreachable,
    Down,
}

pub struct BrokerStatus {
    pub id: NodeId,
    /// Some clusters do not say where a broker was once it is down.
    pub registration: Option<Broker>,
    pub state: BrokerState,
    pub leaders: usize,
    pub replicas: usize,
    pub size_bytes: Option<u64>,
}

impl Status {
    pub fn offline(&self) -> impl Iterator<Item = &Partition> {
        self.metadata.partitions().filter(|partition| partition.leader.is_none())
    }

    /// A replica that a move is still filling does not count as missing.
    pub fn under_replicated(&self) -> impl Iterator<Item = &Partition> {
        self.metadata.partitions().filter(|partition| {
            let moving = self.moves.binary_search_by(|one| one.id.cmp(&partition.id));
            let wanted = moving.map_or(partition.replicas.len(), |at| self.moves[at].from.len());
            partition.leader.is_some() && partition.isr.len() < wanted
        })
    }

    /// A broker that is down with no replicas, as after a drain, does no harm.
    pub fn is_healthy(&self) -> bool {
        let is_fine = |broker: &BrokerStatus| match broker.state {
            BrokerState::Up => true,
            BrokerState::Unreachable => false,
            BrokerState::Down => broker.replicas == 0,
        };
        self.controller != Controller::Missing
            && self.brokers.iter().all(is_fine)
            && self.offline().chain(self.under_replicated()).next().is_none()
    }
}

impl Client {
    pub fn status(&mut self) -> Result<Status> {
        let metadata = self.metadata(None)?;
        let sizes = self.sizes(metadata.partitions().map(|partition| &partition.id));
        let brokers = self.known_brokers(&metadata).into_iter().map(|(id, registration)| {
            let (state, size_bytes) = match sizes.0.get(&id) {
                None => (BrokerState::Down, None),
                Some(Ok(sizes)) => (BrokerState::Up, Some(sizes.values().sum())),
                Some(Err(Error::Refused { .. } | Error::Unsupported { .. })) => {
                    (BrokerState::Up, None)
                }
                Some(Err(_)) => (BrokerState::Unreachable, None),
            };
            let leaders = metadata.partitions().filter(|p| p.leader == Some(id)).count();
            let replicas = metadata.partitions().filter(|p| p.replicas.contains(&id)).count();
            BrokerStatus { id, registration, state, leaders, replicas, size_bytes }
        });
        let brokers = brokers.collect();
        let moves = self.list_reassignments().unwrap_or_default().into_values().collect();
        Ok(Status { controller: self.active_controller(), brokers, moves, metadata })
    }

    /// Those that are live, hold replicas, or are registered and fenced.
    pub(crate) fn known_brokers(&mut self, cluster: &Metadata) -> BTreeMap<NodeId, Option<Broker>> {
        let holders = cluster.partitions().flat_map(|partition| &partition.replicas);
        let mut brokers: BTreeMap<_, _> = holders.map(|id| (*id, None)).collect();
        // Older brokers cannot be asked for the fenced.
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
        let registered = self.call_guide(&request).map(|reply| reply.brokers).unwrap_or_default();
        let registered =
            registered.iter().map(|b| Broker::new(b.broker_id, &b.host, b.port, b.rack.as_ref()));
        let described = registered.chain(cluster.brokers.iter().cloned());
        brokers.extend(described.map(|broker| (broker.id, Some(broker))));
        brokers
    }

    /// Metadata's "controller" is any broker that will forward to the real one.
    fn active_controller(&mut self) -> Controller {
        let log = TopicData::default()
            .with_topic_name(text("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let reply = self.call_guide(&DescribeQuorumRequest::default().with_topics(vec![log]));
        let leader = reply.and_then(|reply| {
            crate::error::check(reply.error_code, None, "the quorum")?;
            let log = reply.topics.iter().flat_map(|topic| &topic.partitions).next();
            Ok(log.filter(|log| log.error_code == 0).and_then(|log| known(log.leader_id)))
        });
        match leader {
            Ok(Some(leader)) => Controller::Active(leader),
            Err(error) if !error.is_retriable() => Controller::Undisclosed,
            _ => Controller::Missing,
        }
    }
}
