//! Bits that flip on a disk. Only a batch that every replica holds is hit, and never on two replicas
//! at once, so that an intact copy is always left to repair it from.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use penstock_core::batch::{Batch, HEADER_BYTES, Header};
use penstock_core::metadata::Partition;
use penstock_core::{NodeId, Offset};
use penstock_storage::disk::{Disk, MemoryDisk};

use crate::check::{Checks, logs};
use crate::node::Machine;
use crate::plan::{TOPIC, pick};
use crate::stage::Stage;

/// A flip that may still be on its disk.
pub struct Flip {
    pub node: usize,
    partition: (&'static str, usize),
    pub path: PathBuf,
    /// The flipped batch's offset. Without one, the replica may have to be copied again whole.
    offset: Option<Offset>,
    /// Bytes of the file as the flip left them, and their position.
    left: (usize, Vec<u8>),
}

impl Flip {
    pub fn is_on(&self, disk: &MemoryDisk) -> bool {
        let (position, bytes) = &self.left;
        let contents = disk.on_device(&self.path).unwrap_or_default();
        contents.get(*position..position + bytes.len()) == Some(bytes)
    }

    /// A flip may stay in a file that holds no batches, and in a replica that has moved away.
    pub fn must_heal(&self, checks: &Checks) -> bool {
        let state = checks.partition_of(self.partition.0, self.partition.1);
        self.path.extension().is_some_and(|extension| extension == "log")
            && state.is_some_and(|state| state.replicas.contains(&NodeId(self.node as i32)))
    }

    /// Whether some record could lose two copies to the two flips.
    fn meets(&self, other: &Self) -> bool {
        self.partition == other.partition
            && self.node != other.node
            && (self.offset == other.offset || self.offset.is_none() || other.offset.is_none())
    }
}

/// Flips a bit in one of a replica's files, unless that is not safe beside the `earlier` flips.
pub fn flip(machines: &[Machine], earlier: &[Flip], stage: &mut Stage) -> Option<Flip> {
    let (topic, index) = stage.plan.any_partition(&mut stage.rng);
    let state = stage.checks.partition_of(topic, index)?.clone();
    if state.isr.len() < 2 || state.is_reassigning() {
        return None;
    }
    let any = pick(&mut stage.rng, &state.replicas);
    let node = pick(&mut stage.rng, &[any, state.leader.unwrap_or(any)]).0 as usize;
    let (disk, dir) = (&machines[node].disk, logs::dir(topic, index));
    let ending = pick(&mut stage.rng, &[".log", ".log", ".log", ".log", "index", ".checkpoint"]);
    let names: Vec<_> =
        disk.list(&dir).ok()?.into_iter().filter(|it| it.ends_with(ending)).collect();
    let path = dir.join(stage.rng.choice(&names)?);
    let contents = disk.on_device(&path).filter(|contents| !contents.is_empty())?;
    let (offset, bytes, position) = match ending {
        ".log" => {
            let (start, header) = stage.rng.choice(batches(contents.clone()))?;
            is_everywhere(&header, &state, &dir, machines).then_some(())?;
            // The first 17 bytes lie outside the checksum.
            let reach = pick(&mut stage.rng, &[17, HEADER_BYTES, header.size()]);
            // Replicas that have compacted differently cannot repair each other.
            let offset =
                Some(header.base_offset()).filter(|_| !(stage.plan.compacts && topic == TOPIC));
            (offset, start..start + header.size(), start + stage.rng.usize(..reach))
        }
        _ => (None, 0..contents.len(), stage.rng.usize(..contents.len())),
    };
    let (mask, mut left) = (1 << stage.rng.u8(..8), contents[bytes.clone()].to_vec());
    left[position - bytes.start] ^= mask;
    let flip = Flip { node, partition: (topic, index), path, offset, left: (bytes.start, left) };
    let is_in_same_file = |other: &Flip| (other.node, &other.path) == (node, &flip.path);
    if earlier.iter().any(|other| other.meets(&flip) || is_in_same_file(other)) {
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
fn is_everywhere(header: &Header, state: &Partition, dir: &Path, machines: &[Machine]) -> bool {
    let holds = |node: &NodeId| {
        let disk = &machines[node.0 as usize].disk;
        let names =
            disk.list(dir).unwrap_or_default().into_iter().filter(|it| it.ends_with(".log"));
        let mut all =
            names.flat_map(|name| batches(disk.on_device(&dir.join(name)).unwrap_or_default()));
        all.any(|(_, other)| other == *header)
    };
    state.isr.len() == state.replicas.len() && state.replicas.iter().all(holds)
}
