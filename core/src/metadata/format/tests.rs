//! Golden bytes, which may never change. Release 0.1.0 wrote the bytes of level 1.

use std::fmt::Debug;

use super::*;
use crate::access::*;
use crate::metadata::{Overrides, *};
use crate::{BrokerEpoch, Endpoint, LeaderEpoch, NodeId, Offset, TopicId, Uuid};

const KEPT: TopicId = TopicId(Uuid([3; 16]));
const DELETED: TopicId = TopicId(Uuid([4; 16]));

fn overrides(value: &str) -> Arc<Overrides> {
    Arc::new([("k".into(), value.into())].into())
}

fn broker() -> Broker {
    Broker {
        id: NodeId(1),
        epoch: BrokerEpoch(7),
        incarnation: Uuid([2; 16]),
        endpoints: [("L".into(), Endpoint { host: "b".into(), port: 9092 })].into(),
        inter_broker_listener: "L".into(),
        rack: Some("r".into()),
        fenced: true,
        ..Broker::default()
    }
}

fn partition() -> Partition {
    let nodes = |ids: &[i32]| ids.iter().copied().map(NodeId).collect();
    Partition {
        replicas: nodes(&[1, 2]),
        isr: nodes(&[1]),
        adding: nodes(&[3]),
        removing: nodes(&[4]),
        elr: nodes(&[5]),
        last_known_elr: nodes(&[6]),
        damaged: nodes(&[7]),
        leader: Some(NodeId(1)),
        leader_epoch: LeaderEpoch(8),
        partition_epoch: 9,
        ..Partition::default()
    }
}

/// Every record of level 1.
fn records() -> Vec<Record> {
    let topic = |id, name: &str| {
        let partitions = imbl::vector![Arc::default()];
        Arc::new(Topic { id, name: name.into(), overrides: overrides("t"), partitions })
    };
    let acl = |name: &str, operation| Acl {
        pattern: Pattern {
            resource: ResourceType::Group,
            kind: PatternType::Prefixed,
            name: name.into(),
        },
        rule: Rule {
            principal: "User:u".into(),
            host: "*".into(),
            operation,
            permission: Permission::Allow,
        },
    };
    let credential =
        Credential { salt: vec![1], iterations: 4096, stored_key: vec![2], server_key: vec![3] };
    let endpoint = Endpoint { host: "c".into(), port: 9093 };
    let entity = Entity([(EntityType::ClientId, Some("c".into()))].into());
    vec![
        Record::MetadataLogId(Uuid([1; 16])),
        Record::Quorum(vec![Member { raft_id: RaftId(5), endpoint, votes: true }]),
        Record::Broker(Arc::new(broker())),
        Record::RemoveBroker(NodeId(2)),
        Record::CreateTopic(topic(KEPT, "kept")),
        Record::CreateTopic(topic(DELETED, "gone")),
        Record::DeleteTopic(DELETED),
        Record::Partitions { topic: KEPT, changed: vec![(0, Arc::new(partition()))] },
        Record::TopicOverrides(KEPT, overrides("a")),
        Record::BrokerOverrides(NodeId(1), overrides("b")),
        Record::ClusterOverrides(overrides("c")),
        Record::DefaultMinIsr(2),
        Record::NextProducerId(1000),
        Record::Access(Change::Credential("u".into(), Scram::Sha512, Some(Arc::new(credential)))),
        Record::Access(Change::AddAcl(acl("g", Operation::Describe))),
        Record::Access(Change::AddAcl(acl("g", Operation::Read))),
        Record::Access(Change::RemoveAcl(acl("h", Operation::Read))),
        Record::Access(Change::Quota(entity, QuotaType::FetchedBytes, Some(300))),
    ]
}

/// Every record of level 1, and everything that level 2 added.
fn records_of_level_2() -> Vec<Record> {
    let assignments = [(NodeId(3), Assignment { added_in: 6, removed_in: 4 })].into();
    let file_settings = Overrides::clone(&overrides("f"));
    let changed = vec![(0, Arc::new(Partition { assignments, ..partition() }))];
    let added = vec![
        Record::FileSettings(overrides("s")),
        Record::Broker(Arc::new(Broker { file_settings, ..broker() })),
        Record::Partitions { topic: KEPT, changed },
    ];
    [vec![Record::Level(FeatureLevel::V2)], records(), added].concat()
}

/// A write to the Raft log, with the image that `records` add up to.
fn write(records: &[Record]) -> RaftState {
    let mut image = Image { index: 10, ..Image::default() };
    records.iter().for_each(|record| image.replay(record));
    RaftState {
        level: image.level,
        id: Some(RaftId(5)),
        term: 4,
        vote: Some(RaftId(6)),
        commit: 10,
        snapshot: Some(Snapshot { term: 3, image: Arc::new(image) }),
        entries: vec![Entry { index: 11, term: 4, changes_quorum: true, records: "x".into() }],
    }
}

