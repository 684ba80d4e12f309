//! The topics that coordinators are stored in. Each is created by the first request that needs it.

use penstock_config::default_replication_factor;
use penstock_controller::{NewTopic, Request};
use penstock_core::metadata::{FeatureLevel, MIN_ISR, Overrides};
use penstock_core::{ApiError, ErrorCode, Millis};

use super::{Call, Step, ask_controller, each_created};
use crate::context::{Context, Warning};
use crate::view::CoordinatorType;

/// The client retries if creating the topic takes longer than this.
const CREATION_TIMEOUT_MS: i32 = 2000;
/// At level 1, how long a node that has just started expects the other voters to register as brokers.
const REGISTRATION_WAIT_MS: Millis = 10_000;

/// Calls `then` once the topic exists, or with the reason why it does not.
pub(super) fn with_topic(
    kind: CoordinatorType,
    call: &mut Call,
    then: impl FnOnce(&mut Call, Result<(), ApiError>) -> Step + 'static,
) -> Step {
    if call.ctx.view.named(kind.topic()).is_ok() {
        return then(call, Ok(()));
    }
    let topics = match new_internal_topic(kind, call.ctx) {
        Ok(topic) => vec![topic],
        Err(error) => return then(call, Err(error)),
    };
    ask_controller(
        Request::CreateTopics { topics, validate_only: false },
        CREATION_TIMEOUT_MS,
        move |call, reply| {
            let created = each_created(reply)();
            let Some(error) =
                created.err().filter(|error| error.code != ErrorCode::TopicAlreadyExists)
            else {
                return then(call, Ok(()));
            };
            let settings = ["offsets.topic", "transaction.state.log"][kind as usize];
            let cause =
                format!("{} cannot be created from the {settings} settings: {error}", kind.topic());
            call.ctx.warn_throttled(Warning::Coordinator, format_args!("{cause}"));
            then(call, Err(ErrorCode::CoordinatorNotAvailable.because(cause)))
        },
    )
}

pub(crate) fn new_internal_topic(
    kind: CoordinatorType,
    ctx: &Context,
) -> Result<NewTopic, ApiError> {
    let (config, image) = (&ctx.node.config, &ctx.view.image);
    let brokers = image.brokers.len();
    let (groups, transactions) = (&config.groups, &config.transactions);
    let mut overrides =
        vec![("cleanup.policy", "compact".to_string()), ("compression.type", "producer".into())];
    let (partitions, configured, segment_bytes) = match kind {
        CoordinatorType::Group => {
            (groups.partitions, groups.replication_factor, groups.segment_bytes)
        }
        CoordinatorType::Transaction => {
            // With nothing set, the default minimum follows the topic as it gains replicas.
            if transactions.is_min_isr_set || image.configured_min_isr(&Overrides::new()).is_some()
            {
                overrides.push((MIN_ISR, transactions.min_isr.to_string()));
            }
            overrides.push(("unclean.leader.election.enable", "false".into()));
            (transactions.partitions, transactions.replication_factor, transactions.segment_bytes)
        }
    };
    overrides.push(("segment.bytes", segment_bytes.to_string()));
    let expected =
        if config.is_controller { default_replication_factor(config.voters.len()) } else { 1 };
    let is_registering =
        brokers < expected && ctx.now.steady_ms < ctx.started_ms + REGISTRATION_WAIT_MS;
    let replication_factor = match configured {
        // The controller knows the replication factor, and adds replicas as brokers join.
        _ if image.level >= FeatureLevel::V2 => -1,
        Some(configured) => configured,
        None if is_registering => {
            return Err(ErrorCode::CoordinatorNotAvailable
                .because("the cluster's brokers are still starting"));
        }
        None => default_replication_factor(brokers) as i16,
    };
    let overrides = overrides.into_iter().map(|(name, value)| (name.into(), value)).collect();
    Ok(NewTopic {
        name: kind.topic().into(),
        partitions,
        replication_factor,
        assignments: Vec::new(),
        overrides,
    })
}
