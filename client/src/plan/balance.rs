//! Balances replicas or preferred leaders by moving one partition at a time from a more loaded
//! broker to a less loaded one. Where racks or replica lists forbid a direct move, each broker in a
//! chain passes one partition on. Every step lowers the sum of the squared counts, so the loop
//! ends.

use std::collections::VecDeque;

use super::placement::{Cost, Placement, Role};

/// The most candidates compared for one step. Comparing all of a broker's partitions would take
/// minutes on a large cluster.
const CANDIDATES_COMPARED: usize = 500;

#[derive(Clone, Copy)]
struct Hop {
    slot: usize,
    from: usize,
    to: usize,
}

impl Placement<'_> {
    pub(super) fn balance(&mut self, role: Role, cost: Cost) {
        let mut open = self.open_brokers();
        let mut stuck = Vec::new();
        loop {
            open.sort_by_key(|&broker| self.count(role, broker));
            let Some(&source) = open.iter().rfind(|broker| !stuck.contains(*broker)) else {
                return;
            };
            let Some(chain) = self.chain(role, source, &open, cost) else {
                stuck.push(source);
                continue;
            };
            for Hop { slot, from, to } in chain {
                self.pass_role(role, slot, from, to);
            }
        }
    }

    /// The shortest chain of moves from `source` to a broker whose count is at least two lower.
    /// `open` has the least loaded broker first.
    fn chain(&self, role: Role, source: usize, open: &[usize], cost: Cost) -> Option<Vec<Hop>> {
        let is_short = |broker| self.count(role, broker) + 2 <= self.count(role, source);
        if !is_short(open[0]) {
            return None;
        }
        let mut unreached: Vec<_> = open.iter().copied().filter(|b| *b != source).collect();
        let mut queue = VecDeque::from([(source, Vec::new())]);
        while let Some((from, chain)) = queue.pop_front() {
            for to in std::mem::take(&mut unreached) {
                let Some(slot) = self.cheapest(role, from, to, &chain, cost) else {
                    unreached.push(to);
                    continue;
                };
                let longer = [&chain[..], &[Hop { slot, from, to }]].concat();
                if is_short(to) {
                    return Some(longer);
                }
                queue.push_back((to, longer));
            }
        }
        None
    }

    /// The cheapest partition to move. Ties go to the topic that is most uneven between the two
    /// brokers.
    fn cheapest(
        &self,
        role: Role,
        from: usize,
        to: usize,
        chain: &[Hop],
        cost: Cost,
    ) -> Option<usize> {
        let role_index = self.role_index(role);
        let held = &role_index.slots[from];
        // A large prime varies the starting point, so that every topic is considered.
        let start = held.len() * 1_000_003 % self.slots.len();
        let candidates = held.range(start..).chain(held.range(..start)).filter_map(|&index| {
            let slot = &self.slots[index];
            let fits = self.may_take_role(role, index, from, to)
                && (matches!(role, Role::Leader) || self.has_room(index, to, None));
            if !fits || chain.iter().any(|hop| hop.slot == index) {
                return None;
            }
            let counts = &role_index.of_topic[slot.topic];
            Some((cost(slot, from, to)?, counts[to] - counts[from], slot.now[0] == from, index))
        });
        candidates.take(CANDIDATES_COMPARED).min().map(|(.., index)| index)
    }
}
