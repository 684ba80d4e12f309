//! Turns each image into a view, and into the changes that it means for each shard.

use std::path::Path;
use std::sync::Arc;

use penstock_core::PartitionId;
use penstock_core::metadata::{Image, Topic};
use penstock_core::settings::{Resource, overrides_without_effect};
use penstock_replication::Status;
use penstock_storage::partition_dir::Survey;

use super::placement::Placement;
use crate::Node;
use crate::message::Change;
use crate::view::{ShardId, TopicView, View, layers};

pub(super) struct Views {
    node: Arc<Node>,
    last: Arc<View>,
    placement: Placement,
    /// Until the first view has said which of its directories are wanted.
    survey: Option<Survey>,
}

/// By shard.
type Changes = Vec<Vec<Change>>;

impl Views {
    pub fn new(node: Arc<Node>, survey: Survey) -> Self {
        let placement = Placement::new(node.capacity.shards, &node.config.log_dirs);
        Self { last: Arc::new(View::empty(&node.config)), placement, survey: Some(survey), node }
    }

    pub fn last(&self) -> &Arc<View> {
        &self.last
    }

    pub fn owner(&self, id: PartitionId) -> Option<ShardId> {
        self.placement.owner(id)
    }

    pub fn released(&mut self, dir: &Path) {
        self.placement.released(dir);
    }

    /// There is none before this run's registration, since an older image could make the node lead
    /// in an epoch that it has led in before, or delete a directory that is wanted.
    pub fn next(&mut self, image: &Arc<Image>, status: Status) -> Option<(Arc<View>, Changes)> {
        status.broker_epoch?;
        if Arc::ptr_eq(image, &self.last.image) && status == self.last.status {
            return None;
        }
        let (last, node) = (self.last.clone(), self.node.clone());
        let layers = layers(image, &node.config);
        let mut view =
            View { image: image.clone(), status, live: layers.live(), ..View::clone(&last) };
        if view.live.leader_throttled_rate != last.live.leader_throttled_rate {
            node.leader_throttle.reset();
        }
        if view.live.follower_throttled_rate != last.live.follower_throttled_rate {
            node.follower_throttle.reset();
        }
        let mut changes: Changes = (0..node.capacity.shards).map(|_| Vec::new()).collect();
        if let Some(survey) = self.survey.take() {
            self.sort_out(survey, image, &mut changes);
        }
        // Removals come first, so that a name that is used again is known to be on its way out.
        for (old, new) in image.topics_changed_since(&last.image) {
            if let (Some(gone), None) = (old, new) {
                view.by_id.remove(&gone.id);
                view.by_name.remove(&gone.name);
                gone.iter().for_each(|(id, _)| self.remove(id, &mut changes));
            }
        }
        let defaults = |image: &Image| {
            let own = image.broker_overrides.get(&node.config.node_id).cloned();
            (image.cluster_overrides.clone(), own, image.default_min_isr)
        };
        let have_defaults_changed = defaults(image) != defaults(&last.image);
        let topics: Vec<_> = match have_defaults_changed {
            true => image.topics.values().collect(),
            false => image.topics_changed_since(&last.image).filter_map(|(_, new)| new).collect(),
        };
        for topic in topics {
            let old = last.by_id.get(&topic.id);
            let has_new_overrides = old.is_none_or(|old| old.topic.overrides != topic.overrides);
            if has_new_overrides {
                note_idle_settings(topic);
            }
            let same = old.filter(|_| !has_new_overrides && !have_defaults_changed);
            let config = same
                .map_or_else(|| Arc::new(layers.topic(&topic.overrides)), |old| old.config.clone());
            let owners = self.place(topic, same.map(|old| &**old), &mut changes);
            let new = Arc::new(TopicView { topic: topic.clone(), config, owners });
            view.by_id.insert(topic.id, new.clone());
            view.by_name.insert(topic.name.clone(), new);
        }
        self.last = Arc::new(view);
        Some((self.last.clone(), changes))
    }

    /// `same` is the topic as it was, if its settings have not changed.
    fn place(
        &mut self,
        topic: &Topic,
        same: Option<&TopicView>,
        changes: &mut Changes,
    ) -> Vec<Option<ShardId>> {
        let me = self.node.config.node_id;
        let owners = topic.iter().map(|(id, state)| {
            if let Some(old) = same.filter(|old| old.topic.partition(id.index) == Some(state)) {
                return old.owners[id.index as usize];
            }
            if !state.replicas.contains(&me) {
                self.remove(id, changes);
                return None;
            }
            let (shard, change) = match self.placement.owner(id) {
                Some(shard) => (shard, Change::Update(id)),
                None => {
                    let (shard, dir) = self.placement.add(id, &topic.name, state.replicas[0] == me);
                    (shard, Change::Add(id, dir))
                }
            };
            changes[usize::from(shard)].push(change);
            Some(shard)
        });
        owners.collect()
    }

    fn remove(&mut self, id: PartitionId, changes: &mut Changes) {
        if let Some(shard) = self.placement.remove(id) {
            changes[usize::from(shard)].push(Change::Remove(id));
        }
    }

    fn sort_out(&mut self, survey: Survey, image: &Image, changes: &mut Changes) {
        changes[0].extend(survey.trash.into_iter().map(Change::Trash));
        for found in survey.partitions {
            let id = found.topic.map(|topic| PartitionId { topic, index: found.index });
            let assigned = id.and_then(|id| Some((id, image.partition(id)?)));
            let assigned = assigned
                .filter(|(_, (_, state))| state.replicas.contains(&self.node.config.node_id));
            if let Some((id, (topic, _))) = assigned
                && *topic.name == found.topic_name
                && self.placement.reuse(id, &found)
            {
                continue;
            }
            // A copy of a partition that is still wanted is somebody's doing, and is kept.
            let is_unwanted = id.is_some() && assigned.is_none();
            if is_unwanted {
                tracing::info!("removing {}, which was deleted or moved", found.path.display());
            }
            let shard = self.placement.add_stray(&found.path);
            changes[usize::from(shard)].push(Change::Stray { dir: found.path.into(), is_unwanted });
        }
    }
}

fn note_idle_settings(topic: &Topic) {
    let idle = overrides_without_effect(Resource::Topic, &topic.overrides);
    if !idle.is_empty() {
        tracing::warn!(
            "topic {} sets {}, which Penstock does not act on",
            topic.name,
            idle.join(", ")
        );
    }
}
