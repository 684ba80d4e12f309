//! Cordons, and the throttles of reassignments.

use std::num::NonZeroU64;

use penstock_core::protocol::CORDONED_LOG_DIRS;

use super::*;

impl Fixture {
    fn cordon(&mut self, id: i32, log_dirs: &str) -> Outcome {
        self.set(ConfigResource::Broker(NodeId(id)), CORDONED_LOG_DIRS, log_dirs)
    }

    fn leader_id(&self) -> Option<i32> {
        self.partition().1.leader.map(|node| node.0)
    }

    /// Reassigns `t`, or cancels without a `target`, and returns the throttle that it then has.
    fn throttled(&mut self, target: Option<&[i32]>, rate: u64) -> Outcome<Option<u64>> {
        let partition = NamedPartition { topic: "t".into(), index: 0 };
        let reassignments = vec![Reassignment { partition, target: target.map(nodes) }];
        let allow_replication_factor_change = true;
        self.ask_one(match NonZeroU64::new(rate) {
            None => Request::AlterReassignments { reassignments, allow_replication_factor_change },
            Some(throttle) => Request::AlterThrottledReassignments {
                reassignments,
                allow_replication_factor_change,
                throttle,
            },
        })?;
        Ok(self.partition().1.throttle.map(NonZeroU64::get))
    }
}

#[test]
fn a_cordoned_broker_leads_only_while_no_other_in_sync_replica_can() {
    let mut fixture = Fixture::with_partition(&[1, 2, 3]);
    fixture.cordon(1, "*").unwrap();
    assert_eq!(fixture.leader_id(), Some(2));
    elections::restore_preferred_leaders(&mut fixture.controller.delta);
    assert_eq!(fixture.leader_id(), Some(2));
    fixture.controller.port_refused(fixture.process(2));
    assert_eq!(fixture.leader_id(), Some(3));
    fixture.controller.port_refused(fixture.process(3));
    assert_eq!(fixture.leader_id(), Some(1));

    fixture.controller.heartbeat(fixture.process(3), HEALTHY, fixture.now);
    assert_eq!(fixture.alter_isr(1, fixture.proposal(&[1, 3])), IsrOutcome::Applied);
    assert_eq!(fixture.leader_id(), Some(3));
    fixture.cordon(1, "").unwrap();
    assert_eq!(fixture.leader_id(), Some(1));
}

#[test]
fn a_cordoned_broker_keeps_its_replicas_and_gets_no_more() {
    let mut fixture = Fixture::with_partition(&[1, 2]);
    [1, 5].into_iter().for_each(|id| fixture.cordon(id, "*").unwrap());
    let topics = vec![counted("a", 20, 3), counted("b", 1, 4), assigned("c", &[(0, &[5])])];
    let codes = Vec::from_iter(fixture.create(topics, false).iter().map(code));
    let (factor, assignment) =
        (ErrorCode::InvalidReplicationFactor, ErrorCode::InvalidReplicaAssignment);
    assert_eq!(codes, [None, Some(factor), Some(assignment)]);
    assert_eq!(code(&fixture.throttled(Some(&[1, 5]), 0)), Some(assignment));
    assert_eq!(code(&fixture.throttled(Some(&[1, 3]), 0)), None);
    let load = &fixture.image().load;
    assert_eq!((load[&NodeId(1)].replicas, load.get(&NodeId(5))), (1, None));

    fixture.controller.port_refused(fixture.process(5));
    fixture.ask(1, Request::UnregisterBroker(NodeId(5)));
    assert!(!fixture.image().is_cordoned(NodeId(5)));
}

#[test]
fn a_broker_is_cordoned_once_all_its_log_directories_are() {
    let mut fixture = Fixture::with_partition(&[1, 2]);
    let mut offer = fixture.offer(5, true);
    offer.broker.file_settings.insert("log.dirs".into(), "/a,/b".into());
    fixture.controller.register(offer, RegisteredProcess::Gone, 0).unwrap();
    for (log_dirs, expected) in [
        ("/a", Ok(false)),
        ("/b/, /a", Ok(true)),
        ("/c", Err(())),
        ("*,/a", Err(())),
        ("*", Ok(true)),
    ] {
        let outcome = fixture.cordon(5, log_dirs).map_err(drop);
        assert_eq!(
            outcome.map(|()| fixture.image().is_cordoned(NodeId(5))),
            expected,
            "{log_dirs}"
        );
    }
    assert!(fixture.set(ConfigResource::Cluster, CORDONED_LOG_DIRS, "*").is_err());
}

#[test]
fn a_throttle_lasts_as_long_as_its_reassignment() {
    let mut fixture = Fixture::with_partition(&[1, 2]);
    assert_eq!(fixture.throttled(Some(&[2, 1]), 5), Ok(None));
    assert_eq!(fixture.throttled(Some(&[1, 3]), 5), Ok(Some(5)));
    assert_eq!(fixture.throttled(Some(&[1, 4]), 0), Ok(Some(5)));
    assert_eq!(fixture.throttled(None, 0), Ok(None));
    assert_eq!(fixture.throttled(Some(&[1, 3]), 7), Ok(Some(7)));
    assert_eq!(fixture.alter_isr(1, fixture.proposal(&[1, 2, 3])), IsrOutcome::Applied);
    let state = fixture.partition().1;
    assert_eq!((&state.replicas, state.throttle), (&nodes(&[1, 3]), None));
}
