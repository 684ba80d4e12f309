//! Whole control planes working together, on a simulated clock.

mod chaos;
mod recovery;
mod voters;
mod world;

use penstock_controller::{Input, Request, Response};
use penstock_core::metadata::{FeatureLevel, RaftId};
use penstock_core::{ErrorCode, NodeId};

use world::{World, topic};

const BOTH: &str = "broker,controller";
const TRIO: &[&str] = &[BOTH; 3];

fn voters(world: &World) -> String {
    let voters = world.nodes[0].config.voters.iter().map(|(id, at)| format!("{id}@{at}"));
    voters.collect::<Vec<_>>().join(",")
}

fn term(world: &mut World) -> u64 {
    let Ok(Response::Quorum(report)) = world.ask(0, Request::DescribeQuorum) else { panic!() };
    report.term
}

#[test]
fn a_lone_node_leads_in_a_new_epoch_moments_after_any_start() {
    let mut world = World::new(1, &[BOTH]);
    let registered = |world: &World| world.nodes[0].status.broker_epoch.is_some();
    world.start(0);
    world.within(15, "it registers", registered);
    world.ask(0, topic("t", &[0])).unwrap();
    for (epoch, clean) in [(1, true), (2, false)] {
        if clean {
            world.input(0, Input::Shutdown);
            world.within(0, "it stops", |world| !world.nodes[0].is_running());
        } else {
            world.kill(0);
        }
        world.start(0);
        world.within(15, "it registers again", registered);
        let partition = world.nodes[0].partition("t");
        assert_eq!((partition.leader, partition.leader_epoch.0), (Some(NodeId(0)), epoch));
    }
}

#[test]
fn an_idle_lone_node_wakes_only_for_its_heartbeat() {
    let mut world = World::formed(1, &[BOTH]);
    let before = (world.nodes[0].wake_ups, world.nodes[0].image.index);
    world.run(60_000);
    assert!(world.nodes[0].wake_ups - before.0 <= 121);
    assert_eq!(world.nodes[0].image.index, before.1);
}

#[test]
fn a_partition_finds_a_new_leader_in_time_whatever_happens_to_the_old() {
    type Fault = fn(&mut World, usize);
    let faults: [(Fault, u64); 3] = [
        (|world, at| world.input(at, Input::Shutdown), 50),
        (World::kill, 400),
        (|world, at| world.nodes[at].frozen = true, 3100),
    ];
    for seed in 0..60 {
        for (fault, bound_ms) in faults {
            let mut world = World::formed(seed, TRIO);
            let victim = seed as usize % 3;
            let survivor = (victim + 1) % 3;
            let on = [victim, survivor, (victim + 2) % 3].map(|at| at as i32);
            world.ask(victim, topic("t", &on)).unwrap();
            world.run(1000 + seed * 17);
            fault(&mut world, victim);
            world.within(bound_ms, "the next replica leads", |world| {
                world.nodes[survivor].partition("t").leader == Some(NodeId(on[1]))
            });
            world.run(5000);
            assert_eq!(world.nodes[survivor].partition("t").isr.len(), 2);
        }
    }
}

#[test]
fn an_active_controller_hands_over_its_role_before_it_stops() {
    let mut world = World::formed(1, TRIO);
    let old = world.controller();
    world.input(old, Input::Shutdown);
    world.within(100, "it stops", |world| !world.nodes[old].is_running());
    world.run(5);
    assert_ne!(world.controller(), old);
}

#[test]
fn with_no_quorum_requests_time_out_and_a_node_still_stops() {
    let mut world = World::formed(1, TRIO);
    (1..3).for_each(|at| world.nodes[at].frozen = true);
    assert_eq!(world.ask(0, topic("t", &[0])).unwrap_err().code, ErrorCode::RequestTimedOut);
    assert!(world.nodes[0].status.controller_silent);
    world.input(0, Input::Shutdown);
    world.within(6000, "it stops", |world| !world.nodes[0].is_running());
}

