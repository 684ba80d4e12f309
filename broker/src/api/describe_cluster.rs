//! DescribeCluster: the cluster id and the brokers, and on request the nodes' feature levels.

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use penstock_controller::{NodeLevel, Request, Response};
use penstock_core::protocol::{
    ALL_LOG_DIRS, CORDONED_TAG, FEATURE_LEVELS_TAG, LINK_TAG, node_flags,
};
use penstock_protocol::error_message;

use super::{ask_controller_if, unexpected_reply};
use crate::api::prelude::*;

const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

pub(super) fn cluster_operations(is_asked: bool, call: &Call) -> i32 {
    let is_hidden = is_asked && !call.auth().may(Operation::Describe, CLUSTER);
    if is_hidden { 0 } else { call.auth().operations(is_asked, CLUSTER) }
}

impl Handler for DescribeClusterRequest {
    const SHAPE: &'static [Field] = &[INT8, since(1, &INT8), since(2, &INT8)];

    fn handle(self, call: &mut Call) -> Step {
        if let Some(query) = self.unknown_tagged_fields.get(&LINK_TAG) {
            return super::links::query(query, call);
        }
        let response = DescribeClusterResponse::default();
        if self.endpoint_type != BROKERS {
            let code = match self.endpoint_type {
                CONTROLLERS => ErrorCode::MismatchedEndpointType,
                _ => ErrorCode::UnsupportedEndpointType,
            };
            let cause = text("this listener describes brokers only");
            return call
                .reply(&response.with_error_code(code.into()).with_error_message(Some(cause)));
        }
        let (view, node) = (&call.ctx.view, &call.ctx.node);
        let brokers = view.brokers(call.listener_name());
        let brokers = brokers.filter(|(broker, _)| self.include_fenced_brokers || !broker.fenced);
        let brokers = brokers.map(|(broker, endpoint)| {
            let cordoned = match view.image.is_cordoned(broker.id) {
                true => ALL_LOG_DIRS,
                false => view.image.cordoned_log_dirs(broker.id),
            };
            let is_shown = !cordoned.is_empty() && call.auth().may(Operation::Describe, CLUSTER);
            let cordoned = is_shown.then(|| (CORDONED_TAG, cordoned.to_owned().into()));
            DescribeClusterBroker::default()
                .with_unknown_tagged_fields(cordoned.into_iter().collect())
                .with_broker_id(broker.id.0.into())
                .with_host(text(&endpoint.host))
                .with_port(endpoint.port.into())
                .with_rack(broker.rack.as_deref().map(text))
                .with_is_fenced(broker.fenced)
        });
        let operations = cluster_operations(self.include_cluster_authorized_operations, call);
        let response = response
            .with_cluster_id(text(&node.cluster_id))
            .with_controller_id(view.controller_for_clients(node.config.node_id).0.into())
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(operations);
        match self.unknown_tagged_fields.contains_key(&FEATURE_LEVELS_TAG) {
            true => reply_with_levels(response, call),
            false => call.reply(&response),
        }
    }
}

fn reply_with_levels(response: DescribeClusterResponse, call: &mut Call) -> Step {
    ask_controller_if(Operation::Describe, Request::DescribeLevels, 0, call, |call, reply| {
        let Ok(Response::Levels(nodes)) = reply else {
            let error = reply.err().unwrap_or_else(unexpected_reply);
            let response = response.with_error_code(error.code.into());
            return call.reply(&response.with_error_message(error_message(&error)));
        };
        let mut tagged = vec![call.ctx.view.image.level.0];
        for NodeLevel { node, is_broker, is_controller, is_up, newest } in nodes {
            let flags = (u8::from(is_broker) * node_flags::BROKER)
                | (u8::from(is_controller) * node_flags::CONTROLLER)
                | (u8::from(is_up) * node_flags::UP);
            tagged.extend(node.0.to_be_bytes());
            tagged.extend([flags, newest.map_or(0, |level| level.0)]);
        }
        call.reply(&response.with_unknown_tagged_field(FEATURE_LEVELS_TAG, tagged.into()))
    })
}
