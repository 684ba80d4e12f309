//! WriteTxnMarkers, by which an operator aborts a hanging transaction. Coordinators send their own
//! markers as RPCs.

use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use penstock_core::ProducerId;
use penstock_core::batch::Marker;
use penstock_core::protocol::TRANSACTION_V2;

use crate::api::gather::ask_leaders;
use crate::api::prelude::*;
use crate::message::Rpc;

impl Handler for WriteTxnMarkersRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[
        INT64,
        INT16,
        INT8,
        Each(&Struct(&[TEXT, Each(&INT32)])),
        INT32,
        since(2, &INT8),
    ]))];

    fn handle(self, call: &mut Call) -> Step {
        let (mut rpcs, mut response) = (Vec::new(), WriteTxnMarkersResponse::default());
        let auth = call.auth();
        let is_permitted = auth.may(Operation::ClusterAction, CLUSTER)
            || auth.require(Operation::Alter, CLUSTER).is_ok();
        for asked in &self.markers {
            let marker = Marker {
                producer: ProducerId(asked.producer_id.0),
                epoch: asked.producer_epoch,
                commits: asked.transaction_result,
                coordinator_epoch: asked.coordinator_epoch,
                serial: None,
            };
            let rpc = match asked.transaction_version >= TRANSACTION_V2 as i8 {
                _ if !is_permitted => Err(ErrorCode::ClusterAuthorizationFailed),
                _ if marker.commits => Err(ErrorCode::InvalidRequest),
                false => Ok(Rpc::WriteMarker(marker)),
                true if call.ctx.view.image.serves_transactions_v2() => {
                    Ok(Rpc::WriteBumpingMarker(marker))
                }
                true => Err(ErrorCode::UnsupportedVersion),
            };
            let mut result = WritableTxnMarkerResult::default().with_producer_id(asked.producer_id);
            for topic in &asked.topics {
                rpcs.extend(topic.partition_indexes.iter().map(|index| {
                    let rpc = rpc.clone()?;
                    Ok((call.ctx.view.route(&topic.name, *index)?.partition, rpc))
                }));
                let each = topic.partition_indexes.iter().map(|index| {
                    WritableTxnMarkerPartitionResult::default().with_partition_index(*index)
                });
                let named =
                    WritableTxnMarkerTopicResult::default().with_name(text(&topic.name).into());
                result.topics.push(named.with_partitions(each.collect()));
            }
            response.markers.push(result);
        }
        let respond = move |call: &mut Call, outcomes: Vec<Result<u64, ErrorCode>>| {
            let topics = response.markers.iter_mut().flat_map(|marker| &mut marker.topics);
            for (result, outcome) in topics.flat_map(|topic| &mut topic.partitions).zip(outcomes) {
                result.error_code = outcome.err().map_or(0, i16::from);
            }
            call.reply(&response)
        };
        ask_leaders(rpcs, respond)
    }
}
