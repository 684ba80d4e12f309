//! ListGroups: the groups that this node coordinates, from all its shards.

use std::collections::BTreeSet;

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;
use penstock_coordinator::{Reply, Request, Response};

use crate::api::gather::ask_coordinators;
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
        let routes = CoordinatorType::Group.routes_here(&call.ctx.view, call.ctx.me());
        let requests = routes
            .map(|route| Ok((route, CoordinatorRequest::Group(String::new(), Request::List))));
        let respond = move |call: &mut Call, replies: Vec<Reply>| {
            let (mut response, auth) = (ListGroupsResponse::default(), call.auth());
            let sees_all = auth.may(Operation::Describe, CLUSTER);
            let is_visible =
                |id: &str| sees_all || auth.may(Operation::Describe, (ResourceType::Group, id));
            for reply in replies {
                match reply {
                    Ok(Response::Listed(groups)) => {
                        let wanted = groups.into_iter().filter(|group| {
                            is_state(group.state) && is_kind(group.kind) && is_visible(&group.id)
                        });
                        response.groups.extend(wanted.map(|group| {
                            ListedGroup::default()
                                .with_group_id(GroupId(group.id.into()))
                                .with_protocol_type(group.protocol_type.into())
                                .with_group_state(group.state.into())
                                .with_group_type(group.kind.into())
                        }));
                    }
                    Err(error) if error.code != ErrorCode::NotCoordinator => {
                        response.error_code = error.code.into()
                    }
                    _ => {}
                }
            }
            call.reply(&response)
        };
        ask_coordinators(requests.collect(), respond)
    }
}
