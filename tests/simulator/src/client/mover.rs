//! An admin client that moves replicas between log directories, throttles reassignments and cordons
//! brokers until the faults stop. It ignores errors and timeouts.

use bytes::Bytes;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, IncrementalAlterConfigsRequest};
use kafka_protocol::protocol::StrBytes;
use penstock_core::Millis;
use penstock_core::protocol::{CORDONED_LOG_DIRS, THROTTLE_TAG};

use super::connection::Reply;
use super::{NetworkClient, Role, admin};
use crate::check::CheckResult;
use crate::environment::Environment;
use crate::plan::{LOG_DIRS, pick};

const BROKER_RESOURCE: i8 = 4;
const GAP_MS: Millis = 150;

#[derive(Default)]
pub struct Mover {
    next_at: Millis,
}

impl Role for Mover {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() || env.faults_end_at < Millis::MAX {
            return Millis::MAX;
        }
        let (now, connection, node) = (env.clock.now, &mut network.connection, env.any_broker());
        let exists = |name: &&str| env.checks.newest.topic_named(name).is_some();
        if now < self.next_at || !env.plan.topics().iter().all(exists) {
            return self.next_at.max(now + 10);
        }
        let rate = pick(&mut env.rng, &[10_000u64, 100_000]);
        let throttle = Bytes::copy_from_slice(&rate.to_be_bytes());
        match env.rng.u8(..20) {
            0 => {
                let request =
                    admin::reassign(env).with_unknown_tagged_field(THROTTLE_TAG, throttle);
                connection.send(node, &request, 0, env)
            }
            // A cordon could keep a deleted topic from being created again.
            1 if !env.plan.recreates_topic => connection.send(node, &cordon(node, env), 1, env),
            2..8 => {
                let request = alter_log_dir(env).with_unknown_tagged_field(THROTTLE_TAG, throttle);
                connection.send(node, &request, 2, env)
            }
            _ => connection.send(node, &alter_log_dir(env), 2, env),
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        _: Reply,
        _: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        self.next_at = env.clock.now + env.rng.u64(..GAP_MS);
        Ok(())
    }
}

fn alter_log_dir(env: &mut Environment) -> AlterReplicaLogDirsRequest {
    let ((name, index), path) =
        (env.plan.any_partition(&mut env.rng), pick(&mut env.rng, &LOG_DIRS));
    let topic = AlterReplicaLogDirTopic::default()
        .with_name(StrBytes::from_static_str(name).into())
        .with_partitions(vec![index as i32]);
    let dir = AlterReplicaLogDir::default().with_path(path.into()).with_topics(vec![topic]);
    AlterReplicaLogDirsRequest::default().with_dirs(vec![dir])
}

fn cordon(node: usize, env: &mut Environment) -> IncrementalAlterConfigsRequest {
    let value = pick(&mut env.rng, &["", "", "*", LOG_DIRS[1]]);
    tracing::info!("setting {CORDONED_LOG_DIRS} of broker {node} to {value:?}");
    let config = AlterableConfig::default().with_name(CORDONED_LOG_DIRS.into());
    let resource = AlterConfigsResource::default()
        .with_resource_type(BROKER_RESOURCE)
        .with_resource_name(node.to_string().into())
        .with_configs(vec![config.with_value(Some(value.into()))]);
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}
