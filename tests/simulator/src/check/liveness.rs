//! Checks that one sick part holds up nothing else. A partition with a healthy majority keeps
//! acknowledging: at its usual pace if it has no replica on the sick part, and after a failover if it
//! has. The same holds for the heartbeats of a group that commits nothing. A node with a hung disk
//! goes on learning of metadata changes.

use std::collections::BTreeMap;

use penstock_core::Millis;

use super::{CheckResult, Checker};

/// The longest gaps between two answers, which include the client's own pauses.
const UNDISTURBED_MS: Millis = 300;
/// The slowest failover is that of an active controller whose disk hangs: its session times out, it
/// hands over, its successor waits a session too, and then the client's request times out.
const RECOVERY_MS: Millis = 2100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Partition(usize),
    QuietGroup,
    /// A node, which counts as served whenever it has the newest metadata.
    Metadata(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Expectation {
    Undisturbed,
    Recovers,
}

#[derive(Default)]
pub struct Liveness {
    served_at: BTreeMap<Subject, Millis>,
    /// What is expected of each subject during the present ailment, and since when.
    expected: Vec<(Subject, Expectation, Millis)>,
    /// A partition whose producer sends nothing until that time.
    pub idle: Option<(usize, Millis)>,
}

impl Liveness {
    pub fn served(&mut self, subject: Subject, now: Millis) {
        self.served_at.insert(subject, now);
    }

    pub fn expect(&mut self, subject: Subject, expectation: Expectation, now: Millis) {
        self.expected.push((subject, expectation, now));
    }

    /// Drops all expectations, and returns true if there were any.
    pub fn relax(&mut self) -> bool {
        !std::mem::take(&mut self.expected).is_empty()
    }

    pub fn is_everything_served(&self, now: Millis) -> bool {
        self.served_at.contains_key(&Subject::QuietGroup)
            && self.served_at.values().all(|at| now - at < UNDISTURBED_MS / 2)
    }

    pub fn check(&self, now: Millis) -> CheckResult {
        for &(subject, expectation, since) in &self.expected {
            let limit_ms = match expectation {
                Expectation::Undisturbed => UNDISTURBED_MS,
                Expectation::Recovers => RECOVERY_MS,
            };
            let last = self.served_at.get(&subject).map_or(since, |at| since.max(*at));
            if now > last + limit_ms {
                return Checker::Liveness.fails(format!(
                    "{subject:?} has had no answer from {last} to {now} ms, and is to be {expectation:?}"
                ));
            }
        }
        Ok(())
    }
}
