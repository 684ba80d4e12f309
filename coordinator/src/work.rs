//! Estimates of CPU time, by which a coordinator splits long tasks into pieces. They are counted
//! from sizes and never timed, so that a simulation repeats exactly.

/// An amount of CPU time, in units of about a microsecond.
pub type Work = usize;

/// The work after which a long task on a shard pauses, or moves to a worker thread.
pub(crate) const PIECE: Work = 1000;
/// The work after which a job on a worker thread pauses, so that other jobs get their turn.
pub const JOB_PIECE: Work = 10_000;

/// The work of encoding or copying this many bytes.
pub fn for_bytes(bytes: usize) -> Work {
    bytes / 256
}

/// The work of a pass that only looks at each of this many items.
pub(crate) fn for_scan(items: usize) -> Work {
    items / 32
}

/// The work that a task may still do before it pauses.
pub(crate) struct Budget {
    left: Work,
    /// Whether a step may cost more than is left. A worker thread allows that, so that a job makes
    /// progress however large its steps are.
    may_overrun: bool,
}

impl Budget {
    pub fn on_shard(work: Work) -> Self {
        Self { left: work, may_overrun: false }
    }

    pub fn on_worker() -> Self {
        Self { left: JOB_PIECE, may_overrun: true }
    }

    pub fn left(&self) -> Work {
        self.left
    }

    pub fn allows(&self, work: Work) -> bool {
        work <= self.left || (self.may_overrun && self.left > 0)
    }

    /// Pays for a step. Returns `None`, and pays nothing, if the task must pause before the step.
    pub fn spend(&mut self, work: Work) -> Option<()> {
        self.allows(work).then(|| self.left = self.left.saturating_sub(work))
    }
}
