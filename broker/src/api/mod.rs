//! The Kafka APIs, one file each. The table here is the only list of them: dispatch and
//! ApiVersions both come from it.

mod access;
mod alter_configs;
mod alter_partition_reassignments;
mod api_versions;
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
mod fetch;
mod find_coordinator;
mod groups;
mod internal_topics;
mod list_offsets;
mod list_partition_reassignments;
mod metadata;
mod offset_for_leader_epoch;
mod old_versions;
pub(crate) mod produce;
mod settings_in_force;
#[cfg(test)]
mod tests;
mod transactions;
mod unregister_broker;
mod update_features;

use std::rc::Rc;

use anyhow::Context;
use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, HeaderVersion, VersionRange};
use penstock_controller::{Outcome, Request, Response};
use penstock_coordinator::Reply;
use penstock_core::access::Operation;
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId};

use crate::Lane;
use crate::coordinators::Question;
use crate::message::{Find, Found, Ticket};
use crate::metrics::api_name;
use crate::relay::Errand;
use crate::shard::CLUSTER;
use crate::shard::{Dismissal, Env, Guard, Move, Origin};
use crate::view::Route;
use old_versions::OldVersion;
use penstock_protocol as wire;
use penstock_protocol::shape::{Fault, Field, Walker};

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
    api::<DescribeTopicPartitionsRequest>(),
];

/// For requests that carry no timeout of their own, or zero.
const CONTROLLER_TIMEOUT_MS: Millis = 20_000;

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

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    pub version: i16,
    pub correlation_id: i32,
    /// The version that the client sent, if it is older than the one that the handler sees.
    pub old: Option<&'static OldVersion>,
}

/// One request, as its handler sees it.
pub(crate) struct Call<'a> {
    pub env: &'a mut Env,
    pub header: Header,
    pub listener: usize,
    pub origin: Rc<Origin>,
    pub ticket: Ticket,
}

pub(crate) type AfterFinding = Box<dyn FnOnce(&mut Call, Vec<Found>) -> Step>;
pub(crate) type AfterCoordinators = Box<dyn FnOnce(&mut Call, Vec<Reply>) -> Step>;
pub(crate) type AfterRelay = Box<dyn FnOnce(&mut Call, Vec<Result<u64, ErrorCode>>) -> Step>;
pub(crate) type AfterController = Box<dyn FnOnce(&mut Call, Outcome<Response>) -> Step>;

pub(crate) type Resumption = Box<dyn FnOnce(&mut Call) -> Step + Send>;

/// What a handler wants done next.
pub(crate) enum Step {
    Reply(Bytes),
    /// Close the connection, for this reason.
    Close(String),
    Dismiss(Dismissal),
    Sasl(Move),
    /// Have a helper run this, and go on with what it gives.
    Offload(Lane, Box<dyn FnOnce() -> Resumption + Send>),
    Produce(produce::Producing),
    Fetch(Box<FetchRequest>),
    /// Ask the partitions' owners. An error stands as that partition's answer.
    Find(Vec<Result<(Route, Find), ErrorCode>>, AfterFinding),
    /// Ask this node's coordinators, likewise.
    AskCoordinators(Vec<Result<(Route, Question), ApiError>>, AfterCoordinators),
    /// Send errands to partitions' leaders on any node, likewise.
    Relay(Vec<Result<(PartitionId, Errand), ErrorCode>>, AfterRelay),
    AskController {
        request: Request,
        timeout_ms: Millis,
        then: AfterController,
    },
}

impl Step {
    pub fn offload<T: Send + 'static>(
        lane: Lane,
        work: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut Call, T) -> Self + Send + 'static,
    ) -> Self {
        Self::Offload(
            lane,
            Box::new(|| {
                let done = work();
                Box::new(|call| then(call, done))
            }),
        )
    }
}

impl Call<'_> {
    pub fn guard(&self) -> Guard<'_> {
        Guard { env: self.env, origin: &self.origin }
    }

    pub fn listener_name(&self) -> &str {
        &self.env.node.config.listeners[self.listener].name
    }

    pub fn reply<R: Encodable + HeaderVersion>(&self, response: &R) -> Step {
        let Header { version, correlation_id, old } = self.header;
        let frame = wire::encode_response(response, version, correlation_id);
        let frame = frame.and_then(|frame| match old {
            Some(old) => old.response(&frame).context("it does not fit the old version"),
            None => Ok(frame),
        });
        frame.map_or_else(
            |cause| Step::Close(format!("its answer cannot be encoded: {cause}")),
            Step::Reply,
        )
    }
}

/// `timeout_ms` is the request's own.
fn ask_controller(
    request: Request,
    timeout_ms: i32,
    then: impl FnOnce(&mut Call, Outcome<Response>) -> Step + 'static,
) -> Step {
    let timeout_ms =
        u64::try_from(timeout_ms).ok().filter(|ms| *ms > 0).unwrap_or(CONTROLLER_TIMEOUT_MS);
    Step::AskController { request, timeout_ms, then: Box::new(then) }
}

/// As [`ask_controller`], for a caller that needs `operation` on the cluster. A refusal stands as
/// the controller's reply.
fn ask_controller_if(
    operation: Operation,
    request: Request,
    timeout_ms: i32,
    call: &mut Call,
    then: impl FnOnce(&mut Call, Outcome<Response>) -> Step + 'static,
) -> Step {
    match call.guard().require(operation, CLUSTER) {
        Ok(()) => ask_controller(request, timeout_ms, then),
        Err(refusal) => then(call, Err(refusal)),
    }
}

/// The controller's result for each item asked, where a failure of the whole is a failure of each.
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

fn each_verdict(reply: Outcome<Response>) -> impl FnMut() -> Outcome {
    each(reply, |response| if let Response::Each(all) = response { Some(all) } else { None })
}

fn unexpected_reply() -> ApiError {
    ErrorCode::UnknownServerError.because("the controller's answer does not fit the request")
}

fn broker_ids(nodes: &[penstock_core::NodeId]) -> Vec<BrokerId> {
    nodes.iter().map(|node| BrokerId(node.0)).collect()
}

/// Decodes a request and starts on it. An error is why its connection must close.
pub(crate) fn dispatch(call: &mut Call, mut frame: Bytes) -> Result<Step, String> {
    if frame.len() < 8 {
        return Err(format!("a request of {} bytes is too short to have a header", frame.len()));
    }
    let (key, version, correlation_id) = (frame.get_i16(), frame.get_i16(), frame.get_i32());
    call.header = Header { version, correlation_id, old: old_versions::find(key, version) };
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
        ((api.header_version)(version) > 1, call.env.node.capacity.request_elements);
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
