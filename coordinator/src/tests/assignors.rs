use std::collections::{BTreeMap, BTreeSet};

use penstock_core::PartitionId;

use super::*;
use crate::consumer::assign::{ASSIGNORS, MemberSpec, assign};

type Sizes = BTreeMap<TopicId, i32>;

fn run(
    assignor: &str,
    topics: &[BTreeSet<TopicId>],
    held: &[Partitions],
    sizes: &Sizes,
) -> Vec<Partitions> {
    let none = Partitions::new();
    let specs = topics
        .iter()
        .enumerate()
        .map(|(at, topics)| MemberSpec { topics, held: held.get(at).unwrap_or(&none) });
    let targets = assign(assignor, &specs.collect::<Vec<_>>(), sizes);
    let mut given: Vec<_> = targets.iter().flatten().copied().collect();
    given.sort();
    let all = sizes
        .iter()
        .flat_map(|(&topic, size)| (0..*size).map(move |index| PartitionId { topic, index }));
    assert_eq!(given, all.collect::<Vec<_>>(), "each partition goes to one member");
    assert!(
        targets
            .iter()
            .zip(topics)
            .all(|(target, topics)| target.iter().all(|id| topics.contains(&id.topic)))
    );
    targets
}

fn some_sizes(rng: &mut fastrand::Rng) -> Sizes {
    (0..rng.u8(1..5)).map(|number| (topic_id(number), rng.i32(1..20))).collect()
}

fn moved(before: &[Partitions], after: &[Partitions]) -> usize {
    before.iter().zip(after).map(|(before, after)| before.difference(after).count()).sum()
}

#[test]
fn a_newcomer_takes_only_its_share_and_a_leaver_moves_only_its_own() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (sizes, members) = (some_sizes(rng), rng.usize(1..8));
        let topics = vec![sizes.keys().copied().collect(); members + 1];
        for assignor in ASSIGNORS {
            let before = run(assignor, &topics[..members], &[], &sizes);
            let after = run(assignor, &topics, &before, &sizes);
            let least = match assignor {
                "range" => sizes.values().map(|size| *size as usize / (members + 1)).sum(),
                _ => sizes.values().sum::<i32>() as usize / (members + 1),
            };
            assert_eq!(
                (moved(&before, &after), after[members].len()),
                (least, least),
                "{assignor}, seed {seed}"
            );
            let rest = run(assignor, &topics[1..], &after[1..], &sizes);
            assert_eq!(moved(&after[1..], &rest), 0, "{assignor}, seed {seed}");
        }
    }
}

#[test]
fn with_mixed_subscriptions_nobody_could_even_things_out_and_a_second_run_moves_nothing() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut sizes = some_sizes(rng);
        let topics: Vec<BTreeSet<_>> = (0..rng.usize(1..8))
            .map(|_| sizes.keys().copied().filter(|_| rng.bool()).collect())
            .collect();
        sizes.retain(|id, _| topics.iter().any(|topics| topics.contains(id)));
        for assignor in ASSIGNORS {
            let targets = run(assignor, &topics, &[], &sizes);
            assert_eq!(run(assignor, &topics, &targets, &sizes), targets);
            for (giver, id) in
                targets.iter().flat_map(|giver| giver.iter().map(move |id| (giver, id)))
            {
                let load = |of: &Partitions| {
                    of.iter().filter(|one| assignor != "range" || one.topic == id.topic).count()
                };
                let mut takers =
                    targets.iter().zip(&topics).filter(|one| one.1.contains(&id.topic));
                assert!(
                    takers.all(|taker| load(giver) <= load(taker.0) + 1),
                    "{assignor}, seed {seed}"
                );
            }
        }
    }
}

#[test]
fn range_keeps_like_numbered_partitions_together_for_joins() {
    let sizes = Sizes::from([(topic_id(0), 7), (topic_id(1), 7)]);
    let topics = vec![sizes.keys().copied().collect(); 3];
    let scattered = run("uniform", &topics[..2], &[], &sizes);
    for target in run("range", &topics, &scattered, &sizes) {
        let of =
            |topic| target.iter().filter(move |id| id.topic == topic_id(topic)).map(|id| id.index);
        assert!(of(0).eq(of(1)) && of(0).count() >= 2);
    }
}
