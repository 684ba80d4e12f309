//! Reads a tiered partition's batches from the bucket, with none of the broker's own code, and checks
//! that the bucket holds nothing else.

use std::collections::BTreeMap;

use penstock_core::batch::{Batch, Header};
use penstock_core::metadata::{Image, Partition};
use penstock_core::{Offset, PartitionId};
use penstock_remote::MemoryBucket;

/// The partition's batches, once the records below `end` have been uploaded and all garbage deleted. Objects with a
/// later serial than the manifest's do not count, since a sweep cannot tell them from a leader's work.
pub fn batches(
    bucket: &MemoryBucket,
    id: PartitionId,
    state: &Partition,
    end: Offset,
) -> Result<Vec<Header>, String> {
    let remote = state.remote.as_deref().copied().unwrap_or_default();
    let (head, dir) = (remote.manifest, format!("{}/{}/", id.topic.0, id.index));
    let (mut headers, mut counts, mut size) =
        (Vec::<Header>::new(), BTreeMap::<_, usize>::new(), 0);
    let contents = bucket.contents();
    for (name, bytes) in
        contents.objects.iter().filter_map(|it| Some((it.0.strip_prefix(&dir)?, it.1)))
    {
        let (serial, extension) =
            (name[..20].parse::<u64>().unwrap(), name.rsplit('.').next().unwrap());
        if serial > head.id.serial {
            continue;
        }
        *counts.entry(extension).or_default() += 1;
        let mut rest = if extension == "log" { bytes.clone() } else { Default::default() };
        size += rest.len() as u64;
        while let Ok(Some(batch)) = Batch::split_from(&mut rest) {
            headers.push(batch.header);
        }
    }
    let count = |extension| counts.get(extension).copied().unwrap_or(0);
    let is_tidy = size == head.all.bytes
        && count("index") == count("log")
        && count("manifest") == usize::from(head.id.serial > 0)
        && count("page") <= count("log");
    match () {
        _ if remote.end() < end => {
            Err(format!("partition {} is uploaded to {} of {end}", id.index, remote.end()))
        }
        _ if !is_tidy => {
            Err(format!("partition {} has {counts:?} of {size} bytes, for {head:?}", id.index))
        }
        _ => Ok(headers),
    }
}

pub fn has_only_live_topics(bucket: &MemoryBucket, image: &Image) -> Result<(), String> {
    let is_live = |key: &&String| image.topics.keys().any(|id| key.starts_with(&id.0.to_string()));
    let left = bucket.contents().objects.keys().find(|key| !is_live(key)).cloned();
    left.map_or(Ok(()), |key| Err(format!("the bucket still has {key}, of a deleted topic")))
}
