//! Turns each image into a view, and into the changes that it means for each shard.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_config::{Resource, overrides_without_effect};
use penstock_controller::Status;
use penstock_core::PartitionId;
use penstock_core::metadata::{FeatureLevel, Image, Overrides, Topic};
use penstock_storage::adoption::{self, UnknownDir};
use penstock_storage::future_dir::{Intent, Unfinished};
use penstock_storage::partition_dir::DirScan;

use super::placement::Placement;
use super::stray_dirs::{self, Disposition};
use crate::message::{AlterLogDir, ReplicaChange};
use crate::node::Node;
use crate::view::{ShardId, TopicView, View, layers};

pub(super) struct Views {
    node: Arc<Node>,
    last: Arc<View>,
    pub placement: Placement,
    /// The directories found at start, until the first view has said which of them are wanted.
    scan: Option<DirScan>,
    /// The copies of the moves between log directories that the last run did not finish.
    futures: Vec<Unfinished>,
    /// Whether each log directory is cordoned in the view being made.
    cordoned: Vec<bool>,
}

/// The changes for each shard.
type Changes = Vec<Vec<ReplicaChange>>;

impl Views {
    pub fn new(node: Arc<Node>, scan: DirScan, futures: Vec<Unfinished>) -> Self {
        let placement = Placement::new(node.capacity.shards, &node.config.log_dirs);
        let (last, cordoned) = (Arc::new(View::empty(&node.config)), Vec::new());
        Self { last, placement, scan: Some(scan), futures, cordoned, node }
    }

    pub fn last(&self) -> &Arc<View> {
        &self.last
    }

    /// Whether these make a new view. There is no view before this run's registration,
    /// since an older image could make the node lead in an epoch that it has led in before, or
    /// delete a directory that is wanted.
    pub fn is_news(&self, image: &Arc<Image>, status: Status) -> bool {
        status.broker_epoch.is_some()
            && !(Arc::ptr_eq(image, &self.last.image) && status == self.last.status)
    }

    /// The last view, with the present routes of these partitions.
    pub fn rerouted(&mut self, ids: impl Iterator<Item = PartitionId>) -> Arc<View> {
        let mut view = View::clone(&self.last);
        for id in ids.map(|id| id.topic).collect::<BTreeSet<_>>() {
            let Some(old) = view.by_id.get(&id) else { continue };
            let owners = old.topic.iter().map(|(id, _)| self.placement.route(id)).collect();
            view.insert(TopicView { topic: old.topic.clone(), config: old.config.clone(), owners });
        }
        self.set_last(view)
    }

    fn set_last(&mut self, view: View) -> Arc<View> {
        self.last = Arc::new(view);
        self.node.set_newest_view(self.last.clone());
        self.last.clone()
    }

