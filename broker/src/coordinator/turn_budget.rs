//! Bounds the work that a shard's coordinators do in one turn, so that its partitions are not held
//! up. Work that does not fit waits for a later turn.

use penstock_coordinator::work::Work;
use penstock_core::Millis;

const WORK_PER_TURN: Work = 2000;
/// The work of sending a reply or a marker.
pub(super) const SEND_WORK: Work = 8;

#[derive(Default)]
pub(super) struct TurnBudget {
    spent: Work,
    /// The time of the turn that began to spend. A turn sees only one time.
    since_ms: Millis,
}

impl TurnBudget {
    /// Starts afresh if the clock has moved. Turns within one millisecond share a budget.
    pub fn renew(&mut self, now_ms: Millis) {
        if self.since_ms != now_ms {
            *self = Self { spent: 0, since_ms: now_ms };
        }
    }

    pub fn spend(&mut self, work: Work) {
        self.spent += work;
    }

    pub fn has_room(&self) -> bool {
        self.spent < WORK_PER_TURN
    }
}
