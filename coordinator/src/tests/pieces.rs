//! Listings and expiry checks that take several calls.

use super::fixture::Fixture;
use super::limits::commit;
use super::*;
use crate::work::PIECE;
use crate::{Request, Response};

#[test]
fn pages_list_every_group_once() {
    let fixture = &mut Fixture::new();
    let ids = Vec::from_iter((0..2500).map(|number| format!("{number:04}")));
    ids.iter().for_each(|id| _ = commit(fixture, id, [0]));
    let (mut listed, mut next) = (Vec::new(), Some(String::new()));
    while let Some(from) = next {
        let Response::Listed(page) = fixture.request(Request::List { from }) else { panic!() };
        assert!(page.items.len() <= PIECE);
        listed.extend(page.items.into_iter().map(|group| group.id));
        next = page.next;
    }
    assert_eq!(listed, ids);
}

#[test]
fn an_expiry_check_reaches_every_offset_of_many_groups_and_of_a_large_one_in_pieces() {
    let fixture = &mut Fixture::new();
    set_topic(&mut fixture.image, 7, 5000);
    commit(fixture, "500-large", 0..5000);
    (0..2000).for_each(|number| _ = commit(fixture, &number.to_string(), [0]));
    let (now_ms, mut tombstones) = (1 << 40, 0);
    while fixture.coordinator.next_deadline() <= now_ms {
        fixture.log.clear();
        fixture.tick(now_ms);
        assert!(fixture.log.len() <= 2 * PIECE);
        tombstones += fixture.log.len();
    }
    assert_eq!((tombstones, fixture.coordinator.groups.len()), (7000, 0));
}
