//! Golden bytes of the control plane's messages, which may never change. Release 0.1.0 wrote the
//! bytes of level 1.

use std::sync::Arc;

use penstock_config::{AlterOp, NodeConfig};
use penstock_core::access::{AclFilter, Change, Scram};
use penstock_core::metadata::{self, Broker, Entry, FeatureLevel, Image, Member, RaftId};
use penstock_core::{Endpoint, *};
use raft::eraftpb::{self, MessageType};

use super::history::History;
use super::wire::*;
use crate::controller::{BrokerHeartbeat, Process, Registration};
use crate::quorum::RaftMessage;
use crate::*;

const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid([3; 16])), index: 2 };
const PROCESS: Process = Process { node: NodeId(1), incarnation: Uuid([2; 16]) };

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn named() -> NamedPartition {
    NamedPartition { topic: "t".into(), index: 2 }
}

fn endpoint() -> Endpoint {
    Endpoint { host: "c".into(), port: 9093 }
}

fn requests() -> Vec<Request> {
    let (broker_epoch, partitions, validate_only) = (BrokerEpoch(7), vec![PARTITION], true);
    let topic = NewTopic {
        name: "t".into(),
        partitions: 4,
        replication_factor: 3,
        assignments: vec![(0, vec![NodeId(1)])],
        overrides: [("k".into(), "v".into())].into(),
    };
    let isr = vec![(NodeId(1), broker_epoch)];
    let change =
        IsrChange { partition: PARTITION, leader_epoch: LeaderEpoch(5), partition_epoch: 6, isr };
    let edits = vec![("k".into(), AlterOp::Append, Some("v".into()))];
    let config = ConfigChange { resource: ConfigResource::Cluster, replace: true, edits };
    let reassignments =
        vec![Reassignment { partition: named(), target: Some(vec![NodeId(1)].into()) }];
    let more = NewPartitions { topic: "t".into(), total: 9, assignments: Some(vec![vec![]]) };
    vec![
        Request::CreateTopics { topics: vec![topic], validate_only },
        Request::DeleteTopics(vec![TopicRef::Name("t".into()), TopicRef::Id(PARTITION.topic)]),
        Request::AllocateProducerIds,
        Request::AlterPartition { broker_epoch, changes: vec![change] },
        Request::ReplicaFailed { broker_epoch, partitions: partitions.clone() },
        Request::AlterConfigs { changes: vec![config], validate_only },
        Request::AlterReassignments { reassignments, allow_replication_factor_change: true },
        Request::ElectLeaders { election: Election::Unclean, partitions: Some(vec![named()]) },
        Request::UnregisterBroker(NodeId(1)),
        Request::DescribeQuorum,
        Request::CreatePartitions { topics: vec![more], validate_only },
        Request::ReplicaUnwritable { broker_epoch, partitions },
        Request::AlterAccess(vec![vec![Change::Credential("u".into(), Scram::Sha256, None)]]),
        Request::DeleteAcls(vec![AclFilter { name: Some("n".into()), ..AclFilter::default() }]),
    ]
}

fn responses() -> Vec<Response> {
    let created = CreatedTopic { id: PARTITION.topic, partitions: 4, replication_factor: 3 };
    let (raft_id, endpoint) = (Some(RaftId(5)), Some(endpoint()));
    let voters =
        vec![QuorumReplica { node: NodeId(1), raft_id, endpoint, log_end: 8, silent_ms: 9 }];
    let quorum =
        QuorumReport { leader: NodeId(1), term: 3, high_watermark: 7, voters, observers: vec![] };
    let refused = IsrOutcome::Refused(ErrorCode::StaleBrokerEpoch);
    vec![
        Response::Done,
        Response::Each(vec![Ok(()), Err(ErrorCode::InvalidRequest.because("no"))]),
        Response::Created(vec![Ok(created)]),
        Response::Deleted(vec![Ok((PARTITION.topic, "t".into()))]),
        Response::ProducerIds { first: ProducerId(5), count: 1000 },
        Response::Isr(vec![IsrOutcome::Applied, refused, IsrOutcome::Unknown]),
        Response::Elected(vec![(named(), Ok(()))]),
        Response::Quorum(quorum),
        Response::DeletedAcls(vec![vec![]]),
    ]
}

fn raft_messages() -> impl Iterator<Item = RaftMessage> {
    use MessageType::*;
    let appends = [MsgAppend, MsgAppendResponse, MsgHeartbeat, MsgHeartbeatResponse];
    let others = [MsgRequestVote, MsgRequestPreVoteResponse, MsgSnapshot, MsgTimeoutNow];
    appends.into_iter().chain(others).filter_map(|msg_type| {
        let mut message = eraftpb::Message { msg_type, reject: true, ..Default::default() };
        (message.from, message.to, message.term, message.commit) = (1, 2, 3, 4);
        (message.index, message.log_term, message.commit_term, message.reject_hint) = (5, 6, 7, 8);
        RaftMessage::from_raft(message)
    })
}

