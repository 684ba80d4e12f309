//! The two assignors. Both are sticky: a partition moves only if balance requires it.
//!
//! `uniform` balances each member's total. `range` balances each topic, and gives one member the
//! same partition index across topics that have the same size and the same subscribers.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::{PartitionId, TopicId};

use crate::Partitions;

/// The assignors' names, the default first.
pub(crate) const ASSIGNORS: [&str; 2] = ["uniform", "range"];

/// One member's subscribed topics and current target assignment.
pub(crate) struct MemberSpec<'a> {
    pub topics: &'a BTreeSet<TopicId>,
    pub held: &'a Partitions,
}

/// Returns each member's partitions, in the order of `specs`.
pub(crate) fn assign(
    assignor: &str,
    specs: &[MemberSpec],
    sizes: &BTreeMap<TopicId, i32>,
) -> Vec<Partitions> {
    let owners_before = specs.iter().enumerate().flat_map(|(member, spec)| {
        let subscribed = spec.held.iter().filter(|held| spec.topics.contains(&held.topic));
        subscribed.map(move |held| (*held, member))
    });
    let owners_before: BTreeMap<_, _> = owners_before.collect();
    let readers = |topic: &TopicId| {
        (0..specs.len()).filter(|member| specs[*member].topics.contains(topic)).collect::<Vec<_>>()
    };
    let mut targets = vec![Partitions::new(); specs.len()];
    if assignor == "range" {
        let mut alike = BTreeMap::<_, Vec<TopicId>>::new();
        sizes.iter().for_each(|(topic, size)| {
            alike.entry((*size, readers(topic))).or_default().push(*topic)
        });
        for ((size, readers), topics) in alike {
            let row = |index| topics.iter().map(move |&topic| PartitionId { topic, index });
            let items = (0..size)
                .map(|index| (0, row(index).find_map(|id| owners_before.get(&id).copied())));
            for (index, member) in (0..).zip(share(items.collect(), &[readers], specs.len())) {
                targets[member].extend(row(index));
            }
        }
    } else {
        let mut pools = BTreeMap::new();
        let (mut ids, mut items) = (Vec::new(), Vec::new());
        for (&topic, &size) in sizes {
            let next = pools.len();
            let pool = *pools.entry(readers(&topic)).or_insert(next);
            for id in (0..size).map(|index| PartitionId { topic, index }) {
                ids.push(id);
                items.push((pool, owners_before.get(&id).copied()));
            }
        }
        let mut pools: Vec<_> = pools.into_iter().collect();
        pools.sort_by_key(|pool| pool.1);
        let pools: Vec<_> = pools.into_iter().map(|pool| pool.0).collect();
        for (id, member) in ids.into_iter().zip(share(items, &pools, specs.len())) {
            targets[member].insert(id);
        }
    }
    targets
}

/// Gives each item to a member of its pool, so that no member could pass an item to one that has
/// two fewer. An item is its pool's index and its current owner. No pool may be empty.
fn share(items: Vec<(usize, Option<usize>)>, pools: &[Vec<usize>], members: usize) -> Vec<usize> {
    // The items by member and pool. Newly given items come last, since moving them costs nothing.
    let mut held = vec![BTreeMap::<usize, Vec<usize>>::new(); members];
    let mut loads = vec![0; members];
    let lightest = |pool: usize, loads: &[usize]| {
        *pools[pool].iter().min_by_key(|member| loads[**member]).expect("a pool has a member")
    };
    let mut order: Vec<_> = (0..items.len()).collect();
    order.sort_by_key(|item| (items[*item].1.is_none(), pools[items[*item].0].len()));
    for item in order {
        let (pool, owner) = items[item];
        let member = owner.unwrap_or_else(|| lightest(pool, &loads));
        held[member].entry(pool).or_default().push(item);
        loads[member] += 1;
    }
    loop {
        let takers: Vec<_> = (0..pools.len()).map(|pool| lightest(pool, &loads)).collect();
        let moves = held.iter().enumerate().flat_map(|(giver, by_pool)| {
            let filled = by_pool.iter().filter(|(_, items)| !items.is_empty());
            filled.map(move |(pool, _)| (giver, *pool))
        });
        let useful = moves.filter(|(giver, pool)| loads[*giver] >= loads[takers[*pool]] + 2);
        let gain =
            |&(giver, pool): &(usize, usize)| (loads[giver], usize::MAX - loads[takers[pool]]);
        let Some((giver, pool)) = useful.max_by_key(gain) else { break };
        let item = held[giver].get_mut(&pool).and_then(Vec::pop).expect("it has one");
        held[takers[pool]].entry(pool).or_default().push(item);
        loads[giver] -= 1;
        loads[takers[pool]] += 1;
    }
    let mut owners = vec![0; items.len()];
    for (member, by_pool) in held.into_iter().enumerate() {
        by_pool.into_values().flatten().for_each(|item| owners[item] = member);
    }
    owners
}
