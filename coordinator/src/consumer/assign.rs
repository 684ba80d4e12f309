//! The two assignors. Both are sticky: a partition moves only if balance requires it.
//!
//! `uniform` balances each member's total. `range` balances each topic, and gives one member the
//! same partition index across topics that have the same size and the same subscribers.

use std::cmp::Reverse;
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
    // Members that share one set of topics form a class, so that the set is read only once.
    let (mut classes, mut class_of_set) = (Vec::<Vec<usize>>::new(), BTreeMap::new());
    let mut readers = BTreeMap::<TopicId, Vec<usize>>::new();
    for (member, spec) in specs.iter().enumerate() {
        let class = *class_of_set.entry(std::ptr::from_ref(spec.topics)).or_insert(classes.len());
        if class == classes.len() {
            classes.push(Vec::new());
            spec.topics.iter().for_each(|topic| readers.entry(*topic).or_default().push(class));
        }
        classes[class].push(member);
    }
    let mut targets = vec![Partitions::new(); specs.len()];
    if assignor == "range" {
        let mut alike = BTreeMap::<_, Vec<TopicId>>::new();
        sizes.iter().for_each(|(topic, size)| {
            alike.entry((*size, &readers[topic])).or_default().push(*topic)
        });
        for ((size, readers), topics) in alike {
            let row = |index| topics.iter().map(move |&topic| PartitionId { topic, index });
            let items = (0..size)
                .map(|index| (0, row(index).find_map(|id| owners_before.get(&id).copied())));
            let members = readers.iter().flat_map(|class| &classes[*class]).copied().collect();
            let owners = share(items.collect(), &[&[0]], &[members], specs.len());
            for (index, member) in (0..).zip(owners) {
                targets[member].extend(row(index));
            }
        }
    } else {
        let mut pools = BTreeMap::new();
        let (mut ids, mut items) = (Vec::new(), Vec::new());
        for (&topic, &size) in sizes {
            let next = pools.len();
            let pool = *pools.entry(&readers[&topic][..]).or_insert(next);
            for id in (0..size).map(|index| PartitionId { topic, index }) {
                ids.push(id);
                items.push((pool, owners_before.get(&id).copied()));
            }
        }
        let mut pools: Vec<_> = pools.into_iter().collect();
        pools.sort_by_key(|pool| pool.1);
        let pools: Vec<_> = pools.into_iter().map(|pool| pool.0).collect();
        for (id, member) in ids.into_iter().zip(share(items, &pools, &classes, specs.len())) {
            targets[member].insert(id);
        }
    }
    targets
}

/// How many items each member has, with a priority queue of the members of each class.
struct Loads {
    counts: Vec<usize>,
    class_of: Vec<usize>,
    by_class: Vec<BTreeSet<(usize, usize)>>,
}

impl Loads {
    fn new(counts: Vec<usize>, classes: &[Vec<usize>]) -> Self {
        let mut class_of = vec![0; counts.len()];
        for (class, members) in classes.iter().enumerate() {
            members.iter().for_each(|member| class_of[*member] = class);
        }
        let queue = |members: &Vec<usize>| members.iter().map(|&it| (counts[it], it)).collect();
        Self { by_class: classes.iter().map(queue).collect(), counts, class_of }
    }

    /// The load of a pool's lightest member, and that member.
    fn lightest(&self, pool: &[usize]) -> (usize, usize) {
        let firsts = pool.iter().filter_map(|class| self.by_class[*class].first());
        *firsts.min().expect("a pool has a member")
    }

    fn set(&mut self, member: usize, count: usize) {
        let queue = &mut self.by_class[self.class_of[member]];
        queue.remove(&(std::mem::replace(&mut self.counts[member], count), member));
        queue.insert((count, member));
    }
}

/// Gives each item to a member of its pool, so that no member could pass an item to one that has
/// two fewer. An item is its pool's index and its current owner. A pool lists classes, and a class
/// lists members. No pool may be empty.
fn share(
    items: Vec<(usize, Option<usize>)>,
    pools: &[&[usize]],
    classes: &[Vec<usize>],
    members: usize,
) -> Vec<usize> {
    // The items by member and pool. Newly given items come last, since moving them costs nothing.
    let mut held = vec![BTreeMap::<usize, Vec<usize>>::new(); members];
    let (mut counts, mut unowned) = (vec![0; members], Vec::new());
    for (item, &(pool, owner)) in items.iter().enumerate() {
        let Some(owner) = owner else {
            unowned.push((item, pool));
            continue;
        };
        held[owner].entry(pool).or_default().push(item);
        counts[owner] += 1;
    }
    let mut loads = Loads::new(counts, classes);
    let size = |pool: &&[usize]| pool.iter().map(|class| classes[*class].len()).sum();
    let sizes: Vec<usize> = pools.iter().map(size).collect();
    unowned.sort_by_key(|(_, pool)| sizes[*pool]);
    for (item, pool) in unowned {
        let (load, member) = loads.lightest(pools[pool]);
        held[member].entry(pool).or_default().push(item);
        loads.set(member, load + 1);
    }
    // In each pass the heaviest member gives an item, or leaves the pass if it can give none.
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        let mut givers: BTreeSet<_> = loads.by_class.iter().flatten().copied().collect();
        while let Some((load, giver)) = givers.pop_last() {
            let filled = held[giver].iter().filter(|(_, items)| !items.is_empty());
            let takers = filled.map(|(pool, _)| (loads.lightest(pools[*pool]), *pool));
            let best = takers.min_by_key(|&((least, _), pool)| (least, Reverse(pool)));
            let Some(((least, taker), pool)) = best.filter(|best| load >= best.0.0 + 2) else {
                continue;
            };
            let item = held[giver].get_mut(&pool).and_then(Vec::pop).expect("it has one");
            held[taker].entry(pool).or_default().push(item);
            loads.set(giver, load - 1);
            loads.set(taker, least + 1);
            givers.remove(&(least, taker));
            givers.extend([(load - 1, giver), (least + 1, taker)]);
            has_moved = true;
        }
    }
    let mut owners = vec![0; items.len()];
    for (member, by_pool) in held.into_iter().enumerate() {
        by_pool.into_values().flatten().for_each(|item| owners[item] = member);
    }
    owners
}
