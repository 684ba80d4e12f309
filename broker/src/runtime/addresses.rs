//! Limits on the connections from one address: how many at once, and how many a second.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use penstock_core::Millis;

use crate::throttle::Throttle;
use crate::view::View;

#[derive(Default)]
pub(super) struct Addresses {
    /// Each open connection holds a clone of its address's `Arc`.
    known: HashMap<IpAddr, (Arc<()>, Throttle)>,
    sweep_above: usize,
}

impl Addresses {
    /// Gives what the connection is to hold while it is open, or why it is refused.
    pub fn admit(
        &mut self,
        address: IpAddr,
        view: &View,
        now_ms: Millis,
    ) -> Result<Arc<()>, String> {
        if self.known.len() > self.sweep_above {
            self.known
                .retain(|_, (open, pace)| Arc::strong_count(open) > 1 || !pace.is_rested(now_ms));
            self.sweep_above = 2 * self.known.len() + 64;
        }
        let (address, live) = (address.to_canonical(), &view.live);
        let (open, pace) = self.known.entry(address).or_default();
        let limit = *live.address_limits.get(&address).unwrap_or(&live.max_connections_per_address);
        if Arc::strong_count(open) > limit {
            return Err(format!(
                "its address has the {limit} connections that max.connections.per.ip allows"
            ));
        }
        if let Some(rate) = view.image.access.quotas.of_address(address) {
            if pace.closed_until(now_ms).is_some() {
                return Err(format!(
                    "its address is over its connection_creation_rate of {rate} a second"
                ));
            }
            pace.spend(1, rate, now_ms);
        }
        Ok(open.clone())
    }
}
