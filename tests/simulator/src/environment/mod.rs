//! The environment that nodes and clients share: the clock, the network, the random number
//! generator and the checkers.

mod clock;
mod event;
mod late_requests;
mod network;
mod source;

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use penstock_core::Millis;
use penstock_remote::MemoryBucket;

use crate::Totals;
use crate::check::{Checks, Flip};
use crate::plan::{Plan, Workload};
use clock::Clock;
pub use event::{DiskWork, Envelope, Event};
pub use late_requests::{LATE_SENDER, is_rpc};
use network::Network;
pub use network::{HOSTS, Packet, Socket};
pub use source::{SOURCE_CLUSTER, SimulatedSource, SourceLog};

const SPIKE_MS: Millis = 120;
const FIRST_WALL_MS: i64 = 1_750_000_000_000;

pub struct Environment {
    pub plan: Plan,
    pub rng: Rng,
    pub clock: Clock,
    pub network: Network,
    pub bucket: Arc<MemoryBucket>,
    pub source: SimulatedSource,
    pub checks: Checks,
    pub totals: Totals,
    /// When the last fault ends, or `Millis::MAX` while more faults may come.
    pub faults_end_at: Millis,
    /// The number of transactional producers that have more to do.
    pub busy_txn_producers: usize,
    /// The flipped bits that their nodes may not have repaired yet.
    pub flips: Vec<Flip>,
    /// The changes that a fault has asked the admin client for, each with its earliest time.
    pub errands: VecDeque<(Millis, Errand)>,
    /// A node that clients do not ask for metadata, since it cannot answer.
    pub shunned: Option<usize>,
}

/// A change to a partition of the test topic.
pub enum Errand {
    Reassign(usize, Vec<usize>),
    /// Deletes every committed record.
    Empty(usize),
}

impl Environment {
    pub fn new(seed: u64, workload: Workload) -> Self {
        // Neighbouring seeds would otherwise start from neighbouring states.
        let mut rng = Rng::with_seed(seed).fork();
        let plan = Plan::new(workload, &mut rng);
        let (clock, checks) = (Clock::new(), Checks::new(&plan));
        let (network, totals) = Default::default();
        Self {
            plan,
            rng,
            clock,
            network,
            bucket: Arc::default(),
            source: SimulatedSource::default(),
            checks,
            totals,
            faults_end_at: Millis::MAX,
            busy_txn_producers: 0,
            flips: Vec::new(),
            errands: VecDeque::new(),
            shunned: None,
        }
    }

    pub fn faults_are_over(&self) -> bool {
        self.clock.now >= self.faults_end_at
    }

    /// Whether the share group has yet to get its settings. The topic is created after that, so that
    /// every leader knows them.
    pub fn awaits_share_settings(&self) -> bool {
        self.plan.delivery_limit.is_some() && self.checks.newest.group_overrides.is_empty()
    }

    /// Draws the bucket's next faults: an outage, or single requests that fail or damage what they read.
    pub fn trouble_bucket(&mut self) {
        let (is_over, rng, mut bucket) =
            (self.faults_are_over(), &mut self.rng, self.bucket.contents());
        bucket.is_down = !is_over && rng.u8(..12) < if bucket.is_down { 9 } else { 1 };
        bucket.faults =
            if is_over || rng.bool() { 0 } else { rng.u128(..) & rng.u128(..) & rng.u128(..) };
    }

    pub fn wall_ms(&self) -> i64 {
        FIRST_WALL_MS + self.clock.now as i64
    }

    /// Picks a broker to ask for metadata or for a coordinator.
    pub fn any_broker(&mut self) -> usize {
        loop {
            let node = self.rng.usize(self.plan.brokers.clone());
            if Some(node) != self.shunned {
                return node;
            }
        }
    }

    /// Draws a delay of up to `usual_ms`, or occasionally a far longer one.
    pub fn delay(&mut self, usual_ms: Millis) -> Millis {
        let spikes = !self.faults_are_over() && self.rng.u32(..self.plan.spike_odds) == 0;
        self.rng.u64(..=if spikes { SPIKE_MS } else { usual_ms })
    }
}
