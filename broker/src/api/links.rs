//! Operators' requests about cluster links. Kafka has no API for them, so a query is a tagged field of
//! DescribeCluster, and a change is one of IncrementalAlterConfigs.

use std::sync::Arc;

use bytes::Bytes;
use penstock_config::Outgoing;
use penstock_controller::Request;
use penstock_coordinator::Pattern;
use penstock_core::link_messages::{
    DescribedLink, DescribedTopic, LinkAction, LinkAnswer, LinkChange, LinkQuery, Links, SourceRead,
};
use penstock_core::metadata::{FeatureLevel, Link, LinkSource};
use penstock_core::protocol::LINK_TAG;
use penstock_core::tag_values::TagValue;
use penstock_core::{LeaderEpoch, Millis, Offset};
use penstock_link::{Fetch, FetchPartition, Fetched, Source};

use super::ask_controller;
use crate::api::prelude::*;
use crate::message::Pool;
use crate::node::Node;

/// The size limit of a request, which may have a trust store.
const MAX_REQUEST_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 4 << 20;
/// The most requests to sources that may wait on a shard when a client adds its own.
const MAX_WAITING: usize = 256;

fn invalid(cause: impl Into<String>) -> ApiError {
    ErrorCode::InvalidRequest.because(cause)
}

fn decode<T: TagValue>(field: &[u8], operation: Operation, call: &Call) -> Outcome<T> {
    call.auth().require(operation, CLUSTER)?;
    if field.len() > MAX_REQUEST_BYTES {
        return Err(invalid("a link's settings, with its certificates, may take 1 MiB"));
    } else if call.ctx.jobs_waiting(Pool::Link) >= MAX_WAITING {
        return Err(
            ErrorCode::BrokerNotAvailable.because("too many requests wait for links' sources")
        );
    }
    T::decode(field)
        .ok_or_else(|| invalid("the request about links is damaged, or from a later release"))
}

fn changed(call: &Call, outcome: Outcome) -> Step {
    let answer = outcome.map(|()| LinkAnswer::Changed).encode().into();
    call.reply(
        &IncrementalAlterConfigsResponse::default().with_unknown_tagged_field(LINK_TAG, answer),
    )
}

pub(super) fn change(field: &[u8], call: &Call) -> Step {
    let mut change: LinkChange = match decode(field, Operation::Alter, call) {
        Ok(_) if call.ctx.view.image.level < FeatureLevel::V2 => {
            return changed(
                call,
                Err(invalid("links need feature level 2: run `penstock cluster upgrade`")),
            );
        }
        Ok(change) => change,
        Err(error) => return changed(call, Err(error)),
    };
    let node = call.ctx.node.clone();
    let prepare = move || prepare(&mut change.action, &node).map(|()| change);
    Step::offload(Pool::Link, prepare, |call, prepared| match prepared {
        Ok(change) => ask_controller(Request::AlterLink(Box::new(change)), 0, |call, reply| {
            changed(call, reply.map(drop))
        }),
        Err(error) => changed(call, Err(error)),
    })
}

/// Checks a link's options, and connects to its source to learn which cluster that is.
fn prepare(action: &mut LinkAction, node: &Node) -> Outcome {
    let (source, options) = match action {
        LinkAction::Create(source, options) => (Some(source), options),
        LinkAction::Alter(source, options) => (source.as_mut(), options),
        _ => return Ok(()),
    };
    for (what, regex) in [("topics", &options.topics), ("groups", &options.groups)] {
        Pattern::compile(regex)
            .map_err(|error| error.code.because(format!("for {what}, {error}")))?;
    }
    if options.copies_acls && node.config.security.authorizer.is_none() {
        let cause = "ACLs would have no effect here: set authorizer.class.name on the brokers";
        return Err(ErrorCode::SecurityDisabled.because(cause));
    }
    let Some(source) = source else { return Ok(()) };
    Outgoing::for_link(&source.security).map_err(invalid)?;
    let unknown = LinkSource { cluster_id: String::new(), brokers: Vec::new(), ..source.clone() };
    let metadata = node.links.with_connection(&mut None, &unknown, |it| it.metadata(Some(&[])));
    let me = node.config.node_id;
    let metadata = metadata
        .map_err(|cause| invalid(format!("broker {me} cannot read the source: {cause}")))?;
    (source.brokers, source.cluster_id) = (metadata.addresses(), metadata.cluster_id);
    match source.cluster_id == node.cluster_id {
        true => Err(invalid(format!("the source has this cluster's own id, {}", node.cluster_id))),
        false => Ok(()),
    }
}

