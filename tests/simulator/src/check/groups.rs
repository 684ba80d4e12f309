//! Checks a consumer group by its commits. A member reads a partition's offset when it gets the
//! partition, and then commits one more each time. So an offset that is acknowledged twice shows two
//! owners, and one that is read back lower shows a lost commit.

use std::collections::{BTreeMap, BTreeSet};

use super::{CheckResult, Checker};

#[derive(Default)]
pub struct Groups {
    acknowledged: BTreeSet<(i32, i64)>,
    /// The partitions that each member believes it owns.
    pub owned: BTreeMap<usize, Vec<i32>>,
}

impl Groups {
    /// The lowest offset that a fetch sent now may return.
    pub fn floor(&self, partition: i32) -> i64 {
        self.acknowledged
            .range((partition, 0)..(partition + 1, 0))
            .next_back()
            .map_or(-1, |it| it.1)
    }

    pub fn committed(&mut self, partition: i32, offset: i64) -> CheckResult {
        match self.acknowledged.insert((partition, offset)) {
            true => Ok(()),
            false => Checker::Groups
                .fails(format!("two members committed offset {offset} of partition {partition}")),
        }
    }

    /// Describes what is wrong if the partitions do not have one owner each.
    pub fn unsettled(&self, partitions: usize) -> Option<String> {
        let mut all: Vec<_> = self.owned.values().flatten().copied().collect();
        all.sort_unstable();
        (!all.into_iter().eq(0..partitions as i32))
            .then(|| format!("the members own {:?}", self.owned))
    }
}

pub fn fetched(partition: i32, offset: i64, floor: i64) -> CheckResult {
    match offset >= floor {
        true => Ok(()),
        false => Checker::Groups.fails(format!(
            "the offset of partition {partition} went back from {floor} to {offset}"
        )),
    }
}
