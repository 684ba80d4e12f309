//! Finds topics in a bucket without any cluster's metadata, and copies one under a new id.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::metadata::{ManifestHead, ObjectId};
use penstock_core::{PartitionId, TopicId};

use crate::format::{Index, Manifest, Object, Page, SEGMENT, TopicInfo, dir, key, parse_name};
use crate::{Remote, Result};

const COPY_THREADS: usize = 8;
const RANGE_BYTES: u64 = 8 << 20;

#[derive(Clone, Debug)]
pub struct Backup {
    pub id: TopicId,
    /// The topic as the manifest with the newest records has it.
    pub topic: TopicInfo,
    /// By partition. A cluster that still runs may replace a manifest before the copy begins.
    manifests: BTreeMap<i32, Manifest>,
}

impl Backup {
    /// The partitions that have a manifest.
    pub fn heads(&self) -> BTreeMap<i32, ManifestHead> {
        self.manifests.iter().map(|(index, it)| (*index, it.head)).collect()
    }
}

impl Remote {
    pub fn topic_ids(&self) -> Result<Vec<TopicId>> {
        Ok(self.bucket.list("")?.iter().filter_map(|it| it.parse().ok().map(TopicId)).collect())
    }

    /// The topic with this id, if it has this name.
    pub fn backup(&self, id: TopicId, name: &str) -> Result<Option<Backup>> {
        let mut manifests = BTreeMap::new();
        for index in self.bucket.list(&id.0.to_string())?.iter().filter_map(|it| it.parse().ok()) {
            match self.latest(PartitionId { topic: id, index })? {
                Some(manifest) if manifest.topic.name != name => return Ok(None),
                manifest => manifests.extend(manifest.map(|it| (index, it))),
            }
        }
        let partitions = manifests.values().map(|it| it.topic.partitions).max().unwrap_or(0);
        let newest = manifests.values().max_by_key(|it| it.head.all.newest_ms);
        let topic = newest.map(|newest| TopicInfo { partitions, ..newest.topic.clone() });
        Ok(topic.map(|topic| Backup { id, topic, manifests }))
    }

    /// The latest manifest whose objects are all there. It may never have been committed, but its
    /// records were.
    fn latest(&self, partition: PartitionId) -> Result<Option<Manifest>> {
        let names = self.bucket.list(&dir(partition))?;
        let mut present = Vec::from_iter(names.iter().filter_map(|name| parse_name(name)));
        present.sort_unstable();
        let is_present = |object: &(ObjectId, &str)| present.binary_search(object).is_ok();
        let mut incomplete = None;
        for &(id, _) in present.iter().rev().filter(|it| it.1 == Manifest::EXTENSION) {
            let manifest = Manifest::clone(&*self.load(partition, id)?);
            let has_pages =
                manifest.pages.iter().all(|page| is_present(&(page.id, Page::EXTENSION)));
            if has_pages
                && self.objects(partition, &manifest)?.iter().all(|it| is_present(&(it.0, it.1)))
            {
                return Ok(Some(manifest));
            }
            incomplete.get_or_insert(manifest);
        }
        // Copying an incomplete manifest fails, and names what is missing.
        Ok(incomplete)
    }

    /// The objects that a manifest lists. A segment comes with its size.
    pub(crate) fn objects(
        &self,
        partition: PartitionId,
        manifest: &Manifest,
    ) -> Result<Vec<(ObjectId, &'static str, Option<u64>)>> {
        let mut all =
            Vec::from_iter(manifest.pages.iter().map(|page| (page.id, Page::EXTENSION, None)));
        self.find_segment(
            partition,
            manifest,
            |_| true,
            |segment| {
                all.extend([
                    (segment.id, SEGMENT, Some(segment.span.bytes)),
                    (segment.id, Index::EXTENSION, None),
                ]);
                Ok(None::<()>)
            },
        )?;
        Ok(all)
    }

    /// Copies a backup to `target`, as the topic with this id and name.
    pub fn copy(&self, backup: &Backup, target: &Self, (id, name): (TopicId, &str)) -> Result<()> {
        for (&index, manifest) in &backup.manifests {
            let [from, to] = [backup.id, id].map(|topic| PartitionId { topic, index });
            let mut manifest = manifest.clone();
            let (objects, next) = (self.objects(from, &manifest)?, AtomicUsize::new(0));
            let work = || {
                while let Some(&(object, extension, size)) = objects.get(next.fetch_add(1, Relaxed))
                {
                    let starts = (0..size.unwrap_or(1)).step_by(RANGE_BYTES as usize);
                    let ranges =
                        starts.map(|start| size.map(|size| start..size.min(start + RANGE_BYTES)));
                    let mut parts =
                        ranges.map(|range| self.bucket.get(&key(from, object, extension), range));
                    let stored = target.bucket.put(&key(to, object, extension), &mut parts);
                    stored.inspect_err(|_| next.store(objects.len(), Relaxed))?;
                }
                Ok(())
            };
            std::thread::scope(|scope| {
                let threads = Vec::from_iter((0..COPY_THREADS).map(|_| scope.spawn(work)));
                threads
                    .into_iter()
                    .try_for_each(|thread| thread.join().expect("a copy does not panic"))
            })?;
            manifest.topic.name = name.into();
            target.store(to, manifest.head.id, manifest)?;
        }
        Ok(())
    }
}
