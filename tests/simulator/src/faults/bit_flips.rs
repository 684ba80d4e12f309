//! Flips bits on a disk. Only a batch that every replica holds is damaged, and never on two
//! replicas at once, so that an intact replica is always left for the repair.

use bytes::Bytes;
use penstock_core::batch::{Batch, HEADER_BYTES, Header};
use penstock_core::metadata::{FeatureLevel, Partition};
use penstock_core::{NodeId, Offset};
use penstock_storage::disk::Disk;

use crate::check::{Flip, logs};
use crate::environment::Environment;
use crate::node::Machine;
use crate::plan::{TOPIC, pick};

const EPOCH_BYTES: std::ops::Range<usize> = 12..16;

/// Flips a bit in one of a replica's files, unless that is not safe beside the `earlier` flips.
pub fn flip(machines: &[Machine], earlier: &[Flip], env: &mut Environment) -> Option<Flip> {
    let (topic, index) = env.plan.any_partition(&mut env.rng);
    let state = env.checks.partition_of(topic, index)?.clone();
    // A link deletes and truncates its topic, which a flip's repair does not allow for.
    if state.isr.len() < 2 || state.is_reassigning() || state.link.is_some() {
        return None;
    }
    let any = pick(&mut env.rng, &state.replicas);
    let node = pick(&mut env.rng, &[any, state.leader.unwrap_or(any)]).0 as usize;
    let disk = &machines[node].disk;
    let dir = logs::dir(disk, topic, index)?;
    let suffix = pick(&mut env.rng, &[".log", ".log", ".log", ".log", "index", ".checkpoint"]);
    let names: Vec<_> =
        disk.list(&dir).ok()?.into_iter().filter(|it| it.ends_with(suffix)).collect();
    let path = dir.join(env.rng.choice(&names)?);
    let contents = disk.on_device(&path).filter(|contents| !contents.is_empty())?;
    let (batch_offset, risks_whole_log, bytes, position) = match suffix {
        ".log" => {
            let (start, header) = env.rng.choice(batches(contents.clone()))?;
            is_on_all_replicas(&header, &state, (topic, index), machines).then_some(())?;
            // The first 17 bytes lie outside the checksum.
            let reach = pick(&mut env.rng, &[17, HEADER_BYTES, header.size()]);
            // Replicas that have compacted differently cannot repair each other.
            let is_compacted = match topic {
                TOPIC => env.plan.compacts,
                _ => env.plan.has_groups(),
            };
            let at = env.rng.usize(..reach);
            // At feature level 1 nothing confirms the leader epoch of a log's last batch.
            if env.checks.newest.level < FeatureLevel::V2 && EPOCH_BYTES.contains(&at) {
                return None;
            }
            (header.base_offset(), is_compacted, start..start + header.size(), start + at)
        }
        _ => (Offset(i64::MAX), true, 0..contents.len(), env.rng.usize(..contents.len())),
    };
    let (mask, mut left) = (1 << env.rng.u8(..8), contents[bytes.clone()].to_vec());
    left[position - bytes.start] ^= mask;
    let flip = Flip {
        node,
        partition: (topic, index),
        path,
        batch_offset,
        risks_whole_log,
        bit: (position, mask),
        left: (bytes.start, left),
    };
    let is_in_same_file = |other: &Flip| (other.node, &other.path) == (node, &flip.path);
    let is_hidden = |other: &Flip| other.hides(&flip) || flip.hides(other);
    if earlier.iter().any(|it| it.overlaps(&flip) || is_in_same_file(it) || is_hidden(it)) {
        return None;
    }
    disk.flip(&flip.path, position, mask).then_some(())?;
    tracing::info!("flipping {mask:#x} of byte {position} of {:?} on node {node}", flip.path);
    Some(flip)
}

/// A segment's batches up to the first that is not intact, each with its position.
fn batches(contents: Vec<u8>) -> Vec<(usize, Header)> {
    let (size, mut bytes, mut all) = (contents.len(), Bytes::from(contents), Vec::new());
    while let Ok(Some(batch)) = Batch::split_from(&mut bytes) {
        all.push((size - bytes.len() - batch.size(), batch.header));
    }
    all
}

/// Whether every replica is in sync, and holds the batch intact.
fn is_on_all_replicas(
    header: &Header,
    state: &Partition,
    (topic, index): (&str, usize),
    machines: &[Machine],
) -> bool {
    let holds = |node: &NodeId| {
        let disk = &machines[node.0 as usize].disk;
        let Some(dir) = logs::dir(disk, topic, index) else { return false };
        let names =
            disk.list(&dir).unwrap_or_default().into_iter().filter(|it| it.ends_with(".log"));
        let mut all =
            names.flat_map(|name| batches(disk.on_device(&dir.join(name)).unwrap_or_default()));
        all.any(|(_, other)| other == *header)
    };
    state.isr.len() == state.replicas.len() && state.replicas.iter().all(holds)
}
