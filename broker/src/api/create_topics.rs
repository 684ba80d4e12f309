//! CreateTopics. The controller makes every check, and the response is sent once this node serves
//! the topic.

use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use penstock_controller::{CreatedTopic, NewTopic, Request};
use penstock_core::metadata::Overrides;
use penstock_core::protocol::{ADOPT_TAG, RESTORE_TAG};
use penstock_core::tag_values::{Restoration, TagValue};
use penstock_core::{TopicId, Uuid};

use super::describe_configs::{SETTINGS_PER_TOPIC, max_described};
use super::mutation_quota::{MutationQuota, default_partitions};
use super::{ask_controller, each_created};
use crate::api::prelude::*;

const TOPIC: &[Field] =
    &[TEXT, INT32, INT16, Each(&Struct(&[INT32, Each(&INT32)])), Each(&Struct(&[TEXT, TEXT]))];

impl Handler for CreateTopicsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(TOPIC)), INT32, INT8];

    fn handle(self, call: &mut Call) -> Step {
        let mut tags = self.topics.iter().flat_map(|topic| topic.unknown_tagged_fields.keys());
        if tags.any(|tag| [ADOPT_TAG, RESTORE_TAG].contains(tag)) {
            return bring_back(&self, call);
        }
        let limit = max_described(call);
        let too_many = ErrorCode::PolicyViolation
            .because(format!("a request may create at most {limit} topics"));
        let (mut topics, mut asked) = (Vec::new(), Vec::new());
        let (quota, default) =
            (MutationQuota::of(call, self.validate_only), default_partitions(call));
        for topic in &self.topics {
            let checked = if self.topics.len() > limit {
                Err(too_many.clone())
            } else {
                permit_creation(&topic.name, call).and_then(|()| new_topic(topic))
            };
            let charged = checked.and_then(|topic| {
                let partitions = match topic.partitions {
                    _ if call.ctx.view.named(&topic.name).is_ok() => 0,
                    _ if !topic.assignments.is_empty() => topic.assignments.len(),
                    count => usize::try_from(count).unwrap_or(default),
                };
                Ok((quota.admit(partitions)?, topic))
            });
            asked.push((
                text(&topic.name),
                charged.clone().map(|(charge, it)| (charge, it.overrides)),
            ));
            topics.extend(charged.map(|(_, topic)| topic));
        }
        let request = Request::CreateTopics { topics, validate_only: self.validate_only };
        ask_controller(request, self.timeout_ms, move |call, reply| {
            call.reply_with(asked.len() * SETTINGS_PER_TOPIC, |snapshot| {
                let mut next = each_created(reply);
                let results = asked.into_iter().map(|(name, sent)| {
                    let outcome = sent
                        .and_then(|(charge, overrides)| Ok((charge.settle(next())?, overrides)));
                    result(&name, outcome, snapshot).with_name(name.into())
                });
                let mut results: Vec<_> = results.collect();
                // A name that was asked twice has failed twice, and is answered once.
                let mut seen = std::collections::BTreeSet::new();
                results.retain(|result| seen.insert(result.name.clone()));
                CreateTopicsResponse::default().with_topics(results)
            })
        })
    }
}

/// Adopts a lost topic, or restores one from the bucket. That needs Alter on the cluster, since it gives
/// any name to unknown records.
fn bring_back(request: &CreateTopicsRequest, call: &mut Call) -> Step {
    let (topic, is_alone) =
        (&request.topics[0], request.topics.len() == 1 && !request.validate_only);
    let tag = |number| topic.unknown_tagged_fields.get(&number).filter(|_| is_alone);
    let id = tag(ADOPT_TAG).and_then(|id| Some(TopicId(Uuid(id[..].try_into().ok()?))));
    let adoption = call.auth().require(Operation::Alter, CLUSTER).and_then(|()| {
        let why = "A request adopts or restores one topic, by an id of 16 bytes, and cannot only validate.";
        match (id, tag(RESTORE_TAG).and_then(|it| Restoration::decode(it))) {
            (Some(id), None) => Ok(Request::AdoptTopic { id, topic: new_topic(topic)?, wall_ms: call.ctx.now.wall_ms }),
            (None, Some(restoration)) => Ok(Request::RestoreTopic(new_topic(topic)?, restoration)),
            _ => Err(ErrorCode::InvalidRequest.because(why)),
        }
    });
    let result = CreatableTopicResult::default().with_name(text(&topic.name).into());
    let reply = move |call: &mut Call, outcome: Outcome| {
        let (code, cause) = error_fields(&outcome);
        let result = result.with_error_code(code).with_error_message(cause);
        call.reply(&CreateTopicsResponse::default().with_topics(vec![result]))
    };
    match adoption {
        Ok(adoption) => ask_controller(adoption, request.timeout_ms, |call, outcome| {
            reply(call, each_created(outcome)().map(drop))
        }),
        Err(refusal) => reply(call, Err(refusal)),
    }
}

pub(super) fn permit_creation(name: &str, call: &Call) -> Outcome {
    match call.auth().may(Operation::Create, CLUSTER) {
        true => Ok(()),
        false => call.auth().require(Operation::Create, (ResourceType::Topic, name)),
    }
}

fn new_topic(topic: &CreatableTopic) -> Outcome<NewTopic> {
    let assignments = topic.assignments.iter().map(|assignment| {
        (assignment.partition_index, assignment.broker_ids.iter().map(|id| NodeId(id.0)).collect())
    });
    let overrides = topic.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => Err(ErrorCode::InvalidConfig.because(format!("{} is given no value", config.name))),
    });
    Ok(NewTopic {
        name: topic.name.to_string(),
        partitions: topic.num_partitions,
        replication_factor: topic.replication_factor,
        assignments: assignments.collect(),
        overrides: overrides.collect::<Outcome<_>>()?,
    })
}

fn result(
    name: &str,
    outcome: Outcome<(CreatedTopic, Overrides)>,
    snapshot: &Snapshot,
) -> CreatableTopicResult {
    let (code, cause) = error_fields(&outcome);
    let result = CreatableTopicResult::default().with_error_code(code).with_error_message(cause);
    let Ok((created, overrides)) = outcome else { return result };
    let result = result.with_topic_id(created.id.0.into());
    if !snapshot.may(Operation::DescribeConfigs, (ResourceType::Topic, name)) {
        return result.with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.into());
    }
    let replicas = created.replication_factor as usize;
    let settings = super::settings_in_force::of_topic(&overrides, replicas, snapshot);
    let settings = settings.into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(text(&setting.name))
            .with_value(setting.value.map(Into::into))
            .with_read_only(setting.read_only)
            .with_config_source(setting.source as i8)
            .with_is_sensitive(setting.sensitive)
    });
    result
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.replication_factor)
        .with_configs(Some(settings.collect()))
}
