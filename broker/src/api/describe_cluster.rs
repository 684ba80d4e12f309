//! DescribeCluster: the cluster id and the brokers.

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};
use penstock_core::ErrorCode;

use super::{Call, Handler, Step};
use crate::wire::shape::{Field, INT8, since};
use crate::wire::text;

/// Every operation on the cluster, since no ACL forbids any.
pub(super) const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;
const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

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
        let operations =
            if self.include_cluster_authorized_operations { CLUSTER_OPERATIONS } else { i32::MIN };
        call.reply(
            &response
                .with_cluster_id(text(&node.cluster_id))
                .with_controller_id(view.controller_for_clients(node.config.node_id).0.into())
                .with_brokers(brokers.collect())
                .with_cluster_authorized_operations(operations),
        )
    }
}