/// Every message of level 1.
fn messages() -> Vec<Message> {
    let broker = Broker { id: NodeId(1), rack: Some("r".into()), ..Broker::default() };
    let (replaces, clean_epoch) = (Some(BrokerEpoch(6)), Some(BrokerEpoch(5)));
    let heartbeat = BrokerHeartbeat { healthy: true, leaving: false, fenced: true };
    let ends = vec![(PARTITION, LogEnd::new([(LeaderEpoch(1), Offset(9))]))];
    let to_controller = [
        ToController::Join(Member { raft_id: RaftId(5), endpoint: endpoint(), votes: false }),
        ToController::Register(Registration { broker, replaces, clean_epoch }),
        ToController::Heartbeat { heartbeat, sent_at: 8, applied: 9 },
        ToController::Follow { metadata_log_id: Uuid([1; 16]), applied: 9 },
        ToController::LogEnds { index: 4, ends },
    ];
    let entry = Entry { index: 11, term: 4, changes_quorum: true, records: "x".into() };
    let to_node = [
        ToNode::Rejected("no".into()),
        ToNode::Acknowledged { sent_at: 8 },
        ToNode::Committed(vec![entry]),
        ToNode::Snapshot(Arc::new(Image { index: 10, ..Image::default() })),
        ToNode::QueryLogEnds { index: 4, partitions: vec![PARTITION] },
    ];
    let requests = requests().into_iter().map(|request| ToController::Request { id: 1, request });
    let replies =
        responses().into_iter().map(|it| ToNode::Reply { id: 1, index: 2, response: Ok(it) });
    let status = ControllerStatus {
        phase: Phase::Running,
        initial_voter_ids: [NodeId(1)].into(),
        members: [(NodeId(1), endpoint())].into(),
        active_term: Some(3),
        history: History::default(),
    };
    let mut messages = vec![Message::KeepAlive, Message::Status(status)];
    messages.extend(raft_messages().map(Message::Raft));
    messages.extend(to_controller.into_iter().chain(requests).map(Message::ToController));
    messages.extend(to_node.into_iter().chain(replies).map(Message::ToNode));
    messages
}

#[test]
fn level_1_is_what_the_first_release_sent_and_level_2_adds_tagged_fields() {
    let golden: Vec<_> = include_str!("messages-1.hex").lines().collect();
    assert_eq!(messages().len(), golden.len());
    for (message, golden) in messages().iter().zip(golden) {
        let tagged = format!("02{}00", &golden[2..]);
        for (level, expected) in [(FeatureLevel::V1, golden), (FeatureLevel::V2, &tagged)] {
            let bytes = metadata::encode(level, message);
            assert_eq!(hex(&bytes), expected, "{message:?}");
            let decoded: Message = metadata::decode(&bytes).unwrap();
            assert_eq!(format!("{decoded:?}"), format!("{message:?}"));
        }
    }
}

#[test]
fn the_messages_of_level_2_keep_their_bytes() {
    let request = Request::RaiseLevel { level: FeatureLevel::V2, validate_only: true };
    let epochs = Request::RaiseLeaderEpochs(vec![(PARTITION, LeaderEpoch(5))]);
    for (message, golden) in [
        (Message::ToController(ToController::Request { id: 1, request }), "020304010e020100"),
        (
            Message::ToController(ToController::Request { id: 1, request: epochs }),
            "02030401100103030303030303030303030303030303040a00",
        ),
        (Message::ToNode(ToNode::EncodedSnapshot("x".into())), "020406017800"),
    ] {
        assert_eq!(hex(&metadata::encode(FeatureLevel::V2, &message)), golden);
    }
}

#[test]
fn a_status_carries_its_history_from_level_2_on() {
    let Message::Status(plain) = messages().remove(1) else { panic!() };
    let history = History { metadata_log_id: Uuid([1; 16]), recoveries: [Uuid([2; 16])].into() };
    let status = ControllerStatus { history, ..plain.clone() };
    let tags = format!("020010{}011101{}", "01".repeat(16), "02".repeat(16));
    for (level, expected, end) in
        [(FeatureLevel::V1, &plain, ""), (FeatureLevel::V2, &status, &tags)]
    {
        let bytes = metadata::encode(level, &Message::Status(status.clone()));
        assert!(hex(&bytes).ends_with(end), "{}", hex(&bytes));
        assert!(matches!(metadata::decode(&bytes), Ok(Message::Status(it)) if it == *expected));
    }
}

#[test]
fn a_hello_begins_as_the_first_releases_did_and_bars_it_from_a_raised_cluster() {
    let config = NodeConfig::from_pairs(&[("num.partitions", "3"), ("log.dirs", "/d")]).unwrap();
    let own = Hello::new("c", PROCESS, &config);
    let after_levels = [&b"\x01c\x02"[..], &[2; 16]].concat();
    let tagged = b"\x02\x00\x01\x01\x01\x1e\x02\x08log.dirs\x02/d\x0enum.partitions\x013";
    assert_eq!(own.encode(), [&b"PENSTOCK\x01\x02"[..], &after_levels, tagged].concat());
    assert_eq!(Hello::decode(&own.encode()).as_ref(), Some(&own));

    let old = Hello::decode(&[&b"PENSTOCK\x01\x01"[..], &after_levels].concat()).unwrap();
    assert_eq!(own.incompatibility_with(&old), None);
    let raised = Hello { level: FeatureLevel::V2, ..own };
    assert!(raised.incompatibility_with(&old).unwrap().contains("node 1 reads only up to level 1"));
}
