//! Kafka clients. Each has one connection at a time. After an error, a client drains its requests
//! in flight, backs off and refreshes its metadata before its role sends anything more.

mod admin;
mod auditor;
mod connection;
mod consumer;
mod coordinators;
mod group_member;
mod inspector;
mod link_operator;
mod mover;
mod producer;
mod read_committed;
mod recreator;
mod share_consumer;
mod share_member;
mod transactional;
mod voter_admin;

use bytes::Bytes;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, TopicName};
use kafka_protocol::protocol::StrBytes;
use penstock_core::batch::Batch;
use penstock_core::{LeaderEpoch, Millis, Offset};

use crate::actor::Actor;
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::{TOPIC, Workload};
use connection::{Connection, Polled, Reply};
use transactional::{Behavior, TransactionalProducer};

const METADATA_VERSION: i16 = 12;

trait Role {
    /// Sends the requests that are due, and returns when the next one is due.
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis;

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult;

    /// Forgets the requests in flight, none of which will be answered.
    fn forget_in_flight(&mut self, _: &mut Environment) {}

    /// Describes the role's remaining work. `ends` has each partition's log end offset, if known.
    fn unfinished(&self, _ends: Option<&[Offset]>) -> Option<String> {
        None
    }
}

pub struct Client {
    network: NetworkClient,
    role: Box<dyn Role>,
}

/// A client's connection and metadata.
struct NetworkClient {
    connection: Connection,
    /// Each partition's leader. As in real clients, metadata from an older epoch is ignored.
    leaders: Vec<(Option<usize>, LeaderEpoch)>,
    /// When to ask for metadata, if it is needed.
    refresh_at: Option<Millis>,
}

fn topic_name() -> TopicName {
    StrBytes::from_static_str(TOPIC).into()
}

fn next_batch(records: &mut Bytes) -> CheckResult<Option<Batch>> {
    Batch::split_from(records)
        .or_else(|fault| Checker::Durability.fails(format!("damage was served: {fault}")))
}

/// Creates an admin client, and for each partition up to two idempotent producers, one producer
/// with `acks=1` and two consumers. With transactions, only the first partition has these, and
/// every partition has a `read_committed` consumer. The plan may add a group, and a client that
/// deletes and creates its topic.
pub fn create_all(env: &mut Environment) -> Vec<Client> {
    let mut roles: Vec<Box<dyn Role>> = vec![Box::new(admin::Admin::new(env))];
    let has_transactions = env.plan.workload == Workload::Transactions;
    if has_transactions {
        use Behavior::{Abandoning, Competing, Misbehaving, Normal};
        for (id, behavior) in [(0, Normal), (0, Competing), (1, Abandoning), (2, Misbehaving)] {
            roles.push(Box::new(TransactionalProducer::new(id, behavior, env)));
        }
        for partition in 0..env.plan.partitions {
            roles.push(Box::new(read_committed::ReadCommittedConsumer::new(partition, env)));
        }
        if !env.plan.allows_data_loss {
            roles.push(Box::new(auditor::Auditor::default()));
        }
    }
    if let Some(protocol) = env.plan.group {
        use group_member::GroupMember;
        (0..2).for_each(|number| roles.push(Box::new(GroupMember::new(Some(number), protocol))));
        if env.plan.workload == Workload::Liveness {
            roles.push(Box::new(GroupMember::new(None, protocol)));
        }
    }
    if env.plan.delivery_limit.is_some() {
        (0..2).for_each(|number| roles.push(Box::new(share_member::ShareMember::new(number, env))));
        (0..3).for_each(|number| {
            roles.push(Box::new(share_consumer::ShareConsumer::new(number, env)))
        });
    }
    if env.plan.changes_voters {
        roles.push(Box::new(voter_admin::VoterAdmin::default()));
    }
    if env.plan.has_mover {
        roles.push(Box::new(mover::Mover::default()));
    }
    if env.plan.source_mishap.is_some() {
        roles.push(Box::new(link_operator::LinkOperator::new(env)));
    }
    if env.plan.recreates_topic {
        roles.push(Box::new(recreator::Recreator::default()));
    }
    if env.plan.workload != Workload::Liveness && env.rng.u8(..4) == 0 {
        roles.push(Box::new(inspector::Inspector::default()));
    }
    for partition in 0..if has_transactions { 1 } else { env.plan.partitions } {
        if env.plan.workload == Workload::Liveness {
            roles.push(Box::new(producer::Producer::new(partition, true, env)));
            roles.extend((partition == 0).then(|| Box::new(consumer::Consumer::new(0, env)) as _));
            continue;
        }
        let has_second_pair = partition == 0 && env.rng.bool();
        for _ in 0..=usize::from(has_second_pair) {
            roles.push(Box::new(producer::Producer::new(partition, true, env)));
            roles.push(Box::new(consumer::Consumer::new(partition, env)));
        }
        if env.plan.compacts || env.rng.bool() {
            roles.push(Box::new(producer::Producer::new(partition, false, env)));
        }
    }
    let clients = roles.into_iter().enumerate().map(|(index, role)| {
        let (me, leaders) = (Actor::Client(index), (None, LeaderEpoch::NONE));
        env.clock.wake(me, 100);
        let (connection, leaders) = (Connection::new(me, env), vec![leaders; env.plan.partitions]);
        Client { network: NetworkClient { connection, leaders, refresh_at: None }, role }
    });
    clients.collect()
}

impl NetworkClient {
    fn back_off(&mut self, env: &mut Environment) {
        let longest_ms = if env.plan.workload == Workload::Liveness { 50 } else { 200 };
        self.refresh_at.get_or_insert(env.clock.now + env.rng.u64(5..longest_ms));
    }

    /// Returns the partition's leader, or backs off if the partition has none.
    fn leader(&mut self, partition: usize, env: &mut Environment) -> Option<usize> {
        let leader = self.leaders[partition].0;
        if leader.is_none() {
            self.back_off(env);
        }
        leader
    }

    fn refresh_metadata(&mut self, env: &mut Environment) {
        let topic = MetadataRequestTopic::default().with_name(Some(topic_name()));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_allow_auto_topic_creation(false);
        let any = env.any_broker();
        let stays = |node: &usize| env.rng.u8(..4) > 0 && env.shunned != Some(*node);
        let node = self.connection.node().filter(stays).unwrap_or(any);
        self.connection.send(node, &request, METADATA_VERSION, env);
    }

    fn update_metadata(&mut self, reply: Reply) {
        let response = reply.decode::<MetadataRequest>();
        for partition in response
            .topics
            .iter()
            .filter(|it| it.name == Some(topic_name()))
            .flat_map(|topic| &topic.partitions)
        {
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

    pub fn turn(&mut self, env: &mut Environment) -> CheckResult {
        let Self { network, role } = self;
        while let Some(polled) = network.connection.poll(env) {
            match polled {
                Polled::Reply(reply) if reply.is::<MetadataRequest>() => {
                    network.update_metadata(reply);
                    role.forget_in_flight(env);
                }
                Polled::Reply(reply) => role.handle_reply(reply, network, env)?,
                Polled::Disconnected => {
                    network.refresh_at = None;
                    network.back_off(env);
                }
            }
        }
        let mut next =
            if network.refresh_at.is_none() { role.send_due(network, env) } else { Millis::MAX };
        match network.refresh_at.filter(|_| network.connection.is_idle()) {
            Some(due) if due <= env.clock.now => network.refresh_metadata(env),
            Some(due) => next = due,
            None => {}
        }
        env.clock.wake(network.connection.owner, next.min(network.connection.deadline()));
        Ok(())
    }
}
