//! The Kafka APIs, one file each. The table here is the only list of them: dispatch and
//! ApiVersions both come from it.

mod access;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod api_versions;
mod audit;
mod call;
mod coordinated;
mod create_partitions;
mod create_topics;
mod delete_records;
mod delete_topics;
mod describe_cluster;
mod describe_configs;
mod describe_log_dirs;
mod describe_quorum;
mod describe_topic_partitions;
mod elect_leaders;
pub(crate) mod fetch;
mod find_coordinator;
mod gather;
mod groups;
mod internal_topics;
mod links;
mod list_config_resources;
mod list_offsets;
mod list_partition_reassignments;
mod metadata;
mod mutation_quota;
mod offset_for_leader_epoch;
mod old_versions;
mod prelude;
pub(crate) mod produce;
mod raft_voters;
mod settings_in_force;
pub(crate) mod share;
mod share_call;
mod snapshot;
mod telemetry;
#[cfg(test)]
mod tests;
mod throttle_time;
mod transactions;
mod unknown_partitions;
mod unregister_broker;
mod update_features;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::VersionRange;
use penstock_controller::{CreatedTopic, Outcome, Request, Response};
use penstock_core::access::Operation;
use penstock_core::{ApiError, ErrorCode};
use penstock_protocol::shape::{Fault, Field, Walker};

use crate::context::CLUSTER;
use crate::metrics::api_name;
pub(crate) use call::{Call, DelayedClose, Header, SaslInput, Step};
pub(crate) use gather::Gather;
use gather::ask_controller;
pub(crate) use internal_topics::new_internal_topic;
use snapshot::Snapshot;
pub(crate) use throttle_time::with_throttle_time;

const APIS: &[Api] = &[
    api::<ProduceRequest>(),
    api::<FetchRequest>(),
    api::<ListOffsetsRequest>(),
    api::<MetadataRequest>(),
    api::<OffsetCommitRequest>(),
    api::<OffsetFetchRequest>(),
    api::<FindCoordinatorRequest>(),
    api::<JoinGroupRequest>(),
    api::<HeartbeatRequest>(),
    api::<LeaveGroupRequest>(),
    api::<SyncGroupRequest>(),
    api::<DescribeGroupsRequest>(),
    api::<ListGroupsRequest>(),
    api::<SaslHandshakeRequest>(),
    api::<ApiVersionsRequest>(),
    api::<CreateTopicsRequest>(),
    api::<DeleteTopicsRequest>(),
    api::<DeleteRecordsRequest>(),
    api::<InitProducerIdRequest>(),
    api::<OffsetForLeaderEpochRequest>(),
    api::<AddPartitionsToTxnRequest>(),
    api::<AddOffsetsToTxnRequest>(),
    api::<EndTxnRequest>(),
    api::<WriteTxnMarkersRequest>(),
    api::<TxnOffsetCommitRequest>(),
    api::<DescribeAclsRequest>(),
    api::<CreateAclsRequest>(),
    api::<DeleteAclsRequest>(),
    api::<DescribeConfigsRequest>(),
    api::<AlterConfigsRequest>(),
    api::<AlterReplicaLogDirsRequest>(),
    api::<DescribeLogDirsRequest>(),
    api::<SaslAuthenticateRequest>(),
    api::<CreatePartitionsRequest>(),
    api::<DeleteGroupsRequest>(),
    api::<ElectLeadersRequest>(),
    api::<IncrementalAlterConfigsRequest>(),
    api::<AlterPartitionReassignmentsRequest>(),
    api::<ListPartitionReassignmentsRequest>(),
    api::<OffsetDeleteRequest>(),
    api::<DescribeClientQuotasRequest>(),
    api::<AlterClientQuotasRequest>(),
    api::<DescribeUserScramCredentialsRequest>(),
    api::<AlterUserScramCredentialsRequest>(),
    api::<DescribeQuorumRequest>(),
    api::<UpdateFeaturesRequest>(),
    api::<DescribeClusterRequest>(),
    api::<DescribeProducersRequest>(),
    api::<UnregisterBrokerRequest>(),
    api::<DescribeTransactionsRequest>(),
    api::<ListTransactionsRequest>(),
    api::<ConsumerGroupHeartbeatRequest>(),
    api::<ConsumerGroupDescribeRequest>(),
    api::<GetTelemetrySubscriptionsRequest>(),
    api::<PushTelemetryRequest>(),
    api::<ListConfigResourcesRequest>(),
    api::<DescribeTopicPartitionsRequest>(),
    api::<ShareGroupHeartbeatRequest>(),
    api::<ShareGroupDescribeRequest>(),
    api::<ShareFetchRequest>(),
    api::<ShareAcknowledgeRequest>(),
    api::<AddRaftVoterRequest>(),
    api::<RemoveRaftVoterRequest>(),
    api::<DescribeShareGroupOffsetsRequest>(),
    api::<AlterShareGroupOffsetsRequest>(),
    api::<DeleteShareGroupOffsetsRequest>(),
];