    pub fn next(&mut self, image: &Arc<Image>, status: Status) -> (Arc<View>, Changes) {
        let (last, node) = (self.last.clone(), self.node.clone());
        let layers = layers(image, &node.config);
        let mut view =
            View { image: image.clone(), status, dynamic: layers.dynamic(), ..View::clone(&last) };
        if view.dynamic.leader_throttled_rate != last.dynamic.leader_throttled_rate {
            node.leader_throttle.reset();
        }
        if view.dynamic.follower_throttled_rate != last.dynamic.follower_throttled_rate {
            node.follower_throttle.reset();
        }
        let mut changes: Changes = (0..node.capacity.shards).map(|_| Vec::new()).collect();
        if let Some(scan) = self.scan.take() {
            self.handle_found_dirs(scan, image, &mut changes);
        }
        let resumed = self.handle_found_futures(image, &mut changes);
        self.cordoned = node.cordoned_log_dirs(image);
        // Removals come first, so that a reused directory name is known to be in the course of
        // removal.
        for (old, new) in image.topics_changed_since(&last.image) {
            if let (Some(gone), None) = (old, new) {
                view.by_id.remove(&gone.id);
                view.by_name.remove(&gone.name);
                node.preferred_log_dirs().retain(|id, _| id.topic != gone.id);
                // Feature level 1 records no deletions, so there it is enough to have seen the
                // topic go.
                let is_deleted = last.image.level == FeatureLevel::V1
                    || image.deleted_topics.contains(gone.id, &gone.name);
                gone.iter().for_each(|(id, _)| self.remove(id, is_deleted, &mut changes));
            }
        }
        let defaults = |image: &Image| {
            let own = image.broker_overrides.get(&node.config.node_id).cloned();
            let min_isr = image.configured_min_isr(&Overrides::new());
            (image.cluster_overrides.clone(), own, min_isr)
        };
        let have_defaults_changed = defaults(image) != defaults(&last.image);
        let topics: Vec<_> = match have_defaults_changed {
            true => image.topics.values().collect(),
            false => image.topics_changed_since(&last.image).filter_map(|(_, new)| new).collect(),
        };
        for topic in topics {
            self.locate_adopted(topic);
            let old = last.by_id.get(&topic.id);
            let has_new_overrides = old.is_none_or(|old| old.topic.overrides != topic.overrides);
            if has_new_overrides {
                warn_of_inert_settings(topic);
            }
            let same = old.filter(|_| !has_new_overrides && !have_defaults_changed);
            let config = same
                .map_or_else(|| Arc::new(layers.topic(&topic.overrides)), |old| old.config.clone());
            let owners = self.place(topic, same.map(|old| &**old), &mut changes);
            view.insert(TopicView { topic: topic.clone(), config, owners });
        }
        for (id, wanted) in resumed {
            let shard = self.placement.owner(id).expect("a replica that was found is placed");
            changes[usize::from(shard)].push(ReplicaChange::Resume(id, wanted));
        }
        (self.set_last(view), changes)
    }

    /// Puts each replica that is about to adopt a directory into that directory's log directory. This
    /// blocks, but only for an adoption on a node with several log directories.
    fn locate_adopted(&mut self, topic: &Topic) {
        let (node, placement) = (&self.node, &mut self.placement);
        let awaited = |index: i32| {
            let state =
                topic.partition(index).filter(|it| it.replicas.contains(&node.config.node_id))?;
            state
                .adopts
                .filter(|_| placement.owner(PartitionId { topic: topic.id, index }).is_none())
        };
        let is_wanted =
            |dir: &UnknownDir| awaited(dir.id.index).is_some_and(|lost| dir.serves(topic.id, lost));
        if node.config.log_dirs.len() == 1
            || topic.iter().all(|(id, _)| awaited(id.index).is_none())
        {
            return;
        }
        let dirs = node.config.log_dirs.iter().enumerate().filter(|it| !node.is_hung(it.0));
        let found = dirs.flat_map(|(_, dir)| {
            let found = adoption::find(&*node.disk, dir, |_| true, is_wanted);
            found.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()
        });
        let mut found = Vec::from_iter(found);
        found.sort_by_key(|dir| Reverse(dir.bytes));
        for UnknownDir { id, path, .. } in found {
            let id = PartitionId { topic: topic.id, ..id };
            placement.reuse(id, &path.with_file_name(format!("{}-{}", topic.name, id.index)));
        }
    }

    /// Places a topic's replicas on shards. `same` is the topic in the last view, if its settings
    /// have not changed.
    fn place(
        &mut self,
        topic: &Topic,
        same: Option<&TopicView>,
        changes: &mut Changes,
    ) -> Vec<Option<ShardId>> {
        let me = self.node.config.node_id;
        let last = self.last.clone();
        let owners = topic.iter().map(|(id, state)| {
            if let Some(old) = same.filter(|old| old.topic.partition(id.index) == Some(state)) {
                return old.owners[id.index as usize];
            }
            if self.placement.owner(id).is_some() {
                let (_, before) = last.image.partition(id).expect("a replica was in the last view");
                match stray_dirs::of_changed((before, state), last.image.level, me) {
                    Disposition::Use => {}
                    disposition => self.remove(id, disposition == Disposition::Delete, changes),
                }
            }
            if !state.replicas.contains(&me) {
                return None;
            }
            let (shard, change) = match self.placement.owner(id) {
                Some(shard) => (shard, ReplicaChange::Update(id)),
                None => {
                    let is_found = self.placement.is_found(id) && state.adopts.is_none();
                    let preferred = self.node.preferred_log_dirs().remove(&id);
                    let rank =
                        |dir| (self.node.is_hung(dir), self.cordoned[dir], preferred != Some(dir));
                    let (shard, dir) = self.placement.add(id, &topic.name, state.replicas[0], rank);
                    (shard, ReplicaChange::Add { id, dir, is_found })
                }
            };
            changes[usize::from(shard)].push(change);
            self.placement.route(id)
        });
        owners.collect()
    }

