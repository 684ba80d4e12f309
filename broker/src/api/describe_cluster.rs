//! DescribeCluster: the cluster id and the brokers.

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};
use penstock_core::ErrorCode;
use penstock_core::access::Operation;

use super::{Call, Handler, Step};
use crate::shard::CLUSTER;
use crate::wire::shape::{Field, INT8, since};
use crate::wire::text;

const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

pub(super) fn cluster_operations(is_asked: bool, call: &Call) -> i32 {
    let is_hidden = is_asked && !call.guard().may(Operation::Describe, CLUSTER);
    if is_hidden { 0 } else { call.guard().operations(is_asked, CLUSTER) }
}

impl Handler for DescribeClusterRequest {
    const SHAPE: &'static [Field] = &[INT8, since(1, &INT8), since(2, &INT8)];

    fn handle(self, call: &mut Call) -> Step {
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
        let (view, node) = (&call.env.view, &call.env.node);
        let brokers = view.brokers(call.listener_name());
        let brokers = brokers.filter(|(broker, _)| self.include_fenced_brokers || !broker.fenced);
        let brokers = brokers.map(|(broker, endpoint)| {
            DescribeClusterBroker::default()
                .with_broker_id(broker.id.0.into())
                .with_host(text(&endpoint.host))
                .with_port(endpoint.port.into())
                .with_rack(broker.rack.as_deref().map(text))
                .with_is_fenced(broker.fenced)
        });
        let operations = cluster_operations(self.include_cluster_authorized_operations, call);
        call.reply(
            &response
                .with_cluster_id(text(&node.cluster_id))
                .with_controller_id(view.controller_for_clients(node.config.node_id).0.into())
                .with_brokers(brokers.collect())
                .with_cluster_authorized_operations(operations),
        )
    }
}
