//! Kafka clients. Each has one connection at a time, and after any trouble it drains what is in
//! flight, backs off and asks for metadata before its role sends anything more.

mod admin;
mod auditor;
mod consumer;
mod directory;
mod line;
mod producer;
mod reader;
mod transactor;

use bytes::Bytes;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, TopicName};
use kafka_protocol::protocol::StrBytes;
use penstock_core::batch::Batch;
use penstock_core::{LeaderEpoch, Millis, Offset};

use crate::agenda::Actor;
use crate::check::{Checker, Verdict};
use crate::plan::{TOPIC, Workload};
use crate::stage::Stage;
use line::{Heard, Line, Reply};
use transactor::{Character, Transactor};

const METADATA_VERSION: i16 = 12;

trait Role {
    /// Sends what it has to send, and says when it will next have something.
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis;

    fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) -> Verdict;

    /// Nothing sent so far will be answered.
    fn start_over(&mut self, _: &mut Stage) {}

    /// What it has yet to do, given where each partition's log ends if that is known.
    fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String>;
}

pub struct Client {
    link: Link,
    role: Box<dyn Role>,
}

/// A client's way to the cluster.
struct Link {
    line: Line,
    /// By partition. As in real clients, metadata from an older epoch is ignored.
    leaders: Vec<(Option<usize>, LeaderEpoch)>,
    /// When to ask for metadata, if it is needed.
    refresh_at: Option<Millis>,
}

fn topic_name() -> TopicName {
    StrBytes::from_static_str(TOPIC).into()
}

fn next_batch(records: &mut Bytes) -> Verdict<Option<Batch>> {
    Batch::split_from(records)
        .or_else(|fault| Checker::Durability.fails(format!("damage was served: {fault}")))
}

/// An admin, and for each partition some of: two idempotent producers, one with `acks=1`, and two
/// consumers. With transactions only the first partition has those, and all have a reader.
pub fn cast(stage: &mut Stage) -> Vec<Client> {
    let mut roles: Vec<Box<dyn Role>> = vec![Box::new(admin::Admin::new(stage))];
    let has_transactions = stage.plan.workload == Workload::Transactions;
    if has_transactions {
        use Character::{Mortal, Rival, Rogue, Steady};
        for (id, character) in [(0, Steady), (0, Rival), (1, Mortal), (2, Rogue)] {
            roles.push(Box::new(Transactor::new(id, character, stage)));
        }
        for partition in 0..stage.plan.partitions {
            roles.push(Box::new(reader::Reader::new(partition, stage)));
        }
        if !stage.plan.is_reckless {
            roles.push(Box::new(auditor::Auditor::default()));
        }
    }
    for partition in 0..if has_transactions { 1 } else { stage.plan.partitions } {
        let has_seconds = partition == 0 && stage.rng.bool();
        for _ in 0..=usize::from(has_seconds) {
            roles.push(Box::new(producer::Producer::new(partition, true, stage)));
            roles.push(Box::new(consumer::Consumer::new(partition, stage)));
        }
        if stage.plan.compacts || stage.rng.bool() {
            roles.push(Box::new(producer::Producer::new(partition, false, stage)));
        }
    }
    let clients = roles.into_iter().enumerate().map(|(index, role)| {
        let (me, leaders) = (Actor::Client(index), (None, LeaderEpoch::NONE));
        stage.agenda.wake(me, 100);
        let (line, leaders) = (Line::new(me, stage), vec![leaders; stage.plan.partitions]);
        Client { link: Link { line, leaders, refresh_at: None }, role }
    });
    clients.collect()
}

impl Link {
    fn back_off(&mut self, stage: &mut Stage) {
        self.refresh_at.get_or_insert(stage.agenda.now + stage.rng.u64(5..200));
    }

    /// Backs off if there is none.
    fn leader(&mut self, partition: usize, stage: &mut Stage) -> Option<usize> {
        let leader = self.leaders[partition].0;
        if leader.is_none() {
            self.back_off(stage);
        }
        leader
    }

    fn ask_for_metadata(&mut self, stage: &mut Stage) {
        let topic = MetadataRequestTopic::default().with_name(Some(topic_name()));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_allow_auto_topic_creation(false);
        let any = stage.rng.usize(stage.plan.brokers.clone());
        let node = self.line.node().filter(|_| stage.rng.u8(..4) > 0).unwrap_or(any);
        self.line.send(node, &request, METADATA_VERSION, stage);
    }

    fn take_metadata(&mut self, reply: Reply) {
        let response = reply.decode::<MetadataRequest>();
        for partition in response.topics.iter().flat_map(|topic| &topic.partitions) {
            let known = &mut self.leaders[partition.partition_index as usize];
            if partition.leader_epoch >= known.1.0 {
                let leader = usize::try_from(partition.leader_id.0).ok();
                *known = (leader, LeaderEpoch(partition.leader_epoch));
            }
        }
        self.refresh_at = None;
    }
}

impl Client {
    pub fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String> {
        self.role.unfinished(ends)
    }

    pub fn turn(&mut self, stage: &mut Stage) -> Verdict {
        let Self { link, role } = self;
        while let Some(heard) = link.line.poll(stage) {
            match heard {
                Heard::Reply(reply) if reply.is::<MetadataRequest>() => {
                    link.take_metadata(reply);
                    role.start_over(stage);
                }
                Heard::Reply(reply) => role.hear(reply, link, stage)?,
                Heard::Lost => {
                    link.refresh_at = None;
                    link.back_off(stage);
                }
            }
        }
        let mut next = if link.refresh_at.is_none() { role.act(link, stage) } else { Millis::MAX };
        match link.refresh_at.filter(|_| link.line.is_idle()) {
            Some(due) if due <= stage.agenda.now => link.ask_for_metadata(stage),
            Some(due) => next = due,
            None => {}
        }
        stage.agenda.wake(link.line.owner, next.min(link.line.deadline()));
        Ok(())
    }
}
