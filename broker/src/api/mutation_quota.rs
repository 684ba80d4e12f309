//! Holds a client to `controller_mutation_rate` (KIP-599). A topic passes if the quota owes nothing,
//! however many partitions it has, and its debt then holds back the next.

use std::sync::Arc;

use kafka_protocol::messages::ApiKey;
use penstock_config::ClusterConfig;
use penstock_controller::Outcome;
use penstock_core::access::QuotaType;
use penstock_core::{ErrorCode, Millis};

use super::{Call, Header};
use crate::throttle::{MUTATION_BURST_MS, Throttle};

/// The longest debt that one topic causes, which keeps every sum far from overflow.
const MAX_COST_NS: f64 = 365.0 * 86_400e9;

pub(super) struct MutationQuota {
    /// The rate, and the throttle of those who share it.
    limit: Option<(f64, Arc<Throttle>)>,
    refuses: bool,
    now_ms: Millis,
}

/// What one topic has cost.
#[derive(Clone, Default)]
pub(super) struct Charge(Option<(u64, Arc<Throttle>)>);

impl Header {
    /// For an API that spends from the mutation quota, whether this version can be refused for it. An
    /// older version is served, and its connection is paused instead.
    pub fn may_refuse_mutations(self) -> Option<bool> {
        let since = match ApiKey::try_from(self.key) {
            Ok(ApiKey::CreateTopics) => 6,
            Ok(ApiKey::CreatePartitions) => 3,
            Ok(ApiKey::DeleteTopics) => 5,
            _ => return None,
        };
        Some(self.version >= since)
    }
}

impl MutationQuota {
    /// A request that only validates is free.
    pub fn of(call: &Call, validate_only: bool) -> Self {
        let limit =
            call.ctx.quota_of(QuotaType::Mutations, &call.client).filter(|_| !validate_only);
        Self {
            limit: limit.map(|(limit, throttle)| (QuotaType::Mutations.value(limit), throttle)),
            refuses: call.header.may_refuse_mutations() != Some(false),
            now_ms: call.ctx.now.steady_ms,
        }
    }

    /// Charges for a topic's partitions, before the controller is asked.
    pub fn admit(&self, partitions: usize) -> Outcome<Charge> {
        let Some((rate, throttle)) = self.limit.as_ref().filter(|_| partitions > 0) else {
            return Ok(Charge::default());
        };
        if let Some(until) = throttle.closed_until(self.now_ms).filter(|_| self.refuses) {
            return Err(ErrorCode::ThrottlingQuotaExceeded.because(format!(
                "The controller_mutation_rate of {rate} partitions a second is used up for {} ms.",
                until - self.now_ms
            )));
        }
        let cost_ns = (partitions as f64 / rate * 1e9).min(MAX_COST_NS) as u64;
        throttle.spend_time(cost_ns, MUTATION_BURST_MS, self.now_ms);
        Ok(Charge(Some((cost_ns, throttle.clone()))))
    }
}

impl Charge {
    /// Passes the controller's result on, and takes the charge back if the change was refused.
    pub fn settle<T>(self, outcome: Outcome<T>) -> Outcome<T> {
        if let (Some((cost_ns, throttle)), Err(error)) = (self.0, &outcome)
            && error.code != ErrorCode::RequestTimedOut
        {
            throttle.refund(cost_ns);
        }
        outcome
    }
}

/// The partitions of a topic that is created without a count, from level 2 on.
pub(super) fn default_partitions(call: &Call) -> usize {
    ClusterConfig::read(&call.ctx.view.image.file_settings).num_partitions
}
