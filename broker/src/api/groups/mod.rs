//! The APIs of consumer and share groups. Each turns its request into the coordinator's terms, copying what
//! it keeps out of the frame, and the coordinator's answer into its response.

mod alter_share_group_offsets;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod delete_groups;
mod delete_share_group_offsets;
mod describe_groups;
mod describe_share_group_offsets;
mod heartbeat;
mod join_group;
mod leave_group;
mod list_groups;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod share_group_describe;
mod share_group_heartbeat;
mod sync_group;
mod txn_offset_commit;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::{GroupId, TopicName};
use kafka_protocol::protocol::StrBytes;
use penstock_coordinator::{
    ClientInfo, DescribedMember, Description, MemberIdentity, NamedPartition, Partitions, Reply,
    Request, Response, share,
};
use penstock_core::access::{Operation, ResourceType};
use penstock_core::protocol::LAST_REBALANCE_TAG;
use penstock_core::{ApiError, ErrorCode, TopicId};
use penstock_protocol::{bounded_name, text};

use super::coordinated::{ask_coordinator, by_topic};
use super::snapshot::BYTES_PER_ITEM;
use super::{Call, Snapshot, Step};
use crate::api::gather::ask_coordinators;
use crate::message::CoordinatorRequest;
use crate::view::CoordinatorType;

fn ask_group(
    group: &str,
    request: Result<Request, ApiError>,
    call: &Call,
    then: impl FnOnce(&mut Call, Reply) -> Step + 'static,
) -> Step {
    ask_coordinator(request.and_then(|request| addressed(group, request, call)), then)
}

/// Asks each group once, however often it is named.
fn ask_groups<'a>(
    asked: impl Iterator<Item = (&'a GroupId, Request)>,
    call: &Call,
    then: impl FnOnce(&mut Call, Vec<(GroupId, Reply)>) -> Step + 'static,
) -> Step {
    let mut seen = BTreeSet::new();
    let (names, requests): (Vec<_>, _) = asked
        .filter(|(group, _)| seen.insert(*group))
        .map(|(group, request)| (GroupId(text(group)), addressed(group, request, call)))
        .unzip();
    ask_coordinators(requests, |call, replies| then(call, names.into_iter().zip(replies).collect()))
}

fn addressed(
    group: &str,
    request: Request,
    call: &Call,
) -> Result<(crate::view::Route, CoordinatorRequest), ApiError> {
    let operation = match request {
        Request::FetchOffsets { .. } | Request::Describe => Operation::Describe,
        Request::Delete | Request::DeleteOffsets(_) => Operation::Delete,
        Request::Share(share::Request::DescribeOffsets) => Operation::Describe,
        Request::Share(share::Request::DeleteOffsets(_)) => Operation::Delete,
        _ => Operation::Read,
    };
    call.auth().require(operation, (ResourceType::Group, group))?;
    let route = CoordinatorType::Group.route(group, &call.ctx.view)?;
    Ok((route, CoordinatorRequest::Group(group.into(), request)))
}

fn owned(text: &Option<StrBytes>) -> Option<String> {
    text.as_deref().map(String::from)
}

fn identity(member: &str, instance: &Option<StrBytes>, generation: i32) -> MemberIdentity {
    MemberIdentity { member: member.into(), instance: owned(instance), generation }
}

fn client(call: &Call) -> ClientInfo {
    let id = String::from_utf8_lossy(&call.client.client_id).into();
    ClientInfo { id, host: format!("/{}", call.client.address) }
}

fn named(topic: &str, index: i32) -> NamedPartition {
    (bounded_name(topic).into(), index)
}

fn code<T>(reply: &Result<T, ApiError>) -> i16 {
    reply.as_ref().err().map_or(0, |error| error.code.into())
}

/// The error code for each item of a request. If the whole request failed, every item has that
/// code.
fn codes(reply: Reply) -> impl Iterator<Item = i16> {
    let whole = code(&reply);
    let each = if let Ok(Response::Each(each)) = reply { each } else { Vec::new() };
    each.into_iter().map(|code| code.map_or(0, i16::from)).chain(std::iter::repeat(whole))
}

