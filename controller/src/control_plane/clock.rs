//! A clock that stops while the process is paused. Other nodes' timeouts run on this clock, so a
//! node that was frozen or starved does not time its peers out when it wakes.

use penstock_core::{Millis, Now};

/// A wake-up that is later than this after its deadline counts as a pause.
const SLACK_MS: Millis = 100;

#[derive(Clone, Copy)]
pub(super) struct Time {
    pub steady_ms: Millis,
    /// The steady clock minus this node's pauses.
    pub awake_ms: Millis,
}

#[derive(Default)]
pub(super) struct Clock {
    paused_ms: Millis,
    /// When the node is next due to run, in awake time.
    due_ms: Option<Millis>,
}

impl Clock {
    pub fn read(&mut self, now: Now) -> Time {
        if let Some(due_ms) = self.due_ms {
            let late_ms = (now.steady_ms - self.paused_ms).saturating_sub(due_ms);
            self.paused_ms += late_ms.saturating_sub(SLACK_MS);
        }
        Time { steady_ms: now.steady_ms, awake_ms: now.steady_ms - self.paused_ms }
    }

    /// Sets the next deadline in awake time, and returns it on the steady clock.
    pub fn wake_at(&mut self, awake_ms: Option<Millis>, time: Time) -> Option<Millis> {
        self.due_ms = awake_ms.map(|at| at.max(time.awake_ms));
        self.due_ms.map(|at| at.saturating_add(self.paused_ms))
    }
}
