//! Single cases of the consumer protocol.

use penstock_core::ErrorCode;

use super::bench::Bench;
use super::*;
use crate::catalogue::Catalogue;
use crate::{Identity, Request, Response};

fn epoch_and_size(bench: &mut Bench) -> (i32, usize) {
    match bench.ask(Request::Describe) {
        Response::Described(group) => (group.epoch, group.members.len()),
        other => panic!("a description was {other:?}"),
    }
}

#[test]
fn a_partition_that_its_member_never_heard_of_moves_on_without_being_given_up() {
    let mut bench = Bench::new();
    let (epoch, _) = bench.beat_as("first", 0, None);
    let (second_epoch, _) = bench.beat_as("second", 0, None);
    let (epoch, kept) = bench.beat_as("first", epoch, None);
    let (epoch, _) = bench.beat_as("first", epoch, Some(&kept));
    bench.beat_as("second", second_epoch, None);
    bench.beat_as("second", -1, None);
    let (_, lost_answer) = bench.beat_as("first", epoch, None);
    assert_eq!((kept.len(), lost_answer.len()), (1, 2));

    let (third_epoch, _) = bench.beat_as("third", 0, None);
    assert_eq!(bench.beat_as("first", epoch, Some(&kept)), (third_epoch, kept.clone()));
    assert_eq!(bench.beat_as("third", third_epoch, None).1, &lost_answer - &kept);
}

#[test]
fn members_that_expire_or_are_removed_together_cause_one_rebalance() {
    let mut bench = Bench::new();
    for number in 0..10 {
        bench.beat_as(&number.to_string(), 0, None);
    }
    let named = |id: &str| (Identity { member: id.into(), ..Identity::default() }, None);
    let codes = bench.ask(Request::Leave(["0", "1", "1"].map(named).into()));
    assert_eq!(codes, Response::Each(vec![None, None, Some(ErrorCode::UnknownMemberId)]));
    assert_eq!(epoch_and_size(&mut bench), (11, 8));
    bench.tick(bench.now_ms + SESSION_MS);
    assert_eq!(epoch_and_size(&mut bench), (12, 0));
}

#[test]
fn subscriptions_are_resolved_again_only_when_a_topic_comes_grows_or_goes() {
    let (mut catalogue, mut image) = (Catalogue::default(), Image::default());
    let mut editions = Vec::new();
    for partitions in [2, 2, 3] {
        set_topic(&mut image, 1, partitions);
        editions.push(catalogue.edition(&image));
    }
    editions.push(catalogue.edition(&Image { index: 9, ..Image::default() }));
    assert_eq!(editions, [1, 1, 2, 3]);
}
