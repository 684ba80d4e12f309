use std::collections::BTreeSet;

use penstock_core::Endpoint;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Broker, Topic};

mod weighted;

/// Plans by counts alone.
fn reassignments(cluster: &Metadata, goal: Goal) -> Result<Vec<Reassignment>> {
    super::reassignments(cluster, &Usage::default(), goal)
}

/// Builds a cluster whose replicas are all in sync. Broker ids count from 0, and `racks` has each
/// broker's rack as a letter, or `-` for none.
fn cluster(racks: &str, topics: &[Vec<Vec<i32>>]) -> Metadata {
    let broker = |(id, rack): (i32, char)| Broker {
        id: NodeId(id),
        address: Endpoint { host: "broker".into(), port: 1 },
        rack: (rack != '-').then(|| rack.into()),
    };
    let topic = |(number, placement): (usize, &Vec<Vec<i32>>)| {
        let name = format!("t{number}");
        let partitions = (0..).zip(placement).map(|(index, on)| {
            let replicas: Vec<_> = on.iter().copied().map(NodeId).collect();
            let id = TopicPartition::new(&name, index);
            Partition { id, leader: Some(replicas[0]), isr: replicas.clone(), replicas }
        });
        Topic { partitions: partitions.collect(), name, id: None, is_internal: false }
    };
    Metadata {
        cluster_id: None,
        brokers: (0..).zip(racks.chars()).map(broker).collect(),
        topics: topics.iter().enumerate().map(topic).collect(),
    }
}

/// Generates clusters of up to eight brokers, of which the last few may be empty.
fn clusters(
    rack: &str,
    replicas: std::ops::RangeInclusive<usize>,
) -> impl Strategy<Value = Metadata> + use<> {
    let racks = proptest::string::string_regex(&format!("{rack}{{4,8}}")).unwrap();
    (racks, 4..=8usize).prop_flat_map(move |(racks, used)| {
        let used: Vec<_> = (0..used.min(racks.len()) as i32).collect();
        let topic = replicas.clone().prop_flat_map(move |count| {
            vec(proptest::sample::subsequence(used.clone(), count).prop_shuffle(), 1..12)
        });
        vec(topic, 1..5).prop_map(move |topics| cluster(&racks, &topics))
    })
}

fn after(cluster: &Metadata, reassignments: &[Reassignment]) -> Metadata {
    let mut next = cluster.clone();
    for partition in next.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        if let Some(one) = reassignments.iter().find(|one| one.id == partition.id) {
            assert_eq!(one.from, partition.replicas);
            assert_eq!(one.to.iter().collect::<BTreeSet<_>>().len(), one.to.len());
            assert!(one.added().all(|broker| cluster.is_live(broker)));
            (partition.replicas, partition.isr) = (one.to.clone(), one.to.clone());
            partition.leader = Some(one.to[0]);
        }
    }
    next
}

/// For each broker, in how many partitions it is among the first `depth` replicas.
fn counts(cluster: &Metadata, depth: usize) -> Vec<usize> {
    let holders = || cluster.partitions().flat_map(|p| p.replicas.iter().take(depth));
    cluster.brokers.iter().map(|b| holders().filter(|id| **id == b.id).count()).collect()
}

