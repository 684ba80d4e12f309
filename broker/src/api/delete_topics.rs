//! DeleteTopics, by name or by id.

use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use penstock_controller::{Request, Response, TopicRef};
use penstock_core::TopicId;

use super::mutation_quota::MutationQuota;
use super::{ask_controller, each};
use crate::api::prelude::*;

impl Handler for DeleteTopicsRequest {
    const SHAPE: &'static [Field] =
        &[since(6, &Each(&Struct(&[TEXT, UUID]))), until(5, &Each(&TEXT)), INT32];

    fn handle(self, call: &mut Call) -> Step {
        let by_name = |name| DeleteTopicState::default().with_name(Some(name));
        let named = self.topic_names.into_iter().map(by_name);
        let (quota, image) = (MutationQuota::of(call, false), &call.ctx.view.image);
        let charged = |topic: TopicRef| {
            let found = match &topic {
                TopicRef::Name(name) => image.topic_named(name),
                TopicRef::Id(id) => image.topics.get(id),
            };
            Ok((quota.admit(found.map_or(0, |it| it.partitions.len()))?, topic))
        };
        let asked = named.chain(self.topics).map(|topic| {
            let name = topic.name.as_ref().map(|name| text(name).into());
            let result = DeletableTopicResult::default().with_topic_id(topic.topic_id);
            (
                result.with_name(name),
                reference(&topic).and_then(|topic| permit(topic, call)).and_then(charged),
            )
        });
        let asked: Vec<_> = asked.collect();
        let topics = asked
            .iter()
            .filter_map(|(_, reference)| Some(reference.as_ref().ok()?.1.clone()))
            .collect();
        ask_controller(Request::DeleteTopics(topics), self.timeout_ms, |call, reply| {
            let deleted = |it| if let Response::Deleted(all) = it { Some(all) } else { None };
            let mut next = each(reply, deleted);
            let results = asked.into_iter().map(|(mut result, reference)| {
                let outcome = reference.and_then(|(charge, _)| charge.settle(next()));
                (result.error_code, result.error_message) = error_fields(&outcome);
                if result.error_code == i16::from(ErrorCode::TopicDeletionDisabled)
                    && call.header.version < 3
                {
                    result.error_code = ErrorCode::InvalidRequest.into();
                }
                if let Ok((id, name)) = outcome {
                    (result.topic_id, result.name) = (id.0.into(), Some(text(&name).into()));
                }
                result
            });
            let mut seen = std::collections::BTreeSet::new();
            let results =
                results.filter(|result| seen.insert((result.name.clone(), result.topic_id)));
            call.reply(&DeleteTopicsResponse::default().with_responses(results.collect()))
        })
    }
}

fn permit(topic: TopicRef, call: &Call) -> Outcome<TopicRef> {
    let key = match &topic {
        _ if call.auth().may(Operation::Delete, CLUSTER) => return Ok(topic),
        TopicRef::Name(name) => TopicKey::Name(text(name)),
        // The controller may know an id that this node cannot yet put a name to.
        TopicRef::Id(id) if !call.ctx.view.image.topics.contains_key(id) => {
            return Err(
                ErrorCode::UnknownTopicId.because(format!("there is no topic with the id {id}"))
            );
        }
        TopicRef::Id(id) => TopicKey::Id(*id),
    };
    call.auth().require_topic(Operation::Delete, &key).map(|()| topic)
}

fn reference(topic: &DeleteTopicState) -> Outcome<TopicRef> {
    match (&topic.name, topic.topic_id.is_nil()) {
        (Some(name), true) => Ok(TopicRef::Name(name.to_string())),
        (None, false) => Ok(TopicRef::Id(TopicId(topic.topic_id.into()))),
        _ => Err(ErrorCode::InvalidRequest.because("give either a topic's name or its id")),
    }
}
