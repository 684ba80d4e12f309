//! Rack-aware replica placement. Each partition is spread across racks and each topic evenly across
//! brokers, and any remainder goes to the least loaded brokers.

use penstock_core::NodeId;
use penstock_core::metadata::{Broker, Image, Load, Nodes};

struct Candidate<'a> {
    node: NodeId,
    rack: Option<&'a str>,
    fenced: bool,
    /// The broker's load from other topics.
    load: Load,
    /// How many replicas of this topic the broker has so far.
    placed: usize,
}

/// Places replicas. At least `replication_factor` brokers must be uncordoned, one of them unfenced.
/// Fenced brokers are a last resort.
pub(super) fn place(
    image: &Image,
    partitions: usize,
    replication_factor: usize,
    rng: &mut fastrand::Rng,
) -> Vec<Nodes> {
    let mut ring = candidates(image, rng);
    let active = ring.iter().filter(|candidate| !candidate.fenced).count();
    (0..partitions).for_each(|partition| ring[partition % active].placed += 1);
    let in_whole_rounds = partitions - partitions % active;
    let first_shift = rng.usize(..active);
    let place_one = |partition: usize| {
        let leader = partition % active;
        // Rotating the ring each round gives a leader's partitions different successors.
        let shift = (first_shift + partition / active) % (active - 1).max(1);
        let size = ring.len();
        let distance = |at: usize| (at + 2 * size - leader - 1 - shift) % size;
        let mut chosen = vec![leader];
        while chosen.len() < replication_factor {
            let rank = |at: &usize| {
                let it = &ring[*at];
                let in_rack = |other: &&usize| it.rack.is_some() && ring[**other].rack == it.rack;
                let load = if partition < in_whole_rounds { 0 } else { it.load.replicas };
                (it.fenced, chosen.iter().filter(in_rack).count(), it.placed, load, distance(*at))
            };
            let free = (0..size).filter(|at| !chosen.contains(at));
            let best = free.min_by_key(rank).expect("there are enough brokers");
            ring[best].placed += 1;
            chosen.push(best);
        }
        chosen[1..].sort_by_key(|at| (ring[*at].fenced, distance(*at)));
        chosen.iter().map(|at| ring[*at].node).collect()
    };
    (0..partitions).map(place_one).collect()
}

pub(super) fn uncordoned(image: &Image) -> impl Iterator<Item = &Broker> {
    image.brokers.values().map(|broker| &**broker).filter(|broker| !image.is_cordoned(broker.id))
}

/// The uncordoned brokers, with the unfenced ones first, ordered by how few preferred leaderships
/// they have.
fn candidates<'a>(image: &'a Image, rng: &mut fastrand::Rng) -> Vec<Candidate<'a>> {
    let all = uncordoned(image).map(|broker| Candidate {
        node: broker.id,
        rack: broker.rack.as_deref(),
        fenced: broker.fenced,
        load: image.load.get(&broker.id).copied().unwrap_or_default(),
        placed: 0,
    });
    let mut ring: Vec<_> = all.collect();
    rng.shuffle(&mut ring);
    ring.sort_by_key(|it| (it.fenced, it.load.preferred, it.load.replicas));
    ring
}
