//! Evens out the brokers' bytes and traffic, and relieves disks that are nearly full.
//!
//! Two brokers trade a heavy partition for a light one, which keeps their counts. Every trade lowers
//! the sum of the squared loads, so the loop ends. A plan begins only at twice the difference that it
//! then leaves, so sizes and traffic that drift a little do not start another.

use super::placement::{Cost, Placement, Role};
use super::usage::Weight;

/// Two brokers count as even while they differ by less than this share of the mean.
const TOLERANCE: f64 = 0.1;
/// The mean load counts as at least this, so that no data moves for a trifle.
const LEAST_MEAN: Weight = Weight { bytes: 64 << 20, traffic: 256 << 10 };
/// How many of the lighter broker's partitions are tried in exchange for each heavy one.
const EXCHANGES_TRIED: usize = 32;

/// Bytes and traffic, each as a share of the brokers' mean.
type Load = [f64; 2];

fn length([bytes, traffic]: Load) -> f64 {
    bytes.hypot(traffic)
}

/// One round of trades in one role.
struct Round {
    role: Role,
    cost: Cost,
    mean: Load,
    tolerance: f64,
}

impl Round {
    fn load(&self, weight: Weight) -> Load {
        // A leader holds no more bytes than its followers.
        let bytes = if let Role::Replica = self.role { weight.bytes } else { 0 };
        [bytes as f64 / self.mean[0], weight.traffic as f64 / self.mean[1]]
    }
}

impl Placement<'_> {
    /// Balances counts, and then weights, until neither improves.
    pub(super) fn even_out(&mut self, role: Role, cost: Cost) {
        loop {
            self.balance(role, cost);
            if !self.trade(role, cost) {
                return;
            }
        }
    }

    /// Moves replicas, the largest first, off each broker that they fill to over 85%.
    pub(super) fn relieve_full_disks(&mut self) {
        for broker in self.open_brokers() {
            let total = self.brokers[broker].room.total_bytes;
            if self.held_bytes(broker) <= total / 100 * 85 {
                continue;
            }
            let mut slots = Vec::from_iter(self.role_index(Role::Replica).slots[broker].clone());
            slots.sort_by_key(|slot| std::cmp::Reverse(self.slots[*slot].weight.bytes));
            for slot in slots {
                if self.slots[slot].weight.bytes > 0 && !self.is_within_limit(broker, 0, 0) {
                    self.move_if_possible(slot, broker, |it, to| it.keeps_racks(slot, broker, to));
                }
            }
        }
    }

    /// Lets every two brokers trade, and returns whether any did.
    fn trade(&mut self, role: Role, cost: Cost) -> bool {
        let mut open = self.open_brokers();
        let weights = &self.role_index(role).weights;
        let mean = |of: fn(&Weight) -> u64| {
            let sum: u64 = open.iter().map(|broker| of(&weights[*broker])).sum();
            (sum / open.len().max(1) as u64).max(of(&LEAST_MEAN)) as f64
        };
        let is_planned = self.slots.iter().any(|slot| slot.now != slot.before);
        let tolerance = if is_planned { TOLERANCE } else { 2.0 * TOLERANCE };
        let round =
            Round { role, cost, mean: [mean(|it| it.bytes), mean(|it| it.traffic)], tolerance };
        let load = |broker: &usize| length(round.load(weights[*broker]));
        open.sort_by(|a, b| load(a).total_cmp(&load(b)));
        let mut has_traded = false;
        for &heavy in open.iter().rev() {
            for &light in open.iter().filter(|light| **light != heavy) {
                has_traded |= self.trade_between(&round, heavy, light);
            }
        }
        has_traded
    }

    /// How much more `heavy` has than `light`, if that is beyond the tolerance.
    fn gap(&self, round: &Round, heavy: usize, light: usize) -> Option<Load> {
        let [heavy, light] =
            [heavy, light].map(|it| round.load(self.role_index(round.role).weights[it]));
        let gap = [heavy[0] - light[0], heavy[1] - light[1]];
        gap.iter().any(|part| *part > round.tolerance).then_some(gap)
    }

    /// The partitions that could go from one broker to the other, the heaviest first.
    fn offers(&self, round: &Round, from: usize, to: usize) -> Vec<(usize, Load)> {
        let held = self.role_index(round.role).slots[from].iter().copied();
        let movable = held.filter(|&slot| {
            self.may_take_role(round.role, slot, from, to)
                && (round.cost)(&self.slots[slot], from, to).is_some()
        });
        let mut offers = Vec::from_iter(movable.map(|it| (it, round.load(self.slots[it].weight))));
        offers.sort_by(|a, b| length(b.1).total_cmp(&length(a.1)));
        offers
    }

    fn trade_between(&mut self, round: &Round, heavy: usize, light: usize) -> bool {
        if self.gap(round, heavy, light).is_none() {
            return false;
        }
        let (role, mut has_traded) = (round.role, false);
        let mut exchanges = self.offers(round, light, heavy);
        for (given, given_load) in self.offers(round, heavy, light) {
            let Some(gap) = self.gap(round, heavy, light) else { break };
            let stride = exchanges.len().div_ceil(EXCHANGES_TRIED).max(1);
            let tried = (0..exchanges.len()).rev().step_by(stride).map(Some);
            let may_give = self.count(role, heavy) > self.count(role, light);
            let worth = |at: Option<usize>| {
                let (taken, taken_load) = at.map(|at| exchanges[at]).unzip();
                let taken_load = taken_load.unwrap_or_default();
                let after = [0, 1].map(|it| gap[it] - 2.0 * (given_load[it] - taken_load[it]));
                let gain = length(gap) - length(after);
                let moved = length(given_load) + length(taken_load);
                let has_room = matches!(role, Role::Leader)
                    || (self.has_room(given, light, taken)
                        && taken.is_none_or(|taken| self.has_room(taken, heavy, Some(given))));
                // Undoing a move of this same plan copies nothing, and wins a tie.
                let is_free = |slot: usize| self.slots[slot].before.contains(&heavy);
                let bonus = if taken.is_some_and(is_free) { 1.01 } else { 1.0 };
                (has_room && gain > round.tolerance * moved + 1e-9).then_some((gain * bonus, at))
            };
            let options = tried.chain(may_give.then_some(None)).filter_map(worth);
            let Some((_, at)) = options.max_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
            self.pass_role(role, given, heavy, light);
            if let Some(at) = at {
                self.pass_role(role, exchanges.remove(at).0, light, heavy);
            }
            has_traded = true;
        }
        has_traded
    }
}
