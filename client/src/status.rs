//! The cluster's health. It gives what it can learn at once, since it is wanted most when parts
//! of the cluster are not answering.

use std::ops::Range;

use penstock_core::NodeId;

use crate::plan::Move;
use crate::{Broker, Client, Error, LogDir, Metadata, Partition, Quorum, Result, TopicPartition};

pub struct Status {
    pub metadata: Metadata,
    pub controller: Controller,
    pub brokers: Vec<BrokerStatus>,
    pub moves: Vec<Move>,
    /// In the order of their partitions.
    pub damage: Vec<Damage>,
}

/// Offsets that one broker's replica cannot serve.
pub struct Damage {
    pub id: TopicPartition,
    pub broker: NodeId,
    pub offsets: Range<i64>,
}

pub enum Controller {
    Active(Quorum),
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
    /// The data directories that have no room for produces, if it says.
    pub full_dirs: Option<Vec<String>>,
}

impl Status {
    pub fn quorum(&self) -> Option<&Quorum> {
        if let Controller::Active(quorum) = &self.controller { Some(quorum) } else { None }
    }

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

    /// A broker that is down with no replicas, as after a drain, does no harm unless it votes.
    pub fn is_healthy(&self) -> bool {
        let is_fine = |broker: &BrokerStatus| match broker.state {
            BrokerState::Up => broker.full_dirs.as_ref().is_none_or(Vec::is_empty),
            BrokerState::Unreachable => false,
            BrokerState::Down => broker.replicas == 0,
        };
        !matches!(self.controller, Controller::Missing)
            && self.quorum().is_none_or(|quorum| quorum.ailing().next().is_none())
            && self.brokers.iter().all(is_fine)
            && self.damage.is_empty()
            && self.offline().chain(self.under_replicated()).next().is_none()
    }
}

impl Client {
    pub fn status(&mut self) -> Result<Status> {
        let metadata = self.metadata(None)?;
        let described = self.log_dirs_with(metadata.partitions().map(|partition| &partition.id));
        let brokers = self.known_brokers(&metadata).into_iter().map(|(id, registration)| {
            let (state, dirs) = match described.get(&id) {
                None => (BrokerState::Down, None),
                Some(Ok(dirs)) => (BrokerState::Up, Some(dirs)),
                Some(Err(Error::Refused { .. } | Error::Unsupported { .. })) => {
                    (BrokerState::Up, None)
                }
                Some(Err(_)) => (BrokerState::Unreachable, None),
            };
            let size_bytes = dirs.map(|dirs| dirs.iter().flat_map(|d| d.replicas.values()).sum());
            let full_dirs = dirs.and_then(|dirs| full_dirs(dirs));
            let leaders = metadata.partitions().filter(|p| p.leader == Some(id)).count();
            let replicas = metadata.partitions().filter(|p| p.replicas.contains(&id)).count();
            BrokerStatus { id, registration, state, leaders, replicas, size_bytes, full_dirs }
        });
        let brokers = brokers.collect();
        let dirs = described
            .iter()
            .flat_map(|(id, dirs)| dirs.iter().flatten().map(move |dir| (*id, dir)));
        let damage = dirs.flat_map(|(broker, dir)| {
            dir.damage.iter().cloned().map(move |(id, offsets)| Damage { id, broker, offsets })
        });
        let mut damage: Vec<_> = damage.collect();
        damage.sort_by(|a, b| (&a.id, a.offsets.start).cmp(&(&b.id, b.offsets.start)));
        let moves = self.list_reassignments().unwrap_or_default().into_values().collect();
        let controller = match self.quorum() {
            Ok(quorum) => Controller::Active(quorum),
            Err(error) if error.is_retriable() => Controller::Missing,
            Err(_) => Controller::Undisclosed,
        };
        Ok(Status { controller, brokers, moves, damage, metadata })
    }
}

fn full_dirs(dirs: &[LogDir]) -> Option<Vec<String>> {
    let full = dirs.iter().filter(|dir| dir.space.is_some_and(|space| space.is_full()));
    let is_told = dirs.iter().any(|dir| dir.space.is_some());
    is_told.then(|| full.map(|dir| dir.path.clone()).collect())
}