fn gap(counts: &[usize]) -> usize {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

fn replicas_copied(reassignments: &[Reassignment]) -> usize {
    reassignments.iter().flat_map(Reassignment::added).count()
}

fn racks(cluster: &Metadata, brokers: &[NodeId]) -> usize {
    let rack = |id: &NodeId| cluster.brokers[id.0 as usize].rack.clone().unwrap_or(id.to_string());
    brokers.iter().map(rack).collect::<BTreeSet<_>>().len()
}

fn all(cluster: &Metadata) -> Vec<NodeId> {
    cluster.brokers.iter().map(|broker| broker.id).collect()
}

proptest! {
    #[test]
    fn a_rebalance_is_even_and_copies_the_least_possible(before in clusters("-", 1..=4)) {
        let reassignments = reassignments(&before, Goal::Rebalance).unwrap();
        let even = counts(&after(&before, &reassignments), usize::MAX);
        prop_assert!(gap(&even) <= 1);
        let (mut had, mut has) = (counts(&before, usize::MAX), even);
        had.sort();
        has.sort();
        let least: usize = had.iter().zip(has).map(|(had, has)| had.saturating_sub(has)).sum();
        prop_assert_eq!(replicas_copied(&reassignments), least);
    }

    #[test]
    fn a_rebalance_evens_out_leaders(before in (1..=4usize).prop_flat_map(|n| clusters("-", n..=n))) {
        let leaders = counts(&after(&before, &reassignments(&before, Goal::Rebalance).unwrap()), 1);
        prop_assert!(gap(&leaders) <= 1, "{leaders:?}");
    }

    #[test]
    fn a_rebalance_uses_every_rack_it_can_and_leaves_nothing_for_the_next(before in clusters("[abc-]", 1..=4)) {
        let next = after(&before, &reassignments(&before, Goal::Rebalance).unwrap());
        for (old, new) in before.partitions().zip(next.partitions()) {
            prop_assert_eq!(new.replicas.len(), old.replicas.len());
            prop_assert_eq!(racks(&next, &new.replicas), racks(&next, &all(&next)).min(old.replicas.len()));
        }
        let loads: Vec<_> = next.brokers.iter().zip(counts(&next, usize::MAX)).collect();
        for rack in ["a", "b", "c"] {
            let within = loads.iter().filter(|(broker, _)| broker.rack.as_deref() == Some(rack));
            let within: Vec<_> = within.map(|(_, load)| *load).collect();
            prop_assert!(within.is_empty() || gap(&within) <= 1);
        }
        prop_assert_eq!(reassignments(&next, Goal::Rebalance).unwrap(), []);
    }

    #[test]
    fn a_drain_moves_only_that_brokers_replicas_and_loses_no_rack(before in clusters("[abc-]", 1..=3), leaving in 0..4) {
        let reassignments = reassignments(&before, Goal::Drain(&[NodeId(leaving)])).unwrap();
        prop_assert_eq!(replicas_copied(&reassignments), counts(&before, usize::MAX)[leaving as usize]);
        prop_assert_eq!(counts(&after(&before, &reassignments), usize::MAX)[leaving as usize], 0);
        let mut staying = all(&before);
        staying.remove(leaving as usize);
        for Reassignment { from, to, .. } in &reassignments {
            prop_assert_eq!(from.len(), to.len());
            prop_assert!(from[0] == to[0] || from[0] == NodeId(leaving));
            prop_assert!(racks(&before, to) >= racks(&before, from).min(racks(&before, &staying)));
        }
    }

    #[test]
    fn a_new_replica_count_only_adds_or_only_removes(before in clusters("[abc-]", 1..=4), count in 1..=4usize) {
        let reassignments = reassignments(&before, Goal::ReplicationFactor("t0", count)).unwrap();
        prop_assert!(after(&before, &reassignments).topics[0].partitions.iter().all(|p| p.replicas.len() == count));
        for one @ Reassignment { id, from, to, .. } in &reassignments {
            prop_assert_eq!((id.topic.as_str(), from[0]), ("t0", to[0]));
            let added = one.added().count();
            prop_assert_eq!(added, count.saturating_sub(from.len()));
            let possible = (racks(&before, from) + added).min(racks(&before, &all(&before)));
            prop_assert!(racks(&before, to) >= possible.min(count));
        }
    }
}

#[test]
fn a_new_broker_gets_its_share_of_each_topic() {
    let topic: Vec<_> = (0..12).map(|n| vec![n % 3, (n + 1) % 3]).collect();
    let before = cluster("----", &[topic.clone(), topic]);
    let next = after(&before, &reassignments(&before, Goal::Rebalance).unwrap());
    for topic in &next.topics {
        let alone = Metadata { topics: vec![topic.clone()], ..next.clone() };
        assert_eq!((counts(&alone, 2), counts(&alone, 1)), (vec![6; 4], vec![3; 4]));
    }
}

#[test]
fn a_large_cluster_is_evened_out_with_a_share_of_every_topic() {
    let topic: Vec<_> = (0..300).map(|n| vec![n % 3, (n + 1) % 3]).collect();
    let reassignments = reassignments(&cluster("----", &vec![topic; 20]), Goal::Rebalance).unwrap();
    assert_eq!(replicas_copied(&reassignments), 3000);
    for topic in reassignments.chunk_by(|left, right| left.id.topic == right.id.topic) {
        assert!(
            (135..=165).contains(&replicas_copied(topic)),
            "{} of 600 moved",
            replicas_copied(topic)
        );
    }
}

#[test]
fn a_drain_fills_the_emptiest_brokers() {
    let before = cluster("----", &[vec![vec![0]; 6], vec![vec![1]; 3]]);
    let next = after(&before, &reassignments(&before, Goal::Drain(&[NodeId(0)])).unwrap());
    assert_eq!(counts(&next, 1), [0, 3, 3, 3]);
}

#[test]
fn fewer_replicas_keep_the_leader_and_those_in_sync() {
    let mut before = cluster("----", &[vec![vec![0, 1, 2, 3]; 4]]);
    for partition in &mut before.topics[0].partitions {
        (partition.leader, partition.isr) = (Some(NodeId(3)), vec![NodeId(1), NodeId(3)]);
    }
    let reassignments = reassignments(&before, Goal::ReplicationFactor("t0", 2)).unwrap();
    assert_eq!(counts(&after(&before, &reassignments), 2), [0, 4, 0, 4]);
}

#[test]
fn what_cannot_be_done_is_refused_with_its_cause() {
    let mut one_down = cluster("--", &[vec![vec![0, 1]], vec![vec![2]]]);
    one_down.topics[1].partitions[0].leader = None;
    for (goal, cause) in [
        (Goal::Rebalance, "broker 2 holds replicas and is down"),
        (Goal::Drain(&[NodeId(0)]), "t0-0 has 2 replicas"),
        (Goal::Drain(&[NodeId(2)]), "t1-0 is offline"),
        (Goal::ReplicationFactor("t0", 3), "3 replicas need 3 brokers"),
        (Goal::ReplicationFactor("t0", 0), "at least one"),
        (Goal::ReplicationFactor("t9", 1), "does not exist"),
    ] {
        let error = reassignments(&one_down, goal).unwrap_err().to_string();
        assert!(error.contains(cause), "{goal:?}: {error}");
    }
}
