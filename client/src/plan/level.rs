//! Evens out a role over the brokers, by passing one partition at a time from a fuller to an
//! emptier. Where none can pass directly, as racks or replica lists may forbid, a chain of brokers
//! each passes one on. Every pass lowers the sum of the squared counts, so the work ends.

use std::collections::VecDeque;

use super::layout::{Layout, Role, Slot};

/// Comparing all of a broker's partitions for each pass would take minutes on a large cluster.
const OFFERS_COMPARED: usize = 500;

/// What it costs to pass a slot from one broker to another, or `None` if that is not allowed.
pub(super) trait Price: Fn(&Slot, usize, usize) -> Option<i32> {}

impl<F: Fn(&Slot, usize, usize) -> Option<i32>> Price for F {}

#[derive(Clone, Copy)]
struct Hop {
    slot: usize,
    from: usize,
    to: usize,
}

impl Layout<'_> {
    pub(super) fn level(&mut self, role: Role, price: impl Fn(&Slot, usize, usize) -> Option<i32>) {
        let mut open: Vec<_> =
            (0..self.brokers.len()).filter(|&b| self.brokers[b].is_open).collect();
        let mut stuck = Vec::new();
        loop {
            open.sort_by_key(|&broker| self.count(role, broker));
            let Some(&source) = open.iter().rfind(|broker| !stuck.contains(*broker)) else {
                return;
            };
            let Some(chain) = self.chain(role, source, &open, &price) else {
                stuck.push(source);
                continue;
            };
            for Hop { slot, from, to } in chain {
                let mut replicas = self.slots[slot].swapped(from, to);
                if let Role::Leader = role {
                    replicas[1..].iter_mut().filter(|b| **b == to).for_each(|b| *b = from);
                }
                self.set(slot, replicas);
            }
        }
    }

    fn count(&self, role: Role, broker: usize) -> usize {
        self.tally(role).slots[broker].len()
    }

    /// The shortest way to a broker that has at least two fewer. `open` has the emptiest first.
    fn chain(
        &self,
        role: Role,
        source: usize,
        open: &[usize],
        price: &impl Price,
    ) -> Option<Vec<Hop>> {
        let is_short = |broker| self.count(role, broker) + 2 <= self.count(role, source);
        if !is_short(open[0]) {
            return None;
        }
        let mut unreached: Vec<_> = open.iter().copied().filter(|b| *b != source).collect();
        let mut queue = VecDeque::from([(source, Vec::new())]);
        while let Some((from, chain)) = queue.pop_front() {
            for to in std::mem::take(&mut unreached) {
                let Some(slot) = self.cheapest(role, from, to, &chain, price) else {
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

    /// Among equals, one from the topic that is most uneven between the two.
    fn cheapest(
        &self,
        role: Role,
        from: usize,
        to: usize,
        chain: &[Hop],
        price: &impl Price,
    ) -> Option<usize> {
        let tally = self.tally(role);
        let held = &tally.slots[from];
        // A large prime scatters the starts, so that every topic gets its turn.
        let start = held.len() * 1_000_003 % self.slots.len();
        let offers = held.range(start..).chain(held.range(..start)).filter_map(|&index| {
            let slot = &self.slots[index];
            let fits = match role {
                Role::Leader => slot.now.contains(&to),
                Role::Replica => {
                    !slot.now.contains(&to)
                        && (self.is_doubled(index, from)
                            || !self.shares_rack(to, &slot.now, Some(from)))
                }
            };
            if !fits || chain.iter().any(|hop| hop.slot == index) {
                return None;
            }
            let counts = &tally.of_topic[slot.topic];
            Some((price(slot, from, to)?, counts[to] - counts[from], slot.now[0] == from, index))
        });
        offers.take(OFFERS_COMPARED).min().map(|(.., index)| index)
    }
}
