//! GetTelemetrySubscriptions and PushTelemetry (KIP-714). As in Kafka, they need no ACL.

use penstock_core::{Codec, Uuid};

use crate::api::prelude::*;
use crate::message::Pool;
use crate::telemetry::{ClientInstance, Push, Requested};

/// A connection's later requests wait behind a push, so a push must not wait at a low priority.
const POOL: Pool = Pool::Validation;
const CODECS: [Codec; 4] = [Codec::Zstd, Codec::Lz4, Codec::Gzip, Codec::Snappy];

fn instance(id: Uuid, call: &Call) -> ClientInstance {
    let client = &call.client;
    ClientInstance {
        id,
        principal: client.principal.to_string(),
        client_id: String::from_utf8_lossy(&client.client_id).into(),
        software: client.software.as_deref().cloned().unwrap_or_default(),
        address: client.address.to_string(),
        port: client.port,
    }
}

fn subscription(
    id: Uuid,
    requested: &Requested,
    max_bytes: usize,
) -> GetTelemetrySubscriptionsResponse {
    GetTelemetrySubscriptionsResponse::default()
        .with_client_instance_id(id.into())
        .with_subscription_id(requested.subscription_id(id))
        .with_accepted_compression_types(CODECS.map(|codec| codec as i8).into())
        .with_push_interval_ms(requested.interval_ms as i32)
        .with_telemetry_max_bytes(max_bytes as i32)
        // Prometheus wants running totals, which also survive a client's move to another broker.
        .with_delta_temporality(false)
        .with_requested_metrics(requested.metrics.iter().map(|prefix| text(prefix)).collect())
}

impl Handler for GetTelemetrySubscriptionsRequest {
    const SHAPE: &'static [Field] = &[UUID];

    fn handle(self, call: &mut Call) -> Step {
        let id = match self.client_instance_id.is_nil() {
            true => Uuid::random(&mut call.ctx.rng),
            false => self.client_instance_id.into(),
        };
        let max_bytes = call.ctx.node.config.telemetry_max_bytes;
        if call.ctx.view.image.client_metrics.is_empty() {
            return call.reply(&subscription(id, &Requested::nothing(), max_bytes));
        }
        let (client, now_ms) = (instance(id, call), call.ctx.now.steady_ms);
        call.reply_from(POOL, move |snapshot| {
            match snapshot.node.telemetry.subscribe(&client, &snapshot.view.image, now_ms) {
                Ok(requested) => subscription(id, &requested, max_bytes),
                Err(code) => {
                    GetTelemetrySubscriptionsResponse::default().with_error_code(code.into())
                }
            }
        })
    }
}

fn push(request: &PushTelemetryRequest) -> Push<'_> {
    Push {
        subscription_id: request.subscription_id,
        is_terminating: request.terminating,
        compression_type: request.compression_type,
        payload: &request.metrics,
    }
}

fn answer<T>(outcome: Result<T, ErrorCode>) -> PushTelemetryResponse {
    PushTelemetryResponse::default().with_error_code(outcome.err().map_or(0, i16::from))
}

impl Handler for PushTelemetryRequest {
    const SHAPE: &'static [Field] = &[UUID, INT32, INT8, INT8, Blob];

    fn handle(self, call: &mut Call) -> Step {
        // Kafka reserves the ids 0 and 1.
        if self.client_instance_id.as_u128() <= 1 {
            return call.reply(&answer::<()>(Err(ErrorCode::InvalidRequest)));
        }
        let id = self.client_instance_id.into();
        if call.ctx.view.image.client_metrics.is_empty() {
            let outcome = Requested::nothing().admit(id, &push(&self), &call.ctx.node.config);
            return call.reply(&answer(outcome));
        }
        let (client, now_ms) = (instance(id, call), call.ctx.now.steady_ms);
        call.reply_from(POOL, move |Snapshot { node, view, .. }| {
            answer(node.telemetry.push(&client, &push(&self), (&view.image, &node.config), now_ms))
        })
    }
}