/// A group of another type counts as not found, which makes tools try another API.
fn described(reply: Reply, kind: &str) -> Result<Description, ApiError> {
    match reply? {
        Response::Described(group) if group.listing.kind == kind => Ok(group),
        _ => {
            Err(ErrorCode::GroupIdNotFound
                .because(format!("the group is not on the {kind} protocol")))
        }
    }
}

/// A description names its members' topics, so the client must be authorized to describe them.
fn unless_hidden(group: Description, snapshot: &Snapshot) -> Result<Description, ApiError> {
    let topics = &snapshot.view.image.topics;
    let is_visible = |member: &DescribedMember| {
        let assigned =
            member.assigned.iter().chain(&*member.target).filter_map(|id| topics.get(&id.topic));
        let named = member.topics.iter().map(|name| &**name);
        assigned
            .map(|topic| &*topic.name)
            .chain(named)
            .all(|name| snapshot.may_describe_topic(name))
    };
    match snapshot.may_do_anything() || group.members.iter().all(is_visible) {
        true => Ok(group),
        false => Err(ErrorCode::TopicAuthorizationFailed
            .because("the group reads a topic that the user may not describe")),
    }
}

/// The topics that a heartbeat subscribes to, if its client may read the group and describe them.
fn subscription(
    group: &str,
    names: &Option<Vec<TopicName>>,
    call: &Call,
) -> Result<Option<BTreeSet<String>>, ApiError> {
    call.auth().require(Operation::Read, (ResourceType::Group, group))?;
    for name in names.iter().flatten() {
        call.auth().require(Operation::Describe, (ResourceType::Topic, name))?;
    }
    Ok(names.as_ref().map(|names| names.iter().map(|name| bounded_name(name).into()).collect()))
}

/// An assignment by topic. A member may have lost the right to describe a topic that it is assigned.
fn visible_topics(
    partitions: &Partitions,
    snapshot: &Snapshot,
) -> impl Iterator<Item = (TopicId, Vec<i32>)> {
    by_topic(partitions).into_iter().filter(|(id, _)| {
        snapshot.view.image.topics.get(id).is_none_or(|it| snapshot.may_describe_topic(&it.name))
    })
}

/// About how many items the descriptions of these groups have.
fn described_items(replies: &[(GroupId, Reply)]) -> usize {
    let member = |it: &DescribedMember| {
        let bytes = it.metadata.len() + it.assignment.len();
        1 + it.topics.len() + it.assigned.len() + it.target.len() + bytes / BYTES_PER_ITEM
    };
    let group = |(_, reply): &(GroupId, Reply)| match reply {
        Ok(Response::Described(group)) => 1 + group.members.iter().map(member).sum::<usize>(),
        _ => 1,
    };
    replies.iter().map(group).sum()
}

fn operations(is_asked: bool, group: &str, snapshot: &Snapshot) -> i32 {
    snapshot.operations(is_asked, (ResourceType::Group, group))
}

/// Zero if the client may read the topic, and so may commit or delete its offsets.
fn topic_code(topic: &str, call: &Call) -> i16 {
    code(&call.auth().require(Operation::Read, (ResourceType::Topic, topic)))
}

/// The id of a topic that the client may read.
fn readable_topic(name: &str, call: &Call) -> Result<TopicId, ApiError> {
    call.auth().require(Operation::Read, (ResourceType::Topic, name))?;
    let topic = call.ctx.view.named(name).map_err(|code| code.because("there is no such topic"))?;
    Ok(topic.topic.id)
}

/// Gives each result that has no [`topic_code`] the coordinator's code. An authorization error for
/// the group or the transactional id replaces every result.
fn fill_in<'a>(results: impl Iterator<Item = &'a mut i16>, reply: Reply) {
    use ErrorCode::{GroupAuthorizationFailed, TransactionalIdAuthorizationFailed};
    let code = reply.as_ref().err().map(|error| error.code);
    let is_for_all =
        matches!(code, Some(GroupAuthorizationFailed | TransactionalIdAuthorizationFailed));
    let open = results.filter(|code| **code == 0 || is_for_all);
    open.zip(codes(reply)).for_each(|(result, code)| *result = code);
}

fn last_rebalance(group: &Description, is_asked: bool) -> BTreeMap<i32, Bytes> {
    let cause = Some(&group.last_rebalance).filter(|cause| is_asked && !cause.is_empty());
    cause.map(|cause| (LAST_REBALANCE_TAG, cause.clone().into())).into_iter().collect()
}