#[track_caller]
fn check<V: Format + PartialEq + Debug>(level: FeatureLevel, value: V, golden: &str) {
    let bytes = encode(level, &value);
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, golden.split_whitespace().collect::<String>());
    assert_eq!(encoded_len(level, &value), bytes.len());
    assert_eq!(decode::<V>(&bytes[..bytes.len() - 1]), Err(FormatError::Malformed));
    assert_eq!(decode(&bytes), Ok(value));
}

#[test]
fn level_1_is_what_the_first_release_wrote() {
    check(FeatureLevel::V1, records(), include_str!("golden/records-1.hex"));
    check(FeatureLevel::V1, write(&records()), include_str!("golden/write-1.hex"));
}

#[test]
fn level_2_keeps_its_bytes() {
    check(FeatureLevel::V2, records_of_level_2(), include_str!("golden/records-2.hex"));
    check(FeatureLevel::V2, write(&records_of_level_2()), include_str!("golden/write-2.hex"));
}

#[test]
fn a_reassignments_throttle_keeps_its_bytes() {
    let throttled = Partition { throttle: std::num::NonZeroU64::new(300), ..Partition::default() };
    check(FeatureLevel::V2, throttled, "02 00000000000000 00 00 00 01 02 03 01ac02");
}

#[test]
fn the_settings_of_groups_and_subscriptions_keep_their_bytes() {
    let records = vec![
        Record::GroupOverrides("g".into(), overrides("a")),
        Record::ClientMetrics("m".into(), overrides("b")),
    ];
    let mut image = Image::default();
    records.iter().for_each(|record| image.replay(record));
    check(FeatureLevel::V2, records, "02 02 10 0167 01016b0161 00 11 016d 01016b0162 00");
    assert_eq!(decode(&encode(FeatureLevel::V2, &image)), Ok(image));
}

#[test]
fn links_keep_their_bytes_and_outlive_a_snapshot() {
    let (bootstrap, security) =
        (vec![Endpoint { host: "h".into(), port: 1 }], Overrides::clone(&overrides("s")));
    let source =
        LinkSource { brokers: bootstrap.clone(), bootstrap, security, cluster_id: "c".into() };
    let (topics, groups, throttle) = ("t".into(), "g".into(), std::num::NonZeroU64::new(9));
    let options = LinkOptions { topics, groups, copies_acls: true, reverses: false, throttle };
    let link = Link { source, options, state: LinkState::Paused, acls: [].into() };
    let of_topic = TopicLink {
        link: "l".into(),
        source_cluster: "c".into(),
        source_topic: Some(DELETED),
        since_ms: 2,
        reversals: 3,
        settings: Overrides::clone(&overrides("t")),
        is_promoted: true,
    };
    let of_partition = PartitionLink {
        start: Offset(1),
        phase: CopyPhase::Begun,
        reversed: Some((LeaderEpoch(2), Offset(3))),
        stop: Some(LinkStop { cause: "x".into(), is_skippable: false }),
        promoted_in: Some(LeaderEpoch(4)),
    };
    let linked = Arc::new(Partition { link: Some(Box::new(of_partition)), ..Partition::default() });
    let added = vec![
        Record::Link("l".into(), Some(Arc::new(link))),
        Record::TopicLink(KEPT, Arc::new(of_topic)),
        Record::Partitions { topic: KEPT, changed: vec![(0, linked)] },
    ];
    let whole = write(&[records_of_level_2(), added.clone()].concat());
    assert_eq!(decode(&encode(FeatureLevel::V2, &whole)), Ok(whole));
    check(FeatureLevel::V2, added, include_str!("golden/links-2.hex"));
}

#[test]
fn a_transaction_version_of_zero_keeps_its_bytes_and_outlives_a_snapshot() {
    check(FeatureLevel::V2, Record::TransactionVersion(0), "02 12 00 00");
    let mut image = Image { level: FeatureLevel::V2, ..Image::default() };
    assert_eq!((Image::default().transaction_version(), image.transaction_version()), (0, 2));
    image.replay(&Record::TransactionVersion(0));
    assert_eq!(decode::<Image>(&encode(image.level, &image)).unwrap().transaction_version(), 0);
}

#[test]
fn a_tagged_field_of_a_later_release_is_skipped() {
    let mut bytes = encode(FeatureLevel::V2, &partition());
    assert_eq!(bytes.pop(), Some(0));
    bytes.extend(postcard::to_stdvec(&TaggedFields::default().with(99, &"new")).unwrap());
    assert_eq!(decode(&bytes), Ok(partition()));
}

#[test]
fn a_level_from_the_future_is_refused() {
    let next = FeatureLevel::NEWEST.0 + 1;
    assert_eq!(decode::<Image>(&[next, 0]), Err(FormatError::FromTheFuture(next)));
    let raise = encode(FeatureLevel::NEWEST, &Record::Level(FeatureLevel(next)));
    assert_eq!(decode::<Record>(&raise), Err(FormatError::Malformed));
}
