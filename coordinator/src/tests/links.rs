//! Offsets that a cluster link commits.

use penstock_core::metadata::TopicLink;
use penstock_core::{Offset, PartitionId};

use super::fixture::Fixture;
use super::*;
use crate::Request;

#[test]
fn an_unchanged_offset_is_stored_again_only_after_a_reversal() {
    let mut fixture = Fixture::new();
    let mut is_stored = |since_ms, now_ms| {
        let (topic, before) = (topic_id(7), fixture.log.len());
        let link = TopicLink { since_ms, ..TopicLink::default() };
        fixture.image.topic_links.insert(topic, Arc::new(link));
        (fixture.now_ms, fixture.image.index) = (now_ms, fixture.image.index + 1);
        let offset = (PartitionId { topic, index: 0 }, Offset(36), String::new());
        fixture.request(Request::CommitLinked(vec![offset]));
        fixture.log.len() > before
    };
    assert!(is_stored(0, 1));
    assert!(!is_stored(0, 2));
    assert!(is_stored(3, 4));
    assert!(!is_stored(3, 5));
}