fn answer(outcome: Outcome<LinkAnswer>) -> DescribeClusterResponse {
    DescribeClusterResponse::default()
        .with_unknown_tagged_field(LINK_TAG, Bytes::from(outcome.encode()))
}

pub(super) fn query(field: &[u8], call: &Call) -> Step {
    let now_ms = call.ctx.now.steady_ms;
    let step = decode(field, Operation::Describe, call).and_then(|query| match query {
        LinkQuery::Describe => {
            let build = move |snapshot: &Snapshot| {
                answer(Ok(LinkAnswer::Described(describe(snapshot, now_ms))))
            };
            Ok(call.reply_from(Pool::Compute, build))
        }
        LinkQuery::ReadSource { topic, partition, offset } => {
            read_source(topic, partition, offset, call)
        }
    });
    step.unwrap_or_else(|error| call.reply(&answer(Err(error))))
}

fn describe(snapshot: &Snapshot, now_ms: Millis) -> Links {
    let (image, surveys) = (&snapshot.view.image, snapshot.node.links.surveys().clone());
    let links = image.links.iter().map(|(name, link)| {
        let Link { source, options, state, .. } = &**link;
        let (bootstrap, source_cluster) = (source.bootstrap.clone(), source.cluster_id.clone());
        let survey = surveys
            .get(name)
            .map(|(began_ms, report)| (now_ms.saturating_sub(*began_ms), report.clone()));
        (
            name.to_string(),
            DescribedLink {
                bootstrap,
                source_cluster,
                options: options.clone(),
                state: *state,
                survey,
            },
        )
    });
    let topics = image.topic_links.iter().map(|(id, link)| {
        let topic = &image.topics[id];
        let stops =
            topic.partitions.iter().map_while(|it| Some(it.link.as_ref()?.stop.clone())).collect();
        (topic.name.to_string(), DescribedTopic { link: link.clone(), stops })
    });
    Links {
        coordinator: image.first_active_broker(),
        links: links.collect(),
        topics: topics.collect(),
    }
}

fn read_source(name: String, index: i32, offset: Offset, call: &Call) -> Outcome<Step> {
    call.auth().require(Operation::Read, (ResourceType::Topic, &name))?;
    let image = &call.ctx.view.image;
    let linked = image.names.get(name.as_str()).and_then(|id| image.topic_links.get(id));
    let link =
        linked.and_then(|it| image.links.get(&it.link).filter(|link| it.is_of(&it.link, link)));
    let (linked, link) =
        linked.cloned().zip(link.cloned()).ok_or_else(|| invalid("the topic has no link"))?;
    Ok(call.reply_from(Pool::Link, move |snapshot| {
        let read = |source: &mut dyn Source| {
            let metadata = source.metadata(Some(&[&name]))?.of(&link.source)?;
            let topic = metadata.topic(&name)?;
            let (broker, leader_epoch) =
                topic.check_id(&linked).and_then(|()| topic.leader(index))?;
            let (topic, topic_id, last_epoch) = (Arc::from(&*name), topic.id, LeaderEpoch::NONE);
            let partitions =
                vec![FetchPartition { topic, topic_id, index, leader_epoch, offset, last_epoch }];
            let fetch = Fetch {
                partitions,
                max_bytes: READ_BYTES,
                is_read_committed: true,
                ..Fetch::default()
            };
            Ok(match source.fetch(broker, &fetch)?.remove(0)? {
                Fetched::Records(read) => read,
                Fetched::Nothing => return Err("the source enforces a quota".into()),
                Fetched::OutOfRange(log_start) | Fetched::Diverged(log_start) => {
                    SourceRead { log_start, ..SourceRead::default() }
                }
            })
        };
        let outcome = snapshot.node.links.with_spare(&link.source, read);
        answer(
            outcome
                .map(LinkAnswer::Read)
                .map_err(|cause| ErrorCode::LeaderNotAvailable.because(cause)),
        )
    }))
}
