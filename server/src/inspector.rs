//! A running node, as a thread outside it sees it. A shard is asked through its mailbox and answers
//! between two requests, so monitoring never holds a shard up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use nix::time::ClockId;
use penstock_broker::metrics::Counts;
use penstock_broker::{Node, NodeStatus, PartitionStats, Shard};
use penstock_core::PartitionId;
use penstock_security::sasl::Dialect;
use penstock_security::{Dialer, Expiry};

use crate::shared::{ShardEnvelope, Shared};

/// How long a shard gets to answer.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The limit on unanswered questions, so that they cannot fill the mailbox of a shard that is
/// stuck.
const MAX_UNANSWERED: usize = 16;
/// The partitions in one question, few enough to take a shard well under a millisecond.
const PARTITIONS_PER_QUESTION: usize = 500;

#[derive(Clone)]
pub struct Inspector {
    shared: Arc<Shared>,
    cpus: Arc<[Option<usize>]>,
    unanswered: Arc<[AtomicUsize]>,
}

#[derive(Clone, Debug, Default)]
pub struct ShardSample {
    pub counts: Counts,
    pub connections: usize,
    pub replicas: usize,
    /// Each replica that has damage, with how many offsets are damaged.
    pub damage: Vec<(PartitionId, i64)>,
    /// The CPU time of the shard's thread, in user space and in the kernel.
    pub cpu_time: Duration,
}

/// The CPU time of the calling thread.
pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

struct PendingAnswer<T>(Option<Arc<ArrayQueue<T>>>);

impl<T> PendingAnswer<T> {
    fn wait(self, deadline: Instant) -> Option<T> {
        let slot = self.0?;
        while slot.is_empty() {
            std::thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
        }
        slot.pop()
    }
}

impl Inspector {
    pub(super) fn new(shared: Arc<Shared>, cpus: &[Option<usize>]) -> Self {
        let unanswered = cpus.iter().map(|_| AtomicUsize::new(0)).collect();
        Self { shared, cpus: cpus.into(), unanswered }
    }

    pub fn uses_epoll(&self) -> bool {
        self.shared.io.uses_epoll()
    }

    pub fn certificate_expiries(&self) -> BTreeSet<Expiry> {
        self.shared.certificates.expiries()
    }

    pub fn node(&self) -> &Node {
        &self.shared.node
    }

    /// How this node connects to brokers.
    pub fn dialer(&self) -> Dialer {
        self.shared.certificates.dialer(Dialect::Broker)
    }

    pub fn tls_config(&self, listener: usize) -> Option<Arc<rustls::ServerConfig>> {
        self.shared.certificates.served(listener)
    }

    /// The principal of a TLS client of a listener. `None` leaves the principal to SASL.
    pub fn principal(
        &self,
        listener: usize,
        certificate: Option<&[u8]>,
    ) -> Option<Result<String, String>> {
        self.shared.certificates.principal(
            listener,
            certificate.map(Vec::from),
            &self.node().config,
        )
    }

    /// Each shard's CPU.
    pub fn cpus(&self) -> &[Option<usize>] {
        &self.cpus
    }

    pub fn steady_ms(&self) -> u64 {
        self.shared.now(Instant::now()).steady_ms
    }

    pub fn uptime(&self) -> Duration {
        self.shared.started.elapsed()
    }

    pub fn uptime_ms(&self) -> i64 {
        self.uptime().as_millis() as i64
    }

    /// The node's status, and its age. The control thread renews it at least once in a broker
    /// session.
    pub fn node_status(&self) -> (NodeStatus, Duration) {
        let (node_status, said) =
            self.shared.status.lock().expect("a panic ends the process").clone();
        (node_status, said.elapsed())
    }

    fn ask<T: Send + 'static>(
        &self,
        shard: usize,
        question: impl FnOnce(&Shard) -> T + Send + 'static,
    ) -> PendingAnswer<T> {
        let slot = Arc::new(ArrayQueue::new(1));
        let (answer, unanswered, caller) =
            (slot.clone(), self.unanswered.clone(), std::thread::current());
        let inspect = move |inspected: &Shard| {
            answer.force_push(question(inspected));
            unanswered[shard].fetch_sub(1, Relaxed);
            caller.unpark();
        };
        let envelope = ShardEnvelope::Inspect(Box::new(inspect));
        if self.unanswered[shard].fetch_add(1, Relaxed) < MAX_UNANSWERED
            && self.shared.shards[shard].try_post(envelope).is_ok()
        {
            return PendingAnswer(Some(slot));
        }
        self.unanswered[shard].fetch_sub(1, Relaxed);
        PendingAnswer(None)
    }

    /// A sample of each shard, with `None` for a shard that did not answer in time.
    pub fn samples(&self) -> Vec<Option<ShardSample>> {
        let sample = |shard: &Shard| ShardSample {
            counts: shard.counts().clone(),
            connections: shard.connection_count(),
            replicas: shard.replica_count(),
            damage: shard.damage(),
            cpu_time: thread_cpu_time(),
        };
        let answers: Vec<_> = (0..self.cpus.len()).map(|shard| self.ask(shard, sample)).collect();
        let deadline = Instant::now() + TIMEOUT;
        answers.into_iter().map(|answer| answer.wait(deadline)).collect()
    }

    /// This node's open logs, in no order. Fails with a shard that did not answer in time.
    pub fn partition_stats(&self) -> Result<Vec<PartitionStats>, usize> {
        let (mut owned, mut partition_stats) = (vec![Vec::new(); self.cpus.len()], Vec::new());
        for topic in self.node_status().0.view.by_id.values() {
            let routes = topic.topic.iter().filter_map(|(id, _)| topic.route(id.index).ok());
            routes.for_each(|route| owned[usize::from(route.shard)].push(route.partition));
        }
        for (shard, ids) in owned.iter().enumerate() {
            for ids in ids.chunks(PARTITIONS_PER_QUESTION).map(<[_]>::to_vec) {
                let answer = self.ask(shard, move |shard| shard.partition_stats(&ids));
                partition_stats.extend(answer.wait(Instant::now() + TIMEOUT).ok_or(shard)?);
            }
        }
        Ok(partition_stats)
    }
}
