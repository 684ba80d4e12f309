//! Leaving in good order: first the partitions, then the active controller's role. Each step has a
//! bound, so a node stops even with no quorum.

use penstock_core::Millis;
use tracing::warn;

use super::ControlPlane;

const PARTITIONS_BOUND_MS: Millis = 5000;
const ROLE_BOUND_MS: Millis = 1000;

#[derive(Clone, Copy)]
pub(super) enum Shutdown {
    Partitions { until: Millis },
    Role { until: Millis },
}

impl Shutdown {
    pub fn deadline(self) -> Millis {
        let (Self::Partitions { until } | Self::Role { until }) = self;
        until
    }
}

impl ControlPlane {
    pub(super) fn begin_shutdown(&mut self, now: Millis) {
        self.shutdown.get_or_insert(Shutdown::Partitions { until: now + PARTITIONS_BOUND_MS });
        let has_company = self
            .image
            .brokers
            .keys()
            .any(|it| *it != self.process.node && self.image.is_active(*it));
        let is_alone = !has_company && self.seat.is_some() && self.image.quorum.len() <= 1;
        if let Some(broker) = &mut self.broker {
            broker.leaving = self.controlled_shutdown && !is_alone;
        }
    }

    /// Takes the next step, and returns whether there are none left.
    pub(super) fn continue_shutdown(&mut self, now: Millis) -> bool {
        match self.shutdown {
            None => false,
            Some(Shutdown::Partitions { until }) => {
                let leaving =
                    self.broker.as_ref().is_some_and(|it| it.leaving && it.epoch.is_some());
                if leaving && self.image.is_active(self.process.node) {
                    if now < until && !self.links.is_quorum_gone() {
                        return false;
                    }
                    warn!("stopping without handing over partitions: no controller has answered");
                }
                self.shutdown = Some(Shutdown::Role { until: now + ROLE_BOUND_MS });
                self.stirred = true;
                let quorum = self.seat.as_mut().and_then(|seat| seat.quorum.as_mut());
                self.links.is_quorum_gone() || !quorum.is_some_and(|quorum| quorum.hand_over(now))
            }
            // The successor may need this node's vote, and then its copy of the first entry.
            Some(Shutdown::Role { until }) => {
                now >= until || self.route.is_some() || self.links.is_quorum_gone()
            }
        }
    }
}
