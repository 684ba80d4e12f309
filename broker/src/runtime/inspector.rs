//! A running node, as a thread outside it sees it. Shards are asked by letter and answer between
//! two requests, so nobody who looks can hold one up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use nix::time::ClockId;
use penstock_core::PartitionId;
use penstock_security::Dialer;
use penstock_security::sasl::Dialect;

use super::Shared;
use super::shard_thread::ShardLetter;
use crate::message::Content;
use crate::metrics::Counts;
use crate::{Message, Node, Outline, Shard, Standing};

/// How long a shard gets to answer.
const PATIENCE: Duration = Duration::from_secs(1);
/// So that questions cannot fill the mailbox of a shard that is stuck.
const MAX_UNANSWERED: usize = 16;
/// So that a question takes a shard well under a millisecond.
const PARTITIONS_PER_QUESTION: usize = 500;

#[derive(Clone)]
pub struct Inspector {
    shared: Arc<Shared>,
    cpus: Arc<[usize]>,
    unanswered: Arc<[AtomicUsize]>,
}

#[derive(Clone, Debug, Default)]
pub struct ShardSample {
    pub counts: Counts,
    pub connections: usize,
    pub replicas: usize,
    /// Each replica that has damage, with how many offsets are damaged.
    pub damage: Vec<(PartitionId, i64)>,
    /// Of its thread, in user space and in the kernel.
    pub cpu_time: Duration,
}

struct Answer<T>(Option<Arc<ArrayQueue<T>>>);

impl<T> Answer<T> {
    fn wait(self, deadline: Instant) -> Option<T> {
        let slot = self.0?;
        while slot.is_empty() {
            std::thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
        }
        slot.pop()
    }
}

impl Inspector {
    pub(super) fn new(shared: Arc<Shared>, cpus: &[usize]) -> Self {
        let unanswered = cpus.iter().map(|_| AtomicUsize::new(0)).collect();
        Self { shared, cpus: cpus.into(), unanswered }
    }

    pub fn node(&self) -> &Node {
        &self.shared.node
    }

    /// As this node connects to brokers.
    pub fn dialer(&self) -> Dialer {
        self.shared.keys.dialer(Dialect::Broker)
    }

    /// Each shard's.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    pub fn uptime(&self) -> Duration {
        self.shared.started.elapsed()
    }

    /// With how long ago the control thread said so, which it does at least once a session.
    pub fn standing(&self) -> (Standing, Duration) {
        let (standing, said) =
            self.shared.standing.lock().expect("a panic ends the process").clone();
        (standing, said.elapsed())
    }

    fn ask<T: Send + 'static>(
        &self,
        shard: usize,
        question: impl FnOnce(&Shard) -> T + Send + 'static,
    ) -> Answer<T> {
        let slot = Arc::new(ArrayQueue::new(1));
        let (answer, unanswered, asker) =
            (slot.clone(), self.unanswered.clone(), std::thread::current());
        let visit = move |visited: &Shard| {
            answer.force_push(question(visited));
            unanswered[shard].fetch_sub(1, Relaxed);
            asker.unpark();
        };
        let letter = ShardLetter::One(Message(Content::Visit(Box::new(visit))));
        if self.unanswered[shard].fetch_add(1, Relaxed) < MAX_UNANSWERED
            && self.shared.shards[shard].try_post(letter).is_ok()
        {
            return Answer(Some(slot));
        }
        self.unanswered[shard].fetch_sub(1, Relaxed);
        Answer(None)
    }

    /// By shard, with `None` for one that did not answer in time.
    pub fn samples(&self) -> Vec<Option<ShardSample>> {
        let sample = |shard: &Shard| ShardSample {
            counts: shard.counts().clone(),
            connections: shard.client_count(),
            replicas: shard.replica_count(),
            damage: shard.damage(),
            cpu_time: ClockId::CLOCK_THREAD_CPUTIME_ID
                .now()
                .map(Duration::from)
                .unwrap_or_default(),
        };
        let answers: Vec<_> = (0..self.cpus.len()).map(|shard| self.ask(shard, sample)).collect();
        let deadline = Instant::now() + PATIENCE;
        answers.into_iter().map(|answer| answer.wait(deadline)).collect()
    }

    /// This node's open logs, in no order. Fails with a shard that did not answer in time.
    pub fn outlines(&self) -> Result<Vec<Outline>, usize> {
        let (mut owned, mut outlines) = (vec![Vec::new(); self.cpus.len()], Vec::new());
        for topic in self.standing().0.view.by_id.values() {
            let routes = topic.topic.iter().filter_map(|(id, _)| topic.route(id.index).ok());
            routes.for_each(|route| owned[usize::from(route.shard)].push(route.partition));
        }
        for (shard, ids) in owned.iter().enumerate() {
            for ids in ids.chunks(PARTITIONS_PER_QUESTION).map(<[_]>::to_vec) {
                let answer = self.ask(shard, move |shard| shard.outlines(&ids));
                outlines.extend(answer.wait(Instant::now() + PATIENCE).ok_or(shard)?);
            }
        }
        Ok(outlines)
    }
}
