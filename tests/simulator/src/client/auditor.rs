//! A client that fetches stable offsets while transactions run. Afterwards it queries every id,
//! group, partition and replica in rounds, until one whole round finds nothing left open.

use std::collections::VecDeque;

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeTransactionsRequest, FindCoordinatorRequest,
    OffsetFetchRequest,
};
use penstock_core::{ErrorCode, Millis, Offset};

use super::connection::Reply;
use super::coordinators::{Coordinators, Key};
use super::{NetworkClient, Role, read_committed, topic_name};
use crate::check::completion::{self, LastMarkers};
use crate::check::{CheckResult, offsets};
use crate::environment::Environment;
use crate::plan::TRANSACTIONAL_IDS;

/// The wait for requests that were in transit when the faults stopped.
const GRACE_MS: Millis = 300;

#[derive(Default)]
pub struct Auditor {
    coordinators: Coordinators,
    queries: VecDeque<Query>,
    /// The queries belong to a round of the audit.
    is_auditing: bool,
    is_satisfied: bool,
    next_at: Millis,
    /// The lowest offset that the pending OffsetFetch may return.
    floor: i64,
    /// The last markers that the replicas of the current partition have reported.
    markers: Option<LastMarkers>,
}

#[derive(Clone, Copy)]
enum Query {
    State(usize),
    Offsets(usize),
    LastStable(usize),
    /// The producers of a partition, on a node.
    Producers(usize, usize),
    /// The records of a partition on a node, from an offset to the end. Every replica is read,
    /// because each keeps its own index of aborted transactions.
    Records(usize, usize, Offset),
}

impl Auditor {
    fn plan_round(&mut self, env: &Environment) {
        self.is_auditing = true;
        self.queries.extend((0..TRANSACTIONAL_IDS).map(Query::State));
        self.queries.extend((0..TRANSACTIONAL_IDS).map(Query::Offsets));
        for index in 0..env.plan.partitions {
            self.queries.push_back(Query::LastStable(index));
            for node in &env.checks.partition(index).expect("the topic exists").replicas {
                self.queries.push_back(Query::Producers(index, node.0 as usize));
                self.queries.push_back(Query::Records(index, node.0 as usize, Offset(0)));
            }
        }
    }

    fn send_query(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Option<()> {
        match self.queries[0] {
            Query::State(id) => {
                let node = self.coordinators.find(Key::Id(id), network, env)?;
                let request = DescribeTransactionsRequest::default();
                network.connection.send(
                    node,
                    &request.with_transactional_ids(vec![Key::Id(id).name()]),
                    0,
                    env,
                );
            }
            Query::Offsets(id) => {
                let node = self.coordinators.find(Key::Group(id), network, env)?;
                self.floor = offsets::floor(&env.checks.transactions, id);
                let topic = OffsetFetchRequestTopic::default()
                    .with_name(topic_name())
                    .with_partition_indexes((0..env.plan.partitions as i32).collect());
                let request = OffsetFetchRequest::default()
                    .with_group_id(Key::Group(id).name())
                    .with_topics(Some(vec![topic]))
                    .with_require_stable(true);
                network.connection.send(node, &request, 7, env);
            }
            Query::LastStable(index) => {
                let leader = network.leader(index, env)?;
                self.markers = None;
                network.connection.send(
                    leader,
                    &read_committed::fetch(index, Offset(0), 0),
                    10,
                    env,
                );
            }
            Query::Producers(index, node) => {
                let topic = TopicRequest::default()
                    .with_name(topic_name())
                    .with_partition_indexes(vec![index as i32]);
                let request = DescribeProducersRequest::default().with_topics(vec![topic]);
                network.connection.send(node, &request, 0, env);
            }
            Query::Records(index, node, offset) => {
                let request = read_committed::fetch(index, offset, 1 << 20).with_min_bytes(0);
                network.connection.send(node, &request, 11, env);
            }
        }
        Some(())
    }

    /// Fails if a guarantee is broken. Otherwise returns the finding, or `None` on an error
    /// response.
    fn check_reply(
        &mut self,
        query: Query,
        reply: Reply,
        env: &mut Environment,
    ) -> CheckResult<Option<CheckResult>> {
        Ok(match query {
            Query::State(id) => {
                let found = &reply.decode::<DescribeTransactionsRequest>().transaction_states[0];
                (found.error_code == 0).then(|| completion::is_idle(id, &found.transaction_state))
            }
            Query::Offsets(id) => {
                let response = reply.decode::<OffsetFetchRequest>();
                if response.error_code != 0 {
                    return Ok(None);
                }
                let parts = &response.topics[0].partitions;
                if parts.iter().all(|it| it.error_code == ErrorCode::UnstableOffsetCommit as i16) {
                    env.totals.add("offset fetches told to wait", 1);
                    return Ok(Some(completion::unstable_offsets(id)));
                }
                let found: Vec<_> = parts.iter().map(|it| it.committed_offset).collect();
                tracing::info!("the stable offsets of id {id} are {found:?}");
                offsets::fetched(&mut env.checks.transactions, id, &found, self.floor)?;
                env.totals.add("stable offsets fetched", (found[0] >= 0).into());
                env.checks.last_offsets.insert(id, found[0]);
                Some(Ok(()))
            }
            Query::LastStable(index) => {
                let part = read_committed::fetched(reply);
                (part.error_code == 0 && part.high_watermark >= 0).then(|| {
                    completion::is_stable(index, part.last_stable_offset, part.high_watermark)
                })
            }
            Query::Producers(index, node) => {
                let found = &reply.decode::<DescribeProducersRequest>().topics[0].partitions[0];
                (found.error_code == 0).then(|| {
                    completion::agrees((index, node), &found.active_producers, &mut self.markers)
                })
            }
            Query::Records(index, node, mut offset) => {
                let part = read_committed::fetched(reply);
                if part.error_code != 0 {
                    return Ok(None);
                }
                let end = part.last_stable_offset;
                read_committed::filter(part, &mut offset, env)?;
                if offset.0 < end {
                    self.queries.push_front(Query::Records(index, node, offset));
                }
                Some(Ok(()))
            }
        })
    }
}

impl Role for Auditor {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() || self.is_satisfied {
            return Millis::MAX;
        }
        let now = env.clock.now;
        if now < self.next_at {
            return self.next_at;
        }
        if self.queries.is_empty() {
            if env.busy_txn_producers == 0 && now >= env.faults_end_at.saturating_add(GRACE_MS) {
                self.plan_round(env);
            } else {
                self.queries.push_back(Query::Offsets(env.rng.usize(..TRANSACTIONAL_IDS)));
            }
        }
        self.send_query(network, env);
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        if reply.is::<FindCoordinatorRequest>() {
            self.coordinators.handle_reply(reply, network, env);
            return Ok(());
        }
        let query = self.queries.pop_front().expect("a response has a request");
        match self.check_reply(query, reply, env)? {
            None => network.back_off(env),
            Some(_) if !self.is_auditing => self.next_at = env.clock.now + env.rng.u64(..80),
            Some(Ok(())) if !self.queries.is_empty() => {}
            Some(finding) => {
                self.is_satisfied = finding.is_ok();
                env.checks.left_open = finding.err();
                self.queries.clear();
                self.next_at = env.clock.now + 200;
            }
        }
        Ok(())
    }

    fn forget_in_flight(&mut self, _: &mut Environment) {
        self.coordinators.forget();
        self.queries.clear();
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        (!self.is_satisfied).then(|| "the audit of transactions is not done".into())
    }
}
