//! The steps that a transactional producer plans for one transaction.

use std::collections::VecDeque;

use crate::environment::Environment;
use crate::plan::pick;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// InitProducerId, which bumps the producer's epoch or fences the id's current owner.
    Init,
    Add(Vec<usize>),
    /// Some batches to one partition, all in flight at once.
    Write(usize),
    AddOffsets,
    CommitOffsets,
    /// Commits or aborts.
    End(bool),
    /// A batch that is in no transaction, and whether it may yet slip in ahead of a commit marker.
    StrayWrite(usize, bool),
    Die,
}

/// Draws the steps of one transaction. After the faults, every transaction is meant to commit.
pub fn draw(misbehaves: bool, is_v2: bool, env: &mut Environment) -> VecDeque<Step> {
    let (faults_are_over, rng) = (env.faults_are_over(), &mut env.rng);
    let mut added: Vec<_> = (0..env.plan.partitions).collect();
    rng.shuffle(&mut added);
    let others = added.split_off(rng.usize(1..=added.len()));
    let mut steps = VecDeque::new();
    for together in added.chunks(pick(rng, &[1, added.len()])) {
        steps.push_back(Step::Add(together.into()));
        steps.extend(together.iter().copied().map(Step::Write));
    }
    if rng.u8(..4) == 0 {
        steps.push_back(Step::Write(added[0]));
    }
    if rng.bool() {
        steps.extend([Step::AddOffsets, Step::CommitOffsets]);
    }
    let commits = faults_are_over || rng.u8(..3) > 0;
    steps.push_back(Step::End(commits));
    if misbehaves {
        match others.first().filter(|_| !is_v2 && rng.bool()) {
            Some(other) => steps.insert(rng.usize(..=steps.len()), Step::StrayWrite(*other, false)),
            None => steps.push_back(Step::StrayWrite(added[0], commits)),
        }
        // In the first protocol, a partition could not tell the stray batch from the first of the
        // epoch's next transaction.
        steps.push_back(Step::Init);
    }
    steps.retain(|step| !(is_v2 && matches!(step, Step::Add(_) | Step::AddOffsets | Step::Init)));
    if !faults_are_over && rng.u8(..10) == 0 {
        steps.truncate(rng.usize(1..steps.len()));
        steps.push_back(Step::Die);
    }
    steps
}
