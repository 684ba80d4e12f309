//! What a transactional producer sets out to do in one transaction.

use std::collections::VecDeque;

use crate::plan::pick;
use crate::stage::Stage;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Raises the epoch that it has, or takes the id from whoever has it.
    Init,
    Add(Vec<usize>),
    /// Some batches to one partition, all in flight at once.
    Write(usize),
    AddOffsets,
    CommitOffsets,
    /// Commits or aborts.
    End(bool),
    /// A batch that is in no transaction, and whether it may yet slip in ahead of a commit marker.
    Trespass(usize, bool),
    Die,
}

/// Once it is calm every transaction is meant to commit.
pub fn draw(is_rogue: bool, stage: &mut Stage) -> VecDeque<Step> {
    let (is_calm, rng) = (stage.is_calm(), &mut stage.rng);
    let mut added: Vec<_> = (0..stage.plan.partitions).collect();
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
    let commits = is_calm || rng.u8(..3) > 0;
    steps.push_back(Step::End(commits));
    if is_rogue {
        match others.first().filter(|_| rng.bool()) {
            Some(other) => steps.insert(rng.usize(..=steps.len()), Step::Trespass(*other, false)),
            None => steps.push_back(Step::Trespass(added[0], commits)),
        }
        // A partition could not tell that batch from the first of the epoch's next transaction.
        steps.push_back(Step::Init);
    }
    if !is_calm && rng.u8(..10) == 0 {
        steps.truncate(rng.usize(1..steps.len()));
        steps.push_back(Step::Die);
    }
    steps
}
