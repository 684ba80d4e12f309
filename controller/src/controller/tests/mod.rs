//! A fixture with one controller, whose records commit at once.

mod moves;
mod partitions;
mod requests;

use std::sync::Arc;

use penstock_config::{AlterOp, NodeConfig};
use penstock_core::metadata::{Nodes, Partition};
use penstock_core::{Endpoint, LeaderEpoch, Offset};

use super::*;
use crate::*;

const HEALTHY: BrokerHeartbeat = BrokerHeartbeat { healthy: true, leaving: false, fenced: true };

struct Fixture {
    controller: Controller,
    index: u64,
    now: Millis,
}

fn nodes(ids: &[i32]) -> Nodes {
    ids.iter().copied().map(NodeId).collect()
}

fn counted(name: &str, partitions: i32, replication_factor: i16) -> NewTopic {
    let (assignments, overrides) = Default::default();
    NewTopic { name: name.into(), partitions, replication_factor, assignments, overrides }
}

fn assigned(name: &str, assignments: &[(i32, &[i32])]) -> NewTopic {
    let assignments = assignments.iter().map(|(index, on)| (*index, nodes(on).to_vec())).collect();
    NewTopic { assignments, ..counted(name, -1, -1) }
}

fn code<T>(outcome: &Outcome<T>) -> Option<ErrorCode> {
    outcome.as_ref().err().map(|error| error.code)
}

impl Fixture {
    /// Registers a broker for each rack, with ids from 1. An empty name means no rack.
    fn new(racks: &[&str], settings: &[(&str, &str)]) -> Self {
        let own_file = NodeConfig::from_pairs(settings).unwrap().cluster_wide();
        let rng = fastrand::Rng::with_seed(1);
        let mut controller = Controller::new(own_file, &Image::default(), None, rng, 0);
        controller.raise_level(FeatureLevel::NEWEST, |_| None, 0);
        let mut fixture = Self { controller, index: 0, now: 0 };
        for (id, rack) in (1..).zip(racks) {
            let mut offer = fixture.offer(id, false);
            offer.broker.rack = Some(rack.to_string()).filter(|rack| !rack.is_empty());
            fixture.controller.register(offer, RegisteredProcess::Gone, 0).unwrap();
        }
        fixture
    }

    /// Five brokers, a minimum ISR of 2, and topic `t` with one partition.
    fn with_partition(on: &[i32]) -> Self {
        let mut fixture = Self::new(&[""; 5], &[("min.insync.replicas", "2")]);
        fixture.create(vec![assigned("t", &[(0, on)])], false)[0].as_ref().unwrap();
        fixture
    }

    fn commit(&mut self) {
        self.index += 1;
        self.controller.take_records(self.index, self.now);
    }

    fn image(&self) -> &Image {
        self.controller.image()
    }

    fn offer(&mut self, id: i32, clean: bool) -> Registration {
        let replaces = self.image().brokers.get(&NodeId(id)).map(|broker| broker.epoch);
        let endpoint = Endpoint { host: "host".into(), port: id as u16 };
        let broker = Broker {
            id: NodeId(id),
            epoch: BrokerEpoch::default(),
            incarnation: Uuid::random(&mut self.controller.rng),
            endpoints: [("PLAINTEXT".into(), endpoint)].into(),
            inter_broker_listener: "PLAINTEXT".into(),
            ..Broker::default()
        };
        Registration { broker, replaces, clean_epoch: replaces.filter(|_| clean) }
    }

    fn process(&self, id: i32) -> Process {
        Process { node: NodeId(id), incarnation: self.image().brokers[&NodeId(id)].incarnation }
    }

    fn epoch(&self, node: NodeId) -> BrokerEpoch {
        self.image().brokers[&node].epoch
    }

    fn ask(&mut self, from: i32, request: Request) -> Response {
        let response = self.controller.decide(NodeId(from), request, self.now).unwrap();
        self.commit();
        response
    }

    fn create(&mut self, topics: Vec<NewTopic>, validate_only: bool) -> Vec<Outcome<CreatedTopic>> {
        let response = self.ask(1, Request::CreateTopics { topics, validate_only });
        let Response::Created(outcomes) = response else { panic!("{response:?}") };
        outcomes
    }

    fn ask_one(&mut self, request: Request) -> Outcome {
        match self.ask(1, request) {
            Response::Each(mut outcomes) => outcomes.remove(0),
            Response::Elected(mut outcomes) => outcomes.remove(0).1,
            other => panic!("{other:?}"),
        }
    }

    fn set(&mut self, resource: ConfigResource, key: &str, value: &str) -> Outcome {
        let edits = vec![(key.into(), AlterOp::Set, Some(value.into()))];
        let changes = vec![ConfigChange { resource, replace: false, edits }];
        self.ask_one(Request::AlterConfigs { changes, validate_only: false })
    }

    fn partition(&self) -> (PartitionId, Arc<Partition>) {
        let (id, partition) = self.image().topic_named("t").unwrap().iter().next().unwrap();
        (id, partition.clone())
    }

    /// The ISR change that the leader of `t` would send if its metadata were current.
    fn proposal(&self, isr: &[i32]) -> IsrChange {
        let (partition, state) = self.partition();
        let isr = nodes(isr).iter().map(|node| (*node, self.epoch(*node))).collect();
        let Partition { leader_epoch, partition_epoch, .. } = *state;
        IsrChange { partition, leader_epoch, partition_epoch, isr }
    }

    fn alter_isr(&mut self, from: i32, change: IsrChange) -> IsrOutcome {
        let broker_epoch = self.epoch(NodeId(from));
        let response =
            self.ask(from, Request::AlterPartition { broker_epoch, changes: vec![change] });
        let Response::Isr(outcomes) = response else { panic!("{response:?}") };
        outcomes[0]
    }

    fn report_end(&mut self, id: i32, index: u64, epoch: i32, offset: i64) {
        self.report_epochs(id, index, &[(epoch, offset)]);
    }

    fn report_epochs(&mut self, id: i32, index: u64, newest_first: &[(i32, i64)]) {
        let epochs = newest_first.iter().map(|(epoch, end)| (LeaderEpoch(*epoch), Offset(*end)));
        let ends = [(self.partition().0, LogEnd::new(epochs))];
        self.controller.log_ends(self.process(id), index, &ends, self.now);
    }
}
