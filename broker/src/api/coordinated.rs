//! What the APIs of groups and of transactions share.

use std::collections::BTreeMap;

use kafka_protocol::messages::ProducerId;
use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_coordinator::{Partitions, Reply};
use penstock_core::{ApiError, ErrorCode, TopicId};

use super::{Call, Step};
use crate::api::gather::ask_coordinators;
use crate::message::CoordinatorRequest;
use crate::view::Route;

/// Asks one of this node's coordinators. `then` gets the reply or the error, except for
/// NETWORK_EXCEPTION, which closes the connection.
pub(super) fn ask_coordinator(
    request: Result<(Route, CoordinatorRequest), ApiError>,
    then: impl FnOnce(&mut Call, Reply) -> Step + 'static,
) -> Step {
    let then =
        |call: &mut Call, mut replies: Vec<Reply>| match replies.pop().expect("one was asked") {
            Err(error) if error.code == ErrorCode::NetworkException => Step::Close(error.message),
            reply => then(call, reply),
        };
    ask_coordinators(vec![request], then)
}

pub(super) fn id_and_epoch(producer: ProducerId, epoch: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { producer: penstock_core::ProducerId(producer.0), epoch }
}

pub(super) fn by_topic(partitions: &Partitions) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|id| topics.entry(id.topic).or_default().push(id.index));
    topics
}
