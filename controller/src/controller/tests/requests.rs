//! Creating, placing, configuring and deleting topics.

use std::collections::BTreeSet;

use ErrorCode::*;

use super::*;

#[test]
fn a_bad_topic_is_refused_with_kafkas_code_whether_or_not_it_is_only_validated() {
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
    let mut fixture = Fixture::new(&[""; 3], &[]);
    fixture.controller.port_refused(fixture.process(3));
    fixture.create(vec![counted("a.b_c", 1, 1)], false);
    for (topic, expected) in cases {
        for validate_only in [true, false] {
            let outcome = fixture.create(vec![topic.clone()], validate_only).remove(0);
            assert_eq!(code(&outcome), Some(expected), "{topic:?}");
        }
    }
    assert_eq!(fixture.image().topics.len(), 1);
}

#[test]
fn topics_in_one_request_are_checked_against_each_other() {
    let mut fixture = Fixture::new(&[""], &[("num.partitions", "3")]);
    for validate_only in [true, false] {
        let topics = ["a", "a", "b.c", "b_c", "b.c.d"].map(|name| counted(name, -1, -1));
        let outcomes = fixture.create(topics.into(), validate_only);
        let codes: Vec<_> = outcomes.iter().map(code).collect();
        assert_eq!(
            codes,
            [Some(InvalidRequest), Some(InvalidRequest), None, Some(InvalidTopic), None]
        );
        assert_eq!(outcomes[2].as_ref().unwrap().partitions, 3);
        assert_eq!(fixture.image().topics.is_empty(), validate_only);
    }
}

#[test]
fn a_topic_is_deleted_by_name_or_id_unless_deletion_is_off() {
    let delete = |fixture: &mut Fixture, topics| match fixture.ask(1, Request::DeleteTopics(topics))
    {
        Response::Deleted(outcomes) => outcomes.iter().map(code).collect::<Vec<_>>(),
        other => panic!("{other:?}"),
    };
    let mut fixture = Fixture::with_partition(&[1]);
    let (name, id) = (TopicRef::Name("t".into()), TopicRef::Id(fixture.partition().0.topic));
    let both = vec![name.clone(), id.clone()];
    assert_eq!(delete(&mut fixture, both.clone()), [Some(InvalidRequest); 2]);
    assert_eq!(delete(&mut fixture, vec![id]), [None]);
    assert_eq!(delete(&mut fixture, both), [Some(UnknownTopicOrPartition), Some(UnknownTopicId)]);
    let mut fixture = Fixture::new(&[""], &[("delete.topic.enable", "false")]);
    assert_eq!(delete(&mut fixture, vec![name]), [Some(TopicDeletionDisabled)]);
}

#[test]
fn a_setting_is_changed_only_where_it_may_be() {
    use ConfigResource::*;
    let mut fixture = Fixture::with_partition(&[1, 2, 3]);
    for (resource, key, expected) in [
        (Cluster, "min.insync.replicas", None),
        (Broker(NodeId(1)), "min.insync.replicas", Some(InvalidRequest)),
        (Broker(NodeId(1)), "leader.replication.throttled.rate", None),
        (Broker(NodeId(9)), "leader.replication.throttled.rate", Some(BrokerIdNotRegistered)),
        (Topic("t".into()), "cleanup.policy", Some(InvalidConfig)),
        (Topic("u".into()), "retention.ms", Some(UnknownTopicOrPartition)),
    ] {
        assert_eq!(code(&fixture.set(resource, key, "3")), expected, "{key}");
    }
    assert_eq!(fixture.image().uncapped_min_isr(fixture.image().topic_named("t").unwrap(), 3), 3);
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
        for replication_factor in 1..=brokers.min(4) {
            for (topics, partitions) in [(1, 420), (1, 23), (60, 1), (20, 3)] {
                let mut fixture = Fixture::new(&vec![""; brokers], &[]);
                for topic in 0..topics {
                    fixture.create(
                        vec![counted(&topic.to_string(), partitions, replication_factor as i16)],
                        false,
                    );
                }
                let (replicas, leaders) = spread(fixture.image());
                assert!(
                    replicas <= 2 && leaders <= 1,
                    "{brokers} {replication_factor} {partitions}: {replicas}"
                );
            }
        }
    }
}

#[test]
fn a_partition_spans_as_many_racks_as_it_can() {
    let racks = ["a", "a", "a", "b", "b", "c"];
    for replication_factor in 2..=4 {
        let mut fixture = Fixture::new(&racks, &[]);
        fixture.create(vec![counted("t", 50, replication_factor)], false);
        for partition in &fixture.image().topic_named("t").unwrap().partitions {
            let used: BTreeSet<_> =
                partition.replicas.iter().map(|it| racks[it.0 as usize - 1]).collect();
            assert_eq!(used.len(), replication_factor.min(3) as usize);
        }
    }
}

#[test]
fn a_fenced_brokers_leaderships_are_shared_among_the_rest() {
    let mut fixture = Fixture::new(&[""; 3], &[]);
    fixture.create(vec![counted("t", 12, 3)], false);
    fixture.controller.port_refused(fixture.process(1));
    let partitions = &fixture.image().topic_named("t").unwrap().partitions;
    assert_eq!(partitions.iter().filter(|it| it.leader == Some(NodeId(2))).count(), 6);
}

#[test]
fn a_fenced_broker_gets_a_replica_only_when_needed_and_starts_outside_the_isr() {
    let mut fixture = Fixture::new(&[""; 3], &[]);
    fixture.controller.port_refused(fixture.process(1));
    fixture.create(vec![counted("two", 9, 2)], false);
    assert!(!fixture.image().load.contains_key(&NodeId(1)));
    fixture.create(vec![counted("t", 1, 3)], false);
    let partition = fixture.partition().1;
    assert_eq!((partition.replicas[2], partition.isr.len()), (NodeId(1), 2));
}

#[test]
fn full_metadata_refuses_whatever_adds_to_it_until_something_is_removed() {
    use penstock_core::access::{Change, Credential, Scram};
    use penstock_core::metadata::{encode, encoded_len};

    const LIMIT: usize = 20_000;
    let mut fixture = Fixture::with_partition(&[1]);
    fixture.controller.delta.set_max_bytes(LIMIT);
    let user = |credential| {
        Request::AlterAccess(vec![vec![Change::Credential("u".into(), Scram::Sha256, credential)]])
    };
    let (salt, stored_key, server_key) = (vec![0; 1000], vec![], vec![]);
    let credential = Arc::new(Credential { salt, iterations: 4096, stored_key, server_key });
    fixture.ask_one(user(Some(credential.clone()))).unwrap();

    let topics = (0..100).map(|number| counted(&format!("{number:0249}"), 1, 1));
    let outcomes = fixture.create(topics.collect(), false);
    assert_eq!((code(&outcomes[0]), code(&outcomes[99])), (None, Some(PolicyViolation)));
    let bytes = encode(fixture.image().level, fixture.image()).len();
    assert_eq!(bytes, encoded_len(fixture.image().level, fixture.image()));
    assert!((LIMIT..LIMIT + 600).contains(&bytes), "{bytes}");

    let topic = ConfigResource::Topic("t".into());
    assert_eq!(code(&fixture.create(vec![counted("more", 1, 1)], true)[0]), Some(PolicyViolation));
    assert_eq!(code(&fixture.set(topic.clone(), "retention.ms", "1")), Some(PolicyViolation));
    assert_eq!(code(&fixture.ask_one(user(Some(credential)))), Some(PolicyViolation));
    fixture.ask_one(user(None)).unwrap();
    fixture.set(topic, "retention.ms", "1").unwrap();
}
