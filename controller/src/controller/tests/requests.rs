//! Creating, placing, configuring and deleting topics.

use std::collections::BTreeSet;

use ErrorCode::*;

use super::*;

#[test]
fn a_bad_topic_is_refused_with_kafkas_code_whether_or_not_it_is_a_rehearsal() {
    let with = |key: &str, value: &str| NewTopic {
        overrides: [(key.into(), value.into())].into(),
        ..counted("t", 1, 1)
    };
    let cases = [
        (counted("", 1, 1), InvalidTopic),
        (counted("..", 1, 1), InvalidTopic),
        (counted("a/b", 1, 1), InvalidTopic),
        (counted(&"x".repeat(250), 1, 1), InvalidTopic),
        (counted("a_b.c", 1, 1), InvalidTopic),
        (counted("a.b_c", 1, 1), TopicAlreadyExists),
        (counted("__cluster_metadata", 1, 1), InvalidRequest),
        (counted("t", 0, 1), InvalidPartitions),
        (counted("t", -2, 1), InvalidPartitions),
        (counted("t", i32::MAX, 1), PolicyViolation),
        (counted("t", 1, 0), InvalidReplicationFactor),
        (counted("t", 1, 4), InvalidReplicationFactor),
        (assigned("t", &[(0, &[])]), InvalidReplicaAssignment),
        (assigned("t", &[(0, &[1, 1])]), InvalidReplicaAssignment),
        (assigned("t", &[(0, &[9])]), InvalidReplicaAssignment),
        (assigned("t", &[(0, &[3])]), InvalidReplicaAssignment),
        (assigned("t", &[(1, &[1])]), InvalidReplicaAssignment),
        (assigned("t", &[(0, &[1]), (0, &[2])]), InvalidReplicaAssignment),
        (assigned("t", &[(0, &[1]), (1, &[1, 2])]), InvalidReplicaAssignment),
        (NewTopic { partitions: 1, ..assigned("t", &[(0, &[1])]) }, InvalidRequest),
        (with("retention.ms", "soon"), InvalidConfig),
        (with("no.such.key", "1"), InvalidConfig),
    ];
    let mut bench = Bench::new(&[""; 3], &[]);
    bench.controller.port_refused(bench.process(3));
    bench.create(vec![counted("a.b_c", 1, 1)], false);
    for (topic, expected) in cases {
        for validate_only in [true, false] {
            let outcome = bench.create(vec![topic.clone()], validate_only).remove(0);
            assert_eq!(code(&outcome), Some(expected), "{topic:?}");
        }
    }
    assert_eq!(bench.image().topics.len(), 1);
}

#[test]
fn topics_in_one_request_are_checked_against_each_other() {
    let mut bench = Bench::new(&[""], &[("num.partitions", "3")]);
    for validate_only in [true, false] {
        let topics = ["a", "a", "b.c", "b_c", "b.c.d"].map(|name| counted(name, -1, -1));
        let outcomes = bench.create(topics.into(), validate_only);
        let codes: Vec<_> = outcomes.iter().map(code).collect();
        assert_eq!(
            codes,
            [Some(InvalidRequest), Some(InvalidRequest), None, Some(InvalidTopic), None]
        );
        assert_eq!(outcomes[2].as_ref().unwrap().partitions, 3);
        assert_eq!(bench.image().topics.is_empty(), validate_only);
    }
}

#[test]
fn a_topic_is_deleted_by_name_or_id_unless_deletion_is_off() {
    let delete = |bench: &mut Bench, topics| match bench.ask(1, Request::DeleteTopics(topics)) {
        Response::Deleted(outcomes) => outcomes.iter().map(code).collect::<Vec<_>>(),
        other => panic!("{other:?}"),
    };
    let mut bench = Bench::with_partition(&[1]);
    let (name, id) = (TopicRef::Name("t".into()), TopicRef::Id(bench.partition().0.topic));
    let both = vec![name.clone(), id.clone()];
    assert_eq!(delete(&mut bench, both.clone()), [Some(InvalidRequest); 2]);
    assert_eq!(delete(&mut bench, vec![id]), [None]);
    assert_eq!(delete(&mut bench, both), [Some(UnknownTopicOrPartition), Some(UnknownTopicId)]);
    let mut bench = Bench::new(&[""], &[("delete.topic.enable", "false")]);
    assert_eq!(delete(&mut bench, vec![name]), [Some(TopicDeletionDisabled)]);
}

#[test]
fn a_setting_is_changed_only_where_it_may_be() {
    use ConfigResource::*;
    let mut bench = Bench::with_partition(&[1, 2, 3]);
    for (resource, key, expected) in [
        (Cluster, "min.insync.replicas", None),
        (Broker(NodeId(1)), "min.insync.replicas", Some(InvalidRequest)),
        (Broker(NodeId(1)), "leader.replication.throttled.rate", None),
        (Broker(NodeId(9)), "leader.replication.throttled.rate", Some(BrokerIdNotRegistered)),
        (Topic("t".into()), "cleanup.policy", Some(InvalidConfig)),
        (Topic("u".into()), "retention.ms", Some(UnknownTopicOrPartition)),
    ] {
        assert_eq!(code(&bench.set(resource, key, "3")), expected, "{key}");
    }
    assert_eq!(bench.image().uncapped_min_isr(bench.image().topic_named("t").unwrap(), 3), 3);
}

