//! The cluster's health. Most requests are not retried, since the status matters most when parts of
//! the cluster are not responding.

use std::collections::BTreeSet;
use std::ops::Range;

use penstock_core::NodeId;

use crate::plan::Reassignment;
use crate::plan::log_dirs::{self, LogDirMove};
use crate::{
    Broker, Client, Cordon, Error, LogDir, Metadata, Partition, Quorum, Result, TopicPartition,
};

pub struct Status {
    pub metadata: Metadata,
    pub controller: Controller,
    pub brokers: Vec<BrokerStatus>,
    pub reassignments: Vec<Reassignment>,
    pub log_dir_moves: Vec<LogDirMove>,
    /// The damaged ranges, in order of partition.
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
    /// There is no active controller, so the metadata cannot change and may be out of date.
    Missing,
    /// The cluster has no Raft quorum, or will not describe it.
    Undisclosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerState {
    Up,
    /// The cluster lists the broker as live, but the broker does not respond to this client.
    Unreachable,
    Down,
}

pub struct BrokerStatus {
    pub id: NodeId,
    /// The broker's address and rack. Some clusters do not report these for a broker that is down.
    pub registration: Option<Broker>,
    pub state: BrokerState,
    pub cordon: Cordon,
    pub leaders: usize,
    pub replicas: usize,
    pub size_bytes: Option<u64>,
    /// The log directories that are too full for produces, or `None` if the broker does not report
    /// free space.
    pub full_dirs: Option<Vec<String>>,
    /// The log directories that have failed or hang.
    pub offline_dirs: Vec<String>,
    /// Why the broker cannot replicate from other brokers.
    pub fetch_failures: BTreeSet<String>,
    /// The tiered partitions that the broker cannot upload, each with the cause.
    pub upload_failures: Vec<(TopicPartition, String)>,
    /// The linked partitions that the broker cannot copy, each with the cause.
    pub link_failures: Vec<(TopicPartition, String)>,
}

impl Status {
    pub fn quorum(&self) -> Option<&Quorum> {
        if let Controller::Active(quorum) = &self.controller { Some(quorum) } else { None }
    }

    pub fn offline(&self) -> impl Iterator<Item = &Partition> {
        self.metadata.partitions().filter(|partition| partition.leader.is_none())
    }

    /// The under-replicated partitions. A replica that a reassignment is still adding does not
    /// count as missing.
    pub fn under_replicated(&self) -> impl Iterator<Item = &Partition> {
        self.metadata.partitions().filter(|partition| {
            let moving = self.reassignments.binary_search_by(|one| one.id.cmp(&partition.id));
            let wanted =
                moving.map_or(partition.replicas.len(), |at| self.reassignments[at].from.len());
            partition.leader.is_some() && partition.isr.len() < wanted
        })
    }

    /// Whether the cluster is healthy. A stopped broker without replicas, as after a drain, does no
    /// harm unless it is a voter.
    pub fn is_healthy(&self) -> bool {
        let is_fine = |broker: &BrokerStatus| match broker.state {
            BrokerState::Up => {
                broker.full_dirs.as_ref().is_none_or(Vec::is_empty)
                    && broker.offline_dirs.is_empty()
                    && broker.fetch_failures.is_empty()
                    && broker.upload_failures.is_empty()
                    && broker.link_failures.is_empty()
            }
            BrokerState::Unreachable => false,
            BrokerState::Down => broker.replicas == 0,
        };
        !matches!(self.controller, Controller::Missing)
            && self.quorum().is_none_or(|quorum| quorum.unhealthy().next().is_none())
            && self.brokers.iter().all(is_fine)
            && self.damage.is_empty()
            && self.offline().chain(self.under_replicated()).next().is_none()
    }
}

impl Client {
    pub fn status(&mut self) -> Result<Status> {
        let metadata = self.metadata(None)?;
        let described = self.log_dirs_with(metadata.partitions().map(|partition| &partition.id));
        let mut cordons = self.cordons();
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
            let each = || dirs.into_iter().flatten();
            let offline_dirs =
                each().filter(|dir| dir.is_offline).map(|dir| dir.path.clone()).collect();
            let fetch_failures =
                each().flat_map(|dir| dir.fetch_failures.iter().cloned()).collect();
            let remote_logs = each().flat_map(|dir| &dir.remote_logs);
            let upload_failures = remote_logs
                .filter_map(|(id, it)| Some((id.clone(), it.failure.clone()?)))
                .collect();
            let linked_logs = each().flat_map(|dir| &dir.linked_logs);
            let link_failures = linked_logs
                .filter_map(|(id, it)| Some((id.clone(), it.problem.clone()?)))
                .collect();
            let leaders = metadata.partitions().filter(|p| p.leader == Some(id)).count();
            let replicas = metadata.partitions().filter(|p| p.replicas.contains(&id)).count();
            BrokerStatus {
                id,
                registration,
                state,
                cordon: cordons.remove(&id).unwrap_or_default(),
                leaders,
                replicas,
                size_bytes,
                full_dirs,
                offline_dirs,
                fetch_failures,
                upload_failures,
                link_failures,
            }
        });
        let brokers = brokers.collect();
        let (mut damage, mut log_dir_moves) = (Vec::new(), Vec::new());
        for (&broker, dirs) in &described {
            log_dir_moves.extend(dirs.iter().flat_map(|dirs| log_dirs::in_progress(broker, dirs)));
            let ranges = dirs.iter().flatten().flat_map(|dir| dir.damage.iter().cloned());
            damage.extend(ranges.map(|(id, offsets)| Damage { id, broker, offsets }));
        }
        damage.sort_by(|a, b| (&a.id, a.offsets.start).cmp(&(&b.id, b.offsets.start)));
        let reassignments = self.list_reassignments().unwrap_or_default().into_values().collect();
        let controller = match self.quorum() {
            Ok(quorum) => Controller::Active(quorum),
            Err(error) if error.is_retriable() => Controller::Missing,
            Err(_) => Controller::Undisclosed,
        };
        Ok(Status { controller, brokers, reassignments, log_dir_moves, damage, metadata })
    }
}

fn full_dirs(dirs: &[LogDir]) -> Option<Vec<String>> {
    let full = dirs.iter().filter(|dir| dir.space.is_some_and(|space| space.is_full()));
    let is_reported = dirs.iter().any(|dir| dir.space.is_some());
    is_reported.then(|| full.map(|dir| dir.path.clone()).collect())
}
