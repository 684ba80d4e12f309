//! What a shard knows of the cluster and of its own node. The control thread makes each view, and
//! none ever changes.

mod coordinator_type;

use std::sync::Arc;

use penstock_config::{DynamicConfig, Layers, NodeConfig, TopicConfig};
use penstock_controller::Status;
use penstock_core::metadata::{Broker, Image, Overrides, Partition, Topic};
use penstock_core::protocol::MAX_NAME_BYTES;
use penstock_core::{Endpoint, ErrorCode, NodeId, PartitionId, TopicId};
use penstock_protocol::{CurrentLeader, TopicKey};

pub(crate) use coordinator_type::{CoordinatorType, not_coordinator};

pub type ShardId = u16;

#[derive(Clone, Debug)]
pub struct View {
    pub image: Arc<Image>,
    pub status: Status,
    pub dynamic: DynamicConfig,
    /// Both maps are empty until this run of the node is registered. Their order differs between
    /// runs, so no decision may depend on it.
    pub by_id: imbl::HashMap<TopicId, Arc<TopicView>>,
    pub by_name: imbl::HashMap<Arc<str>, Arc<TopicView>>,
}

#[derive(Debug)]
pub struct TopicView {
    pub topic: Arc<Topic>,
    pub config: Arc<TopicConfig>,
    /// The shard that takes the requests of each partition that has a replica on this node.
    pub owners: Vec<Option<ShardId>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub shard: ShardId,
    pub partition: PartitionId,
}

impl TopicView {
    pub fn route(&self, index: i32) -> Result<Route, ErrorCode> {
        let owner = usize::try_from(index).ok().and_then(|index| self.owners.get(index));
        let owner = owner.ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let shard = owner.ok_or(ErrorCode::NotLeaderOrFollower)?;
        Ok(Route { shard, partition: PartitionId { topic: self.topic.id, index } })
    }
}

pub fn layers<'a>(image: &'a Image, file: &'a NodeConfig) -> Layers<'a> {
    static NONE: Overrides = Overrides::new();
    let node = image.broker_overrides.get(&file.node_id).map_or(&NONE, |overrides| overrides);
    Layers { node, cluster: &image.cluster_overrides, file: file.file() }
}

impl View {
    pub fn empty(config: &NodeConfig) -> Self {
        let image = Arc::<Image>::default();
        let dynamic = layers(&image, config).dynamic();
        let (status, by_id, by_name) = Default::default();
        Self { image, status, dynamic, by_id, by_name }
    }

    pub fn insert(&mut self, topic: TopicView) {
        let topic = Arc::new(topic);
        self.by_id.insert(topic.topic.id, topic.clone());
        self.by_name.insert(topic.topic.name.clone(), topic);
    }

    pub fn topic(&self, key: &TopicKey) -> Result<&TopicView, ErrorCode> {
        match key {
            TopicKey::Name(name) => self.named(name),
            TopicKey::Id(id) => self.by_id.get(id).map(|t| &**t).ok_or(ErrorCode::UnknownTopicId),
        }
    }

    pub fn named(&self, name: &str) -> Result<&TopicView, ErrorCode> {
        let name = Some(name).filter(|name| name.len() <= MAX_NAME_BYTES);
        name.and_then(|name| self.by_name.get(name))
            .map(|topic| &**topic)
            .ok_or(ErrorCode::UnknownTopicOrPartition)
    }

    pub fn route(&self, topic: &str, index: i32) -> Result<Route, ErrorCode> {
        self.named(topic)?.route(index)
    }

    /// Renews a route from an earlier view, since its replica may have moved to another shard.
    pub fn current(&self, route: Route) -> Route {
        let PartitionId { topic, index } = route.partition;
        self.by_id.get(&topic).and_then(|topic| topic.route(index).ok()).unwrap_or(route)
    }

    /// How many partitions the cluster has. Each has exactly one preferred leader.
    pub fn partition_count(&self) -> usize {
        self.image.load.values().map(|load| load.preferred as usize).sum()
    }

    /// An in-sync follower in the consumer's rack, unless the leader is there too.
    pub fn nearest_follower(&self, partition: PartitionId, rack: &str) -> Option<NodeId> {
        let (_, state) = self.image.partition(partition)?;
        let is_near = |node: &NodeId| {
            self.image.brokers.get(node).is_some_and(|broker| broker.rack.as_deref() == Some(rack))
        };
        let is_leader_near = state.leader.as_ref().is_some_and(is_near);
        state.isr.iter().copied().find(is_near).filter(|_| !is_leader_near)
    }

    /// The leader of a partition that was rejected with `code`, if the client cannot know of that
    /// leader yet.
    pub fn current_leader(
        &self,
        (key, index): (&TopicKey, i32),
        code: ErrorCode,
        listener: &str,
        me: NodeId,
    ) -> Option<CurrentLeader<'_>> {
        let state: &Partition = self.topic(key).ok()?.topic.partition(index)?;
        let is_news = match code {
            ErrorCode::NotLeaderOrFollower => state.leader != Some(me),
            code => code == ErrorCode::FencedLeaderEpoch,
        };
        let broker = self.image.brokers.get(&state.leader.filter(|_| is_news)?)?;
        Some(CurrentLeader {
            epoch: state.leader_epoch,
            broker,
            endpoint: broker.endpoints.get(listener)?,
        })
    }

    /// The brokers that a client of `listener` can reach, the fenced ones too.
    pub fn brokers(&self, listener: &str) -> impl Iterator<Item = (&Broker, &Endpoint)> {
        let brokers = self.image.brokers.values();
        brokers.filter_map(move |broker| Some((&**broker, broker.endpoints.get(listener)?)))
    }

    /// A live broker to name as the controller. Any broker takes admin requests.
    pub fn controller_for_clients(&self, me: NodeId) -> NodeId {
        let candidates = self.status.active_controller.into_iter().chain([me]);
        let mut candidates = candidates.chain(self.image.brokers.keys().copied());
        candidates.find(|node| self.image.is_active(*node)).unwrap_or(NodeId(-1))
    }
}
