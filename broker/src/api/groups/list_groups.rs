//! ListGroups: the groups that this node coordinates, from all its shards.

use std::collections::BTreeSet;

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;
use penstock_coordinator::{Listing, Request, Response};

use crate::api::coordinated::{Listed, Lister};
use crate::api::prelude::*;
use crate::message::CoordinatorRequest;
use crate::view::CoordinatorType;

/// An empty filter passes everything, and case does not matter.
fn filter(words: &[StrBytes]) -> impl Fn(&str) -> bool + use<> {
    let words: BTreeSet<_> = words.iter().map(|word| word.trim().to_lowercase()).collect();
    move |word| words.is_empty() || words.contains(&word.to_lowercase())
}

impl Handler for ListGroupsRequest {
    const SHAPE: &'static [Field] = &[since(4, &Each(&TEXT)), since(5, &Each(&TEXT))];

    fn handle(self, call: &mut Call) -> Step {
        let (is_state, is_kind) = (filter(&self.states_filter), filter(&self.types_filter));
        let request = |from| CoordinatorRequest::Group(String::new(), Request::List { from });
        let page = |response| if let Response::Listed(page) = response { Some(page) } else { None };
        let respond = move |call: &mut Call, Listed { pages, error_code }: Listed<Listing>| {
            call.reply_with(pages.iter().map(Vec::len).sum(), move |snapshot| {
                let sees_all = snapshot.may(Operation::Describe, CLUSTER);
                let is_visible = |id: &str| {
                    sees_all || snapshot.may(Operation::Describe, (ResourceType::Group, id))
                };
                let wanted = pages.into_iter().flatten().filter(|group| {
                    is_state(group.state) && is_kind(group.kind) && is_visible(&group.id)
                });
                let groups = wanted.map(|group| {
                    ListedGroup::default()
                        .with_group_id(GroupId(group.id.into()))
                        .with_protocol_type(group.protocol_type.into())
                        .with_group_state(group.state.into())
                        .with_group_type(group.kind.into())
                });
                let response = ListGroupsResponse::default().with_error_code(error_code);
                response.with_groups(groups.collect())
            })
        };
        Lister::list(CoordinatorType::Group, request, page, call, respond)
    }
}