#[test]
fn slow_disks_cause_no_election_and_no_fencing() {
    let mut world = World::formed(1, TRIO);
    let before = term(&mut world);
    world.nodes.iter_mut().for_each(|node| node.fsync_ms = 6000);
    for name in ["a", "b", "c"] {
        world.ask(1, topic(name, &[0, 1, 2])).unwrap();
    }
    assert_eq!(term(&mut world), before);
    assert_eq!(world.nodes[1].partition("a").partition_epoch, 0);
}

#[test]
fn an_election_completes_though_the_disks_are_slow() {
    for seed in 0..20 {
        let mut world = World::formed(seed, TRIO);
        let old = world.controller();
        world.nodes[(old + 1) % 3].fsync_ms = 3000;
        world.kill(old);
        world.within(60_000, "a successor is active", |world| {
            world.nodes[(old + 2) % 3].status.active_controller.is_some_and(|it| it.0 != old as i32)
        });
    }
}

#[test]
fn a_controller_does_not_count_its_own_pause_against_brokers() {
    let mut world = World::formed(1, &["controller", "broker", "broker"]);
    world.ask(1, topic("t", &[1, 2])).unwrap();
    world.nodes[0].frozen = true;
    world.run(20_000);
    world.thaw(0);
    world.run(5000);
    assert_eq!(world.nodes[1].partition("t").partition_epoch, 0);
}

#[test]
fn a_broker_is_fenced_while_its_shards_are_stuck() {
    let mut world = World::formed(1, TRIO);
    world.input(1, Input::ShardsHealthy(false));
    world.within(3100, "it is fenced", |world| !world.nodes[1].image.is_active(NodeId(1)));
    world.input(1, Input::ShardsHealthy(true));
    world.within(100, "it is back", World::is_converged);
}

#[test]
fn after_a_total_crash_the_best_log_is_elected_once_all_are_back() {
    let mut world = World::formed(1, &["controller", "broker", "broker", "broker"]);
    world.ask(1, topic("t", &[1, 2, 3])).unwrap();
    (0..4).for_each(|at| world.kill(at));
    [(1, 5), (2, 9), (3, 7)].into_iter().for_each(|(at, end)| world.nodes[at].log_end = end);
    (0..3).for_each(|at| world.start(at));
    world.run(10_000);
    assert_eq!(world.nodes[1].partition("t").leader, None);
    world.start(3);
    world.within(100, "the longest log leads", |world| {
        world.nodes[1].partition("t").leader == Some(NodeId(2))
    });
}

#[test]
fn a_wiped_voter_returns_under_a_new_id_and_votes_again() {
    let mut world = World::formed(1, TRIO);
    world.ask(0, topic("t", &[0, 1, 2])).unwrap();
    for at in 0..3 {
        world.wipe(at);
        world.start(at);
        world.within(5000, "it has its vote", |world| {
            let voter = RaftId::initial(NodeId(at as i32));
            world.is_converged() && world.nodes[0].image.quorum.iter().all(|it| it.raft_id != voter)
        });
    }
    assert!(world.nodes[0].image.topic_named("t").is_some());
}

#[test]
fn a_blank_majority_does_not_bootstrap_a_second_cluster() {
    let mut world = World::formed(1, TRIO);
    world.kill(0);
    for at in 1..3 {
        world.wipe(at);
        world.start(at);
    }
    world.run(30_000);
    assert!(world.nodes.iter().all(|node| node.image.index == 0));
}

#[test]
fn a_second_process_with_a_live_id_is_rejected() {
    for (roles, id) in [("broker", 3), (BOTH, 0), (BOTH, 1), (BOTH, 2)] {
        let mut world = World::formed(1, &[BOTH, BOTH, BOTH, "broker"]);
        let before = world.nodes[0].image.index;
        let twin = world.add(id, roles, &voters(&world));
        world.start(twin);
        world.within(6000, "it gives up", |world| !world.nodes[twin].is_running());
        assert!(world.nodes[twin].fatal.as_ref().unwrap().contains(&format!("node.id {id}")));
        assert_eq!(world.nodes[0].image.index, before);
    }
}

