//! What nodes and clients all act on: the clock, the network, the dice and the checkers.

use fastrand::Rng;
use penstock_core::Millis;

use crate::Totals;
use crate::agenda::Agenda;
use crate::check::Checks;
use crate::flips::Flip;
use crate::network::Network;
use crate::plan::{Plan, Workload};

const SPIKE_MS: Millis = 120;
const FIRST_WALL_MS: i64 = 1_750_000_000_000;

pub struct Stage {
    pub plan: Plan,
    pub rng: Rng,
    pub agenda: Agenda,
    pub network: Network,
    pub checks: Checks,
    pub totals: Totals,
    /// When the last fault will have ended. It is not known while more may come.
    pub calm_at: Millis,
    /// The transactional producers that have more to do.
    pub busy_transactors: usize,
    /// Those whose nodes may not have got over them yet.
    pub flips: Vec<Flip>,
}

impl Stage {
    pub fn new(seed: u64, workload: Workload) -> Self {
        // Neighbouring seeds would otherwise start from neighbouring states.
        let mut rng = Rng::with_seed(seed).fork();
        let plan = Plan::new(workload, &mut rng);
        let (agenda, checks) = (Agenda::new(), Checks::new(&plan));
        let (network, totals) = Default::default();
        Self {
            plan,
            rng,
            agenda,
            network,
            checks,
            totals,
            calm_at: Millis::MAX,
            busy_transactors: 0,
            flips: Vec::new(),
        }
    }

    pub fn is_calm(&self) -> bool {
        self.agenda.now >= self.calm_at
    }

    pub fn wall_ms(&self) -> i64 {
        FIRST_WALL_MS + self.agenda.now as i64
    }

    /// Up to `usual_ms`, and now and then far more.
    pub fn delay(&mut self, usual_ms: Millis) -> Millis {
        let spikes = !self.is_calm() && self.rng.u32(..self.plan.spike_odds) == 0;
        self.rng.u64(..=if spikes { SPIKE_MS } else { usual_ms })
    }
}
