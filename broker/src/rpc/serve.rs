//! Serves an RPC on the node that it was sent to, by passing it to a partition or a coordinator.

use penstock_coordinator::{Request, Response, share, transactions};
use penstock_core::{ErrorCode, LeaderEpoch, Millis, PartitionId};
use penstock_protocol::ConnectionId;

use super::frames;
use crate::context::Context;
use crate::message::{
    Append, CoordinatorRequest, OffsetQuery, OffsetSpec, PartitionRequest, QueryResult, Recipient,
    Rpc, RpcOutcome, RpcResponse, ShardMessage, ShardResponse,
};
use crate::view::CoordinatorType;

/// The most RPCs from other nodes that one shard serves at once.
const MAX_SERVING: usize = 50_000;
/// How long a marker waits for the followers before its coordinator is told to try again.
const MARKER_TIMEOUT_MS: Millis = 4000;

/// Takes another node's RPC. An error is why its connection must close.
pub(crate) fn serve(
    connection: ConnectionId,
    frame: &[u8],
    ctx: &mut Context,
) -> Result<(), &'static str> {
    let (number, partition, rpc) =
        frames::read_request(frame).ok_or("its RPC is damaged, or from a later release")?;
    if ctx.rpcs_being_served >= MAX_SERVING {
        ctx.out.send(connection, frames::response(number, Err(ErrorCode::BrokerNotAvailable)));
    } else {
        ctx.rpcs_being_served += 1;
        start(Some(connection), number, partition, rpc, ctx);
    }
    Ok(())
}

pub(super) fn start(
    caller: Option<ConnectionId>,
    number: u64,
    partition: PartitionId,
    rpc: Rpc,
    ctx: &mut Context,
) {
    let reply_to = ctx.out.reply_to(Recipient::Rpc(caller), number);
    let found = ctx.view.by_id.get(&partition.topic).and_then(|topic| {
        Some((topic.route(partition.index).ok()?, CoordinatorType::stored_in(&topic.topic.name)))
    });
    let Some((route, stores)) = found else {
        return ctx
            .out
            .respond(reply_to, ShardResponse::query_error(ErrorCode::NotLeaderOrFollower));
    };
    let to_coordinator = |it| ShardMessage::Coordinator(reply_to, partition, Box::new(it), 0);
    let to_partition = |request| ShardMessage::Partition(reply_to, partition, request);
    let is_txn_v2 = matches!(rpc, Rpc::WriteBumpingMarker(_));
    let message = match (rpc, stores) {
        (Rpc::VerifyTxn(id, producer, written), Some(CoordinatorType::Transaction)) => {
            let request = transactions::Request::Verify(producer, written);
            to_coordinator(CoordinatorRequest::Transaction(id, request))
        }
        (
            Rpc::AddToTxn(id, id_and_epoch, partition, metadata_index),
            Some(CoordinatorType::Transaction),
        ) => {
            let request =
                transactions::Request::AddImplicitly { id_and_epoch, partition, metadata_index };
            to_coordinator(CoordinatorRequest::Transaction(id, request))
        }
        (
            Rpc::WriteMarker(marker) | Rpc::WriteBumpingMarker(marker),
            Some(CoordinatorType::Group),
        ) => to_coordinator(CoordinatorRequest::Group(
            String::new(),
            Request::WriteTxnMarker(marker),
        )),
        (Rpc::WriteMarker(marker) | Rpc::WriteBumpingMarker(marker), None)
            if marker.producer.0 >= 0 =>
        {
            let deadline_ms = ctx.now.steady_ms + MARKER_TIMEOUT_MS;
            let append = Append::acks_all(marker.batch(ctx.now.wall_ms), Some(deadline_ms));
            to_partition(PartitionRequest::Append(Append { is_txn_v2, ..append }))
        }
        (Rpc::ShareState(group, id, request), Some(CoordinatorType::Group)) => to_coordinator(
            CoordinatorRequest::Group(group, Request::Share(share::Request::State(id, request))),
        ),
        // A broker that has been replaced may have read older offsets than its successor.
        (Rpc::CommitLinked(from, group, offsets), Some(CoordinatorType::Group))
            if ctx.view.image.first_active_broker() == Some(from) =>
        {
            to_coordinator(CoordinatorRequest::Group(group, Request::CommitLinked(offsets)))
        }
        (Rpc::HighWatermark, _) => to_partition(PartitionRequest::Offset(
            OffsetQuery::uncommitted(LeaderEpoch::NONE, OffsetSpec::Latest),
        )),
        (Rpc::History(epoch, offset), None) => {
            to_partition(PartitionRequest::History(epoch, offset))
        }
        (Rpc::Repair(_, request), _) => to_partition(PartitionRequest::Repair(request)),
        _ => {
            return ctx
                .out
                .respond(reply_to, ShardResponse::query_error(ErrorCode::InvalidRequest));
        }
    };
    ctx.out.post(route.shard, message);
}

pub(super) fn outcome(response: ShardResponse) -> RpcOutcome {
    let serial = match response {
        ShardResponse::Query(Ok(QueryResult::Repair(it))) => return Ok(RpcResponse::Repair(it)),
        ShardResponse::Query(Ok(QueryResult::Offset(it))) => {
            return Ok(RpcResponse::HighWatermark(it.offset));
        }
        ShardResponse::Query(Ok(QueryResult::History(it))) => return Ok(RpcResponse::History(it)),
        ShardResponse::Query(Err(code)) => Err(code),
        ShardResponse::Appended(appended) => appended.map(|_| 0).map_err(|error| error.code),
        ShardResponse::Coordinator(reply) => match (*reply).map_err(|error| error.code)? {
            Response::Transaction(transactions::Response::Verified(serial)) => Ok(serial),
            Response::Share(share::Response::State(epoch, state)) => {
                return Ok(RpcResponse::ShareState(epoch, state));
            }
            Response::Each(errors) => {
                let is_by_design = |code: &ErrorCode| *code == ErrorCode::GroupSubscribedToTopic;
                errors.into_iter().flatten().min_by_key(is_by_design).map_or(Ok(0), Err)
            }
            _ => Ok(0),
        },
        _ => unreachable!("an RPC makes no other request"),
    };
    serial.map(RpcResponse::Serial)
}