#[test]
fn a_node_of_another_cluster_is_rejected_and_the_rest_carry_on() {
    let mut world = World::formed(1, TRIO);
    world.kill(2);
    world.nodes[2].cluster = "theirs";
    world.start(2);
    world.within(1000, "it gives up", |world| !world.nodes[2].is_running());
    assert!(world.nodes[2].fatal.as_ref().unwrap().contains("\"ours\""));
    world.ask(0, Request::AllocateProducerIds).unwrap();
}

#[test]
fn a_broker_finds_the_quorum_through_one_bootstrap_address() {
    let mut world = World::formed(1, TRIO);
    let standby = (world.controller() + 1) % 3;
    let broker = world.add(3, "broker", &voters(&world));
    let config = &mut world.nodes[broker].config;
    config.bootstrap_controllers = vec![std::mem::take(&mut config.voters).remove(standby).1];
    world.start(broker);
    world.within(1000, "it registers", World::is_converged);
}

#[test]
fn a_broker_stops_rather_than_follow_a_controller_with_a_new_metadata_log() {
    let mut world = World::formed(1, &["controller", "broker"]);
    world.wipe(0);
    world.images.clear();
    world.start(0);
    world.within(1000, "it gives up", |world| world.nodes[1].fatal.is_some());
}

#[test]
fn a_change_larger_than_a_frame_reaches_every_node() {
    let mut world = World::formed(1, &[BOTH, BOTH, BOTH, "broker"]);
    let Request::CreateTopics { mut topics, .. } = topic("t", &[]) else { unreachable!() };
    (topics[0].partitions, topics[0].replication_factor) = (80_000, 3);
    topics[0].assignments.clear();
    world.ask(3, Request::CreateTopics { topics, validate_only: false }).unwrap();
    world.within(100, "all have it", World::is_converged);
    assert_eq!(world.nodes[0].image.topic_named("t").unwrap().partitions.len(), 80_000);
}

#[test]
fn a_request_of_level_2_is_refused_until_every_node_is_up_and_the_level_is_raised() {
    let mut world = World::new(1, &["controller", "controller", "controller", "broker"]);
    world.bootstrap_level = FeatureLevel::V1;
    (0..4).for_each(|at| world.start(at));
    world.within(3000, "the cluster forms", World::is_converged);
    let needs_2 = || Request::RaiseLeaderEpochs(Vec::new());
    let raise = || Request::RaiseLevel { level: FeatureLevel::V2, validate_only: false };
    assert!(world.ask(3, needs_2()).unwrap_err().message.contains("penstock cluster upgrade"));

    let standby = (world.controller() + 1) % 3;
    world.kill(standby);
    world.run(50);
    let refusal = world.ask(3, raise()).unwrap_err();
    assert!(refusal.message.contains(&format!("node {standby} is not running")), "{refusal}");
    world.start(standby);
    world.within(3000, "it is back", World::is_converged);
    assert_eq!(world.ask(3, raise()), Ok(Response::Done));
    assert_eq!(world.ask(3, needs_2()), Ok(Response::Done));
}

#[test]
fn a_topic_with_the_default_factor_waits_for_a_broker_that_is_about_to_register() {
    let mut world = World::new(1, TRIO);
    (0..3).for_each(|at| world.start(at));
    world.input(2, Input::ShardsHealthy(false));
    world.within(3000, "two register", |world| world.nodes[0].image.brokers.len() == 2);
    let Request::CreateTopics { mut topics, validate_only } = topic("t", &[]) else { panic!() };
    topics[0].assignments.clear();
    let id = world.submit(0, Request::CreateTopics { topics, validate_only });
    world.run(200);
    world.input(2, Input::ShardsHealthy(true));
    world.within(1000, "a reply comes", |world| world.replies.contains_key(&id));
    assert_eq!(world.nodes[0].partition("t").replicas.len(), 3);
}