    fn remove(&mut self, id: PartitionId, is_unwanted: bool, changes: &mut Changes) {
        if let Some(shard) = self.placement.remove(id) {
            changes[usize::from(shard)].push(ReplicaChange::Remove { id, is_unwanted });
        }
    }

    /// Discards the unfinished copies, and returns the moves to begin again. A copy whose replica has
    /// lost its own directory may be all that is left of it, and is set aside.
    fn handle_found_futures(
        &mut self,
        image: &Image,
        changes: &mut Changes,
    ) -> Vec<(PartitionId, AlterLogDir)> {
        let mut resumed = Vec::new();
        for Unfinished { path, intent } in std::mem::take(&mut self.futures) {
            let is_assigned = |id| {
                image
                    .partition(id)
                    .is_some_and(|it| it.1.replicas.contains(&self.node.config.node_id))
            };
            match intent {
                Some(Intent { partition, throttle, .. }) if self.placement.is_found(partition) => {
                    let log_dir = self.node.log_dir_of(&path);
                    resumed
                        .push((partition, AlterLogDir { log_dir, is_cordoned: false, throttle }));
                }
                Some(intent) if is_assigned(intent.partition) => {
                    let shard = usize::from(self.placement.add_stray(&path));
                    changes[shard]
                        .push(ReplicaChange::Stray { dir: path.into(), is_unwanted: false });
                    continue;
                }
                _ => {}
            }
            changes[0].push(ReplicaChange::Trash(path));
        }
        resumed
    }

    fn handle_found_dirs(&mut self, mut scan: DirScan, image: &Image, changes: &mut Changes) {
        changes[0].extend(scan.trash.into_iter().map(ReplicaChange::Trash));
        // Of two directories of one partition, that of the later assignment is used.
        scan.partitions.sort_by_key(|found| Reverse(found.added_in));
        for found in scan.partitions {
            let id = found.topic.map(|topic| PartitionId { topic, index: found.index });
            let disposition = stray_dirs::of_found(&found, image, self.node.config.node_id);
            let path = found.path.display();
            match disposition {
                Disposition::Use if id.is_some_and(|id| self.placement.reuse(id, &found.path)) => {
                    continue;
                }
                Disposition::Use | Disposition::SetAside => {}
                Disposition::Delete => {
                    tracing::info!("removing {path}, which was deleted or reassigned")
                }
                Disposition::Leave => {
                    tracing::warn!(
                        "{path} is kept, and not served: the metadata has neither this partition \
                         nor a record of its deletion. If the metadata has lost the topic, \
                         `penstock topic adopt` brings it back. If the topic was deleted, remove \
                         the directory"
                    );
                    continue;
                }
            }
            let (shard, is_unwanted) =
                (self.placement.add_stray(&found.path), disposition == Disposition::Delete);
            changes[usize::from(shard)]
                .push(ReplicaChange::Stray { dir: found.path.into(), is_unwanted });
        }
    }
}

fn warn_of_inert_settings(topic: &Topic) {
    let inert = overrides_without_effect(Resource::Topic, &topic.overrides);
    if !inert.is_empty() {
        let (name, settings) = (&topic.name, inert.join(", "));
        tracing::warn!("topic {name} sets {settings}, which Penstock does not act on");
    }
}
