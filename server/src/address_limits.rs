//! Limits on the connections from one address: how many at once, and how many a second.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use penstock_broker::{Throttle, View};
use penstock_core::Millis;

#[derive(Default)]
pub(super) struct AddressLimits {
    /// Each open connection holds a clone of its address's `Arc`.
    known: HashMap<IpAddr, (Arc<()>, Throttle)>,
    sweep_above: usize,
}

impl AddressLimits {
    /// Returns the permit that the connection holds while it is open, or why the connection is
    /// refused.
    pub fn admit(
        &mut self,
        address: IpAddr,
        view: &View,
        now_ms: Millis,
    ) -> Result<Arc<()>, String> {
        if self.known.len() > self.sweep_above {
            self.known.retain(|_, (open, rate_limit)| {
                Arc::strong_count(open) > 1 || !rate_limit.is_full(now_ms)
            });
            self.sweep_above = 2 * self.known.len() + 64;
        }
        let (address, dynamic) = (address.to_canonical(), &view.dynamic);
        let (open, rate_limit) = self.known.entry(address).or_default();
        let limit =
            *dynamic.address_limits.get(&address).unwrap_or(&dynamic.max_connections_per_address);
        if Arc::strong_count(open) > limit {
            return Err(format!(
                "its address has the {limit} connections that max.connections.per.ip allows"
            ));
        }
        if let Some(rate) = view.image.access.quotas.of_address(address) {
            if rate_limit.closed_until(now_ms).is_some() {
                return Err(format!(
                    "its address is over its connection_creation_rate of {rate} a second"
                ));
            }
            rate_limit.spend(1, rate, now_ms);
        }
        Ok(open.clone())
    }
}
