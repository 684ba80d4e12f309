//! Random faults from a seed, then a period without faults, in which the cluster must converge.

use std::collections::BTreeSet;

use penstock_controller::{Input, Request, Response};
use penstock_core::metadata::Image;

use crate::world::{World, topic};
use crate::{BOTH, TRIO};

const SHAPES: [&[&str]; 4] = [
    TRIO,
    &["controller", "controller", "controller", "broker", "broker"],
    &[BOTH, "broker", "broker"],
    &[BOTH; 5],
];

/// `PENSTOCK_SEEDS=a..b` runs other seeds.
pub fn seeds(default: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("PENSTOCK_SEEDS") else { return 0..default };
    let (first, end) = range.split_once("..").expect("PENSTOCK_SEEDS is a range");
    first.parse().unwrap()..end.parse().unwrap()
}

fn request(world: &mut World, at: usize) {
    let brokers = world.nodes.iter().filter(|node| node.config.is_broker);
    let mut on: Vec<_> = brokers.map(|node| node.config.node_id.0).collect();
    world.rng.shuffle(&mut on);
    let name = format!("t{}", world.rng.u32(..));
    let request = if world.rng.bool() { topic(&name, &on) } else { Request::AllocateProducerIds };
    world.submit(at, request);
}

/// Whether a voter may lose its disk: only once all nodes see that the last wiped voter has its
/// vote back.
fn may_wipe(world: &World, wiped_at: u64) -> bool {
    let voter_set = |index| world.images.range(..=index).next_back().map(|it| &it.1.quorum);
    let quorum = &world.nodes[0].image.quorum;
    quorum.len() >= 3
        && quorum.len() == world.nodes[0].config.voters.len()
        && quorum.iter().all(|member| member.votes)
        && (wiped_at == 0 || voter_set(wiped_at) != Some(quorum))
        && world
            .nodes
            .iter()
            .all(|node| node.image.quorum == *quorum && node.image.index > wiped_at)
}

/// Ends a machine's outage or injects a fault, and returns `None`. Half of the time it does neither,
/// and returns a number below 8 for the caller to choose an action by.
pub fn inject_fault(world: &mut World, at: usize) -> Option<u8> {
    match world.rng.u8(..16) {
        _ if !world.nodes[at].is_running() => world.start(at),
        _ if world.nodes[at].frozen => world.thaw(at),
        0 => world.kill(at),
        1 => world.vanish(at),
        2 => world.input(at, Input::Shutdown),
        3 => world.nodes[at].frozen = true,
        4 => _ = world.network_partitions.insert((at, world.rng.usize(..world.nodes.len()))),
        5 | 6 => world.network_partitions.clear(),
        7 => world.nodes[at].fsync_ms = [1, 20, 1500][world.rng.usize(..3)],
        other => return Some(other - 8),
    }
    None
}

fn storm(seed: u64) -> World {
    let mut world = World::new(seed, SHAPES[seed as usize % SHAPES.len()]);
    world.max_delay_ms = [2, 30, 200][world.rng.usize(..3)];
    let (count, mut wiped_at) = (world.nodes.len(), 0);
    (0..count).for_each(|at| world.start(at));
    for _ in 0..60 {
        let at = world.rng.usize(..count);
        match inject_fault(&mut world, at) {
            None => {}
            Some(0 | 1) if world.nodes[at].config.is_controller && may_wipe(&world, wiped_at) => {
                wiped_at = *world.images.keys().next_back().unwrap();
                world.wipe(at);
            }
            _ => request(&mut world, at),
        }
        let pause_ms = [10, 300, 3000][world.rng.usize(..3)];
        let pause_ms = world.rng.u64(..pause_ms);
        world.run(pause_ms);
    }
    world
}

/// Ends every fault, and starts the nodes that are down.
pub fn end_faults(world: &mut World) {
    world.network_partitions.clear();
    world.max_delay_ms = 2;
    for at in 0..world.nodes.len() {
        world.nodes[at].fsync_ms = 5;
        world.thaw(at);
    }
    // Shutdowns that are under way finish first.
    world.run(7000);
    for at in 0..world.nodes.len() {
        assert_eq!(world.nodes[at].fatal, None);
        if !world.nodes[at].is_running() {
            world.start(at);
        }
    }
}

fn calm(world: &mut World) {
    end_faults(world);
    world.within(30_000, "the cluster converges", |world| {
        let mut partitions = world.nodes[0].image.topics.values().flat_map(|it| &it.partitions);
        world.is_converged() && partitions.all(|partition| partition.leader.is_some())
    });
}

fn check_partitions(older: &Image, image: &Image) {
    for (id, partition) in image.topics.values().flat_map(|topic| topic.iter()) {
        assert!(partition.isr.iter().all(|node| image.is_active(*node)));
        assert!(
            partition.leader.map_or(partition.isr.is_empty(), |it| partition.isr.contains(&it))
        );
        let Some((_, before)) = older.partition(id) else { continue };
        let run =
            |image: &Image, leader: Option<_>| leader.map(|it| (it, image.brokers[&it].epoch));
        let same = run(older, before.leader) == run(image, partition.leader);
        let least = before.leader_epoch.0 + i32::from(!same);
        assert!(partition.leader_epoch.0 >= least, "{before:?}, then {partition:?}");
    }
}

#[test]
fn through_any_faults_images_agree_nothing_answered_is_lost_and_the_cluster_converges() {
    // In seed 1155, a controller with a slow disk fails to hand over its role, and resumes it.
    for seed in seeds(100).chain([1155]) {
        println!("seed {seed}");
        let mut world = storm(seed);
        calm(&mut world);
        world.ask(0, Request::AllocateProducerIds).unwrap();
        let mut blocks = BTreeSet::new();
        for reply in world.replies.values().flatten() {
            match reply {
                Response::ProducerIds { first, .. } => assert!(blocks.insert(*first)),
                Response::Created(topics) => topics.iter().flatten().for_each(|topic| {
                    assert!(world.nodes[0].image.topics.contains_key(&topic.id));
                }),
                other => panic!("{other:?}"),
            }
        }
        let images = world.images.values();
        images.clone().zip(images.skip(1)).for_each(|(old, new)| check_partitions(old, new));
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..8 {
        let (first, second) = (storm(seed), storm(seed));
        assert!(first.images == second.images && first.replies == second.replies);
        assert_eq!(first.rng, second.rng);
    }
}

#[test]
fn garbled_messages_cause_no_panic() {
    for seed in seeds(100) {
        println!("seed {seed}");
        let mut world = World::formed(seed, &[BOTH, BOTH, BOTH, "broker"]);
        world.garble = Some(10);
        for round in 0..40 {
            let at = round % 4;
            match world.rng.u8(..8) {
                _ if !world.nodes[at].is_running() => world.start(at),
                0 => world.kill(at),
                _ => request(&mut world, at),
            }
            world.run(300);
        }
    }
}
