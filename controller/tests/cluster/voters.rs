//! Adding and removing voters.

use penstock_controller::{Request, Response, VoterChange};
use penstock_core::metadata::FeatureLevel;
use penstock_core::{ErrorCode, NodeId};

use crate::chaos::{end_faults, inject_fault, seeds};
use crate::world::{World, address};
use crate::{BOTH, TRIO};

fn add(at: usize) -> Request {
    Request::ChangeVoters(VoterChange::Add(NodeId(at as i32), address(at)))
}

fn remove(at: usize) -> Request {
    Request::ChangeVoters(VoterChange::Remove(NodeId(at as i32)))
}

#[track_caller]
fn assert_refused(world: &mut World, request: Request, code: ErrorCode, words: &str) {
    let (before, via) = (world.voters(), world.controller());
    let error = world.ask(via, request).unwrap_err();
    assert!(error.code == code && error.message.contains(words), "{error:?}");
    world.run(5000);
    assert_eq!(world.voters(), before);
}

#[test]
fn a_broker_follows_the_quorum_to_controllers_that_its_settings_never_named() {
    let mut world = World::formed(1, &["controller", "broker"]);
    for _ in 0..3 {
        let at = world.start_newcomer("controller", 0..1);
        world.ask(1, add(at)).unwrap();
    }
    world.ask(1, remove(0)).unwrap();
    assert_eq!(world.voters(), [2, 3, 4]);
    world.kill(0);
    world.run(20_000);
    world.kill(world.controller());
    world.ask(1, Request::AllocateProducerIds).unwrap();
    assert_eq!(world.nodes[1].image.quorum.len(), 3);
    assert!(world.images.values().all(|it| it.brokers.values().all(|broker| !broker.fenced)));
}

#[test]
fn a_removed_voter_keeps_serving_and_stays_removed_though_the_settings_list_it() {
    let mut world = World::formed(1, TRIO);
    let leader = world.controller();
    world.ask(leader, remove(leader)).unwrap();
    for absence_ms in [0, 30_000] {
        world.ask(leader, Request::AllocateProducerIds).unwrap();
        world.kill(leader);
        world.run(absence_ms);
        world.start(leader);
        world.run(5000);
        assert!(world.nodes[leader].status.broker_epoch.is_some());
        assert!(!world.voters().contains(&leader));
    }
    world.ask(leader, add(leader)).unwrap();
    assert_eq!(world.voters(), [0, 1, 2]);
}

#[test]
fn a_voter_that_has_only_just_died_does_not_count_toward_a_majority() {
    let mut world = World::formed(1, TRIO);
    let [leader, dead, live] = [0, 1, 2].map(|step| (world.controller() + step) % 3);
    world.run(100);
    world.vanish(dead);
    for at in [live, leader] {
        assert_refused(&mut world, remove(at), ErrorCode::InvalidRequest, &format!("node {dead}"));
    }
    world.ask(live, remove(dead)).unwrap();
    world.ask(live, remove(leader)).unwrap();
    assert_refused(&mut world, remove(live), ErrorCode::InvalidRequest, "only voter");
}

#[test]
fn a_voter_is_added_only_if_it_answers_at_its_address() {
    let mut world = World::formed(1, TRIO);
    assert_refused(&mut world, add(3), ErrorCode::RequestTimedOut, "has not joined");
    assert_refused(&mut world, add(1), ErrorCode::DuplicateVoter, "already");
    world.start_newcomer(BOTH, 0..1);
    let at = |machine| Request::ChangeVoters(VoterChange::Add(NodeId(3), address(machine)));
    assert_refused(&mut world, at(9), ErrorCode::RequestTimedOut, "does not answer");
    let standby = (world.controller() + 1) % 3;
    assert_refused(&mut world, at(standby), ErrorCode::InvalidRequest, "address of controller");
    assert_refused(&mut world, remove(3), ErrorCode::VoterNotFound, "not a voter");
    world.vanish(3);
    assert_refused(&mut world, add(3), ErrorCode::RequestTimedOut, "is down");
}

#[test]
fn an_added_voter_whose_disk_is_wiped_gets_its_vote_back() {
    let mut world = World::formed(1, &[BOTH]);
    for at in 1..3 {
        world.start_newcomer(BOTH, 0..1);
        world.ask(0, add(at)).unwrap();
    }
    world.run(1000);
    let before = world.nodes[0].image.quorum.clone();
    world.wipe(2);
    world.start(2);
    world.run(10_000);
    assert!(world.voters() == [0, 1, 2] && world.nodes[0].image.quorum != before);
}

#[test]
fn at_level_1_an_unlisted_controller_is_told_to_upgrade_the_cluster() {
    let mut world = World::new(1, &[BOTH]);
    world.bootstrap_level = FeatureLevel::V1;
    world.start(0);
    world.start_newcomer(BOTH, 0..1);
    world.within(5000, "it gives up", |world| world.nodes[1].fatal.is_some());
    assert!(world.nodes[1].fatal.as_ref().unwrap().contains("cluster upgrade"));
    assert_refused(&mut world, add(1), ErrorCode::UnsupportedVersion, "level 2");
}

#[test]
fn seeded_voter_changes_under_faults_keep_one_log() {
    const NODES: usize = 5;
    let mut changes = 0;
    for seed in seeds(90) {
        println!("seed {seed}");
        let mut world = World::formed(seed, &TRIO[..1 + 2 * (seed as usize % 2)]);
        while world.nodes.len() < NODES {
            world.start_newcomer(BOTH, 0..NODES);
        }
        world.max_delay_ms = [2, 30, 200][world.rng.usize(..3)];
        for _ in 0..80 {
            let (at, other) = (world.rng.usize(..NODES), world.rng.usize(..NODES));
            match inject_fault(&mut world, at) {
                None => {}
                Some(0 | 1) => _ = world.submit(at, Request::AllocateProducerIds),
                _ if world.voters().contains(&other) => _ = world.submit(at, remove(other)),
                _ => _ = world.submit(at, add(other)),
            }
            let pause_ms = [10, 300, 3000][world.rng.usize(..3)];
            let pause_ms = world.rng.u64(..pause_ms);
            world.run(pause_ms);
        }
        end_faults(&mut world);
        world.within(30_000, "every node serves with one image", |world| {
            let image = &world.nodes[0].image;
            let serves = |at: usize| {
                let node = &world.nodes[at];
                node.image == *image
                    && node.status.broker_epoch.is_some()
                    && image.is_active(node.config.node_id)
            };
            image.quorum.len() == NODES && (0..NODES).all(serves)
        });
        world.ask(0, Request::AllocateProducerIds).unwrap();
        let mut blocks = std::collections::BTreeSet::new();
        for reply in world.replies.values().flatten() {
            match reply {
                Response::ProducerIds { first, .. } => assert!(blocks.insert(*first)),
                _ => changes += 1,
            }
        }
    }
    assert!(changes >= 3 * seeds(90).count(), "only {changes} changes");
}