/// An API is served from the oldest version that the codec knows, and in its [`old_versions`].
trait Handler: kafka_protocol::protocol::Request {
    const SHAPE: &'static [Field];
    /// The lowest version to advertise.
    const ADVERTISED_FROM: i16 = old_versions::oldest(Self::KEY, Self::VERSIONS.min);
    const NEWEST: i16 = Self::VERSIONS.max;

    fn handle(self, call: &mut Call) -> Step;
}

struct Api {
    key: i16,
    versions: VersionRange,
    advertised_from: i16,
    shape: &'static [Field],
    header_version: fn(i16) -> i16,
    serve: fn(&mut Call, Bytes) -> anyhow::Result<Step>,
    #[cfg(test)]
    recode: fn(Bytes, i16) -> anyhow::Result<Vec<u8>>,
}

const fn api<R: Handler>() -> Api {
    Api {
        key: R::KEY,
        versions: VersionRange { max: R::NEWEST, ..R::VERSIONS },
        advertised_from: R::ADVERTISED_FROM,
        shape: R::SHAPE,
        header_version: R::header_version,
        serve: |call, mut body| Ok(R::decode(&mut body, call.header.version)?.handle(call)),
        #[cfg(test)]
        recode: tests::recode::<R>,
    }
}

impl Api {
    fn served(&self) -> VersionRange {
        VersionRange { min: old_versions::oldest(self.key, self.versions.min), ..self.versions }
    }
}

/// Asks the controller if the client is authorized for `operation` on the cluster. Otherwise `then`
/// gets the authorization error as the controller's response.
fn ask_controller_if(
    operation: Operation,
    request: Request,
    timeout_ms: i32,
    call: &mut Call,
    then: impl FnOnce(&mut Call, Outcome<Response>) -> Step + 'static,
) -> Step {
    match call.auth().require(operation, CLUSTER) {
        Ok(()) => ask_controller(request, timeout_ms, then),
        Err(refusal) => then(call, Err(refusal)),
    }
}

/// Yields the controller's result for each item of a request. If the whole request failed, every
/// item has that error.
fn each<T>(
    reply: Outcome<Response>,
    results: impl FnOnce(Response) -> Option<Vec<Outcome<T>>>,
) -> impl FnMut() -> Outcome<T> {
    let mut results = reply.map(|response| results(response).unwrap_or_default().into_iter());
    move || match &mut results {
        Ok(results) => results.next().unwrap_or_else(|| Err(unexpected_reply())),
        Err(error) => Err(error.clone()),
    }
}

fn each_outcome(reply: Outcome<Response>) -> impl FnMut() -> Outcome {
    each(reply, |response| if let Response::Each(all) = response { Some(all) } else { None })
}

fn each_created(reply: Outcome<Response>) -> impl FnMut() -> Outcome<CreatedTopic> {
    each(reply, |response| if let Response::Created(all) = response { Some(all) } else { None })
}

fn unexpected_reply() -> ApiError {
    ErrorCode::UnknownServerError.because("the controller's response does not fit the request")
}

fn broker_ids(nodes: &[penstock_core::NodeId]) -> Vec<BrokerId> {
    nodes.iter().map(|node| BrokerId(node.0)).collect()
}

/// Decodes a request and calls its handler. An error is why the connection must close.
pub(crate) fn dispatch(call: &mut Call, mut frame: Bytes) -> Result<Step, String> {
    if frame.len() < 8 {
        return Err(format!("a request of {} bytes is too short to have a header", frame.len()));
    }
    let (key, version, correlation_id) = (frame.get_i16(), frame.get_i16(), frame.get_i32());
    call.header = Header { key, version, correlation_id, old: old_versions::find(key, version) };
    let name = || api_name(key);
    let api = APIS.iter().find(|api| api.key == key);
    let api = api.ok_or_else(|| format!("{} is not supported", name()))?;
    let VersionRange { min, max } = api.served();
    if !(min..=max).contains(&version) {
        if key == ApiKey::ApiVersions as i16 {
            return Ok(api_versions::unsupported(call));
        }
        return Err(format!("{} v{version} is not supported, only v{min} to v{max}", name()));
    }
    let undecodable = |cause: &dyn std::fmt::Display| {
        format!("its {} v{version} request is refused: {cause}", name())
    };
    let (is_flexible, limit) =
        ((api.header_version)(version) > 1, call.ctx.node.capacity.request_elements);
    let mut walker = Walker::new(&frame, version, is_flexible, limit);
    walker.skip_header().map_err(|fault| undecodable(&fault))?;
    frame.advance(frame.len() - walker.rest().len());
    if let Some(old) = call.header.old {
        frame = old.request(&frame).ok_or_else(|| undecodable(&Fault::Length))?;
        call.header.version = api.versions.min;
    }
    let mut walker = Walker::new(&frame, call.header.version, is_flexible, limit);
    walker.walk(api.shape).map_err(|fault| undecodable(&fault))?;
    (api.serve)(call, frame).map_err(|fault| undecodable(&fault))
}