/// How far apart the brokers are in replicas, and in preferred leaderships.
fn spread(image: &Image) -> (u32, u32) {
    let loads = image.brokers.keys().map(|node| image.load.get(node).copied().unwrap_or_default());
    let (replicas, leaders): (Vec<_>, Vec<_>) = loads.map(|it| (it.replicas, it.preferred)).unzip();
    let range = |counts: Vec<u32>| counts.iter().max().unwrap() - counts.iter().min().unwrap();
    (range(replicas), range(leaders))
}

#[test]
fn replicas_and_leaders_are_spread_evenly_within_a_topic_and_across_topics() {
    for brokers in 1..=7 {
        for copies in 1..=brokers.min(4) {
            for (topics, partitions) in [(1, 420), (1, 23), (60, 1), (20, 3)] {
                let mut bench = Bench::new(&vec![""; brokers], &[]);
                for topic in 0..topics {
                    bench.create(
                        vec![counted(&topic.to_string(), partitions, copies as i16)],
                        false,
                    );
                }
                let (replicas, leaders) = spread(bench.image());
                assert!(
                    replicas <= 2 && leaders <= 1,
                    "{brokers} {copies} {partitions}: {replicas}"
                );
            }
        }
    }
}

#[test]
fn a_partition_spans_as_many_racks_as_it_can() {
    let racks = ["a", "a", "a", "b", "b", "c"];
    for copies in 2..=4 {
        let mut bench = Bench::new(&racks, &[]);
        bench.create(vec![counted("t", 50, copies)], false);
        for partition in &bench.image().topic_named("t").unwrap().partitions {
            let used: BTreeSet<_> =
                partition.replicas.iter().map(|it| racks[it.0 as usize - 1]).collect();
            assert_eq!(used.len(), copies.min(3) as usize);
        }
    }
}

#[test]
fn a_fenced_brokers_leaderships_are_shared_among_the_rest() {
    let mut bench = Bench::new(&[""; 3], &[]);
    bench.create(vec![counted("t", 12, 3)], false);
    bench.controller.port_refused(bench.process(1));
    let partitions = &bench.image().topic_named("t").unwrap().partitions;
    assert_eq!(partitions.iter().filter(|it| it.leader == Some(NodeId(2))).count(), 6);
}

#[test]
fn a_fenced_broker_gets_a_replica_only_when_needed_and_starts_outside_the_isr() {
    let mut bench = Bench::new(&[""; 3], &[]);
    bench.controller.port_refused(bench.process(1));
    bench.create(vec![counted("two", 9, 2)], false);
    assert!(!bench.image().load.contains_key(&NodeId(1)));
    bench.create(vec![counted("t", 1, 3)], false);
    let partition = bench.partition().1;
    assert_eq!((partition.replicas[2], partition.isr.len()), (NodeId(1), 2));
}

#[test]
fn full_metadata_refuses_whatever_adds_to_it_until_something_is_removed() {
    use penstock_core::access::{Change, Credential, Scram};
    use penstock_core::metadata::{encode, encoded_len};

    const LIMIT: usize = 20_000;
    let mut bench = Bench::with_partition(&[1]);
    bench.controller.draft.hold_to(LIMIT);
    let user = |credential| {
        Request::AlterAccess(vec![vec![Change::Credential("u".into(), Scram::Sha256, credential)]])
    };
    let (salt, stored_key, server_key) = (vec![0; 1000], vec![], vec![]);
    let credential = Arc::new(Credential { salt, iterations: 4096, stored_key, server_key });
    bench.ask_one(user(Some(credential.clone()))).unwrap();

    let topics = (0..100).map(|number| counted(&format!("{number:0249}"), 1, 1));
    let outcomes = bench.create(topics.collect(), false);
    assert_eq!((code(&outcomes[0]), code(&outcomes[99])), (None, Some(PolicyViolation)));
    let bytes = encode(bench.image().level, bench.image()).len();
    assert_eq!(bytes, encoded_len(bench.image().level, bench.image()));
    assert!((LIMIT..LIMIT + 600).contains(&bytes), "{bytes}");

    let topic = ConfigResource::Topic("t".into());
    assert_eq!(code(&bench.create(vec![counted("more", 1, 1)], true)[0]), Some(PolicyViolation));
    assert_eq!(code(&bench.set(topic.clone(), "retention.ms", "1")), Some(PolicyViolation));
    assert_eq!(code(&bench.ask_one(user(Some(credential)))), Some(PolicyViolation));
    bench.ask_one(user(None)).unwrap();
    bench.set(topic, "retention.ms", "1").unwrap();
}
