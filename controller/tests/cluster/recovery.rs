//! Recovery of the quorum from one survivor.

use std::path::Path;
use std::sync::Arc;

use penstock_controller::{Request, Response, Survivor};
use penstock_core::metadata::FeatureLevel;
use penstock_storage::raft_log::RaftLog;

use crate::TRIO;
use crate::world::{World, address, topic};

fn recover(world: &mut World, at: usize, wall_ms: i64) {
    let node = &world.nodes[at];
    let (mut log, stored) = RaftLog::open(Arc::new(node.disk.clone()), Path::new("/")).unwrap();
    let own = (node.config.node_id, address(at));
    log.write(&Survivor::read(stored).unwrap().recover(own, wall_ms, &mut world.rng)).unwrap();
}

fn producer_ids(world: &mut World, at: usize) -> i64 {
    let reply = world.ask(at, Request::AllocateProducerIds);
    let Ok(Response::ProducerIds { first, .. }) = reply else { panic!("{reply:?}") };
    first.0
}

/// Three stopped voters, of which node 0 has missed an election and a block of producer ids. Returns
/// that block and the last leader epoch too.
fn stopped_with_a_stale_voter(level: FeatureLevel) -> (World, i64, i32) {
    let mut world = World::new(1, TRIO);
    world.bootstrap_level = level;
    (0..3).for_each(|at| world.start(at));
    world.within(3000, "the cluster forms", World::is_converged);
    world.ask(0, topic("t", &[0, 1, 2])).unwrap();
    world.run(100);
    world.kill(0);
    world.run(5000);
    let (ids, epoch) = (producer_ids(&mut world, 1), world.nodes[1].partition("t").leader_epoch);
    (1..3).for_each(|at| world.kill(at));
    (world, ids, epoch.0)
}

#[test]
fn a_stale_survivor_repeats_no_id_and_elects_the_best_log() {
    for level in [FeatureLevel::V1, FeatureLevel::V2] {
        let (mut world, ids, epoch) = stopped_with_a_stale_voter(level);
        recover(&mut world, 0, 0);
        world.start(0);
        assert!(producer_ids(&mut world, 0) > ids);
        world.run(5000);
        assert_eq!(world.nodes[0].partition("t").leader, None);
        (1..3).for_each(|at| world.wipe(at));
        world.nodes[2].log_end = 9;
        (1..3).for_each(|at| world.start(at));
        world.within(10_000, "all vote", World::is_converged);
        world.run(1000);
        let partition = world.nodes[0].partition("t");
        assert!(partition.leader.unwrap().0 == 2 && partition.leader_epoch.0 > epoch);
    }
}

#[test]
fn former_voters_stop_though_they_are_a_majority_and_have_elected_a_controller() {
    for level in [FeatureLevel::V1, FeatureLevel::V2] {
        let (mut world, ..) = stopped_with_a_stale_voter(level);
        recover(&mut world, 0, 0);
        world.network_partitions.extend([(0, 1), (0, 2)]);
        (0..3).for_each(|at| world.start(at));
        producer_ids(&mut world, 1);
        world.network_partitions.clear();
        world.run(10_000);
        for former in &world.nodes[1..] {
            assert!(former.fatal.as_ref().unwrap().contains("was recovered"));
        }
        assert_eq!(world.voters(), [0]);
        producer_ids(&mut world, 0);
    }
}

#[test]
fn two_recoveries_of_one_quorum_ignore_each_other_and_share_no_id() {
    const NOW_MS: i64 = 1_800_000_000_000;
    let (mut world, ..) = stopped_with_a_stale_voter(FeatureLevel::V2);
    recover(&mut world, 1, NOW_MS);
    recover(&mut world, 0, NOW_MS + 600_000);
    world.start(1);
    let first = (producer_ids(&mut world, 1), world.nodes[1].partition("t").leader_epoch);
    world.images.clear();
    world.start(0);
    let second = (producer_ids(&mut world, 0), world.nodes[0].partition("t").leader_epoch);
    assert!(second.0 > first.0 + 1000 && second.1 > first.1);
    world.run(10_000);
    for (at, node) in world.nodes[..2].iter().enumerate() {
        assert_eq!(node.status.active_controller.map(|it| it.0), Some(at as i32));
    }
}
