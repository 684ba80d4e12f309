//! What the APIs of groups and of transactions share.

use std::collections::BTreeMap;

use kafka_protocol::messages::ProducerId;
use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_coordinator::{Page, Partitions, Reply, Response};
use penstock_core::{ApiError, ErrorCode, TopicId};

use super::{Call, Step};
use crate::api::gather::ask_coordinators;
use crate::message::CoordinatorRequest;
use crate::view::{CoordinatorType, Route};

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

/// Collects a listing from all of this node's coordinators of one type, a page at a time.
pub(super) struct Lister<T> {
    /// Makes the request for the page that starts at an id.
    request: Box<dyn Fn(String) -> CoordinatorRequest>,
    page: fn(Response) -> Option<Page<T>>,
    listed: Listed<T>,
}

pub(super) struct Listed<T> {
    pub pages: Vec<Vec<T>>,
    /// The error of a coordinator that could not be listed, or zero.
    pub error_code: i16,
}

impl<T: 'static> Lister<T> {
    pub fn list(
        kind: CoordinatorType,
        request: impl Fn(String) -> CoordinatorRequest + 'static,
        page: fn(Response) -> Option<Page<T>>,
        call: &Call,
        then: impl FnOnce(&mut Call, Listed<T>) -> Step + 'static,
    ) -> Step {
        let routes = kind.routes_here(&call.ctx.view, call.ctx.me());
        let listed = Listed { pages: Vec::new(), error_code: 0 };
        Self { request: Box::new(request), page, listed }
            .ask(routes.map(|route| (route, String::new())).collect(), then)
    }

    fn ask(
        mut self,
        starts: Vec<(Route, String)>,
        then: impl FnOnce(&mut Call, Listed<T>) -> Step + 'static,
    ) -> Step {
        let request = |(route, from)| (route, Ok((route, (self.request)(from))));
        let (routes, requests): (Vec<_>, _) = starts.into_iter().map(request).unzip();
        ask_coordinators(requests, move |call, replies| {
            let mut starts = Vec::new();
            for (route, reply) in routes.into_iter().zip(replies) {
                match reply.map(self.page) {
                    Ok(Some(Page { items, next })) => {
                        self.listed.pages.push(items);
                        starts.extend(next.map(|from| (route, from)));
                    }
                    Err(error) if error.code != ErrorCode::NotCoordinator => {
                        self.listed.error_code = error.code.into()
                    }
                    _ => {}
                }
            }
            if starts.is_empty() { then(call, self.listed) } else { self.ask(starts, then) }
        })
    }
}

pub(super) fn id_and_epoch(producer: ProducerId, epoch: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { producer: penstock_core::ProducerId(producer.0), epoch }
}

pub(super) fn by_topic(partitions: &Partitions) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|id| topics.entry(id.topic).or_default().push(id.index));
    topics
}
