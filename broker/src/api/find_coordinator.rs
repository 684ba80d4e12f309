//! FindCoordinator: the leader of a group's partition of the offsets topic, which the first such
//! request creates.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use penstock_core::{ApiError, ErrorCode, Millis};
use penstock_replication::{NewTopic, Request, Response};

use super::{Call, Handler, Step, ask_controller, each};
use crate::groups::{OFFSETS_TOPIC, partition_of};
use crate::shard::Env;
use crate::wire::shape::Field::Each;
use crate::wire::shape::{Field, INT8, TEXT, since, until};
use crate::wire::{text, verdict};

const GROUP_KEY: i8 = 0;
/// The client asks again if it takes longer.
const CREATION_TIMEOUT_MS: i32 = 2000;
const USUAL_COPIES: usize = 3;
/// How long a node that has just started expects its fellow voters to register as brokers.
const GATHERING_MS: Millis = 10_000;

impl Handler for FindCoordinatorRequest {
    const SHAPE: &'static [Field] = &[until(3, &TEXT), since(1, &INT8), since(4, &Each(&TEXT))];

    fn handle(self, call: &mut Call) -> Step {
        let alone = (call.header.version < 4).then_some(&self.key);
        let keys: Vec<_> = self.coordinator_keys.iter().chain(alone).map(|key| text(key)).collect();
        if self.key_type != GROUP_KEY {
            return respond(
                keys,
                Err(unavailable("Penstock has no transactions or share groups")),
                call,
            );
        }
        if call.env.view.named(OFFSETS_TOPIC).is_ok() {
            return respond(keys, Ok(()), call);
        }
        let topics = match offsets_topic(call.env) {
            Ok(topic) => vec![topic],
            Err(error) => return respond(keys, Err(error), call),
        };
        ask_controller(
            Request::CreateTopics { topics, validate_only: false },
            CREATION_TIMEOUT_MS,
            |call, reply| {
                let created = each(reply, |response| {
                    if let Response::Created(all) = response { Some(all) } else { None }
                })();
                let Some(error) =
                    created.err().filter(|error| error.code != ErrorCode::TopicAlreadyExists)
                else {
                    return respond(keys, Ok(()), call);
                };
                let cause = format!(
                    "{OFFSETS_TOPIC} cannot be created from the offsets.topic settings: {error}"
                );
                call.env.complain(|log| &mut log.groups, format_args!("{cause}"));
                respond(keys, Err(unavailable(&cause)), call)
            },
        )
    }
}

fn unavailable(cause: &str) -> ApiError {
    ErrorCode::CoordinatorNotAvailable.because(cause)
}

fn offsets_topic(env: &Env) -> Result<NewTopic, ApiError> {
    let (config, brokers) = (&env.node.config, env.view.image.brokers.len());
    let expected = if config.is_controller { config.voters.len().min(USUAL_COPIES) } else { 1 };
    let is_gathering = brokers < expected && env.now.steady_ms < env.started_ms + GATHERING_MS;
    let replication_factor = match config.groups.replication_factor {
        Some(copies) => copies,
        None if is_gathering => {
            return Err(unavailable("the cluster's brokers are still starting"));
        }
        None => brokers.clamp(1, USUAL_COPIES) as i16,
    };
    let segment_bytes = config.groups.segment_bytes.to_string();
    let overrides = [
        ("cleanup.policy", "compact"),
        ("compression.type", "producer"),
        ("segment.bytes", &segment_bytes),
    ];
    Ok(NewTopic {
        name: OFFSETS_TOPIC.into(),
        partitions: config.groups.partitions,
        replication_factor,
        assignments: Vec::new(),
        overrides: overrides.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
    })
}

fn locate(group: &str, call: &Call) -> Option<Coordinator> {
    let view = &call.env.view;
    let topic = &view.named(OFFSETS_TOPIC).ok()?.topic;
    let leader = topic.partition(partition_of(group, topic.partitions.len()))?.leader?;
    let endpoint = view.image.brokers.get(&leader)?.endpoints.get(call.listener_name())?;
    Some(
        Coordinator::default()
            .with_node_id(leader.0.into())
            .with_host(text(&endpoint.host))
            .with_port(endpoint.port.into()),
    )
}

fn respond(keys: Vec<StrBytes>, readiness: Result<(), ApiError>, call: &Call) -> Step {
    let mut coordinators = keys.into_iter().map(|key| {
        let found = readiness.clone().and_then(|()| {
            locate(&key, call).ok_or_else(|| {
                unavailable("the group's partition of the offsets topic has no leader")
            })
        });
        let (code, cause) = verdict(&found);
        let found = found
            .unwrap_or_else(|_| Coordinator::default().with_node_id((-1).into()).with_port(-1));
        found.with_key(key).with_error_code(code).with_error_message(cause)
    });
    let response = FindCoordinatorResponse::default();
    if call.header.version >= 4 {
        return call.reply(&response.with_coordinators(coordinators.collect()));
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } =
        coordinators.next().expect("it asked for one");
    call.reply(
        &response
            .with_node_id(node_id)
            .with_host(host)
            .with_port(port)
            .with_error_code(error_code)
            .with_error_message(error_message),
    )
}
