//! The state of the cluster's partitions and of this node's disks, and a client to ask the rest of.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use penstock_admin::Client;
use penstock_broker::Node;
use penstock_broker::runtime::Inspector;
use penstock_core::NodeId;
use penstock_core::metadata::{Image, Partition, Topic};

/// How long a request of the client is tried for.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub partitions: usize,
    pub offline: usize,
    pub under_replicated: usize,
    pub under_min_isr: usize,
}

pub(crate) struct DataDir {
    pub path: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl Tally {
    pub fn add(&mut self, image: &Image, topic: &Topic, partition: &Partition) {
        self.partitions += 1;
        if partition.leader.is_none() {
            self.offline += 1;
            return;
        }
        // A replica that a move is still filling does not count as missing.
        let wanted = partition.replicas.len() - partition.adding.len();
        self.under_replicated += usize::from(partition.isr.len() < wanted);
        self.under_min_isr += usize::from(partition.isr.len() < image.min_isr(topic, partition));
    }

    pub fn by_leader(image: &Image) -> BTreeMap<Option<NodeId>, Self> {
        let mut tallies = BTreeMap::<_, Self>::new();
        for topic in image.topics.values() {
            for (_, partition) in topic.iter() {
                tallies.entry(partition.leader).or_default().add(image, topic, partition);
            }
        }
        tallies
    }
}

/// Those that can be measured, the metadata's included.
pub(crate) fn data_dirs(node: &Node) -> Vec<DataDir> {
    let config = &node.config;
    let mut paths = if config.is_broker { config.log_dirs.clone() } else { Vec::new() };
    paths.extend(Some(config.metadata_log_dir.clone()).filter(|dir| !paths.contains(dir)));
    let measure = |path: &std::path::PathBuf| {
        let space = node.disk.space(path).ok()?;
        let path = std::path::absolute(path).ok()?.display().to_string();
        Some(DataDir { path, total_bytes: space.total_bytes, free_bytes: space.free_bytes })
    };
    paths.iter().filter_map(measure).collect()
}

/// Through the listener that brokers use, and to this node by the address that it is bound to,
/// since the advertised one may lead here only from outside.
pub(crate) fn client(inspector: &Inspector) -> Result<Client> {
    let config = &inspector.node().config;
    let listener = config.listeners.iter().find(|it| it.name == config.inter_broker_listener);
    let listener = listener.filter(|_| config.is_broker);
    let listener = listener.context("a node that is only a controller has no groups or records")?;
    let (mut own, name) = (listener.bind.clone(), &listener.advertised.host);
    if own.is_wildcard() {
        own.host = "localhost".into();
    }
    Ok(Client::connect_inside(config.node_id, own, name, inspector.dialer(), TIMEOUT)?)
}
